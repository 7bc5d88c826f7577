//! Destinations for changes, as [`cdc_core::Sink`]s. Each is behind a cargo feature: `jsonl`,
//! which is on by default, `clickhouse`, `elasticsearch`, `files` (with `s3` and `hdfs`), `kafka`,
//! `postgres`, `rabbitmq` and `spool`. With `mirror` comes the engine that keeps a copy of each table, for a
//! store of your own.
//!
//! ```no_run
//! use cdc_core::{FileOffsetStore, Pipeline, Result, Source};
//! use cdc_formats::Debezium;
//! use cdc_sinks::{JsonlSink, StdoutSink};
//!
//! async fn archive(source: impl Source) -> Result<()> {
//!     let pipeline = Pipeline::builder("shop")
//!         .source(source)
//!         .sink(JsonlSink::new("changes.jsonl").format(Debezium::new()))
//!         .sink(StdoutSink::new())
//!         .offsets(FileOffsetStore::new("state"))
//!         .spawn();
//!     pipeline.join().await
//! }
//! ```

#[cfg(feature = "clickhouse")]
mod clickhouse;
#[cfg(feature = "elasticsearch")]
mod elasticsearch;
#[cfg(any(feature = "files", feature = "jsonl"))]
mod file_mode;
#[cfg(feature = "files")]
mod files;
#[cfg(any(feature = "clickhouse", feature = "elasticsearch"))]
mod http;
#[cfg(feature = "jsonl")]
mod jsonl;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "mirror")]
pub mod mirror;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
#[cfg(any(
    feature = "files",
    feature = "jsonl",
    feature = "kafka",
    feature = "mirror",
    feature = "rabbitmq",
    feature = "spool"
))]
mod shared;
#[cfg(feature = "spool")]
mod spool;

#[cfg(feature = "aws")]
pub use cdc_net::aws::AwsKeys;
#[cfg(feature = "clickhouse")]
pub use clickhouse::{
    ClickHouseError, ClickHouseOffsetStore, ClickHouseSink, ClickHouseTable, UnfitValues,
};
#[cfg(feature = "elasticsearch")]
pub use elasticsearch::{ElasticsearchError, ElasticsearchSink, ElasticsearchTable};
#[cfg(feature = "files")]
pub use files::{Compression, FileFormat, FilesSink, HiveEngine, HiveScript, RecordWriter};
#[cfg(feature = "jsonl")]
pub use jsonl::{JsonlSink, StdoutSink};
#[cfg(feature = "kafka")]
pub use kafka::KafkaSink;
#[cfg(feature = "postgres")]
pub use postgres::PostgresSink;
#[cfg(feature = "rabbitmq")]
pub use rabbitmq::{RabbitMqRoute, RabbitMqSink};
#[cfg(feature = "spool")]
pub use spool::{SetAside, Spool, SpoolStatus};
