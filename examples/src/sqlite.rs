//! A sink from outside the library, which is exactly once: it appends each change to a table in
//! SQLite, and commits them in one transaction with the checkpoint.

use std::{
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};

use cdc_core::{
    Batch, Checkpoint, Error, Event, FileOffsetStore, Flushed, Lease, OffsetStore, Opened, Result,
    Row, Sink, SinkContext, StoreContext, Value, async_trait,
};
use cdc_formats::Native;
use rusqlite::{Connection, OptionalExtension, params};

const SETUP: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS changes (id TEXT, source TEXT, op TEXT, before TEXT, after TEXT);
    CREATE TABLE IF NOT EXISTS checkpoints (pipeline TEXT PRIMARY KEY, state TEXT, schemas TEXT)";

/// Appends to the table `changes`, in which the rows are JSON.
#[derive(Clone, Debug)]
pub struct SqliteSink {
    connection: Arc<Mutex<Connection>>,
    /// It has the lock that makes one process the owner, and all that needs no transaction.
    files: FileOffsetStore,
    /// Set while this sink stores the checkpoint, or is a lease.
    pipeline: Option<String>,
}

impl SqliteSink {
    /// Opens or creates the database.
    pub fn new(path: &Path) -> Result<Self> {
        let connection = Connection::open(path).map_err(Error::fatal)?;
        connection.execute_batch(SETUP).map_err(Error::fatal)?;
        let files = FileOffsetStore::new(path.with_extension("state"));
        Ok(Self { connection: Arc::new(Mutex::new(connection)), files, pipeline: None })
    }

    /// Work that has begun ends even if its caller is cancelled, and the next call waits for it.
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let connection = self.connection.clone();
        let work = move || work(&connection.lock().unwrap_or_else(PoisonError::into_inner));
        // After a transient error, the pipeline reopens the sink and resumes from the checkpoint.
        tokio::task::spawn_blocking(work).await.map_err(Error::fatal)?.map_err(Error::transient)
    }

    async fn discard(&self) -> Result<()> {
        self.run(|db| if db.is_autocommit() { Ok(()) } else { db.execute_batch("ROLLBACK") }).await
    }

    /// Stores it, or removes it, and ends the transaction.
    async fn commit(&self, checkpoint: Option<Checkpoint>) -> Result<()> {
        let pipeline = self.pipeline.clone();
        self.run(move |db| {
            begin(db)?;
            db.execute("DELETE FROM checkpoints WHERE pipeline = ?", [&pipeline])?;
            // With many tables, write the schemas only when their id has changed.
            if let Some((pipeline, at)) = pipeline.zip(checkpoint) {
                db.execute(
                    "INSERT INTO checkpoints VALUES (?, ?, ?)",
                    params![pipeline, at.state(), at.schemas()],
                )?;
            }
            db.execute_batch("COMMIT")
        })
        .await
    }
}

fn begin(db: &Connection) -> rusqlite::Result<()> {
    if db.is_autocommit() { db.execute_batch("BEGIN IMMEDIATE") } else { Ok(()) }
}

/// A column that the source did not send is left out, which is not the same as NULL.
fn json(row: Row<'_>) -> Result<String> {
    let mut text = vec![b'{'];
    for (column, value) in row.iter().filter(|(_, value)| *value != Value::Absent) {
        text.extend((text.len() > 1).then_some(b','));
        Native::write_value(Value::Text(column.name()), &mut text)?;
        text.push(b':');
        Native::write_value(value, &mut text)?;
    }
    text.push(b'}');
    String::from_utf8(text).map_err(Error::fatal)
}

#[async_trait]
impl Sink for SqliteSink {
    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        self.pipeline = cx.stores_checkpoint().then(|| cx.pipeline().into());
        // Whatever was not flushed is about to come again.
        self.discard().await.map(|()| Opened::default())
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        let mut rows = Vec::new();
        for event in batch.events() {
            let (meta, op, before, after) = match event {
                Event::Change(it) => (it.meta(), it.op().to_string(), it.before(), it.after()),
                Event::Truncate(meta) => (meta, "truncate".into(), None, None),
                _ => continue,
            };
            let (before, after) = (before.map(json).transpose()?, after.map(json).transpose()?);
            rows.push((meta.id().to_string(), meta.table().to_string(), op, before, after));
        }
        self.run(|db| {
            begin(db)?;
            let mut insert = db.prepare("INSERT INTO changes VALUES (?, ?, ?, ?, ?)")?;
            rows.into_iter().try_for_each(|row| insert.execute(row).map(drop))
        })
        .await
    }

    async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed> {
        self.commit(Some(at.clone())).await.map(|()| Flushed::done())
    }

    async fn close(&mut self) -> Result<()> {
        self.discard().await
    }

    fn offset_store(&self) -> Option<Arc<dyn OffsetStore>> {
        Some(Arc::new(self.clone()))
    }

    fn prefers_exactly_once(&self) -> bool {
        true
    }
}

#[async_trait]
impl OffsetStore for SqliteSink {
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        let _lock = self.files.acquire(cx).await?;
        // A commit that failed may have left its checkpoint in the open transaction.
        self.discard().await?;
        Ok(Box::new(Owned {
            _lock,
            sink: Self { pipeline: Some(cx.pipeline().into()), ..self.clone() },
        }))
    }

    async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        let (sql, pipeline) = (
            "SELECT state, schemas FROM checkpoints WHERE pipeline = ?",
            cx.pipeline().to_string(),
        );
        let saved = self
            .run(move |db| db.query_row(sql, [pipeline], |row| row.try_into()).optional())
            .await?;
        saved
            .map(|(state, schemas): (String, String)| Checkpoint::restore(&state, schemas))
            .transpose()
    }

    async fn add_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.files.add_request(cx, request).await
    }

    async fn requests(&self, cx: &StoreContext) -> Result<Vec<String>> {
        self.files.requests(cx).await
    }

    async fn remove_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.files.remove_request(cx, request).await
    }

    async fn save_report(&self, cx: &StoreContext, report: &str) -> Result<()> {
        self.files.save_report(cx, report).await
    }

    async fn report(&self, cx: &StoreContext) -> Result<Option<String>> {
        self.files.report(cx).await
    }
}

struct Owned {
    sink: SqliteSink,
    _lock: Box<dyn Lease>,
}

#[async_trait]
impl Lease for Owned {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        self.sink.peek(&StoreContext::new(self.sink.pipeline.as_deref().unwrap_or_default())).await
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.sink.commit(Some(checkpoint.clone())).await
    }

    async fn clear(&mut self) -> Result<()> {
        self.sink.commit(None).await
    }
}
