//! A copy of the group's offsets, with their topics' ids, in a compacted topic.
//!
//! The broker forgets a group's offsets when their topic is deleted, and when the group has long
//! been empty. With nothing else to go by, the group would then pass for a new one. The copy may be
//! behind and is never ahead, so a reader that resumes from it repeats messages and skips none.
//!
//! The members also tell each other there what [layouts](crate::layouts) they have seen.

use std::collections::BTreeMap;

use cdc_core::{Error, ErrorKind, Result, source::CursorFormat};
use cdc_net::kafka::{Cluster, NewTopics, Producer, Record, Sent, headers};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use crate::{
    cursor::{Mark, Marks, Partition},
    layouts::History,
    observer::Observer,
    topics::{Topic, Topics},
};

const FORMAT: CursorFormat = CursorFormat { source: "Kafka", version: 1 };
const LONGEST_GROUP: usize = 200;

#[derive(PartialEq, Serialize, Deserialize)]
struct Entry {
    partition: Partition,
    /// As the group first saw it.
    topic: Topic,
    mark: Mark,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Stored {
    Entry(Entry),
    History(History),
}

pub(crate) struct Backup {
    cluster: Cluster,
    name: String,
    runtime: Handle,
    producer: Option<Producer>,
    entries: BTreeMap<Partition, Entry>,
    /// A group that has run has a record, even if it has found no topic yet.
    has_records: bool,
    /// Why it cannot be read, as when the account has rights only on the topics of its source.
    refusal: Option<Error>,
}

fn topic_of(group: &str) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_-".contains(letter);
    let plain: String = group.chars().filter(|it| is_plain(*it)).take(LONGEST_GROUP).collect();
    match plain == group {
        true => format!("cdc-checkpoints-group.{group}"),
        false => format!("cdc-checkpoints-group.{plain}-{:08x}", crc32fast::hash(group.as_bytes())),
    }
}

fn key_of((topic, number): &Partition) -> String {
    format!("{topic}[{number}]")
}

impl Backup {
    pub(crate) fn new(cluster: &Cluster, group: &str) -> Result<Self> {
        let mut cluster = cluster.clone();
        // A repeated record does no harm, and idempotence can need a right of its own.
        cluster.set("enable.idempotence", "false")?;
        Ok(Self {
            cluster,
            name: topic_of(group),
            runtime: Handle::current(),
            producer: None,
            entries: BTreeMap::new(),
            has_records: false,
            refusal: None,
        })
    }

    /// Returns the histories, from the oldest.
    pub(crate) fn load(&mut self, observer: &Observer) -> Result<Vec<History>> {
        let in_topic = |error: Error| error.context(format_args!("topic {}", self.name));
        let values = match observer.values_in(&self.name) {
            Err(error) if error.kind() == ErrorKind::Fatal => {
                self.refusal = Some(error);
                return Ok(Vec::new());
            }
            values => values.map_err(in_topic)?,
        };
        self.refusal = None;
        let mut histories = Vec::new();
        for value in values {
            match FORMAT.read(&String::from_utf8_lossy(&value)).map_err(in_topic)? {
                Some(Stored::Entry(entry)) => {
                    _ = self.entries.insert(entry.partition.clone(), entry)
                }
                Some(Stored::History(history)) => histories.push(history),
                None => {}
            }
            self.has_records = true;
        }
        Ok(histories)
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.has_records
    }

    /// The partition's topic, as the group first saw it.
    pub(crate) fn topic(&self, partition: &Partition) -> Option<&Topic> {
        self.entries.get(partition).map(|entry| &entry.topic)
    }

    /// The backed-up mark, if the topic's id proves that it has not been recreated since.
    pub(crate) fn mark(&self, partition: &Partition, topics: &Topics) -> Option<Mark> {
        let id = topics.get(&partition.0)?.id.as_ref()?;
        let entry = self.entries.get(partition)?;
        (entry.topic.id.as_ref() == Some(id)).then_some(entry.mark)
    }

    /// Whether the group has read some of it, in a topic with no id by which to know it again.
    pub(crate) fn lacks_id(&self, partition: &Partition) -> bool {
        self.entries.get(partition).is_some_and(|it| it.topic.id.is_none() && it.mark.offset > 0)
    }

    /// The marks must be durable.
    pub(crate) fn save(&mut self, marks: Marks, topics: &Topics) -> Result<()> {
        let entry = |(partition, mark): (Partition, Mark)| {
            Some(Entry { topic: topics.get(&partition.0)?.clone(), partition, mark })
        };
        let is_new = |entry: &Entry| self.entries.get(&entry.partition) != Some(entry);
        let entries: Vec<_> = marks.into_iter().filter_map(entry).filter(is_new).collect();
        if entries.is_empty() && self.has_records {
            return Ok(());
        }
        let record = |entry: Option<&Entry>| {
            let key = entry.map_or("group".into(), |it| key_of(&it.partition));
            Ok((key, FORMAT.write(&entry)?))
        };
        let records = entries.iter().map(Some).chain(self.is_empty().then_some(None)).map(record);
        self.store(&records.collect::<Result<Vec<_>>>()?)?;
        self.entries.extend(entries.into_iter().map(|it| (it.partition.clone(), it)));
        self.has_records = true;
        Ok(())
    }

    pub(crate) fn save_histories(&mut self, histories: &[History]) -> Result<()> {
        let record = |it: &History| {
            Ok((format!("{} {}", key_of(&it.partition), it.table), FORMAT.write(it)?))
        };
        self.store(&histories.iter().map(record).collect::<Result<Vec<_>>>()?)
    }

    /// Each record is a key and a value.
    fn store(&mut self, records: &[(String, String)]) -> Result<()> {
        let outcome = match &self.refusal {
            Some(refusal) => Err(refusal.clone()),
            None => self.runtime.clone().block_on(self.write(records)),
        };
        outcome.map_err(|error| {
            error.context(format_args!("cannot back up the group's offsets in topic {}", self.name))
        })
    }

    async fn write(&mut self, records: &[(String, String)]) -> Result<()> {
        let mut producer = match self.producer.take() {
            Some(producer) => producer,
            None => self.connect().await?,
        };
        for (key, value) in records {
            let record = Record {
                topic: &self.name,
                partition: Some(0),
                key: Some(key.as_bytes()),
                value: Some(value.as_bytes()),
                headers: headers([]),
            };
            if producer.send(record).await? == Sent::TooLarge {
                return Err(Error::fatal("message.max.bytes is too low"));
            }
        }
        producer.delivered().await?;
        self.producer = Some(producer);
        Ok(())
    }

    async fn connect(&self) -> Result<Producer> {
        let producer = Producer::new(&self.cluster, None)?;
        let config = [("cleanup.policy".into(), "compact".into())].into();
        let new = NewTopics { partitions: Some(1), replicas: None, config };
        producer.ensure_topic(&self.name, &new).await?;
        Ok(producer)
    }
}
