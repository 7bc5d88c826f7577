//! A mirror by versions, which also counts how often it has had each logged change.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use cdc_core::*;
use fastrand::Rng;
use tokio::time::Instant;

use super::{
    source::{Cursor, ROW_BYTES},
    store::{SimulatedStore, deposed},
    world::{Entry, Process, State, World},
};

pub(super) struct Destination {
    policy: Opened,
    confirms_later: bool,
    has_own_transform: bool,
    /// The place in the log from which it is owed every change.
    pub(super) added_at: usize,
    /// A snapshot that is for this sink may be under way.
    pub(super) may_read: bool,
    pub(super) stalled_until: Option<Instant>,
    pub(super) times: HashMap<(usize, u64), u32>,
    rows: BTreeMap<i64, (u64, Option<i64>)>,
    /// Earlier versions have been swept.
    floor: u64,
    /// The most columns that a schema change has given it.
    width: usize,
}

enum Write {
    Row { place: Option<(usize, u64)>, key: i64, value: Option<i64>, version: u64 },
    Sweep(u64),
}

impl Destination {
    pub(super) fn new(random: &mut Rng) -> Self {
        let delay = Duration::from_millis(random.choice([0, 100, 1500]).unwrap());
        Self {
            policy: Opened::default()
                .flush_after(delay)
                .flush_after_rows(random.choice([1, 5, 1000]).unwrap()),
            confirms_later: random.bool(),
            has_own_transform: random.u8(..3) == 0,
            added_at: 0,
            may_read: true,
            stalled_until: None,
            times: HashMap::new(),
            rows: BTreeMap::new(),
            floor: 0,
            width: 0,
        }
    }

    pub(super) fn rows(&self) -> BTreeMap<i64, i64> {
        let kept = self.rows.iter().filter(|(_, (version, _))| *version >= self.floor);
        kept.filter_map(|(key, (_, value))| Some((*key, (*value)?))).collect()
    }
}

fn apply(state: &mut State, sink: usize, writes: Vec<Write>) {
    for write in writes {
        let destination = &mut state.sinks[sink];
        match write {
            Write::Sweep(since) => {
                destination.floor = destination.floor.max(since);
                state.count("sweeps");
            }
            Write::Row { place, key, value, version } => {
                let row = destination.rows.entry(key).or_default();
                *row = (version, value).max(*row);
                let Some(times) = place.map(|place| destination.times.entry(place).or_default())
                else {
                    continue;
                };
                *times += 1;
                if *times > 1 {
                    state.count("replays");
                }
            }
        }
    }
}

pub(super) struct SimulatedSink {
    process: Process,
    index: usize,
    /// It is none after an error, and while a call is under way.
    run: Option<Run>,
}

struct Run {
    turn: u64,
    stores_checkpoint: bool,
    unflushed: Vec<Write>,
    last_place: Option<(usize, u64)>,
    last_version: u64,
}

impl SimulatedSink {
    pub(super) fn new(process: Process, index: usize) -> Self {
        Self { process, index, run: None }
    }

    pub(super) fn into_route(self) -> Route {
        let (world, index) = (self.process.world.clone(), self.index);
        let route = Route::new(self).name(index.to_string());
        match world.with(|it| it.sinks[index].has_own_transform) {
            true => route.tables(["shop.*"]).transform(Splitter(world)),
            false => route,
        }
    }

    /// One recovery path: after an error or a cancelled call, the next is `open`.
    async fn enter(&mut self, call: &str) -> Result<Run> {
        let run = self.process.world.with(|_| self.run.take().expect("the sink was not opened"));
        self.process.wait_out_stall(self.index).await;
        self.process.call(format!("sink {} {call}", self.index)).await.map(|()| run)
    }

    fn take(&self, run: &mut Run, event: Event<'_>, state: &mut State) {
        let Some(meta) = event.meta() else { return };
        let (version, is_owner) = (meta.version(), state.turn == run.turn);
        assert!(std::mem::replace(&mut run.last_version, version) < version);
        // A deposed owner cannot outrank its successor.
        let (lowest, highest) = state.versions.entry(run.turn).or_insert((version, version));
        (*lowest, *highest) = (version.min(*lowest), version.max(*highest));
        assert!(state.versions.values().flat_map(|(low, high)| [low, high]).is_sorted());

        let (logged, saved) =
            (meta.transaction().id().parse::<usize>().ok(), state.saved_at().unwrap());
        let width = meta.schema().columns().len();
        match event {
            Event::Change(change) => {
                let place = logged.map(|index| (index, meta.place().sequence()));
                let number = |row: Option<Row<'_>>, at| match row?.at(at)? {
                    Value::Int(number) => Some(number),
                    _ => None,
                };
                let (key, value) =
                    (number(Some(change.key()), 0).unwrap(), number(change.after(), 1));
                // A schema change is a barrier: old shapes never replay into a new one.
                assert!(!is_owner || width >= state.sinks[self.index].width);
                // Routes: only a lost log has a table read for a sink that did not ask.
                assert!(
                    place.is_some()
                        || !is_owner
                        || state.sinks[self.index].may_read
                        || state.oldest > 0
                );
                place
                    .into_iter()
                    .for_each(|place| self.take_logged(run, (place, (key, value)), meta, state));
                run.unflushed.push(Write::Row { place, key, value, version });
            }
            Event::Schema(..) if is_owner => {
                assert!(
                    logged.is_none_or(|index| saved.index == index),
                    "no checkpoint came just before it"
                );
                state.sinks[self.index].width = width;
                state.count("barriers");
            }
            Event::SnapshotEnd(_, since) => run.unflushed.push(Write::Sweep(since)),
            _ => {}
        }
    }

    /// Commit order, with no gap: from the checkpoint, each change follows the one before it.
    fn take_logged(
        &self,
        run: &mut Run,
        change: ((usize, u64), (i64, Option<i64>)),
        meta: Meta<'_>,
        state: &mut State,
    ) {
        let (place, is_owner) = (change.0, state.turn == run.turn);
        state.processes[self.process.id].taken_bytes[self.index] += ROW_BYTES;
        let Cursor { index: saved, .. } = state.saved_at().unwrap();
        let last = run.last_place.replace(place);
        if let Some(from) = last.map(|(index, _)| index).or(is_owner.then_some(saved)) {
            assert_eq!(
                state.changes(from..state.log.len()).find(|(it, _)| Some(*it) > last),
                Some(change)
            );
        }
        let has_ddl =
            state.log[saved.min(place.0)..place.0].iter().any(|it| matches!(it, Entry::AddColumn));
        assert!(!has_ddl, "no checkpoint came just after a schema change");
        assert_eq!(
            *state.ids.entry(place).or_insert_with(|| meta.id().to_string()),
            meta.id().to_string()
        );
    }
}

#[async_trait]
impl Sink for SimulatedSink {
    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        self.run = None;
        self.process.call(format!("sink {} open", self.index)).await?;
        let (turn, policy) = self
            .process
            .world
            .with(|it| (it.processes[self.process.id].turn, it.sinks[self.index].policy.clone()));
        let stores_checkpoint = cx.stores_checkpoint();
        self.run = Some(Run {
            turn,
            stores_checkpoint,
            unflushed: Vec::new(),
            last_place: None,
            last_version: 0,
        });
        Ok(policy)
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        let mut run = self.enter(&format!("write {}", batch.events().len())).await?;
        self.process.world.with(|it| {
            batch.events().for_each(|event| self.take(&mut run, event, it));
            // A buffer that is full goes out before any flush.
            if !run.stores_checkpoint && it.random.u8(..4) == 0 {
                apply(it, self.index, std::mem::take(&mut run.unflushed));
            }
        });
        self.run = Some(run);
        Ok(())
    }

    async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed> {
        let mut run = self.enter(&format!("flush {}", at.summary())).await?;
        let (process, index, at) = (self.process.clone(), self.index, at.clone());
        let (writes, turn, stores_checkpoint) =
            (std::mem::take(&mut run.unflushed), run.turn, run.stores_checkpoint);
        let durable = async move {
            process.call(format!("sink {index} sync")).await?;
            process.world.with(|it| {
                if stores_checkpoint && it.turn != turn {
                    return Err(deposed(it));
                }
                apply(it, index, writes);
                stores_checkpoint.then(|| it.save(&at));
                Ok(())
            })?;
            // It has worked, and the answer may be lost.
            process.call(format!("sink {index} synced {}", at.summary())).await
        };
        let flushed = match self.process.world.with(|it| it.sinks[index].confirms_later) {
            true => Flushed::later(durable),
            false => durable.await.map(|()| Flushed::done())?,
        };
        self.run = Some(run);
        Ok(flushed)
    }

    fn offset_store(&self) -> Option<Arc<dyn OffsetStore>> {
        Some(Arc::new(SimulatedStore(self.process.clone())))
    }
}

/// Sends each event by itself, so that its sink's batches and versions are not the others'.
struct Splitter(World);

#[async_trait]
impl Transform for Splitter {
    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()> {
        if batch.events().any(|event| matches!(event, Event::Schema(..))) {
            return out.send(batch).await;
        }
        self.0.count("split batches");
        for event in batch.events() {
            let mut builder = BatchBuilder::new();
            builder.copy(event)?;
            out.send(builder.finish()).await?;
        }
        Ok(())
    }
}
