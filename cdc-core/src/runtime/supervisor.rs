//! Starts attempt after attempt, backing off between them.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures::FutureExt;
use tokio::time::Instant;

use super::{
    attempt::{RetryState, attempt},
    monitor::Monitor,
    parts::Parts,
    shared::Shared,
    status::State,
};
use crate::{
    error::{Error, ErrorKind, Result},
    retry::Backoff,
};

/// `held` is dropped only after the outcome is in the status, for a stream to find it there.
pub(super) async fn supervise(parts: Result<Arc<Parts>>, shared: Arc<Shared>, held: impl Send) {
    let stored = parts.as_ref().ok().filter(|parts| !parts.is_ephemeral());
    let requests = stored.map(|parts| &*parts.reloads.requests);
    let mut monitor = shared.is_monitored.then(|| Monitor::new(&shared, requests));
    let run = AssertUnwindSafe(async {
        tokio::select! {
            biased;
            outcome = retry(parts.as_ref().map_err(Error::clone)?, &shared) => outcome,
            Some(never) = async { Some(monitor.as_mut()?.run().await) } => match never {},
        }
    });
    let outcome =
        run.catch_unwind().await.unwrap_or_else(|_| Err(Error::fatal("the offset store panicked")));
    outcome.as_ref().err().into_iter().for_each(|error| shared.record_error(error));
    let state = if outcome.is_ok() { State::Stopped } else { State::Failed };
    if let Some(monitor) = monitor {
        let _ = AssertUnwindSafe(monitor.finish(state)).catch_unwind().await;
    }
    drop(parts);
    shared.enter(state);
    drop(held);
}

async fn retry(parts: &Arc<Parts>, shared: &Arc<Shared>) -> Result<()> {
    let (mut failures, mut failing_since) = (0, None);
    let mut state = RetryState::default();
    loop {
        (state.has_progressed, state.should_restart) = (false, false);
        let error = match attempt(parts, shared, &mut state).await {
            Ok(()) if state.should_restart => continue,
            Err(error) if parts.retry_for.is_zero() => return Err(error),
            Err(error) if error.kind() == ErrorKind::Transient && !shared.is_stopping() => error,
            outcome => return outcome,
        };
        if state.has_progressed {
            (failures, failing_since) = (0, None);
        }
        let failing_for = failing_since.get_or_insert_with(Instant::now).elapsed();
        if failing_for >= parts.retry_for {
            return Err(error.context(format_args!("gave up after {failing_for:.0?}")));
        }
        failures += 1;
        let pause = Backoff::DEFAULT.delay(failures).min(parts.retry_for - failing_for);
        tracing::warn!(pipeline = %shared.name, "retrying in {pause:.0?}: {error}");
        shared.record_error(&error);
        shared.enter(State::Retrying);
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = shared.stop_requested() => return Ok(()),
        }
    }
}
