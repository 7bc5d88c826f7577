//! Checkpoints in ClickHouse, which has no transactions.
//!
//! A pipeline has one row, and each write is an `INSERT … SELECT` of that row under a condition,
//! such as who owns it. All of them [lock](Client::locking) one name, so none falls between another's
//! read and its write. Schemas take turns in two slots, so that the row always names a whole one.

mod lease;
mod stored;

use std::{
    fmt,
    time::{Duration, Instant},
};

use cdc_core::{
    Checkpoint, CredentialProvider, Finding, Lease, OffsetStore, Result, StoreContext, async_trait,
    offsets::{Claimant, Renewer},
};

use self::{
    lease::ClickHouseLease,
    stored::{CheckpointRows, TABLES},
};
use super::{
    client::{Client, is_missing_table},
    destination::lacks,
    endpoint::Endpoint,
    sql::{identifier, literal},
};

const GRANTS: &str = "SELECT, INSERT, CREATE TABLE";

/// Keeps each pipeline's checkpoint in ClickHouse, so that the process needs no disk.
///
/// A person can read it with `SELECT pipeline, position, saved_at FROM cdc.checkpoints FINAL`.
/// One process at a time owns a pipeline, as long as all of them use the same server.
#[derive(Clone)]
#[must_use]
pub struct ClickHouseOffsetStore {
    client: Client,
    database: String,
    claimant: Claimant,
}

impl fmt::Debug for ClickHouseOffsetStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClickHouseOffsetStore")
            .field("server", &self.client.location())
            .field("database", &self.database)
            .finish_non_exhaustive()
    }
}

impl ClickHouseOffsetStore {
    /// Takes a URL as [`ClickHouseSink`](super::ClickHouseSink::new) does. Its tables go in the
    /// URL's database, or else in `cdc`.
    pub fn new(url: &str) -> Result<Self> {
        let endpoint = Endpoint::parse(url)?;
        let database = endpoint.database.clone().unwrap_or_else(|| "cdc".into());
        Ok(Self { client: Client::new(endpoint), database, claimant: Claimant::default() })
    }

    /// Asks this for the password each minute, and when that is refused.
    pub fn credentials(mut self, provider: impl CredentialProvider) -> Self {
        self.client.set_provider(provider);
        self
    }

    /// Sets how long an owner may be silent before another process can take over, and so how long
    /// a restart after a crash waits. It is from 100 ms to an hour, and the default is 5 seconds.
    pub fn takeover_after(self, lease: Duration) -> Result<Self> {
        Ok(Self { claimant: self.claimant.takeover_after(lease)?, ..self })
    }

    fn of(&self, cx: &StoreContext) -> CheckpointRows {
        let (database, pipeline) = (identifier(&self.database), literal(cx.pipeline()));
        let writer = self.client.locking(format_args!("{database} {} checkpoint", cx.pipeline()));
        CheckpointRows { store: self.clone(), writer, database, pipeline }
    }
}

#[async_trait]
impl OffsetStore for ClickHouseOffsetStore {
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        let stored = self.of(cx);
        let owner = self.claimant.new_owner();
        let mut lease =
            ClickHouseLease { stored: stored.clone(), owner, schemas: None, renewer: None };
        let (mut has_waited, mut claimed) = (false, Instant::now());
        loop {
            match stored.owner().await? {
                None => stored.create().await?,
                Some((owner, _)) if owner == lease.owner => break,
                Some((owner, true)) if !self.claimant.has_abandoned(&owner) => {
                    self.claimant.stand_by(cx.pipeline(), &mut has_waited).await;
                }
                Some((owner, _)) => {
                    let is_free = match self.claimant.has_abandoned(&owner) {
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
        lease.renewer = Some(Renewer::start(claimed, self.claimant.lease(), move || {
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
