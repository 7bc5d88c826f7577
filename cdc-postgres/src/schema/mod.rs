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
//!
//! Where such a guess can be wrong, and wherever DDL changes rows, they are read again ([`baseline`]).

mod aliases;
mod align;
mod baseline;
mod catalog;
mod current;
mod definition;
mod evolve;
mod fingerprint;
mod format1;
mod probe;
mod recent;
mod removal;
mod scan;
mod steps;
mod table;
mod tracker;
mod types;

pub(crate) use self::{
    aliases::name_versions,
    baseline::Baseline,
    catalog::{Catalog, Revision},
    current::CurrentTables,
    definition::Definition,
    evolve::{Read, TableChange},
    fingerprint::{Fingerprint, ObservedTable},
    table::{Field, Table},
    tracker::{Redefinition, Tracker},
    types::{Type, Types},
};
