//! Sends messages, and tells when all so far are in Kafka.

use std::{
    collections::BTreeMap,
    fmt,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use cdc_core::{Error, Result};
use rdkafka::{
    ClientContext, Message, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, Consumer},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode},
    message::{Header, OwnedHeaders},
    producer::{BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer},
};
use tokio::sync::oneshot;

use super::{Cluster, REQUEST_TIMEOUT, Reporter, blocking, cluster::is_denied, partitions_of};

/// A longer queue falls out of the processor's cache, and is slower.
const QUEUED_KIB: usize = 8 << 10;
const FULL_QUEUE_PAUSE: Duration = Duration::from_millis(2);
const CREATION_PAUSE: Duration = Duration::from_millis(10);

/// How a topic that is missing is made. The defaults are the broker's.
#[derive(Clone, Debug, Default)]
pub struct NewTopics {
    /// How many partitions it has.
    pub partitions: Option<i32>,
    /// How many brokers hold each.
    pub replicas: Option<i32>,
    /// Its own settings.
    pub config: BTreeMap<String, String>,
}

/// One message.
#[derive(Debug)]
pub struct Record<'a> {
    /// Where it goes.
    pub topic: &'a str,
    /// With none, its key decides.
    pub partition: Option<i32>,
    /// Its key.
    pub key: Option<&'a [u8]>,
    /// Its value.
    pub value: Option<&'a [u8]>,
    /// From [`headers`].
    pub headers: OwnedHeaders,
}

/// Copies each name and value.
#[inline]
pub fn headers<'a>(all: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> OwnedHeaders {
    let all = all.into_iter();
    let room = OwnedHeaders::new_with_capacity(all.size_hint().0);
    all.fold(room, |headers, (key, value)| headers.insert(Header { key, value: Some(value) }))
}

/// What became of a call to send.
#[derive(Debug, PartialEq)]
#[must_use]
pub enum Sent {
    /// It is on its way.
    Queued,
    /// It is over `message.max.bytes`.
    TooLarge,
}

/// Shared by all messages between two flushes. It is dropped when the last has been delivered or
/// has failed, which wakes the flush.
struct Receipt {
    _done: oneshot::Sender<()>,
    /// So that a later one cannot be dropped first.
    next: OnceLock<Arc<Receipt>>,
}

impl Receipt {
    fn new() -> (Arc<Self>, oneshot::Receiver<()>) {
        let (_done, dropped) = oneshot::channel();
        (Arc::new(Self { _done, next: OnceLock::new() }), dropped)
    }
}

struct Deliveries {
    reporter: Reporter,
    /// The first failure, unless a later one says more, with the size of a message that was too large.
    failure: Mutex<Option<(Error, usize)>>,
}

impl ClientContext for Deliveries {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.reporter.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.reporter.error(error, reason);
    }
}

impl ProducerContext for Deliveries {
    type DeliveryOpaque = Arc<Receipt>;

    fn delivery(&self, outcome: &DeliveryResult<'_>, _receipt: Arc<Receipt>) {
        let Err((error, message)) = outcome else { return };
        let (mut failure, topic) = (self.failure(), message.topic());
        let size = message.payload_len() + message.key_len();
        let code = error.rdkafka_error_code();
        if code == Some(RDKafkaErrorCode::InvalidRecord) && message.key().is_none() {
            let problem =
                format!("topic {topic} refused a message with no key, as a compacted topic does");
            let hint = "turn its compaction off; or if this is a truncate in Debezium's format, set truncates to false";
            *failure = Some((Error::fatal(problem).with_hint(hint), usize::MAX));
        } else if code != Some(RDKafkaErrorCode::MessageSizeTooLarge) {
            failure.get_or_insert_with(|| {
                (self.reporter.explain_code(code, format_args!("topic {topic}: {error}")), 0)
            });
        } else if failure.as_ref().is_none_or(|(_, largest)| *largest < size) {
            // The broker refuses a whole batch, and does not say for which message.
            let start =
                String::from_utf8_lossy(message.key().or(message.payload()).unwrap_or_default());
            let problem = format!(
                "topic {topic} refused a batch whose largest message has {size} bytes: {start:.200}"
            );
            let hint = "raise the topic's max.message.bytes, or lower the property message.max.bytes to it";
            *failure = Some((Error::fatal(problem).with_hint(hint), size));
        }
    }
}

impl Deliveries {
    fn failure(&self) -> MutexGuard<'_, Option<(Error, usize)>> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check(&self) -> Result<()> {
        self.failure().as_ref().map_or(Ok(()), |(error, _)| Err(error.clone()))
    }
}

/// After any message has failed, so does every later wait. A new one is then needed.
pub struct Producer {
    cluster: Cluster,
    /// It is taken only by `drop`.
    client: Option<Arc<ThreadedProducer<Deliveries>>>,
    receipt: (Arc<Receipt>, oneshot::Receiver<()>),
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").field("cluster", &self.cluster).finish_non_exhaustive()
    }
}

impl Producer {
    /// With an id, it sends in transactions. The user's `transactional.id` overrules that id.
    pub fn new(cluster: &Cluster, transactional_id: Option<&str>) -> Result<Self> {
        let largest = cluster.get("message.max.bytes").and_then(|it| it.parse::<usize>().ok());
        let queued = QUEUED_KIB.max(largest.unwrap_or(0) / 512).to_string();
        let is_all = |acks: &str| ["all", "-1"].contains(&acks);
        let waits = cluster.get("acks").or(cluster.get("request.required.acks")).is_none_or(is_all);
        let defaults = [
            ("enable.idempotence", if waits { "true" } else { "false" }),
            // Without idempotence, a retry could otherwise overtake.
            ("max.in.flight.requests.per.connection", if waits { "5" } else { "1" }),
            ("acks", "all"),
            ("partitioner", "murmur2_random"),
            ("compression.type", "lz4"),
            ("linger.ms", "5"),
            ("queue.buffering.max.kbytes", &queued),
            ("message.timeout.ms", "30000"),
            ("transaction.timeout.ms", "300000"),
        ];
        let timeout = cluster.get("transaction.timeout.ms").filter(|_| transactional_id.is_some());
        let defaults = defaults.map(|(name, value)| match (name, timeout) {
            ("message.timeout.ms", Some(timeout)) => (name, timeout),
            _ => (name, value),
        });
        let id = transactional_id.map(|id| cluster.get("transactional.id").unwrap_or(id));
        let fixed = [("transactional.id", id), ("delivery.report.only.error", None)];
        let context = Deliveries { reporter: cluster.reporter(), failure: Mutex::default() };
        let client = Some(Arc::new(cluster.client(&defaults, &fixed, context)?));
        Ok(Self { cluster: cluster.clone(), client, receipt: Receipt::new() })
    }

    fn client(&self) -> &Arc<ThreadedProducer<Deliveries>> {
        self.client.as_ref().expect("it has not been dropped")
    }

    /// Queues a message, once there is room.
    #[inline]
    pub async fn send(
        &self,
        Record { topic, partition, key, value: payload, headers }: Record<'_>,
    ) -> Result<Sent> {
        let (headers, delivery_opaque) = (Some(headers), self.receipt.0.clone());
        let mut record = BaseRecord {
            topic,
            partition,
            payload,
            key,
            timestamp: None,
            headers,
            delivery_opaque,
        };
        loop {
            let Err((error, refused)) = self.client().send(record) else { return Ok(Sent::Queued) };
            self.check()?;
            match error.rdkafka_error_code() {
                Some(RDKafkaErrorCode::QueueFull) => record = refused,
                Some(RDKafkaErrorCode::MessageSizeTooLarge) => return Ok(Sent::TooLarge),
                _ => return Err(self.explain(error).context(format_args!("topic {topic}"))),
            }
            tokio::time::sleep(FULL_QUEUE_PAUSE).await;
        }
    }

    /// Fails if any message has.
    pub fn check(&self) -> Result<()> {
        self.client().context().check()
    }

    /// Succeeds once every message so far is in Kafka.
    pub fn delivered(&mut self) -> impl Future<Output = Result<()>> + Send + use<> {
        let (receipt, dropped) = std::mem::replace(&mut self.receipt, Receipt::new());
        receipt.next.get_or_init(|| self.receipt.0.clone());
        let deliveries = self.client().context().clone();
        async move {
            let _ = dropped.await;
            deliveries.check()
        }
    }

    /// Fences every earlier producer with its id, and ends that one's transaction.
    pub async fn take_over(&self) -> Result<()> {
        self.call(|client| client.init_transactions(REQUEST_TIMEOUT)).await
    }

    /// Starts a transaction.
    pub fn begin(&self) -> Result<()> {
        self.client().begin_transaction().map_err(|error| self.explain(error))
    }

    /// After an error, whether it committed shows only once a new producer has taken over.
    pub async fn commit(&mut self) -> Result<()> {
        self.delivered().await?;
        self.call(|client| client.commit_transaction(3 * REQUEST_TIMEOUT)).await
    }

    /// Undoes the transaction, so that readers need not wait for its timeout.
    pub async fn abort(&mut self) -> Result<()> {
        // The broker refuses the abort of a transaction whose first request is still on its way.
        let _ = tokio::time::timeout(REQUEST_TIMEOUT, self.delivered()).await;
        self.call(|client| client.abort_transaction(REQUEST_TIMEOUT)).await
    }

    /// Fails unless a broker answers.
    pub async fn reach(&self) -> Result<()> {
        self.call(|client| {
            partitions_of(client.client(), "__consumer_offsets").map(drop).or_else(|error| {
                match error.rdkafka_error_code() {
                    Some(RDKafkaErrorCode::TopicAuthorizationFailed) => Ok(()),
                    _ => Err(error),
                }
            })
        })
        .await
    }

    /// Creates a topic if it is missing, and returns how many partitions it has.
    pub async fn ensure_topic(&self, name: &str, new: &NewTopics) -> Result<i32> {
        let (started, mut is_created) = (Instant::now(), false);
        while started.elapsed() < 3 * REQUEST_TIMEOUT {
            let topic = name.to_string();
            let found = self.call(move |client| partitions_of(client.client(), &topic)).await;
            match found.map_err(|error| error.context(format_args!("topic {name}")))? {
                Some(partitions) => return Ok(partitions),
                None if is_created => tokio::time::sleep(CREATION_PAUSE).await,
                None => is_created = self.create_topic(name, new).await.map(|()| true)?,
            }
        }
        Err(Error::transient(format!("topic {name} was created, and has not appeared")))
    }

    /// Whether any of a topic's partitions has a message with a timestamp in this range.
    pub async fn has_messages(
        &self,
        topic: &str,
        partitions: i32,
        times: Range<SystemTime>,
    ) -> Result<bool> {
        self.cluster.refresh_credentials().await?;
        let fixed = [("transactional.id", None), ("group.id", None)];
        let consumer: BaseConsumer<_> =
            self.cluster.client(&[], &fixed, self.cluster.reporter())?;
        let topic = topic.to_string();
        self.call(move |_| {
            let offsets_after = |time: SystemTime| {
                let millis = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
                let mut list = TopicPartitionList::new();
                list.add_partition_range(&topic, 0, partitions - 1);
                list.set_all_offsets(Offset::Offset(millis as i64 + 1))?;
                let list = consumer.offsets_for_times(list, REQUEST_TIMEOUT)?;
                let offsets =
                    list.elements().into_iter().map(|it| it.error().map(|()| it.offset()));
                offsets.collect::<KafkaResult<Vec<_>>>()
            };
            Ok(offsets_after(times.start)? != offsets_after(times.end)?)
        })
        .await
    }

    async fn create_topic(&self, name: &str, new: &NewTopics) -> Result<()> {
        self.cluster.refresh_credentials().await?;
        let fixed = [("transactional.id", None)];
        let admin: AdminClient<_> = self.cluster.client(&[], &fixed, self.cluster.reporter())?;
        let replicas = TopicReplication::Fixed(new.replicas.unwrap_or(-1));
        let topic = NewTopic::new(name, new.partitions.unwrap_or(-1), replicas);
        let topic = new.config.iter().fold(topic, |topic, (name, value)| topic.set(name, value));
        let options = AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT));
        let answer = admin.create_topics([&topic], &options).await;
        tokio::task::spawn_blocking(|| drop(admin));
        match answer.map_err(|error| self.explain(error))?.pop() {
            Some(Err((_, code))) if code != RDKafkaErrorCode::TopicAlreadyExists => {
                use RDKafkaErrorCode::{
                    InvalidConfig, InvalidPartitions, InvalidTopic, PolicyViolation,
                };
                let problem = format!("cannot create topic {name}: {code}");
                // Too few brokers for the replicas is not among these, since one may be restarting.
                let lasts = is_denied(code)
                    || matches!(
                        code,
                        InvalidConfig | InvalidPartitions | InvalidTopic | PolicyViolation
                    );
                let error = if lasts { Error::fatal(problem) } else { Error::transient(problem) };
                Err(error.with_hint("see to the settings for new topics, or create it yourself"))
            }
            _ => Ok(()),
        }
    }

    fn explain(&self, error: KafkaError) -> Error {
        let (code, cause) = match self.client().client().fatal_error() {
            Some((code, cause)) => (Some(code), cause),
            None => (error.rdkafka_error_code(), error.to_string()),
        };
        self.client().context().reporter.explain_code(code, cause)
    }

    async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&ThreadedProducer<Deliveries>) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let client = self.client().clone();
        blocking(move || Ok(call(&client))).await?.map_err(|error| self.explain(error))
    }
}

impl Drop for Producer {
    /// What is queued must not follow what a successor sends. The rest of the end blocks.
    fn drop(&mut self) {
        if let Some(client) = self.client.take() {
            client.purge(rdkafka::producer::PurgeConfig::default().queue().non_blocking());
            let _ = std::thread::Builder::new().spawn(|| drop(client));
        }
    }
}
