//! Where checkpoints are kept, and the leases by which one process owns a pipeline.

mod claimant;
mod deadline;
mod file;
mod memory;
mod renewal;
pub mod sql;

use std::sync::Arc;

use async_trait::async_trait;

pub use self::{
    claimant::Claimant, deadline::LeaseDeadline, file::FileOffsetStore, memory::MemoryOffsetStore,
    renewal::Renewer,
};
use crate::{
    check::Finding,
    checkpoint::Checkpoint,
    error::{Error, Result},
};

/// Keeps one checkpoint for each pipeline name, and lets one process at a time own it.
#[async_trait]
pub trait OffsetStore: Send + Sync + 'static {
    /// Waits until this process owns the pipeline. Dropping the lease gives ownership up.
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>>;

    /// Reads the checkpoint without taking ownership.
    async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>>;

    /// Durably leaves a text for the pipeline's owner, such as a request for a snapshot. Any
    /// process may, and no two texts are the same.
    async fn add_request(&self, _cx: &StoreContext, _request: &str) -> Result<()> {
        Err(Error::fatal("this offset store cannot hold requests"))
    }

    /// Those that have been added and not removed, in any order. The owner asks every second.
    async fn requests(&self, _cx: &StoreContext) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Removes one, if it is still there.
    async fn remove_request(&self, _cx: &StoreContext, _request: &str) -> Result<()> {
        Ok(())
    }

    /// Replaces the text in which the owner says how it is doing, every few seconds. It need not be
    /// durable or fenced. Without it, other processes cannot tell whether the pipeline is running.
    async fn save_report(&self, _cx: &StoreContext, _report: &str) -> Result<()> {
        Ok(())
    }

    /// The last that was saved.
    async fn report(&self, _cx: &StoreContext) -> Result<Option<String>> {
        Ok(None)
    }

    /// Reports what would keep it from saving, beyond what a `peek` shows. It changes nothing.
    async fn check(&self, _cx: &StoreContext) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// Whether it can take ownership from a process that is still alive, whose saves then fail.
    fn fences(&self) -> bool {
        false
    }
}

macro_rules! forward_offset_store {
    ($pointer:ident) => {
        #[async_trait]
        impl<S: OffsetStore + ?Sized> OffsetStore for $pointer<S> {
            async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
                (**self).acquire(cx).await
            }

            async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
                (**self).peek(cx).await
            }

            async fn add_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
                (**self).add_request(cx, request).await
            }

            async fn requests(&self, cx: &StoreContext) -> Result<Vec<String>> {
                (**self).requests(cx).await
            }

            async fn remove_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
                (**self).remove_request(cx, request).await
            }

            async fn save_report(&self, cx: &StoreContext, report: &str) -> Result<()> {
                (**self).save_report(cx, report).await
            }

            async fn report(&self, cx: &StoreContext) -> Result<Option<String>> {
                (**self).report(cx).await
            }

            async fn check(&self, cx: &StoreContext) -> Result<Vec<Finding>> {
                (**self).check(cx).await
            }

            fn fences(&self) -> bool {
                (**self).fences()
            }
        }
    };
}

forward_offset_store!(Arc);
forward_offset_store!(Box);

/// Ownership of one pipeline's checkpoint.
#[async_trait]
pub trait Lease: Send {
    /// Reads the checkpoint, if one was ever saved.
    async fn load(&mut self) -> Result<Option<Checkpoint>>;

    /// Replaces the checkpoint atomically and durably. It fails with a transient error once another
    /// process has taken over, and the pipeline then waits for ownership again.
    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()>;

    /// Removes the checkpoint, if there is one.
    async fn clear(&mut self) -> Result<()>;

    /// For a lease that runs out unless it is renewed. End it when the lease is closed or dropped.
    fn deadline(&self) -> Option<LeaseDeadline> {
        None
    }

    /// Called before an orderly drop, for a store that needs a round trip to give ownership up.
    async fn close(&mut self) {}
}

/// Says whose checkpoint is meant.
#[derive(Clone, Debug)]
pub struct StoreContext {
    pipeline: Arc<str>,
}

impl StoreContext {
    /// The context of the pipeline with this name.
    pub fn new(pipeline: &str) -> Self {
        Self { pipeline: pipeline.into() }
    }

    /// The pipeline's name.
    pub fn pipeline(&self) -> &str {
        &self.pipeline
    }
}
