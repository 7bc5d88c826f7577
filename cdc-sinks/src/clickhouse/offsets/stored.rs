use cdc_core::{Checkpoint, Error, Result};
use serde::de::DeserializeOwned;

use super::ClickHouseOffsetStore;
use crate::clickhouse::{
    client::{Client, is_missing_table},
    sql::{DURABLE, list, literal},
};

const FORMAT: u32 = 1;

/// Each with its columns, its engine's arguments and its key.
pub(super) const TABLES: [(&str, &str, &str, &str); 3] = [
    (
        "checkpoints",
        "position String, saved_at DateTime64(3, 'UTC'), owner String, \
         owned_until DateTime64(3, 'UTC'), format UInt32, revision UInt64, schemas_slot UInt8, \
         state String, report String",
        "revision",
        "pipeline",
    ),
    (
        "checkpoint_schemas",
        "slot UInt8, revision UInt64, schemas String",
        "revision",
        "pipeline, slot",
    ),
    ("checkpoint_requests", "request String, is_done UInt8", "is_done", "pipeline, request"),
];

/// One pipeline's rows. Its names are quoted.
#[derive(Clone)]
pub(super) struct CheckpointRows {
    pub(super) store: ClickHouseOffsetStore,
    pub(super) writer: Client,
    pub(super) database: String,
    pub(super) pipeline: String,
}

impl CheckpointRows {
    pub(super) fn rows(&self, table: &str) -> String {
        format!("{}.{table} FINAL WHERE pipeline = {}", self.database, self.pipeline)
    }

    /// There are none before the tables are made.
    pub(super) async fn select<T: DeserializeOwned>(&self, sql: &str) -> Result<Vec<T>> {
        match self.store.client.rows(sql).await {
            Err(error) if is_missing_table(&error) => Ok(Vec::new()),
            rows => rows,
        }
    }

    pub(super) async fn create(&self) -> Result<()> {
        let Self { writer, database, pipeline, .. } = self;
        writer.create_database(&self.store.database, "").await?;
        for (name, columns, arguments, key) in TABLES {
            let sql = format!(
                "CREATE TABLE IF NOT EXISTS {database}.{name} (pipeline String, {columns}) \
                 ENGINE = ReplacingMergeTree({arguments}) ORDER BY ({key}) SETTINGS {DURABLE}"
            );
            writer.execute(&sql).await?;
        }
        // Its revision is 0, so it gives way to any row that is there.
        let first = format!("SELECT {pipeline}, {FORMAT}");
        writer
            .execute(&format!("INSERT INTO {database}.checkpoints (pipeline, format) {first}"))
            .await
    }

    /// The owner, and whether its lease is still running.
    pub(super) async fn owner(&self) -> Result<Option<(String, bool)>> {
        let sql = format!(
            "SELECT format, owner, toBool(owned_until > now64(3)) FROM {}",
            self.rows("checkpoints")
        );
        let row = self.select::<(u32, String, bool)>(&sql).await?.pop();
        row.map(|(format, owner, is_running)| check(format).map(|()| (owner, is_running)))
            .transpose()
    }

    /// Sets columns, if the row meets a condition.
    pub(super) async fn update(&self, condition: &str, columns: &[(&str, String)]) -> Result<()> {
        let columns = list(columns.iter().map(|(name, value)| format!("{value} AS {name}")));
        let sql = format!(
            "INSERT INTO {}.checkpoints SELECT * REPLACE (revision + 1 AS revision, {columns}) \
             FROM (SELECT * FROM {} AND ({condition}))",
            self.database,
            self.rows("checkpoints")
        );
        self.writer.execute(&sql).await
    }

    /// Returns whether that is the owner. Ownership never comes back, so if it holds afterwards, it
    /// held for the write.
    pub(super) async fn update_as(&self, owner: &str, columns: &[(&str, String)]) -> Result<bool> {
        self.update(&format!("owner = {}", literal(owner)), columns).await?;
        Ok(self.owner().await?.is_some_and(|(current, _)| current == owner))
    }

    pub(super) fn renewal(&self) -> (&'static str, String) {
        (
            "owned_until",
            format!("addMilliseconds(now64(3), {})", self.store.claimant.lease().as_millis()),
        )
    }

    /// With the slot of its schemas.
    pub(super) async fn load(&self) -> Result<Option<(Checkpoint, u8)>> {
        let row = format!("SELECT format, state, schemas_slot FROM {}", self.rows("checkpoints"));
        let mut unmatched = None;
        loop {
            let saved = self.select::<(u32, String, u8)>(&row).await?.pop();
            let Some((format, state, slot)) = saved.filter(|(_, state, _)| !state.is_empty())
            else {
                return Ok(None);
            };
            check(format)?;
            let sql = format!(
                "SELECT schemas FROM {} AND slot = {slot}",
                self.rows("checkpoint_schemas")
            );
            let (schemas,) = self.select::<(String,)>(&sql).await?.pop().unwrap_or_default();
            match Checkpoint::restore(&state, schemas) {
                // The owner may have saved twice between the two queries.
                Err(_) if unmatched.as_ref() != Some(&state) => unmatched = Some(state),
                checkpoint => return checkpoint.map(|checkpoint| Some((checkpoint, slot))),
            }
        }
    }

    pub(super) async fn put_request(&self, request: &str, is_done: bool) -> Result<()> {
        let Self { database, pipeline, .. } = self;
        let row = format!("{pipeline}, {}, {}", literal(request), u8::from(is_done));
        self.writer
            .execute(&format!("INSERT INTO {database}.checkpoint_requests SELECT {row}"))
            .await
    }
}

fn check(format: u32) -> Result<()> {
    if format == FORMAT {
        return Ok(());
    }
    Err(Error::fatal(format!(
        "the offset store has format {format}, and this release reads {FORMAT}"
    ))
    .with_hint("run the release that wrote it, or a later one"))
}
