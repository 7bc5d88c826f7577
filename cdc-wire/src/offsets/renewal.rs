use std::time::{Duration, Instant};

use cdc_core::{Result, Tenure};
use tokio::task::JoinSet;

/// The least that a renewal may take, however short the lease.
const PATIENCE: Duration = Duration::from_secs(5);

/// Keeps a lease from running out, and its tenure up to date. Dropping it ends the tenure.
pub struct Renewer {
    tenure: Tenure,
    task: JoinSet<()>,
}

impl Renewer {
    /// `claimed` is from before the claim was sent. `renew` says whether the lease is still ours.
    pub fn start<Renewal: Future<Output = Result<bool>> + Send>(
        claimed: Instant,
        lease: Duration,
        renew: impl Fn() -> Renewal + Send + 'static,
    ) -> Self {
        let (tenure, mut task) = (Tenure::until(claimed + lease), JoinSet::new());
        let kept = tenure.clone();
        task.spawn(async move {
            let mut heard = Instant::now();
            loop {
                tokio::time::sleep(lease / 3).await;
                let sent = Instant::now();
                match tokio::time::timeout(lease.max(PATIENCE), renew()).await {
                    Ok(Ok(true)) => {
                        kept.extend(sent + lease);
                        heard = sent;
                    }
                    // The next attempt to take the pipeline says why the store does not answer.
                    Ok(Err(_)) | Err(_) if heard.elapsed() < lease => {}
                    _ => return kept.end(),
                }
            }
        });
        Self { tenure, task }
    }

    /// For [`Lease::tenure`](cdc_core::Lease::tenure).
    pub fn tenure(&self) -> Tenure {
        self.tenure.clone()
    }

    /// Call it before the lease is given up.
    pub async fn stop(&mut self) {
        self.tenure.end();
        self.task.shutdown().await;
    }
}

impl Drop for Renewer {
    fn drop(&mut self) {
        self.tenure.end();
    }
}
