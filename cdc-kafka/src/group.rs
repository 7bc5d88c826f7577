//! The calls to the cluster. All of them block.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use cdc_core::{Error, Result};
use cdc_net::kafka::{Cluster, REQUEST_TIMEOUT, Reporter};
use rdkafka::{
    ClientContext, Offset, TopicPartitionList,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, RebalanceProtocol},
    error::{KafkaError, KafkaResult},
    types::RDKafkaRespErr,
};

use crate::{
    cursor::{METADATA, Mark, Marks, Partition},
    observer::Observer,
    topics::{Topic, Topics},
};

const DEFAULTS: [(&str, &str); 7] = [
    ("check.crcs", "true"),
    ("queued.max.messages.kbytes", "16384"),
    ("fetch.max.bytes", "8388608"),
    ("fetch.queue.backoff.ms", "5"),
    // A partition that is resumed waits for the fetch that is under way.
    ("fetch.wait.max.ms", "100"),
    (REFRESH, "5000"),
    ("isolation.level", "read_committed"),
];
/// The newer protocol has these at the broker.
const CLASSIC_DEFAULTS: [(&str, &str); 3] = [
    // By ranges, one member would get every topic that has a single partition.
    ("partition.assignment.strategy", "roundrobin"),
    (SESSION, "10000"),
    ("heartbeat.interval.ms", "1000"),
];
const SESSION: &str = "session.timeout.ms";
const REFRESH: &str = "topic.metadata.refresh.interval.ms";

pub(crate) enum Rebalance {
    Assign(Vec<Partition>),
    Revoke(Vec<Partition>),
}

pub(crate) struct Member {
    reporter: Reporter,
    /// The rebalances that the reader has yet to carry out. `None` once the consumer is closing.
    rebalances: Mutex<Option<Vec<Rebalance>>>,
}

impl ClientContext for Member {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.reporter.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.reporter.error(error, reason);
    }
}

impl ConsumerContext for Member {
    fn rebalance(
        &self,
        consumer: &BaseConsumer<Self>,
        kind: RDKafkaRespErr,
        list: &mut TopicPartitionList,
    ) {
        let partitions =
            list.elements().iter().map(|it| (it.topic().into(), it.partition())).collect();
        let rebalance = match kind {
            RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS => Rebalance::Assign(partitions),
            _ => Rebalance::Revoke(partitions),
        };
        match &mut *self.rebalances.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(rebalances) => rebalances.push(rebalance),
            None => decline(consumer, &rebalance),
        }
    }
}

/// librdkafka waits for an answer to each.
fn decline(consumer: &BaseConsumer<Member>, rebalance: &Rebalance) {
    let _ = match rebalance {
        Rebalance::Assign(_) => assign(consumer, &TopicPartitionList::new()),
        Rebalance::Revoke(partitions) => unassign(consumer, partitions),
    };
}

fn assign(consumer: &BaseConsumer<Member>, starts: &TopicPartitionList) -> KafkaResult<()> {
    match consumer.rebalance_protocol() {
        RebalanceProtocol::Cooperative => consumer.incremental_assign(starts),
        _ => consumer.assign(starts),
    }
}

fn unassign(consumer: &BaseConsumer<Member>, partitions: &[Partition]) -> KafkaResult<()> {
    match consumer.rebalance_protocol() {
        RebalanceProtocol::Cooperative => {
            consumer.incremental_unassign(&list(partitions, Offset::Invalid)?)
        }
        _ => consumer.unassign(),
    }
}

fn list<'a>(
    partitions: impl IntoIterator<Item = &'a Partition>,
    offset: Offset,
) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (topic, number) in partitions {
        list.add_partition(topic, *number).set_offset(offset)?;
    }
    Ok(list)
}

fn list_of(marks: &Marks) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for ((topic, number), mark) in marks {
        let mut element = list.add_partition(topic, *number);
        element.set_offset(Offset::Offset(mark.offset))?;
        element.set_metadata(mark.metadata());
    }
    Ok(list)
}

/// The marks of the partitions that have an offset.
fn marks_of(list: &TopicPartitionList) -> KafkaResult<Marks> {
    let mut marks = Marks::new();
    for element in list.elements() {
        element.error()?;
        if let Offset::Offset(offset) = element.offset() {
            let mark = Mark::committed(offset, element.metadata());
            marks.insert((element.topic().into(), element.partition()), mark);
        }
    }
    Ok(marks)
}

pub(crate) fn partitions_in<'a>(
    topics: impl IntoIterator<Item = (&'a Arc<str>, &'a Topic)>,
) -> Vec<Partition> {
    let each = |(name, topic): (&'a Arc<str>, &Topic)| {
        (0..topic.partitions).map(|number| (name.clone(), number))
    };
    topics.into_iter().flat_map(each).collect()
}

pub(crate) struct Group {
    pub(crate) consumer: BaseConsumer<Member>,
    pub(crate) observer: Observer,
    pub(crate) refresh_interval: Duration,
    /// The newer protocol has it at the broker, where it is longer.
    pub(crate) session_timeout: Duration,
}

impl Group {
    pub(crate) fn new(cluster: &Cluster, name: &str) -> Result<Self> {
        let is_classic = cluster.get("group.protocol").is_none_or(|it| it == "classic");
        let classic = if is_classic { &CLASSIC_DEFAULTS[..] } else { &[] };
        let fixed = [
            ("group.id", Some(name)),
            ("enable.auto.commit", Some("false")),
            ("enable.auto.offset.store", Some("false")),
            ("enable.partition.eof", Some("false")),
            ("auto.offset.reset", Some("error")),
        ];
        let member = Member { reporter: cluster.reporter(), rebalances: Some(Vec::new()).into() };
        let consumer = cluster.client(&[&DEFAULTS, classic].concat(), &fixed, member)?;
        let observer = Observer::new(cluster, &fixed)?;
        let duration = |name, default| {
            Duration::from_millis(
                cluster.get(name).and_then(|it| it.parse().ok()).unwrap_or(default),
            )
        };
        let (refresh_interval, session_timeout) =
            (duration(REFRESH, 5000), duration(SESSION, 10_000));
        Ok(Self { consumer, observer, refresh_interval, session_timeout })
    }

    pub(crate) fn explain(&self, error: KafkaError) -> Error {
        self.consumer.context().reporter.explain_code(error.rdkafka_error_code(), error)
    }

    pub(crate) fn subscribe(&self, topics: &Topics) -> Result<()> {
        let names: Vec<_> = topics.keys().map(|name| &**name).collect();
        if names.is_empty() {
            self.consumer.unsubscribe();
            return Ok(());
        }
        self.consumer.subscribe(&names).map_err(|error| self.explain(error))
    }

    pub(crate) fn committed<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a Partition>,
    ) -> Result<Marks> {
        self.ask(partitions, Offset::Invalid, |list| {
            self.observer.client.committed_offsets(list, REQUEST_TIMEOUT)
        })
    }

    /// The partitions whose offsets were last committed by another client, such as Kafka's own
    /// tool.
    pub(crate) fn reset_among<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a Partition>,
    ) -> Result<Marks> {
        self.ask(partitions, Offset::Invalid, |list| {
            let committed = self.observer.client.committed_offsets(list, REQUEST_TIMEOUT)?;
            let mut reset = TopicPartitionList::new();
            for it in committed.elements().iter().filter(|it| !it.metadata().starts_with(METADATA))
            {
                reset.add_partition(it.topic(), it.partition()).set_offset(it.offset())?;
            }
            Ok(reset)
        })
    }

    /// `Beginning`, `End`, or a time in milliseconds. A partition with nothing so late is left out.
    pub(crate) fn offsets<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a Partition>,
        at: Offset,
    ) -> Result<Marks> {
        self.ask(partitions, at, |list| {
            self.observer.client.offsets_for_times(list, REQUEST_TIMEOUT)
        })
    }

    /// The offset up to which each partition can be read now.
    pub(crate) fn readable_ends(&self, partitions: &[Partition]) -> Result<Marks> {
        self.ask(partitions, Offset::End, |list| {
            self.consumer.offsets_for_times(list, REQUEST_TIMEOUT)
        })
    }

    fn ask<'a>(
        &self,
        partitions: impl IntoIterator<Item = &'a Partition>,
        offset: Offset,
        request: impl FnOnce(TopicPartitionList) -> KafkaResult<TopicPartitionList>,
    ) -> Result<Marks> {
        let answer = list(partitions, offset).and_then(|list| match list.count() {
            0 => Ok(Marks::new()),
            _ => marks_of(&request(list)?),
        });
        self.observer.explained(answer)
    }

    /// They pass the markers of transactions, and aborted messages, which are not delivered.
    pub(crate) fn positions(&self) -> Result<Marks> {
        self.consumer
            .position()
            .and_then(|list| marks_of(&list))
            .map_err(|error| self.explain(error))
    }

    pub(crate) fn commit(&self, marks: &Marks) -> KafkaResult<()> {
        self.consumer.commit(&list_of(marks)?, CommitMode::Sync)
    }

    /// The cluster takes it only while the group has no members.
    pub(crate) fn commit_from_outside(&self, marks: &Marks) -> KafkaResult<()> {
        self.observer.client.commit(&list_of(marks)?, CommitMode::Sync)
    }

    pub(crate) fn next_rebalance(&self) -> Option<Rebalance> {
        let mut waiting =
            self.consumer.context().rebalances.lock().unwrap_or_else(PoisonError::into_inner);
        waiting.as_mut().filter(|it| !it.is_empty()).map(|it| it.remove(0))
    }

    pub(crate) fn assign(&self, starts: &Marks) -> Result<()> {
        list_of(starts)
            .and_then(|it| assign(&self.consumer, &it))
            .map_err(|error| self.explain(error))
    }

    pub(crate) fn unassign(&self, partitions: &[Partition]) -> Result<()> {
        unassign(&self.consumer, partitions).map_err(|error| self.explain(error))
    }

    pub(crate) fn set_paused(&self, partition: &Partition, is_paused: bool) -> Result<()> {
        let outcome = list([partition], Offset::Invalid).and_then(|list| match is_paused {
            true => self.consumer.pause(&list),
            false => self.consumer.resume(&list),
        });
        outcome.map_err(|error| self.explain(error))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let mut waiting =
            self.consumer.context().rebalances.lock().unwrap_or_else(PoisonError::into_inner);
        waiting.take().iter().flatten().for_each(|rebalance| decline(&self.consumer, rebalance));
    }
}
