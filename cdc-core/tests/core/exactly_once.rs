use std::time::Duration;

use cdc_core::*;

use crate::{
    fakes::{World, settle},
    recovery::first_arrivals,
};

fn builder(world: &World) -> PipelineBuilder {
    Pipeline::builder("test").source(world.source())
}

#[tokio::test(start_paused = true)]
async fn the_sink_that_stores_the_checkpoint_flushes_after_the_others_are_durable() {
    let world = World::default();
    let last = world.sink("last");
    let pipeline =
        builder(&world).exactly_once_sink(last.clone()).sink(world.sink("other")).spawn();
    pipeline.ready().await.unwrap();
    world.stall("other durable");
    world.commit(2);
    settle().await;
    assert_eq!((last.rows().len(), last.stored_position()), (0, Some(0)));

    world.release();
    settle().await;
    assert_eq!(
        world.journal(&["other durable 1", "last flush 1", "source confirm 1"]),
        ["other durable 1", "last flush 1", "source confirm 1"]
    );

    world.commit(0);
    settle().await;
    assert_eq!((last.rows(), last.stored_position()), (vec![0, 1], Some(2)));
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_inside_a_transaction_commits_none_of_it() {
    let world = World::default();
    world.commit(1);
    world.commit(10);
    world.stall("source row 5;");
    let sink = world.sink("a");
    let pipeline = builder(&world).exactly_once_sink(sink.clone()).spawn();
    settle().await;
    pipeline.shutdown().await.unwrap();

    world.release();
    builder(&world).exactly_once_sink(sink.clone()).until_caught_up().spawn().join().await.unwrap();
    assert_eq!(sink.rows(), (0..11).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn through_random_faults_and_crashes_it_gets_each_row_once() {
    for seed in 0..150 {
        let (world, mut random) = (World::default(), fastrand::Rng::with_seed(seed));
        (0..40).for_each(|_| world.commit(random.i64(0..8)));
        let (once, other) = (
            world.sink("once"),
            world
                .sink("other")
                .with_policy(Opened::default().flush_after_rows(random.usize(1..20))),
        );
        let builder = || {
            builder(&world).exactly_once_sink(once.clone()).sink(other.clone()).memory_budget(4000)
        };

        world.chaos(Some(seed));
        for _crash in 0..4 {
            let pipeline = builder().spawn();
            tokio::time::sleep(Duration::from_millis(random.u64(..2000))).await;
            if random.bool() {
                let _may_meet_a_fault = pipeline.shutdown().await;
            }
        }
        world.chaos(None);
        builder().until_caught_up().spawn().join().await.unwrap();

        let all: Vec<_> = (0..world.rows_before(40)).collect();
        assert_eq!(
            [once.rows(), first_arrivals(&once), first_arrivals(&other)],
            [all.clone(), all.clone(), all],
            "seed {seed}"
        );
    }
}
