use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use tokio::sync::{mpsc, watch};

use super::{reread::Reread, snapshot_status::SnapshotStatus};
use crate::{
    checkpoint::Position,
    error::{Error, Result},
    model::{Batch, TableName, TableSchema},
    offsets::LeaseDeadline,
    queue::QueueSender,
    warnings::Warnings,
};

/// What goes from the source to the snapshot merge.
#[derive(Clone)]
pub(crate) enum SourceMessage {
    Log(LogBatch),
    CaughtUp,
}

/// A batch from the source. With no position, it ends inside a transaction.
#[derive(Clone)]
pub(crate) struct LogBatch {
    pub(crate) batch: Batch,
    pub(crate) position: Option<Position>,
    pub(crate) is_withheld: bool,
    pub(crate) rereads: Vec<(TableName, Reread)>,
}

/// The part of a pipeline's status that its source reads and writes.
pub(crate) trait SourceStatus: Send + Sync {
    fn snapshots(&self) -> Vec<SnapshotStatus>;

    fn record_retained_log(&self, bytes: u64);
}

/// A source's side of the pipeline.
pub struct SourceContext {
    pub(crate) pipeline: Arc<str>,
    pub(crate) source_id: Arc<OnceLock<Arc<str>>>,
    pub(crate) resume_from: Option<Position>,
    pub(crate) until_caught_up: bool,
    pub(crate) batch_bytes: usize,
    /// So that each transaction has a checkpoint of its own.
    pub(crate) wants_every_position: bool,
    pub(crate) is_first_run: bool,
    pub(crate) may_evict: bool,
    pub(crate) takes_snapshots: bool,
    /// They go with the next batch.
    pub(crate) rereads: Mutex<Vec<(TableName, Reread)>>,
    pub(crate) has_mirror: bool,
    pub(crate) is_ephemeral: bool,
    pub(crate) deadline: LeaseDeadline,
    pub(crate) warnings: Warnings,
    pub(crate) status: Arc<dyn SourceStatus>,
    pub(crate) durable: DurablePositions,
    pub(crate) out: QueueSender<SourceMessage>,
}

impl SourceContext {
    /// The pipeline's name.
    pub fn pipeline(&self) -> &str {
        &self.pipeline
    }

    /// Says which server and database this is, in words with no secret. Call it before sending
    /// anything. A mirror [records it](crate::SinkContext::source_id), and refuses another source.
    ///
    /// The checkpoint keeps the first id that it is given, so a failover does not change it.
    pub fn identify(&self, id: &str) {
        self.source_id.get_or_init(|| id.into());
    }

    /// Whether the pipeline has no offset store, and so must leave nothing behind on the server.
    pub fn is_ephemeral(&self) -> bool {
        self.is_ephemeral
    }

    /// Whether any of the pipeline's sinks [is a mirror](crate::Sink::is_mirror).
    pub fn has_mirror(&self) -> bool {
        self.has_mirror
    }

    /// For a source whose share of the log can pass to another process. The sinks
    /// [write](crate::SinkContext::confirm_ownership) only while this holds. At first it has no deadline.
    pub fn deadline(&self) -> &LeaseDeadline {
        &self.deadline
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
        self.status.snapshots()
    }

    /// Has rows read that the log lacks or may have wrong, with no schema change. The request goes
    /// with the next batch that is sent, and is saved with the position that follows.
    pub fn reread(&self, table: &TableSchema, rows: Reread) {
        self.rereads
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push((TableName::of(table), rows));
    }

    /// The size at which to send a batch, so as to stay inside the memory budget.
    pub fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }

    /// Where to count lossy conversions.
    pub fn warnings(&self) -> &Warnings {
        &self.warnings
    }

    /// Says how much log the server is keeping for this pipeline's sake.
    pub fn report_retained_log(&self, bytes: u64) {
        self.status.record_retained_log(bytes);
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
        self.queue(0, SourceMessage::CaughtUp).await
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
        self.queue(bytes, SourceMessage::Log(LogBatch { batch, position, is_withheld, rereads }))
            .await
    }

    async fn queue(&self, bytes: usize, item: SourceMessage) -> Result<()> {
        let delivered = self.out.send(bytes, item).await;
        delivered.then_some(()).ok_or_else(|| Error::transient("the pipeline is stopping"))
    }
}

/// A watch of the newest position that is durable in every sink and in the offset store.
///
/// The last save comes after [`Source::run`](crate::Source::run) has ended. A task that holds this can still confirm
/// it, since the pipeline waits up to five seconds for every copy to be dropped.
#[derive(Clone, Debug)]
pub struct DurablePositions {
    pub(crate) saved: watch::Receiver<Option<Position>>,
    pub(crate) _in_use: mpsc::Sender<()>,
}

impl DurablePositions {
    /// Waits for the next save. `None` means that there will be no more. It is cancel-safe.
    pub async fn next(&mut self) -> Option<Position> {
        self.saved.changed().await.ok()?;
        self.saved.borrow_and_update().clone()
    }
}

opaque_debug!(SourceContext);
