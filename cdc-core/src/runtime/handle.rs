use std::{fmt, sync::Arc, time::Duration};

use tokio::task::AbortHandle;

use super::{
    catch_up::caught_up,
    reload::{Reloader, Reloads},
    shared::Shared,
    status::{State, Status},
};
use crate::{
    checkpoint::{Checkpoint, SinkSet},
    error::{Error, Result},
    source::TableReader,
};

/// The handle of a running pipeline. Dropping it is like a crash, and as safe.
#[must_use = "dropping the handle stops the pipeline"]
pub struct Pipeline {
    pub(super) shared: Arc<Shared>,
    pub(super) reloads: Result<Arc<Reloads>>,
    pub(super) task: AbortHandle,
}

impl Pipeline {
    /// Waits until the starting position is saved. Whatever is committed later will be delivered.
    pub async fn ready(&self) -> Result<()> {
        self.shared.ready().await
    }

    /// Waits until the snapshots are done, and the sinks have made durable all that was committed
    /// before this was first awaited. The pipeline goes on. It fails if a table is paused, and from Kafka.
    pub fn caught_up(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        caught_up(self.shared.clone(), self.reloads.clone())
    }

    /// What it is doing now.
    pub fn status(&self) -> Status {
        self.shared.status()
    }

    /// Has the existing rows of the tables that match these [patterns](crate::TablePattern) read
    /// again, beside the log. It returns once the request is stored, so a restart does not lose it.
    pub async fn snapshot(&self, tables: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        self.reloads.clone()?.requests.add(patterns(tables), SinkSet::All).await
    }

    /// The same for the sinks of these [names](crate::Route::name) alone.
    pub async fn snapshot_for(
        &self,
        sinks: impl IntoIterator<Item = impl AsRef<str>>,
        tables: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<()> {
        let (reloads, sinks) = (self.reloads.clone()?, self.shared.sinks.select(sinks)?);
        reloads.requests.add(patterns(tables), sinks).await
    }

    /// A handle by which to change its transforms and its table filter while it runs.
    pub fn reloader(&self) -> Reloader {
        Reloader { shared: self.shared.clone(), reloads: self.reloads.clone() }
    }

    /// Waits until it has failed, caught up or been shut down. It is cancel-safe.
    pub async fn join(&self) -> Result<()> {
        self.shared.ended().await
    }

    /// Stops reading, lets the sinks flush, and saves the checkpoint, within a few seconds.
    ///
    /// The sinks go on with what is queued for two seconds, and then to the end of a transaction. A
    /// call that is still under way after five is cancelled. What is left comes again in the next run.
    pub async fn shutdown(&self) -> Result<()> {
        self.shared.request_stop();
        self.join().await
    }

    /// The same, in no more than this time. The sinks have four fifths of it. If even the offset store
    /// does not answer by then, the pipeline is dropped, which is as safe as a crash, and this fails.
    pub async fn shutdown_within(&self, limit: Duration) -> Result<()> {
        self.shared.request_stop_within(limit / 5 * 4);
        tokio::time::timeout(limit, self.join()).await.unwrap_or_else(|_| {
            let error =
                Error::fatal(format!("it did not stop in {limit:?}; the last changes will repeat"));
            self.task.abort();
            self.shared.record_error(&error);
            self.shared.enter(State::Failed);
            Err(error)
        })
    }

    /// What its sinks have flushed, which can be ahead of what it has saved.
    pub(crate) fn durable(&self) -> Option<Checkpoint> {
        self.shared.lag().durable.clone()
    }

    pub(crate) async fn has_requests(&self) -> Result<bool> {
        Ok(!self.reloads.clone()?.requests.stored().await?.is_empty())
    }

    pub(crate) fn reader(&self) -> Result<Arc<dyn TableReader>> {
        Ok(self.reloads.clone()?.reader())
    }
}

pub(crate) fn patterns(tables: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    tables.into_iter().map(|pattern| pattern.as_ref().into()).collect()
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline")
            .field("name", &self.shared.name)
            .field("state", &self.shared.state())
            .finish_non_exhaustive()
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.task.abort();
    }
}
