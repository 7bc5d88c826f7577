//! Weaves chunks into the stream.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use super::{
    Arrival, Limits, Name, Order, Outcome, Progress, TableReader,
    chunk::now,
    fold::{Fold, is_partial},
    pass::{self, Verdict},
    plan::{MOST_KEYS, Plan, Task},
};
use crate::{
    Batch, BatchBuilder, Change, Checkpoint, Error, ErrorKind, Event, Place, Position, Result,
    TableFilter, TableSchema,
};

/// A table that has been put off so many times in a row is worth a warning.
const QUIET_DELAYS: u32 = 20;
const BUSY_KEYLESS: &str = "it has no key, and a write to it committed just as the read began";

pub(crate) enum Step {
    /// With a position, the batch ends there, and the progress holds there.
    Deliver(Batch, Option<Position>, Arc<Progress>),
    /// Answer with [`Merge::arrive`], for as long as it [wants](Merge::wants) that.
    Read(Order),
    Warn(String),
}

struct Read {
    id: String,
    name: Name,
    table: Arc<TableSchema>,
    task: Task,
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
}

/// A batch from the source. With no position, it ends inside a transaction.
#[derive(Clone)]
pub(crate) struct Logged {
    pub(crate) batch: Batch,
    pub(crate) position: Option<Position>,
    pub(crate) is_withheld: bool,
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
        if is_automatic && saved.is_none_or(|saved| saved.schemas_id() != start.schemas_id()) {
            let known = saved.map(|saved| reader.tables(&saved.position)).transpose()?;
            let known: HashSet<_> = known.iter().flatten().map(|it| Name::of(it)).collect();
            let tables = reader.tables(&start)?.into_iter().map(|it| Name::of(&it));
            plan.restart(tables.filter(|table| !known.contains(table)).collect());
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
            serial: (version, 0),
        })
    }

    pub(crate) fn progress(&self) -> &Arc<Progress> {
        &self.plan.progress
    }

    /// Whether nothing is owed, and the stream is between transactions.
    pub(crate) fn is_done(&self) -> bool {
        self.is_at_position && self.logged.is_none() && self.plan.progress.is_empty()
    }

    /// Call it when a sink may hold rows that this run has not delivered.
    pub(crate) fn assume_touched(&mut self) {
        self.touched = None;
    }

    /// Reads these tables from their start, and returns how many there are. Call
    /// [`mark`](Self::mark) after the last request.
    pub(crate) fn request(&mut self, filter: &TableFilter) -> Result<usize> {
        let mut tables = self.plan.reader.tables(&self.position)?;
        tables.retain(|table| filter.matches(table.namespace(), table.name()));
        self.restart(tables.iter().map(|table| Name::of(table)).collect());
        self.assume_touched();
        // Even if nothing differs, the next checkpoint must count as new, to answer the request.
        self.plan.edit();
        Ok(tables.len())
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
            Stage::Arrived(..) | Stage::Passed(_) => false,
        };
        self.logged.is_none() && !self.reads.iter().any(is_holding_up)
    }

    pub(crate) fn log(&mut self, logged: Logged) {
        self.logged = Some(logged);
    }

    /// Whether it can take the next part of a read now. `None` means that it never will.
    pub(crate) fn wants(&self, id: &str) -> Option<bool> {
        let read = self.reads.iter().find(|read| read.id == id)?;
        Some(matches!(read.stage, Stage::Ordered(_) | Stage::Passing(_)))
    }

    /// Whether it is halfway through the rows of a table with no key, and so takes no request.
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
        if self.plan.rest(&name) > QUIET_DELAYS {
            self.steps.push_back(Step::Warn(format!("the snapshot of {name} waits: {reason}")));
        }
    }
}

/// The log's side.
impl Merge {
    /// Returns false if the batch must wait.
    fn admit(&mut self, mut logged: Logged, version: u64) -> Result<bool> {
        let batch = &logged.batch;
        let is_touched =
            |read: &Read| read.task == Task::Whole && batch.tables().any(|it| read.name.is(it));
        if let Some(index) = self.reads.iter().position(is_touched) {
            let Read { name, stage, .. } = &self.reads[index];
            let verdict = match stage {
                Stage::Arrived(Arrival { outcome: Some(Err(_)), .. }, _) => Verdict::Undecided,
                Stage::Arrived(Arrival { watermarks: Some(seen), .. }, _) => {
                    pass::place(batch, self.is_at_position, name, &**seen)
                }
                Stage::Passed(Arrival { watermarks: Some(seen), .. }) => {
                    match pass::is_repeated_by(batch, name, &**seen) {
                        true => Verdict::NoPlace,
                        false => Verdict::Undecided,
                    }
                }
                _ => {
                    self.logged = Some(logged);
                    return Ok(false);
                }
            };
            match verdict {
                Verdict::Undecided => {}
                Verdict::NoPlace => self.put_off(index, BUSY_KEYLESS),
                Verdict::Before(0) => {
                    self.logged = Some(logged);
                    return self.begin_pass(index, version).map(|()| true);
                }
                Verdict::Before(event) => {
                    let (batch, count) = (pass::slice(batch, 0..event)?, batch.events().len());
                    logged.batch = pass::slice(&logged.batch, event..count)?;
                    self.observe(&batch);
                    self.deliver(batch, None);
                    // The rest starts a transaction, and is dealt with before anything else.
                    (self.logged, self.is_at_position) = (Some(logged), true);
                    return Ok(true);
                }
            }
        }
        let Logged { batch, position, is_withheld } = logged;
        self.observe(&batch);
        self.is_at_position = position.is_some();
        if let Some(position) = &position {
            self.position.clone_from(position);
        }
        self.deliver(if is_withheld { Batch::default() } else { batch }, position);
        Ok(true)
    }

    fn observe(&mut self, batch: &Batch) {
        if !self.plan.progress.has_tables() {
            self.assume_touched();
        }
        if let Some(touched) = &mut self.touched {
            touched.extend(batch.tables().filter(|it| it.key().is_empty()).map(Name::of));
        }
        for event in batch.events() {
            match event {
                Event::Change(change)
                    if change.old_key().is_some() && change.after().is_some_and(is_partial) =>
                {
                    self.read_again(change);
                }
                Event::Truncate(meta) => self.reads.retain(|read| !read.name.is(meta.schema())),
                Event::Schema(_, change) => {
                    let mut tables = change.before().into_iter().chain(change.after());
                    self.reads.retain(|read| !tables.clone().any(|it| read.name.is(it)));
                    let is_outdated = self.plan.follow(change);
                    let name = tables.next_back().map(|table| Name::of(table));
                    let is_owed = |name: &Name| {
                        let is_stale = is_outdated || change.has_unlogged_rows();
                        (is_stale && self.plan.progress.is_under_way(name))
                            || (change.has_unlogged_rows() && self.is_automatic)
                    };
                    self.restart(name.filter(is_owed).into_iter().collect());
                    self.assume_touched();
                }
                _ => {}
            }
        }
        self.fold(batch, |_| true);
    }

    fn fold(&mut self, batch: &Batch, is_meant: impl Fn(&Read) -> bool) {
        let mut unknown = Vec::new();
        let keyed = self.reads.iter_mut().filter(|read| read.task != Task::Whole && is_meant(read));
        for Read { name, stage, .. } in keyed {
            match stage {
                _ if !batch.tables().any(|table| name.is(table)) => {}
                Stage::Ordered(logged) => logged.push(batch.clone()),
                Stage::Arrived(arrival, fold) => {
                    unknown.extend(fold.apply(&arrival.batches, name, batch));
                }
                Stage::Passing(_) | Stage::Passed(_) => {}
            }
        }
        unknown.into_iter().for_each(|insert| self.read_again(insert));
    }

    fn read_again(&mut self, change: Change<'_>) {
        let (table, progress) = (Name::of(change.meta().schema()), &self.plan.progress);
        let is_owed = self.is_automatic || progress.is_under_way(&table);
        if !is_owed || progress.waiting.contains(&table) {
            return;
        }
        match self.plan.reader.key(change.key()) {
            Some(key) if progress.keys(&table).len() < MOST_KEYS => {
                self.plan.edit().push_key(&table, key)
            }
            _ => self.restart(vec![table]),
        }
    }
}

/// The tables' side. Apart from the parts of a pass, all of it happens between transactions.
impl Merge {
    fn order(&mut self, version: u64) -> Result<bool> {
        if self.reads.len() >= self.plan.limits.parallelism {
            return Ok(false);
        }
        let taken: Vec<_> = self.reads.iter().map(|read| (&read.name, &read.task)).collect();
        let Some((name, table, task)) = self.plan.next(&self.position, &taken)? else {
            return Ok(false);
        };
        // It cannot wait for the first rows, which lack those that the log delivers meanwhile.
        let reading = self.plan.progress.reading(&name);
        if matches!(task, Task::Range(_)) && reading.is_some_and(|it| it.since.is_none()) {
            self.start(&name, &table, version)?;
            self.mark();
        }
        let Limits { batch_bytes, chunk_bytes, .. } = self.plan.limits;
        let order = Order {
            id: self.next_id(),
            table: table.clone(),
            position: self.position.clone(),
            scope: self.plan.scope(&name, &task),
            delays: self.plan.delays(&name),
            batch_bytes,
            most_bytes: chunk_bytes + chunk_bytes / 2,
            wants_split: self.plan.wants_split(),
            wants_estimate: self.plan.progress.reading(&name).is_some_and(|it| it.order.is_none()),
        };
        let stage = Stage::Ordered(Vec::new());
        self.reads.push(Read { id: order.id.clone(), name, table, task, stage });
        self.steps.push_back(Step::Read(order));
        Ok(true)
    }

    fn start(&mut self, name: &Name, table: &Arc<TableSchema>, version: u64) -> Result<()> {
        if let Some(reading) = self.plan.edit().reading_mut(name) {
            (reading.since, reading.rows) = (Some(version), 0);
        }
        self.announce(|builder| builder.snapshot_start(table, Place::new(0)))
    }

    /// Delivers one chunk whose high watermark the stream has passed, if there is one.
    fn release(&mut self, version: u64) -> Result<bool> {
        for index in 0..self.reads.len() {
            let Read { name, task, stage, .. } = &self.reads[index];
            let (Stage::Arrived(arrival, _) | Stage::Passed(arrival)) = stage else { continue };
            let Some(watermarks) = &arrival.watermarks else { continue };
            if !watermarks.is_passed(&self.position)? {
                continue;
            }
            if let Some(Err(error)) = &arrival.outcome {
                return Err(error.clone());
            }
            let order = self.plan.progress.reading(name).and_then(|it| it.order.as_ref());
            match (task, stage) {
                (Task::Whole, Stage::Arrived(..)) => self.begin_pass(index, version)?,
                (Task::Range(_), _) if order.is_some_and(|order| *order != arrival.order) => {
                    self.restart(vec![name.clone()]);
                }
                _ => self.complete(index)?,
            }
            return Ok(true);
        }
        Ok(false)
    }

    fn complete(&mut self, index: usize) -> Result<()> {
        let Read { name, table, task, stage, .. } = self.reads.remove(index);
        let (mut arrival, fold) = match stage {
            Stage::Arrived(arrival, fold) => (arrival, fold),
            _ => Default::default(),
        };
        for batch in fold.finish(std::mem::take(&mut arrival.batches))? {
            self.deliver(batch, None);
        }
        self.plan.complete(&name, &task, &arrival);
        if let Some(since) = self.plan.end(&name) {
            self.announce(|builder| builder.snapshot_end(&table, since, Place::new(0)))?;
        }
        self.mark();
        Ok(())
    }

    fn begin_pass(&mut self, index: usize, version: u64) -> Result<()> {
        let Read { name, table, stage, .. } = &mut self.reads[index];
        let (name, table) = (name.clone(), table.clone());
        let Stage::Arrived(mut first, _) = std::mem::replace(stage, Stage::Ordered(Vec::new()))
        else {
            return Ok(());
        };
        *stage =
            Stage::Passing(Arrival { watermarks: first.watermarks.take(), ..Arrival::default() });
        self.start(&name, &table, version)?;
        if !self.touched.as_mut().is_some_and(|touched| touched.insert(name)) {
            self.announce(|builder| builder.truncate(&table, Place::new(0)))?;
        }
        self.pass(index, first)
    }

    fn pass(&mut self, index: usize, mut part: Arrival) -> Result<()> {
        let Read { name, stage, .. } = &mut self.reads[index];
        self.plan.count(name, &part);
        match (part.outcome.take().transpose()?, &mut *stage) {
            (None, _) => {}
            (Some(Outcome::Done), Stage::Passing(seen)) => {
                *stage = Stage::Passed(std::mem::take(seen))
            }
            _ => return Err(Error::transient(format!("the read of {name} broke off"))),
        }
        part.batches.into_iter().for_each(|batch| self.deliver(batch, None));
        Ok(())
    }
}
