//! Applies the edits of a running pipeline's config.
//!
//! The file is read by its name every so often. Unlike a watch on it, that also sees a symbolic link
//! being swapped, and works on any file system.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use cdc_core::{ErrorKind, Reloader, Result};
use tokio::time::sleep;

use crate::config::{self, Settings};

const INTERVAL: Duration = Duration::from_millis(400);
const SECOND_THOUGHTS: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_secs(5);

/// The file's text, or why it cannot be read.
type Reading = std::result::Result<String, String>;

pub(crate) struct Watcher {
    path: PathBuf,
    in_force: Settings,
    /// Set if a reload was overtaken by a further edit, and so may have taken effect: whether it
    /// had a source.
    overtaken: Option<bool>,
}

impl Watcher {
    pub(crate) fn new(path: PathBuf, in_force: Settings) -> Self {
        Self { path, in_force, overtaken: None }
    }

    pub(crate) async fn run(mut self, text: String, reloader: Reloader) -> Infallible {
        self.in_force.warn_of_idle_routes();
        let path = self.path.clone();
        let mut seen = next_edit(&path, &Ok(text)).await;
        loop {
            let handle = async {
                self.apply(&seen, &reloader).await;
                std::future::pending::<Infallible>().await
            };
            seen = tokio::select! {
                never = handle => return never,
                edit = next_edit(&path, &seen) => edit,
            };
        }
    }

    async fn apply(&mut self, reading: &Reading, reloader: &Reloader) {
        let text = match reading {
            Ok(text) => text,
            Err(cause) => return tracing::warn!("the old settings stay: {cause}"),
        };
        while let Err(error) = self.try_apply(text, reloader).await {
            tracing::warn!("the old settings stay: {error}");
            if error.kind() != ErrorKind::Transient {
                break;
            }
            sleep(RETRY).await;
        }
    }

    async fn try_apply(&mut self, text: &str, reloader: &Reloader) -> Result<()> {
        let edited = self.in_force.edited(&self.path, text)?;
        if edited.lacks_keys_of(&self.in_force) {
            tracing::info!(
                "the edit removes settings, so it waits {SECOND_THOUGHTS:?} in case the file is half written"
            );
            sleep(SECOND_THOUGHTS).await;
        }
        if edited != self.in_force || self.overtaken.is_some() {
            let with_source = self.overtaken == Some(true) || !edited.has_filter_of(&self.in_force);
            let earlier = self.overtaken.replace(with_source);
            let outcome = config::reload(reloader, &self.path, text, with_source).await;
            self.overtaken = earlier.filter(|_| outcome.is_err());
            self.in_force = outcome.map(|()| edited)?;
        }
        self.in_force.warn_of_idle_routes();
        tracing::info!("reloaded {}", self.path.display());
        Ok(())
    }
}

/// It must read the same twice, since half a file can be a valid config that lacks a mask.
async fn next_edit(path: &Path, seen: &Reading) -> Reading {
    let mut earlier = seen.clone();
    loop {
        sleep(INTERVAL).await;
        let file = path.to_path_buf();
        let read = tokio::task::spawn_blocking(move || {
            config::read_file(&file).map_err(|it| it.to_string())
        });
        let reading = read.await.unwrap_or_else(|cause| Err(cause.to_string()));
        if reading == earlier && reading != *seen {
            return reading;
        }
        earlier = reading;
    }
}
