use tokio::{sync::watch, time::Instant};

use crate::error::{Error, Result};

/// How long a [`Lease`](crate::Lease) is sure to hold, by this process's clock. Clones share it.
///
/// A fenced save protects only the checkpoint. With this, a process that wakes from a freeze also
/// leaves the sinks alone until it has heard from the store.
#[derive(Clone, Debug)]
pub struct LeaseDeadline(watch::Sender<Option<Instant>>);

impl LeaseDeadline {
    /// No other process can own the pipeline before `deadline`.
    pub fn until(deadline: std::time::Instant) -> Self {
        Self(watch::Sender::new(Some(deadline.into())))
    }

    pub(crate) fn unlimited() -> Self {
        const DECADE: std::time::Duration = std::time::Duration::from_secs(3650 * 86_400);
        Self::until(std::time::Instant::now() + DECADE)
    }

    /// Moves the deadline, unless it has ended. Count from before the renewal was sent.
    pub fn extend(&self, deadline: std::time::Instant) {
        self.0.send_modify(|end| *end = end.map(|_| deadline.into()));
    }

    /// The lease is lost, or given up.
    pub fn end(&self) {
        self.0.send_replace(None);
    }

    /// Waits while it is in doubt.
    pub(crate) async fn confirm(&self) -> Result<()> {
        let is_known = |end: &Option<Instant>| end.is_none_or(|end| Instant::now() < end);
        match self.0.subscribe().wait_for(is_known).await.as_deref() {
            Ok(Some(_)) => Ok(()),
            _ => Err(lost()),
        }
    }

    pub(crate) async fn ended(&self) -> Error {
        let _ = self.0.subscribe().wait_for(Option::is_none).await;
        lost()
    }
}

fn lost() -> Error {
    Error::transient("the lease on the pipeline has ended, and another process may have taken over")
}
