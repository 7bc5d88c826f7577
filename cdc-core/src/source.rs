use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use tokio::sync::{mpsc, watch};

use crate::{
    Batch, Dialect, Error, Finding, Position, Reread, Result, SnapshotStatus, TableReader,
    TableSchema, Tenure, Warnings,
    pipeline::{Shared, Sourced, queue},
    snapshot::{Logged, Name},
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
    /// [inventory](crate::Inventory::hide) tells which of them the filter lacks. A pipeline with
    /// views calls it once, before `tables`.
    fn capture_also(&mut self, _tables: &[(String, String)]) {}

    /// Reports every server setting or privilege that is wrong for capture. It changes nothing.
    async fn check(&mut self, _cx: &AdminContext) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// Removes whatever it has created on the server for this pipeline, if that is still there.
    async fn remove(&mut self, _cx: &AdminContext) -> Result<()> {
        Ok(())
    }
}

/// Describes a pipeline that is being checked, verified, reloaded or removed.
#[derive(Clone, Debug)]
pub struct AdminContext {
    pub(crate) pipeline: String,
    pub(crate) is_ephemeral: bool,
    pub(crate) takes_snapshots: bool,
    pub(crate) has_transforms: bool,
    pub(crate) resume_from: Option<Position>,
    pub(crate) tables: Vec<Arc<TableSchema>>,
}

impl AdminContext {
    pub(crate) fn new(pipeline: &str, is_ephemeral: bool, takes_snapshots: bool) -> Self {
        let pipeline = pipeline.into();
        Self {
            pipeline,
            is_ephemeral,
            takes_snapshots,
            has_transforms: false,
            resume_from: None,
            tables: Vec::new(),
        }
    }

    /// The pipeline's name.
    pub fn pipeline(&self) -> &str {
        &self.pipeline
    }

    /// Whether it has no offset store.
    pub fn is_ephemeral(&self) -> bool {
        self.is_ephemeral
    }

    /// Whether it reads existing rows without being asked.
    pub fn takes_snapshots(&self) -> bool {
        self.takes_snapshots
    }

    /// In a source's check, whether transforms may leave out the columns that the account may not
    /// read. The pipeline then judges those itself, by the [inventory](crate::Inventory::deny_column).
    pub fn has_transforms(&self) -> bool {
        self.has_transforms
    }

    /// The saved position, in a check.
    pub fn resume_from(&self) -> Option<&Position> {
        self.resume_from.as_ref()
    }

    /// In a sink's check, the tables as it would get them, if the source can list them.
    pub fn tables(&self) -> &[Arc<TableSchema>] {
        &self.tables
    }
}

/// A source's side of the pipeline.
pub struct SourceContext {
    pub(crate) resume_from: Option<Position>,
    pub(crate) until_caught_up: bool,
    pub(crate) batch_bytes: usize,
    pub(crate) is_first_run: bool,
    pub(crate) may_evict: bool,
    pub(crate) takes_snapshots: bool,
    /// They go with the next batch.
    pub(crate) rereads: Mutex<Vec<(Name, Reread)>>,
    pub(crate) has_mirror: bool,
    pub(crate) is_ephemeral: bool,
    pub(crate) tenure: Tenure,
    pub(crate) shared: Arc<Shared>,
    pub(crate) durable: DurablePositions,
    pub(crate) out: queue::Sender<Sourced>,
}

impl SourceContext {
    /// The pipeline's name.
    pub fn pipeline(&self) -> &str {
        &self.shared.name
    }

    /// Whether the pipeline has no offset store, and so must leave nothing behind on the server.
    pub fn is_ephemeral(&self) -> bool {
        self.is_ephemeral
    }

    /// Whether this is an ephemeral run beside the pipeline's owner, for a verification. It must
    /// start at the head of the log, and take nothing that the owner uses, such as a slot.
    pub fn is_bystander(&self) -> bool {
        self.shared.is_bystander
    }

    /// Whether any of the pipeline's sinks [is a mirror](crate::Sink::is_mirror).
    pub fn has_mirror(&self) -> bool {
        self.has_mirror
    }

    /// For a source whose share of the log can pass to another process. The sinks
    /// [write](crate::SinkContext::confirm_ownership) only while this holds. At first it has no deadline.
    pub fn tenure(&self) -> &Tenure {
        &self.tenure
    }

    /// The saved position. With none, start at the head of the log.
    pub fn resume_from(&self) -> Option<&Position> {
        self.resume_from.as_ref()
    }

    /// Whether there is no checkpoint. After a [lost log](Error::lost_log) there is one, and still
    /// nothing to resume from.
    pub fn is_first_run(&self) -> bool {
        self.is_first_run
    }

    /// Whether any other reader under this pipeline's name has lost its ownership, and so may be cut
    /// off. It has if the offset store [fences](crate::OffsetStore::fences).
    pub fn may_evict(&self) -> bool {
        self.may_evict
    }

    /// Whether the pipeline ends once everything committed before `run` was called has been sent.
    pub fn until_caught_up(&self) -> bool {
        self.until_caught_up
    }

    /// Whether the pipeline reads existing rows without being asked.
    pub fn takes_snapshots(&self) -> bool {
        self.takes_snapshots
    }

    /// The tables that are being read now.
    pub fn snapshots(&self) -> Vec<SnapshotStatus> {
        self.shared.status().snapshots().to_vec()
    }

    /// Has rows read that the log lacks or may have wrong, with no schema change. The request goes
    /// with the next batch that is sent, and is saved with the position that follows.
    pub fn reread(&self, table: &TableSchema, rows: Reread) {
        self.rereads.lock().unwrap_or_else(PoisonError::into_inner).push((Name::of(table), rows));
    }

    /// The size at which to send a batch, so as to stay inside the memory budget.
    pub fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }

    /// Where to count lossy conversions.
    pub fn warnings(&self) -> &Warnings {
        &self.shared.warnings
    }

    /// Says how much log the server is keeping for this pipeline's sake.
    pub fn report_retained_log(&self, bytes: u64) {
        self.shared.record_retained_log(bytes);
    }

    /// The positions that have been saved, for a source that must confirm them to its server.
    pub fn durable(&self) -> DurablePositions {
        self.durable.clone()
    }

    /// Sends a batch that ends inside a transaction. Waits while the pipeline is full.
    pub async fn send(&self, batch: Batch) -> Result<()> {
        self.push(batch, None, false).await
    }

    /// Sends a batch, perhaps an empty one, that ends at `position`. Waits while the pipeline is
    /// full.
    pub async fn advance(&self, batch: Batch, position: Position) -> Result<()> {
        self.push(batch, Some(position), false).await
    }

    /// The same, for schema changes that the user does not want. Only snapshots learn of them.
    pub async fn advance_silently(&self, batch: Batch, position: Position) -> Result<()> {
        self.push(batch, Some(position), true).await
    }

    /// Says that what has been sent is all that [`until_caught_up`](Self::until_caught_up) needs.
    /// Keep following the log, since a snapshot may need more of it.
    pub async fn caught_up(&self) -> Result<()> {
        self.queue(0, Sourced::CaughtUp).await
    }

    async fn push(
        &self,
        batch: Batch,
        position: Option<Position>,
        is_withheld: bool,
    ) -> Result<()> {
        let bytes = batch.memory_bytes() + position.as_ref().map_or(0, Position::memory_bytes);
        let rereads =
            std::mem::take(&mut *self.rereads.lock().unwrap_or_else(PoisonError::into_inner));
        self.queue(bytes, Sourced::Logged(Logged { batch, position, is_withheld, rereads })).await
    }

    async fn queue(&self, bytes: usize, item: Sourced) -> Result<()> {
        let delivered = self.out.send(bytes, item).await;
        delivered.then_some(()).ok_or_else(|| Error::transient("the pipeline is stopping"))
    }
}

/// A watch of the newest position that is durable in every sink and in the offset store.
///
/// The last save comes after [`Source::run`] has ended. A task that holds this can still confirm
/// it, since the pipeline waits up to five seconds for every copy to be dropped.
#[derive(Clone, Debug)]
pub struct DurablePositions {
    pub(crate) saved: watch::Receiver<Option<Position>>,
    pub(crate) _awaited: mpsc::Sender<()>,
}

impl DurablePositions {
    /// Waits for the next save. `None` means that there will be no more. It is cancel-safe.
    pub async fn next(&mut self) -> Option<Position> {
        self.saved.changed().await.ok()?;
        self.saved.borrow_and_update().clone()
    }
}
