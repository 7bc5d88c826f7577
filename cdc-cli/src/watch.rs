//! Applies the edits of a running pipeline's config.
//!
//! The file is read by its name every so often. Unlike a watch on it, that also sees a symbolic link
//! being swapped, and works on any file system.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use cdc_config::Config;
use cdc_core::{ErrorKind, Reloader, Result};
use tokio::time::sleep;

const INTERVAL: Duration = Duration::from_millis(400);
const REMOVAL_DELAY: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_secs(5);

/// The file's text, or why it cannot be read.
type FileText = std::result::Result<String, String>;

pub(crate) struct Watcher {
    path: PathBuf,
    current: Config,
    /// Set if a further edit cancelled a reload, which may still have taken effect. It is true if
    /// that reload replaced the source.
    cancelled_reload: Option<bool>,
}

impl Watcher {
    pub(crate) fn new(path: PathBuf, current: Config) -> Self {
        Self { path, current, cancelled_reload: None }
    }

    pub(crate) async fn run(mut self, text: String, reloader: Reloader) -> Infallible {
        self.warn_of_unmatched_labels();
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

    async fn apply(&mut self, reading: &FileText, reloader: &Reloader) {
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
        let edited = crate::config::parse(text, &self.path)?;
        self.current.check_edit(&edited)?;
        if edited.lacks_keys_of(&self.current) {
            tracing::info!(
                "the edit removes settings, so it waits {REMOVAL_DELAY:?} in case the file is half written"
            );
            sleep(REMOVAL_DELAY).await;
        }
        if !edited.has_settings_of(&self.current) || self.cancelled_reload.is_some() {
            let with_source =
                self.cancelled_reload == Some(true) || !edited.has_table_filter_of(&self.current);
            let earlier = self.cancelled_reload.replace(with_source);
            let outcome = edited.reload(reloader, with_source).await;
            self.cancelled_reload = earlier.filter(|_| outcome.is_err());
            self.current = outcome.map(|()| edited)?;
        }
        self.warn_of_unmatched_labels();
        tracing::info!("reloaded {}", self.path.display());
        Ok(())
    }

    fn warn_of_unmatched_labels(&self) {
        for key in self.current.unmatched_labels() {
            tracing::warn!("no rule gives the label that {key} names");
        }
    }
}

/// It must read the same twice, since half a file can be a valid config that lacks a mask.
async fn next_edit(path: &Path, seen: &FileText) -> FileText {
    let mut earlier = seen.clone();
    loop {
        sleep(INTERVAL).await;
        let file = path.to_path_buf();
        let read = tokio::task::spawn_blocking(move || {
            Config::read_text(&file).map_err(|it| it.to_string())
        });
        let reading = read.await.unwrap_or_else(|cause| Err(cause.to_string()));
        if reading == earlier && reading != *seen {
            return reading;
        }
        earlier = reading;
    }
}
