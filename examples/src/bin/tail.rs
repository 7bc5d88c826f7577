//! Prints a database's changes as they happen, from a loop of your own.
//!
//! `cargo run --bin tail -- mysql://user:password@127.0.0.1:3306/shop`

use cdc_core::{Error, Pipeline, Result};
use cdc_mysql::MySqlSource;

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).ok_or_else(|| Error::fatal("usage: tail URL"))?;

    // With no offset store, it starts now and leaves nothing behind.
    let mut stream = Pipeline::builder("tail").source(MySqlSource::new(&url)?).stream().await?;
    println!("waiting for changes");

    while let Some(batch) = stream.try_next().await? {
        for change in batch.changes() {
            println!("{} {} {:?}", change.op(), change.table(), change.after().or(change.before()));
        }
        stream.commit(&batch);
    }
    stream.close().await
}
