//! How far the sinks are behind.
//!
//! The age of the last change would grow while nothing is written, and the age of the oldest one in
//! the queue misses a source that has stalled. So it is the greater of that second age and the time
//! for which the log has been known to go on past what is durable.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tokio::time::Instant;

use crate::{checkpoint::Checkpoint, model::Batch, source::LogEnd};

/// Batches within so many microseconds of each other share an entry.
const GRAIN: i64 = 100_000;

#[derive(Default)]
pub(crate) struct Lag {
    /// For what is not yet durable: a last version, and the earliest commit time up to it.
    pending: VecDeque<(u64, i64)>,
    pub(crate) durable: Option<Checkpoint>,
    /// The log's end at the oldest look that has yet to be reached, or none if that look failed.
    goal: Option<(Instant, Option<Arc<dyn LogEnd>>)>,
    latest: Option<(Instant, Arc<dyn LogEnd>)>,
}

impl Lag {
    pub(crate) fn note_sent(&mut self, batch: &Batch) {
        let Some(meta) = batch.events().find_map(|event| event.meta()) else { return };
        let Some(committed) = meta.transaction().committed_at().unix_micros() else { return };
        match self.pending.back_mut() {
            Some((version, time)) if time.abs_diff(committed) < GRAIN as u64 => {
                *version = batch.first_version
            }
            _ => self.pending.push_back((batch.first_version, committed)),
        }
    }

    pub(crate) fn note_durable(&mut self, at: &Checkpoint, next_version: u64) {
        while self.pending.pop_front_if(|(version, _)| *version < next_version).is_some() {}
        self.durable = Some(at.clone());
    }

    /// Takes none if the source did not answer.
    pub(super) fn note_end(&mut self, end: Option<Box<dyn LogEnd>>) {
        let (now, end) = (Instant::now(), end.map(Arc::from));
        self.forget_reached();
        let (_, goal) = self.goal.get_or_insert((now, None));
        *goal = goal.take().or(end.clone());
        self.latest = end.map(|end| (now, end));
    }

    fn forget_reached(&mut self) {
        let at = self.durable.as_ref().map(|at| &at.position);
        let is_reached =
            |end: &dyn LogEnd| at.is_some_and(|at| end.is_reached(at).unwrap_or(false));
        // After a failover, an earlier end may be in a log that is gone.
        let ahead = self.latest.clone().filter(|(_, end)| !is_reached(&**end));
        let has_caught_up = self.latest.is_some() && ahead.is_none();
        if self
            .goal
            .take_if(|(_, end)| has_caught_up || end.as_deref().is_some_and(is_reached))
            .is_some()
        {
            self.goal = ahead.map(|(seen, end)| (seen, Some(end)));
        }
    }

    pub(crate) fn time(&mut self) -> Duration {
        self.forget_reached();
        let oldest = self.pending.iter().map(|(_, time)| (*time).max(0) as u64).min();
        let age = oldest.and_then(|it| {
            SystemTime::now().duration_since(UNIX_EPOCH + Duration::from_micros(it)).ok()
        });
        age.max(self.goal.as_ref().map(|(since, _)| since.elapsed())).unwrap_or_default()
    }

    pub(crate) fn bytes(&self) -> Option<u64> {
        self.latest.as_ref()?.1.bytes_after(&self.durable.as_ref()?.position)
    }
}
