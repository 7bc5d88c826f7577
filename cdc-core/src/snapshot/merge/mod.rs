//! Merges the chunks of a snapshot into the stream of the log.

mod log;
mod tables;

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
};

use super::{
    fold::Fold,
    schedule::{Schedule, SnapshotLimits, Task},
};
use crate::{
    checkpoint::{Checkpoint, Position, SinkSet, SnapshotProgress},
    error::{Error, ErrorKind, Result},
    model::{Batch, BatchBuilder, DateTime, TableName, TableSchema},
    repair::{MOST_REPAIR_ROWS, Repair},
    source::{LogBatch, ReadOrder, ReadOutcome, ReadRows, TableReader},
};

/// After so many attempts in a row, a transient error is the pipeline's.
const MOST_ATTEMPTS: u32 = 20;
/// After so many in a row, cascades no longer interrupt the reads of a table's snapshot.
const MOST_INTERRUPTIONS: u32 = 8;

pub(crate) enum MergeStep {
    /// With a position, the batch ends there, and the progress holds there.
    Deliver {
        batch: Batch,
        sinks: SinkSet,
        position: Option<Position>,
        progress: Arc<SnapshotProgress>,
    },
    /// Schema changes that the user does not want delivered.
    Withhold(Batch),
    /// Start this read, and pass its rows to [`Merge::arrive`] while that [wants](Merge::wants) them.
    Read(ReadOrder),
    /// With the reason, and whether the attempt before this one worked.
    Postponed(TableName, String, bool),
}

struct Read {
    id: String,
    name: TableName,
    table: Arc<TableSchema>,
    task: Task,
    part: Option<String>,
    sinks: SinkSet,
    stage: ReadStage,
}

enum ReadStage {
    /// With the batches that have touched its table since.
    Ordered(Vec<Batch>),
    Arrived(ReadRows, Fold),
    /// A table with no key, whose rows are being delivered. The log waits.
    Passing(ReadRows),
    /// The same afterwards, until the stream has shown that none of them come again.
    Passed(ReadRows),
    /// The same, given up since the stream is far behind. It is ordered again once that has passed.
    Deferred(ReadRows),
}

pub(crate) struct Merge {
    schedule: Schedule,
    is_automatic: bool,
    position: Position,
    /// Nothing of the log has been delivered since `position`.
    is_at_position: bool,
    logged: Option<LogBatch>,
    reads: Vec<Read>,
    steps: VecDeque<MergeStep>,
    /// The keyless tables of which something has been delivered, if all of them are known.
    touched: Option<HashSet<TableName>>,
    keys_to_read: Option<usize>,
    /// By table, how often cascades have met its reads since one was delivered.
    interruptions: HashMap<TableName, u32>,
    /// Those that are in the log only for a view's sake.
    pub(crate) hidden: HashSet<TableName>,
    /// Each row that the log gives in part is read.
    pub(crate) reads_partial_rows: bool,
    /// They make the ids of its transactions: this run's first version, and a count.
    serial: (u64, u64),
}

impl Merge {
    /// With no checkpoint, nothing before `start` is known to have been delivered.
    pub(crate) fn new(
        reader: Arc<dyn TableReader>,
        limits: SnapshotLimits,
        is_automatic: bool,
        saved: Option<&Checkpoint>,
        start: Position,
        version: u64,
    ) -> Result<Self> {
        let progress = saved.map(|saved| saved.snapshots.clone());
        let progress = progress.filter(|progress| is_automatic || !progress.is_automatic);
        let mut schedule = Schedule::new(progress.unwrap_or_default(), reader.clone(), limits);
        schedule.edit().is_automatic = is_automatic;
        if is_automatic
            && saved.is_none_or(|saved| saved.position.schemas_id() != start.schemas_id())
        {
            let known = saved.map(|saved| reader.tables(&saved.position)).transpose()?;
            let known: HashSet<_> = known.iter().flatten().map(|it| TableName::of(it)).collect();
            let tables = reader.tables(&start)?.into_iter().map(|it| TableName::of(&it));
            schedule
                .restart(tables.filter(|table| !known.contains(table)).collect(), &SinkSet::All);
        }
        // With no key, nothing tells which rows of a part were delivered before the restart.
        let parted: HashSet<_> =
            schedule.progress.parts().map(|(table, _)| table.clone()).collect();
        if !parted.is_empty() {
            let keyless = reader.tables(&start)?.into_iter().filter(|it| it.key().is_empty());
            schedule.restart(
                keyless.map(|it| TableName::of(&it)).filter(|it| parted.contains(it)).collect(),
                &SinkSet::All,
            );
        }
        Ok(Self {
            schedule,
            is_automatic,
            position: start,
            is_at_position: true,
            logged: None,
            reads: Vec::new(),
            steps: VecDeque::new(),
            touched: saved.is_none().then(HashSet::new),
            keys_to_read: None,
            interruptions: HashMap::new(),
            hidden: HashSet::new(),
            reads_partial_rows: false,
            serial: (version, 0),
        })
    }

    pub(crate) fn progress(&self) -> &Arc<SnapshotProgress> {
        &self.schedule.progress
    }

    /// The latest that it has taken of the log.
    pub(crate) fn position(&self) -> &Position {
        &self.position
    }

    /// Whether a pipeline that has caught up can end. Keys that are queued after the first call
    /// need not be read, since there may always be more.
    pub(crate) fn is_done(&mut self) -> bool {
        let Schedule { progress, keys_read, .. } = &self.schedule;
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

    /// Reads these tables from their start.
    pub(crate) fn read_tables(&mut self, tables: Vec<TableName>, sinks: &SinkSet) {
        self.restart(tables, sinks);
        self.assume_touched();
    }

    /// Stops reading a table, unless other sinks than these need it.
    pub(crate) fn cancel(&mut self, table: &TableName, sinks: &SinkSet) {
        let is_read = self.schedule.progress.tables().any(|it| it == table);
        if is_read && self.schedule.edit().cancel(table, sinks) {
            self.reads.retain(|read| read.name != *table);
            self.mark();
        }
    }

    /// Before the first step: leaves out the tables that no sink takes.
    pub(crate) fn read_only(&mut self, is_wanted: impl Fn(&TableName) -> bool) {
        self.schedule.edit().retain(is_wanted);
    }

    pub(crate) fn has_room_for(&self, repair: &Repair) -> bool {
        self.schedule.progress.keys(&repair.table).len() < MOST_REPAIR_ROWS
    }

    /// Reads some rows again, for every sink.
    pub(crate) fn read_keys(&mut self, table: &TableName, keys: Vec<String>) {
        keys.into_iter().for_each(|key| self.schedule.edit().push_key(table, key));
        self.keys_to_read = None;
    }

    /// Emits a checkpoint, even if nothing has changed, so that the requests can leave the store.
    pub(crate) fn answer_requests(&mut self) {
        self.schedule.edit();
        self.mark();
    }

    /// Takes the tables of which the rows that were delivered would be different now.
    pub(crate) fn outdate(&mut self, mut tables: Vec<TableName>, sinks: &SinkSet) {
        tables.retain(|table| self.is_automatic || self.schedule.progress.is_under_way(table));
        if !tables.is_empty() {
            self.read_tables(tables, sinks);
        }
    }

    /// Schedules a snapshot of the table for every sink, whatever the mode.
    pub(crate) fn schedule_snapshot(&mut self, table: TableName) {
        if self.schedule.progress.will_start(&table) {
            return;
        }
        // To start again now could keep a long snapshot from ever ending.
        let is_for_all = self.schedule.progress.sinks_of(&table).is_all();
        match self.schedule.edit().reading_mut(&table).filter(|_| is_for_all) {
            Some(reading) => reading.must_repeat = true,
            None => self.restart(vec![table], &SinkSet::All),
        }
    }

    /// For a view that has an input with a new schema.
    pub(crate) fn redefine(&mut self, view: TableName, is_outdated: bool) {
        self.reads.retain(|read| read.name != view);
        self.restart(is_outdated.then_some(view).into_iter().collect(), &SinkSet::All);
    }

    /// Whether all that it has taken of the log is delivered, and ends with a transaction.
    pub(crate) fn is_between_transactions(&self) -> bool {
        self.is_at_position && self.steps.is_empty() && self.takes_requests()
    }

    /// While a table backs off, how many times it has been postponed. Call [`wake`](Self::wake) later.
    pub(crate) fn failed_attempts(&self) -> Option<u32> {
        self.schedule.fewest_failed_attempts()
    }

    pub(crate) fn wake(&mut self) {
        self.schedule.wake();
    }

    /// The log waits for a slow read, rather than pile up behind it.
    pub(crate) fn wants_log(&self) -> bool {
        let is_holding_up = |read: &Read| match &read.stage {
            ReadStage::Ordered(logged) => {
                logged.iter().map(Batch::memory_bytes).sum::<usize>()
                    > self.schedule.limits.chunk_bytes
            }
            ReadStage::Passing(_) => true,
            _ => false,
        };
        self.logged.is_none() && !self.reads.iter().any(is_holding_up)
    }

    pub(crate) fn log(&mut self, logged: LogBatch) {
        self.logged = Some(logged);
    }

    /// Whether it can take the next part of a read now. `None` means that it never will.
    pub(crate) fn wants(&self, id: &str) -> Option<bool> {
        match self.reads.iter().find(|read| read.id == id)?.stage {
            ReadStage::Ordered(_) | ReadStage::Passing(_) => Some(true),
            ReadStage::Arrived(..) | ReadStage::Passed(_) => Some(false),
            ReadStage::Deferred(_) => None,
        }
    }

    /// Gives up a read that keeps its query open while it waits for the log.
    pub(crate) fn defer(&mut self, id: &str) {
        for Read { stage, .. } in self.reads.iter_mut().filter(|read| read.id == id) {
            if let ReadStage::Arrived(ReadRows { watermarks, outcome: None, .. }, _) = stage {
                *stage = ReadStage::Deferred(ReadRows {
                    watermarks: watermarks.take(),
                    ..ReadRows::default()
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
        self.reads.iter().any(|read| matches!(read.stage, ReadStage::Passing(_)))
    }

    pub(crate) fn arrive(&mut self, id: &str, mut arrival: ReadRows) -> Result<()> {
        let Some(index) = self.reads.iter().position(|read| read.id == id) else { return Ok(()) };
        let Read { name, stage, .. } = &mut self.reads[index];
        let (name, logged) = match stage {
            ReadStage::Ordered(logged) => (name.clone(), std::mem::take(logged)),
            _ => return self.pass(index, arrival),
        };
        match (&arrival.outcome, &arrival.watermarks) {
            (Some(Ok(ReadOutcome::Later(reason))), _) => {
                self.postpone(index, reason);
                return Ok(());
            }
            // A connection that fails now and then is no reason to drop the stream.
            (Some(Err(error)), _)
                if error.kind() != ErrorKind::Fatal
                    && self.schedule.failed_attempts(&name) < MOST_ATTEMPTS =>
            {
                self.postpone(index, &error.to_string());
                return Ok(());
            }
            (Some(Err(error)), known) if known.is_none() || error.kind() != ErrorKind::Fatal => {
                return Err(error.clone());
            }
            (_, None) => return Err(Error::fatal(format!("a read of {name} has no watermarks"))),
            (Some(Err(_)), _) => arrival.batches.clear(),
            _ => {}
        }
        self.reads[index].stage = ReadStage::Arrived(arrival, Fold::default());
        logged.iter().for_each(|batch| self.fold(batch, |read| read.id == id));
        Ok(())
    }

    /// `version` is the next that will be given out.
    pub(crate) fn step(&mut self, version: u64, may_read: bool) -> Result<Option<MergeStep>> {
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
        let progress = self.schedule.progress.clone();
        self.steps.push_back(MergeStep::Deliver { batch, sinks: SinkSet::All, position, progress });
    }

    /// For what a snapshot adds to the stream.
    fn deliver_to(&mut self, sinks: &SinkSet, batch: Batch) {
        let (sinks, progress) = (sinks.clone(), self.schedule.progress.clone());
        self.steps.push_back(MergeStep::Deliver { batch, sinks, position: None, progress });
    }

    /// Emits a checkpoint behind what has been delivered, if that ends with a transaction.
    pub(crate) fn mark(&mut self) {
        if self.is_at_position && self.logged.is_none() {
            self.deliver(Batch::default(), Some(self.position.clone()));
        }
    }

    fn next_id(&mut self) -> String {
        self.serial.1 += 1;
        format!("read-{:x}-{:x}", self.serial.0, self.serial.1)
    }

    fn announce(
        &mut self,
        sinks: &SinkSet,
        add: impl FnOnce(&mut BatchBuilder) -> Result<()>,
    ) -> Result<()> {
        let mut builder = BatchBuilder::new();
        builder.begin(&self.next_id(), DateTime::now(), [])?;
        add(&mut builder)?;
        builder.commit()?;
        self.deliver_to(sinks, builder.finish());
        Ok(())
    }

    fn restart(&mut self, tables: Vec<TableName>, sinks: &SinkSet) {
        self.reads.retain(|read| !tables.contains(&read.name));
        self.schedule.restart(tables, sinks);
    }

    fn postpone(&mut self, index: usize, reason: &str) {
        let Read { name, .. } = self.reads.remove(index);
        let is_first = self.schedule.back_off(&name) == 1;
        self.steps.push_back(MergeStep::Postponed(name, reason.into(), is_first));
    }
}
