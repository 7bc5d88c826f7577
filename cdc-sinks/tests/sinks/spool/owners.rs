//! A spool in a pipeline that can lose its lease, or move to another machine.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use cdc_core::{offsets::LeaseDeadline, *};
use cdc_sinks::Spool;
use tokio::sync::Semaphore;

use super::{
    fakes::{World, until},
    first_arrivals, upto,
};

/// It grants a lease for each permit, and can end the latest.
struct Fencing {
    store: MemoryOffsetStore,
    permits: Semaphore,
    latest: Mutex<Option<LeaseDeadline>>,
}

struct Fenced(Box<dyn Lease>, LeaseDeadline);

#[async_trait]
impl OffsetStore for Fencing {
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        self.permits.acquire().await.unwrap().forget();
        let deadline = LeaseDeadline::until(Instant::now() + Duration::from_secs(3600));
        *self.latest.lock().unwrap() = Some(deadline.clone());
        Ok(Box::new(Fenced(self.store.acquire(cx).await?, deadline)))
    }

    async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        self.store.peek(cx).await
    }
}

#[async_trait]
impl Lease for Fenced {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        self.0.load().await
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.0.save(checkpoint).await
    }

    async fn clear(&mut self) -> Result<()> {
        self.0.clear().await
    }

    fn deadline(&self) -> Option<LeaseDeadline> {
        Some(self.1.clone())
    }
}

#[tokio::test]
async fn it_delivers_nothing_while_it_is_deposed_and_goes_on_under_the_next_lease() {
    let world = World::new();
    let store = Arc::new(Fencing {
        store: world.store.clone(),
        permits: Semaphore::new(1),
        latest: Mutex::default(),
    });
    world.destination().is_down = true;
    world.commit(&[3]);
    let pipeline = world.pipeline(world.spool()).offsets(store.clone()).spawn();
    until("all is spooled", async || world.acknowledged().await == 1).await;
    let attempts = async || Spool::status(world.folder()).await.unwrap().attempts();
    until("it is retrying", async || attempts().await > 0).await;

    store.latest.lock().unwrap().take().unwrap().end();
    world.destination().is_down = false;
    until("it stands by", async || pipeline.status().state() == State::Standby).await;
    // Longer than its pause between two attempts.
    tokio::time::sleep(retry::Backoff::DEFAULT.delay(attempts().await as u32 + 2)).await;
    assert_eq!(world.rows(), upto(0));

    store.permits.add_permits(1);
    world.commit(&[2]);
    until("all has arrived", async || first_arrivals(world.rows()) == upto(5)).await;
    pipeline.shutdown().await.unwrap();
}

#[tokio::test]
async fn another_machine_takes_over_only_once_the_spool_has_drained() {
    let world = World::new();
    let other = world.on_another_machine();
    world.commit(&[2]);
    world.spool_all().await;
    let without_spool = Pipeline::builder("test")
        .source(world.clone())
        .offsets(world.store.clone())
        .sink(sink_fn(|_| async { Ok(()) }));
    for builder in [other.pipeline(other.spool()), without_spool] {
        let error = builder.spawn().join().await.unwrap_err().to_string();
        let place = world.folder().display().to_string();
        assert!(
            error.contains("has acknowledged wait in spool") && error.contains(&place),
            "{error}"
        );
    }

    world.catch_up(world.spool()).await.unwrap();
    world.commit(&[2]);
    other.catch_up(other.spool()).await.unwrap();
    assert_eq!(world.rows(), upto(4));
}

#[tokio::test]
async fn changes_that_are_given_up_do_not_arrive_after_later_ones() {
    let world = World::new();
    let other = world.on_another_machine();
    world.commit(&[2]);
    world.spool_all().await;
    // This source cannot read tables, so the request is stored as `cdc snapshot` would store it.
    let (cx, request) =
        (StoreContext::new("test"), r#"{"format":2,"nonce":1,"tables":["*"],"sinks":["1"]}"#);
    world.store.add_request(&cx, request).await.unwrap();
    world.commit(&[2]);
    other.catch_up(other.spool()).await.unwrap();

    world.commit(&[1]);
    world.catch_up(world.spool()).await.unwrap();
    assert_eq!(world.rows(), [2, 3, 4]);
}

#[tokio::test]
async fn folders_that_are_swapped_or_left_to_another_sink_lose_nothing() {
    let (first, mut second) = (World::new(), World::new());
    second.store = first.store.clone();
    let both = |one: Spool, other: Spool| first.pipeline(one).sink(other);
    second.destination().is_down = true;
    first.commit(&[2]);
    let pipeline = both(first.spool(), second.spool()).spawn();
    until("the first has them", async || first.rows() == upto(2)).await;
    pipeline.shutdown().await.unwrap();
    second.destination().is_down = false;

    let swapped = both(second.spool(), first.spool()).until_caught_up();
    assert_eq!(swapped.spawn().join().await.unwrap_err().kind(), ErrorKind::Fatal);
    assert_eq!(second.rows(), upto(0));
    // It takes the default name of the sink that is removed.
    first.catch_up(second.spool()).await.unwrap();
    assert_eq!(second.rows(), upto(2));
}
