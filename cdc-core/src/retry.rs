//! Pauses between the attempts of something that keeps failing.

use std::time::Duration;

/// A pause that doubles with each failure, up to a limit.
///
/// ```
/// use std::time::Duration;
///
/// let backoff = cdc_core::retry::Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// assert!((3..=4).contains(&backoff.delay(3).as_secs()));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// What a pipeline uses after a transient error: from 50 ms to 10 s.
    pub const DEFAULT: Self = Self::new(Duration::from_millis(50), Duration::from_secs(10));

    /// Takes the pause after the first failure, and the longest pause.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest }
    }

    /// The pause after so many failures in a row. It is shortened at random by up to a quarter, so
    /// that clients which failed together do not return together.
    pub fn delay(&self, failures: u32) -> Duration {
        let doubled = self.first.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)));
        doubled.min(self.longest).mul_f64(1.0 - fastrand::f64() / 4.0)
    }
}
