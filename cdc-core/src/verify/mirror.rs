//! What a sink offers, so that its copies can be verified and repaired.

use std::sync::Arc;

use async_trait::async_trait;

use super::{
    entry::{Digests, Entry, Kind},
    ledger::Pen,
};
use crate::{AdminContext, Error, Result, Row, TableSchema, Value};

/// Access to the copies that a sink keeps. It comes from [`Sink::mirror`](crate::Sink::mirror), and
/// works whether that sink is open or not.
#[async_trait]
pub trait Mirror: Send + Sync + 'static {
    /// The copy of a table, as the sink gets it, if there is one. It changes nothing, and fails if
    /// what is in that place is not this table's.
    async fn table(
        &self,
        cx: &AdminContext,
        table: &Arc<TableSchema>,
    ) -> Result<Option<Box<dyn MirrorTable>>>;
}

/// One table's copy. Rows are compared as bytes, in any encoding that both sides share. So nothing
/// that is stored need be turned back into a [`Value`].
#[async_trait]
pub trait MirrorTable: Send + Sync + 'static {
    /// Appends what identifies the row with this key. It is not called for a table with no key.
    fn write_id(&self, key: Row<'_>, out: &mut Vec<u8>) -> Result<()>;

    /// Appends a value of the column with this index, as a scan would give it back.
    fn write_value(&self, column: usize, value: Value<'_>, out: &mut Vec<u8>) -> Result<()>;

    /// Gives `out` every row, once, in any order. It must see all that the sink has flushed.
    async fn scan(&self, out: &mut Scan) -> Result<()>;

    /// Durably removes rows, by the ids and versions that a scan gave. One that has another version
    /// by now must stay. Changes of `next_version` and later must show afterwards.
    ///
    /// The pipeline's owner calls it beside the sink's writes, and may do so twice. An error is only logged.
    async fn remove(&self, rows: &[(Vec<u8>, u64)], next_version: u64) -> Result<()>;
}

/// Takes the rows of [`MirrorTable::scan`].
pub struct Scan {
    pub(super) copy: u32,
    pub(super) table: Arc<TableSchema>,
    pub(super) digests: Digests,
    pub(super) pen: Pen,
}

impl Scan {
    /// Adds a row, with a value for each column, or `None` where the copy does not give it back.
    /// `version` is any number that changes when the row is written, and `name` is its key for people.
    pub async fn push<'a>(
        &mut self,
        id: &[u8],
        version: u64,
        name: &str,
        values: impl IntoIterator<Item = Option<&'a [u8]>>,
    ) -> Result<()> {
        let Self { copy, table, digests, pen } = self;
        digests.clear();
        values.into_iter().for_each(|value| digests.push(value));
        if digests.count() != table.columns().len() {
            return Err(Error::fatal("a scan must give a value for each column"));
        }
        let key = digests.key(*copy, Some(id).filter(|_| !table.key().is_empty()));
        let (cells, name) = (digests.cells(), name.as_bytes());
        pen.write(Entry { key, copy: *copy, kind: Kind::Stored, version, cells, name, handle: id });
        pen.hand_in_if_full().await
    }
}

/// Stands in for a copy that is not there.
pub(super) struct NoCopy;

#[async_trait]
impl MirrorTable for NoCopy {
    fn write_id(&self, key: Row<'_>, out: &mut Vec<u8>) -> Result<()> {
        key.values().try_for_each(|value| self.write_value(0, value, out))
    }

    fn write_value(&self, _: usize, value: Value<'_>, out: &mut Vec<u8>) -> Result<()> {
        out.extend(format!("{value:?}").bytes());
        Ok(())
    }

    async fn scan(&self, _: &mut Scan) -> Result<()> {
        Ok(())
    }

    async fn remove(&self, _: &[(Vec<u8>, u64)], _: u64) -> Result<()> {
        Ok(())
    }
}
