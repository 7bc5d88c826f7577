//! The definition of each captured table, and how it is known to be the right one.
//!
//! A row image has no names or labels, so it is decoded with a stored definition, which is checked
//! against every table map. That check cannot see a renamed column or a reordered enum. So a
//! logged statement that may redefine a table also puts its definition in doubt.
//!
//! The server can only say what a table is like *now*. That holds at an earlier place in the log
//! too if no statement in between redefines it, which [`Dictionary`] proves by reading ahead.

mod catalog;
mod definition;
mod dictionary;
mod load;

pub(crate) use self::{
    catalog::{Catalog, TableName},
    dictionary::Dictionary,
    load::{visible_tables, wait_for_table},
};
