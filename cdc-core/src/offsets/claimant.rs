use std::{
    collections::HashSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use crate::error::{Error, Result};

const LEASE: Duration = Duration::from_secs(5);
const SHORTEST_LEASE: Duration = Duration::from_millis(100);
const LONGEST_LEASE: Duration = Duration::from_secs(3600);

/// The owners that one store and its clones claim pipelines as, and the length of their leases.
#[derive(Clone, Debug)]
pub struct Claimant {
    lease: Duration,
    /// How the names of its owners start.
    identity: String,
    /// Those of its owners that have not been dropped. Nothing need wait for the others.
    live: Arc<Mutex<HashSet<String>>>,
}

impl Default for Claimant {
    fn default() -> Self {
        let identity = format!("process {} ({:016x})", std::process::id(), fastrand::u64(..));
        Self { lease: LEASE, identity, live: Arc::default() }
    }
}

impl Claimant {
    /// Sets the length of a lease.
    pub fn takeover_after(self, lease: Duration) -> Result<Self> {
        match (SHORTEST_LEASE..=LONGEST_LEASE).contains(&lease) {
            true => Ok(Self { lease, ..self }),
            false => Err(Error::fatal("the time before a takeover must be from 100ms to 1h")),
        }
    }

    /// The length of a lease.
    pub fn lease(&self) -> Duration {
        self.lease
    }

    /// The name of a new owner.
    pub fn new_owner(&self) -> String {
        let owner = format!("{}, lease {:016x}", self.identity, fastrand::u64(..));
        self.live().insert(owner.clone());
        owner
    }

    /// Says that an owner will write no more.
    pub fn abandon(&self, owner: &str) {
        self.live().remove(owner);
    }

    /// Whether that has been said of it, so that its lease need not run out.
    pub fn has_abandoned(&self, owner: &str) -> bool {
        owner.starts_with(&self.identity) && !self.live().contains(owner)
    }

    /// Waits until the next look at a pipeline that another process owns.
    pub async fn stand_by(&self, pipeline: &str, has_waited: &mut bool) {
        if !std::mem::replace(has_waited, true) {
            tracing::info!("another process owns {pipeline}; waiting for it");
        }
        tokio::time::sleep(self.lease.min(LEASE) / 20).await;
    }

    fn live(&self) -> MutexGuard<'_, HashSet<String>> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
