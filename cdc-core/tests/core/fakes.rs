//! A log, a sink and a store that record what happens to them, and fail or stall on demand.
//!
//! A position is the number of transactions before it. Rows are numbered through the whole log.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex},
    time::Duration,
};

use cdc_core::{model::Place, *};
use tokio::sync::watch;

pub(crate) static TABLE: LazyLock<Arc<TableSchema>> = LazyLock::new(|| {
    let columns = vec![
        Column::new("id", DataType::Int(64), "bigint"),
        Column::new("body", DataType::Text, "text"),
    ];
    TableSchema::new("shop", "sku", columns, vec![0]).unwrap()
});

/// Lets every task run until it has nothing left to do. The clock must be paused.
pub(crate) async fn settle() {
    tokio::time::sleep(Duration::from_secs(30)).await;
}

pub(crate) fn row_ids(batch: &Batch) -> Vec<i64> {
    batch
        .changes()
        .map(|change| change.key().deserialize::<HashMap<String, i64>>().unwrap()["id"])
        .collect()
}

pub(crate) fn position_of(checkpoint: &Checkpoint) -> usize {
    checkpoint.summary().parse().unwrap()
}

/// Named places at which a fake can be made to stall or fail, and a record of those it passed.
#[derive(Clone, Default)]
pub(crate) struct World {
    stalled: watch::Sender<Vec<String>>,
    state: Arc<Mutex<WorldState>>,
    log: watch::Sender<Vec<Entry>>,
    store: MemoryOffsetStore,
}

#[derive(Default)]
struct WorldState {
    journal: Vec<String>,
    faults: Vec<(String, Error)>,
    chaos: Option<fastrand::Rng>,
}

#[derive(Clone, Copy)]
enum Entry {
    Rows { first: i64, count: i64, size: usize },
    Schema,
}

impl World {
    /// A place is a prefix of journal entries, such as `a flush` or `source row 7;`.
    pub(crate) fn stall(&self, place: &str) {
        self.stalled.send_modify(|places| places.push(place.into()));
    }

    pub(crate) fn release(&self) {
        self.stalled.send_replace(Vec::new());
    }

    pub(crate) fn fail_once(&self, place: &str, error: Error) {
        self.state.lock().unwrap().faults.push((place.into(), error));
    }

    /// Makes every place slow, and some fail, at random.
    pub(crate) fn chaos(&self, seed: Option<u64>) {
        self.state.lock().unwrap().chaos = seed.map(fastrand::Rng::with_seed);
    }

    pub(crate) async fn pass(&self, entry: String) -> Result<()> {
        let entry = entry + ";";
        let dice = self
            .state
            .lock()
            .unwrap()
            .chaos
            .as_mut()
            .map(|random| (random.u64(..40), random.u8(..60)));
        if let Some((millis, fate)) = dice {
            tokio::time::sleep(Duration::from_millis(millis)).await;
            if fate == 0 {
                return Err(Error::transient("chaos"));
            }
        }
        self.stalled
            .subscribe()
            .wait_for(|places| !places.iter().any(|place| entry.starts_with(place)))
            .await
            .unwrap();
        let mut state = self.state.lock().unwrap();
        if let Some(index) = state.faults.iter().position(|(place, _)| entry.starts_with(place)) {
            return Err(state.faults.remove(index).1);
        }
        state.journal.push(entry.trim_end_matches(';').into());
        Ok(())
    }

    /// The entries that start with one of these.
    pub(crate) fn journal(&self, prefixes: &[&str]) -> Vec<String> {
        let journal = self.state.lock().unwrap().journal.clone();
        journal
            .into_iter()
            .filter(|entry| prefixes.iter().any(|prefix| entry.starts_with(prefix)))
            .collect()
    }

    /// Commits a transaction of so many rows, each of which the source sends as a batch.
    pub(crate) fn commit(&self, count: i64) {
        self.commit_sized(count, 0);
    }

    pub(crate) fn commit_sized(&self, count: i64, size: usize) {
        let first = self.rows_before(usize::MAX);
        self.log.send_modify(|log| log.push(Entry::Rows { first, count, size }));
    }

    pub(crate) fn alter(&self) {
        self.log.send_modify(|log| log.push(Entry::Schema));
    }

    pub(crate) fn rows_before(&self, position: usize) -> i64 {
        let count = |entry: &Entry| if let Entry::Rows { count, .. } = entry { *count } else { 0 };
        self.log.borrow().iter().take(position).map(count).sum()
    }

    pub(crate) fn source(&self) -> impl Source {
        FakeSource(self.clone())
    }

    /// A pipeline with this log and this store.
    pub(crate) fn pipeline(&self) -> PipelineBuilder {
        self.pipeline_from(self.source())
    }

    pub(crate) fn pipeline_from(&self, source: impl Source) -> PipelineBuilder {
        Pipeline::builder("test").source(source).offsets(self.clone())
    }

    pub(crate) fn sink(&self, name: &'static str) -> FakeSink {
        FakeSink {
            world: self.clone(),
            name,
            policy: Opened::default(),
            buffer: Vec::new(),
            durable: Arc::default(),
            stores_checkpoint: false,
        }
    }

    pub(crate) async fn saved(&self) -> Option<usize> {
        self.store.peek(&StoreContext::new("test")).await.unwrap().as_ref().map(position_of)
    }
}

struct FakeSource(World);

impl FakeSource {
    /// Its schemas are the position of the latest schema change.
    async fn send_log(&self, cx: &SourceContext) -> Result<()> {
        let world = &self.0;
        world.pass("source connect".into()).await?;
        let mut position = cx.resume_from().cloned().unwrap_or(Position::new("0", "0", "0".into()));
        cx.advance(Batch::default(), position.clone()).await?;
        let (mut log, mut builder) = (world.log.subscribe(), BatchBuilder::new());
        for index in position.cursor().parse::<usize>().unwrap().. {
            if cx.until_caught_up() && index == log.borrow().len() {
                break;
            }
            let entry = log.wait_for(|log| log.len() > index).await.unwrap()[index];
            let next = (index + 1).to_string();
            builder.begin(&index.to_string(), DateTime::from_unix_micros(0), [])?;
            position = position.moved_to(&next, &next);
            match entry {
                Entry::Schema => {
                    builder.schema_change(SchemaChange::create(TABLE.clone()), Place::new(0))?;
                    position = Position::new(&next, &next, next.clone());
                }
                Entry::Rows { first, count, size } => {
                    for id in first..first + count {
                        if id > first {
                            cx.send(builder.finish()).await?;
                        }
                        world.pass(format!("source row {id}")).await?;
                        builder.change(
                            &TABLE,
                            Op::Insert,
                            Place::new((id - first) as u64),
                            |row| {
                                row.push(Value::Int(id));
                                row.push(Value::Text(&"x".repeat(size)));
                                Ok(())
                            },
                        )?;
                    }
                }
            }
            // A transaction with no rows stands for one that is not captured.
            match entry {
                Entry::Rows { count: 0, .. } => builder.rollback(),
                _ => builder.commit()?,
            }
            cx.advance(builder.finish(), position.clone()).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Source for FakeSource {
    async fn run(&mut self, cx: &SourceContext) -> Result<()> {
        let confirm = async {
            let mut durable = cx.durable();
            while let Some(position) = durable.next().await {
                self.0.pass(format!("source confirm {}", position.cursor())).await?;
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            ended = confirm => ended,
            ended = self.send_log(cx) => ended,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Received {
    pub(crate) row: i64,
    pub(crate) id: String,
    pub(crate) version: u64,
}

/// Clones share what is durable.
#[derive(Clone)]
pub(crate) struct FakeSink {
    world: World,
    name: &'static str,
    policy: Opened,
    buffer: Vec<Received>,
    durable: Arc<Mutex<(Vec<Received>, Option<Checkpoint>)>>,
    stores_checkpoint: bool,
}

impl FakeSink {
    pub(crate) fn with_policy(self, policy: Opened) -> Self {
        Self { policy, ..self }
    }

    pub(crate) fn received(&self) -> Vec<Received> {
        self.durable.lock().unwrap().0.clone()
    }

    pub(crate) fn rows(&self) -> Vec<i64> {
        self.received().iter().map(|received| received.row).collect()
    }

    pub(crate) fn stored_position(&self) -> Option<usize> {
        self.durable.lock().unwrap().1.as_ref().map(position_of)
    }
}

#[async_trait]
impl Sink for FakeSink {
    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        self.buffer.clear();
        self.stores_checkpoint = cx.stores_checkpoint();
        self.world.pass(format!("{} open", self.name)).await.map(|()| self.policy.clone())
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        for (change, row) in batch.changes().zip(row_ids(&batch)) {
            self.world.pass(format!("{} write {row}", self.name)).await?;
            self.buffer.push(Received {
                row,
                id: change.meta().id().to_string(),
                version: change.meta().version(),
            });
        }
        for event in batch.events() {
            match event {
                Event::Schema(..) => self.world.pass(format!("{} schema", self.name)).await?,
                Event::Restart => self.world.pass(format!("{} restart", self.name)).await?,
                _ => {}
            }
        }
        Ok(())
    }

    async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed> {
        self.world.pass(format!("{} flush {}", self.name, at.summary())).await?;
        let (rows, sink, at) = (std::mem::take(&mut self.buffer), self.clone(), at.clone());
        Ok(Flushed::later(async move {
            sink.world.pass(format!("{} durable {}", sink.name, at.summary())).await?;
            let mut durable = sink.durable.lock().unwrap();
            durable.0.extend(rows);
            durable.1 = Some(at).filter(|_| sink.stores_checkpoint);
            Ok(())
        }))
    }

    async fn close(&mut self) -> Result<()> {
        self.world.pass(format!("{} close", self.name)).await
    }

    fn offset_store(&self) -> Option<Arc<dyn OffsetStore>> {
        Some(Arc::new(self.clone()))
    }
}

#[async_trait]
impl OffsetStore for FakeSink {
    async fn acquire(&self, _cx: &StoreContext) -> Result<Box<dyn Lease>> {
        Ok(Box::new(self.clone()))
    }

    async fn peek(&self, _cx: &StoreContext) -> Result<Option<Checkpoint>> {
        self.clone().load().await
    }
}

#[async_trait]
impl Lease for FakeSink {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        Ok(self.durable.lock().unwrap().1.clone())
    }

    async fn save(&mut self, _checkpoint: &Checkpoint) -> Result<()> {
        Err(Error::fatal("an exactly-once sink saves only by flushing"))
    }

    async fn clear(&mut self) -> Result<()> {
        self.durable.lock().unwrap().1 = None;
        Ok(())
    }
}

#[async_trait]
impl OffsetStore for World {
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        self.pass("store acquire".into()).await?;
        Ok(Box::new(FakeLease(self.clone(), self.store.acquire(cx).await?)))
    }

    async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        self.store.peek(cx).await
    }
}

struct FakeLease(World, Box<dyn Lease>);

#[async_trait]
impl Lease for FakeLease {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        self.1.load().await
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.0.pass(format!("store save {}", checkpoint.summary())).await?;
        self.1.save(checkpoint).await
    }

    async fn clear(&mut self) -> Result<()> {
        self.1.clear().await
    }
}
