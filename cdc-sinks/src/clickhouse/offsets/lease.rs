use cdc_core::{
    Checkpoint, Error, Lease, Result, async_trait,
    offsets::{LeaseDeadline, Renewer},
};

use super::stored::CheckpointRows;
use crate::clickhouse::{sql::literal, values::write_string};

pub(super) struct ClickHouseLease {
    pub(super) stored: CheckpointRows,
    pub(super) owner: String,
    /// The id and the slot of the saved schemas, once they are known.
    pub(super) schemas: Option<(String, u8)>,
    pub(super) renewer: Option<Renewer>,
}

impl ClickHouseLease {
    fn is_ours(&self) -> String {
        format!("owner = {}", literal(&self.owner))
    }

    async fn update(&self, columns: &[(&str, String)]) -> Result<()> {
        match self.stored.update_as(&self.owner, columns).await? {
            true => Ok(()),
            false => Err(Error::transient("another process has taken the pipeline over")),
        }
    }

    async fn write_schemas(&self, slot: u8, schemas: &str) -> Result<()> {
        let CheckpointRows { writer, database, pipeline, .. } = &self.stored;
        let revision = format!(
            "(SELECT max(revision) FROM {} AND {})",
            self.stored.rows("checkpoints"),
            self.is_ours()
        );
        let sql = format!(
            "INSERT INTO {database}.checkpoint_schemas SELECT {pipeline}, {slot}, {revision}, text \
             FROM input('text String') WHERE {revision} > 0 FORMAT RowBinary"
        );
        let mut row = Vec::new();
        write_string(schemas.as_bytes(), &mut row);
        writer.insert(&sql, vec![row]).await
    }
}

#[async_trait]
impl Lease for ClickHouseLease {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        let saved = self.stored.load().await?;
        let schemas = saved.as_ref().map(|(saved, slot)| (saved.schemas_id().into(), *slot));
        self.schemas = Some(schemas.unwrap_or_default());
        Ok(saved.map(|(checkpoint, _)| checkpoint))
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        if self.schemas.is_none() {
            self.load().await?;
        }
        let (id, mut slot) = self.schemas.take().unwrap_or_default();
        if id != checkpoint.schemas_id() {
            slot ^= 1;
            self.write_schemas(slot, checkpoint.schemas()).await?;
        }
        self.update(&[
            ("position", literal(checkpoint.summary())),
            ("saved_at", "now64(3)".into()),
            ("schemas_slot", slot.to_string()),
            ("state", literal(checkpoint.state())),
            self.stored.renewal(),
        ])
        .await?;
        self.schemas = Some((checkpoint.schemas_id().into(), slot));
        Ok(())
    }

    async fn clear(&mut self) -> Result<()> {
        self.schemas = None;
        self.update(&[("position", literal("")), ("state", literal(""))]).await?;
        self.write_schemas(0, "").await?;
        self.write_schemas(1, "").await
    }

    fn deadline(&self) -> Option<LeaseDeadline> {
        self.renewer.as_ref().map(Renewer::deadline)
    }

    async fn close(&mut self) {
        if let Some(renewer) = &mut self.renewer {
            renewer.stop().await;
        }
        let free = [("owner", literal("")), ("owned_until", "toDateTime64(0, 3)".into())];
        // If this fails, the lease runs out by itself.
        let _ = self.stored.update(&self.is_ours(), &free).await;
    }
}

impl Drop for ClickHouseLease {
    fn drop(&mut self) {
        self.stored.store.claimant.abandon(&self.owner);
    }
}
