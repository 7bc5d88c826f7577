//! Adds what has changed since its last run to hourly Parquet files, and prints the SQL that merges
//! them into tables equal to the source's. Run it from cron.
//!
//! `cargo run --bin warehouse -- mysql://user:password@127.0.0.1:3306/shop /data/shop > merge.sql`,
//! and then `spark-sql -f merge.sql`

use cdc_core::{Error, Pipeline, Result};
use cdc_mysql::MySqlSource;
use cdc_sinks::{FilesSink, HiveEngine};

#[tokio::main]
async fn main() -> Result<()> {
    let [_, mysql, folder] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(Error::fatal("usage: warehouse MYSQL_URL FOLDER"));
    };
    let sink = FilesSink::new(folder)?.time_zone("Asia/Shanghai")?;
    let script = sink.hive();

    // There is no offset store: the folder's manifests have the checkpoint.
    let pipeline = Pipeline::builder("warehouse").source(MySqlSource::new(mysql)?).sink(sink);
    pipeline.until_caught_up().spawn().join().await?;

    for statement in script.incremental_merge(HiveEngine::Spark).await? {
        println!("{statement};");
    }
    Ok(())
}
