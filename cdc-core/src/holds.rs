//! The tables whose copy in some sink is not to be trusted, until they have been read again.
//!
//! The checkpoint goes on past the changes that such a copy lacks. So a *hold* is stored first,
//! beside the requests, and leaves the store only once a checkpoint has the snapshot that mends it.
//! A run that finds a hold reads its table at once.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    checkpoint::SnapshotProgress,
    error::{Error, Result},
    model::TableName,
    requests::{Requests, StoredHold},
    retry::Backoff,
};

const PAUSE_RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// A table rests this many times as long as it took to read.
const REST_FACTOR: u32 = 9;
/// Each new guard costs its sink a write, so one that soon follows another is kept for this long.
const GUARD_INTERVAL: Duration = Duration::from_secs(5);

/// A table in one sink.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SinkTable {
    pub(crate) sink: String,
    /// The source's name for it.
    pub(crate) table: TableName,
}

enum Kind {
    /// The sink drops its changes.
    Paused(Error),
    /// It is read again once it has rested.
    Stale,
    /// It matters only if the run ends before a checkpoint has passed this version.
    Until(u64),
}

struct Hold {
    copy: SinkTable,
    kind: Kind,
    /// As the store has it.
    text: String,
}

#[derive(Default)]
struct Pace {
    started: Option<Instant>,
    has_been_seen: bool,
    rests_until: Option<Instant>,
    refusals: u32,
    must_cancel: bool,
    /// No snapshot has been started since one was cancelled.
    was_cancelled: bool,
}

struct LatestGuard {
    added: Instant,
    is_kept: bool,
}

impl LatestGuard {
    fn is_recent(&self) -> bool {
        self.added.elapsed() < GUARD_INTERVAL
    }
}

/// What the snapshot merge is to do.
#[derive(Default)]
pub(crate) struct DueReads {
    /// The snapshots that a paused sink would only drop.
    pub(crate) cancel: Vec<SinkTable>,
    pub(crate) read: Vec<SinkTable>,
    /// The holds to remove once a checkpoint has those reads.
    pub(crate) answered: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Holds(Mutex<State>);

#[derive(Default)]
struct State {
    holds: Vec<Hold>,
    paces: HashMap<SinkTable, Pace>,
    guards: HashMap<SinkTable, LatestGuard>,
    saved_version: u64,
}

impl Holds {
    /// At the start of an attempt. `rename` gives a sink's present name, unless it is gone.
    pub(crate) async fn load(
        &self,
        requests: &Requests,
        rename: impl Fn(&str) -> Option<String>,
    ) -> Result<()> {
        let mut holds = Vec::new();
        for (text, StoredHold { sink, table, paused }) in requests.holds().await? {
            let Some(sink) = rename(&sink) else {
                requests.remove(&text).await?;
                continue;
            };
            let kind = paused.map_or(Kind::Stale, |cause| Kind::Paused(Error::fatal(cause)));
            holds.push(Hold { copy: SinkTable { sink, table }, kind, text });
        }
        *self.state() = State { holds, ..State::default() };
        Ok(())
    }

    /// Returns whether that is news.
    pub(crate) async fn pause(
        &self,
        requests: &Requests,
        copy: SinkTable,
        cause: Error,
        message: &str,
    ) -> Result<bool> {
        let is_same = |it: &mut Hold| matches!(&it.kind, Kind::Paused(old) if old.to_string().starts_with(message));
        let is_known = self.state().of(&copy).any(is_same);
        if !is_known {
            let text = requests.add_hold(copy.stored(Some(message.into()))).await?;
            let mut state = self.state();
            state.of(&copy).filter(|it| it.is_paused()).for_each(|it| it.kind = Kind::Until(0));
            state.holds.push(Hold { copy: copy.clone(), kind: Kind::Paused(cause), text });
        }
        let mut state = self.state();
        let pace = state.paces.entry(copy).or_default();
        pace.refusals += 1;
        pace.must_cancel = true;
        pace.rest(PAUSE_RETRY.delay(pace.refusals));
        drop(state);
        requests.added.notify_one();
        Ok(!is_known)
    }

    /// Returns whether it was paused. `version` is that of a snapshot's start.
    pub(crate) fn resume(&self, copy: &SinkTable, version: u64) -> bool {
        let (State { holds, paces, .. }, mut was_paused) = (&mut *self.state(), false);
        for hold in holds.iter_mut().filter(|it| it.copy == *copy && it.is_paused()) {
            let pace = paces.entry(copy.clone()).or_default();
            pace.must_cancel = false;
            hold.kind = if pace.was_cancelled { Kind::Stale } else { Kind::Until(version) };
            was_paused = true;
        }
        was_paused
    }

    /// The table is named only if some is paused.
    pub(crate) fn is_paused(&self, copy: impl FnOnce() -> SinkTable) -> bool {
        let mut state = self.state();
        state.holds.iter().any(Hold::is_paused) && state.of(&copy()).any(|it| it.is_paused())
    }

    /// The sinks in which the table is paused or stale.
    pub(crate) fn sinks_of(&self, table: &TableName) -> Vec<String> {
        let is_held = |it: &&Hold| it.copy.table == *table && !matches!(it.kind, Kind::Until(_));
        self.state().holds.iter().filter(is_held).map(|it| it.copy.sink.clone()).collect()
    }

    /// For a table that the sink no longer gets.
    pub(crate) fn forget(&self, copy: &SinkTable) {
        let mut state = self.state();
        state.of(copy).for_each(|hold| hold.kind = Kind::Until(0));
        state.paces.remove(copy);
    }

    pub(crate) async fn outdate(&self, requests: &Requests, copy: SinkTable) -> Result<()> {
        if self.state().of(&copy).all(|hold| !matches!(hold.kind, Kind::Stale)) {
            let text = requests.add_hold(copy.stored(None)).await?;
            self.state().holds.push(Hold { copy, kind: Kind::Stale, text });
            requests.added.notify_one();
        }
        Ok(())
    }

    /// Returns whether it has added a hold.
    pub(crate) async fn guard(
        &self,
        requests: &Requests,
        copy: SinkTable,
        version: u64,
    ) -> Result<bool> {
        let extend = |hold: &mut Hold| {
            let Kind::Until(until @ 1..) = &mut hold.kind else { return false };
            *until = version.max(*until);
            true
        };
        if self.state().of(&copy).any(extend) {
            return Ok(false);
        }
        let text = requests.add_hold(copy.stored(None)).await?;
        let mut state = self.state();
        let is_kept = state.guards.get(&copy).is_some_and(LatestGuard::is_recent);
        state.guards.insert(copy.clone(), LatestGuard { added: Instant::now(), is_kept });
        state.holds.push(Hold { copy, kind: Kind::Until(version), text });
        Ok(true)
    }

    /// After the last checkpoint of a run.
    pub(crate) async fn close(&self, requests: &Requests) -> Result<()> {
        self.state().guards.clear();
        self.tidy(requests, None).await
    }

    /// Removes those that a checkpoint has made needless. Give the next version of a new one.
    pub(crate) async fn tidy(&self, requests: &Requests, saved: Option<u64>) -> Result<()> {
        let passed: Vec<_> = {
            let State { holds, guards, saved_version, .. } = &mut *self.state();
            *saved_version = saved.unwrap_or(*saved_version);
            guards.retain(|_, it| it.is_recent());
            let is_passed = |it: &mut Hold| {
                matches!(it.kind, Kind::Until(v) if v < *saved_version)
                    && guards.get(&it.copy).is_none_or(|it| !it.is_kept)
            };
            holds.extract_if(.., is_passed).collect()
        };
        for hold in passed {
            requests.remove(&hold.text).await?;
        }
        Ok(())
    }

    /// With `is_urgent`, a stale table does not wait until it has rested.
    pub(crate) fn take_due(&self, progress: &SnapshotProgress, is_urgent: bool) -> DueReads {
        let (State { holds, paces, .. }, mut due) = (&mut *self.state(), DueReads::default());
        holds.retain(|Hold { copy, kind, text }| {
            if matches!(kind, Kind::Until(_)) {
                return true;
            }
            let (pace, is_stale) =
                (paces.entry(copy.clone()).or_default(), matches!(kind, Kind::Stale));
            if std::mem::take(&mut pace.must_cancel) {
                pace.was_cancelled = true;
                due.cancel.push(copy.clone());
                return true;
            }
            let has_rested = pace.rests_until.is_none_or(|it| it <= Instant::now());
            // To start again could keep a long snapshot from ever ending.
            let is_busy = pace.started.is_some() || progress.reading(&copy.table).is_some();
            let is_first = pace.started.is_none() && pace.rests_until.is_none();
            let is_ready = !is_busy && (has_rested || is_stale && is_urgent);
            if !is_ready && (is_stale || !is_first) {
                return true;
            }
            (pace.started, pace.has_been_seen) = (Some(Instant::now()), false);
            pace.was_cancelled = false;
            due.read.push(copy.clone());
            due.answered.extend(is_stale.then(|| text.clone()));
            !is_stale
        });
        due
    }

    /// Times the snapshots that [`take_due`](Self::take_due) has started.
    pub(crate) fn note_progress(&self, progress: &SnapshotProgress) {
        for (copy, pace) in self.state().paces.iter_mut().filter(|(_, it)| it.started.is_some()) {
            match progress.tables().any(|table| *table == copy.table) {
                true => pace.has_been_seen = true,
                false if pace.has_been_seen => pace.rest(Duration::ZERO),
                false => {}
            }
        }
    }

    pub(crate) fn paused(&self) -> Vec<(SinkTable, Error)> {
        let paused = |hold: &Hold| match &hold.kind {
            Kind::Paused(cause) => Some((hold.copy.clone(), cause.clone())),
            _ => None,
        };
        self.state().holds.iter().filter_map(paused).collect()
    }

    pub(crate) fn stale(&self) -> Vec<TableName> {
        let state = self.state();
        let stale = state.holds.iter().filter(|hold| matches!(hold.kind, Kind::Stale));
        stale.map(|hold| hold.copy.table.clone()).collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SinkTable {
    fn stored(&self, paused: Option<String>) -> StoredHold {
        StoredHold { sink: self.sink.clone(), table: self.table.clone(), paused }
    }
}

impl State {
    fn of<'a>(&'a mut self, copy: &'a SinkTable) -> impl Iterator<Item = &'a mut Hold> {
        self.holds.iter_mut().filter(move |hold| hold.copy == *copy)
    }
}

impl Hold {
    fn is_paused(&self) -> bool {
        matches!(self.kind, Kind::Paused(_))
    }
}

impl Pace {
    fn rest(&mut self, at_least: Duration) {
        let spent = self.started.take().map(|it| it.elapsed()).unwrap_or_default();
        let until = Instant::now() + at_least.max(spent * REST_FACTOR);
        self.rests_until = self.rests_until.max(Some(until));
    }
}
