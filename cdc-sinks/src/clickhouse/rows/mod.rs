//! From rows to inserts.
//!
//! A row's *placement* is the values of its sorting and partition columns. ClickHouse replaces a row
//! only by one in the same place, so a change of placement needs a tombstone in the old one.

mod buffer;
mod encoder;
mod field;
mod keyed;
mod keyless;
mod lookup;
mod policy;
mod removal;
mod scope;
mod stored;
mod versions;

use self::scope::Scope;
pub(super) use self::{
    buffer::Buffer, encoder::RowEncoder, policy::UnfitPolicy, stored::StoredRows,
    versions::Versions,
};
