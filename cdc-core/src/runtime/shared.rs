use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, atomic::AtomicU64},
    time::{Duration, SystemTime},
};

use tokio::{sync::watch, time::Instant};

use super::{
    lag::Lag,
    status::{State, Status},
    tables::TableCounts,
};
use crate::{
    checkpoint::{Checkpoint, SnapshotProgress},
    error::{Error, Result},
    holds::Holds,
    model::Batch,
    queue::MemoryBudget,
    requests::Requests,
    sink::SinkRoster,
    source::{SnapshotStatus, SourceStatus},
    warnings::Warnings,
};

/// After a request to stop, how long a sink may by default take before its call is cancelled.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// What a pipeline's tasks and its handle share.
pub(crate) struct Shared {
    pub(crate) name: Arc<str>,
    pub(crate) warnings: Warnings,
    pub(super) sinks: Arc<SinkRoster>,
    /// It logs its steps, records metrics and leaves reports in its offset store.
    pub(super) is_monitored: bool,
    lag: Mutex<Lag>,
    pub(super) holds: Arc<Holds>,
    /// The lowest version that the sinks can take, as far as they have said.
    pub(super) version_floor: Arc<AtomicU64>,
    /// Set by the first attempt. Its reader lists the tables.
    pub(super) requests: OnceLock<Arc<Requests>>,
    tables: Mutex<TableCounts>,
    /// The latest that the dispatcher has had.
    progress: watch::Sender<Arc<SnapshotProgress>>,
    pub(super) sink_budget: MemoryBudget,
    /// What a sink has reported between its calls.
    pub(super) sink_failure: watch::Sender<Option<Error>>,
    status: watch::Sender<Status>,
    /// The tables that have been read to their end, each with the mark that makes that durable.
    unsaved_snapshots: Mutex<VecDeque<(u64, SnapshotStatus)>>,
    /// When it was asked to stop, and how long the sinks have from then.
    stop: watch::Sender<Option<(Instant, Duration)>>,
}

impl Shared {
    pub(super) fn new(
        name: &str,
        sinks: SinkRoster,
        sink_budget: MemoryBudget,
        is_monitored: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            warnings: Warnings::default(),
            sinks: sinks.into(),
            is_monitored,
            lag: Mutex::default(),
            holds: Arc::default(),
            version_floor: Arc::default(),
            requests: OnceLock::new(),
            tables: Mutex::default(),
            progress: watch::Sender::default(),
            sink_budget,
            sink_failure: watch::Sender::default(),
            status: watch::Sender::default(),
            unsaved_snapshots: Mutex::default(),
            stop: watch::Sender::default(),
        })
    }

    pub(crate) fn status(&self) -> Status {
        let (progress, status) = (self.progress.borrow().clone(), self.summary());
        let mut counts = self.tables();
        let reader = self.requests.get().and_then(|requests| requests.reader());
        if let Some((reader, saved)) = reader.zip(status.checkpoint.as_ref()) {
            counts.follow(&reader, &saved.position);
        }
        let unsaved = self.unsaved_snapshots();
        let unsaved = unsaved.iter().map(|(_, table)| &table.name);
        let mut copying = self.holds.stale();
        copying.extend(progress.tables().chain(unsaved).cloned());
        Status { tables: counts.statuses(copying, self.holds.paused()), ..status }
    }

    /// With no list of tables, which can be long.
    pub(super) fn summary(&self) -> Status {
        let mut status = self.status.borrow().clone();
        // In this order, since a table is in this list before it leaves the other.
        let (unsaved, reading) = (self.unsaved_snapshots(), status.snapshots.clone());
        let unsaved = unsaved.iter().map(|(_, table)| table);
        status.snapshots.extend(
            unsaved.filter(|it| reading.iter().all(|other| other.table() != it.table())).cloned(),
        );
        if status.state == State::Standby {
            (status.owner, status.retained_log_bytes) = (None, None);
        } else if status.was_ready {
            let mut lag = self.lag();
            (status.lag, status.lag_bytes) = (Some(lag.time()), lag.bytes());
        }
        Status { queued_bytes: self.sink_budget.used(), warnings: self.warnings.counts(), ..status }
    }

    pub(super) fn log(&self, message: std::fmt::Arguments<'_>) {
        if self.is_monitored {
            tracing::info!(pipeline = %self.name, "{message}");
        }
    }

    pub(super) fn state(&self) -> State {
        self.status.borrow().state
    }

    pub(super) fn lag(&self) -> MutexGuard<'_, Lag> {
        self.lag.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn tables(&self) -> MutexGuard<'_, TableCounts> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn enter(&self, state: State) {
        self.status.send_modify(|status| {
            status.state = state;
            status.was_ready |= state == State::Running;
            status.retries += u64::from(state == State::Retrying);
            if state == State::Starting {
                let host = gethostname::gethostname();
                status.owner =
                    Some(format!("process {} on {}", std::process::id(), host.display()));
                status.owned_at = Some(SystemTime::now());
            }
        });
    }

    pub(super) async fn leaves(&self, state: State) {
        // The sender is in `self`, so this cannot fail.
        let _ = self.status.subscribe().wait_for(|status| status.state != state).await;
    }

    pub(super) fn record_error(&self, error: &Error) {
        self.update_quietly(|status| status.last_error = Some((SystemTime::now(), error.clone())));
    }

    pub(super) fn record_sent(&self, batch: &Batch) {
        self.lag().note_sent(batch);
        self.update_quietly(|status| {
            status.changes += batch.change_count() as u64;
            status.bytes += batch.memory_bytes() as u64;
        });
    }

    /// `mark` is the number of the first that can have this progress.
    pub(super) fn record_snapshots(&self, progress: &Arc<SnapshotProgress>, mark: u64) {
        self.holds.note_progress(progress);
        self.update_quietly(|status| {
            let reading = SnapshotStatus::of(progress, &status.snapshots);
            let mut ended = std::mem::replace(&mut status.snapshots, reading);
            ended.retain(|it| status.snapshots.iter().all(|other| other.table() != it.table()));
            self.unsaved_snapshots().extend(ended.into_iter().map(|table| (mark, table)));
            status.snapshots_waiting = progress.waiting.len();
        });
        self.progress.send_replace(progress.clone());
    }

    /// At the start of an attempt.
    pub(super) fn record_load(&self, checkpoint: Option<&Checkpoint>) {
        self.lag().durable = checkpoint.cloned();
        self.record_snapshots(&checkpoint.map(|it| it.snapshots.clone()).unwrap_or_default(), 0);
        self.unsaved_snapshots().clear();
    }

    pub(super) fn record_save(&self, checkpoint: &Checkpoint, mark: u64) {
        let mut has_ended = false;
        while self.unsaved_snapshots().pop_front_if(|(first, _)| *first <= mark).is_some() {
            has_ended = true;
        }
        if has_ended && !checkpoint.snapshots.has_tables() {
            self.log(format_args!("the snapshot is complete"));
        }
        self.update_quietly(|status| status.checkpoint = Some(checkpoint.clone()));
    }

    fn unsaved_snapshots(&self) -> MutexGuard<'_, VecDeque<(u64, SnapshotStatus)>> {
        self.unsaved_snapshots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Only a change of state is worth waking the waiters for.
    fn update_quietly(&self, update: impl FnOnce(&mut Status)) {
        self.status.send_if_modified(|status| {
            update(status);
            false
        });
    }

    pub(super) async fn ready(&self) -> Result<()> {
        self.wait_for(|status| match status.outcome() {
            _ if status.was_ready => Some(Ok(())),
            Some(Ok(())) => Some(Err(Error::fatal("the pipeline stopped before it was ready"))),
            outcome => outcome,
        })
        .await
    }

    pub(super) async fn ended(&self) -> Result<()> {
        self.wait_for(Status::outcome).await
    }

    pub(super) fn outcome(&self) -> Option<Result<()>> {
        self.status.borrow().outcome()
    }

    async fn wait_for(&self, answer: impl Fn(&Status) -> Option<Result<()>>) -> Result<()> {
        let mut status = self.status.subscribe();
        loop {
            if let Some(answer) = answer(&status.borrow_and_update()) {
                return answer;
            }
            status.changed().await.map_err(Error::fatal)?;
        }
    }

    pub(super) fn request_stop(&self) {
        self.request_stop_within(STOP_TIMEOUT);
    }

    pub(super) fn request_stop_within(&self, limit: Duration) {
        self.stop.send_modify(|stop| *stop = stop.or(Some((Instant::now(), limit))));
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stop.borrow().is_some()
    }

    /// Whether a worker should leave what is queued, so as to have time for its last flush.
    pub(super) fn is_drain_over(&self) -> bool {
        self.stop.borrow().is_some_and(|(since, limit)| since.elapsed() >= limit / 5 * 2)
    }

    /// Waits until the sinks' calls are to be cancelled.
    pub(super) async fn stop_overdue(&self) {
        self.stop_requested().await;
        let left = self.stop.borrow().map(|(since, limit)| limit.saturating_sub(since.elapsed()));
        tokio::time::sleep(left.unwrap_or_default()).await;
    }

    pub(super) async fn stop_requested(&self) {
        // The sender is in `self`, so this cannot fail.
        let _ = self.stop.subscribe().wait_for(Option::is_some).await;
    }
}

impl SourceStatus for Shared {
    fn snapshots(&self) -> Vec<SnapshotStatus> {
        self.summary().snapshots
    }

    fn record_retained_log(&self, bytes: u64) {
        self.update_quietly(|status| status.retained_log_bytes = Some(bytes));
    }
}
