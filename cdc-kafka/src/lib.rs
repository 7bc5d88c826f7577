//! Kafka topics as a [`cdc_core::Source`], so that many processes can apply one capture.
//!
//! ```no_run
//! use cdc_core::{Pipeline, Result, Sink};
//! use cdc_kafka::KafkaSource;
//!
//! async fn apply(sink: impl Sink) -> Result<()> {
//!     let source = KafkaSource::new("kafka://127.0.0.1:9092")?.topics(["shop.*"])?;
//!     Pipeline::builder("mirror").source(source).sink(sink).spawn().join().await
//! }
//! ```

mod backup;
mod barriers;
mod cursor;
mod ddl;
mod decoding;
mod group;
mod layouts;
mod observer;
mod reader;
mod source;
mod topics;
mod watchdog;

pub use crate::source::{KafkaSource, Start};
