//! A client that is no member of the group, and tells topics of the same name apart.
//!
//! rdkafka has no call that gives a topic's id, and librdkafka's own needs unsafe code. But a client
//! that has asked about a topic by name logs its id then, and again whenever that changes.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use cdc_core::Result;
use cdc_net::kafka::{Cluster, REQUEST_TIMEOUT, Reporter, partitions_of};
use rdkafka::{
    ClientContext, Message, Offset, TopicPartitionList,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode},
};

use crate::topics::{Filter, Topic, Topics};

/// What a broker that has no ids gives.
const NO_ID: &str = "AAAAAAAAAAAAAAAAAAAAAA";

pub(crate) struct LogListener {
    reporter: Reporter,
    log_state: Mutex<LogState>,
}

#[derive(Default)]
struct LogState {
    lines: u64,
    /// The id of each topic that has been asked about.
    ids: BTreeMap<String, Option<String>>,
}

impl LogListener {
    fn log_state(&self) -> MutexGuard<'_, LogState> {
        self.log_state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientContext for LogListener {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        let mut log_state = self.log_state();
        log_state.lines += 1;
        if let Some((topic, id)) = new_id(message) {
            log_state.ids.insert(topic.into(), (id != NO_ID).then(|| id.into()));
        }
        if !matches!(level, RDKafkaLogLevel::Debug) {
            self.reporter.log(level, facility, message);
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.reporter.error(error, reason);
    }
}

impl ConsumerContext for LogListener {}

/// From `Topic NAME changed id from OLD to NEW`.
fn new_id(line: &str) -> Option<(&str, &str)> {
    let (before, after) = line.split_once(" changed id from ")?;
    Some((before.rsplit_once(' ')?.1, after.split_once(" to ")?.1))
}

pub(crate) struct Observer {
    pub(crate) client: BaseConsumer<LogListener>,
}

impl Observer {
    /// It sees where partitions end with open transactions counted.
    pub(crate) fn new(cluster: &Cluster, fixed: &[(&str, Option<&str>)]) -> Result<Self> {
        let own = [
            ("isolation.level", Some("read_uncommitted")),
            ("group.instance.id", None),
            ("debug", Some("topic")),
            // Other requests wait behind a fetch that finds nothing.
            ("fetch.wait.max.ms", Some("10")),
        ];
        let listener = LogListener { reporter: cluster.reporter(), log_state: Mutex::default() };
        Ok(Self { client: cluster.client(&[], &[fixed, &own].concat(), listener)? })
    }

    /// Polls the client's log, and uses it to explain a failure.
    pub(crate) fn explained<T>(&self, outcome: KafkaResult<T>) -> Result<T> {
        let listener = self.client.context();
        loop {
            let lines = listener.log_state().lines;
            // A poll that handles a line of the log returns nothing.
            if self.client.poll(Duration::ZERO).is_none() && listener.log_state().lines == lines {
                return outcome.map_err(|error| {
                    listener.reporter.explain_code(error.rdkafka_error_code(), error)
                });
            }
        }
    }

    pub(crate) fn topics(&self, filter: &Filter) -> Result<Topics> {
        let metadata = self.explained(self.client.fetch_metadata(None, REQUEST_TIMEOUT))?;
        let found = metadata.topics().iter().filter(|topic| filter.matches(topic.name()));
        found
            .map(|topic| {
                let (id, partitions) = (self.id_of(topic.name())?, topic.partitions().len() as i32);
                Ok((topic.name().into(), Topic { id, partitions }))
            })
            .collect()
    }

    fn id_of(&self, topic: &str) -> Result<Option<String>> {
        let listener = self.client.context();
        if !listener.log_state().ids.contains_key(topic) {
            self.explained(self.client.fetch_metadata(Some(topic), REQUEST_TIMEOUT))?;
        }
        Ok(listener.log_state().ids.entry(topic.into()).or_default().clone())
    }

    /// The values in partition 0. There are none if the topic is missing.
    pub(crate) fn values_in(&self, topic: &str) -> Result<Vec<Vec<u8>>> {
        let outcome = self.read_to_end(topic);
        self.explained(self.client.unassign().and(outcome))
    }

    fn read_to_end(&self, topic: &str) -> KafkaResult<Vec<Vec<u8>>> {
        let mut values = Vec::new();
        if partitions_of(self.client.client(), topic)?.is_none() {
            return Ok(values);
        }
        let (mut next, end) = self.client.fetch_watermarks(topic, 0, REQUEST_TIMEOUT)?;
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(topic, 0, Offset::Offset(next))?;
        self.client.assign(&list)?;
        let mut deadline = Instant::now() + REQUEST_TIMEOUT;
        while next < end {
            match self.client.poll(Duration::from_millis(100)).transpose()? {
                Some(message) => {
                    values.extend(message.payload().map(Vec::from));
                    (next, deadline) = (message.offset() + 1, Instant::now() + REQUEST_TIMEOUT);
                }
                None if Instant::now() < deadline => {}
                None => {
                    return Err(KafkaError::MessageConsumption(
                        RDKafkaErrorCode::OperationTimedOut,
                    ));
                }
            }
        }
        Ok(values)
    }
}
