//! A stop ends within seconds, and saves what is durable.

use std::time::Duration;

use cdc_core::*;
use tokio::time::{Instant, sleep};

use crate::fakes::{World, settle};

#[tokio::test(start_paused = true)]
async fn it_delivers_what_is_queued_then_flushes_and_saves() {
    let world = World::default();
    world.stall("a write");
    (0..3).for_each(|_| world.commit(2));
    let sink = world.sink("a").with_policy(Opened::default().flush_after(Duration::MAX));
    let pipeline = world.pipeline().sink(sink.clone()).spawn();
    settle().await;

    let (stopped, ()) = tokio::join!(pipeline.shutdown(), async {
        sleep(Duration::from_secs(1)).await;
        world.release();
    });
    stopped.unwrap();
    assert_eq!((sink.rows().len(), world.saved().await), (6, Some(3)));
    assert_eq!(world.journal(&["a durable", "a close"]), ["a durable 3", "a close"]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_sink_stops_at_the_end_of_a_transaction_and_repeats_nothing() {
    let world = World::default();
    (0..200).for_each(|_| world.commit(3));
    let handled = world.clone();
    let sink = sink_fn(move |_| {
        let world = handled.clone();
        async move {
            sleep(Duration::from_millis(300)).await;
            world.pass("handled".into()).await
        }
    });
    let pipeline = world.pipeline().sink(sink).spawn();
    sleep(Duration::from_secs(10)).await;

    let started = Instant::now();
    pipeline.shutdown().await.unwrap();
    assert_eq!(started.elapsed().as_secs(), 2);
    assert_eq!(world.saved().await.unwrap() * 3, world.journal(&["handled"]).len());
}

#[tokio::test(start_paused = true)]
async fn a_silent_sink_is_given_up_in_any_call() {
    for (call, saved) in
        [("a open", None), ("a write 2", Some(2)), ("a durable 3", Some(2)), ("a close", Some(3))]
    {
        let world = World::default();
        (0..3).for_each(|_| world.commit(1));
        world.stall(call);
        let sink = world.sink("a").with_policy(Opened::default().flush_after_rows(1));
        let pipeline = world.pipeline().sink(sink).spawn();
        sleep(Duration::from_millis(10)).await;

        let started = Instant::now();
        pipeline.shutdown().await.unwrap();
        assert_eq!((started.elapsed().as_secs(), world.saved().await), (5, saved), "{call}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_store_is_an_error() {
    let world = World::default();
    world.commit(1);
    world.stall("store save 1");
    let pipeline = world.pipeline().sink(world.sink("a")).spawn();
    settle().await;
    assert!(pipeline.shutdown().await.unwrap_err().to_string().contains("is not saved"));
}

#[tokio::test(start_paused = true)]
async fn a_deadline_gives_the_sinks_that_much_time_and_no_more() {
    for (seconds, is_drained) in [(1, false), (200, true)] {
        let world = World::default();
        (0..40).for_each(|_| world.commit(1));
        let sink = sink_with(0, async |count: &mut usize, batch: Batch| {
            *count += batch.change_count();
            sleep(Duration::from_secs(if *count == 3 { 30 } else { 1 })).await;
            Ok(())
        });
        let pipeline = world.pipeline().sink(sink).spawn();
        sleep(Duration::from_millis(2500)).await;
        let (started, limit) = (Instant::now(), Duration::from_secs(seconds));
        pipeline.shutdown_within(limit).await.unwrap();
        assert!(started.elapsed() <= limit);
        assert_eq!(world.saved().await > Some(3), is_drained);
    }
}

#[tokio::test(start_paused = true)]
async fn a_deadline_holds_when_the_store_is_silent() {
    let world = World::default();
    world.stall("store save");
    let pipeline = world.pipeline().sink(world.sink("a")).spawn();
    settle().await;
    let (started, limit) = (Instant::now(), Duration::from_secs(1));
    assert!(pipeline.shutdown_within(limit).await.is_err() && pipeline.join().await.is_err());
    assert_eq!(started.elapsed(), limit);
}
