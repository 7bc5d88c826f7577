//! What a sink that keeps a copy of each table meets. Its copies are read back by verification.

mod database;
mod foreign_keys;
mod random;
mod source;
mod steps;
mod values;

use std::time::Duration;

use cdc_core::{
    MemoryOffsetStore, OffsetStore, Pipeline, PipelineBuilder, Result, Sink, StoreContext,
};

use self::{database::Log, source::ModelSource};
use crate::{lossy_store::LossyStore, require, with_timeout};

const RETRY_FOR: Duration = Duration::from_secs(60);

/// Tests a sink that has a [`Mirror`](cdc_core::Mirror): with key moves, absent columns, tables with
/// no key, every type, every step of a schema change, a new key, cascades, a lost partition and a
/// second owner. Each is replayed too, unless the sink [is exactly once](Sink::prefers_exactly_once).
///
/// `sink` makes it as a new process would. All such sinks write to the same place, which starts empty.
/// `name` starts those of the pipelines and of the tables' namespaces, and has only lower-case
/// letters and underscores.
pub async fn mirror<S: Sink>(name: &str, sink: impl Fn() -> Result<S>) -> Result<()> {
    let (test, again) =
        (MirrorTest::new(name, &sink), MirrorTest::new(&format!("{name}_again"), &sink));
    for (what, step) in steps::STEPS {
        test.source.log.send_modify(step);
        with_timeout(what, test.catch_up()).await?;
        with_timeout(&format!("{what}, replayed"), again.replay(step)).await?;
    }
    with_timeout("values that differ", test.tell_values_apart()).await?;
    with_timeout("a second owner", test.refuse_second_owner()).await
}

/// Tests it with a random history of those changes, which is the same for the same seed. It may fail
/// with transient errors at any moment, so this also suits a sink whose server is made to fail.
pub async fn mirror_history<S: Sink>(
    name: &str,
    seed: u64,
    sink: impl Fn() -> Result<S>,
) -> Result<()> {
    let (test, mut random) = (MirrorTest::new(name, sink), fastrand::Rng::with_seed(seed));
    test.source.log.send_modify(foreign_keys::create);
    for round in 0..6 {
        test.source.log.send_modify(|log| (0..12).for_each(|_| random::write(log, &mut random)));
        if round > 0 && random.u8(..4) == 0 {
            test.builder()?.request_snapshot(["*"]).await?;
        }
        with_timeout(&format!("round {round} of seed {seed}"), test.catch_up()).await?;
    }
    Ok(())
}

struct MirrorTest<F> {
    sink: F,
    source: ModelSource,
    store: MemoryOffsetStore,
}

impl<S: Sink, F: Fn() -> Result<S>> MirrorTest<F> {
    fn new(name: &str, sink: F) -> Self {
        Self { sink, source: ModelSource::new(Log::new(name)), store: MemoryOffsetStore::new() }
    }

    fn name(&self) -> String {
        self.source.log.borrow().namespace.clone()
    }

    fn builder(&self) -> Result<PipelineBuilder> {
        self.builder_from(&self.name(), self.source.clone(), self.store.clone())
    }

    fn builder_from(
        &self,
        name: &str,
        source: ModelSource,
        store: impl OffsetStore,
    ) -> Result<PipelineBuilder> {
        let (pipeline, sink) = (Pipeline::builder(name).source(source), (self.sink)()?);
        Ok(if sink.prefers_exactly_once() { pipeline } else { pipeline.offsets(store) }.sink(sink))
    }

    /// Each of the step's transactions is written, loses its checkpoint, and is written again.
    async fn replay(&self, step: fn(&mut Log)) -> Result<()> {
        let mut whole = self.source.log.borrow().clone();
        let start = whole.entries.len();
        step(&mut whole);
        for entry in whole.entries.into_iter().skip(start) {
            self.source.log.send_modify(|log| log.entries.push(entry));
            if let Some(saved) = self.store.peek(&StoreContext::new(&self.name())).await? {
                let store = LossyStore { store: self.store.clone(), start: saved.summary().into() };
                run(self.builder_from(&self.name(), self.source.clone(), store)?).await?;
            }
            run(self.builder()?).await?;
        }
        self.compare().await
    }

    async fn catch_up(&self) -> Result<()> {
        run(self.builder()?).await?;
        self.compare().await
    }

    async fn compare(&self) -> Result<()> {
        let mut first = None;
        let found = self
            .builder()?
            .verify(["*"], |wrong| _ = first.get_or_insert(wrong.to_string()))
            .await?;
        let problem = first.or(found.skipped().first().cloned());
        let rule = format!(
            "a copy holds what the source does; {}",
            problem.as_deref().unwrap_or_default()
        );
        require(problem.is_none() && found.is_ok(), &rule)
    }

    /// Verification compares what the sink encodes, so it would not see two values become one.
    async fn tell_values_apart(&self) -> Result<()> {
        let mut other = self.source.log.borrow().clone();
        let count = steps::shift_values_unlogged(&mut other);
        let builder =
            self.builder_from(&self.name(), ModelSource::new(other), self.store.clone())?;
        let found = builder.verify([format!("{}.types", self.name())], drop).await?;
        let rule = format!(
            "different values are stored differently; {} of {count} are",
            found.differences()
        );
        require(found.differences() == count, &rule)
    }

    async fn refuse_second_owner(&self) -> Result<()> {
        let mut other = Log::new(&self.name());
        steps::STEPS[0].1(&mut other);
        let builder =
            self.builder_from("another", ModelSource::new(other), MemoryOffsetStore::new())?;
        require(run(builder).await.is_err(), "a second pipeline is refused")?;
        self.compare().await
    }
}

async fn run(builder: PipelineBuilder) -> Result<()> {
    builder.until_caught_up().retry_for(RETRY_FOR).spawn().join().await
}
