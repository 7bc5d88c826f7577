//! Proves that each topic goes on from where the group left it.
//!
//! A topic that was deleted and made again is not read from its start. Nothing shows whether the old
//! one had unread messages, and versions that come from offsets would start again below a mirror's.
//! So the reader stops, until someone resets the group's offsets for that topic.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use cdc_core::{Error, Result};
use rdkafka::Offset;

use super::Reader;
use crate::{
    cursor::{Marks, Partition},
    decoding::Decoded,
    group::partitions_in,
    topics::{Topic, Topics},
};

/// It is also written at each start and stop. A start reads all that has not been compacted yet.
const BACKUP_INTERVAL: Duration = Duration::from_secs(3600);

impl Reader {
    /// Fails if one of these is not the topic that the group has read under its name.
    pub(super) fn check_topic_ids(&mut self, topics: &Topics) -> Result<()> {
        self.load_backup()?;
        for (name, now) in topics {
            let first = self.first_seen_as(name, now)?;
            if first.is_replaced_by(now) {
                // Offsets of the old topic must not be committed for the new one.
                self.assigned.retain(|(topic, _)| topic != name);
                let problem = format!(
                    "topic {name} was deleted and created again since group {} read it",
                    self.settings.group
                );
                return Err(self.needs_reload(problem, name, "earliest"));
            }
            if let Some(id) = now.id.as_ref().filter(|_| self.decoding.has_mirror) {
                self.decoding
                    .origins
                    .insert(name.clone(), format!("topic {name} with the id {id}"));
            }
            let first = Topic { id: now.id.clone().or(first.id), partitions: first.partitions };
            if self.first_seen.insert(name.clone(), first).is_some_and(|it| it.is_replaced_by(now))
            {
                for marks in [&mut self.marks, &mut self.saved] {
                    marks.retain(|(topic, _), _| topic != name);
                }
            }
        }
        Ok(())
    }

    fn first_seen_as(&self, name: &Arc<str>, now: &Topic) -> Result<Topic> {
        let partition = (name.clone(), 0);
        let (own, shared) = (self.first_seen.get(name), self.backup.topic(&partition));
        // Offsets can be reset only while the group is empty. Another member may have seen it first.
        let first = match self.is_started {
            true => own.or(shared),
            false => match shared.or(own) {
                Some(first)
                    if first != now && !self.group.reset_among([&partition])?.is_empty() =>
                {
                    None
                }
                first => first,
            },
        };
        Ok(first.unwrap_or(now).clone())
    }

    /// With no ids, offsets that expired look the same as a topic that was recreated.
    pub(super) fn check_forgotten<'a>(
        &self,
        mut without_offsets: impl Iterator<Item = &'a Partition>,
    ) -> Result<()> {
        let Some((topic, number)) = without_offsets.find(|it| self.backup.lacks_id(it)) else {
            return Ok(());
        };
        let problem = format!(
            "group {} has lost its offset of {topic}[{number}], and the broker gave no topic id to \
             show whether the topic is the same",
            self.settings.group
        );
        Err(self.needs_reload(problem, topic, "earliest"))
    }

    /// Notes where each partition starts that the backup lacks, before any of it is read.
    pub(super) fn back_up_starts(&mut self) -> Result<()> {
        let mut partitions = partitions_in(&self.topics);
        partitions.retain(|it| {
            !self.assigned.contains(it) && self.backup.topic(it) != self.first_seen.get(&it.0)
        });
        let starts = self.starts(&partitions)?;
        if partitions.iter().all(|partition| self.committed.contains_key(partition)) {
            // The broker would have dropped these offsets with their topic.
            self.try_back_up(starts);
            return Ok(());
        }
        self.back_up_new(starts)
    }

    /// For partitions with no offsets. Only a backup or a checkpoint shows that they never had any.
    pub(super) fn back_up_new(&mut self, starts: Marks) -> Result<()> {
        if self.settings.has_offset_store {
            self.try_back_up(starts);
            return Ok(());
        }
        self.backup.save(starts, &self.first_seen).map_err(|error| {
            error.with_hint(
                "without it, offsets that expired or a topic that was recreated would go unnoticed. \
                 Let the account create, write and read that topic, or give the pipeline an offset store",
            )
        })
    }

    /// A failure is harmless: resuming from an older backup only repeats messages.
    fn try_back_up(&mut self, marks: Marks) {
        if let Err(error) = self.backup.save(marks, &self.first_seen) {
            tracing::debug!(group = self.settings.group, "{error}");
        }
    }

    pub(super) fn back_up_commits(&mut self) {
        let mut marks = self.committed.clone();
        marks.retain(|partition, _| self.assigned.contains(partition));
        self.try_back_up(marks);
        self.next_backup = Instant::now() + BACKUP_INTERVAL;
    }

    /// Another tool's rows have offsets for versions, which order a key only within one partition.
    pub(super) fn check_foreign(&self, partition: &Partition, decoded: &Decoded) -> Result<()> {
        let name = &partition.0;
        let (Some(first), Some(now)) = (self.first_seen.get(name), self.topics.get(name)) else {
            return Ok(());
        };
        if decoded.has_rows
            && (first.partitions < now.partitions || first.partitions <= partition.1)
        {
            let problem = format!(
                "topic {name} has more partitions than the {} that it had, so another tool's keys \
                 have moved and their changes have no order",
                first.partitions
            );
            return Err(self.needs_reload(problem, name, "latest"));
        }
        let Some(table) = &decoded.unordered_key_in else { return Ok(()) };
        let mut others = partitions_in([(name, now)]);
        others.retain(|other| other != partition);
        if self.group.offsets(&others, Offset::End)?.values().all(|end| end.offset == 0) {
            return Ok(());
        }
        Err(Error::fatal(format!(
            "a row of {table} has a new key in {name}[{}], and nothing orders that with the changes \
             of its old key in another partition",
            partition.1
        ))
        .with_hint(
            "if the writer keeps each table in one partition, set partition_by = \"table\" on the \
             source. Otherwise have it do so in a new topic, and load the mirrors again",
        ))
    }

    pub(super) fn lost_messages(&self) -> Error {
        let bounds =
            [Offset::Beginning, Offset::End].map(|at| self.group.offsets(&self.assigned, at));
        let [Ok(firsts), Ok(ends)] = bounds else {
            return Error::transient("an offset of the group is not in its partition");
        };
        let outside = self.assigned.iter().find_map(|it| {
            let [own, first, end] =
                [&self.marks, &firsts, &ends].map(|marks| Some(marks.get(it)?.offset));
            (own < first || own > end).then_some((it, own?, first?, end?))
        });
        let Some(((topic, number), own, first, end)) = outside else {
            return Error::transient("a partition has lost its latest messages");
        };
        let problem = format!(
            "group {} is at offset {own} of {topic}[{number}], which now goes from {first} to {end}",
            self.settings.group
        );
        self.needs_reload(problem, topic, "earliest")
    }

    /// This is not `Error::lost_log`, since the pipeline would then try to recover by a snapshot.
    pub(super) fn needs_reload(&self, problem: String, topic: &str, to: &str) -> Error {
        Error::fatal(problem).with_hint(format!(
            "stop the group, drop the mirrors of the topic's tables, run `kafka-consumer-groups.sh \
             --group {} --topic {topic} --reset-offsets --to-{to} --execute`, and have the topic's \
             writer take a snapshot",
            self.settings.group
        ))
    }
}
