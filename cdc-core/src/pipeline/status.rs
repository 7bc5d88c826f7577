use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::watch;

use super::{SnapshotStatus, queue::Budget};
use crate::{Checkpoint, Error, Result, Warnings, snapshot::Progress};

/// What a pipeline is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// Waiting to own the checkpoint, which another process may hold.
    #[default]
    Standby,
    /// Connecting to the source and opening the sinks.
    Starting,
    /// Following the log.
    Running,
    /// Backing off after a transient error.
    Retrying,
    /// It was shut down, or it caught up.
    Stopped,
    /// An error ended it.
    Failed,
}

/// A pipeline at one moment.
#[derive(Clone, Debug, Default)]
pub struct Status {
    state: State,
    checkpoint: Option<Checkpoint>,
    changes: u64,
    queued_bytes: usize,
    retained_log_bytes: Option<u64>,
    retries: u64,
    last_error: Option<Error>,
    warnings: BTreeMap<&'static str, u64>,
    snapshots: Vec<SnapshotStatus>,
    snapshots_waiting: usize,
    was_ready: bool,
}

impl Status {
    /// What it is doing.
    pub fn state(&self) -> State {
        self.state
    }

    /// The checkpoint that it last saved.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref()
    }

    /// The number of row changes read for the sinks so far, replays included.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// The memory held by batches that some sink has yet to take.
    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    /// How much log the server keeps for this pipeline's sake, where a reader can hold it back.
    pub fn retained_log_bytes(&self) -> Option<u64> {
        self.retained_log_bytes
    }

    /// The number of transient errors that it has backed off from.
    pub fn retries(&self) -> u64 {
        self.retries
    }

    /// The latest error, even if the pipeline has recovered since.
    pub fn last_error(&self) -> Option<&Error> {
        self.last_error.as_ref()
    }

    /// How often each of the [`Warnings`] was raised.
    pub fn warnings(&self) -> &BTreeMap<&'static str, u64> {
        &self.warnings
    }

    /// The tables whose existing rows are being read.
    pub fn snapshots(&self) -> &[SnapshotStatus] {
        &self.snapshots
    }

    /// The number of tables that wait for their turn to be read.
    pub fn snapshots_waiting(&self) -> usize {
        self.snapshots_waiting
    }

    fn outcome(&self) -> Option<Result<()>> {
        match self.state {
            State::Stopped => Some(Ok(())),
            State::Failed => self.last_error.clone().map(Err),
            _ => None,
        }
    }
}

/// What a pipeline's tasks and its handle share.
pub(crate) struct Shared {
    pub(crate) name: Arc<str>,
    pub(crate) warnings: Warnings,
    pub(super) sink_budget: Budget,
    /// What a sink has reported between its calls.
    pub(super) sink_failure: watch::Sender<Option<Error>>,
    status: watch::Sender<Status>,
    stop: watch::Sender<bool>,
}

impl Shared {
    pub(super) fn new(name: &str, sink_budget: Budget) -> Arc<Self> {
        let (warnings, sink_failure, status, stop) = Default::default();
        Arc::new(Self { name: name.into(), warnings, sink_budget, sink_failure, status, stop })
    }

    pub(super) fn status(&self) -> Status {
        let status = self.status.borrow().clone();
        Status { queued_bytes: self.sink_budget.used(), warnings: self.warnings.counts(), ..status }
    }

    pub(super) fn enter(&self, state: State) {
        self.status.send_modify(|status| {
            status.state = state;
            status.was_ready |= state == State::Running;
            status.retries += u64::from(state == State::Retrying);
        });
    }

    pub(super) fn record_error(&self, error: &Error) {
        self.update_quietly(|status| status.last_error = Some(error.clone()));
    }

    pub(super) fn record_changes(&self, count: usize) {
        self.update_quietly(|status| status.changes += count as u64);
    }

    pub(crate) fn record_retained_log(&self, bytes: u64) {
        self.update_quietly(|status| status.retained_log_bytes = Some(bytes));
    }

    pub(super) fn record_snapshots(&self, progress: &Progress) {
        self.update_quietly(|status| {
            status.snapshots = SnapshotStatus::of(progress, &status.snapshots);
            status.snapshots_waiting = progress.waiting.len();
        });
    }

    pub(super) fn record_save(&self, checkpoint: &Checkpoint) {
        self.update_quietly(|status| status.checkpoint = Some(checkpoint.clone()));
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
        self.stop.send_replace(true);
    }

    pub(super) fn is_stopping(&self) -> bool {
        *self.stop.borrow()
    }

    pub(super) async fn stop_requested(&self) {
        // The sender is in `self`, so this cannot fail.
        let _ = self.stop.subscribe().wait_for(|stop| *stop).await;
    }
}
