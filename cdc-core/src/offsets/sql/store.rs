use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::sync::Mutex;

use super::{
    connection::{SqlConnection, SqlSyntax},
    lease::SqlLease,
    tables::StoreTables,
    writer::{CheckpointWriter, deposed},
};
use crate::{
    check::Finding,
    checkpoint::Checkpoint,
    error::Result,
    offsets::{Lease, StoreContext, claimant::Claimant},
};

/// An offset store's workings, less the connection.
#[derive(Clone)]
pub struct SqlStore {
    syntax: Arc<SqlSyntax>,
    connect: Arc<dyn Fn() -> Box<dyn SqlConnection> + Send + Sync>,
    /// For all but a lease's statements.
    shared: Arc<Mutex<Option<Box<dyn SqlConnection>>>>,
    claimant: Claimant,
    /// Those of its leases, by pipeline.
    writers: Arc<Mutex<HashMap<String, Weak<Mutex<CheckpointWriter>>>>>,
}

impl SqlStore {
    /// It connects when it is used.
    pub fn new<D: SqlConnection>(
        syntax: SqlSyntax,
        connect: impl Fn() -> D + Send + Sync + 'static,
    ) -> Self {
        Self {
            syntax: syntax.into(),
            connect: Arc::new(move || Box::new(connect())),
            shared: Arc::default(),
            claimant: Claimant::default(),
            writers: Arc::default(),
        }
    }

    /// Sets how it connects.
    pub fn connecting<D: SqlConnection>(
        self,
        connect: impl Fn() -> D + Send + Sync + 'static,
    ) -> Self {
        Self { connect: Arc::new(move || Box::new(connect())), shared: Arc::default(), ..self }
    }

    /// Sets the length of a lease.
    pub fn takeover_after(self, lease: Duration) -> Result<Self> {
        Ok(Self { claimant: self.claimant.takeover_after(lease)?, ..self })
    }

    fn tables(&self, cx: &StoreContext) -> Result<StoreTables> {
        StoreTables::new(
            self.syntax.clone(),
            cx.pipeline(),
            self.shared.clone(),
            self.connect.clone(),
        )
    }

    /// As [`OffsetStore::acquire`](crate::OffsetStore::acquire).
    pub async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        let lease =
            SqlLease::acquire(self.claimant.clone(), self.tables(cx)?, cx.pipeline()).await?;
        self.writers.lock().await.insert(cx.pipeline().into(), Arc::downgrade(&lease.writer));
        Ok(Box::new(lease))
    }

    /// Saves a checkpoint in a connection's open transaction, and commits that. It fails unless a lease
    /// from this store or from a clone still holds.
    pub async fn commit(
        &self,
        cx: &StoreContext,
        connection: impl SqlConnection,
        checkpoint: &Checkpoint,
    ) -> Result<()> {
        let writer = self.writers.lock().await.get(cx.pipeline()).and_then(Weak::upgrade);
        let shared = Arc::new(Mutex::new(Some(Box::new(connection) as Box<dyn SqlConnection>)));
        let tables = Self { shared, ..self.clone() }.tables(cx)?;
        writer.ok_or_else(deposed)?.lock().await.save(&tables, checkpoint, true).await
    }

    /// As [`OffsetStore::peek`](crate::OffsetStore::peek).
    pub async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        Ok(self.tables(cx)?.load().await?.map(|(checkpoint, _)| checkpoint))
    }

    /// As [`OffsetStore::add_request`](crate::OffsetStore::add_request).
    pub async fn add_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.tables(cx)?.add_request(request).await
    }

    /// As [`OffsetStore::requests`](crate::OffsetStore::requests).
    pub async fn requests(&self, cx: &StoreContext) -> Result<Vec<String>> {
        self.tables(cx)?.requests().await
    }

    /// As [`OffsetStore::remove_request`](crate::OffsetStore::remove_request).
    pub async fn remove_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.tables(cx)?.remove_request(request).await
    }

    /// As [`OffsetStore::save_report`](crate::OffsetStore::save_report).
    pub async fn save_report(&self, cx: &StoreContext, report: &str) -> Result<()> {
        self.tables(cx)?.save_report(report).await
    }

    /// As [`OffsetStore::report`](crate::OffsetStore::report).
    pub async fn report(&self, cx: &StoreContext) -> Result<Option<String>> {
        self.tables(cx)?.report().await
    }

    /// As [`OffsetStore::check`](crate::OffsetStore::check).
    pub async fn check(&self, cx: &StoreContext) -> Result<Vec<Finding>> {
        self.tables(cx)?.check().await
    }
}

opaque_debug!(SqlStore);
