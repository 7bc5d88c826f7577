//! The mirrors' definitions, and their DDL. A table's comment holds its record, so that one ALTER
//! changes that and the columns together. A comment does not reach other replicas, so there a column has it.

mod additions;
mod ddl;
mod design;
mod existing;
mod recent;
mod views;

pub(super) use self::{
    design::{HASH, Layout, convert, design, type_of},
    existing::{ExistingTable, records},
    recent::RecentTables,
};
