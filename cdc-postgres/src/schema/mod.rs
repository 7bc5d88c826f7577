//! What each table looks like at the reader's place in the log.
//!
//! The log has no DDL. Before a table's first row in a new shape, the server sends the names and
//! types of its columns, which are exact. The rest comes from the catalog, which shows today and
//! so may be further on: which column is which, keys, nullability, defaults and enum labels.
//!
//! Three things keep that from misdescribing a row. Columns are matched by their numbers, which
//! are never reused ([`align`]). A catalog row that a later transaction wrote is not believed yet
//! ([`evolve`]). And the decoder checks each value against its column, and widens the column
//! before it delivers one that does not fit.

mod align;
mod catalog;
mod definition;
mod evolve;
mod steps;
mod table;
mod tracker;
mod types;

pub(crate) use self::{
    catalog::{Catalog, Revision},
    definition::Definition,
    evolve::Evolution,
    table::{Field, Storage, Table},
    tracker::{Redefinition, Tracker},
    types::{Type, Types},
};
