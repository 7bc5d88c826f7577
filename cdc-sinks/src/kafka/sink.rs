use std::{fmt, sync::Arc, time::Duration};

use cdc_core::{
    AdminContext, Batch, Checkpoint, CredentialProvider, Finding, Flushed, OffsetStore, Opened,
    Result, Sink, SinkContext, async_trait,
};
use cdc_formats::{Encoder, Messages, Native};
use cdc_net::kafka::{Cluster, NewTopics, Producer, check_topic};

use super::{
    offsets::{Handover, Journal, Store},
    routing::{Partitioning, Routing},
    rules::{HashRules, TopicRules},
    writer::{Options, Writer},
};
use crate::shared::not_open;

/// A `read_committed` consumer waits this long for a change.
const TRANSACTION_INTERVAL: Duration = Duration::from_millis(100);

/// Writes each change to Kafka, with its id and version in the headers `cdc.id` and `cdc.version`.
///
/// By default, `a.b` goes to the topic `a.b` in the [`Native`] format, partitioned by key as the
/// Java client does it. Missing topics are created. The producer is idempotent, with `acks=all`.
///
/// Given to [`exactly_once_sink`](cdc_core::PipelineBuilder::exactly_once_sink), it commits the
/// checkpoint in one Kafka transaction with the messages. A process that starts then fences any
/// other with the same pipeline name, which stops with an error.
///
/// ```no_run
/// use cdc_core::{Pipeline, Result, Source};
/// use cdc_formats::Debezium;
/// use cdc_sinks::KafkaSink;
///
/// async fn publish(source: impl Source) -> Result<()> {
///     let sink = KafkaSink::new("kafka://127.0.0.1:9092")?
///         .format(Debezium::new())
///         .topic("{pipeline}.{database}.{table}")?;
///     Pipeline::builder("shop").source(source).exactly_once_sink(sink).spawn().join().await
/// }
/// ```
#[must_use]
pub struct KafkaSink {
    cluster: Cluster,
    encoder: Box<dyn Encoder>,
    options: Options,
    messages: Messages,
    handover: Handover,
    session: Option<Session>,
}

struct Session {
    writer: Writer,
    /// Only if it is exactly once.
    journal: Option<Journal>,
}

impl fmt::Debug for KafkaSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaSink")
            .field("cluster", &self.cluster)
            .field("topics", &self.options.routing.naming())
            .finish_non_exhaustive()
    }
}

impl KafkaSink {
    /// Takes `kafka://host:9092`, with commas between several hosts. Any parameter is a
    /// [property](Self::property). It connects when it is opened.
    pub fn new(url: &str) -> Result<Self> {
        let options = Options {
            routing: Routing::default(),
            new_topics: NewTopics::default(),
            has_tombstones: true,
            rereads_cascades: None,
            dead_letter_topic: None,
        };
        let encoder = Box::new(Native::new());
        Ok(Self {
            cluster: Cluster::parse(url)?,
            encoder,
            options,
            messages: Messages::new(),
            handover: Handover::default(),
            session: None,
        })
    }

    /// Asks this for the SASL password whenever it connects anew, as it does after a login is refused.
    /// With OAUTHBEARER it is the client's secret.
    pub fn credentials(mut self, provider: impl CredentialProvider) -> Self {
        self.cluster.set_provider(provider);
        self
    }

    /// Sets one of librdkafka's properties, such as `security.protocol`.
    pub fn property(mut self, name: &str, value: &str) -> Result<Self> {
        self.cluster.set(name, value)?;
        Ok(self)
    }

    /// Sets the format.
    pub fn format(self, encoder: impl Encoder) -> Self {
        Self { encoder: Box::new(encoder), ..self }
    }

    /// Names the topics. `{pipeline}`, `{database}` and `{table}` stand for those names, with `_`
    /// for each character that no topic can have. The default is `{database}.{table}`.
    pub fn topic(mut self, template: &str) -> Result<Self> {
        self.options.routing.set_template(template)?;
        Ok(self)
    }

    /// Sends the changes with this [label](cdc_core::Change::label) to a topic of their own, and not
    /// to their table's. It is named as by [`topic`](Self::topic).
    pub fn label_topic(mut self, label: impl Into<String>, template: &str) -> Result<Self> {
        self.options.routing.add_label(label.into(), template)?;
        Ok(self)
    }

    /// Sets Canal's `dynamicTopic` rules, as in `shop\..*,audit:.*\.log`. A table that matches none
    /// goes to its [`topic`](Self::topic).
    pub fn dynamic_topic(mut self, rules: &str) -> Result<Self> {
        self.options.routing.topic_rules = TopicRules::parse(rules)?;
        Ok(self)
    }

    /// Keeps each table in one partition.
    pub fn partition_by_table(mut self) -> Self {
        self.options.routing.partitioning = Partitioning::Table;
        self
    }

    /// Sends everything to this partition.
    pub fn fixed_partition(mut self, partition: u16) -> Self {
        self.options.routing.partitioning = Partitioning::Fixed(partition.into());
        self
    }

    /// Partitions some tables by their columns, with Canal's `partitionHash` rules and its hash, as
    /// in `shop.orders:shop_id^user_id,shop\..*:$pk$`.
    pub fn partition_hash(mut self, rules: &str) -> Result<Self> {
        self.options.routing.hash_rules = HashRules::parse(rules)?;
        Ok(self)
    }

    /// Sets how many partitions a new topic has. The default is the broker's.
    pub fn partitions(mut self, count: u16) -> Self {
        self.options.new_topics.partitions = Some(count.into());
        self
    }

    /// Sets how many brokers hold a new topic. The default is the broker's.
    pub fn replication_factor(mut self, count: u16) -> Self {
        self.options.new_topics.replicas = Some(count.into());
        self
    }

    /// Gives new topics a setting, such as `cleanup.policy`.
    pub fn topic_config(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.options.new_topics.config.insert(name.into(), value.into());
        self
    }

    /// Sets whether a key that is gone gets a message with no value. By default it does.
    pub fn tombstones(mut self, are_sent: bool) -> Self {
        self.options.has_tombstones = are_sent;
        self
    }

    /// Sets whether a [cascade](cdc_core::Cascade) always has its table read again, for at most a tenth
    /// of the time, or never. By default it does where a mirror that is fed from the topics could not
    /// follow it, unless snapshots are off. It takes the native format.
    pub fn reread_cascades(mut self, rereads: bool) -> Self {
        self.options.rereads_cascades = Some(rereads);
        self
    }

    /// Goes on without a row that is over `message.max.bytes`, and writes a note of it to this
    /// topic. By default such a row stops the pipeline.
    pub fn dead_letter_topic(mut self, name: &str) -> Result<Self> {
        check_topic(name)?;
        self.options.dead_letter_topic = Some(name.into());
        Ok(self)
    }
}

#[async_trait]
impl Sink for KafkaSink {
    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        self.session = None;
        self.encoder.open(cx);
        self.cluster.refresh_credentials().await?;
        let (producer, journal, mut policy) = match cx.stores_checkpoint() {
            true => {
                let (producer, journal) = self.handover.take().ok_or_else(not_open)?;
                (producer, Some(journal), Opened::default().flush_after(TRANSACTION_INTERVAL))
            }
            false => (Producer::new(&self.cluster, None)?, None, Opened::default()),
        };
        policy = policy.flush_after_bytes(usize::MAX).allow_skipped_events();
        producer.reach().await?;
        let has_partitioner = self.cluster.get("partitioner").is_some();
        let writer = Writer::new(producer, self.options.clone(), has_partitioner, cx.clone());
        policy = policy.keep_downtimes(writer.needs_downtimes());
        self.session = Some(Session { writer, journal });
        Ok(policy)
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        let Session { writer, journal } = self.session.as_mut().ok_or_else(not_open)?;
        let can_join = !self.options.routing.hash_rules.has_columns();
        self.messages.fill(&mut *self.encoder, &batch, |one, next| {
            can_join && one.label() == next.label()
        })?;
        journal.as_mut().map_or(Ok(()), |journal| journal.begin(&writer.producer))?;
        writer.write(&batch.events().collect::<Vec<_>>(), &self.messages).await
    }

    async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed> {
        let Session { writer, journal } = self.session.as_mut().ok_or_else(not_open)?;
        match journal {
            Some(journal) => {
                journal.commit(at, &mut writer.producer).await.map(|()| Flushed::done())
            }
            None => Ok(Flushed::later(writer.producer.delivered())),
        }
    }

    async fn close(&mut self) -> Result<()> {
        if let Some(Session { mut writer, journal: Some(journal) }) = self.session.take()
            && journal.is_open()
            && let Err(error) = writer.producer.abort().await
        {
            tracing::warn!("the open transaction is left to its timeout or the next run: {error}");
        }
        Ok(())
    }

    fn kind(&self) -> Option<&'static str> {
        Some("kafka")
    }

    fn destination(&self) -> Option<String> {
        Some(format!("{}/{}", self.cluster.servers(), self.options.routing.naming()))
    }

    async fn check(&mut self, _: &AdminContext) -> Result<Vec<Finding>> {
        self.cluster.refresh_credentials().await?;
        Producer::new(&self.cluster, None)?.reach().await.map(|()| Vec::new())
    }

    fn offset_store(&self) -> Option<Arc<dyn OffsetStore>> {
        let replicas = self.options.new_topics.replicas;
        Some(Arc::new(Store::new(self.cluster.clone(), replicas, self.handover.clone())))
    }
}
