//! Keeps a live copy of a MySQL database in ClickHouse, with no files of its own.
//!
//! `cargo run --bin mirror -- mysql://user:password@127.0.0.1:3306/shop http://127.0.0.1:8123`

use cdc_core::{Error, Pipeline, Result};
use cdc_mysql::MySqlSource;
use cdc_sinks::{ClickHouseOffsetStore, ClickHouseSink};

#[tokio::main]
async fn main() -> Result<()> {
    let [_, mysql, clickhouse] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(Error::fatal("usage: mirror MYSQL_URL CLICKHOUSE_URL"));
    };

    // The first run copies the existing rows, and later ones go on from the checkpoint.
    let pipeline = Pipeline::builder("mirror")
        .source(MySqlSource::new(mysql)?)
        .sink(ClickHouseSink::new(clickhouse)?)
        .offsets(ClickHouseOffsetStore::new(clickhouse)?)
        .spawn();

    tokio::select! {
        outcome = pipeline.join() => outcome,
        _ = tokio::signal::ctrl_c() => pipeline.shutdown().await,
    }
}
