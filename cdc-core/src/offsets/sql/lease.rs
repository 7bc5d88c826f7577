use std::{sync::Arc, time::Instant};

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::{
    tables::{Ownership, StoreTables, literal},
    writer::CheckpointWriter,
};
use crate::{
    checkpoint::Checkpoint,
    error::Result,
    offsets::{Lease, claimant::Claimant, deadline::LeaseDeadline, renewal::Renewer},
};

pub(super) struct SqlLease {
    claimant: Claimant,
    tables: StoreTables,
    owner: String,
    pub(super) writer: Arc<Mutex<CheckpointWriter>>,
    renewer: Option<Renewer>,
}

impl SqlLease {
    pub(super) async fn acquire(
        claimant: Claimant,
        tables: StoreTables,
        pipeline: &str,
    ) -> Result<Self> {
        let owner = claimant.new_owner();
        let (tables, renewer) = (tables.apart(), None);
        let mut lease = Self { claimant, tables, owner, writer: Arc::default(), renewer };
        let (turn, claimed) = lease.claim(pipeline).await?;
        *lease.writer.lock().await = CheckpointWriter::new(lease.owner.clone(), turn);

        // It has a connection of its own, so that a long save does not cost the lease.
        let parts = (lease.tables.apart(), lease.renewal(), lease.owner.clone());
        lease.renewer = Some(Renewer::start(claimed, lease.claimant.lease(), move || {
            let (tables, renewal, owner) = parts.clone();
            async move { tables.update_as(&owner, &renewal).await }
        }));
        Ok(lease)
    }

    /// Returns its turn, and a time from before its lease began.
    async fn claim(&self, pipeline: &str) -> Result<(u64, Instant)> {
        let Self { claimant, tables, .. } = self;
        let (mut has_waited, mut sent) = (false, Instant::now());
        loop {
            match tables.ownership().await? {
                None => tables.create_row().await?,
                Some(Ownership { owner, turn, .. }) if owner == self.owner => {
                    return Ok((turn, sent));
                }
                Some(Ownership { owner, is_running: true, .. })
                    if !claimant.has_abandoned(&owner) =>
                {
                    claimant.stand_by(pipeline, &mut has_waited).await;
                }
                Some(Ownership { owner, .. }) => {
                    let is_free = match claimant.has_abandoned(&owner) {
                        true => format!("owner = {}", literal(&owner)),
                        false => format!("owned_until <= {}", (tables.syntax.in_micros)(0)),
                    };
                    let claim = format!("{}, turn = turn + 1, {}", self.is_ours(), self.renewal());
                    sent = Instant::now();
                    tables.update(&claim, &is_free).await?;
                }
            }
        }
    }

    fn is_ours(&self) -> String {
        format!("owner = {}", literal(&self.owner))
    }

    fn renewal(&self) -> String {
        format!(
            "owned_until = {}",
            (self.tables.syntax.in_micros)(self.claimant.lease().as_micros())
        )
    }
}

#[async_trait]
impl Lease for SqlLease {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        // This waits for a sink's commit whose answer was lost, since that has the row locked.
        self.tables.update("turn = turn", &self.is_ours()).await?;
        self.writer.lock().await.load(&self.tables).await
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.writer.lock().await.save(&self.tables, checkpoint, false).await
    }

    async fn clear(&mut self) -> Result<()> {
        self.writer.lock().await.clear(&self.tables).await
    }

    fn deadline(&self) -> Option<LeaseDeadline> {
        self.renewer.as_ref().map(Renewer::deadline)
    }

    async fn close(&mut self) {
        if let Some(renewer) = &mut self.renewer {
            renewer.stop().await;
        }
        let free = format!("owner = '', owned_until = {}", (self.tables.syntax.in_micros)(0));
        // If this fails, the lease runs out by itself.
        let _ = self.tables.update(&free, &self.is_ours()).await;
    }
}

impl Drop for SqlLease {
    fn drop(&mut self) {
        self.claimant.abandon(&self.owner);
    }
}
