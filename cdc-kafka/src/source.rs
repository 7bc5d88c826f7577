use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, PoisonError},
    time::SystemTime,
};

use cdc_core::{
    AdminContext, CredentialProvider, Error, Finding, Position, Result, Source, SourceContext,
    TableSchema, async_trait,
};
use cdc_formats::{Decoder, Native};
use cdc_net::kafka::{Cluster, NewTopics, Producer, blocking, check_topic};
use tokio::{runtime::Handle, sync::mpsc};

use crate::{
    backup::Backup,
    cursor,
    decoding::Decoding,
    group::Group,
    layouts::LayoutTracker,
    reader::{Reader, Report, Settings},
    topics::{Filter, Pattern},
};

/// The source decides these, so that no message is skipped.
const OWN_PROPERTIES: [(&str, &str); 4] = [
    ("group.id", "set the source's group"),
    ("auto.offset.reset", "set the source's start"),
    ("enable.auto.commit", "offsets are committed once the sinks have made the messages durable"),
    (
        "enable.auto.offset.store",
        "offsets are committed once the sinks have made the messages durable",
    ),
];

/// Where a new consumer group starts. A partition that appears later is read whole.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the oldest message.
    #[default]
    Earliest,
    /// After the newest.
    Latest,
    /// At the first message with this timestamp or a later one.
    Time(SystemTime),
}

/// Reads changes from Kafka as a member of a consumer group, and so needs no offset store.
///
/// Offsets are committed only once the sinks have made the changes durable. A change keeps the id
/// and the version that this library's sink gave it. For a message from another tool, they come from
/// its partition and offset. Each message is a transaction.
///
/// Order holds within a partition. A truncate or a schema change from this library's sink is
/// delivered to one member, after all earlier rows of its table have been made durable.
#[must_use]
pub struct KafkaSource {
    cluster: Cluster,
    group: Option<String>,
    filter: Filter,
    start: Start,
    decoder: Arc<Mutex<Box<dyn Decoder>>>,
    schemas: HashMap<String, Arc<TableSchema>>,
    dead_letter_topic: Option<String>,
    is_partitioned_by_table: bool,
    skips_cascades: bool,
}

/// Leaves out the properties, which can hold passwords and keys.
impl fmt::Debug for KafkaSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaSource")
            .field("group", &self.group)
            .field("topics", &self.filter)
            .field("start", &self.start)
            .field("dead_letter_topic", &self.dead_letter_topic)
            .finish_non_exhaustive()
    }
}

impl KafkaSource {
    /// Takes `kafka://host:9092`, with commas between several hosts. Any parameter is a
    /// [property](Self::property). It connects when the pipeline starts.
    pub fn new(url: &str) -> Result<Self> {
        let source = Self {
            cluster: Cluster::parse(url)?,
            group: None,
            filter: Filter::default(),
            start: Start::default(),
            decoder: Arc::new(Mutex::new(Box::new(Native::new()))),
            schemas: HashMap::new(),
            dead_letter_topic: None,
            is_partitioned_by_table: false,
            skips_cascades: false,
        };
        source.checked()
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
        self.checked()
    }

    /// Sets the topics to read: names, patterns with `*` and `?`, or `/regular expressions/`. One that
    /// is created later is found within seconds.
    pub fn topics(mut self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        self.filter.included = parse(patterns)?;
        Ok(self)
    }

    /// Sets the topics to leave out.
    pub fn exclude_topics(
        mut self,
        patterns: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self> {
        self.filter.excluded = parse(patterns)?;
        Ok(self)
    }

    /// Names the consumer group. The default is the pipeline's name.
    pub fn group(self, name: impl Into<String>) -> Self {
        Self { group: Some(name.into()), ..self }
    }

    /// Sets where a new group starts.
    pub fn start(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// Sets the format. The default is [`Native`].
    pub fn format(self, decoder: impl Decoder) -> Self {
        Self { decoder: Arc::new(Mutex::new(Box::new(decoder))), ..self }
    }

    /// Gives a table's schema, for messages that have none.
    pub fn schema(mut self, table: Arc<TableSchema>) -> Self {
        self.schemas.insert(table.full_name().into(), table);
        self
    }

    /// Declares that another tool writes all of a table's messages to one partition. Its truncates
    /// and changes of key are then in order, where they would otherwise stop the pipeline.
    pub fn partitioned_by_table(self) -> Self {
        Self { is_partitioned_by_table: true, ..self }
    }

    /// Leaves out every [cascade](cdc_core::Cascade). That gets a mirror past those which it cannot
    /// follow, once the topic's writer reads their tables again instead.
    pub fn skip_cascades(self, skips_cascades: bool) -> Self {
        Self { skips_cascades, ..self }
    }

    /// Copies each message that cannot be read to this topic, and goes on. By default such a
    /// message stops the pipeline.
    pub fn dead_letter_topic(mut self, name: &str) -> Result<Self> {
        check_topic(name)?;
        self.dead_letter_topic = Some(name.into());
        Ok(self)
    }

    fn checked(self) -> Result<Self> {
        match OWN_PROPERTIES.iter().find(|(name, _)| self.cluster.get(name).is_some()) {
            Some((name, hint)) => {
                Err(Error::fatal(format!("{name} cannot be set")).with_hint(*hint))
            }
            None => Ok(self),
        }
    }

    fn join(&self, pipeline: &str) -> Result<(String, Group, Filter)> {
        if self.filter.included.is_empty() {
            return Err(Error::fatal("the source has no topics"));
        }
        let mut filter = self.filter.clone();
        filter.excluded.extend(self.dead_letter_topic.clone().map(Pattern::named));
        let name = self.group.as_deref().unwrap_or(pipeline);
        Ok((name.into(), Group::new(&self.cluster, name)?, filter))
    }
}

fn parse(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<Pattern>> {
    patterns.into_iter().map(|text| Pattern::parse(text.as_ref())).collect()
}

#[async_trait]
impl Source for KafkaSource {
    async fn run(&mut self, cx: &SourceContext) -> Result<()> {
        self.cluster.refresh_credentials().await?;
        let mut dead_letters = None;
        if let Some(topic) = &self.dead_letter_topic {
            let producer = Producer::new(&self.cluster, None)?;
            producer.ensure_topic(topic, &NewTopics::default()).await?;
            dead_letters = Some((topic.clone(), producer));
        }
        let (has_schema_changes, omits_ddl) = {
            let mut decoder = self.decoder.lock().unwrap_or_else(PoisonError::into_inner);
            decoder.open(cx.warnings());
            (decoder.has_schema_changes(), decoder.omits_ddl())
        };
        let (name, group, filter) = self.join(cx.pipeline())?;
        let decoding = Decoding {
            decoder: self.decoder.clone(),
            schemas: self.schemas.clone(),
            dead_letters,
            warnings: cx.warnings().clone(),
            runtime: Handle::current(),
            group: name.clone(),
            foreign_id: String::new(),
            stops_at_ddl: cx.has_mirror() && !has_schema_changes,
            has_mirror: cx.has_mirror(),
            omits_ddl,
            skips_cascades: self.skips_cascades,
            filter: filter.clone(),
            origins: HashMap::new(),
        };
        let saved = cx.resume_from().map(|it| cursor::read(&name, it)).transpose()?;
        let saved = saved.unwrap_or_default();
        // Another group's position has no topics.
        let own = cx.resume_from().filter(|_| !saved.1.is_empty());
        let layouts = LayoutTracker::read(own.map_or("", Position::schemas))?;
        cx.identify(&name);
        let backup = Backup::new(&self.cluster, &name)?;
        let settings = Settings {
            saved,
            deadline: cx.has_mirror().then(|| cx.deadline().clone()),
            is_partitioned_by_table: self.is_partitioned_by_table,
            has_offset_store: !cx.is_ephemeral(),
            group: name,
            filter,
            start: self.start.clone(),
            batch_bytes: cx.batch_bytes(),
            until_caught_up: cx.until_caught_up(),
        };
        let (out, mut reports) = mpsc::channel(1);
        let reader = Reader::new(settings, group, backup, layouts, decoding, out, cx.durable());
        let thread = std::thread::Builder::new().name("cdc-kafka".into());
        thread.spawn(|| reader.run()).map_err(Error::transient)?;
        loop {
            match reports.recv().await.ok_or_else(|| Error::fatal("the decoder panicked"))? {
                Report::Read(batch, position) => cx.advance(batch, position).await?,
                Report::Ended(outcome) => return outcome,
            }
        }
    }

    async fn check(&mut self, cx: &AdminContext) -> Result<Vec<Finding>> {
        self.cluster.refresh_credentials().await?;
        let (_, group, filter) = self.join(cx.pipeline())?;
        blocking(move || {
            let topics = group.observer.topics(&filter)?;
            group.committed(&crate::group::partitions_in(&topics))?;
            let finding = |pattern| {
                let fix =
                    "see to its spelling and to the account's rights, or start the topic's writer";
                Finding::warning(format!("no topic matches {pattern}"), fix)
            };
            Ok(filter
                .unmatched(topics.keys().map(|name| &**name))
                .into_iter()
                .map(finding)
                .collect())
        })
        .await
    }

    /// Leaves the group's offsets, which other members may need.
    async fn remove(&mut self, _cx: &AdminContext) -> Result<()> {
        Err(Error::fatal("a Kafka source keeps its position in its consumer group")
            .with_hint("to start afresh, give the source a new group and drop any mirrors"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_output_has_no_password() {
        let source = KafkaSource::new("kafka://127.0.0.1:9092?sasl.password=hunter2").unwrap();
        let printed = format!("{:?}", source.topics(["orders"]).unwrap());
        assert!(printed.contains("orders") && !printed.contains("hunter2"), "{printed}");
    }
}
