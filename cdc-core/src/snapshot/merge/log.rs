//! What a batch from the log means for the reads under way.

use std::collections::HashSet;

use super::{MOST_INTERRUPTIONS, Merge, MergeStep, Read, ReadStage};
use crate::{
    checkpoint::SinkSet,
    error::Result,
    model::{Batch, Change, Event, Op, Row, SchemaChange, TableName, TableSchema},
    snapshot::{
        fold::is_partial,
        pass::{self, Verdict},
        schedule::{MOST_KEYS, Task},
        whole_rows::needs_read,
    },
    source::{LogBatch, ReadRows, Reread},
};

const BUSY_KEYLESS: &str = "it has no key, and a write to it committed just as the read began";

fn lacks_unknown_default(change: Change<'_>) -> bool {
    let columns = change.meta().schema().columns().iter().enumerate();
    let mut unknown = columns.filter(|(_, column)| column.has_unknown_default());
    unknown.any(|(index, _)| change.after().is_some_and(|row| row.is_absent(index)))
}

impl Merge {
    /// Returns false if the batch must wait.
    pub(super) fn admit(&mut self, mut logged: LogBatch, version: u64) -> Result<bool> {
        let batch = &logged.batch;
        let is_touched =
            |read: &Read| read.task == Task::Whole && batch.tables().any(|it| read.name.is(it));
        if let Some(index) = self.reads.iter().position(is_touched) {
            let Read { name, stage, .. } = &self.reads[index];
            let verdict = match stage {
                ReadStage::Arrived(ReadRows { outcome: Some(Err(_)), .. }, _)
                | ReadStage::Deferred(_) => Verdict::Undecided,
                ReadStage::Arrived(ReadRows { watermarks: Some(seen), .. }, _) => {
                    pass::place(batch, self.is_at_position, name, &**seen)
                }
                ReadStage::Passed(ReadRows { watermarks: Some(seen), .. }) => {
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
                Verdict::NoPlace => self.postpone(index, BUSY_KEYLESS),
                Verdict::Before(0) => {
                    self.logged = Some(logged);
                    return self.begin_pass(index, version).map(|()| true);
                }
                Verdict::Before(event) => {
                    let (batch, count) = (pass::slice(batch, 0..event)?, batch.events().len());
                    logged.batch = pass::slice(&logged.batch, event..count)?;
                    self.observe(&batch);
                    self.reread(&batch, &logged.rereads);
                    let batch = self.place_cascades(batch);
                    self.deliver(batch, None);
                    // The rest starts a transaction, and is dealt with before anything else.
                    (self.logged, self.is_at_position) = (Some(logged), true);
                    return Ok(true);
                }
            }
        }
        let LogBatch { mut batch, position, is_withheld, rereads } = logged;
        if is_withheld {
            batch.set_removed_rows(|_| None);
        }
        self.observe(&batch);
        self.reread(&batch, &rereads);
        let batch = self.place_cascades(batch);
        self.is_at_position = position.is_some();
        if let Some(position) = &position {
            self.position.clone_from(position);
        }
        self.steps.extend(is_withheld.then(|| MergeStep::Withhold(batch.clone())));
        self.deliver(if is_withheld { Batch::default() } else { batch }, position);
        Ok(true)
    }

    /// A cascade cannot be folded into a chunk, so the chunk is read again while that is not futile.
    fn place_cascades(&mut self, mut batch: Batch) -> Batch {
        if batch.cascades().next().is_none() {
            return batch;
        }
        let is_reached = |read: &&Read| {
            read.task != Task::Whole
                && batch.cascades().any(|(meta, _)| read.name.is(meta.schema()))
        };
        let reached: HashSet<_> =
            self.reads.iter().filter(is_reached).map(|it| it.name.clone()).collect();
        for table in reached {
            let count = self.interruptions.entry(table.clone()).or_default();
            *count = count.saturating_add(1);
            if *count <= MOST_INTERRUPTIONS {
                self.reads.retain(|read| read.name != table);
            }
        }
        batch.order_cascades(|table| self.reads.iter().any(|read| read.name.is(table)));
        let progress = &self.schedule.progress;
        let unread: HashSet<_> = progress.tables().collect();
        batch.blur_cascades(|table| {
            let name = TableName::of(table);
            unread.contains(&name) || progress.is_under_way(&name)
        });
        batch
    }

    fn observe(&mut self, batch: &Batch) {
        if !self.schedule.progress.has_tables() {
            self.assume_touched();
        }
        if let Some(touched) = &mut self.touched {
            touched.extend(batch.tables().filter(|it| it.key().is_empty()).map(TableName::of));
        }
        let needs_inserts = !self.schedule.reader.inserts_omit_defaults();
        let is_new_to_its_key = |change: Change<'_>| match change.op() {
            Op::Insert if change.meta().schema().key().is_empty() => false,
            Op::Insert => needs_inserts || lacks_unknown_default(change),
            _ => change.old_key().is_some(),
        };
        for event in batch.events() {
            match event {
                Event::Change(change)
                    if is_new_to_its_key(change) && change.after().is_some_and(is_partial) =>
                {
                    self.read_again(change.meta().schema(), change.key());
                }
                Event::Change(change)
                    if self.reads_partial_rows && needs_read(change, !needs_inserts) =>
                {
                    self.read_whole(change.meta().schema(), change.key());
                }
                Event::Truncate(meta) => self.reads.retain(|read| !read.name.is(meta.schema())),
                Event::Schema(_, change) => {
                    let mut tables = change.before().into_iter().chain(change.after());
                    self.reads.retain(|read| !tables.clone().any(|it| read.name.is(it)));
                    let is_outdated = self.schedule.follow(change);
                    let name = tables.next_back().map(|table| TableName::of(table));
                    let name = name.filter(|name| !self.hidden.contains(name));
                    if let Some(name) = name {
                        self.restart_after(change, name, is_outdated);
                    }
                    self.assume_touched();
                }
                _ => {}
            }
        }
        self.fold(batch, |_| true);
    }

    /// `is_outdated` says that the bounds and keys that are stored for the table mean nothing now.
    fn restart_after(&mut self, change: &SchemaChange, table: TableName, is_outdated: bool) {
        let progress = &self.schedule.progress;
        let has_rows_for_all =
            !progress.keys(&table).is_empty() || progress.parts().any(|(it, _)| *it == table);
        if change.needs_snapshot() && self.is_automatic {
            self.restart(vec![table], &SinkSet::All);
        } else if (is_outdated || change.needs_snapshot()) && progress.is_under_way(&table) {
            let sinks = if has_rows_for_all { SinkSet::All } else { progress.sinks_of(&table) };
            self.restart(vec![table], &sinks);
        }
    }

    fn reread(&mut self, batch: &Batch, rereads: &[(TableName, Reread)]) {
        for (table, rows) in rereads {
            match rows {
                _ if self.hidden.contains(table) || self.schedule.progress.will_start(table) => {}
                // A snapshot sweeps only what was delivered before its start.
                Reread::Table if self.schedule.progress.has_read_nothing(table) => {
                    self.restart(vec![table.clone()], &SinkSet::All)
                }
                Reread::Table => self.schedule_snapshot(table.clone()),
                Reread::Part(part) => {
                    self.schedule.edit().parts.push((table.clone(), part.clone()))
                }
                Reread::UnreadPart(part) => {
                    let is_read = |it: &Read| it.name == *table && it.part.as_ref() == Some(part);
                    if self.schedule.progress.parts().any(|it| it == (table, part))
                        || self.reads.iter().any(is_read)
                    {
                        self.restart(vec![table.clone()], &SinkSet::All);
                    }
                }
                Reread::Changed => {
                    let changes = batch.changes().filter(|it| table.is(it.meta().schema()));
                    for change in changes {
                        let keys = change.old_key().into_iter().chain([change.key()]);
                        keys.for_each(|key| self.read_again(change.meta().schema(), key));
                    }
                }
            }
        }
    }

    pub(super) fn fold(&mut self, batch: &Batch, is_meant: impl Fn(&Read) -> bool) {
        let keyed = self.reads.iter_mut().filter(|read| read.task != Task::Whole && is_meant(read));
        for Read { name, stage, .. } in keyed {
            match stage {
                _ if !batch.tables().any(|table| name.is(table)) => {}
                ReadStage::Ordered(logged) => logged.push(batch.clone()),
                ReadStage::Arrived(arrival, fold) => fold.apply(&arrival.batches, name, batch),
                _ => {}
            }
        }

        // A backlog can pass rows through sizes that they did not have when they were read.
        let room = self.schedule.limits.chunk_bytes;
        self.reads.retain(|read| match &read.stage {
            ReadStage::Arrived(arrival, fold) => fold.bytes <= arrival.bytes + room,
            _ => true,
        });
    }

    /// A busy row is queued once. A read that is under way does not count, since it may have missed the row.
    fn read_whole(&mut self, schema: &TableSchema, key: Row<'_>) {
        let reads = self.reads.iter().filter(|read| read.name.is(schema));
        let taken =
            reads.map(|read| if let Task::Keys(count) = read.task { count } else { 0 }).sum();
        let mut waiting = self.schedule.progress.keys(&TableName::of(schema)).iter().skip(taken);
        if self.schedule.reader.key(key).is_none_or(|key| waiting.all(|it| *it != key)) {
            self.read_again(schema, key);
        }
    }

    fn read_again(&mut self, schema: &TableSchema, key: Row<'_>) {
        let (table, progress) = (TableName::of(schema), &self.schedule.progress);
        let is_needed =
            self.is_automatic || self.reads_partial_rows || progress.is_under_way(&table);
        if !is_needed || progress.will_start(&table) || self.hidden.contains(&table) {
            return;
        }
        match self.schedule.reader.key(key).filter(|_| !schema.key().is_empty()) {
            Some(key) if progress.keys(&table).len() < MOST_KEYS => {
                self.schedule.edit().push_key(&table, key)
            }
            _ => self.schedule_snapshot(table),
        }
    }
}
