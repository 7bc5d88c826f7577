//! A log of numbered rows, and a destination that fails on demand.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use cdc_core::{model::Place, *};
use cdc_sinks::Spool;
use tokio::sync::watch;

/// Stands in the journal for a schema change.
pub(crate) const SCHEMA: i64 = -1;

#[derive(Default)]
pub(crate) struct Destination {
    pub(crate) is_down: bool,
    /// The rows for which it has a fatal error.
    pub(crate) refused: Vec<i64>,
    /// It fails once, after so many steps.
    pub(crate) fault_in: Option<u32>,
    /// Each row that it has made durable, with its id and version.
    pub(crate) journal: Vec<(i64, String, u64)>,
}

/// A transaction is so many rows, each a batch of its own, or with none a schema change.
#[derive(Clone)]
pub(crate) struct World {
    log: watch::Sender<Vec<i64>>,
    destination: Arc<Mutex<Destination>>,
    pub(crate) store: MemoryOffsetStore,
    folder: Arc<tempfile::TempDir>,
}

pub(crate) async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), wait).await.expect(what);
}

impl World {
    pub(crate) fn new() -> Self {
        let (log, destination) = Default::default();
        Self {
            log,
            destination,
            store: MemoryOffsetStore::new(),
            folder: tempfile::tempdir().unwrap().into(),
        }
    }

    /// The same log, store and destination, with a folder of its own.
    pub(crate) fn on_another_machine(&self) -> Self {
        Self { folder: tempfile::tempdir().unwrap().into(), ..self.clone() }
    }

    pub(crate) fn commit(&self, transactions: &[i64]) {
        self.log.send_modify(|log| log.extend(transactions));
    }

    pub(crate) fn destination(&self) -> MutexGuard<'_, Destination> {
        self.destination.lock().unwrap()
    }

    pub(crate) fn folder(&self) -> PathBuf {
        self.folder.path().into()
    }

    pub(crate) fn segments(&self) -> Vec<PathBuf> {
        let mut files: Vec<_> =
            self.folder().read_dir().unwrap().map(|it| it.unwrap().path()).collect();
        files.retain(|file| file.extension().is_some_and(|it| it == "segment"));
        files.sort();
        files
    }

    pub(crate) fn bytes_on_disk(&self) -> u64 {
        self.segments().iter().filter_map(|file| file.metadata().ok()).map(|it| it.len()).sum()
    }

    pub(crate) fn spool(&self) -> Spool {
        Spool::new(self.folder(), Flaky(self.clone(), Vec::new()))
    }

    pub(crate) fn pipeline(&self, spool: Spool) -> PipelineBuilder {
        Pipeline::builder("test").source(self.clone()).sink(spool).offsets(self.store.clone())
    }

    pub(crate) async fn catch_up(&self, spool: Spool) -> Result<()> {
        self.pipeline(spool).until_caught_up().spawn().join().await
    }

    /// How many transactions the source has been told that it can forget.
    pub(crate) async fn acknowledged(&self) -> usize {
        let saved = self.store.peek(&StoreContext::new("test")).await.unwrap();
        saved.map_or(0, |saved| saved.summary().parse().unwrap())
    }

    /// Spools the whole log while the destination is down, and stops.
    pub(crate) async fn spool_all(&self) {
        self.destination().is_down = true;
        let pipeline = self.pipeline(self.spool()).spawn();
        until("all is spooled", async || self.acknowledged().await == self.log.borrow().len())
            .await;
        pipeline.shutdown().await.unwrap();
        self.destination().is_down = false;
    }

    pub(crate) fn rows(&self) -> Vec<i64> {
        self.destination().journal.iter().map(|(row, ..)| *row).collect()
    }

    fn pass(&self) -> Result<()> {
        let mut destination = self.destination();
        let is_unlucky = destination.fault_in == Some(0);
        destination.fault_in = destination.fault_in.and_then(|calls| calls.checked_sub(1));
        match destination.is_down || is_unlucky {
            true => Err(Error::transient("it is down")),
            false => Ok(()),
        }
    }
}

#[async_trait]
impl Source for World {
    async fn run(&mut self, cx: &SourceContext) -> Result<()> {
        let start = cx.resume_from().cloned().unwrap_or(Position::new("0", "0", String::new()));
        cx.advance(Batch::default(), start.clone()).await?;
        let columns =
            vec![Column::new("id", DataType::Int(64), ""), Column::new("pad", DataType::Text, "")];
        let (table, mut log) =
            (TableSchema::new("db", "t", columns, vec![0])?, self.log.subscribe());
        for index in start.cursor().parse::<usize>().unwrap().. {
            if cx.until_caught_up() && index == log.borrow().len() {
                break;
            }
            let log = log.wait_for(|log| log.len() > index).await.unwrap().clone();
            let (first, mut builder) = (log[..index].iter().sum::<i64>(), BatchBuilder::new());
            builder.begin(&index.to_string(), DateTime::from_unix_micros(0), [])?;
            for id in first..first + log[index] {
                cx.send(builder.finish()).await?;
                builder.change(&table, Op::Insert, Place::new(id as u64), |row| {
                    row.push(Value::Int(id));
                    row.push(Value::Text(&"x".repeat(500)));
                    Ok(())
                })?;
            }
            if log[index] == 0 {
                builder.schema_change(SchemaChange::create(table.clone()), Place::new(0))?;
            }
            builder.commit()?;
            let next = (index + 1).to_string();
            cx.advance(builder.finish(), start.moved_to(&next, &next)).await?;
        }
        Ok(())
    }
}

/// With what is unflushed.
struct Flaky(World, Vec<(i64, String, u64)>);

#[async_trait]
impl Sink for Flaky {
    async fn open(&mut self, _cx: &SinkContext) -> Result<Opened> {
        self.1.clear();
        let policy = Opened::default().flush_after_rows(5).flush_after(Duration::from_millis(5));
        self.0.pass().map(|()| policy.allow_skipped_events())
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        self.0.pass()?;
        for (event, meta) in batch.events().filter_map(|event| Some((event, event.meta()?))) {
            let row =
                if let Event::Change(_) = event { meta.place().sequence() as i64 } else { SCHEMA };
            self.1.push((row, meta.id().to_string(), meta.version()));
        }
        Ok(())
    }

    async fn flush(&mut self, _at: &Checkpoint) -> Result<Flushed> {
        let (world, written) = (self.0.clone(), std::mem::take(&mut self.1));
        Ok(Flushed::later(async move {
            world.pass()?;
            if let Some((row, ..)) =
                written.iter().find(|it| world.destination().refused.contains(&it.0))
            {
                return Err(Error::fatal(format!("row {row} is unfit")));
            }
            world.destination().journal.extend(written);
            // The confirmation itself can be lost.
            world.pass()
        }))
    }
}
