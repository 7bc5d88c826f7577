//! Starts attempt after attempt, backing off between them.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::time::Instant;

use super::{
    State,
    attempt::{Memory, Parts, attempt},
    monitor::Monitor,
    shared::Shared,
};
use crate::{Error, ErrorKind, Result};

const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(10);

/// `held` is dropped only after the outcome is in the status, for a stream to find it there.
pub(super) async fn supervise(parts: Result<Parts>, shared: Arc<Shared>, held: impl Send) {
    let stored = parts.as_ref().ok().filter(|parts| !parts.is_ephemeral);
    let mut monitor = Monitor::new(&shared, stored.map(|parts| &*parts.requests));
    let run = AssertUnwindSafe(async {
        tokio::select! {
            biased;
            outcome = retry(parts.as_ref().map_err(Error::clone)?, &shared) => outcome,
            never = monitor.run(), if !shared.is_bystander => match never {},
        }
    });
    let outcome =
        run.catch_unwind().await.unwrap_or_else(|_| Err(Error::fatal("the offset store panicked")));
    outcome.as_ref().err().into_iter().for_each(|error| shared.record_error(error));
    let state = if outcome.is_ok() { State::Stopped } else { State::Failed };
    if !shared.is_bystander {
        let _ = AssertUnwindSafe(monitor.finish(state)).catch_unwind().await;
    }
    drop(parts);
    shared.enter(state);
    drop(held);
}

async fn retry(parts: &Parts, shared: &Arc<Shared>) -> Result<()> {
    let mut delay = FIRST_DELAY;
    let mut failing_since = None;
    let mut memory = Memory::default();
    loop {
        (memory.has_progressed, memory.has_sequel) = (false, false);
        let error = match attempt(parts, shared, &mut memory).await {
            Ok(()) if memory.has_sequel => continue,
            Err(error) if shared.is_bystander => return Err(error),
            Err(error) if error.kind() == ErrorKind::Transient && !shared.is_stopping() => error,
            outcome => return outcome,
        };
        if memory.has_progressed {
            (delay, failing_since) = (FIRST_DELAY, None);
        }
        let failing_for = failing_since.get_or_insert_with(Instant::now).elapsed();
        if failing_for >= parts.retry_for {
            return Err(error.context(format_args!("gave up after {failing_for:.0?}")));
        }
        let pause = delay.min(parts.retry_for - failing_for);
        tracing::warn!(pipeline = %shared.name, "retrying in {pause:.0?}: {error}");
        shared.record_error(&error);
        shared.enter(State::Retrying);
        tokio::select! {
            () = tokio::time::sleep(pause) => delay = (delay * 2).min(LONGEST_DELAY),
            () = shared.stop_requested() => return Ok(()),
        }
    }
}
