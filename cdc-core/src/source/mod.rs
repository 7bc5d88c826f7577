//! For writing a source: its side of the pipeline, its cursors and batches, and its tables.

mod batcher;
mod chunk;
mod context;
mod cursor;
mod reread;
mod sizing;
mod snapshot_status;
mod sql;
mod tables;
mod watermarks;

use std::sync::Arc;

use async_trait::async_trait;

pub use self::{
    batcher::Batcher,
    chunk::{Chunk, ReadOutcome, Scope},
    context::{DurablePositions, SourceContext},
    cursor::{CursorFormat, SchemaCache},
    reread::Reread,
    sizing::{CHUNKS_PER_SPLIT, integer_split, view_timeout},
    snapshot_status::SnapshotStatus,
    sql::{Dialect, QueryResult, SqlSession},
    tables::{Inventory, TableReader, TableSession},
    watermarks::{LogEnd, Watermarks},
};
pub(crate) use self::{
    chunk::{ReadOrder, ReadRows},
    context::{LogBatch, SourceMessage, SourceStatus},
    tables::{NoTables, unreadable},
};
use crate::{
    check::{AdminContext, Finding},
    error::Result,
};

/// Reads a database's log.
#[async_trait]
pub trait Source: Send + 'static {
    /// Connects, proves that the log continues from [`SourceContext::resume_from`], and sends what
    /// follows in commit order. It is called at start and again on every recovery.
    ///
    /// - First, [`advance`](SourceContext::advance) to the starting position with an empty batch.
    ///   The pipeline is ready once that is saved.
    /// - Keep advancing while the log moves, even if nothing in it is captured.
    /// - Give schema changes a batch of their own, with a position just before it and one with it.
    /// - Return `Ok` only when [`until_caught_up`](SourceContext::until_caught_up) asks for it. A
    ///   source with [`tables`](Self::tables) says [`caught_up`](SourceContext::caught_up) instead.
    ///
    /// The pipeline stops a source by dropping this future.
    async fn run(&mut self, cx: &SourceContext) -> Result<()>;

    /// Access to the existing rows, for snapshots. A pipeline calls it before `run`, and reads
    /// through what the last call gave.
    fn tables(&mut self) -> Option<Arc<dyn TableReader>> {
        None
    }

    /// For [views](crate::View), the SQL of its [sessions](TableReader::sql_session).
    fn dialect(&self) -> Option<Dialect> {
        None
    }

    /// Captures these tables, by namespace and name, whatever its filter says. Its
    /// [inventory](crate::source::Inventory::hide) tells which of them the filter lacks. A pipeline with
    /// views calls it once, before `tables`.
    fn capture_also(&mut self, _tables: &[(String, String)]) {}

    /// Makes it a second reader beside the pipeline's owner, as for a verification. It must then
    /// start at the head of the log, and take nothing that the owner uses, such as a slot.
    fn observe_only(&mut self) {}

    /// Reports every server setting or privilege that is wrong for capture. It changes nothing.
    async fn check(&mut self, _cx: &AdminContext) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// Removes whatever it has created on the server for this pipeline, if that is still there.
    async fn remove(&mut self, _cx: &AdminContext) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl<S: Source + ?Sized> Source for Box<S> {
    async fn run(&mut self, cx: &SourceContext) -> Result<()> {
        (**self).run(cx).await
    }

    fn tables(&mut self) -> Option<Arc<dyn TableReader>> {
        (**self).tables()
    }

    fn dialect(&self) -> Option<Dialect> {
        (**self).dialect()
    }

    fn capture_also(&mut self, tables: &[(String, String)]) {
        (**self).capture_also(tables);
    }

    fn observe_only(&mut self) {
        (**self).observe_only();
    }

    async fn check(&mut self, cx: &AdminContext) -> Result<Vec<Finding>> {
        (**self).check(cx).await
    }

    async fn remove(&mut self, cx: &AdminContext) -> Result<()> {
        (**self).remove(cx).await
    }
}
