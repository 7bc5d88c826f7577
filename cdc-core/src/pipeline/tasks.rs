//! Waits for the tasks of an attempt, and decides what one's failure means for the others.

use std::time::Duration;

use tokio::task::JoinSet;

use super::shared::Shared;
use crate::{Error, Result};

/// How long a failed attempt waits for its last save.
const LAST_SAVE: Duration = Duration::from_secs(1);

pub(super) enum Failure {
    /// The source, a transform, or a sink that has flushed everything: what is already queued is
    /// still delivered and checkpointed.
    Upstream(Error),
    /// A sink or the store: nothing more can be delivered.
    Downstream(Error),
}

pub(super) type Tasks = JoinSet<Result<(), Failure>>;

pub(super) async fn join(mut tasks: Tasks, mut saver: Tasks, shared: &Shared) -> Result<()> {
    let (mut outcome, mut reports) = (Ok(()), shared.sink_failure.subscribe());
    while !(tasks.is_empty() && saver.is_empty()) {
        let ended = tokio::select! {
            Some(ended) = tasks.join_next() => ended,
            Some(ended) = saver.join_next() => ended,
            () = async { drop(reports.wait_for(Option::is_some).await) } => {
                let reported = shared.sink_failure.send_replace(None);
                Ok(reported.map_or(Ok(()), |error| Err(Failure::Downstream(error))))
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
                tasks.shutdown().await;
                // Otherwise a sink that fails sooner than the next save would never get further.
                let _ = tokio::time::timeout(LAST_SAVE, saver.join_next()).await;
                saver.shutdown().await;
                return Err(error);
            }
        }
    }
    outcome
}
