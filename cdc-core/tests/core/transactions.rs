//! The stream of whole transactions.

use std::time::Duration;

use cdc_core::*;
use tokio::time::timeout;

use crate::fakes::{World, position_of, settle};

#[tokio::test(start_paused = true)]
async fn each_is_whole_and_only_a_commit_moves_the_checkpoint() {
    let world = World::default();
    [2, 900, 1].into_iter().for_each(|rows| world.commit_sized(rows, 1000));
    let mut stream = world.pipeline().memory_budget(64 << 10).transactions(usize::MAX);
    for (index, rows) in [2, 900, 1].into_iter().enumerate() {
        let transaction = stream.try_next().await.unwrap().unwrap();
        assert_eq!(
            (transaction.changes().count(), position_of(transaction.checkpoint())),
            (rows, index + 1)
        );
        assert!(matches!(transaction.events().next_back(), Some(Event::Commit(_))));
        settle().await;
        assert_eq!(world.saved().await, Some(index));
        stream.commit(&transaction);
    }
    stream.close().await.unwrap();
    assert_eq!(world.saved().await, Some(3));
}

#[tokio::test(start_paused = true)]
async fn one_over_the_limit_is_an_error_and_comes_again() {
    let world = World::default();
    world.commit_sized(900, 1000);
    let mut stream = world.pipeline().transactions(500_000);
    assert!(stream.try_next().await.unwrap_err().to_string().contains("more than 500000 bytes"));
    assert!(stream.try_next().await.unwrap().is_none());
    stream.close().await.unwrap();
    assert_eq!(world.saved().await, Some(0));
}

#[tokio::test(start_paused = true)]
async fn stored_checkpoints_give_each_row_once_through_faults_and_crashes() {
    for seed in 0..40 {
        let (world, mut random) = (World::default(), fastrand::Rng::with_seed(seed));
        for _ in 0..30 {
            if random.u8(..8) == 0 { world.alter() } else { world.commit(random.i64(0..5)) }
        }
        world.chaos(Some(seed));
        let (mut rows, mut stored) = (Vec::new(), None::<String>);
        let resumed =
            |stored: &Option<String>| stored.as_ref().map(|it| it.parse::<Checkpoint>().unwrap());
        while resumed(&stored).is_none_or(|it| position_of(&it) < 30) {
            let pipeline = Pipeline::builder("own").source(world.source());
            let mut stream = pipeline.transactions_after(resumed(&stored), usize::MAX);
            while let Ok(next) = timeout(Duration::from_secs(600), stream.try_next()).await {
                let (transaction, crash) = (next.unwrap().unwrap(), random.u8(..12));
                if transaction.changes().count() == 0 && random.u8(..4) == 0 {
                    continue;
                }
                if crash > 0 {
                    rows.extend(
                        transaction
                            .changes()
                            .map(|it| it.after().unwrap().at(0).unwrap().to_string()),
                    );
                    stored = Some(transaction.checkpoint().to_string());
                }
                if crash <= 1 {
                    break;
                }
                stream.commit(&transaction);
            }
        }
        let distinct = std::collections::HashSet::<_>::from_iter(&rows).len();
        assert_eq!([rows.len(), distinct], [world.rows_before(30) as usize; 2], "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_offset_store_beside_stored_checkpoints_is_refused() {
    let mut stream = World::default().pipeline().transactions_after(None, 1 << 20);
    assert!(
        stream.try_next().await.unwrap_err().to_string().contains("cannot have an offset store")
    );
}
