//! What a sink offers, so that its copies can be verified and repaired.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{
    check::AdminContext,
    error::Result,
    model::{Row, TableSchema, Value},
};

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

#[async_trait]
impl<M: Mirror + ?Sized> Mirror for Arc<M> {
    async fn table(
        &self,
        cx: &AdminContext,
        table: &Arc<TableSchema>,
    ) -> Result<Option<Box<dyn MirrorTable>>> {
        (**self).table(cx, table).await
    }
}

#[async_trait]
impl<M: Mirror + ?Sized> Mirror for Box<M> {
    async fn table(
        &self,
        cx: &AdminContext,
        table: &Arc<TableSchema>,
    ) -> Result<Option<Box<dyn MirrorTable>>> {
        (**self).table(cx, table).await
    }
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
    /// An exactly-once sink has committed all by then, and may leave this to its next commit.
    async fn remove(&self, rows: &[(Vec<u8>, u64)], next_version: u64) -> Result<()>;
}

/// Takes the rows of [`MirrorTable::scan`].
pub struct Scan(pub(crate) Box<dyn ScanOutput>);

#[async_trait]
pub(crate) trait ScanOutput: Send + Sync {
    /// Returns whether it must be flushed.
    fn push(
        &mut self,
        id: &[u8],
        version: u64,
        name: &str,
        values: &mut dyn Iterator<Item = Option<&[u8]>>,
    ) -> Result<bool>;

    async fn flush(&mut self) -> Result<()>;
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
        let is_full = self.0.push(id, version, name, &mut values.into_iter().map(|it| it as _))?;
        if is_full { self.0.flush().await } else { Ok(()) }
    }
}

opaque_debug!(Scan);
