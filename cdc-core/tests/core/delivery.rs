//! Order, flushing, barriers, backpressure and shutdown.

use std::time::Duration;

use cdc_core::{model::Place, *};

use crate::fakes::{TABLE, World, settle};

fn never() -> Opened {
    Opened::default().flush_after(Duration::MAX)
}

#[tokio::test(start_paused = true)]
async fn every_sink_gets_every_change_in_commit_order() {
    let world = World::default();
    [3, 1, 0, 4].into_iter().for_each(|rows| world.commit(rows));
    let (a, b) = (world.sink("a"), world.sink("b"));
    let pipeline = world.pipeline().sink(a.clone()).sink(b.clone()).until_caught_up().spawn();
    pipeline.join().await.unwrap();

    assert_eq!(a.rows(), (0..8).collect::<Vec<_>>());
    assert_eq!(a.received(), b.received());
    assert!(a.received().is_sorted_by(|earlier, later| earlier.version < later.version));
    assert_eq!(world.saved().await, Some(4));
    let status = pipeline.status();
    assert_eq!(
        (status.state(), status.changes(), status.checkpoint().unwrap().summary()),
        (State::Stopped, 8, "4")
    );
}

#[tokio::test(start_paused = true)]
async fn it_is_ready_only_once_the_start_is_saved() {
    let world = World::default();
    world.stall("store save");
    let pipeline = world.pipeline().sink(world.sink("a")).spawn();
    assert!(tokio::time::timeout(Duration::from_secs(60), pipeline.ready()).await.is_err());
    assert_eq!(pipeline.status().state(), State::Starting);

    world.release();
    pipeline.ready().await.unwrap();
    assert_eq!((world.saved().await, pipeline.status().state()), (Some(0), State::Running));
}

#[tokio::test(start_paused = true)]
async fn the_source_is_confirmed_after_the_save_which_is_after_every_sink_is_durable() {
    let world = World::default();
    world.stall("b durable");
    world.commit(1);
    let _pipeline = world.pipeline().sink(world.sink("a")).sink(world.sink("b")).spawn();
    settle().await;
    world.release();
    settle().await;

    let order = world.journal(&["a durable", "b durable", "store save 1", "source confirm 1"]);
    assert_eq!(order, ["a durable 1", "b durable 1", "store save 1", "source confirm 1"]);
}

#[tokio::test(start_paused = true)]
async fn writes_go_on_while_up_to_four_flushes_await_confirmation() {
    let world = World::default();
    world.stall("a durable");
    (0..10).for_each(|_| world.commit(1));
    let _pipeline =
        world.pipeline().sink(world.sink("a").with_policy(never().flush_after_rows(1))).spawn();
    settle().await;

    assert_eq!(world.journal(&["a flush"]), ["a flush 1", "a flush 2", "a flush 3", "a flush 4"]);
    assert_eq!(world.saved().await, Some(0));
}

#[tokio::test(start_paused = true)]
async fn each_sink_is_flushed_by_its_own_policy_and_only_between_transactions() {
    let world = World::default();
    [(1, 0), (5, 0), (1, 60_000), (1, 60_000), (1, 0)]
        .into_iter()
        .for_each(|(rows, size)| world.commit_sized(rows, size));
    let _pipeline = world
        .pipeline()
        .sink(world.sink("rows").with_policy(never().flush_after_rows(3)))
        .sink(world.sink("bytes").with_policy(never().flush_after_bytes(100_000)))
        .sink(world.sink("delay").with_policy(never().flush_after(Duration::from_secs(40))))
        .spawn();
    settle().await;
    assert_eq!(world.journal(&["rows flush"]), ["rows flush 2", "rows flush 5"]);
    assert_eq!(world.journal(&["bytes flush"]), ["bytes flush 4"]);
    assert_eq!((world.journal(&["delay flush"]).len(), world.saved().await), (0, Some(0)));

    settle().await;
    assert_eq!(world.journal(&["delay flush"]), ["delay flush 5"]);
    assert_eq!(world.saved().await, Some(4));
}

#[tokio::test(start_paused = true)]
async fn the_checkpoint_moves_with_no_flush_while_nothing_is_captured() {
    let world = World::default();
    (0..3).for_each(|_| world.commit(0));
    let _pipeline = world.pipeline().sink(world.sink("a").with_policy(never())).spawn();
    settle().await;
    assert_eq!(world.saved().await, Some(3));
    assert_eq!(world.journal(&["a "]), ["a open"]);
}

#[tokio::test(start_paused = true)]
async fn a_schema_change_has_a_checkpoint_on_each_side() {
    let world = World::default();
    world.commit(1);
    world.alter();
    world.commit(1);
    let _pipeline = world.pipeline().sink(world.sink("a").with_policy(never())).spawn();
    settle().await;

    assert_eq!(
        world.journal(&["a write", "a schema", "a durable", "store save"]),
        [
            "store save 0",
            "a write 0",
            "a durable 1",
            "store save 1",
            "a schema",
            "a durable 2",
            "store save 2",
            "a write 1"
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_schema_change_inside_a_transaction_is_refused() {
    struct Careless;

    #[async_trait]
    impl Source for Careless {
        async fn run(&mut self, cx: &SourceContext) -> Result<()> {
            cx.advance(Batch::default(), Position::new("0", "0", String::new())).await?;
            let mut builder = BatchBuilder::new();
            builder.begin("1", DateTime::from_unix_micros(0), [])?;
            builder.schema_change(SchemaChange::drop(TABLE.clone()), Place::new(0))?;
            cx.send(builder.finish()).await
        }
    }

    let world = World::default();
    let error =
        world.pipeline_from(Careless).sink(world.sink("a")).spawn().join().await.unwrap_err();
    assert!(error.to_string().contains("between two positions"), "{error}");
    assert!(world.journal(&["a schema"]).is_empty());
}

#[tokio::test(start_paused = true)]
async fn thousands_of_two_megabyte_rows_stay_inside_the_budget_while_one_sink_stalls() {
    const BUDGET: usize = 16 << 20;
    let world = World::default();
    world.commit_sized(2000, 2_000_000);
    world.stall("slow write");
    let (slow, fast) = (world.sink("slow"), world.sink("fast"));
    let pipeline = world
        .pipeline()
        .sink(slow.clone())
        .sink(fast)
        .memory_budget(BUDGET)
        .until_caught_up()
        .spawn();
    settle().await;

    // One more is in the hands of the source, which waits to send it.
    let read = world.journal(&["source row"]).len();
    assert!((4..=BUDGET / 2_000_000 + 1).contains(&read), "the source read {read} rows");
    assert!((BUDGET / 2..=BUDGET).contains(&pipeline.status().queued_bytes()));

    world.release();
    pipeline.join().await.unwrap();
    assert_eq!((slow.rows().len(), pipeline.status().queued_bytes()), (2000, 0));
}

#[tokio::test(start_paused = true)]
async fn a_row_larger_than_the_budget_still_gets_through() {
    let world = World::default();
    world.commit_sized(3, 100_000);
    let sink = world.sink("a");
    world
        .pipeline()
        .sink(sink.clone())
        .memory_budget(1000)
        .until_caught_up()
        .spawn()
        .join()
        .await
        .unwrap();
    assert_eq!(sink.rows(), [0, 1, 2]);
}

#[tokio::test]
async fn a_mistake_in_the_description_is_named() {
    let world = World::default();
    let plain = || sink_fn(|_| async { Ok(()) });
    let cases = [
        (Pipeline::builder("test").sink(plain()), "no source"),
        (world.pipeline(), "no sink"),
        (world.pipeline().source(world.source()).sink(plain()), "two sources"),
        (Pipeline::builder("").source(world.source()).sink(plain()), "name is empty"),
        (world.pipeline().exactly_once_sink(world.sink("a")), "cannot have another"),
        (
            Pipeline::builder("test").source(world.source()).exactly_once_sink(plain()),
            "cannot store checkpoints",
        ),
        (
            world.pipeline().exactly_once_sink(world.sink("a")).exactly_once_sink(world.sink("b")),
            "only one",
        ),
    ];
    for (builder, expected) in cases {
        let error = builder.spawn().ready().await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    let error = world.pipeline().sink(plain()).stream().await.err().unwrap();
    assert!(error.to_string().contains("cannot have sinks"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_warning_on_every_row_is_counted_but_logged_once_a_minute() {
    struct Complainer(Warnings);

    #[async_trait]
    impl Sink for Complainer {
        async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
            self.0 = cx.warnings().clone();
            Ok(Opened::default())
        }

        async fn write(&mut self, batch: Batch) -> Result<()> {
            batch.changes().for_each(|_| self.0.raise("rounded", "a value was rounded"));
            Ok(())
        }

        async fn flush(&mut self, _at: &Checkpoint) -> Result<Flushed> {
            Ok(Flushed::done())
        }
    }

    let log = tempfile::NamedTempFile::new().unwrap();
    let _logging = tracing::subscriber::set_default(
        tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish(),
    );
    let logged =
        || std::fs::read_to_string(log.path()).unwrap().matches("a value was rounded").count();
    let world = World::default();
    let pipeline = world.pipeline().sink(Complainer(Warnings::default())).spawn();
    for expected in [1, 1, 2] {
        world.commit(1000);
        settle().await;
        assert_eq!(logged(), expected);
    }
    assert_eq!(pipeline.status().warnings()["rounded"], 3000);
}

#[tokio::test(start_paused = true)]
async fn new_schemas_count_against_the_budget() {
    struct Redefining(World);

    #[async_trait]
    impl Source for Redefining {
        async fn run(&mut self, cx: &SourceContext) -> Result<()> {
            for number in 0..100 {
                let cursor = number.to_string();
                cx.advance(Batch::default(), Position::new(&cursor, &cursor, "x".repeat(10_000)))
                    .await?;
                self.0.pass(format!("sent {number}")).await?;
            }
            Ok(())
        }
    }

    let world = World::default();
    let _unread = world
        .pipeline_from(Redefining(world.clone()))
        .memory_budget(100_000)
        .stream()
        .await
        .unwrap();
    settle().await;
    assert!((5..15).contains(&world.journal(&["sent"]).len()));
}
