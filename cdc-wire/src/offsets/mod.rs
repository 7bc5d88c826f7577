//! Checkpoints in a SQL database.
//!
//! A pipeline has one row, which names its owner and when that lease runs out by the server's clock.
//! Each write is one statement under a condition on the owner. So no transaction is ever open, and a
//! process that freezes holds no lock that would keep its successor out.
//!
//! Schemas are too large for one statement. They go in parts, under a revision that the row points to
//! only once they are whole. Each owner's revisions are above those of all owners before it, and it
//! deletes only lower ones, so a deposed owner cannot take its successor's.

mod claimant;
mod lease;
mod renewal;
mod tables;

use std::{sync::Arc, time::Duration};

use cdc_core::{Checkpoint, Finding, Lease, Result, StoreContext, async_trait};

pub use self::{claimant::Claimant, renewal::Renewer};
use self::{lease::Owned, tables::Tables};

/// Sources never capture these, in any database or schema.
pub const STORE_TABLES: [&str; 3] =
    ["*.cdc_checkpoints", "*.cdc_checkpoint_schemas", "*.cdc_checkpoint_requests"];

/// A connection, which is opened when it is needed, and again after an error.
#[async_trait]
pub trait Database: Send + 'static {
    /// Runs one statement. NULL is the empty text. There is no answer if a table is missing.
    async fn query(&mut self, sql: &str) -> Result<Option<Vec<Vec<String>>>>;
}

/// What differs from one server's SQL to another's.
pub struct Syntax {
    /// Where the tables are, quoted.
    pub namespace: String,
    /// Makes the namespace, if it is missing.
    pub create_namespace: String,
    /// Finds a row if the namespace is there, since making it needs more privileges.
    pub find_namespace: String,
    /// The type of a name in a key, whose comparison is exact.
    pub name_type: &'static str,
    /// That of a long text.
    pub text_type: &'static str,
    /// That of an instant.
    pub time_type: &'static str,
    /// What follows a table's columns.
    pub table_options: &'static str,
    /// What follows an insert, to make it skip a row that is there.
    pub unless_present: &'static str,
    /// The server's clock, so many microseconds from now.
    pub in_micros: fn(u128) -> String,
}

/// An offset store's workings, less the connection.
#[derive(Clone)]
pub struct SqlStore {
    syntax: Arc<Syntax>,
    connect: Arc<dyn Fn() -> Box<dyn Database> + Send + Sync>,
    /// For all but a lease's statements.
    shared: Arc<tokio::sync::Mutex<Option<Box<dyn Database>>>>,
    claimant: Claimant,
}

impl SqlStore {
    /// It connects when it is used.
    pub fn new<D: Database>(
        syntax: Syntax,
        connect: impl Fn() -> D + Send + Sync + 'static,
    ) -> Self {
        Self {
            syntax: syntax.into(),
            connect: Arc::new(move || Box::new(connect())),
            shared: Arc::default(),
            claimant: Claimant::default(),
        }
    }

    /// Sets the length of a lease.
    pub fn takeover_after(self, lease: Duration) -> Result<Self> {
        Ok(Self { claimant: self.claimant.takeover_after(lease)?, ..self })
    }

    fn tables(&self, cx: &StoreContext) -> Result<Tables> {
        Tables::new(self.syntax.clone(), cx.pipeline(), self.shared.clone(), self.connect.clone())
    }

    /// As [`OffsetStore::acquire`](cdc_core::OffsetStore::acquire).
    pub async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        Ok(Box::new(Owned::acquire(self.clone(), self.tables(cx)?, cx.pipeline()).await?))
    }

    /// As [`OffsetStore::peek`](cdc_core::OffsetStore::peek).
    pub async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        Ok(self.tables(cx)?.load().await?.map(|(checkpoint, _)| checkpoint))
    }

    /// As [`OffsetStore::add_request`](cdc_core::OffsetStore::add_request).
    pub async fn add_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.tables(cx)?.add_request(request).await
    }

    /// As [`OffsetStore::requests`](cdc_core::OffsetStore::requests).
    pub async fn requests(&self, cx: &StoreContext) -> Result<Vec<String>> {
        self.tables(cx)?.requests().await
    }

    /// As [`OffsetStore::remove_request`](cdc_core::OffsetStore::remove_request).
    pub async fn remove_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.tables(cx)?.remove_request(request).await
    }

    /// As [`OffsetStore::save_report`](cdc_core::OffsetStore::save_report).
    pub async fn save_report(&self, cx: &StoreContext, report: &str) -> Result<()> {
        self.tables(cx)?.save_report(report).await
    }

    /// As [`OffsetStore::report`](cdc_core::OffsetStore::report).
    pub async fn report(&self, cx: &StoreContext) -> Result<Option<String>> {
        self.tables(cx)?.report().await
    }

    /// As [`OffsetStore::check`](cdc_core::OffsetStore::check).
    pub async fn check(&self, cx: &StoreContext) -> Result<Vec<Finding>> {
        self.tables(cx)?.check().await
    }
}
