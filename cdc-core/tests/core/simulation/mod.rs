//! Whole pipelines, with faulty sources, sinks and stores, on a virtual clock.
//!
//! The fakes assert the guarantees as the pipeline calls them, and the driver what must hold at the
//! end. `cargo simulate` also seeds Tokio's own choices, so that a seed always gives the same history.

mod sink;
mod source;
mod store;
mod world;

use std::{collections::BTreeMap, time::Duration};

use cdc_core::{Pipeline, SnapshotMode, State};
use tokio::time::{sleep, timeout};

use self::{
    sink::SimulatedSink,
    source::SimulatedSource,
    store::SimulatedStore,
    world::{BUDGET, Entry, Process, World},
};

/// Virtual time in which a pipeline with no faults does anything.
const AMPLE: Duration = Duration::from_secs(120);

struct Driver {
    world: World,
    mode: SnapshotMode,
    /// Where there are two, one stands by or has been deposed.
    running: Vec<Pipeline>,
    has_purged: bool,
}

impl Driver {
    fn spawn(&self, until_caught_up: bool) -> Pipeline {
        let process = Process::new(&self.world);
        let mut builder = Pipeline::builder("simulated")
            .source(SimulatedSource(process.clone()))
            .snapshot_mode(self.mode)
            .memory_budget(BUDGET);
        let (count, is_exact) = self.world.with(|it| (it.sinks.len(), it.is_exactly_once));
        for index in 0..count {
            let route = SimulatedSink::new(process.clone(), index).into_route();
            builder =
                builder.route(if is_exact && index == 0 { route.exactly_once() } else { route });
        }
        builder = if is_exact { builder } else { builder.offsets(SimulatedStore(process)) };
        if until_caught_up { builder.until_caught_up().spawn() } else { builder.spawn() }
    }

    /// One recovery path: no transient error ends a pipeline.
    fn assert_alive(&self) {
        for status in self.running.iter().map(Pipeline::status) {
            assert!(
                !matches!(status.state(), State::Failed | State::Stopped),
                "{:?}",
                status.last_error()
            );
        }
    }

    async fn act(&mut self) {
        let (action, pause) = self.world.with(|it| (it.random.u8(..22), it.random.u64(..400)));
        let victim = self.world.with(|it| it.random.usize(..self.running.len()));
        match action {
            0..10 => self.world.commit_rows(),
            10 => self.world.append(Entry::AddColumn),
            11 => self.world.append(Entry::Uncaptured),
            12 | 13 => {
                self.world.count("crashes");
                self.running[victim] = self.spawn(false);
            }
            14 => {
                // A fault during the stop is its outcome, and like a crash.
                let _ =
                    timeout(AMPLE, self.running[victim].shutdown()).await.expect("a stop hangs");
                self.running[victim] = self.spawn(false);
            }
            15 if self.running.len() == 1 => self.running.push(self.spawn(false)),
            15 | 16 => self.world.expire_lease(),
            17 => self.world.stall_a_sink(),
            18 => {
                self.world.with(|it| it.sinks.iter_mut().for_each(|sink| sink.may_read = true));
                let _ = self.running[victim].snapshot(["*"]).await;
            }
            19 => {
                let sink = self.world.with(|it| it.random.usize(..it.sinks.len()));
                self.world.with(|it| it.sinks[sink].may_read = true);
                self.world.count("snapshots for one sink");
                let _ = self.running[victim].snapshot_for([sink.to_string()], ["*"]).await;
            }
            20 if self.mode != SnapshotMode::Never => self.add_sink().await,
            _ if self.mode == SnapshotMode::WhenNeeded && !self.has_purged => {
                self.has_purged = true;
                self.world.purge();
            }
            _ => {}
        }
        sleep(Duration::from_millis(pause)).await;
        self.assert_alive();
    }

    async fn add_sink(&mut self) {
        self.running.clear();
        // Their tasks end when they are next polled.
        sleep(Duration::from_millis(1)).await;
        self.world.add_sink();
        self.running.push(self.spawn(false));
    }

    async fn catch_up(&self) -> cdc_core::Result<()> {
        timeout(AMPLE, self.spawn(true).join()).await.expect("it does not catch up")
    }

    async fn run(mut self) {
        self.running.push(self.spawn(false));
        for _ in 0..24 {
            self.act().await;
        }
        self.world.with(|it| it.fault_rate = 0);
        let is_done =
            |it: &mut world::State| it.saved_at().is_some_and(|at| at.index == it.log.len());
        for _ in 0..AMPLE.as_secs() {
            if self.world.with(is_done) {
                break;
            }
            sleep(Duration::from_secs(1)).await;
        }
        self.assert_alive();
        assert!(self.world.with(is_done), "it does not recover by itself");
        self.running.clear();
        self.catch_up().await.unwrap();
        self.world.with(|it| it.assert_converged(self.mode != SnapshotMode::Never));
        self.meet_a_fatal_error().await;
    }

    /// Continuity is proved, and decode or stop: neither is passed over.
    async fn meet_a_fatal_error(&self) {
        self.world.commit_rows();
        let (is_gap, end) = self.world.with(|it| (it.random.bool(), it.log.len()));
        let (expected, last) = if is_gap && self.mode != SnapshotMode::WhenNeeded {
            self.world.purge();
            ("the log is purged", end - 1)
        } else {
            self.world.append(Entry::Undecodable);
            self.world.commit_rows();
            ("it cannot be decoded", end)
        };
        assert!(self.catch_up().await.unwrap_err().to_string().contains(expected));
        assert_eq!(self.world.with(|it| it.saved_at().unwrap().index), last);
    }
}

/// Returns a digest of the history, and how often each kind of thing happened in it.
fn simulate(seed: u64) -> (u64, BTreeMap<&'static str, u64>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    #[cfg(tokio_unstable)]
    runtime.rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_le_bytes()));
    // For the jitter of the pipeline's retries.
    fastrand::seed(seed);
    let world = World::new(seed);
    let modes = [SnapshotMode::Initial, SnapshotMode::WhenNeeded, SnapshotMode::Never];
    let driver = Driver {
        world: world.clone(),
        mode: modes[seed as usize % 3],
        running: Vec::new(),
        has_purged: false,
    };
    let run = || runtime.enable_time().start_paused(true).build().unwrap().block_on(driver.run());
    let has_passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).is_ok();
    world.with(|it| {
        // A task that panics as its pipeline is dropped is seen by nothing else.
        assert!(
            has_passed && !it.has_panicked,
            "seed {seed} fails, after:\n{}",
            it.history.join("\n")
        );
        (it.digest(), std::mem::take(&mut it.counts))
    })
}

#[test]
#[cfg_attr(not(tokio_unstable), ignore = "`cargo simulate` runs it")]
fn every_guarantee_holds_in_seeded_histories() {
    let number = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (first, count) = (number("CDC_TEST_SEED", 0), number("CDC_TEST_HISTORIES", 2000));
    let mut totals = BTreeMap::<_, u64>::new();
    for (name, times) in (first..first + count).flat_map(|seed| simulate(seed).1) {
        *totals.entry(name).or_default() += times;
    }
    println!("{count} histories: {totals:?}");
    let kinds = [
        "crashes",
        "faults",
        "takeovers",
        "fenced saves",
        "full queues",
        "barriers",
        "replays",
        "lost logs",
        "sweeps",
        "added sinks",
        "snapshots for one sink",
        "split batches",
    ];
    assert!(count < 1000 || kinds.iter().all(|kind| totals.contains_key(kind)), "{totals:?}");
}

#[test]
#[cfg_attr(not(tokio_unstable), ignore = "`cargo simulate` runs it")]
fn a_seed_gives_one_history() {
    (0..200).for_each(|seed| assert_eq!(simulate(seed), simulate(seed), "seed {seed}"));
    assert_ne!(simulate(0).0, simulate(3).0);
}
