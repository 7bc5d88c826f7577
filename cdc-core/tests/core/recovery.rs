//! Crashes and errors.

use std::{collections::HashMap, time::Duration};

use cdc_core::*;
use tokio::time::Instant;

use crate::fakes::{FakeSink, World, settle};

/// The rows in the order of their first arrival, after checking their ids and versions.
pub(crate) fn first_arrivals(sink: &FakeSink) -> Vec<i64> {
    let received = sink.received();
    assert!(received.is_sorted_by(|earlier, later| earlier.version < later.version));
    let mut rows_by_id = HashMap::new();
    let firsts = received.into_iter().filter(|change| {
        rows_by_id
            .insert(change.id.clone(), change.row)
            .inspect(|row| assert_eq!(*row, change.row))
            .is_none()
    });
    firsts.map(|change| change.row).collect()
}

#[tokio::test(start_paused = true)]
async fn a_crash_while_one_sink_has_rows_queued_leaves_the_checkpoint_before_them() {
    let world = World::default();
    let (fast, slow) = (world.sink("fast"), world.sink("slow"));
    let pipeline = world.pipeline().sink(fast.clone()).sink(slow.clone()).spawn();
    world.commit(2);
    settle().await;
    world.stall("slow write");
    (0..3).for_each(|_| world.commit(2));
    settle().await;
    drop(pipeline);
    settle().await;
    assert_eq!((fast.rows().len(), slow.rows().len(), world.saved().await), (8, 2, Some(1)));

    world.release();
    world
        .pipeline()
        .sink(fast.clone())
        .sink(slow.clone())
        .until_caught_up()
        .spawn()
        .join()
        .await
        .unwrap();
    assert_eq!(slow.rows(), (0..8).collect::<Vec<_>>());
    assert_eq!((fast.rows().len(), first_arrivals(&fast)), (14, slow.rows()));
    assert_eq!(world.journal(&["slow restart"]).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_stop_halfway_through_a_transaction_replays_all_of_it() {
    let world = World::default();
    world.commit(1);
    world.commit(100);
    world.stall("source row 50;");
    let sink = world.sink("a");
    let pipeline = world.pipeline().sink(sink.clone()).spawn();
    settle().await;
    pipeline.shutdown().await.unwrap();
    assert_eq!((sink.rows().len(), world.saved().await), (50, Some(1)));

    world.release();
    world.pipeline().sink(sink.clone()).until_caught_up().spawn().join().await.unwrap();
    assert_eq!(sink.rows()[50..], (1..101).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn a_transient_error_anywhere_reopens_every_part_and_loses_nothing() {
    for place in [
        "source connect",
        "source row 3",
        "a open",
        "a write 3",
        "a flush",
        "a durable",
        "store acquire",
        "store save 0",
        "store save 3",
    ] {
        let world = World::default();
        (0..3).for_each(|_| world.commit(2));
        world.fail_once(place, Error::transient("injected"));
        let (a, b) = (world.sink("a"), world.sink("b"));
        let pipeline = world.pipeline().sink(a.clone()).sink(b.clone()).until_caught_up().spawn();
        pipeline.join().await.unwrap();

        for sink in [a, b] {
            assert_eq!(first_arrivals(&sink), (0..6).collect::<Vec<_>>(), "{place}");
        }
        let status = pipeline.status();
        assert_eq!((status.retries(), world.saved().await), (1, Some(3)), "{place}");
        assert!(status.last_error().unwrap().to_string().ends_with("injected"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_fatal_source_error_comes_after_everything_before_it_is_saved() {
    let world = World::default();
    (0..3).for_each(|_| world.commit(1));
    world.fail_once("source row 2", Error::fatal("bad row").with_hint("fix it"));
    let sink = world.sink("a");
    let pipeline = world.pipeline().sink(sink.clone()).spawn();

    assert_eq!(pipeline.join().await.unwrap_err().hint(), Some("fix it"));
    assert_eq!((sink.rows(), world.saved().await), (vec![0, 1], Some(2)));
    assert_eq!((pipeline.status().state(), pipeline.status().retries()), (State::Failed, 0));
}

#[tokio::test(start_paused = true)]
async fn a_sink_that_fails_or_panics_stops_the_pipeline_and_is_named() {
    let world = World::default();
    world.commit(1);
    let refuses = sink_fn(|batch| async move {
        if batch.change_count() > 0 { Err(Error::fatal("refused")) } else { Ok(()) }
    });
    let error =
        world.pipeline().sink(world.sink("a")).sink(refuses).spawn().join().await.unwrap_err();
    assert_eq!(error.to_string(), "sink 2: refused");

    let error = world
        .pipeline()
        .sink(sink_fn(|_| async { panic!("a bug") }))
        .spawn()
        .join()
        .await
        .unwrap_err();
    assert!(error.kind() == ErrorKind::Fatal && error.to_string().contains("a bug"), "{error}");
    assert_eq!(world.saved().await, Some(0));
}

#[tokio::test(start_paused = true)]
async fn it_backs_off_and_retries_for_ever_unless_given_a_limit() {
    let world = World::default();
    (0..2000).for_each(|_| world.fail_once("source connect", Error::transient("down")));
    let pipeline = world.pipeline().sink(world.sink("a")).spawn();
    tokio::time::sleep(Duration::from_secs(3601)).await;
    assert_eq!(pipeline.status().state(), State::Retrying);
    assert!((400..440).contains(&pipeline.status().retries()));
    pipeline.shutdown().await.unwrap();

    let started = Instant::now();
    let limited = world.pipeline().sink(world.sink("a")).retry_for(Duration::from_secs(25)).spawn();
    assert_eq!(limited.join().await.unwrap_err().to_string(), "gave up after 25s: down");
    assert_eq!(started.elapsed().as_secs(), 25);
}

#[tokio::test(start_paused = true)]
async fn through_random_faults_and_crashes_the_checkpoint_never_passes_a_sink() {
    let mut retries = 0;
    for seed in 0..150 {
        let (world, mut random) = (World::default(), fastrand::Rng::with_seed(seed));
        for _ in 0..40 {
            if random.u8(..10) == 0 { world.alter() } else { world.commit(random.i64(0..5)) }
        }
        let sinks = ["a", "b"].map(|name| {
            let policy = Opened::default().flush_after_rows(random.usize(1..20));
            world
                .sink(name)
                .with_policy(policy.flush_after(Duration::from_millis(random.u64(..500))))
        });
        let builder =
            || world.pipeline().sink(sinks[0].clone()).sink(sinks[1].clone()).memory_budget(8000);

        world.chaos(Some(seed));
        for _crash in 0..4 {
            let pipeline = builder().spawn();
            for _ in 0..random.u32(..100) {
                tokio::time::sleep(Duration::from_millis(20)).await;
                let checkpointed = world.rows_before(world.saved().await.unwrap_or(0));
                assert!(
                    sinks.iter().all(|sink| first_arrivals(sink).len() as i64 >= checkpointed),
                    "seed {seed}"
                );
            }
            retries += pipeline.status().retries();
        }
        world.chaos(None);
        builder().until_caught_up().spawn().join().await.unwrap();
        for sink in &sinks {
            assert_eq!(
                first_arrivals(sink),
                (0..world.rows_before(40)).collect::<Vec<_>>(),
                "seed {seed}"
            );
        }
    }
    assert!(retries > 300, "only {retries} faults were injected");
}

/// Says that the log is lost, after as many commits as the pipeline beside it takes in meanwhile.
struct SlowCheck(World, usize);

#[async_trait]
impl Source for SlowCheck {
    async fn run(&mut self, _cx: &SourceContext) -> Result<()> {
        Err(Error::fatal("it is only checked"))
    }

    async fn check(&mut self, _cx: &AdminContext) -> Result<Vec<Finding>> {
        (0..self.1).for_each(|_| self.0.commit(1));
        settle().await;
        Ok(vec![Finding::if_fatal(Error::lost_log("gone").with_hint("start again"))?])
    }
}

#[tokio::test(start_paused = true)]
async fn a_log_that_a_running_pipeline_lets_go_of_during_a_check_is_not_lost() {
    let world = World::default();
    let running = world.pipeline().sink(world.sink("a")).spawn();
    running.ready().await.unwrap();
    for (commits, findings) in [(0, 1), (1, 0)] {
        let check = world.pipeline_from(SlowCheck(world.clone(), commits)).check();
        assert_eq!(check.await.unwrap().len(), findings);
    }
}

#[tokio::test(start_paused = true)]
async fn what_was_durable_is_saved_when_a_sink_fails_between_two_saves() {
    let world = World::default();
    (0..20).for_each(|_| world.commit(1));
    world.fail_once("write 4", Error::transient("it is full"));
    // A real store takes a while.
    world.stall("store save 4");
    let places = world.clone();
    let sink = sink_fn(move |batch| {
        let world = places.clone();
        async move {
            tokio::time::sleep(Duration::from_millis(1)).await;
            world.pass(format!("write {}", crate::fakes::row_ids(&batch)[0])).await
        }
    });
    let pipeline = world.pipeline().sink(sink).retry_for(Duration::ZERO).spawn();
    tokio::time::sleep(Duration::from_millis(100)).await;
    world.release();
    assert!(pipeline.join().await.unwrap_err().to_string().ends_with("it is full"));
    assert_eq!(world.saved().await, Some(4));
}
