//! Appends every change to `changes.db`, exactly once, with a [sink](cdc_examples::sqlite) that is
//! not part of the library.
//!
//! `cargo run --bin to_sqlite -- mysql://user:password@127.0.0.1:3306/shop`

use cdc_core::{Error, Pipeline, Result};
use cdc_examples::sqlite::SqliteSink;
use cdc_mysql::MySqlSource;

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).ok_or_else(|| Error::fatal("usage: to_sqlite URL"))?;
    let pipeline = Pipeline::builder("sqlite")
        .source(MySqlSource::new(&url)?)
        .exactly_once_sink(SqliteSink::new("changes.db".as_ref())?)
        .spawn();
    pipeline.ready().await?;
    println!("appending to changes.db; press Ctrl-C to stop");

    tokio::select! {
        outcome = pipeline.join() => outcome,
        _ = tokio::signal::ctrl_c() => pipeline.shutdown().await,
    }
}
