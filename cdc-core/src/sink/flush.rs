//! When a sink is flushed, and what it answers.

use std::{fmt, sync::Arc, time::Duration};

use futures::future::BoxFuture;

use crate::{checkpoint::BacklogRecord, error::Result};

/// A sink's flush policy. It is flushed at the first end of a transaction after any limit is met.
///
/// The defaults are 100,000 rows, 32 MiB and one second.
#[derive(Clone, Debug)]
#[must_use]
pub struct Opened {
    pub(crate) rows: usize,
    pub(crate) bytes: usize,
    delay: Delay,
    pub(crate) may_skip_events: bool,
    pub(crate) follows_unlogged_changes: bool,
    pub(crate) keeps_downtimes: bool,
    pub(crate) backlog: Option<Backlog>,
}

#[derive(Clone)]
struct Delay(Arc<dyn Fn() -> Duration + Send + Sync>);

impl fmt::Debug for Delay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0().fmt(f)
    }
}

#[derive(Clone)]
pub(crate) struct Backlog {
    pub(super) location: String,
    is_pending: Arc<dyn Fn() -> bool + Send + Sync>,
}

impl Backlog {
    pub(super) fn record(&self) -> BacklogRecord {
        BacklogRecord { location: self.location.clone(), is_pending: (self.is_pending)() }
    }
}

impl fmt::Debug for Backlog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.record().fmt(f)
    }
}

impl Default for Opened {
    fn default() -> Self {
        Self {
            rows: 100_000,
            bytes: 32 << 20,
            delay: Delay(Arc::new(|| Duration::from_secs(1))),
            may_skip_events: false,
            follows_unlogged_changes: false,
            keeps_downtimes: false,
            backlog: None,
        }
    }
}

impl Opened {
    /// Limits the number of unflushed changes.
    pub fn flush_after_rows(self, rows: usize) -> Self {
        Self { rows, ..self }
    }

    /// Limits the [size](crate::Batch::memory_bytes) of the unflushed batches.
    pub fn flush_after_bytes(self, bytes: usize) -> Self {
        Self { bytes, ..self }
    }

    /// Limits the time since the oldest unflushed write.
    pub fn flush_after(self, delay: Duration) -> Self {
        self.flush_after_with(move || delay)
    }

    /// The same, with a limit that is asked for again after each write.
    pub fn flush_after_with(self, delay: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self { delay: Delay(Arc::new(delay)), ..self }
    }

    /// Lets a spool set an event aside, or deliver it late. That suits a sink of messages, and
    /// would spoil a copy of a table.
    pub fn allow_skipped_events(self) -> Self {
        Self { may_skip_events: true, ..self }
    }

    /// Says that a [mirror](crate::Sink::is_mirror) sees to [cascades](crate::Cascade) and
    /// [removed rows](crate::SchemaChange::removed_rows) itself. Otherwise the pipeline has their
    /// tables read again.
    pub fn follow_unlogged_changes(self) -> Self {
        Self { follows_unlogged_changes: true, ..self }
    }

    /// For a sink that looks into its [downtimes](crate::SinkContext::downtimes) later than at `open`.
    /// They stay in the checkpoint until it [drops them](crate::SinkContext::retain_downtimes).
    pub fn keep_downtimes(self, keeps: bool) -> Self {
        Self { keeps_downtimes: keeps, ..self }
    }

    /// For a sink that acknowledges changes which it has only stored, as a spool does. `location`
    /// names the store for people, and differs from that of any other. `is_pending` says whether
    /// some of what it has acknowledged is still to be delivered.
    ///
    /// While a checkpoint says so, the pipeline refuses to run without that store.
    pub fn with_backlog(
        self,
        location: impl Into<String>,
        is_pending: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Self {
        Self {
            backlog: Some(Backlog { location: location.into(), is_pending: Arc::new(is_pending) }),
            ..self
        }
    }

    /// Whether it [allows that](Self::allow_skipped_events).
    pub fn may_skip_events(&self) -> bool {
        self.may_skip_events
    }

    /// How long a write may stay unflushed, when so many rows and bytes are.
    pub fn max_delay(&self, rows: usize, bytes: usize) -> Duration {
        if rows >= self.rows || bytes >= self.bytes { Duration::ZERO } else { self.delay.0() }
    }
}

/// The outcome of [`Sink::flush`](crate::Sink::flush).
#[must_use = "nothing is durable until it is confirmed"]
pub struct Flushed(Option<BoxFuture<'static, Result<()>>>);

impl Flushed {
    /// Everything is durable now.
    pub fn done() -> Self {
        Self(None)
    }

    /// Everything is durable once `confirmation` succeeds. Writes go on meanwhile.
    ///
    /// Confirmations are awaited one at a time, in order, and at most four are outstanding.
    pub fn later(confirmation: impl Future<Output = Result<()>> + Send + 'static) -> Self {
        Self(Some(Box::pin(confirmation)))
    }

    /// Waits until everything is durable, for a sink that drives another.
    pub async fn confirmed(self) -> Result<()> {
        match self.0 {
            Some(confirmation) => confirmation.await,
            None => Ok(()),
        }
    }
}

opaque_debug!(Flushed);
