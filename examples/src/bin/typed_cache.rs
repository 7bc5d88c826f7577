//! Keeps a table in memory: `cargo run --bin typed_cache -- postgres://user:password@host/shop`
use cdc_core::{Event, Pipeline, Result, SnapshotMode, TypedChange::*};

#[derive(serde::Deserialize)]
struct Article {
    title: String,
    body: String,
}

#[tokio::main]
async fn main() -> Result<()> {
    let source = cdc_postgres::PostgresSource::new(&std::env::args().nth(1).unwrap_or_default())?;
    let pipeline = Pipeline::builder("cache").source(source.tables(["*.articles"])).whole_rows();
    let mut stream = pipeline.snapshot_mode(SnapshotMode::Initial).stream().await?;
    let mut cache = std::collections::BTreeMap::<i64, (Article, u64)>::new();
    while let Some(batch) = stream.try_next().await? {
        for event in batch.events() {
            let at = event.meta().map_or(0, |meta| meta.version());
            match event {
                Event::Change(change) => match change.typed()? {
                    Read { key, row } | Insert { key, row } => _ = cache.insert(key, (row, at)),
                    Update { key, old_key, row } => {
                        cache.remove(&old_key.unwrap_or(key));
                        cache.insert(key, (row, at));
                    }
                    Delete { key } => _ = cache.remove(&key),
                },
                Event::Truncate(_) => cache.clear(),
                Event::SnapshotEnd(_, since) => cache.retain(|_, (_, at)| *at >= since),
                _ => {}
            }
        }
        stream.commit(&batch);
        let sizes = cache.iter().map(|(id, (it, _))| (id, &it.title, it.body.len()));
        println!("{:?}", Vec::from_iter(sizes));
    }
    stream.close().await
}
