use std::{
    fmt,
    sync::{Arc, OnceLock, atomic::AtomicU64},
};

use tokio::sync::watch;

use super::{flush::Backlog, roster::SinkRoster};
use crate::{
    checkpoint::{BacklogRecord, Checkpoint, SavedBacklogs, SinkRecord},
    error::{Error, Result},
    holds::Holds,
    offsets::{LeaseDeadline, MemoryOffsetStore},
    requests::Requests,
    warnings::Warnings,
};

/// What a sink may need to know about its pipeline.
#[derive(Clone)]
pub struct SinkContext {
    pub(crate) pipeline: Arc<str>,
    pub(crate) source_id: Arc<OnceLock<Arc<str>>>,
    pub(crate) index: usize,
    pub(crate) roster: Arc<SinkRoster>,
    pub(crate) stores_checkpoint: bool,
    pub(crate) takes_snapshots: bool,
    pub(crate) until_caught_up: bool,
    pub(crate) repeats_versions: bool,
    pub(crate) failure: watch::Sender<Option<Error>>,
    pub(crate) requests: Arc<Requests>,
    pub(crate) holds: Arc<Holds>,
    /// The checkpoint that the run began at, unless that does not know this sink.
    pub(crate) resumed: Option<Arc<Checkpoint>>,
    /// The next attempt's versions start here or later.
    pub(crate) version_floor: Arc<AtomicU64>,
    /// The same for this one's.
    pub(crate) lowest_version: u64,
    pub(crate) saved_backlogs: Arc<SavedBacklogs>,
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
    /// One that belongs to no pipeline, for calling a sink in a test. It has nothing to take snapshots from.
    pub fn detached(pipeline: &str) -> Self {
        let sink = SinkRecord { name: "1".into(), ..SinkRecord::default() };
        Self {
            pipeline: pipeline.into(),
            source_id: Arc::new(OnceLock::from(Arc::from("a test"))),
            index: 0,
            roster: SinkRoster::new(vec![sink]).into(),
            stores_checkpoint: false,
            takes_snapshots: false,
            until_caught_up: false,
            repeats_versions: false,
            failure: watch::Sender::default(),
            requests: Requests::new(pipeline, None, Arc::new(MemoryOffsetStore::new())).into(),
            holds: Arc::default(),
            resumed: None,
            version_floor: Arc::default(),
            lowest_version: 0,
            saved_backlogs: Arc::default(),
            deadlines: Arc::default(),
            flush_times: metrics::Histogram::noop(),
            warnings: Warnings::default(),
        }
    }

    /// The pipeline's name.
    pub fn pipeline(&self) -> &str {
        &self.pipeline
    }

    /// What the source [said that it is](crate::SourceContext::identify). On a first run it is
    /// unknown at `open`, and known by the first `write`.
    pub fn source_id(&self) -> Option<&str> {
        self.source_id.get().map(|id| &**id)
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

    /// For a sink with a [backlog](crate::Opened::with_backlog), before it delivers any of that. It fails
    /// if the sink's changes wait elsewhere, or if another sink's wait here.
    ///
    /// Returns whether what it holds is still to be delivered. If not, the sink has been served
    /// without it since, and those changes would undo later ones.
    pub async fn claim_backlog(&self, location: &str) -> Result<bool> {
        self.refuse_backlog_elsewhere(Some(location)).await?;
        let SavedBacklogs { is_known, own, others } = &*self.saved_backlogs;
        match others.iter().find(|(_, backlog)| backlog.location == location) {
            Some((Some(other), BacklogRecord { is_pending: true, .. })) => {
                Err(Error::fatal(format!("it holds the changes of sink {other}"))
                    .with_hint("give each sink the folder that it had, until those have drained"))
            }
            Some(_) => Ok(true),
            None => Ok(!is_known || own.as_ref().is_some_and(|it| it.location == location)),
        }
    }

    /// Takes the backlog that the sink has now.
    pub(crate) async fn adopt_backlog(&self, backlog: Option<Backlog>) -> Result<()> {
        self.refuse_backlog_elsewhere(backlog.as_ref().map(|it| &*it.location)).await?;
        self.roster.set_backlog(self.index, backlog);
        Ok(())
    }

    async fn refuse_backlog_elsewhere(&self, here: Option<&str>) -> Result<()> {
        let Some(BacklogRecord { location, is_pending: true }) = &self.saved_backlogs.own else {
            return Ok(());
        };
        if here == Some(location) || self.requests.has_reload_of(self.name()).await? {
            return Ok(());
        }
        let give_up = format!("`cdc snapshot CONFIG '*' --sink {}`", self.name());
        Err(Error::fatal(format!("changes that it has acknowledged wait in {location}")).with_hint(format!(
            "run the pipeline with that until it has drained, or give those changes up with {give_up}"
        )))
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
}
