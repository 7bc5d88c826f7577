//! Ordering reads, and delivering their rows. Both start only between transactions.

use std::sync::Arc;

use super::{MOST_INTERRUPTIONS, Merge, MergeStep, Read, ReadStage};
use crate::{
    checkpoint::SinkSet,
    error::{Error, Result},
    model::{Place, TableName, TableSchema},
    snapshot::schedule::{SnapshotLimits, Task},
    source::{ReadOrder, ReadOutcome, ReadRows},
};

impl Merge {
    pub(super) fn order(&mut self, version: u64) -> Result<bool> {
        if self.reads.len() >= self.schedule.limits.parallelism {
            return Ok(false);
        }
        let taken: Vec<_> = self.reads.iter().map(|read| (&read.name, &read.task)).collect();
        let Some((name, table, task)) = self.schedule.next(&self.position, &taken)? else {
            return Ok(false);
        };
        // It cannot wait for the first rows, which lack those that the log delivers meanwhile.
        let reading = self.schedule.progress.reading(&name);
        let reading = reading.filter(|_| !matches!(task, Task::Keys(_)));
        let part = reading.and_then(|it| it.part.clone());
        // With no key, the rows of a part would come twice if it were read after all of its table.
        if task == Task::Whole
            && part.is_none()
            && self.schedule.progress.parts().any(|it| *it.0 == name)
        {
            self.restart(vec![name], &SinkSet::All);
            return Ok(true);
        }
        let sinks = match reading {
            Some(_) => self.schedule.progress.sinks_of(&name),
            None => SinkSet::All,
        };
        if task != Task::Whole && part.is_none() && reading.is_some_and(|it| it.since.is_none()) {
            self.start(&name, &table, version)?;
            self.mark();
        }
        let SnapshotLimits { batch_bytes, chunk_bytes, .. } = self.schedule.limits;
        let order = ReadOrder {
            id: self.next_id(),
            table: table.clone(),
            position: self.position.clone(),
            scope: self.schedule.scope(&name, &task),
            needed_columns: Vec::new(),
            part: part.clone(),
            failed_attempts: self.schedule.failed_attempts(&name),
            batch_bytes,
            most_bytes: chunk_bytes + chunk_bytes / 2,
            wants_split: self.schedule.wants_split(),
            wants_estimate: self
                .schedule
                .progress
                .reading(&name)
                .is_some_and(|it| it.order.is_none()),
        };
        let stage = ReadStage::Ordered(Vec::new());
        self.reads.push(Read { id: order.id.clone(), name, table, task, part, sinks, stage });
        self.steps.push_back(MergeStep::Read(order));
        Ok(true)
    }

    fn start(&mut self, name: &TableName, table: &Arc<TableSchema>, version: u64) -> Result<()> {
        if let Some(reading) = self.schedule.edit().reading_mut(name) {
            (reading.since, reading.rows) = (Some(version), 0);
        }
        self.interruptions.remove(name);
        let sinks = self.schedule.progress.sinks_of(name);
        self.announce(&sinks, |builder| builder.snapshot_start(table, Place::new(0)))
    }

    /// Delivers one chunk whose high watermark the stream has passed, if there is one.
    pub(super) fn release(&mut self, version: u64) -> Result<bool> {
        for index in 0..self.reads.len() {
            let Read { name, task, stage, .. } = &self.reads[index];
            let (ReadStage::Arrived(arrival, _)
            | ReadStage::Passed(arrival)
            | ReadStage::Deferred(arrival)) = stage
            else {
                continue;
            };
            let Some(watermarks) = &arrival.watermarks else { continue };
            if !watermarks.is_passed(&self.position)? {
                continue;
            }
            if let Some(Err(error)) = &arrival.outcome {
                return Err(error.clone());
            }
            let order = self.schedule.progress.reading(name).and_then(|it| it.order.as_ref());
            match (task, stage) {
                (_, ReadStage::Deferred(_)) => drop(self.reads.remove(index)),
                (Task::Whole, ReadStage::Arrived(..)) => self.begin_pass(index, version)?,
                (Task::Range(_), _) if order.is_some_and(|order| *order != arrival.order) => {
                    self.restart(vec![name.clone()], &self.schedule.progress.sinks_of(name));
                }
                _ => self.complete(index)?,
            }
            return Ok(true);
        }
        Ok(false)
    }

    fn complete(&mut self, index: usize) -> Result<()> {
        let Read { name, table, task, sinks, stage, .. } = self.reads.remove(index);
        let (mut arrival, fold) = match stage {
            ReadStage::Arrived(arrival, fold) => (arrival, fold),
            _ => Default::default(),
        };
        for batch in fold.finish(std::mem::take(&mut arrival.batches))? {
            self.deliver_to(&sinks, batch);
        }
        self.schedule.complete(&name, &task, &arrival);
        if let Some(count) =
            self.interruptions.get_mut(&name).filter(|it| **it <= MOST_INTERRUPTIONS)
        {
            *count = 0;
        }
        if let Some(since) = self.schedule.end(&name) {
            self.announce(&sinks, |builder| builder.snapshot_end(&table, since, Place::new(0)))?;
        }
        self.mark();
        Ok(())
    }

    pub(super) fn begin_pass(&mut self, index: usize, version: u64) -> Result<()> {
        let Read { name, table, part, sinks, stage, .. } = &mut self.reads[index];
        let (name, table, is_part) = (name.clone(), table.clone(), part.is_some());
        let sinks = sinks.clone();
        let ReadStage::Arrived(mut first, _) =
            std::mem::replace(stage, ReadStage::Ordered(Vec::new()))
        else {
            return Ok(());
        };
        *stage = ReadStage::Passing(ReadRows {
            watermarks: first.watermarks.take(),
            ..ReadRows::default()
        });
        let is_untouched = self.touched.as_mut().is_some_and(|it| it.insert(name.clone()));
        if is_part {
            // Its rows cannot be delivered twice, so any later attempt reads the whole table.
            self.schedule.edit().reading_mut(&name).into_iter().for_each(|it| it.part = None);
        } else {
            self.start(&name, &table, version)?;
            if !is_untouched {
                self.announce(&sinks, |builder| builder.truncate(&table, Place::new(0)))?;
            }
        }
        self.pass(index, first)
    }

    pub(super) fn pass(&mut self, index: usize, mut part: ReadRows) -> Result<()> {
        let Read { name, sinks, stage, .. } = &mut self.reads[index];
        let sinks = sinks.clone();
        self.schedule.count(name, &part);
        match (part.outcome.take().transpose()?, &mut *stage) {
            (None, _) => {}
            (Some(ReadOutcome::Done), ReadStage::Passing(seen)) => {
                *stage = ReadStage::Passed(std::mem::take(seen))
            }
            _ => return Err(Error::transient(format!("the read of {name} broke off"))),
        }
        part.batches.into_iter().for_each(|batch| self.deliver_to(&sinks, batch));
        Ok(())
    }
}
