//! Keeps the latest committed value of each key of a topic. All of it blocks.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use cdc_core::Result;
use cdc_net::kafka::{Cluster, REQUEST_TIMEOUT, Reporter, partitions_of};
use rdkafka::{
    Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode},
};

const POLL: Duration = Duration::from_millis(10);

pub(super) type Records = HashMap<String, Vec<u8>>;

pub(super) struct Follower {
    cluster: Cluster,
    reading: Option<Reading>,
}

struct Reading {
    consumer: BaseConsumer<Reporter>,
    is_assigned: bool,
    records: Records,
}

impl Follower {
    pub(super) fn new(cluster: Cluster) -> Self {
        Self { cluster, reading: None }
    }

    /// Reads to the end, again and again until `look` finds what it wants.
    pub(super) fn until<T>(
        &mut self,
        topic: &str,
        look: impl Fn(&Records) -> Option<T>,
    ) -> Result<T> {
        let mut reading = self.reading.take().map_or_else(|| self.connect(topic), Ok)?;
        let started = Instant::now();
        let outcome = loop {
            match reading.catch_up(topic).map(|()| look(&reading.records)) {
                Ok(Some(found)) => break Ok(found),
                Ok(None) if started.elapsed() < REQUEST_TIMEOUT => std::thread::sleep(POLL),
                Ok(None) => break Err("another process has written to it".into()),
                Err(error) => break Err(error.to_string()),
            }
        };
        let found = outcome.map_err(|problem| {
            while let Some(Err(_)) = reading.consumer.poll(Duration::ZERO) {}
            reading.consumer.context().explain(format_args!("topic {topic}: {problem}"))
        })?;
        self.reading = Some(reading);
        Ok(found)
    }

    pub(super) fn is_connected(&self) -> bool {
        self.reading.is_some()
    }

    fn connect(&self, topic: &str) -> Result<Reading> {
        // librdkafka wants a group, which this never joins.
        let fixed = [
            ("group.id", Some(topic)),
            ("enable.auto.commit", Some("false")),
            ("isolation.level", Some("read_committed")),
            ("auto.offset.reset", Some("error")),
            ("fetch.wait.max.ms", Some("100")),
        ];
        let consumer = self.cluster.client(&[], &fixed, self.cluster.reporter())?;
        Ok(Reading { consumer, is_assigned: false, records: Records::new() })
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        if let Some(reading) = self.reading.take() {
            let _ = std::thread::Builder::new().spawn(|| drop(reading));
        }
    }
}

impl Reading {
    fn catch_up(&mut self, topic: &str) -> KafkaResult<()> {
        let Self { consumer, is_assigned, records } = self;
        if !*is_assigned {
            if partitions_of(consumer.client(), topic)?.is_none() {
                return Ok(());
            }
            let mut start = TopicPartitionList::new();
            start.add_partition_offset(topic, 0, Offset::Beginning)?;
            *is_assigned = consumer.assign(&start).map(|()| true)?;
        }
        // The end is before any open transaction, so no checkpoint is seen in part.
        let (first, end) = consumer.fetch_watermarks(topic, 0, REQUEST_TIMEOUT)?;
        let mut last_news = Instant::now();
        loop {
            let position =
                consumer.position()?.elements().first().and_then(|it| it.offset().to_raw());
            if position.unwrap_or(0).max(first) >= end {
                return Ok(());
            }
            match consumer.poll(POLL) {
                Some(Ok(message)) => {
                    let key = String::from_utf8_lossy(message.key().unwrap_or_default()).into();
                    match message.payload() {
                        Some(value) => records.insert(key, value.into()),
                        None => records.remove(&key),
                    };
                    last_news = Instant::now();
                }
                Some(Err(
                    error @ KafkaError::MessageConsumption(RDKafkaErrorCode::AutoOffsetReset),
                )) => {
                    return Err(error);
                }
                _ if last_news.elapsed() < REQUEST_TIMEOUT => {}
                _ => {
                    return Err(KafkaError::MessageConsumption(
                        RDKafkaErrorCode::OperationTimedOut,
                    ));
                }
            }
        }
    }
}
