//! Which partitions the reader has, where they start, and their commits.

use std::time::{Duration, Instant, UNIX_EPOCH};

use cdc_core::{Error, Result};
use futures::FutureExt;
use rdkafka::{Offset, consumer::Consumer, error::RDKafkaErrorCode};

use super::{Reader, stopping};
use crate::{
    cursor::{self, Marks, Partition},
    group::{Rebalance, partitions_in},
    source::Start,
};

/// How long a rebalance waits for the sinks, which is just short of the group's own patience. The
/// next reader repeats what they have not finished.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(240);
const COMMIT_PAUSE: Duration = Duration::from_millis(500);
const SAVE_POLL: Duration = Duration::from_millis(5);

impl Reader {
    pub(super) fn start(&mut self) -> Result<()> {
        let topics = self.group.observer.topics(&self.settings.filter)?;
        self.recognize(&topics)?;
        self.topics = topics;
        self.forget_reset_shapes()?;
        for pattern in self.settings.filter.unmatched(self.topics.keys().map(|name| &**name)) {
            let note = format_args!("no topic matches {pattern} yet");
            self.decoding.warnings.announce("kafka_topic_missing", note);
        }
        let partitions = partitions_in(&self.topics);
        if self.settings.start != Start::Earliest && !partitions.is_empty() {
            self.place_new_group(&partitions)?;
        }
        self.back_up_starts()?;
        if self.settings.until_caught_up {
            self.goal = Some(self.group.readable_ends(&partitions)?);
        }
        self.send()?;
        self.group.subscribe(&self.topics)?;
        self.is_started = true;
        Ok(())
    }

    /// It is done for all partitions at once, so that one with no offset is known to be newer than
    /// the group, and is read whole.
    fn place_new_group(&mut self, partitions: &[Partition]) -> Result<()> {
        let has_run = !self.marks.is_empty() || !self.backup.is_empty();
        if has_run || !self.group.committed(partitions)?.is_empty() {
            return Ok(());
        }
        let mut starts = self.group.readable_ends(partitions)?;
        if let Start::Time(time) = self.settings.start {
            let millis = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
            let at = Offset::Offset(millis.try_into().unwrap_or(i64::MAX));
            starts.extend(self.group.offsets(partitions, at)?);
        }
        self.back_up_new(starts.clone())?;
        self.group.commit_from_outside(&starts).or_else(|error| {
            // A member that has just joined has done the same.
            let is_placed = !self.group.committed(partitions)?.is_empty();
            is_placed.then_some(()).ok_or_else(|| self.group.explain(error))
        })
    }

    pub(super) fn refresh(&mut self) -> Result<()> {
        let topics = self.group.observer.topics(&self.settings.filter)?;
        self.refreshed_at = Instant::now();
        if topics == self.topics {
            return Ok(());
        }
        self.recognize(&topics)?;
        if topics.keys().ne(self.topics.keys()) {
            self.group.subscribe(&topics)?;
        }
        self.topics = topics;
        self.back_up_starts()
    }

    pub(super) fn rebalance(&mut self, rebalance: Rebalance) -> Result<()> {
        match rebalance {
            Rebalance::Assign(partitions) => {
                let starts = self.starts(&partitions);
                // librdkafka waits for an answer, even if the reader is about to end.
                self.group.assign(starts.as_ref().unwrap_or(&Marks::new()))?;
                self.marks.extend(starts?);
                self.assigned.extend(partitions);
                if self.decoding.stops_at_ddl {
                    self.load_backup()?;
                }
                tracing::info!(
                    group = self.settings.group,
                    "reading {} partitions",
                    self.assigned.len()
                );
                self.has_news = true;
                Ok(())
            }
            Rebalance::Revoke(partitions) => {
                let outcome = self.hand_over(&partitions);
                for partition in &partitions {
                    self.assigned.remove(partition);
                    if self.held.remove(partition).is_some() {
                        let _ = self.group.set_paused(partition, false);
                    }
                }
                self.group.unassign(&partitions).and(outcome)
            }
        }
    }

    pub(super) fn starts(&mut self, partitions: &[Partition]) -> Result<Marks> {
        let committed = self.group.committed(partitions)?;
        self.check_forgotten(partitions.iter().filter(|it| !committed.contains_key(it)))?;
        let known = |partition: &Partition| {
            let backed_up = || self.backup.mark(partition, &self.topics);
            let shared = committed.get(partition).copied().or_else(backed_up);
            shared.max(self.marks.get(partition).copied())
        };
        let new = partitions.iter().filter(|partition| known(partition).is_none());
        let mut starts = self.group.offsets(new, Offset::Beginning)?;
        starts.extend(partitions.iter().filter_map(|it| Some((it.clone(), known(it)?))));
        if let Some((topic, number)) = partitions.iter().find(|it| !starts.contains_key(it)) {
            return Err(Error::transient(format!("{topic}[{number}] has no first offset")));
        }
        self.committed.extend(committed);
        Ok(starts)
    }

    fn hand_over(&mut self, partitions: &[Partition]) -> Result<()> {
        if self.group.consumer.assignment_lost() {
            // What the sinks still hold may be from before a truncate that others have applied.
            if let Some(deadline) = &self.settings.deadline {
                deadline.end();
                return Err(Error::transient("the group has dropped this member"));
            }
            return Ok(());
        }
        self.send()?;
        self.hurry()?;
        let started = Instant::now();
        while partitions.iter().any(|it| self.saved.get(it) != self.marks.get(it))
            && started.elapsed() < HANDOVER_PATIENCE
        {
            self.await_save(SAVE_POLL)?;
        }
        self.next_commit = Instant::now();
        self.commit()
    }

    /// Takes in the latest durable position, or else pauses. It fails once there will be no more.
    pub(super) fn await_save(&mut self, pause: Duration) -> Result<()> {
        match self.durable.next().now_or_never() {
            Some(Some(position)) => self.saved = cursor::read(&self.settings.group, &position)?.0,
            Some(None) => return Err(stopping()),
            None => std::thread::sleep(pause.min(SAVE_POLL)),
        }
        Ok(())
    }

    /// A commit that fails is tried again, and otherwise costs only repeats.
    pub(super) fn commit(&mut self) -> Result<()> {
        let mut news = self.saved.clone();
        news.retain(|it, mark| self.assigned.contains(it) && self.committed.get(it) < Some(mark));
        if news.is_empty() || Instant::now() < self.next_commit {
            return Ok(());
        }
        match self.group.commit(&news) {
            Ok(()) => self.committed.extend(news),
            Err(error)
                if error.rdkafka_error_code()
                    == Some(RDKafkaErrorCode::GroupAuthorizationFailed) =>
            {
                return Err(self.group.explain(error));
            }
            Err(error) => {
                tracing::warn!(
                    group = self.settings.group,
                    "the offsets are not committed yet: {error}"
                );
                self.next_commit = Instant::now() + COMMIT_PAUSE;
            }
        }
        Ok(())
    }

    /// The other members' partitions count too, since one of them may die first.
    pub(super) fn is_caught_up(&mut self) -> Result<bool> {
        let Some(goal) = &mut self.goal else { return Ok(false) };
        let is_reached = |marks: &Marks, partition: &Partition, end: i64| {
            marks.get(partition).map_or(0, |mark| mark.offset) >= end
        };
        goal.retain(|it, end| {
            self.topics.contains_key(&it.0) && !is_reached(&self.marks, it, end.offset)
        });
        if goal.keys().all(|partition| !self.assigned.contains(partition)) {
            let committed = self.group.committed(goal.keys())?;
            goal.retain(|partition, end| !is_reached(&committed, partition, end.offset));
        }
        Ok(goal.is_empty())
    }
}
