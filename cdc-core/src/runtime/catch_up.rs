//! Waits until a running pipeline has delivered what its source had at one moment.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{attempt::refuse_pauses, reload::Reloads, shared::Shared};
use crate::{
    error::{Error, ErrorKind, Result},
    retry::Backoff,
    source::LogEnd,
};

const POLL: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(50));

pub(super) async fn caught_up(shared: Arc<Shared>, reloads: Result<Arc<Reloads>>) -> Result<()> {
    let wait = async {
        let reloads = reloads?;
        shared.ready().await?;
        wait(&shared, &reloads, &*log_end(&reloads).await?).await
    };
    tokio::select! {
        biased;
        outcome = wait => outcome,
        outcome = shared.ended() => outcome.and(Err(Error::fatal("the pipeline stopped before it caught up"))),
    }
}

async fn log_end(reloads: &Reloads) -> Result<Box<dyn LogEnd>> {
    let mut failures = 0;
    loop {
        let mut session = reloads.reader().session();
        match session.log_end().await {
            Err(error) if error.kind() == ErrorKind::Transient => failures += 1,
            end => {
                session.close().await;
                return end?
                    .ok_or_else(|| Error::fatal("this source cannot say where its log ends"));
            }
        }
        sleep(Backoff::DEFAULT.delay(failures)).await;
    }
}

async fn wait(shared: &Shared, reloads: &Reloads, end: &dyn LogEnd) -> Result<()> {
    // Those that are queued later are not waited for, since there may always be more.
    let mut keys = None;
    for turn in 1.. {
        let durable = shared.lag().durable.clone();
        if let Some(at) = durable.filter(|at| end.is_reached(&at.position).unwrap_or(false)) {
            refuse_pauses(shared)?;
            let keys = keys.get_or_insert_with(|| at.snapshots.keys.clone());
            for (table, awaited) in keys.iter_mut() {
                awaited.retain(|key| at.snapshots.keys(table).contains(key));
            }
            let is_read = !at.snapshots.has_tables() && keys.iter().all(|(_, it)| it.is_empty());
            // A request leaves the store only once a checkpoint has its tables.
            if is_read
                && shared.holds.stale().is_empty()
                && reloads.requests.stored().await?.is_empty()
                && shared.lag().durable.as_ref().is_some_and(|it| !it.snapshots.has_tables())
            {
                break;
            }
        }
        sleep(POLL.delay(turn)).await;
    }
    Ok(())
}
