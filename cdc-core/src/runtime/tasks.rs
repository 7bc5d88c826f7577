//! Waits for the tasks of an attempt, and decides what one's failure means for the others.

use std::time::Duration;

use tokio::{task::JoinSet, time::timeout};

use super::shared::Shared;
use crate::error::{Error, Result};

/// How long the last save may take, once the other tasks have been cancelled.
const LAST_SAVE: Duration = Duration::from_secs(1);

pub(super) enum Failure {
    /// The source, a transform, or a sink that has flushed everything: what is already queued is
    /// still delivered and checkpointed.
    Upstream(Error),
    /// A sink or the store: nothing more can be delivered.
    Downstream(Error),
}

pub(super) type Tasks = JoinSet<Result<(), Failure>>;

pub(super) async fn join_tasks(
    mut tasks: Tasks,
    saver: impl Future<Output = Result<()>> + Send + 'static,
    shared: &Shared,
) -> Result<()> {
    let mut saving = Tasks::new();
    saving.spawn(async { saver.await.map_err(Failure::Downstream) });
    let (mut outcome, mut reports) = (Ok(()), shared.sink_failure.subscribe());
    let mut overdue = std::pin::pin!(shared.stop_overdue());
    while !(tasks.is_empty() && saving.is_empty()) {
        let ended = tokio::select! {
            Some(ended) = tasks.join_next() => ended,
            Some(ended) = saving.join_next() => ended,
            () = async { drop(reports.wait_for(Option::is_some).await) } => {
                let reported = shared.sink_failure.send_replace(None);
                Ok(reported.map_or(Ok(()), |error| Err(Failure::Downstream(error))))
            }
            () = &mut overdue => {
                let message = "stopping without waiting any longer; what is not durable comes again";
                tracing::warn!(pipeline = %shared.name, "{message}");
                return outcome.and(cancel(tasks, saving).await);
            }
        };
        match ended
            .unwrap_or_else(|panic| Err(Failure::Downstream(Error::fatal(panic.to_string()))))
        {
            Ok(()) => {}
            Err(Failure::Upstream(error)) => {
                shared.record_error(&error);
                outcome = Err(error);
            }
            Err(Failure::Downstream(error)) => {
                let _ = cancel(tasks, saving).await;
                return Err(error);
            }
        }
    }
    outcome
}

/// Saves what is durable, or a sink that fails sooner than the next save would never get further.
async fn cancel(mut tasks: Tasks, mut saving: Tasks) -> Result<()> {
    tasks.shutdown().await;
    let saved = timeout(LAST_SAVE, saving.join_next()).await;
    saving.shutdown().await;
    match saved {
        Ok(Some(Ok(Err(Failure::Downstream(error) | Failure::Upstream(error))))) => Err(error),
        Ok(_) => Ok(()),
        Err(_) => Err(Error::transient(
            "the offset store did not answer, so the last checkpoint is not saved",
        )),
    }
}
