use std::time::Instant;

use async_trait::async_trait;

use super::tables::{Ownership, StoreTables, literal};
use crate::{
    checkpoint::Checkpoint,
    error::{Error, Result},
    offsets::{Lease, claimant::Claimant, deadline::LeaseDeadline, renewal::Renewer},
};

/// A revision is the owner's turn, and below that a count of its own.
const COUNT_BITS: u32 = 32;

pub(super) struct SqlLease {
    claimant: Claimant,
    tables: StoreTables,
    owner: String,
    next_revision: u64,
    /// The id and the revision of the saved schemas, once they are known.
    schemas: Option<(String, u64)>,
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
        let mut lease = Self { claimant, tables, owner, next_revision: 0, schemas: None, renewer };
        let (turn, claimed) = lease.claim(pipeline).await?;
        lease.next_revision = turn << COUNT_BITS;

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

    async fn update(&self, (position, state): (&str, &str), revision: u64) -> Result<()> {
        let settings = format!(
            "position = {}, state = {}, revision = {revision}, saved_at = {}",
            literal(position),
            literal(state),
            (self.tables.syntax.in_micros)(0)
        );
        match self.tables.update_as(&self.owner, &settings).await? {
            true => Ok(()),
            false => Err(Error::transient("another process has taken the pipeline over")),
        }
    }

    fn new_revision(&mut self) -> u64 {
        self.next_revision += 1;
        self.next_revision
    }
}

#[async_trait]
impl Lease for SqlLease {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        let saved = self.tables.load().await?;
        self.schemas = saved.as_ref().map(|(it, revision)| (it.schemas_id().into(), *revision));
        Ok(saved.map(|(checkpoint, _)| checkpoint))
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let kept = self.schemas.take().filter(|(id, _)| id == checkpoint.schemas_id());
        let revision = kept.as_ref().map_or_else(|| self.new_revision(), |(_, revision)| *revision);
        if kept.is_none() {
            self.tables.put_schemas(revision, checkpoint.schemas()).await?;
        }
        self.update((checkpoint.summary(), &checkpoint.state()), revision).await?;
        if kept.is_none() {
            self.tables.delete_schemas_before(revision).await?;
        }
        self.schemas = Some((checkpoint.schemas_id().into(), revision));
        Ok(())
    }

    async fn clear(&mut self) -> Result<()> {
        self.schemas = None;
        let revision = self.new_revision();
        self.update(("", ""), revision).await?;
        self.tables.delete_schemas_before(revision).await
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
