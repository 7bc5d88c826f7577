//! What the two sides of a spool share, and the file in which that is kept.
//!
//! The file has two slots, which are overwritten in turn. So a crash leaves one whole, and a full
//! disk does not keep delivered segments from being let go.

use std::{
    fs::{self, File, TryLockError},
    io::BufReader,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, SystemTime},
};

use cdc_core::{Error, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{
    disk::{create_folder, damaged, failed, if_found, private_file, replace, unblock},
    records::{FORMAT, Record, Tally, read_body},
};

const FILE: &str = "progress";
const LOCATION: &str = "location";
const SLOT: usize = 8192;
/// So many failures in a row take six seconds. Whatever waits for delivery then gives up.
pub(super) const LASTING_FAILURE: u64 = 8;
const SAVE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Progress {
    /// Counts the saves.
    serial: u64,
    /// A checksum of the pipeline's name.
    owner: u32,
    /// The last mark that is synced.
    pub(super) durable: Tally,
    pub(super) delivered: Tally,
    /// The failures since the last success.
    pub(super) attempts: u64,
    pub(super) last_error: Option<(SystemTime, String)>,
}

impl Progress {
    pub(super) fn is_pending(&self) -> bool {
        self.delivered < self.durable
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Stop {
    #[default]
    Never,
    WhenEmpty,
    AtNextMark,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) progress: Progress,
    /// Where each starts. The last is being written.
    pub(super) segments: Vec<Tally>,
    pub(super) stop: Stop,
    pub(super) has_opened_sink: bool,
    /// Set once delivery has ended.
    pub(super) outcome: Option<Result<()>>,
}

impl State {
    /// The index of the first segment that is still needed.
    pub(super) fn first_needed(&self, delivered: Tally) -> usize {
        self.segments.partition_point(|start| *start <= delivered).saturating_sub(1)
    }
}

/// Holding it is owning the folder.
pub(super) struct Ledger {
    pub(super) folder: PathBuf,
    /// Tells it from every other spool, in words that say where to find it.
    pub(super) location: String,
    pub(super) state: watch::Sender<State>,
    saved: Mutex<(File, Progress)>,
    _lock: File,
}

impl Ledger {
    pub(super) fn open(folder: PathBuf, pipeline: &str) -> Result<Self> {
        create_folder(&folder)?;
        let lock = private_file().append(true).open(folder.join("lock")).map_err(failed)?;
        lock.try_lock().map_err(|cause| match cause {
            TryLockError::WouldBlock => Error::transient("another sink or process is using it"),
            TryLockError::Error(cause) => failed(cause),
        })?;
        let owner = crc32fast::hash(pipeline.as_bytes());
        let (saved, mut segments) = (read_progress(&folder)?, Tally::of_segments(&folder)?);
        let first = segments.first().copied().unwrap_or_default();
        let fresh = || {
            let fresh = Progress { owner, delivered: first, ..Progress::default() };
            replace(&folder, FILE, &slot(&fresh)?.repeat(2)).map(|()| fresh)
        };
        let saved = saved.map_or_else(fresh, Ok)?;
        let durable = last_mark(&folder, &segments)?;
        if durable < saved.durable || first > saved.delivered {
            return Err(damaged("changes that it had acknowledged are gone"));
        }
        if saved.owner != owner && saved.delivered.changes < durable.changes {
            return Err(Error::fatal("it holds another pipeline's changes")
                .with_hint("give each pipeline its own folder"));
        }
        segments.extend(segments.is_empty().then_some(durable));
        let progress = Progress { owner, durable, attempts: 0, ..saved.clone() };
        let file = File::options().write(true).open(folder.join(FILE)).map_err(failed)?;
        let state = watch::Sender::new(State { progress, segments, ..State::default() });
        Ok(Self {
            location: location(&folder)?,
            folder,
            state,
            saved: Mutex::new((file, saved)),
            _lock: lock,
        })
    }

    pub(super) fn progress(&self) -> Progress {
        self.state.borrow().progress.clone()
    }

    /// Waits for a condition, or else returns the error that ended delivery.
    pub(super) async fn until(&self, holds: impl Fn(&State) -> bool) -> Result<()> {
        let mut watch = self.state.subscribe();
        let state = watch.wait_for(|state| holds(state) || state.outcome.is_some()).await;
        state.map_err(Error::fatal)?.outcome.clone().unwrap_or(Ok(()))
    }

    /// Saves the progress, and then removes the segments that it has passed.
    pub(super) async fn save(self: &Arc<Self>) -> Result<()> {
        let ledger = self.clone();
        unblock(move || {
            let (file, saved) = &mut *ledger.saved.lock().unwrap_or_else(PoisonError::into_inner);
            let mut progress = Progress { serial: saved.serial, ..ledger.progress() };
            if progress != *saved {
                progress.serial += 1;
                let offset = progress.serial % 2 * SLOT as u64;
                file.write_all_at(&slot(&progress)?, offset)
                    .and_then(|()| file.sync_data())
                    .map_err(failed)?;
                *saved = progress;
            }
            let state = ledger.state.borrow();
            let passed = state.segments[..state.first_needed(saved.delivered)].to_vec();
            drop(state);
            for start in passed {
                if_found(fs::remove_file(start.segment(&ledger.folder)))?;
                ledger.state.send_modify(|state| state.segments.retain(|it| *it != start));
            }
            Ok(())
        })
        .await
    }

    /// A save that fails here costs only repeats, and the next may work.
    pub(super) async fn keep_saving(self: Arc<Self>) {
        let mut changes = self.state.subscribe();
        while changes.changed().await.is_ok() {
            if let Err(error) = self.save().await {
                tracing::debug!("saving the progress of a spool: {error}");
            }
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }
}

fn location(folder: &Path) -> Result<String> {
    if let Some(location) = if_found(fs::read_to_string(folder.join(LOCATION)))? {
        return Ok(location);
    }
    let (path, host) = (std::path::absolute(folder).map_err(failed)?, gethostname::gethostname());
    let location = format!(
        "spool {:08x}, made at {} on {}",
        fastrand::u32(..),
        path.display(),
        host.display()
    );
    replace(folder, LOCATION, location.as_bytes()).map(|()| location)
}

fn slot(progress: &Progress) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    Record::Format(FORMAT).append(&[], &mut bytes)?;
    Record::Progress(progress.clone()).append(&[], &mut bytes)?;
    bytes.resize(SLOT, 0);
    Ok(bytes)
}

pub(super) fn read_progress(folder: &Path) -> Result<Option<Progress>> {
    let Some(bytes) = if_found(fs::read(folder.join(FILE)))? else { return Ok(None) };
    let (mut found, mut body) = (Vec::new(), Vec::new());
    for mut slot in bytes.chunks(SLOT) {
        while read_body(&mut slot, &mut body)?.is_some() {
            if let (Record::Progress(progress), _) = Record::parse(&body)? {
                found.push(progress);
            }
        }
    }
    let latest = found.into_iter().max_by_key(|progress| progress.serial);
    latest.map(Some).ok_or_else(|| {
        damaged(format_args!("{FILE} cannot be read"))
            .with_hint("remove that file, and what is left is delivered again")
    })
}

/// A segment starts at a mark, so only the last needs reading.
pub(super) fn last_mark(folder: &Path, segments: &[Tally]) -> Result<Tally> {
    let mut mark = segments.last().copied().unwrap_or_default();
    let Some(file) = if_found(File::open(mark.segment(folder)))? else { return Ok(mark) };
    let (mut file, mut body, mut bytes) = (BufReader::new(file), Vec::new(), mark.bytes);
    while let Some(size) = read_body(&mut file, &mut body)? {
        bytes += size;
        if let (Record::Mark(changes, _), _) = Record::parse(&body)? {
            mark = Tally { bytes, changes };
        }
    }
    Ok(mark)
}
