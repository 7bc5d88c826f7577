//! Applies the changes in some Kafka topics to ClickHouse. Run as many of it as you like.
//!
//! `cargo run --bin consumer -- kafka://127.0.0.1:9092 'shop.*' http://127.0.0.1:8123`

use cdc_core::{Error, Pipeline, Result};
use cdc_kafka::KafkaSource;
use cdc_sinks::ClickHouseSink;

#[tokio::main]
async fn main() -> Result<()> {
    let [_, kafka, topics, clickhouse] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(Error::fatal("usage: consumer KAFKA_URL TOPICS CLICKHOUSE_URL"));
    };

    // The name is also the consumer group, which holds the position.
    let pipeline = Pipeline::builder("mirror")
        .source(KafkaSource::new(kafka)?.topics([topics])?)
        .sink(ClickHouseSink::new(clickhouse)?)
        .spawn();

    tokio::select! {
        outcome = pipeline.join() => outcome,
        _ = tokio::signal::ctrl_c() => pipeline.shutdown().await,
    }
}
