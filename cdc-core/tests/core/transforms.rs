use std::sync::{Arc, Mutex};

use cdc_core::*;

use crate::fakes::{World, row_ids};

/// Drops each row whose id is a multiple of its number, and adds that number to the others' label.
struct DropMultiples(i64);

#[async_trait]
impl Transform for DropMultiples {
    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()> {
        let mut builder = BatchBuilder::new();
        for (change, _) in batch.changes().zip(row_ids(&batch)).filter(|(_, id)| id % self.0 != 0) {
            builder.copy(Event::Change(change))?;
            builder.label(&format!("{}/{}", change.label().unwrap_or_default(), self.0))?;
        }
        let mut commits = batch.events().filter(|it| matches!(it, Event::Commit(_)));
        commits.try_for_each(|commit| builder.copy(commit))?;
        out.send(builder.finish()).await
    }
}

struct Repeat(usize);

#[async_trait]
impl Transform for Repeat {
    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()> {
        for _ in 0..self.0 {
            out.send(batch.clone()).await?;
        }
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn transforms_run_in_order_and_the_checkpoint_passes_what_they_drop() {
    let world = World::default();
    (0..7).for_each(|_| world.commit(1));
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = seen.clone();
    let sink = sink_fn(move |batch| {
        record.lock().unwrap().extend(
            batch
                .changes()
                .map(|change| format!("{} {}", change.meta().id(), change.label().unwrap())),
        );
        async { Ok(()) }
    });
    world
        .pipeline()
        .transform(DropMultiples(2))
        .transform(DropMultiples(3))
        .sink(sink)
        .until_caught_up()
        .spawn()
        .join()
        .await
        .unwrap();

    assert_eq!(*seen.lock().unwrap(), ["1-0 /2/3", "5-0 /2/3"]);
    assert_eq!(world.saved().await, Some(7));
}

#[tokio::test(start_paused = true)]
async fn a_transform_that_multiplies_its_input_is_held_back_and_so_is_the_checkpoint() {
    let world = World::default();
    world.commit_sized(1, 10_000);
    world.stall("a write");
    let sink = world.sink("a").with_policy(Opened::default().flush_after_rows(1));
    let pipeline = world
        .pipeline()
        .transform(Repeat(1000))
        .sink(sink.clone())
        .memory_budget(100_000)
        .until_caught_up()
        .spawn();
    crate::fakes::settle().await;
    assert!((1..=10).contains(&pipeline.status().changes()));

    world.release();
    pipeline.join().await.unwrap();
    assert_eq!(
        (sink.rows().len(), world.journal(&["a flush"])),
        (1000, vec!["a flush 1".to_string()])
    );
    assert!(sink.received().is_sorted_by(|earlier, later| earlier.version < later.version));
}

/// Passes on the row changes alone.
struct DropCommits;

#[async_trait]
impl Transform for DropCommits {
    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()> {
        let mut builder = BatchBuilder::new();
        batch.changes().try_for_each(|change| builder.copy(Event::Change(change)))?;
        out.send(builder.finish()).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_transform_that_drops_a_commit_is_named() {
    let world = World::default();
    world.commit(2);
    let builder =
        world.pipeline().transform(Repeat(1)).transform(DropCommits).sink(world.sink("a"));
    let error = builder.spawn().join().await.unwrap_err();
    assert!(
        error.to_string().starts_with("transform 2: it passes on a transaction's events, and not"),
        "{error}"
    );
    assert_eq!(world.saved().await, Some(0));
}
