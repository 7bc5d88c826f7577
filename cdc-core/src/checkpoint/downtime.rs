use std::{
    ops::Range,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use super::Checkpoint;

/// Beyond so many for one sink, the oldest are joined.
const MOST_KEPT: usize = 8;

/// The time from a checkpoint to the start that resumed from it. If a sink's store has anything from
/// then, the pipeline crashed or the checkpoint was restored, and the log will be replayed on top of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Downtime {
    /// In Unix microseconds.
    from: u64,
    until: u64,
    versions_end: u64,
}

impl Downtime {
    /// By the clocks of the two processes. It is empty if the checkpoint has no time.
    pub fn times(&self) -> Range<SystemTime> {
        let time = |micros| UNIX_EPOCH.checked_add(Duration::from_micros(micros));
        time(self.from).unwrap_or(UNIX_EPOCH)..time(self.until).unwrap_or(UNIX_EPOCH)
    }

    /// Every version that was given out before it is below this.
    pub fn versions_end(&self) -> u64 {
        self.versions_end
    }

    /// Those that a sink has kept, and the one that ends now.
    pub(crate) fn since(saved: &Checkpoint, mut kept: Vec<Self>) -> Vec<Self> {
        let until = unix_micros();
        let from = saved.saved_at.unwrap_or(until);
        kept.push(Self { from, until, versions_end: saved.versions_end });
        if kept.len() > MOST_KEPT {
            kept[0].until = kept.remove(1).until;
        }
        kept
    }
}

pub(super) fn unix_micros() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Position;

    #[test]
    fn many_starts_take_little_room_and_leave_no_time_out() {
        let mut saved = Checkpoint::at(Position::new("", "", String::new()));
        let (mut kept, mut all) = (Vec::new(), Vec::new());
        for start in 0..20 {
            saved = Checkpoint { versions_end: start, ..saved.stamped() };
            kept = Downtime::since(&saved, kept);
            all.extend(kept.last().cloned());
        }
        assert_eq!((kept.len(), kept[0].versions_end), (MOST_KEPT, 0));
        let covers = |it: &Downtime| kept.iter().any(|k| k.from <= it.from && it.until <= k.until);
        assert!(all.iter().all(covers));
    }
}
