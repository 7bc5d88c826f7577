//! Reads and writes topics with bare librdkafka clients.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use rdkafka::{
    ClientConfig, Message as _, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    client::DefaultClientContext,
    consumer::{BaseConsumer, CommitMode, Consumer},
    error::KafkaError,
    message::{Header, Headers, OwnedHeaders},
    producer::{BaseProducer, BaseRecord, Producer},
};
use serde_json::Value;

use super::Kafka;
use crate::{TEST_TIMEOUT, eventually};

/// A message whose parts are text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    /// Its partition.
    pub partition: i32,
    /// Its key.
    pub key: Option<String>,
    /// Its value.
    pub value: Option<String>,
    /// Its headers.
    pub headers: BTreeMap<String, String>,
    /// In milliseconds since 1970. With none, it is sent with the present time.
    pub timestamp: Option<i64>,
}

impl Message {
    /// One for partition 0, with only a value.
    pub fn of(value: impl ToString) -> Self {
        Self { value: Some(value.to_string()), ..Self::default() }
    }

    /// Its value as JSON, which is null for a tombstone.
    pub fn json(&self) -> Value {
        self.value.as_ref().map_or(Value::Null, |value| value.parse().unwrap())
    }
}

impl Kafka {
    /// How to reach it.
    pub fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.address()).set("reconnect.backoff.max.ms", "200");
        config
    }

    pub(super) fn consumer(&self, isolation: &str) -> BaseConsumer {
        let settings = [
            ("group.id", "testkit"),
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("fetch.wait.max.ms", "10"),
            ("fetch.queue.backoff.ms", "5"),
            ("isolation.level", isolation),
        ];
        let mut config = self.config();
        config.extend(settings.map(|(name, value)| (name.into(), value.into())));
        config.create().unwrap()
    }

    /// Each topic whose name starts so, with its number of partitions.
    pub fn topics(&self, prefix: &str) -> BTreeMap<String, usize> {
        let client: BaseConsumer = self.config().create().unwrap();
        let metadata = client.fetch_metadata(None, TEST_TIMEOUT).unwrap();
        let topics = metadata.topics().iter().filter(|topic| topic.name().starts_with(prefix));
        topics.map(|topic| (topic.name().into(), topic.partitions().len())).collect()
    }

    fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config().create().unwrap()
    }

    /// Creates a topic, and waits until it shows.
    pub async fn create(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        let topic = NewTopic::new(name, partitions, TopicReplication::Fixed(1));
        let topic = settings.iter().fold(topic, |topic, (name, value)| topic.set(name, value));
        let created = self.admin().create_topics([&topic], &AdminOptions::new()).await;
        created.unwrap().remove(0).unwrap();
        eventually("the topic shows", async || self.topics(name).contains_key(name)).await;
    }

    /// Deletes a topic.
    pub async fn delete(&self, name: &str) {
        let deleted = self.admin().delete_topics(&[name], &AdminOptions::new()).await;
        deleted.unwrap().remove(0).unwrap();
        eventually("the topic is gone", async || !self.topics(name).contains_key(name)).await;
    }

    /// Deletes a topic, and creates it again with one partition.
    pub async fn recreate(&self, name: &str) {
        self.delete(name).await;
        self.create(name, 1, &[]).await;
    }

    /// Removes a group's offsets, as the broker does when it has long been empty.
    pub async fn forget_group(&self, group: &str) {
        let deleted = self.admin().delete_groups(&[group], &AdminOptions::new()).await;
        deleted.unwrap().remove(0).unwrap();
    }

    /// Commits an offset of partition 0 for a group with no members, as Kafka's own tool does.
    pub fn reset_offset(&self, group: &str, topic: &str, offset: i64) {
        let client: BaseConsumer = self.config().set("group.id", group).create().unwrap();
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(topic, 0, Offset::Offset(offset)).unwrap();
        client.commit(&list, CommitMode::Sync).unwrap();
    }

    /// Gives a topic more partitions.
    pub async fn grow(&self, topic: &str, count: usize) {
        let more = rdkafka::admin::NewPartitions::new(topic, count);
        let done = self.admin().create_partitions([&more], &AdminOptions::new()).await;
        done.unwrap().remove(0).unwrap();
        eventually("it has grown", async || self.topics(topic)[topic] == count).await;
    }

    /// Removes what partition 0 has before this offset, as retention does.
    pub async fn expire(&self, topic: &str, offset: i64) {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(topic, 0, Offset::Offset(offset)).unwrap();
        self.admin().delete_records(&list, &AdminOptions::new()).await.unwrap();
    }

    /// The sum of a group's committed offsets in a topic.
    pub fn committed(&self, group: &str, topic: &str) -> i64 {
        let client: BaseConsumer = self.config().set("group.id", group).create().unwrap();
        let list = client.committed_offsets(self.partitions(topic), TEST_TIMEOUT).unwrap();
        list.elements().iter().map(|it| it.offset().to_raw().unwrap().max(0)).sum()
    }

    /// How many members a group has, those that are joining included.
    pub fn members(&self, group: &str) -> usize {
        let client: BaseConsumer = self.config().create().unwrap();
        let groups = client.fetch_group_list(Some(group), TEST_TIMEOUT).unwrap();
        groups.groups().iter().map(|group| group.members().len()).sum()
    }

    fn partitions(&self, topic: &str) -> TopicPartitionList {
        let mut list = TopicPartitionList::new();
        for partition in 0..self.topics(topic).get(topic).copied().unwrap_or(0) {
            list.add_partition_offset(topic, partition as i32, Offset::Beginning).unwrap();
        }
        list
    }

    /// Sends messages, and waits until they are in.
    pub fn send(&self, topic: &str, messages: &[Message]) {
        let producer: BaseProducer =
            self.config().set("enable.idempotence", "true").create().unwrap();
        for Message { partition, key, value, headers, timestamp } in messages {
            let header = |all: OwnedHeaders, (key, value): (&String, _)| {
                all.insert(Header { key, value: Some(value) })
            };
            let record = BaseRecord {
                topic,
                partition: Some(*partition),
                key: key.as_deref(),
                payload: value.as_deref(),
                timestamp: *timestamp,
                headers: Some(headers.iter().fold(OwnedHeaders::new(), header)),
                delivery_opaque: (),
            };
            producer.send(record).map_err(|(error, _)| error).unwrap();
        }
        producer.flush(TEST_TIMEOUT).unwrap();
    }

    /// What a `read_committed` consumer sees of a topic now, partition after partition.
    pub fn read(&self, topic: &str) -> Vec<Message> {
        self.read_as(topic, "read_committed")
    }

    /// The same, with this `isolation.level`.
    pub fn read_as(&self, topic: &str, isolation: &str) -> Vec<Message> {
        let (consumer, list) = (self.consumer(isolation), self.partitions(topic));
        consumer.assign(&list).unwrap();
        let (mut messages, mut ended, started) =
            (Vec::new(), vec![false; list.count()], Instant::now());
        while ended.contains(&false) {
            assert!(started.elapsed() < TEST_TIMEOUT, "cannot read {topic}");
            match consumer.poll(Duration::from_millis(100)) {
                Some(Ok(message)) => {
                    let text = |bytes: &[u8]| String::from_utf8(bytes.into()).unwrap();
                    let headers = message.headers().into_iter().flat_map(Headers::iter);
                    messages.push(Message {
                        partition: message.partition(),
                        key: message.key().map(text),
                        value: message.payload().map(text),
                        headers: headers
                            .map(|it| (it.key.into(), text(it.value.unwrap_or_default())))
                            .collect(),
                        timestamp: message.timestamp().to_millis(),
                    });
                }
                Some(Err(KafkaError::PartitionEOF(partition))) => ended[partition as usize] = true,
                _ => {}
            }
        }
        messages.sort_by_key(|message| message.partition);
        messages
    }
}
