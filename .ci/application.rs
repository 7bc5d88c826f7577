//! An application outside the workspace, for `.ci/packaging`.

use cdc_core::{FileOffsetStore, Pipeline, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("URL").map_err(cdc_core::Error::fatal)?;
    let pipeline = Pipeline::builder(env!("CARGO_PKG_NAME"))
        .source(cdc_postgres::PostgresSource::new(&url)?)
        .sink(cdc_sinks::JsonlSink::new("changes.jsonl"))
        .offsets(FileOffsetStore::new("state"))
        .until_caught_up()
        .spawn();
    pipeline.join().await
}
