use async_trait::async_trait;

use crate::{Batch, Output, Result};

/// Rewrites batches on their way from the source to the sinks.
#[async_trait]
pub trait Transform: Send + 'static {
    /// Sends to `out` whatever `batch` becomes: nothing, itself, or any number of new batches.
    ///
    /// Send all of it before returning, because the checkpoint that follows `batch` then moves on.
    /// A transform that changes columns rewrites schema changes too, and leaves them in a batch of
    /// their own. [`Event::Restart`](crate::Event::Restart) says that earlier input may repeat.
    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()>;
}
