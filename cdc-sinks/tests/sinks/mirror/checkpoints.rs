//! The checkpoints that the model store commits with its tables.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use cdc_core::{
    Checkpoint, Lease, MemoryOffsetStore, OffsetStore, Result, StoreContext, async_trait,
};

#[derive(Clone, Default)]
pub(super) struct Checkpoints {
    /// The pipeline that has last taken the lease, and each one's checkpoint.
    saved: Arc<Mutex<(String, HashMap<String, Checkpoint>)>>,
    requests: MemoryOffsetStore,
}

impl Checkpoints {
    pub(super) fn commit(&self, at: &Checkpoint) {
        let (owner, saved) = &mut *self.saved.lock().unwrap();
        saved.insert(owner.clone(), at.clone());
    }
}

#[async_trait]
impl OffsetStore for Checkpoints {
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        self.saved.lock().unwrap().0 = cx.pipeline().into();
        Ok(Box::new(self.clone()))
    }

    async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        Ok(self.saved.lock().unwrap().1.get(cx.pipeline()).cloned())
    }

    async fn add_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.requests.add_request(cx, request).await
    }

    async fn requests(&self, cx: &StoreContext) -> Result<Vec<String>> {
        self.requests.requests(cx).await
    }

    async fn remove_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.requests.remove_request(cx, request).await
    }
}

#[async_trait]
impl Lease for Checkpoints {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        let (owner, saved) = &*self.saved.lock().unwrap();
        Ok(saved.get(owner).cloned())
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.commit(checkpoint);
        Ok(())
    }

    async fn clear(&mut self) -> Result<()> {
        unreachable!("no test removes its pipeline")
    }
}
