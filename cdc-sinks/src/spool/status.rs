//! A spool as any process can see it on disk.

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

use cdc_core::{Batch, Result};

use super::{
    aside,
    ledger::{Progress, last_mark, read_progress},
    records::Tally,
};

/// What [`Spool::status`](crate::Spool::status) found. It can be a quarter of a second behind.
#[derive(Debug)]
pub struct SpoolStatus {
    progress: Progress,
    set_aside: Vec<PathBuf>,
}

/// An event that a spool could not deliver, and [went on without](crate::Spool::set_aside).
#[derive(Debug)]
pub struct SetAside {
    batch: Batch,
    reason: String,
}

impl SpoolStatus {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let mut progress = read_progress(folder)?.unwrap_or_default();
        progress.durable = progress.durable.max(last_mark(folder, &Tally::of_segments(folder)?)?);
        Ok(Self { progress, set_aside: aside::list(folder, &[aside::RESTING, aside::WANTED])? })
    }

    /// The number of row changes that wait to be delivered.
    pub fn pending_changes(&self) -> u64 {
        self.progress.durable.changes.saturating_sub(self.progress.delivered.changes)
    }

    /// The room that they and the other events take.
    pub fn pending_bytes(&self) -> u64 {
        self.progress.durable.bytes.saturating_sub(self.progress.delivered.bytes)
    }

    /// How many attempts have failed since the sink last took something, or since it was opened.
    pub fn attempts(&self) -> u64 {
        self.progress.attempts
    }

    /// The latest failure, even if delivery has recovered since.
    pub fn last_error(&self) -> Option<&str> {
        self.progress.last_error.as_ref().map(|(_, text)| &**text)
    }

    /// When that was.
    pub fn last_error_at(&self) -> Option<SystemTime> {
        self.progress.last_error.as_ref().map(|(time, _)| *time)
    }

    /// The file of each event that is set aside, oldest first. To give one up, remove its file.
    pub fn set_aside(&self) -> &[PathBuf] {
        &self.set_aside
    }
}

impl SetAside {
    /// Reads one of [those files](SpoolStatus::set_aside), unless it has been delivered since.
    pub async fn read(file: impl Into<PathBuf>) -> Result<Option<Self>> {
        let file = file.into();
        let found = super::disk::unblock(move || aside::load(&file)).await?;
        Ok(found.map(|(batch, reason)| Self { batch, reason }))
    }

    /// A batch of that one event.
    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    /// The sink's error.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}
