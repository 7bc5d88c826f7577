//! Weaves chunks into the stream.

mod log;
mod tables;

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use super::{
    Arrival, Limits, Name, Order, Outcome, Progress, Repair, Reread, TableReader,
    chunk::now,
    fold::Fold,
    plan::{Plan, Task},
    repair,
};
use crate::{
    Batch, BatchBuilder, Checkpoint, Error, ErrorKind, Position, Result, TableFilter, TableSchema,
};

/// After so many attempts in a row, a transient error is the pipeline's.
const MOST_ATTEMPTS: u32 = 20;

pub(crate) enum Step {
    /// With a position, the batch ends there, and the progress holds there.
    Deliver(Batch, Option<Position>, Arc<Progress>),
    /// Schema changes that the user does not want delivered.
    Withhold(Batch),
    /// Answer with [`Merge::arrive`], for as long as it [wants](Merge::wants) that.
    Read(Order),
    /// With the reason, and whether the attempt before this one worked.
    PutOff(Name, String, bool),
}

struct Read {
    id: String,
    name: Name,
    table: Arc<TableSchema>,
    task: Task,
    part: Option<String>,
    stage: Stage,
}

enum Stage {
    /// With the batches that have touched its table since.
    Ordered(Vec<Batch>),
    Arrived(Arrival, Fold),
    /// A table with no key, whose rows are being delivered. The log waits.
    Passing(Arrival),
    /// The same afterwards, until the stream has shown that none of them come again.
    Passed(Arrival),
    /// The same, given up since the stream is far behind. It is ordered again once that has passed.
    Deferred(Arrival),
}

/// A batch from the source. With no position, it ends inside a transaction.
#[derive(Clone)]
pub(crate) struct Logged {
    pub(crate) batch: Batch,
    pub(crate) position: Option<Position>,
    pub(crate) is_withheld: bool,
    pub(crate) rereads: Vec<(Name, Reread)>,
}

pub(crate) struct Merge {
    plan: Plan,
    is_automatic: bool,
    position: Position,
    /// Nothing of the log has been delivered since `position`.
    is_at_position: bool,
    logged: Option<Logged>,
    reads: Vec<Read>,
    steps: VecDeque<Step>,
    /// The keyless tables of which something has been delivered, if all of them are known.
    touched: Option<HashSet<Name>>,
    keys_to_read: Option<usize>,
    /// Those that are in the log only for a view's sake.
    pub(crate) hidden: HashSet<Name>,
    /// They make the ids of its transactions: this run's first version, and a count.
    serial: (u64, u64),
}

impl Merge {
    /// With no checkpoint, nothing before `start` is known to have been delivered.
    pub(crate) fn new(
        reader: Arc<dyn TableReader>,
        limits: Limits,
        is_automatic: bool,
        saved: Option<&Checkpoint>,
        start: Position,
        version: u64,
    ) -> Result<Self> {
        let progress = saved.map(|saved| saved.snapshots.clone());
        let progress = progress.filter(|progress| is_automatic || !progress.is_automatic);
        let mut plan = Plan::new(progress.unwrap_or_default(), reader.clone(), limits);
        plan.edit().is_automatic = is_automatic;
        if is_automatic
            && saved.is_none_or(|saved| saved.position.schemas_id() != start.schemas_id())
        {
            let known = saved.map(|saved| reader.tables(&saved.position)).transpose()?;
            let known: HashSet<_> = known.iter().flatten().map(|it| Name::of(it)).collect();
            let tables = reader.tables(&start)?.into_iter().map(|it| Name::of(&it));
            plan.restart(tables.filter(|table| !known.contains(table)).collect());
        }
        // With no key, nothing tells which rows of a part were delivered before the restart.
        let parted: HashSet<_> = plan.progress.parts().map(|(table, _)| table.clone()).collect();
        if !parted.is_empty() {
            let keyless = reader.tables(&start)?.into_iter().filter(|it| it.key().is_empty());
            plan.restart(
                keyless.map(|it| Name::of(&it)).filter(|it| parted.contains(it)).collect(),
            );
        }
        Ok(Self {
            plan,
            is_automatic,
            position: start,
            is_at_position: true,
            logged: None,
            reads: Vec::new(),
            steps: VecDeque::new(),
            touched: saved.is_none().then(HashSet::new),
            keys_to_read: None,
            hidden: HashSet::new(),
            serial: (version, 0),
        })
    }

    pub(crate) fn progress(&self) -> &Arc<Progress> {
        &self.plan.progress
    }

    /// The latest that it has taken of the log.
    pub(crate) fn position(&self) -> &Position {
        &self.position
    }

    /// Whether a pipeline that has caught up can end. Keys that are queued after the first call
    /// need not be read, since there may always be more.
    pub(crate) fn is_done(&mut self) -> bool {
        let Plan { progress, keys_read, .. } = &self.plan;
        if progress.has_tables() {
            self.keys_to_read = None;
            return false;
        }
        let queued: usize = progress.keys.iter().map(|(_, keys)| keys.len()).sum();
        let has_keys =
            *keys_read < *self.keys_to_read.get_or_insert(keys_read + queued) && queued > 0;
        self.is_at_position && self.logged.is_none() && !has_keys
    }

    /// Call it when a sink may hold rows that this run has not delivered.
    pub(crate) fn assume_touched(&mut self) {
        self.touched = None;
    }

    /// Reads these tables from their start, and returns how many there are. Call
    /// [`answer_requests`](Self::answer_requests) after the last request.
    pub(crate) fn request(&mut self, filter: &TableFilter) -> Result<usize> {
        let mut tables = self.plan.reader.tables(&self.position)?;
        tables.retain(|table| filter.matches(table.namespace(), table.name()));
        self.restart(tables.iter().map(|table| Name::of(table)).collect());
        self.assume_touched();
        Ok(tables.len())
    }

    /// The same for one table.
    pub(crate) fn read_all(&mut self, table: Name) {
        self.restart(vec![table]);
        self.assume_touched();
    }

    pub(crate) fn has_room_for(&self, repair: &Repair) -> bool {
        self.plan.progress.keys(&repair.table).len() < repair::MOST_ROWS
    }

    /// The same for some of its rows.
    pub(crate) fn read_keys(&mut self, table: &Name, keys: Vec<String>) {
        keys.into_iter().for_each(|key| self.plan.edit().push_key(table, key));
        self.keys_to_read = None;
    }

    /// Lets a checkpoint follow, which counts as new even if nothing differs.
    pub(crate) fn answer_requests(&mut self) {
        self.plan.edit();
        self.mark();
    }

    /// Takes the tables of which the rows that were delivered would be different now.
    pub(crate) fn outdate(&mut self, mut tables: Vec<Name>) {
        tables.retain(|table| self.is_automatic || self.plan.progress.is_under_way(table));
        if !tables.is_empty() {
            self.restart(tables);
            self.assume_touched();
        }
    }

    /// Has all of a table read again, whatever the mode.
    pub(crate) fn owe(&mut self, table: Name) {
        if self.plan.progress.will_start(&table) {
            return;
        }
        // To start again now could keep a long snapshot from ever ending.
        match self.plan.edit().reading_mut(&table) {
            Some(reading) => reading.is_owed_again = true,
            None => self.restart(vec![table]),
        }
    }

    /// For a view that has an input with a new schema.
    pub(crate) fn redefine(&mut self, view: Name, is_outdated: bool) {
        self.reads.retain(|read| read.name != view);
        self.restart(is_outdated.then_some(view).into_iter().collect());
    }

    /// Whether all that it has taken of the log is delivered, and ends with a transaction.
    pub(crate) fn is_between_transactions(&self) -> bool {
        self.is_at_position && self.steps.is_empty() && self.takes_requests()
    }

    /// While a table rests, how many times it has been put off. Call [`wake`](Self::wake) later.
    pub(crate) fn delays(&self) -> Option<u32> {
        self.plan.least_delays()
    }

    pub(crate) fn wake(&mut self) {
        self.plan.wake();
    }

    /// The log waits for a slow read, rather than pile up behind it.
    pub(crate) fn wants_log(&self) -> bool {
        let is_holding_up = |read: &Read| match &read.stage {
            Stage::Ordered(logged) => {
                logged.iter().map(Batch::memory_bytes).sum::<usize>() > self.plan.limits.chunk_bytes
            }
            Stage::Passing(_) => true,
            _ => false,
        };
        self.logged.is_none() && !self.reads.iter().any(is_holding_up)
    }

    pub(crate) fn log(&mut self, logged: Logged) {
        self.logged = Some(logged);
    }

    /// Whether it can take the next part of a read now. `None` means that it never will.
    pub(crate) fn wants(&self, id: &str) -> Option<bool> {
        match self.reads.iter().find(|read| read.id == id)?.stage {
            Stage::Ordered(_) | Stage::Passing(_) => Some(true),
            Stage::Arrived(..) | Stage::Passed(_) => Some(false),
            Stage::Deferred(_) => None,
        }
    }

    /// Gives up a read that keeps its query open while it waits for the log.
    pub(crate) fn defer(&mut self, id: &str) {
        for Read { stage, .. } in self.reads.iter_mut().filter(|read| read.id == id) {
            if let Stage::Arrived(Arrival { watermarks, outcome: None, .. }, _) = stage {
                *stage = Stage::Deferred(Arrival {
                    watermarks: watermarks.take(),
                    ..Arrival::default()
                });
            }
        }
    }

    /// Whether a request would be in the very next checkpoint, and split no transaction.
    pub(crate) fn takes_requests(&self) -> bool {
        self.logged.is_none() && !self.is_passing()
    }

    /// Whether it is halfway through the rows of a table with no key.
    pub(crate) fn is_passing(&self) -> bool {
        self.reads.iter().any(|read| matches!(read.stage, Stage::Passing(_)))
    }

    pub(crate) fn arrive(&mut self, id: &str, mut arrival: Arrival) -> Result<()> {
        let Some(index) = self.reads.iter().position(|read| read.id == id) else { return Ok(()) };
        let Read { name, stage, .. } = &mut self.reads[index];
        let (name, logged) = match stage {
            Stage::Ordered(logged) => (name.clone(), std::mem::take(logged)),
            _ => return self.pass(index, arrival),
        };
        match (&arrival.outcome, &arrival.watermarks) {
            (Some(Ok(Outcome::Later(reason))), _) => {
                self.put_off(index, reason);
                return Ok(());
            }
            // A connection that fails now and then is no reason to drop the stream.
            (Some(Err(error)), _)
                if error.kind() != ErrorKind::Fatal && self.plan.delays(&name) < MOST_ATTEMPTS =>
            {
                self.put_off(index, &error.to_string());
                return Ok(());
            }
            (Some(Err(error)), known) if known.is_none() || error.kind() != ErrorKind::Fatal => {
                return Err(error.clone());
            }
            (_, None) => return Err(Error::fatal(format!("a read of {name} has no watermarks"))),
            (Some(Err(_)), _) => arrival.batches.clear(),
            _ => {}
        }
        self.reads[index].stage = Stage::Arrived(arrival, Fold::default());
        logged.iter().for_each(|batch| self.fold(batch, |read| read.id == id));
        Ok(())
    }

    /// `version` is the next that will be given out.
    pub(crate) fn step(&mut self, version: u64, may_read: bool) -> Result<Option<Step>> {
        while self.steps.is_empty() && !self.is_passing() {
            let has_moved = match self.logged.take() {
                Some(logged) => self.admit(logged, version)?,
                None if !self.is_at_position => false,
                None => self.release(version)? || (may_read && self.order(version)?),
            };
            if !has_moved {
                break;
            }
        }
        Ok(self.steps.pop_front())
    }

    fn deliver(&mut self, batch: Batch, position: Option<Position>) {
        self.steps.push_back(Step::Deliver(batch, position, self.plan.progress.clone()));
    }

    /// Lets a checkpoint follow what has been delivered.
    pub(crate) fn mark(&mut self) {
        if self.is_at_position && self.logged.is_none() {
            self.deliver(Batch::default(), Some(self.position.clone()));
        }
    }

    fn next_id(&mut self) -> String {
        self.serial.1 += 1;
        format!("read-{:x}-{:x}", self.serial.0, self.serial.1)
    }

    fn announce(&mut self, add: impl FnOnce(&mut BatchBuilder) -> Result<()>) -> Result<()> {
        let mut builder = BatchBuilder::new();
        builder.begin(&self.next_id(), now(), [])?;
        add(&mut builder)?;
        builder.commit()?;
        self.deliver(builder.finish(), None);
        Ok(())
    }

    fn restart(&mut self, tables: Vec<Name>) {
        self.reads.retain(|read| !tables.contains(&read.name));
        self.plan.restart(tables);
    }

    fn put_off(&mut self, index: usize, reason: &str) {
        let Read { name, .. } = self.reads.remove(index);
        let is_first = self.plan.rest(&name) == 1;
        self.steps.push_back(Step::PutOff(name, reason.into(), is_first));
    }
}
