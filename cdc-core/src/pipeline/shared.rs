use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::SystemTime,
};

use tokio::sync::watch;

use super::{SnapshotStatus, State, Status, monitor::Lag, queue::Budget};
use crate::{Batch, Checkpoint, Error, Result, Warnings, snapshot::Progress};

/// What a pipeline's tasks and its handle share.
pub(crate) struct Shared {
    pub(crate) name: Arc<str>,
    pub(crate) warnings: Warnings,
    /// It runs beside the owner, for a verification.
    pub(crate) is_bystander: bool,
    lag: Mutex<Lag>,
    pub(super) sink_budget: Budget,
    /// What a sink has reported between its calls.
    pub(super) sink_failure: watch::Sender<Option<Error>>,
    status: watch::Sender<Status>,
    stop: watch::Sender<bool>,
}

impl Shared {
    pub(super) fn new(name: &str, sink_budget: Budget, is_bystander: bool) -> Arc<Self> {
        let (name, (warnings, lag, sink_failure, status, stop)) = (name.into(), Default::default());
        Arc::new(Self {
            name,
            warnings,
            is_bystander,
            lag,
            sink_budget,
            sink_failure,
            status,
            stop,
        })
    }

    pub(crate) fn status(&self) -> Status {
        let mut status = self.status.borrow().clone();
        if status.state == State::Standby {
            (status.owner, status.retained_log_bytes) = (None, None);
        } else if status.was_ready {
            let mut lag = self.lag();
            (status.lag, status.lag_bytes) = (Some(lag.time()), lag.bytes());
        }
        Status { queued_bytes: self.sink_budget.used(), warnings: self.warnings.counts(), ..status }
    }

    /// A verification's own steps would be taken for the owner's.
    pub(super) fn log(&self, message: std::fmt::Arguments<'_>) {
        if !self.is_bystander {
            tracing::info!(pipeline = %self.name, "{message}");
        }
    }

    pub(super) fn state(&self) -> State {
        self.status.borrow().state
    }

    pub(super) fn lag(&self) -> MutexGuard<'_, Lag> {
        self.lag.lock().unwrap_or_else(PoisonError::into_inner)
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
