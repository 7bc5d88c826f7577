//! Spaces the flushes out while many tables each have a few changes, for a store in which every write of
//! a table has a fixed cost. A busy table is written in between.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use cdc_core::Opened;
use tokio::time::Instant;

/// So many changes are worth a write of their own.
pub(super) const BUSY_CHANGES: usize = 100;
const LONGEST_DELAY: Duration = Duration::from_secs(30);

pub(super) struct Pace {
    /// The store's own delay, and how many tables it takes in that time.
    limit: (Duration, usize),
    /// The tables that have unsent changes.
    waiting: Arc<AtomicUsize>,
    /// When the oldest of those came, or the busy tables were last sent.
    since: Instant,
}

impl Pace {
    /// Returns the store's policy too, with a delay that follows the number of tables.
    pub(super) fn of(policy: Opened, tables_per_flush: usize) -> (Self, Opened) {
        let (interval, tables) = (policy.max_delay(0, 0), tables_per_flush.max(1));
        let pace =
            Self { limit: (interval, tables), waiting: Arc::default(), since: Instant::now() };
        let waiting = pace.waiting.clone();
        let delay = move || {
            let rounds = waiting.load(Relaxed).div_ceil(tables).try_into().unwrap_or(u32::MAX);
            interval.saturating_mul(rounds).min(LONGEST_DELAY).max(interval)
        };
        (pace, policy.flush_after_with(delay))
    }

    pub(super) fn add_table(&mut self) {
        if self.waiting.fetch_add(1, Relaxed) == 0 {
            self.since = Instant::now();
        }
    }

    /// Call it when some are sent, with the number of those that are not.
    pub(super) fn restart(&mut self, waiting: usize) {
        self.waiting.store(waiting, Relaxed);
        self.since = Instant::now();
    }

    /// Whether a flush has been put off, so that the busy tables must go without it.
    pub(super) fn is_due(&self) -> bool {
        let (interval, tables) = self.limit;
        self.waiting.load(Relaxed) > tables && self.since.elapsed() >= interval
    }
}
