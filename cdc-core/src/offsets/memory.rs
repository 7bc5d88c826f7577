use std::{collections::HashMap, sync::Arc};

use async_trait::async_trait;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::{Lease, OffsetStore, StoreContext};
use crate::{checkpoint::Checkpoint, error::Result};

/// Keeps checkpoints for as long as the process lives. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct MemoryOffsetStore(Arc<Mutex<HashMap<String, Slot>>>);

#[derive(Clone, Debug, Default)]
struct Slot {
    ownership: Arc<Mutex<()>>,
    checkpoint: Arc<Mutex<Option<Checkpoint>>>,
    requests: Arc<Mutex<Vec<String>>>,
    report: Arc<Mutex<Option<String>>>,
}

impl MemoryOffsetStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn holding(pipeline: &str, checkpoint: Option<Checkpoint>) -> Self {
        let slot = Slot { checkpoint: Arc::new(checkpoint.into()), ..Slot::default() };
        Self(Arc::new(HashMap::from([(pipeline.into(), slot)]).into()))
    }

    async fn slot(&self, cx: &StoreContext) -> Slot {
        self.0.lock().await.entry(cx.pipeline().into()).or_default().clone()
    }
}

#[async_trait]
impl OffsetStore for MemoryOffsetStore {
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        let Slot { ownership, checkpoint, .. } = self.slot(cx).await;
        Ok(Box::new(MemoryLease { _ownership: ownership.lock_owned().await, checkpoint }))
    }

    async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        Ok(self.slot(cx).await.checkpoint.lock().await.clone())
    }

    async fn add_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.slot(cx).await.requests.lock().await.push(request.into());
        Ok(())
    }

    async fn requests(&self, cx: &StoreContext) -> Result<Vec<String>> {
        Ok(self.slot(cx).await.requests.lock().await.clone())
    }

    async fn remove_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.slot(cx).await.requests.lock().await.retain(|other| other != request);
        Ok(())
    }

    async fn save_report(&self, cx: &StoreContext, report: &str) -> Result<()> {
        *self.slot(cx).await.report.lock().await = Some(report.into());
        Ok(())
    }

    async fn report(&self, cx: &StoreContext) -> Result<Option<String>> {
        Ok(self.slot(cx).await.report.lock().await.clone())
    }
}

struct MemoryLease {
    _ownership: OwnedMutexGuard<()>,
    checkpoint: Arc<Mutex<Option<Checkpoint>>>,
}

#[async_trait]
impl Lease for MemoryLease {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        Ok(self.checkpoint.lock().await.clone())
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        *self.checkpoint.lock().await = Some(checkpoint.clone());
        Ok(())
    }

    async fn clear(&mut self) -> Result<()> {
        *self.checkpoint.lock().await = None;
        Ok(())
    }
}
