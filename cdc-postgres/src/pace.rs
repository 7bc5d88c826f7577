//! When to stop reading for a moment, so that the server sends faster.
//!
//! The server makes a system call for each row. While its reader keeps up, each also becomes a
//! packet and a wake-up, which halves its speed. A reader that pauses, with a receive buffer that
//! cannot grow, lets rows gather in the server's socket and leave in full packets.
//!
//! That must never make the server wait, as it would on a slow link or with a small send buffer.
//! Each message says when it was sent, which shows both whether rows are queued already and whether
//! the last pause held the server up. All times are microseconds.

/// A send buffer of Linux's largest size fills in about twice this.
const LONGEST_PAUSE: i64 = 28_000;
const STEP: i64 = 2000;
/// A message that took less than this longer than the quickest has not waited in a queue.
const PROMPT: i64 = 1000;
/// The two clocks may drift apart by one part in so many.
const DRIFT: i64 = 1000;

pub(crate) struct Pacer {
    pause: i64,
    /// By the server's clock.
    last_sent: i64,
    /// The least by which the reader's clock has been ahead of a message's, and when.
    lead: Option<(i64, i64)>,
    /// By the server's clock, until a message shows what the pause did.
    resumed_at: i64,
}

impl Pacer {
    pub(crate) fn new() -> Self {
        Self { pause: LONGEST_PAUSE / 2, last_sent: 0, lead: None, resumed_at: i64::MAX }
    }

    #[inline]
    pub(crate) fn saw(&mut self, sent_at: i64) {
        if sent_at >= self.resumed_at {
            self.pause = match self.resumed_at.saturating_sub(self.last_sent) {
                ..STEP => (self.pause + STEP).min(LONGEST_PAUSE),
                held_up => self.pause - held_up.min(self.pause / 4),
            };
            self.resumed_at = i64::MAX;
        }
        self.last_sent = sent_at;
    }

    /// How long to pause, with every message so far dealt with.
    pub(crate) fn pause(&mut self, now: i64) -> Option<i64> {
        let lead = now.saturating_sub(self.last_sent);
        let least = self
            .lead
            .map_or(lead, |(least, at)| lead.min(least.saturating_add((now - at) / DRIFT)));
        if least == lead {
            self.lead = Some((lead, now));
        }
        let is_due = lead.saturating_sub(least) < PROMPT && self.resumed_at == i64::MAX;
        is_due.then(|| {
            self.resumed_at = (now + self.pause).saturating_sub(least);
            self.pause
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The server's clock is an hour behind.
    const SKEW: i64 = 3_600_000_000;

    /// The last pause, with a server whose socket is full after `room` of one.
    fn settled_pause(room: i64) -> i64 {
        let mut pacer = Pacer::new();
        let mut now = SKEW;
        let mut pause = 0;
        for _ in 0..50 {
            pacer.saw(now - SKEW);
            pause = pacer.pause(now).unwrap();
            pacer.saw(now + pause.min(room) - 1 - SKEW);
            now += pause + 100;
        }
        pause
    }

    #[test]
    fn a_pause_is_as_long_as_the_server_can_go_on_sending() {
        assert_eq!(settled_pause(1_000_000), LONGEST_PAUSE);
        assert!((4000..=5000 + 2 * STEP).contains(&settled_pause(5000)));
    }

    #[test]
    fn there_is_none_while_rows_are_queued() {
        let mut pacer = Pacer::new();
        pacer.saw(0);
        assert!(pacer.pause(SKEW).is_some());
        for sent_at in (20_000..2_000_000).step_by(100) {
            pacer.saw(sent_at);
            assert_eq!(pacer.pause(SKEW + sent_at + 50_000), None);
        }
    }
}
