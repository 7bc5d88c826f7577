//! A sink of your own: it appends the key of every deleted row to a file. Stop it and start it
//! again, and it goes on where it left off.
//!
//! `cargo run --bin own_sink -- mysql://user:password@127.0.0.1:3306/shop`

use std::{fs::File, io::Write};

use cdc_core::{
    Batch, Checkpoint, Error, FileOffsetStore, Flushed, Op, Opened, Pipeline, Result, Sink,
    SinkContext, async_trait,
};
use cdc_mysql::MySqlSource;

const LARGEST_BUFFER: usize = 1 << 20;

#[derive(Default)]
struct Deletions {
    buffer: String,
}

impl Deletions {
    async fn append(&mut self) -> Result<()> {
        let lines = std::mem::take(&mut self.buffer);
        let append = move || {
            let mut file = File::options().create(true).append(true).open("deletions.log")?;
            file.write_all(lines.as_bytes())?;
            file.sync_data()
        };
        // After a transient error, the pipeline reopens the sink and resumes from its checkpoint.
        tokio::task::spawn_blocking(append).await.map_err(Error::fatal)?.map_err(Error::transient)
    }
}

#[async_trait]
impl Sink for Deletions {
    async fn open(&mut self, _cx: &SinkContext) -> Result<Opened> {
        // Whatever was not flushed is about to come again.
        self.buffer.clear();
        Ok(Opened::default().flush_after_rows(1000))
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        for change in batch.changes().filter(|change| change.op() == Op::Delete) {
            // A change can be delivered twice. Its id tells a reader so.
            let (id, key) = (change.meta().id(), change.key().to_json()?);
            self.buffer += &format!("{id} {} {key}\n", change.table());
        }
        // No flush comes inside a transaction, and one can be larger than memory.
        if self.buffer.len() > LARGEST_BUFFER {
            self.append().await?;
        }
        Ok(())
    }

    async fn flush(&mut self, _at: &Checkpoint) -> Result<Flushed> {
        self.append().await?;
        Ok(Flushed::done())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).ok_or_else(|| Error::fatal("usage: own_sink URL"))?;
    let pipeline = Pipeline::builder("deletions")
        .source(MySqlSource::new(&url)?)
        .sink(Deletions::default())
        .offsets(FileOffsetStore::new("state"))
        .spawn();
    pipeline.ready().await?;
    println!("logging deletions to deletions.log; press Ctrl-C to stop");

    tokio::select! {
        outcome = pipeline.join() => outcome,
        _ = tokio::signal::ctrl_c() => pipeline.shutdown().await,
    }
}
