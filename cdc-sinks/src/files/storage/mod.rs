//! The few operations that a commit needs of a file system. Paths are relative to the sink's folder.

#[cfg(feature = "hdfs")]
mod hdfs;
mod local;
mod location;
#[cfg(feature = "s3")]
mod s3;

use std::{fs::File, sync::Arc, time::Duration};

use bytes::Bytes;
use cdc_core::{Result, async_trait};
use cdc_net::within;

pub(super) use self::location::Location;

#[async_trait]
trait Storage: Send + Sync {
    /// Durably writes a file, which may show before it is whole.
    async fn put(&self, path: &str, content: Bytes) -> Result<()>;

    /// Durably makes a whole file appear, and returns false if there is one. `draft` is a path that
    /// it may use on the way.
    async fn create(&self, path: &str, draft: &str, content: Bytes) -> Result<bool>;

    /// Durably makes a whole file appear elsewhere. If it is gone, it has been moved already.
    async fn publish(&self, from: &str, to: &str) -> Result<()>;

    async fn get(&self, path: &str) -> Result<Option<Bytes>>;

    /// The files at any depth, relative to `folder`, which need not exist.
    async fn list(&self, folder: &str) -> Result<Vec<String>>;

    /// The file need not exist.
    async fn delete(&self, path: &str) -> Result<()>;

    /// Locks a file, where the end of a process lets go of it.
    async fn lock(&self, _path: &str) -> Result<Lock> {
        Ok(Lock::Unsupported)
    }
}

pub(super) enum Lock {
    Held { _file: File },
    Busy,
    Unsupported,
}

/// Logs a step that has changed the folder.
fn trace(step: &str, path: &str) {
    tracing::debug!(step, path);
}

/// A connected [`Location`]. Each operation has a deadline, and its error names the file.
#[derive(Clone)]
pub(super) struct Folder {
    storage: Arc<dyn Storage>,
    name: Arc<str>,
    timeout: Duration,
}

impl Folder {
    pub(super) fn name(&self) -> &str {
        &self.name
    }

    async fn run<T>(&self, path: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = within(self.timeout, work).await;
        outcome.map_err(|error| error.context(format_args!("{}/{path}", self.name)))
    }

    pub(super) async fn put(&self, path: &str, content: impl Into<Bytes>) -> Result<()> {
        self.put_quietly(path, content).await.inspect(|()| trace("put", path))
    }

    /// For a file that is no step of a commit.
    pub(super) async fn put_quietly(&self, path: &str, content: impl Into<Bytes>) -> Result<()> {
        self.run(path, self.storage.put(path, content.into())).await
    }

    pub(super) async fn create(&self, path: &str, draft: &str, content: Bytes) -> Result<bool> {
        let outcome = self.run(path, self.storage.create(path, draft, content)).await;
        outcome.inspect(|_| trace("create", path))
    }

    pub(super) async fn publish(&self, from: &str, to: &str) -> Result<()> {
        self.run(to, self.storage.publish(from, to)).await.inspect(|()| trace("publish", to))
    }

    pub(super) async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        self.run(path, self.storage.get(path)).await
    }

    pub(super) async fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.run(folder, self.storage.list(folder)).await
    }

    pub(super) async fn delete(&self, path: &str) -> Result<()> {
        self.run(path, self.storage.delete(path)).await.inspect(|()| trace("delete", path))
    }

    pub(super) async fn lock(&self, path: &str) -> Result<Lock> {
        self.run(path, self.storage.lock(path)).await
    }
}
