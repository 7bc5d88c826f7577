//! Sends an outbox table's rows, and the logical messages `order.*`, to Kafka exactly once.
//!
//! `cargo run --bin outbox_relay -- postgres://user:password@127.0.0.1/shop kafka://127.0.0.1:9092`

use cdc_core::{Error, Pipeline, Result};
use cdc_postgres::PostgresSource;
use cdc_sinks::KafkaSink;
use cdc_transforms::Outbox;

#[tokio::main]
async fn main() -> Result<()> {
    let [_, postgres, kafka] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(Error::fatal("usage: outbox_relay POSTGRES_URL KAFKA_URL"));
    };
    let pipeline = Pipeline::builder("relay")
        .source(PostgresSource::new(postgres)?.tables(["*.outbox"]).messages(["order.*"]))
        .transform(Outbox::new(["*.outbox"]).headers([("id", "id"), ("type", "type")]))
        .exactly_once_sink(KafkaSink::new(kafka)?)
        .spawn();
    pipeline.ready().await?;
    println!("relaying; press Ctrl-C to stop");

    tokio::select! {
        outcome = pipeline.join() => outcome,
        _ = tokio::signal::ctrl_c() => pipeline.shutdown().await,
    }
}
