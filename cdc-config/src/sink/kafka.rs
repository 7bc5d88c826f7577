use cdc_sinks::KafkaSink;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use crate::{
    error::{AtKey, KeyError, KeyResult},
    format::EncoderConfig,
    registry::Context,
    value::{Properties, Secret, parsed_value, with_hint},
};

/// The keys of a sink of the type `kafka`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct KafkaSinkConfig {
    /// The brokers.
    pub url: Secret,
    /// Settings of librdkafka.
    #[serde(default)]
    pub properties: Properties,
    /// Whether it stores the checkpoint with its data.
    pub exactly_once: Option<bool>,
    /// A template of the topic's name.
    pub topic: Option<String>,
    /// Topics for labelled changes.
    #[serde(default)]
    pub routes: Vec<KafkaRouteConfig>,
    /// Topics by table, in Canal's syntax.
    pub dynamic_topic: Option<String>,
    /// What chooses a message's partition.
    #[serde(default, deserialize_with = "partition_by")]
    pub partition_by: Option<PartitionBy>,
    /// The one partition for every message.
    pub fixed_partition: Option<PartitionNumber>,
    /// The columns that choose the partition, in Canal's syntax.
    pub partition_hash: Option<String>,
    /// How many partitions a new topic has.
    pub partitions: Option<KafkaCount>,
    /// How many replicas a new topic has.
    pub replication_factor: Option<KafkaCount>,
    /// The settings of a new topic.
    #[serde(default)]
    pub topic_config: Properties,
    /// Whether a tombstone follows a delete.
    pub tombstones: Option<bool>,
    /// Whether a table is always, or never, read again when a foreign key has changed its rows.
    pub reread_cascades: Option<bool>,
    /// The topic that is told of messages that cannot be sent.
    pub dead_letter_topic: Option<String>,
    /// The `format`, and its keys.
    #[serde(rename = "..")]
    pub format: EncoderConfig,
}

/// A Kafka sink's `[[sinks.routes]]` section.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct KafkaRouteConfig {
    /// The label that a rule gives.
    pub label: String,
    /// A template of the topic's name.
    pub topic: String,
}

/// What chooses a message's partition.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PartitionBy {
    /// The row's key.
    Key,
    /// The table.
    Table,
}

parsed_value! {
    /// A partition, from 0.
    PartitionNumber(u16),
    takes_unquoted: true,
    expected: "a whole number from 0 to 65535",
    parse: |text| text.parse().ok()
}

parsed_value! {
    /// A number of partitions or replicas.
    KafkaCount(u16),
    takes_unquoted: true,
    expected: "a whole number from 1 to 65535",
    parse: |text| text.parse().ok().filter(|count| *count > 0)
}

fn partition_by<'de, D: Deserializer<'de>>(input: D) -> Result<Option<PartitionBy>, D::Error> {
    with_hint(input, "to partition by columns, set partition_hash, as in \"shop.orders:user_id\"")
}

impl KafkaSinkConfig {
    pub(super) fn build(&self, cx: &Context<'_>) -> KeyResult<KafkaSink> {
        let sink = cx
            .log_in(KafkaSink::new(&cx.folder.url(&self.url)).at("url")?, KafkaSink::credentials)
            .format(self.format.build()?);
        let mut sink = (self.properties)
            .apply(sink, |sink, name, it| sink.property(name, &cx.folder.property(name, it)))
            .at("properties")?;
        if let Some(are_sent) = self.tombstones {
            sink = sink.tombstones(are_sent);
        }
        if let Some(rereads) = self.reread_cascades {
            sink = sink.reread_cascades(rereads);
        }
        self.set_partitioning(self.set_topics(sink)?)
    }

    fn set_topics(&self, mut sink: KafkaSink) -> KeyResult<KafkaSink> {
        if let Some(template) = &self.topic {
            sink = sink.topic(template).at("topic")?;
        }
        if let Some(rules) = &self.dynamic_topic {
            sink = sink.dynamic_topic(rules).at("dynamic_topic")?;
        }
        if let Some(name) = &self.dead_letter_topic {
            sink = sink.dead_letter_topic(name).at("dead_letter_topic")?;
        }
        for (index, route) in self.routes.iter().enumerate() {
            sink =
                sink.label_topic(&route.label, &route.topic).at("topic").at(index).at("routes")?;
        }
        if let Some(count) = &self.partitions {
            sink = sink.partitions(count.0);
        }
        if let Some(count) = &self.replication_factor {
            sink = sink.replication_factor(count.0);
        }
        self.topic_config.apply(sink, |sink, name, value| Ok(sink.topic_config(name, value)))
    }

    fn set_partitioning(&self, mut sink: KafkaSink) -> KeyResult<KafkaSink> {
        if let Some(rules) = &self.partition_hash {
            sink = sink.partition_hash(rules).at("partition_hash")?;
        }
        match (self.partition_by, &self.fixed_partition) {
            (Some(_), Some(_)) => {
                Err(KeyError::new("partition_by", "`fixed_partition` is set too")
                    .with_hint("keep one of them"))
            }
            (None, Some(partition)) => Ok(sink.fixed_partition(partition.0)),
            (Some(PartitionBy::Table), None) => Ok(sink.partition_by_table()),
            (Some(PartitionBy::Key) | None, None) => Ok(sink),
        }
    }
}
