use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::future::BoxFuture;
use tokio::sync::watch;

use crate::{
    AdminContext, Batch, Checkpoint, Error, Finding, Mirror, OffsetStore, Result, TableSchema,
    Tenure, Warnings, snapshot::Requests,
};

/// A destination for changes. Each sink runs in a task of its own and sees commit order.
///
/// Whatever was written after the last saved checkpoint is written again after a crash or a
/// transient error, with the same [ids](crate::Meta::id) and higher
/// [versions](crate::Meta::version), unless it [repeats](SinkContext::repeats_versions) them. After an error or a cancelled call, the next call is `open`.
#[async_trait]
pub trait Sink: Send + 'static {
    /// Called at start and on every recovery. Discards unflushed work, and says when to flush.
    async fn open(&mut self, _cx: &SinkContext) -> Result<Opened> {
        Ok(Opened::default())
    }

    /// Takes the next batch, which may begin or end inside a transaction.
    ///
    /// It may buffer, up to a limit of its own: the pipeline's memory budget stops counting the
    /// batch when this returns, and a large transaction has no flush until its end.
    async fn write(&mut self, batch: Batch) -> Result<()>;

    /// Makes everything written so far durable. `at` is the checkpoint that this allows.
    ///
    /// It comes between transactions. Only when the pipeline stops may the start of another
    /// transaction have been written, and never to an
    /// [exactly-once sink](crate::PipelineBuilder::exactly_once_sink).
    async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed>;

    /// Called after the last flush, when the pipeline stops or its source fails.
    async fn close(&mut self) -> Result<()> {
        Ok(())
    }

    /// Reports what would keep it from taking the pipeline's [tables](AdminContext::tables). It is
    /// not open, changes nothing, and may be used beside a running pipeline.
    async fn check(&mut self, _cx: &AdminContext) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// For a sink that keeps a copy of each table: what lets that be
    /// [verified](crate::PipelineBuilder::verify) and repaired. It is not asked of an exactly-once sink.
    fn mirror(&self) -> Option<Arc<dyn Mirror>> {
        None
    }

    /// Whether it keeps a copy of each table, whether or not that can be [verified](Self::mirror).
    fn is_mirror(&self) -> bool {
        self.mirror().is_some()
    }

    /// For a sink that can store a checkpoint atomically with its data: the store that reads those
    /// checkpoints back. See [`SinkContext::stores_checkpoint`].
    fn offset_store(&self) -> Option<Arc<dyn OffsetStore>> {
        None
    }

    /// Whether it is [exactly once](crate::PipelineBuilder::exactly_once_sink) unasked, as the only
    /// sink of a pipeline that has been given no offset store.
    fn prefers_exactly_once(&self) -> bool {
        false
    }
}

/// What a sink may need to know about its pipeline.
#[derive(Clone)]
pub struct SinkContext {
    pub(crate) pipeline: Arc<str>,
    pub(crate) stores_checkpoint: bool,
    pub(crate) takes_snapshots: bool,
    pub(crate) until_caught_up: bool,
    pub(crate) repeats_versions: bool,
    pub(crate) failure: watch::Sender<Option<Error>>,
    pub(crate) requests: Arc<Requests>,
    pub(crate) tenure: Option<Tenure>,
    pub(crate) source_tenure: Tenure,
    pub(crate) warnings: Warnings,
}

impl fmt::Debug for SinkContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SinkContext").field("pipeline", &self.pipeline).finish_non_exhaustive()
    }
}

impl SinkContext {
    /// The pipeline's name.
    pub fn pipeline(&self) -> &str {
        &self.pipeline
    }

    /// Whether this is the pipeline's exactly-once sink, whose `flush` must store the checkpoint
    /// atomically with the data, and fail if the lease has passed to another process.
    pub fn stores_checkpoint(&self) -> bool {
        self.stores_checkpoint
    }

    /// As [`SourceContext::may_evict`](crate::SourceContext::may_evict), for any other writer.
    pub fn may_evict(&self) -> bool {
        self.requests.store.fences()
    }

    /// Fails if another process may have taken the pipeline over, and waits while that is in doubt.
    /// The pipeline asks before each call of the sink. A sink that works in the background, or in
    /// several steps, should ask before each request that would do harm if it came late.
    pub async fn confirm_ownership(&self) -> Result<()> {
        self.source_tenure.confirm().await?;
        match &self.tenure {
            Some(tenure) => tenure.confirm().await,
            None => Ok(()),
        }
    }

    /// Whether the pipeline ends once it has caught up, and so is meant to leave nothing waiting.
    pub fn until_caught_up(&self) -> bool {
        self.until_caught_up
    }

    /// Whether a replay may have the versions that it had before, as from a spool or from Kafka.
    pub fn repeats_versions(&self) -> bool {
        self.repeats_versions
    }

    /// The context for another sink, to which this one may replay what it has stored.
    #[must_use]
    pub fn for_replays(&self) -> Self {
        Self { repeats_versions: true, stores_checkpoint: false, ..self.clone() }
    }

    /// Reports an error of the sink's background work, without waiting for its next call.
    pub fn fail(&self, error: Error) {
        self.failure.send_replace(Some(error));
    }

    /// Where to count lossy conversions.
    pub fn warnings(&self) -> &Warnings {
        &self.warnings
    }

    /// Whether the pipeline reads existing rows unasked, and so is meant to deliver whole tables.
    pub fn takes_snapshots(&self) -> bool {
        self.takes_snapshots
    }

    /// Whether the source can read tables at all. One that cannot, such as Kafka's, may also be
    /// one of several that write to the same destination.
    pub fn can_snapshot(&self) -> bool {
        self.requests.reader().is_some()
    }

    /// Has a table's existing rows read again, for every sink, whatever the
    /// [mode](crate::SnapshotMode). It returns once the request is stored, and fails if the source
    /// cannot read tables.
    pub async fn snapshot(&self, table: &TableSchema) -> Result<()> {
        self.requests.add_table(table).await
    }
}

/// A sink's flush policy. It is flushed at the first end of a transaction after any limit is met.
///
/// The defaults are 100,000 rows, 32 MiB and one second.
#[derive(Clone, Debug)]
#[must_use]
pub struct Opened {
    pub(crate) rows: usize,
    pub(crate) bytes: usize,
    pub(crate) delay: Duration,
    pub(crate) may_skip_events: bool,
}

impl Default for Opened {
    fn default() -> Self {
        Self {
            rows: 100_000,
            bytes: 32 << 20,
            delay: Duration::from_secs(1),
            may_skip_events: false,
        }
    }
}

impl Opened {
    /// Limits the number of unflushed changes.
    pub fn flush_after_rows(self, rows: usize) -> Self {
        Self { rows, ..self }
    }

    /// Limits the [size](Batch::memory_bytes) of the unflushed batches.
    pub fn flush_after_bytes(self, bytes: usize) -> Self {
        Self { bytes, ..self }
    }

    /// Limits the time since the oldest unflushed write.
    pub fn flush_after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Lets a spool set an event aside, or deliver it late. That suits a sink of messages, and
    /// would spoil a copy of a table.
    pub fn allow_skipped_events(self) -> Self {
        Self { may_skip_events: true, ..self }
    }

    /// Whether it [allows that](Self::allow_skipped_events).
    pub fn may_skip_events(&self) -> bool {
        self.may_skip_events
    }

    /// How long a write may stay unflushed, when so many rows and bytes are.
    pub fn patience(&self, rows: usize, bytes: usize) -> Duration {
        if rows >= self.rows || bytes >= self.bytes { Duration::ZERO } else { self.delay }
    }
}

/// The outcome of [`Sink::flush`].
#[must_use = "nothing is durable until it is confirmed"]
pub struct Flushed(Option<BoxFuture<'static, Result<()>>>);

impl Flushed {
    /// Everything is durable now.
    pub fn done() -> Self {
        Self(None)
    }

    /// Everything is durable once `confirmation` succeeds. Writes go on meanwhile.
    ///
    /// Confirmations are awaited one at a time, in order, and at most four are outstanding.
    pub fn later(confirmation: impl Future<Output = Result<()>> + Send + 'static) -> Self {
        Self(Some(Box::pin(confirmation)))
    }

    /// Waits until everything is durable, for a sink that drives another.
    pub async fn confirmed(self) -> Result<()> {
        match self.0 {
            Some(confirmation) => confirmation.await,
            None => Ok(()),
        }
    }
}

/// Makes a sink of a closure. A batch counts as durable once the closure's future returns `Ok`.
pub fn sink_fn<F, Done>(write: F) -> impl Sink
where
    F: FnMut(Batch) -> Done + Send + 'static,
    Done: Future<Output = Result<()>> + Send,
{
    FnSink(write)
}

struct FnSink<F>(F);

#[async_trait]
impl<F, Done> Sink for FnSink<F>
where
    F: FnMut(Batch) -> Done + Send + 'static,
    Done: Future<Output = Result<()>> + Send,
{
    async fn open(&mut self, _cx: &SinkContext) -> Result<Opened> {
        Ok(Opened::default().flush_after(Duration::ZERO).allow_skipped_events())
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        (self.0)(batch).await
    }

    async fn flush(&mut self, _at: &Checkpoint) -> Result<Flushed> {
        Ok(Flushed::done())
    }
}
