//! Keeps each mirror in the shape of its source.
//!
//! DDL replays after a crash, and most of it must not be done twice: a second swap undoes the
//! first. So each table's comment holds its [`Design`], which says what source column each of its
//! columns mirrors, and which schema change it last took in. An ALTER changes the comment and the
//! columns together.
//!
//! A schema change only relabels the design, once. Everything else is the [`plan`] from the design
//! to the one that is wanted, which can stop anywhere and be made again. The same plan serves a
//! table that is first used with a schema or a config that its design does not match.

mod catalog;
mod design;
mod existing;
mod plan;

pub(super) use self::{
    catalog::Catalog,
    design::Layout,
    existing::{ExistingTable, Mirror},
};
