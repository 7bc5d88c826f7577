use futures::TryStreamExt;
use std::time::Duration;

use cdc_core::*;
use futures::FutureExt;

use crate::fakes::{World, row_ids, settle};

async fn next(stream: &mut ChangeStream) -> Batch {
    tokio::time::timeout(Duration::from_secs(60), stream.try_next())
        .await
        .expect("no batch came")
        .unwrap()
        .unwrap()
}

async fn remaining_rows(world: &World) -> Vec<i64> {
    let stream = world.pipeline().until_caught_up().stream().await.unwrap();
    stream.try_collect::<Vec<_>>().await.unwrap().iter().flat_map(row_ids).collect()
}

#[tokio::test(start_paused = true)]
async fn only_a_commit_moves_the_checkpoint_and_it_covers_all_before() {
    let world = World::default();
    (0..4).for_each(|_| world.commit(1));
    let mut stream = world.pipeline().stream().await.unwrap();
    let batches = [next(&mut stream).await, next(&mut stream).await, next(&mut stream).await];
    drop(next(&mut stream).await);
    settle().await;
    assert_eq!(world.saved().await, Some(0));

    stream.commit(&batches[1]);
    stream.commit(&batches[0]);
    settle().await;
    assert_eq!(world.saved().await, Some(2));

    stream.commit(&batches[2]);
    stream.close().await.unwrap();
    assert_eq!(remaining_rows(&world).await, [3]);
    assert_eq!(remaining_rows(&world).await, [3], "reading and dropping acknowledged it");
}

#[tokio::test(start_paused = true)]
async fn a_commit_inside_a_transaction_stops_at_its_start() {
    let world = World::default();
    world.commit(1);
    world.commit(3);
    let mut stream = world.pipeline().stream().await.unwrap();
    let (_, part) = (next(&mut stream).await, next(&mut stream).await);
    stream.commit(&part);
    stream.close().await.unwrap();
    assert_eq!(remaining_rows(&world).await, [1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_commit_after_the_end_is_saved_by_close() {
    let world = World::default();
    world.commit(2);
    world.commit(0);
    let mut stream = world.pipeline().until_caught_up().stream().await.unwrap();
    let batches: Vec<_> = (&mut stream).try_collect().await.unwrap();
    stream.commit(batches.last().unwrap());
    stream.close().await.unwrap();
    assert_eq!(world.saved().await, Some(2));
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_poll_loses_nothing() {
    let world = World::default();
    let (mut stream, mut rows) = (world.pipeline().stream().await.unwrap(), Vec::new());
    for _ in 0..50 {
        world.commit(1);
        assert!(stream.try_next().now_or_never().is_none());
        rows.extend(row_ids(&next(&mut stream).await));
    }
    assert_eq!(rows, (0..50).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn a_transient_error_shows_as_a_restart_and_an_older_batch_then_commits_nothing() {
    let world = World::default();
    (0..3).for_each(|_| world.commit(1));
    world.fail_once("source row 2", Error::transient("cut"));
    let mut stream = world.pipeline().stream().await.unwrap();
    let (first, second) = (next(&mut stream).await, next(&mut stream).await);
    stream.commit(&first);

    assert!(matches!(next(&mut stream).await.events().collect::<Vec<_>>()[..], [Event::Restart]));
    assert_eq!(row_ids(&next(&mut stream).await), [1]);
    stream.commit(&second);
    stream.close().await.unwrap();
    assert_eq!(world.saved().await, Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_fatal_error_is_the_last_item() {
    let world = World::default();
    (0..2).for_each(|_| world.commit(1));
    world.fail_once("source row 1", Error::fatal("bad row"));
    let mut stream = world.pipeline().stream().await.unwrap();
    let batch = next(&mut stream).await;
    stream.commit(&batch);
    assert_eq!(stream.try_next().await.unwrap_err().to_string(), "bad row");
    assert!(stream.try_next().await.unwrap().is_none());
    assert_eq!(world.saved().await, Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_schema_change_is_a_barrier_for_a_prompt_committer_and_does_not_block_a_lazy_one() {
    for (commits, saved_at_each_batch) in [(true, [0, 1, 2]), (false, [0, 0, 0])] {
        let world = World::default();
        world.commit(1);
        world.alter();
        world.commit(1);
        let mut stream = world.pipeline().stream().await.unwrap();
        for expected in saved_at_each_batch {
            let batch = next(&mut stream).await;
            assert_eq!(world.saved().await, Some(expected));
            if commits {
                stream.commit(&batch);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_of_another_streams_batch_is_an_error() {
    let worlds = [World::default(), World::default()];
    worlds.iter().for_each(|world| world.commit(1));
    let foreign = next(&mut worlds[1].pipeline().stream().await.unwrap()).await;

    let mut stream = worlds[0].pipeline().stream().await.unwrap();
    next(&mut stream).await;
    stream.commit(&foreign);
    assert!(stream.try_next().await.unwrap_err().to_string().contains("did not yield it"));
    assert!(stream.try_next().await.unwrap().is_none());
    stream.close().await.unwrap();

    let mut stream = worlds[0].pipeline().stream().await.unwrap();
    stream.commit(&Batch::default());
    assert!(stream.close().await.unwrap_err().to_string().contains("did not yield it"));
    assert_eq!(remaining_rows(&worlds[0]).await, [0]);
}
