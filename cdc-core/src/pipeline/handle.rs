use std::sync::Arc;

use tokio::task::AbortHandle;

use super::{PipelineBuilder, Reloader, Status, reload::Reloads, shared::Shared};
use crate::{Checkpoint, Result};

/// The handle of a running pipeline. Dropping it is like a crash, and as safe.
#[must_use = "dropping the handle stops the pipeline"]
pub struct Pipeline {
    pub(super) shared: Arc<Shared>,
    pub(super) reloads: Result<Arc<Reloads>>,
    pub(super) task: AbortHandle,
}

impl Pipeline {
    /// Starts to describe a pipeline. The name identifies its checkpoint in the offset store.
    pub fn builder(name: impl Into<String>) -> PipelineBuilder {
        PipelineBuilder::new(name.into())
    }

    /// Waits until the starting position is saved. Whatever is committed later will be delivered.
    pub async fn ready(&self) -> Result<()> {
        self.shared.ready().await
    }

    /// What it is doing now.
    pub fn status(&self) -> Status {
        self.shared.status()
    }

    /// Has the existing rows of the tables that match these [patterns](crate::TablePattern) read
    /// again, beside the log. It returns once the request is stored, so a restart does not lose it.
    pub async fn snapshot(&self, tables: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        self.reloads
            .clone()?
            .requests
            .add(tables.into_iter().map(|it| it.as_ref().into()).collect())
            .await
    }

    /// A handle by which to change its transforms and its table filter while it runs.
    pub fn reloader(&self) -> Reloader {
        Reloader { shared: self.shared.clone(), reloads: self.reloads.clone() }
    }

    /// Waits until it has failed, caught up or been shut down. It is cancel-safe.
    pub async fn join(&self) -> Result<()> {
        self.shared.ended().await
    }

    /// Stops reading, lets the sinks finish and flush what is queued, and saves the checkpoint.
    ///
    /// This waits for as long as a sink stalls. To give up, drop the handle.
    pub async fn shutdown(&self) -> Result<()> {
        self.shared.request_stop();
        self.join().await
    }

    /// What its sinks have flushed, which can be ahead of what it has saved.
    pub(crate) fn durable(&self) -> Option<Checkpoint> {
        self.shared.lag().durable.clone()
    }

    pub(crate) async fn has_requests(&self) -> Result<bool> {
        let requests = &self.reloads.clone()?.requests;
        Ok(!requests.store.requests(&requests.cx).await?.is_empty())
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.task.abort();
    }
}
