//! Checkpoints in ClickHouse, which has no transactions.
//!
//! A pipeline has one row, and each write is an `INSERT … SELECT` of that row under a condition,
//! such as who owns it. All of them [lock](Client::locking) one name, so none falls between another's
//! read and its write. Schemas take turns in two slots, so that the row always names a whole one.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use cdc_core::{
    Checkpoint, Error, Finding, Lease, OffsetStore, Result, StoreContext, Tenure, async_trait,
};
use cdc_wire::offsets::Renewer;
use serde::de::DeserializeOwned;

use super::{
    client::{Client, is_missing_table},
    endpoint::Endpoint,
    inspect::lacks,
    sql::{DURABLE, identifier, list, literal},
    values::write_string,
};

const FORMAT: u32 = 1;
const GRANTS: &str = "SELECT, INSERT, CREATE TABLE";
const LEASE: Duration = Duration::from_secs(5);
const SHORTEST_LEASE: Duration = Duration::from_millis(100);
const LONGEST_LEASE: Duration = Duration::from_secs(3600);

/// Each with its columns, its engine's arguments and its key.
const TABLES: [(&str, &str, &str, &str); 3] = [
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

/// Keeps each pipeline's checkpoint in ClickHouse, so that the process needs no disk.
///
/// A person can read it with `SELECT pipeline, position, saved_at FROM cdc.checkpoints FINAL`.
/// One process at a time owns a pipeline, as long as all of them use the same server.
#[derive(Clone)]
#[must_use]
pub struct ClickHouseOffsetStore {
    client: Client,
    database: String,
    lease: Duration,
    /// How the names of its owners start.
    identity: String,
    /// Those of its owners that have not been dropped. Nothing need wait for the others.
    live: Arc<Mutex<HashSet<String>>>,
}

impl ClickHouseOffsetStore {
    /// Takes a URL as [`ClickHouseSink`](super::ClickHouseSink::new) does. Its tables go in the
    /// URL's database, or else in `cdc`.
    pub fn new(url: &str) -> Result<Self> {
        let endpoint = Endpoint::parse(url)?;
        let database = endpoint.database.clone().unwrap_or_else(|| "cdc".into());
        Ok(Self {
            client: Client::new(endpoint),
            database,
            lease: LEASE,
            identity: format!("process {} ({:016x})", std::process::id(), fastrand::u64(..)),
            live: Arc::default(),
        })
    }

    /// Sets how long an owner may be silent before another process can take over, and so how long
    /// a restart after a crash waits. It is from 100 ms to an hour, and the default is 5 seconds.
    pub fn takeover_after(self, lease: Duration) -> Result<Self> {
        match (SHORTEST_LEASE..=LONGEST_LEASE).contains(&lease) {
            true => Ok(Self { lease, ..self }),
            false => Err(Error::fatal("the time before a takeover must be from 100ms to 1h")),
        }
    }

    fn live(&self) -> MutexGuard<'_, HashSet<String>> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_abandoned(&self, owner: &str) -> bool {
        owner.starts_with(&self.identity) && !self.live().contains(owner)
    }

    fn of(&self, cx: &StoreContext) -> Stored {
        let (database, pipeline) = (identifier(&self.database), literal(cx.pipeline()));
        let writer = self.client.locking(format_args!("{database} {} checkpoint", cx.pipeline()));
        Stored { store: self.clone(), writer, database, pipeline }
    }
}

/// One pipeline's rows. Its names are quoted.
#[derive(Clone)]
struct Stored {
    store: ClickHouseOffsetStore,
    writer: Client,
    database: String,
    pipeline: String,
}

impl Stored {
    fn rows(&self, table: &str) -> String {
        format!("{}.{table} FINAL WHERE pipeline = {}", self.database, self.pipeline)
    }

    /// There are none before the tables are made.
    async fn select<T: DeserializeOwned>(&self, sql: &str) -> Result<Vec<T>> {
        match self.store.client.rows(sql).await {
            Err(error) if is_missing_table(&error) => Ok(Vec::new()),
            rows => rows,
        }
    }

    async fn create(&self) -> Result<()> {
        let Self { writer, database, pipeline, .. } = self;
        writer.create_database(&self.store.database).await?;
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
    async fn owner(&self) -> Result<Option<(String, bool)>> {
        let sql = format!(
            "SELECT format, owner, toBool(owned_until > now64(3)) FROM {}",
            self.rows("checkpoints")
        );
        let row = self.select::<(u32, String, bool)>(&sql).await?.pop();
        row.map(|(format, owner, is_running)| check(format).map(|()| (owner, is_running)))
            .transpose()
    }

    /// Sets columns, if the row meets a condition.
    async fn update(&self, condition: &str, columns: &[(&str, String)]) -> Result<()> {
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
    async fn update_as(&self, owner: &str, columns: &[(&str, String)]) -> Result<bool> {
        self.update(&format!("owner = {}", literal(owner)), columns).await?;
        Ok(self.owner().await?.is_some_and(|(current, _)| current == owner))
    }

    fn renewal(&self) -> (&'static str, String) {
        ("owned_until", format!("addMilliseconds(now64(3), {})", self.store.lease.as_millis()))
    }

    /// With the slot of its schemas.
    async fn load(&self) -> Result<Option<(Checkpoint, u8)>> {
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

    async fn put_request(&self, request: &str, is_done: bool) -> Result<()> {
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

#[async_trait]
impl OffsetStore for ClickHouseOffsetStore {
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        let stored = self.of(cx);
        let owner = format!("{}, lease {:016x}", self.identity, fastrand::u64(..));
        self.live().insert(owner.clone());
        let mut lease = Owned { stored: stored.clone(), owner, schemas: None, renewer: None };
        let (mut has_waited, mut claimed) = (false, Instant::now());
        loop {
            match stored.owner().await? {
                None => stored.create().await?,
                Some((owner, _)) if owner == lease.owner => break,
                Some((owner, true)) if !self.has_abandoned(&owner) => {
                    if !std::mem::replace(&mut has_waited, true) {
                        tracing::info!("another process owns {}; waiting for it", cx.pipeline());
                    }
                    tokio::time::sleep(self.lease.min(LEASE) / 20).await;
                }
                Some((owner, _)) => {
                    let is_free = match self.has_abandoned(&owner) {
                        true => format!("owner = {}", literal(owner)),
                        false => "owned_until <= now64(3)".into(),
                    };
                    let claim = [("owner", literal(&lease.owner)), stored.renewal()];
                    claimed = Instant::now();
                    stored.update(&is_free, &claim).await?;
                }
            }
        }
        let owner = lease.owner.clone();
        lease.renewer = Some(Renewer::start(claimed, self.lease, move || {
            let (stored, owner) = (stored.clone(), owner.clone());
            async move { stored.update_as(&owner, &[stored.renewal()]).await }
        }));
        Ok(Box::new(lease))
    }

    async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        Ok(self.of(cx).load().await?.map(|(checkpoint, _)| checkpoint))
    }

    async fn add_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        let stored = self.of(cx);
        if stored.owner().await?.is_none() {
            stored.create().await?;
        }
        stored.put_request(request, false).await
    }

    async fn requests(&self, cx: &StoreContext) -> Result<Vec<String>> {
        let stored = self.of(cx);
        let sql =
            format!("SELECT request FROM {} AND NOT is_done", stored.rows("checkpoint_requests"));
        Ok(stored.select(&sql).await?.into_iter().map(|(request,)| request).collect())
    }

    async fn remove_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        match self.of(cx).put_request(request, true).await {
            Err(error) if is_missing_table(&error) => Ok(()),
            outcome => outcome,
        }
    }

    async fn save_report(&self, cx: &StoreContext, report: &str) -> Result<()> {
        self.of(cx).update("true", &[("report", literal(report))]).await
    }

    async fn report(&self, cx: &StoreContext) -> Result<Option<String>> {
        let stored = self.of(cx);
        let sql = format!("SELECT report FROM {}", stored.rows("checkpoints"));
        Ok(stored.select(&sql).await?.pop().map(|(report,)| report))
    }

    async fn check(&self, _: &StoreContext) -> Result<Vec<Finding>> {
        for (table, ..) in TABLES {
            if !self.client.may(GRANTS, &format!("{}.{table}", identifier(&self.database))).await? {
                return Ok(vec![lacks(GRANTS, &self.database)]);
            }
        }
        Ok(Vec::new())
    }

    fn fences(&self) -> bool {
        true
    }
}

struct Owned {
    stored: Stored,
    owner: String,
    /// The id and the slot of the saved schemas, once they are known.
    schemas: Option<(String, u8)>,
    renewer: Option<Renewer>,
}

impl Owned {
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
        let Stored { writer, database, pipeline, .. } = &self.stored;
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
impl Lease for Owned {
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

    fn tenure(&self) -> Option<Tenure> {
        self.renewer.as_ref().map(Renewer::tenure)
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

impl Drop for Owned {
    fn drop(&mut self) {
        self.stored.store.live().remove(&self.owner);
    }
}
