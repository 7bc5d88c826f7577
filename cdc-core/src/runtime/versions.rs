//! Versions that grow across restarts and failovers without comparing log positions.
//!
//! A run gives out only numbers below an end that it has saved under its lease, and the next run
//! starts at that end or later. So a new owner outranks all that a deposed one can still write.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::error::{Error, Result};

const RANGE: u64 = 1 << 32;
const LIMIT: u64 = 1 << 63;

pub(super) struct Versions {
    pub(super) next: u64,
    end: u64,
}

impl Versions {
    /// The clock keeps versions growing even if the checkpoint was lost.
    pub(super) fn start(saved_end: u64, now: SystemTime) -> Self {
        let nanos = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let next = u128::from(saved_end).max(nanos).min(LIMIT.into()) as u64;
        Self { next, end: next }
    }

    /// Save a checkpoint before taking the next.
    pub(super) fn skip_to(&mut self, now: SystemTime) {
        self.next = Self::start(self.next, now).next;
        self.end = self.end.max(self.next);
    }

    /// The end to put in the next checkpoint. It moves on with half the range to spare, so that
    /// delivery never waits for the save.
    pub(super) fn reserve(&mut self) -> u64 {
        if self.end - self.next < RANGE / 2 {
            self.end = (self.next + RANGE).min(LIMIT);
        }
        self.end
    }

    /// The first of `count` new versions.
    pub(super) fn take(&mut self, count: usize, saved_end: u64) -> Result<u64> {
        let first = self.next;
        if first + count as u64 > saved_end {
            return Err(Error::fatal(
                "ran out of versions: over 2^31 events came with no checkpoint between them",
            )
            .with_hint("commit the stream's batches, and keep transactions below that size"));
        }
        self.next += count as u64;
        Ok(first)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn at(nanos: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_nanos(nanos)
    }

    #[test]
    fn a_run_starts_at_the_later_of_the_saved_end_and_the_clock() {
        for (saved, clock, first) in [(0, 500, 500), (900, 500, 900)] {
            let mut versions = Versions::start(saved, at(clock));
            let end = versions.reserve();
            assert_eq!(versions.take(3, end).unwrap(), first);
            assert_eq!(versions.take(1, end).unwrap(), first + 3);
        }
    }

    #[test]
    fn the_range_is_renewed_early_but_used_only_once_saved() {
        let mut versions = Versions::start(0, at(0));
        let saved = versions.reserve();
        versions.take(RANGE as usize / 2, saved).unwrap();
        assert_eq!(versions.reserve(), saved);

        versions.take(1, saved).unwrap();
        let renewed = versions.reserve();
        assert!(renewed > saved);
        assert!(versions.take(RANGE as usize / 2, saved).is_err());
        assert_eq!(versions.take(RANGE as usize / 2, renewed).unwrap(), RANGE / 2 + 1);
    }

    #[test]
    fn no_version_reaches_two_to_the_63rd() {
        let mut versions = Versions::start(u64::MAX, at(0));
        let end = versions.reserve();
        assert!(versions.take(1, end).is_err());
    }
}
