//! Saves checkpoints as one owner, on any connection.

use super::tables::{StoreTables, literal};
use crate::{
    checkpoint::Checkpoint,
    error::{Error, Result},
};

/// A revision is the owner's turn, and below that a count of its own.
const COUNT_BITS: u32 = 32;

#[derive(Default)]
pub(super) struct CheckpointWriter {
    owner: String,
    next_revision: u64,
    /// The id and the revision of the saved schemas, once they are known.
    schemas: Option<(String, u64)>,
}

pub(super) fn deposed() -> Error {
    Error::transient("another process has taken the pipeline over")
}

impl CheckpointWriter {
    pub(super) fn new(owner: String, turn: u64) -> Self {
        Self { owner, next_revision: turn << COUNT_BITS, schemas: None }
    }

    pub(super) async fn load(&mut self, tables: &StoreTables) -> Result<Option<Checkpoint>> {
        let saved = tables.load().await?;
        self.schemas = saved.as_ref().map(|(it, revision)| (it.schemas_id().into(), *revision));
        Ok(saved.map(|(checkpoint, _)| checkpoint))
    }

    /// With `commits`, the connection is in a transaction, which this ends.
    pub(super) async fn save(
        &mut self,
        tables: &StoreTables,
        checkpoint: &Checkpoint,
        commits: bool,
    ) -> Result<()> {
        let kept = self.schemas.take().filter(|(id, _)| id == checkpoint.schemas_id());
        let revision = kept.as_ref().map_or_else(|| self.new_revision(), |(_, revision)| *revision);
        if kept.is_none() {
            tables.put_schemas(revision, checkpoint.schemas()).await?;
        }
        self.update(tables, (checkpoint.summary(), &checkpoint.state()), revision).await?;
        if kept.is_none() {
            tables.delete_schemas_before(revision).await?;
        }
        if commits {
            tables.execute("COMMIT").await?;
        }
        self.schemas = Some((checkpoint.schemas_id().into(), revision));
        Ok(())
    }

    pub(super) async fn clear(&mut self, tables: &StoreTables) -> Result<()> {
        self.schemas = None;
        let revision = self.new_revision();
        self.update(tables, ("", ""), revision).await?;
        tables.delete_schemas_before(revision).await
    }

    async fn update(
        &self,
        tables: &StoreTables,
        (position, state): (&str, &str),
        revision: u64,
    ) -> Result<()> {
        let settings = format!(
            "position = {}, state = {}, revision = {revision}, saved_at = {}",
            literal(position),
            literal(state),
            (tables.syntax.in_micros)(0)
        );
        tables.update_as(&self.owner, &settings).await?.then_some(()).ok_or_else(deposed)
    }

    fn new_revision(&mut self) -> u64 {
        self.next_revision += 1;
        self.next_revision
    }
}
