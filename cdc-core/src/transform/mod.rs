mod copies;
mod plan;
mod shapes;

use async_trait::async_trait;

pub use self::plan::{Plan, PlannedTable};
pub(crate) use self::{
    plan::{needs_vetting, refuse_placeholders, vet},
    shapes::{Reshaping, Shapes},
};
use crate::{Batch, Output, Result};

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
    /// A transform that changes columns rewrites schema changes too, and leaves them in a batch of
    /// their own. [`Event::Restart`](crate::Event::Restart) says that earlier input may repeat.
    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()>;
}

#[async_trait]
impl Transform for Box<dyn Transform> {
    fn plan(&self, plan: &mut Plan) -> Result<()> {
        (**self).plan(plan)
    }

    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()> {
        (**self).apply(batch, out).await
    }
}
