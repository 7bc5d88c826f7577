//! A store that loses every save past one position, so that the next run replays from there.

use cdc_core::{
    Checkpoint, Lease, MemoryOffsetStore, OffsetStore, Result, StoreContext, async_trait,
};

pub(crate) struct LossyStore {
    pub(crate) store: MemoryOffsetStore,
    /// Saves at this position are kept, since they reserve the run's versions.
    pub(crate) start: String,
}

struct LossyLease(Box<dyn Lease>, String);

#[async_trait]
impl OffsetStore for LossyStore {
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        Ok(Box::new(LossyLease(self.store.acquire(cx).await?, self.start.clone())))
    }

    async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        self.store.peek(cx).await
    }

    async fn add_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.store.add_request(cx, request).await
    }
}

#[async_trait]
impl Lease for LossyLease {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        self.0.load().await
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        if checkpoint.summary() == self.1 { self.0.save(checkpoint).await } else { Ok(()) }
    }

    async fn clear(&mut self) -> Result<()> {
        self.0.clear().await
    }
}
