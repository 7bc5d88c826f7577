use std::sync::Arc;

use cdc_core::{Column, Error, Result, TableSchema};
use cdc_kafka::{KafkaSource, Start};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use crate::{
    credentials::CredentialsConfig,
    error::{AtKey, KeyError, KeyResult, build_each},
    format::DecoderConfig,
    registry::Context,
    sink::PartitionBy,
    value::{Entries, Properties, Secret, Timestamp, with_hint},
};

/// The keys of a Kafka source.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct KafkaSourceConfig {
    /// The brokers.
    pub url: Secret,
    /// Where the password comes from.
    #[serde(rename = "..credentials")]
    pub credentials: CredentialsConfig,
    /// Settings of librdkafka.
    #[serde(default)]
    pub properties: Properties,
    /// The names or patterns of the topics to read.
    pub topics: Vec<String>,
    /// Those to leave out.
    pub exclude_topics: Option<Vec<String>>,
    /// The consumer group.
    pub group: Option<String>,
    /// Where a first run starts.
    #[serde(default, deserialize_with = "start")]
    pub start: Option<StartFrom>,
    /// A first run starts at this time.
    pub start_at_time: Option<Timestamp>,
    /// How the producer chose partitions.
    pub partition_by: Option<PartitionBy>,
    /// The tables whose messages have no schema.
    #[serde(default)]
    pub schemas: Vec<SchemaConfig>,
    /// Whether cascades are left out.
    #[serde(default)]
    pub skip_cascades: bool,
    /// Where messages go that cannot be read.
    pub dead_letter_topic: Option<String>,
    /// The `format`, and its keys.
    #[serde(rename = "..")]
    pub format: DecoderConfig,
}

/// Where in its topics a first run starts.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum StartFrom {
    /// At the oldest message.
    Earliest,
    /// After the newest.
    Latest,
}

/// A `[[source.schemas]]` section.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SchemaConfig {
    /// The table's full name.
    pub table: String,
    /// The columns of its key. It is required, and may be empty.
    pub key: Option<Vec<String>>,
    /// Each column's type, as in `i64 not null`.
    pub columns: Entries<String>,
}

fn start<'de, D: Deserializer<'de>>(input: D) -> Result<Option<StartFrom>, D::Error> {
    with_hint(input, "a time goes in start_at_time")
}

impl KafkaSourceConfig {
    pub(super) fn build(&self, cx: &Context<'_>) -> KeyResult<KafkaSource> {
        let source = cx.log_in(
            KafkaSource::new(&cx.folder.url(&self.url)).at("url")?,
            KafkaSource::credentials,
        );
        let mut source = (self.properties)
            .apply(source, |source, name, it| source.property(name, &cx.folder.property(name, it)))
            .at("properties")?;
        if self.topics.is_empty() {
            return Err(KeyError::new("topics", "the list is empty"));
        }
        source = source.format(self.format.build()?).topics(&self.topics).at("topics")?;
        if let Some(patterns) = &self.exclude_topics {
            source = source.exclude_topics(patterns).at("exclude_topics")?;
        }
        if let Some(name) = &self.group {
            source = source.group(name.trim());
        }
        if let Some(name) = &self.dead_letter_topic {
            source = source.dead_letter_topic(name).at("dead_letter_topic")?;
        }
        if self.partition_by == Some(PartitionBy::Table) {
            source = source.partitioned_by_table();
        }
        for schema in build_each("schemas", &self.schemas, SchemaConfig::build)? {
            source = source.schema(schema);
        }
        Ok(source.skip_cascades(self.skip_cascades).start(
            match (self.start, &self.start_at_time) {
                (Some(_), Some(_)) => {
                    return Err(KeyError::new("start_at_time", "`start` is set too")
                        .with_hint("keep one of them"));
                }
                (None, Some(time)) => Start::Time(time.0),
                (Some(StartFrom::Latest), None) => Start::Latest,
                (Some(StartFrom::Earliest) | None, None) => Start::Earliest,
            },
        ))
    }
}

impl SchemaConfig {
    fn build(&self) -> KeyResult<Arc<TableSchema>> {
        let (namespace, table) = (self.table.trim().split_once('.'))
            .ok_or_else(|| KeyError::new("table", "expected a name as in \"shop.orders\""))?;
        let columns = self.columns.0.iter().map(|(name, text)| column(name, text).at(&**name));
        let columns = columns.collect::<KeyResult<Vec<_>>>().at("columns")?;
        let key = self.key.as_ref().ok_or_else(|| {
            KeyError::missing("key").with_hint("write key = [] for a table that has none")
        })?;
        let key = build_each("key", key, |name| {
            let index = columns.iter().position(|column| column.name() == name);
            index.ok_or_else(|| Error::fatal(format!("{name} is not among the columns")).into())
        })?;
        Ok(TableSchema::new(namespace, table, columns, key)?)
    }
}

fn column(name: &str, definition: &str) -> Result<Column> {
    let trimmed = definition.trim();
    let required = trimmed.strip_suffix(" not null").or(trimmed.strip_suffix(" NOT NULL"));
    let type_name = required.unwrap_or(definition);
    Ok(Column::new(name, type_name.parse()?, type_name).with_nullable(required.is_none()))
}
