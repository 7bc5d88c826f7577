//! Ordering reads, and delivering their rows. Both start only between transactions.

use std::sync::Arc;

use super::{Merge, Read, Stage, Step};
use crate::{
    Error, Place, Result, TableSchema,
    snapshot::{Arrival, Limits, Name, Order, Outcome, plan::Task},
};

impl Merge {
    pub(super) fn order(&mut self, version: u64) -> Result<bool> {
        if self.reads.len() >= self.plan.limits.parallelism {
            return Ok(false);
        }
        let taken: Vec<_> = self.reads.iter().map(|read| (&read.name, &read.task)).collect();
        let Some((name, table, task)) = self.plan.next(&self.position, &taken)? else {
            return Ok(false);
        };
        // It cannot wait for the first rows, which lack those that the log delivers meanwhile.
        let reading = self.plan.progress.reading(&name);
        let reading = reading.filter(|_| !matches!(task, Task::Keys(_)));
        let part = reading.and_then(|it| it.part.clone());
        // With no key, the rows of a part would come twice if it were read after all of its table.
        if task == Task::Whole
            && part.is_none()
            && self.plan.progress.parts().any(|it| *it.0 == name)
        {
            self.restart(vec![name]);
            return Ok(true);
        }
        if task != Task::Whole && part.is_none() && reading.is_some_and(|it| it.since.is_none()) {
            self.start(&name, &table, version)?;
            self.mark();
        }
        let Limits { batch_bytes, chunk_bytes, .. } = self.plan.limits;
        let order = Order {
            id: self.next_id(),
            table: table.clone(),
            position: self.position.clone(),
            scope: self.plan.scope(&name, &task),
            needed_columns: Vec::new(),
            part: part.clone(),
            delays: self.plan.delays(&name),
            batch_bytes,
            most_bytes: chunk_bytes + chunk_bytes / 2,
            wants_split: self.plan.wants_split(),
            wants_estimate: self.plan.progress.reading(&name).is_some_and(|it| it.order.is_none()),
        };
        let stage = Stage::Ordered(Vec::new());
        self.reads.push(Read { id: order.id.clone(), name, table, task, part, stage });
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
    pub(super) fn release(&mut self, version: u64) -> Result<bool> {
        for index in 0..self.reads.len() {
            let Read { name, task, stage, .. } = &self.reads[index];
            let (Stage::Arrived(arrival, _) | Stage::Passed(arrival) | Stage::Deferred(arrival)) =
                stage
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
            let order = self.plan.progress.reading(name).and_then(|it| it.order.as_ref());
            match (task, stage) {
                (_, Stage::Deferred(_)) => drop(self.reads.remove(index)),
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

    pub(super) fn begin_pass(&mut self, index: usize, version: u64) -> Result<()> {
        let Read { name, table, part, stage, .. } = &mut self.reads[index];
        let (name, table, is_part) = (name.clone(), table.clone(), part.is_some());
        let Stage::Arrived(mut first, _) = std::mem::replace(stage, Stage::Ordered(Vec::new()))
        else {
            return Ok(());
        };
        *stage =
            Stage::Passing(Arrival { watermarks: first.watermarks.take(), ..Arrival::default() });
        let is_untouched = self.touched.as_mut().is_some_and(|it| it.insert(name.clone()));
        if is_part {
            // Its rows cannot be delivered twice, so any later attempt reads the whole table.
            self.plan.edit().reading_mut(&name).into_iter().for_each(|it| it.part = None);
        } else {
            self.start(&name, &table, version)?;
            if !is_untouched {
                self.announce(|builder| builder.truncate(&table, Place::new(0)))?;
            }
        }
        self.pass(index, first)
    }

    pub(super) fn pass(&mut self, index: usize, mut part: Arrival) -> Result<()> {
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
