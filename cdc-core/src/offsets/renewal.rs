use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use super::deadline::LeaseDeadline;
use crate::error::Result;

/// The least that a renewal may take, however short the lease.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(5);

/// Keeps a lease from running out, and its deadline up to date. Dropping it ends the deadline.
#[derive(Debug)]
pub struct Renewer {
    deadline: LeaseDeadline,
    task: JoinSet<()>,
}

impl Renewer {
    /// `claimed` is from before the claim was sent. `renew` says whether the lease is still ours.
    pub fn start<Renewal: Future<Output = Result<bool>> + Send>(
        claimed: Instant,
        lease: Duration,
        renew: impl Fn() -> Renewal + Send + 'static,
    ) -> Self {
        let (deadline, mut task) = (LeaseDeadline::until(claimed + lease), JoinSet::new());
        let kept = deadline.clone();
        task.spawn(async move {
            let mut heard = Instant::now();
            loop {
                tokio::time::sleep(lease / 3).await;
                let sent = Instant::now();
                match tokio::time::timeout(lease.max(SHORTEST_TIMEOUT), renew()).await {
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
        Self { deadline, task }
    }

    /// For [`Lease::deadline`](crate::Lease::deadline).
    pub fn deadline(&self) -> LeaseDeadline {
        self.deadline.clone()
    }

    /// Call it before the lease is given up.
    pub async fn stop(&mut self) {
        self.deadline.end();
        self.task.shutdown().await;
    }
}

impl Drop for Renewer {
    fn drop(&mut self) {
        self.deadline.end();
    }
}
