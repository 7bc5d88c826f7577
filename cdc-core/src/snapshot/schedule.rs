//! Which rows are left to read, and which come next.

use std::{collections::HashMap, sync::Arc};

use crate::{
    checkpoint::{KeyRange, Position, SinkSet, SnapshotProgress},
    error::Result,
    model::{SchemaChange, SchemaStep, TableName, TableSchema},
    source::{ReadOutcome, ReadRows, Scope, TableReader},
};

/// Enough for a small table to be one chunk. A chunk is cut short if they turn out to be large.
const FIRST_ROWS: usize = 1000;
const KEYS_PER_CHUNK: usize = 32;
/// Past so many keys to read again, the whole table is.
pub(super) const MOST_KEYS: usize = if cfg!(test) { 6 } else { 1000 };

#[derive(Clone, Copy)]
pub(crate) struct SnapshotLimits {
    pub(crate) parallelism: usize,
    pub(crate) chunk_rows: usize,
    pub(crate) chunk_bytes: usize,
    pub(crate) batch_bytes: usize,
}

/// One read's share of what is left.
#[derive(Clone, PartialEq)]
pub(super) enum Task {
    Range(KeyRange),
    /// So many of the oldest.
    Keys(usize),
    Whole,
}

/// What this run has learnt about a table.
#[derive(Default)]
struct TablePace {
    rows: Option<usize>,
    /// How many times in a row it has been postponed.
    failed_attempts: u32,
    is_backing_off: bool,
}

pub(super) struct Schedule {
    pub(super) progress: Arc<SnapshotProgress>,
    pub(super) reader: Arc<dyn TableReader>,
    pub(super) limits: SnapshotLimits,
    /// With the id of the schemas that they are from.
    tables: (String, HashMap<TableName, Arc<TableSchema>>),
    paces: HashMap<TableName, TablePace>,
    pub(super) keys_read: usize,
}

impl Schedule {
    pub(super) fn new(
        progress: Arc<SnapshotProgress>,
        reader: Arc<dyn TableReader>,
        limits: SnapshotLimits,
    ) -> Self {
        Self {
            progress,
            reader,
            limits,
            tables: Default::default(),
            paces: HashMap::new(),
            keys_read: 0,
        }
    }

    /// Earlier checkpoints keep their copy.
    pub(super) fn edit(&mut self) -> &mut SnapshotProgress {
        Arc::make_mut(&mut self.progress)
    }

    pub(super) fn restart(&mut self, tables: Vec<TableName>, sinks: &SinkSet) {
        if !tables.is_empty() {
            self.edit().restart(tables, sinks);
        }
    }

    pub(super) fn forget(&mut self, table: &TableName) {
        self.edit().retain(|other| other != table);
        self.paces.remove(table);
    }

    /// Follows a table to its new name. Returns whether its bounds and keys no longer mean anything.
    pub(super) fn follow(&mut self, change: &SchemaChange) -> bool {
        let Some(before) = change.before() else { return false };
        let old = TableName::of(before);
        if !self.progress.is_under_way(&old) && !self.progress.waiting.contains(&old) {
            return false;
        }
        let Some(after) = change.after() else {
            self.forget(&old);
            return false;
        };
        self.edit().rename(&old, &TableName::of(after));
        fn key(table: &TableSchema) -> Vec<&str> {
            table.key().iter().map(|index| table.columns()[*index].name()).collect()
        }
        let is_in_key = |step: &SchemaStep| match step {
            SchemaStep::AddColumn(name)
            | SchemaStep::AlterColumn(name)
            | SchemaStep::RenameColumn(_, name) => key(after).contains(&&**name),
            SchemaStep::DropColumn(_) => false,
        };
        key(before) != key(after) || change.steps().iter().any(is_in_key)
    }

    /// Returns how many times in a row it has been postponed.
    pub(super) fn back_off(&mut self, table: &TableName) -> u32 {
        let pace = self.paces.entry(table.clone()).or_default();
        (pace.is_backing_off, pace.failed_attempts) = (true, pace.failed_attempts + 1);
        pace.failed_attempts
    }

    pub(super) fn failed_attempts(&self, table: &TableName) -> u32 {
        self.paces.get(table).map_or(0, |pace| pace.failed_attempts)
    }

    /// The fewest times that any table that is backing off has been postponed.
    pub(super) fn fewest_failed_attempts(&self) -> Option<u32> {
        self.paces
            .values()
            .filter(|pace| pace.is_backing_off)
            .map(|pace| pace.failed_attempts)
            .min()
    }

    pub(super) fn wake(&mut self) {
        self.paces.values_mut().for_each(|pace| pace.is_backing_off = false);
    }

    /// Keys go first, then the tables under way, and then a new table.
    pub(super) fn next(
        &mut self,
        at: &Position,
        taken: &[(&TableName, &Task)],
    ) -> Result<Option<(TableName, Arc<TableSchema>, Task)>> {
        if self.progress.is_empty() {
            return Ok(None);
        }
        if self.tables.0 != at.schemas_id() {
            let tables = self.reader.tables(at)?.into_iter().map(|it| (TableName::of(&it), it));
            let tables: HashMap<_, _> = tables.collect();
            self.edit().retain(|table| tables.contains_key(table));
            self.tables = (at.schemas_id().into(), tables);
        }
        loop {
            if let Some(found) = self.next_under_way(taken) {
                return Ok(Some(found));
            }
            // Some may be backing off, but a server that postpones every read must not start them all.
            if (self.progress.waiting.is_empty() && self.progress.next_part().is_none())
                || self.progress.reading.len() >= 2 * self.limits.parallelism
            {
                return Ok(None);
            }
            let progress = self.edit();
            let next = progress.start_next();
            progress.reading.extend(next);
        }
    }

    fn next_under_way(
        &self,
        taken: &[(&TableName, &Task)],
    ) -> Option<(TableName, Arc<TableSchema>, Task)> {
        let keys = self.progress.keys.iter();
        let keys = keys.map(|(table, keys)| (table, Task::Keys(keys.len().min(KEYS_PER_CHUNK))));
        let ranges = self.progress.reading.iter().flat_map(|reading| {
            reading.ranges.iter().map(|range| (&reading.table, Task::Range(range.clone())))
        });
        keys.chain(ranges).find_map(|(table, task)| {
            let schema = self.tables.1.get(table)?;
            let task = if schema.key().is_empty() { Task::Whole } else { task };
            let is_taken = taken.iter().any(|(other, begun)| match (begun, &task) {
                // Each one holds the log up, and they could hold up each other.
                (Task::Whole, Task::Whole) => true,
                (Task::Keys(_), Task::Keys(_)) => *other == table,
                _ => *other == table && **begun == task,
            });
            let is_backing_off = self.paces.get(table).is_some_and(|pace| pace.is_backing_off);
            (!is_taken && !is_backing_off).then(|| (table.clone(), schema.clone(), task))
        })
    }

    pub(super) fn scope(&self, table: &TableName, task: &Task) -> Scope {
        match task.clone() {
            Task::Range(KeyRange { after, through }) => {
                let rows = self.paces.get(table).and_then(|pace| pace.rows).unwrap_or(FIRST_ROWS);
                Scope::Range { after, through, limit: rows.min(self.limits.chunk_rows) }
            }
            Task::Keys(count) => Scope::Keys(self.progress.keys(table)[..count].to_vec()),
            Task::Whole => Scope::Whole,
        }
    }

    pub(super) fn wants_split(&self) -> bool {
        let ranges: usize = self.progress.reading.iter().map(|it| it.ranges.len()).sum();
        ranges + self.progress.waiting.len() < self.limits.parallelism
    }

    pub(super) fn count(&mut self, table: &TableName, arrival: &ReadRows) {
        if let Some(reading) = self.edit().reading_mut(table) {
            reading.rows += arrival.rows as u64;
            reading.estimate = arrival.estimate.or(reading.estimate);
        }
    }

    /// Takes a delivered chunk off what is left to read.
    pub(super) fn complete(&mut self, table: &TableName, task: &Task, arrival: &ReadRows) {
        let pace = self.paces.entry(table.clone()).or_default();
        pace.failed_attempts = 0;
        let done = match task {
            Task::Keys(count) => {
                self.keys_read += count;
                return self.edit().pop_keys(table, *count);
            }
            Task::Range(range) => range,
            Task::Whole => &KeyRange::default(),
        };
        let mut rest = Vec::new();
        if let Some(Ok(ReadOutcome::More(last))) = &arrival.outcome {
            let row_bytes = arrival.bytes.div_ceil(arrival.rows.max(1)).max(1);
            pace.rows = Some((self.limits.chunk_bytes / row_bytes).max(1));
            let middle = arrival.middle.clone().filter(|it| Some(it) != done.through.as_ref());
            let mut after = Some(last.clone());
            for through in middle.map(Some).into_iter().chain([done.through.clone()]) {
                rest.push(KeyRange {
                    after: std::mem::replace(&mut after, through.clone()),
                    through,
                });
            }
        }
        self.count(table, arrival);
        if let Some(reading) = self.edit().reading_mut(table) {
            reading.order = Some(arrival.order.clone());
            reading.ranges.retain(|range| range != done);
            reading.ranges.extend(rest);
        }
    }

    /// Ends the table's snapshot if nothing of it is left, and returns the version at its start.
    pub(super) fn end(&mut self, table: &TableName) -> Option<u64> {
        let since = self.edit().end(table)?;
        self.paces.remove(table);
        since
    }
}
