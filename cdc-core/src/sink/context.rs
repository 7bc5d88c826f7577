use std::{fmt, sync::Arc};

use tokio::sync::watch;

use super::{flush::Backlog, roster::SinkRoster};
use crate::{
    checkpoint::{BacklogRecord, SinkSet},
    error::{Error, Result},
    model::TableSchema,
    offsets::LeaseDeadline,
    requests::Requests,
    warnings::Warnings,
};

/// What a sink may need to know about its pipeline.
#[derive(Clone)]
pub struct SinkContext {
    pub(crate) pipeline: Arc<str>,
    pub(crate) index: usize,
    pub(crate) roster: Arc<SinkRoster>,
    pub(crate) stores_checkpoint: bool,
    pub(crate) takes_snapshots: bool,
    pub(crate) until_caught_up: bool,
    pub(crate) repeats_versions: bool,
    pub(crate) failure: watch::Sender<Option<Error>>,
    pub(crate) requests: Arc<Requests>,
    pub(crate) saved_backlog: Option<BacklogRecord>,
    /// Those of the lease and of the source's share of the log.
    pub(crate) deadlines: Arc<[LeaseDeadline]>,
    pub(crate) flush_times: metrics::Histogram,
    pub(crate) warnings: Warnings,
}

impl fmt::Debug for SinkContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SinkContext")
            .field("pipeline", &self.pipeline)
            .field("name", &self.name())
            .finish_non_exhaustive()
    }
}

impl SinkContext {
    /// The pipeline's name.
    pub fn pipeline(&self) -> &str {
        &self.pipeline
    }

    /// The sink's own [name](crate::Route::name).
    pub fn name(&self) -> &str {
        self.roster.name(self.index)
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
        for deadline in self.deadlines.iter() {
            deadline.confirm().await?;
        }
        Ok(())
    }

    /// The [location of the backlog](Opened::with_backlog) that this sink had at the checkpoint. If
    /// that is another's, whatever this one holds has been sent again since, or was given up.
    pub fn last_backlog(&self) -> Option<&str> {
        self.saved_backlog.as_ref().map(|backlog| &*backlog.location)
    }

    /// Takes the backlog that the sink has now, and fails if changes wait in another.
    pub(crate) async fn adopt_backlog(&self, backlog: Option<Backlog>) -> Result<()> {
        let is_elsewhere = |saved: &&BacklogRecord| {
            saved.is_pending && backlog.as_ref().is_none_or(|it| it.location != saved.location)
        };
        if let Some(BacklogRecord { location, .. }) =
            self.saved_backlog.as_ref().filter(is_elsewhere)
            && !self.requests.has_reload_of(self.name()).await?
        {
            return Err(Error::fatal(format!(
                "changes that it has acknowledged wait in {location}"
            ))
            .with_hint(format!(
                "run the pipeline with that until it has drained, or give those changes up with \
                 `cdc snapshot CONFIG '*' --sink {}`",
                self.name()
            )));
        }
        self.roster.set_backlog(self.index, backlog);
        Ok(())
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
        Self {
            repeats_versions: true,
            stores_checkpoint: false,
            flush_times: metrics::Histogram::noop(),
            ..self.clone()
        }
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

    /// Has a table's existing rows read again, for this sink alone, whatever the
    /// [mode](crate::SnapshotMode). It returns once the request is stored, and fails if the source
    /// cannot read tables.
    pub async fn snapshot(&self, table: &TableSchema) -> Result<()> {
        self.requests.add_table(table, SinkSet::only([self.name()])).await
    }
}
