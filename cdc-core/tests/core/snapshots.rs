//! What surrounds the snapshot merge: limits, progress, requests and faults.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use cdc_core::{
    source::{Chunk, ReadOutcome, Scope, TableReader, TableSession, Watermarks},
    *,
};
use tokio::time::{Instant, sleep};

use crate::fakes::{FakeSink, TABLE, World, settle};

const ROWS: i64 = 3000;
const READ_TIME: Duration = Duration::from_millis(10);

/// The world's log, over a table that already has the rows from `-ROWS` to -1.
#[derive(Clone, Default)]
struct Filled {
    world: World,
    reading: Arc<AtomicUsize>,
    most_reading: Arc<AtomicUsize>,
}

impl Filled {
    fn pipeline(&self) -> PipelineBuilder {
        self.world.pipeline_from(self.clone()).memory_budget(64 << 10)
    }
}

#[async_trait]
impl Source for Filled {
    async fn run(&mut self, cx: &SourceContext) -> Result<()> {
        self.world.source().run(cx).await?;
        cx.caught_up().await?;
        std::future::pending().await
    }

    fn tables(&mut self) -> Option<Arc<dyn TableReader>> {
        Some(Arc::new(self.clone()))
    }
}

impl TableReader for Filled {
    fn tables(&self, _at: &Position) -> Result<Vec<Arc<TableSchema>>> {
        Ok(vec![TABLE.clone()])
    }

    fn session(self: Arc<Self>) -> Box<dyn TableSession> {
        Box::new((*self).clone())
    }
}

struct Untouched;

impl Watermarks for Untouched {
    fn is_passed(&self, _position: &Position) -> Result<bool> {
        Ok(true)
    }

    fn saw(&self, _transaction: Transaction<'_>) -> Option<bool> {
        None
    }
}

fn range(chunk: &Chunk) -> (i64, i64, usize) {
    let Scope::Range { after, through, limit } = chunk.scope() else { panic!("no row moves") };
    let number = |bound: &Option<String>, or| bound.as_ref().map_or(or, |it| it.parse().unwrap());
    (number(after, -ROWS - 1) + 1, number(through, -1), *limit)
}

#[async_trait]
impl TableSession for Filled {
    async fn read(&mut self, chunk: &mut Chunk) -> Result<ReadOutcome> {
        let (first, last, limit) = range(chunk);
        self.world.pass(format!("chunk {first};")).await?;
        self.most_reading.fetch_max(self.reading.fetch_add(1, SeqCst) + 1, SeqCst);
        sleep(READ_TIME).await;
        self.reading.fetch_sub(1, SeqCst);
        chunk.begin(String::new(), [], 0)?;
        chunk.set_watermarks(Untouched);
        for (count, id) in (1..).zip(first..=last) {
            let has_room = chunk.push(|row| {
                [Value::Int(id), Value::Text("old")].into_iter().for_each(|value| row.push(value));
                Ok(())
            });
            if !has_room.await? || count == limit {
                return Ok(ReadOutcome::More(id.to_string()));
            }
        }
        Ok(ReadOutcome::Done)
    }

    async fn split(&mut self, chunk: &Chunk) -> Result<Option<String>> {
        let (first, last, _) = range(chunk);
        Ok((first < last).then(|| first.midpoint(last).to_string()))
    }

    async fn estimate(&mut self, _chunk: &Chunk) -> Result<Option<u64>> {
        Ok(Some(ROWS as u64))
    }
}

fn sorted(mut rows: Vec<i64>) -> Vec<i64> {
    rows.sort();
    rows
}

#[tokio::test(start_paused = true)]
async fn it_reads_as_many_chunks_at_once_as_it_may() {
    for parallelism in [1, 3, 8] {
        let filled = Filled::default();
        let sink = filled.world.sink("a");
        let builder = filled.pipeline().snapshot_parallelism(parallelism).sink(sink.clone());
        builder.until_caught_up().spawn().join().await.unwrap();
        assert_eq!(sorted(sink.rows()), (-ROWS..0).collect::<Vec<_>>());
        assert_eq!(filled.most_reading.load(SeqCst), parallelism);
    }
}

#[tokio::test(start_paused = true)]
async fn the_rate_is_limited_and_the_status_says_how_long_is_left() {
    let (filled, started) = (Filled::default(), Instant::now());
    let builder = filled.pipeline().snapshot_rows_per_second(100).sink(filled.world.sink("a"));
    let pipeline = builder.until_caught_up().spawn();
    sleep(Duration::from_secs(10)).await;
    let status = pipeline.status();
    let [table] = status.snapshots() else { panic!("{status:?}") };
    assert_eq!((table.table(), table.estimated_rows()), ("shop.sku", Some(3000)));
    assert!((980..=1020).contains(&table.rows()), "{table:?}");
    assert!((19..=20).contains(&table.estimated_time_left().unwrap().as_secs()), "{table:?}");

    pipeline.join().await.unwrap();
    assert!((29..=30).contains(&started.elapsed().as_secs()));
    assert!(pipeline.status().snapshots().is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_log_goes_on_beside_a_read_that_stalls_or_fails_for_a_while() {
    let filled = Filled::default();
    let (world, sink) = (&filled.world, filled.world.sink("a"));
    world.stall("chunk");
    let pipeline = filled.pipeline().sink(sink.clone()).spawn();
    world.commit(2);
    settle().await;
    assert_eq!(sink.rows(), [0, 1]);

    world.fail_once("chunk", Error::transient("too many connections"));
    world.release();
    settle().await;
    assert_eq!(sorted(sink.rows()), (-ROWS..2).collect::<Vec<_>>());
    assert_eq!(pipeline.status().retries(), 0);
}

#[tokio::test(start_paused = true)]
async fn through_random_faults_and_crashes_an_exactly_once_sink_gets_each_row_once() {
    for seed in 0..20 {
        let (filled, mut random) = (Filled::default(), fastrand::Rng::with_seed(seed));
        let (world, sink) = (&filled.world, filled.world.sink("a"));
        let builder = || {
            let builder = Pipeline::builder("test").source(filled.clone()).memory_budget(256 << 10);
            builder.exactly_once_sink(
                sink.clone().with_policy(Opened::default().flush_after_rows(200)),
            )
        };
        world.chaos(Some(seed));
        for _ in 0..5 {
            let _pipeline = builder().spawn();
            world.commit(3);
            sleep(READ_TIME * random.u32(..20)).await;
        }
        world.chaos(None);
        builder().until_caught_up().spawn().join().await.unwrap();
        assert_eq!(sorted(sink.rows()), (-ROWS..15).collect::<Vec<_>>(), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_outlives_a_crash_and_is_answered_once() {
    let (filled, store) = (Filled::default(), MemoryOffsetStore::new());
    let (world, sink) = (&filled.world, filled.world.sink("a"));
    let builder = || {
        filled
            .pipeline()
            .offsets(store.clone())
            .snapshot_mode(SnapshotMode::Never)
            .sink(sink.clone())
    };
    let pipeline = builder().spawn();
    pipeline.ready().await.unwrap();
    let error = pipeline.snapshot(["shop.typo"]).await.unwrap_err();
    assert!(error.to_string().starts_with("shop.typo matches no captured table"), "{error}");
    world.stall("a flush");
    world.stall("chunk");
    pipeline.snapshot(["shop.*"]).await.unwrap();
    settle().await;
    drop(pipeline);

    world.release();
    for _ in 0..2 {
        builder().until_caught_up().spawn().join().await.unwrap();
        assert_eq!(sorted(sink.rows()), (-ROWS..0).collect::<Vec<_>>());
    }
}

#[tokio::test(start_paused = true)]
async fn turning_snapshots_off_ends_one_and_no_store_means_none() {
    let filled = Filled::default();
    let sink = filled.world.sink("a");
    filled.world.fail_once("chunk", Error::fatal("denied"));
    let error = filled.pipeline().sink(sink.clone()).spawn().join().await.unwrap_err();
    assert_eq!(error.to_string(), "reading shop.sku: denied");

    let off = filled.pipeline().snapshot_mode(SnapshotMode::Never);
    for builder in [off, filled.pipeline(), Pipeline::builder("test").source(filled.clone())] {
        builder.sink(sink.clone()).until_caught_up().spawn().join().await.unwrap();
        assert_eq!(sink.rows(), [0; 0]);
    }
}

/// It asks for a snapshot while it makes its first row durable.
struct Asking {
    sink: FakeSink,
    cx: Option<SinkContext>,
    has_asked: bool,
}

#[async_trait]
impl Sink for Asking {
    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        assert!(!cx.takes_snapshots());
        self.cx = Some(cx.clone());
        self.sink.open(cx).await
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        self.sink.write(batch).await
    }

    async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed> {
        if !std::mem::replace(&mut self.has_asked, true) {
            self.cx.as_ref().unwrap().snapshot(&TABLE).await?;
        }
        self.sink.flush(at).await
    }
}

#[tokio::test(start_paused = true)]
async fn catching_up_includes_a_snapshot_that_a_sink_asks_for_at_the_last_moment() {
    let (filled, store) = (Filled::default(), MemoryOffsetStore::new());
    let sink = filled.world.sink("a");
    let run = async |builder: PipelineBuilder| {
        let asking = Asking { sink: sink.clone(), cx: None, has_asked: false };
        let builder = builder.offsets(store.clone()).snapshot_mode(SnapshotMode::Never);
        builder.sink(asking).until_caught_up().spawn().join().await
    };
    run(filled.pipeline()).await.unwrap();
    filled.world.commit(1);
    run(filled.pipeline()).await.unwrap();
    assert_eq!(sorted(sink.rows()), (-ROWS..1).collect::<Vec<_>>());

    filled.world.commit(1);
    let error = run(filled.world.pipeline()).await.unwrap_err();
    assert!(error.to_string().contains("cannot read existing rows"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn the_status_has_a_snapshot_until_its_rows_are_durable() {
    let filled = Filled::default();
    filled.world.stall("a write -2000");
    let pipeline = filled.pipeline().memory_budget(16 << 20).sink(filled.world.sink("a")).spawn();
    settle().await;
    assert_eq!(pipeline.status().changes(), ROWS as u64);
    assert_eq!(pipeline.status().snapshots()[0].table(), "shop.sku");

    filled.world.release();
    settle().await;
    assert!(pipeline.status().snapshots().is_empty());
}
