//! The `[[sinks]]` sections. [`SinkKind`] has their types.

mod clickhouse;
mod elasticsearch;
mod files;
mod jsonl;
mod kafka;
mod postgres;
mod rabbitmq;
mod spool;

use std::path::PathBuf;

use cdc_core::{Route, Sink};
use cdc_sinks::StdoutSink;
use schemars::JsonSchema;
use serde::Deserialize;

pub use self::{
    clickhouse::{ClickHouseConfig, ClickHouseTableConfig, UnfitValuesPolicy},
    elasticsearch::{ElasticsearchConfig, ElasticsearchTableConfig, SigV4Config},
    files::{FileCompression, FileFormatName, FilesConfig},
    jsonl::JsonlConfig,
    kafka::{KafkaCount, KafkaRouteConfig, KafkaSinkConfig, PartitionBy, PartitionNumber},
    postgres::PostgresSinkConfig,
    rabbitmq::{RabbitMqConfig, RabbitMqRouteConfig, RabbitMqTarget},
    spool::SpoolConfig,
};
use crate::{
    credentials::CredentialsConfig,
    error::KeyResult,
    folder::Folder,
    format::EncoderConfig,
    registry::{Context, CustomConfig},
    transform::{self, TransformConfig},
    value::{Pattern, non_empty_texts, texts},
};

/// The keys that every sink has, around those of its type.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SinkConfig {
    /// Its name in messages, metrics and the checkpoint.
    pub name: Option<String>,
    /// The tables that it gets, by the names that the pipeline's transforms leave.
    pub include_tables: Option<Vec<Pattern>>,
    /// The tables that it does not get.
    #[serde(default)]
    pub exclude_tables: Vec<Pattern>,
    /// Transforms for it alone, after its filter.
    #[serde(default)]
    pub transforms: Vec<TransformConfig>,
    /// A buffer on disk in front of it.
    pub spool: Option<SpoolConfig>,
    /// Where the password comes from.
    #[serde(rename = "..credentials")]
    pub credentials: CredentialsConfig,
    /// Its `type`, and the keys of that type.
    #[serde(rename = "..")]
    pub kind: SinkKind,
}

/// The types of sink.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename = "tag:type", rename_all = "lowercase")]
#[schemars(extend("x-tag" = "type"))]
#[non_exhaustive]
pub enum SinkKind {
    /// A mirror in ClickHouse.
    ClickHouse(ClickHouseConfig),
    /// A mirror in Elasticsearch.
    Elasticsearch(ElasticsearchConfig),
    /// Files on disk, S3 or HDFS.
    Files(FilesConfig),
    /// One file of JSON lines.
    Jsonl(JsonlConfig),
    /// Kafka topics.
    Kafka(KafkaSinkConfig),
    /// A mirror in Postgres.
    Postgres(PostgresSinkConfig),
    /// RabbitMQ queues and exchanges.
    RabbitMq(RabbitMqConfig),
    /// Standard output, in this format.
    Stdout(EncoderConfig),
    /// One of a [`Registry`](crate::Registry).
    #[serde(rename = "*")]
    #[schemars(skip)]
    Custom(CustomConfig),
}

impl SinkConfig {
    pub(crate) fn build(&self, cx: &Context<'_>) -> KeyResult<Route> {
        let sink = self.build_bare(cx)?;
        let mut route = match &self.spool {
            Some(spool) => Route::new(spool.build(sink, cx.folder)),
            None => Route::new(sink),
        };
        if let Some(patterns) = &self.include_tables {
            route = route.tables(non_empty_texts("include_tables", patterns)?);
        }
        route = route.exclude_tables(texts(&self.exclude_tables));
        Ok(transform::build_all(&self.transforms, cx)?.into_iter().fold(route, Route::transform))
    }

    pub(crate) fn build_bare(&self, cx: &Context<'_>) -> KeyResult<Box<dyn Sink>> {
        cx.with_credentials(&self.credentials, || self.kind.build(cx))
    }

    /// The files and folders that it writes to, each after the key that names it.
    pub(crate) fn local_paths(&self, folder: &Folder) -> Vec<(&'static str, PathBuf)> {
        let output = match &self.kind {
            SinkKind::Files(files) => Some(("url", files.comparable_path(folder))),
            SinkKind::Jsonl(jsonl) => Some(("path", folder.path(&jsonl.path.0))),
            _ => None,
        };
        let spool = self.spool.as_ref().map(|spool| ("spool.path", folder.path(&spool.path.0)));
        output.into_iter().chain(spool).collect()
    }
}

impl SinkKind {
    /// Its `type`, as in `jsonl`.
    pub fn name(&self) -> &str {
        match self {
            Self::ClickHouse(_) => "clickhouse",
            Self::Elasticsearch(_) => "elasticsearch",
            Self::Files(_) => "files",
            Self::Jsonl(_) => "jsonl",
            Self::Kafka(_) => "kafka",
            Self::Postgres(_) => "postgres",
            Self::RabbitMq(_) => "rabbitmq",
            Self::Stdout(_) => "stdout",
            Self::Custom(custom) => custom.kind.trim(),
        }
    }

    fn build(&self, cx: &Context<'_>) -> KeyResult<Box<dyn Sink>> {
        Ok(match self {
            Self::ClickHouse(config) => Box::new(config.build(cx)?),
            Self::Elasticsearch(config) => Box::new(config.build(cx)?),
            Self::Files(config) => Box::new(config.build(cx)?),
            Self::Jsonl(config) => Box::new(config.build(cx.folder)?),
            Self::Kafka(config) => Box::new(config.build(cx)?),
            Self::Postgres(config) => Box::new(config.build(cx)?),
            Self::RabbitMq(config) => Box::new(config.build(cx)?),
            Self::Stdout(format) => Box::new(StdoutSink::new().format(format.build()?)),
            Self::Custom(custom) => custom.build(&cx.registry.sinks, cx)?,
        })
    }

    /// The key `exactly_once`, if its type has one and it is set.
    pub(crate) fn exactly_once(&self) -> Option<bool> {
        match self {
            Self::Files(config) => config.exactly_once,
            Self::Kafka(config) => config.exactly_once,
            Self::Postgres(config) => config.exactly_once,
            _ => None,
        }
    }

    /// The label of each `[[sinks.routes]]` section.
    pub(crate) fn route_labels(&self) -> Vec<Option<&str>> {
        match self {
            Self::Kafka(config) => config.routes.iter().map(|it| Some(&*it.label)).collect(),
            Self::RabbitMq(config) => config.routes.iter().map(|it| it.label.as_deref()).collect(),
            _ => Vec::new(),
        }
    }
}
