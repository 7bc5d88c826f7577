//! The definition of each table at the reader's place in the log.
//!
//! A row image has no names or labels, and the server can only say what a table is like *now*. So
//! definitions are read once, stored with the checkpoint, and from then on changed by the log's own
//! DDL. Tables that are not captured are followed too, since one may be swapped in.
//!
//! Every table map is checked against the result. Where DDL cannot be followed there are two other
//! sources, each exact: the server's present definition, if reading ahead proves that no statement
//! has changed it since, and a table map with full metadata. With neither, the pipeline stops.

mod alter;
mod catalog;
mod changes;
mod column_type;
mod constant;
mod ddl_effect;
mod definition;
mod evaluate;
mod foreign_key_ddl;
mod foreign_keys;
mod inventory;
mod labels;
mod load;
mod logged;
mod logged_statement;
mod lookahead;
mod partitions;
mod patterns;
mod placeholders;
mod shadow;
mod steps;
mod tracker;

pub(crate) use self::{
    catalog::{Catalog, TableName},
    column_type::{ColumnType, GEOMETRY_TYPES, Kind},
    definition::{Index, IndexKind, Part},
    foreign_keys::ForeignKey,
    inventory::inventory,
    load::{Access, visible_tables, wait_for_table, with_grant},
    partitions::{Limit, Partition, Partitions, Scale},
    patterns::{Patterns, filter_of},
    tracker::{Notice, Prefetch, Revision, Selection, Tracker},
};

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
