//! What outlives the processes: the database, the destinations and the store.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, Mutex},
    time::Duration,
};

use cdc_core::{Checkpoint, Error, Result, offsets::LeaseDeadline};
use fastrand::Rng;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use super::{sink::Destination, source::Cursor};

pub(super) const BUDGET: usize = 32 << 10;
const MOST_SINKS: usize = 4;
const KEYS: i64 = 6;

#[derive(Clone)]
pub(super) enum Entry {
    /// Each key's new value, or none for a delete.
    Rows(Vec<(i64, Option<i64>)>),
    AddColumn,
    Uncaptured,
    Undecodable,
}

pub(super) struct State {
    pub(super) random: Rng,
    /// Of each thousand calls.
    pub(super) fault_rate: u32,
    pub(super) history: Vec<String>,
    pub(super) counts: BTreeMap<&'static str, u64>,
    pub(super) has_panicked: bool,
    pub(super) log: Vec<Entry>,
    /// The log has lost what is before this.
    pub(super) oldest: usize,
    pub(super) sinks: Vec<Destination>,
    /// The first sink stores the checkpoint.
    pub(super) is_exactly_once: bool,
    pub(super) saved: Option<Checkpoint>,
    pub(super) requests: Vec<String>,
    /// It counts the leases, and the last one holds unless it has expired.
    pub(super) turn: u64,
    pub(super) holder: Option<LeaseDeadline>,
    pub(super) has_expired: bool,
    /// By turn: the lowest and the highest version that any sink has seen.
    pub(super) versions: BTreeMap<u64, (u64, u64)>,
    /// The ids of the logged changes, by their places.
    pub(super) ids: HashMap<(usize, u64), String>,
    pub(super) processes: Vec<ProcessState>,
}

#[derive(Default)]
pub(super) struct ProcessState {
    /// That of its latest lease.
    pub(super) turn: u64,
    /// The sizes of the rows that its source has sent under that lease, and each sink has taken.
    pub(super) sent_bytes: usize,
    pub(super) taken_bytes: [usize; MOST_SINKS],
}

#[derive(Clone)]
pub(super) struct World {
    state: Arc<Mutex<State>>,
    pub(super) log_length: watch::Sender<usize>,
}

#[derive(Clone)]
pub(super) struct Process {
    pub(super) world: World,
    pub(super) id: usize,
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let state = State {
            fault_rate: random.choice([0, 10, 40]).unwrap(),
            sinks: (0..random.usize(1..=3)).map(|_| Destination::new(&mut random)).collect(),
            is_exactly_once: random.u8(..3) == 0,
            random,
            history: Vec::new(),
            counts: BTreeMap::new(),
            has_panicked: false,
            log: Vec::new(),
            oldest: 0,
            saved: None,
            requests: Vec::new(),
            turn: 0,
            holder: None,
            has_expired: false,
            versions: BTreeMap::new(),
            ids: HashMap::new(),
            processes: Vec::new(),
        };
        let world = Self { state: Arc::new(Mutex::new(state)), log_length: Default::default() };
        world.commit_rows();
        world
    }

    pub(super) fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock().unwrap();
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut state)));
        state.has_panicked |= outcome.is_err();
        drop(state);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    pub(super) fn count(&self, kind: &'static str) {
        self.with(|it| it.count(kind));
    }

    pub(super) fn append(&self, entry: Entry) {
        self.log_length.send_replace(self.with(|it| {
            it.log.push(entry);
            it.log.len()
        }));
    }

    /// Now and then it is larger than the pipeline's memory.
    pub(super) fn commit_rows(&self) {
        self.append(Entry::Rows(self.with(|it| {
            let mut rows = it.rows_at(it.log.len());
            let count = if it.random.u8(..12) == 0 { 40 } else { it.random.usize(1..4) };
            let change = |_| {
                let key = it.random.i64(0..KEYS);
                let value =
                    (rows.remove(&key).is_none() || it.random.bool()).then(|| it.random.i64(..));
                rows.extend(value.map(|value| (key, value)));
                (key, value)
            };
            (0..count).map(change).collect()
        })));
    }

    pub(super) fn purge(&self) {
        self.with(|it| {
            it.oldest = it.log.len();
            it.history.push(format!("purge to {}", it.oldest));
        });
    }

    /// No process may be running.
    pub(super) fn add_sink(&self) {
        self.with(|it| {
            if it.sinks.len() < MOST_SINKS {
                let mut sink = Destination::new(&mut it.random);
                sink.added_at = it.saved_at().map_or(0, |at| at.index);
                it.sinks.push(sink);
                it.count("added sinks");
            }
        });
    }

    pub(super) fn expire_lease(&self) {
        self.with(|it| it.has_expired = true);
    }

    pub(super) fn stall_a_sink(&self) {
        self.with(|it| {
            let (index, millis) = (it.random.usize(..it.sinks.len()), it.random.u64(..4000));
            it.sinks[index].stalled_until = Some(Instant::now() + Duration::from_millis(millis));
        });
    }
}

impl Process {
    pub(super) fn new(world: &World) -> Self {
        let id = world.with(|it| {
            it.processes.push(ProcessState::default());
            it.processes.len() - 1
        });
        Self { world: world.clone(), id }
    }

    /// Takes some time, and may fail.
    pub(super) async fn call(&self, what: String) -> Result<()> {
        let (millis, fails) = self.world.with(|it| {
            (it.random.choice([0, 0, 1, 5, 40]).unwrap(), it.random.u32(..1000) < it.fault_rate)
        });
        if millis > 0 {
            sleep(Duration::from_millis(millis)).await;
        }
        self.world.with(|it| {
            it.history.push(format!("{}: {what}{}", self.id, if fails { " fails" } else { "" }))
        });
        if fails {
            self.world.count("faults");
            return Err(Error::transient("a fault"));
        }
        Ok(())
    }

    pub(super) async fn wait_out_stall(&self, sink: usize) {
        if let Some(until) = self.world.with(|it| it.sinks[sink].stalled_until) {
            sleep_until(until).await;
        }
    }
}

impl State {
    pub(super) fn count(&mut self, kind: &'static str) {
        *self.counts.entry(kind).or_default() += 1;
    }

    pub(super) fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.history.hash(&mut hasher);
        hasher.finish()
    }

    pub(super) fn rows_at(&self, index: usize) -> BTreeMap<i64, i64> {
        let all: BTreeMap<_, _> = self.changes(0..index).map(|(_, change)| change).collect();
        all.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }

    /// Each with its place.
    pub(super) fn changes(
        &self,
        range: std::ops::Range<usize>,
    ) -> impl Iterator<Item = ((usize, u64), (i64, Option<i64>))> {
        range.flat_map(|index| {
            let rows = if let Entry::Rows(rows) = &self.log[index] { &rows[..] } else { &[] };
            (0..).zip(rows).map(move |(turn, change)| ((index, turn), *change))
        })
    }

    pub(super) fn saved_at(&self) -> Option<Cursor> {
        self.saved.as_ref().map(|saved| Cursor::read(saved.summary()))
    }

    /// Nothing lost: a checkpoint is saved only once every sink has made what precedes it durable.
    pub(super) fn save(&mut self, checkpoint: &Checkpoint) {
        let Cursor { start, index } = Cursor::read(checkpoint.summary());
        assert!(
            self.saved_at().is_none_or(|earlier| earlier.index <= index),
            "the checkpoint went back"
        );
        for (number, sink) in self.sinks.iter().enumerate() {
            let lost = self
                .changes(start.max(sink.added_at)..index)
                .find(|(place, _)| !sink.times.contains_key(place));
            assert_eq!(lost, None, "sink {number} lacks a change before the checkpoint");
        }
        self.saved = Some(checkpoint.clone());
        if self.requests.is_empty() && checkpoint.state().contains(r#""waiting":[],"reading":[]"#) {
            self.sinks.iter_mut().for_each(|sink| sink.may_read = false);
        }
    }

    /// At least once, converging; exactly once where the sink can commit.
    pub(super) fn assert_converged(&self, has_snapshots: bool) {
        let start = self.saved_at().unwrap().start;
        let expected = self.rows_at(self.log.len());
        let is_owed = |key: &i64| {
            has_snapshots || self.changes(start..self.log.len()).any(|(_, it)| it.0 == *key)
        };
        for mut rows in self.sinks.iter().map(Destination::rows) {
            expected
                .iter()
                .filter(|(key, _)| !is_owed(key))
                .for_each(|(key, value)| _ = rows.entry(*key).or_insert(*value));
            assert_eq!(rows, expected);
        }
        assert!(!self.is_exactly_once || self.sinks[0].times.values().all(|times| *times == 1));
    }
}
