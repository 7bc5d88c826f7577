//! Which partitions the reader has, where they start, and their commits.

use std::time::{Duration, Instant, UNIX_EPOCH};

use cdc_core::{Error, Result, retry::Backoff};
use futures::FutureExt;
use rdkafka::{Offset, consumer::Consumer, error::RDKafkaErrorCode};

use super::{Reader, stopping};
use crate::{
    cursor::{self, Marks, Partition},
    group::{Rebalance, partitions_in},
    source::Start,
};

/// How long a rebalance waits for the sinks, which is less than the default `max.poll.interval.ms`.
/// The next reader repeats what they have not finished.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(240);
/// It stays short, since other members may be waiting at a barrier for the commit.
const COMMIT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(2));
const SAVE_POLL: Duration = Duration::from_millis(5);

impl Reader {
    pub(super) fn start(&mut self) -> Result<()> {
        let topics = self.group.observer.topics(&self.settings.filter)?;
        self.check_topic_ids(&topics)?;
        self.topics = topics;
        self.forget_reset_layouts()?;
        for pattern in self.settings.filter.unmatched(self.topics.keys().map(|name| &**name)) {
            let note = format_args!("no topic matches {pattern} yet");
            self.decoding.warnings.announce("kafka_topic_missing", note);
        }
        let partitions = partitions_in(&self.topics);
        if self.settings.start != Start::Earliest && !partitions.is_empty() {
            self.commit_first_offsets(&partitions)?;
        }
        self.back_up_starts()?;
        if self.settings.until_caught_up {
            self.catch_up_ends = Some(self.group.readable_ends(&partitions)?);
        }
        self.send()?;
        self.group.subscribe(&self.topics)?;
        self.is_started = true;
        Ok(())
    }

    /// Commits a new group's first offsets. It covers all partitions at once, so that one with no
    /// offset is known to be newer than the group, and is read from its start.
    fn commit_first_offsets(&mut self, partitions: &[Partition]) -> Result<()> {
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
        self.check_topic_ids(&topics)?;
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
                self.has_progress = true;
                Ok(())
            }
            Rebalance::Revoke(partitions) => {
                let outcome = self.hand_over(&partitions);
                for partition in &partitions {
                    self.assigned.remove(partition);
                    if self.waiting.remove(partition).is_some() {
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
        self.request_flush()?;
        let started = Instant::now();
        while partitions.iter().any(|it| self.saved.get(it) != self.marks.get(it))
            && started.elapsed() < HANDOVER_TIMEOUT
        {
            self.await_save(SAVE_POLL)?;
        }
        self.next_commit = Instant::now();
        self.commit()
    }

    /// Records the latest durable position, or sleeps if there is none. Fails if the pipeline
    /// stops.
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
        let mut uncommitted = self.saved.clone();
        uncommitted
            .retain(|it, mark| self.assigned.contains(it) && self.committed.get(it) < Some(mark));
        if uncommitted.is_empty() || Instant::now() < self.next_commit {
            return Ok(());
        }
        match self.group.commit(&uncommitted) {
            Ok(()) => {
                self.committed.extend(uncommitted);
                self.commit_failures = 0;
            }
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
                self.commit_failures = self.commit_failures.saturating_add(1);
                self.next_commit = Instant::now() + COMMIT_BACKOFF.delay(self.commit_failures);
            }
        }
        Ok(())
    }

    /// The other members' partitions count too, since one of them may die first.
    pub(super) fn is_caught_up(&mut self) -> Result<bool> {
        let Some(catch_up_ends) = &mut self.catch_up_ends else { return Ok(false) };
        let is_reached = |marks: &Marks, partition: &Partition, end: i64| {
            marks.get(partition).map_or(0, |mark| mark.offset) >= end
        };
        catch_up_ends.retain(|it, end| {
            self.topics.contains_key(&it.0) && !is_reached(&self.marks, it, end.offset)
        });
        if catch_up_ends.keys().all(|partition| !self.assigned.contains(partition)) {
            let committed = self.group.committed(catch_up_ends.keys())?;
            catch_up_ends.retain(|partition, end| !is_reached(&committed, partition, end.offset));
        }
        Ok(catch_up_ends.is_empty())
    }
}
