//! For writing a transform.

mod cascades;
mod chain;
mod contract;
mod copies;
mod difference;
mod plan;
mod planner;
mod sink_filter;
mod validate;

use async_trait::async_trait;

pub use self::plan::{Plan, PlannedTable};
pub(crate) use self::{
    chain::Chain,
    difference::PlanChange,
    planner::{Planner, RouteChain, refuse_placeholders},
    validate::Trial,
};
use crate::{
    error::Result,
    model::{Batch, Downstream},
};

/// Rewrites batches on their way from the source to the sinks.
#[async_trait]
pub trait Transform: Send + 'static {
    /// Says what becomes of each captured table, and changes nothing.
    ///
    /// It is asked before the source starts, on a [reload](crate::Reloader), and whenever a table
    /// changes. An error stops the pipeline, or refuses the reload. Where the answer is not the
    /// one that was stored with the checkpoint, the sinks get a schema change.
    fn plan(&self, _plan: &mut Plan) -> Result<()> {
        Ok(())
    }

    /// Sends to `out` whatever `batch` becomes: nothing, itself, or any number of new batches.
    ///
    /// Send all of it before returning, because the checkpoint that follows `batch` then moves on.
    /// A transform that changes columns must [plan](Self::plan) that. It rewrites schema changes
    /// too, and leaves them in a batch of their own. One that passes on part of a transaction must
    /// pass on its commit. [`Event::Restart`](crate::Event::Restart) says that earlier input may repeat.
    ///
    /// Pass an [`Event::Cascade`](crate::Event::Cascade) on as it is. The pipeline rewrites it by the plan.
    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()>;
}

#[async_trait]
impl<T: Transform + ?Sized> Transform for Box<T> {
    fn plan(&self, plan: &mut Plan) -> Result<()> {
        (**self).plan(plan)
    }

    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()> {
        (**self).apply(batch, out).await
    }
}

/// Calls a transform as a pipeline does, and returns what it sends. It is for tests.
pub async fn apply(
    transform: impl Transform,
    batches: impl IntoIterator<Item = Batch>,
) -> Result<Vec<Batch>> {
    struct Collector(Vec<Batch>);

    #[async_trait]
    impl Downstream for Collector {
        async fn send(&mut self, batch: Batch) -> Result<()> {
            self.0.push(batch);
            Ok(())
        }
    }

    let (mut chain, mut sent) =
        (Chain::new(vec![Box::new(transform)], None), Collector(Vec::new()));
    for batch in batches {
        chain.apply(batch, &mut sent).await?;
    }
    Ok(sent.0)
}

/// Where a [`Transform`] sends its batches.
pub struct Output<'a>(&'a mut dyn Downstream);

impl Output<'_> {
    /// Passes a batch on. Waits while the pipeline is full.
    pub async fn send(&mut self, batch: Batch) -> Result<()> {
        self.0.send(batch).await
    }
}

opaque_debug!(Output<'_>);
