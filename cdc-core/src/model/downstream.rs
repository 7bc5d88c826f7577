use async_trait::async_trait;

use super::batch::Batch;
use crate::error::Result;

/// The later stages of a pipeline, as an earlier one sees them.
#[async_trait]
pub(crate) trait Downstream: Send {
    /// Waits while the pipeline is full.
    async fn send(&mut self, batch: Batch) -> Result<()>;
}
