//! A mirror in Postgres.

mod ddl;
mod definition;
mod link;
mod merge;
mod read;
mod records;
mod rows;
mod shape;
mod store;
mod sweep;
mod text;
mod types;

use std::time::Duration;

use cdc_core::{CredentialProvider, Result};
use cdc_postgres::PostgresOffsetStore;

use self::store::Store;
use crate::mirror::{MirrorSink, delegate_sink};

/// Keeps a copy of each table in Postgres: `shop.orders` goes to the table `orders` in the schema `shop`.
///
/// As the only sink of a pipeline with no offset store it is exactly once, and a reader sees only whole
/// transactions of the source.
///
/// ```no_run
/// # async fn copy(source: impl cdc_core::Source) -> cdc_core::Result<()> {
/// let sink = cdc_sinks::PostgresSink::new("postgres://cdc:secret@127.0.0.1/reports")?;
/// cdc_core::Pipeline::builder("shop").source(source).sink(sink).spawn().join().await
/// # }
/// ```
#[derive(Debug)]
#[must_use]
pub struct PostgresSink(MirrorSink<Store>);

delegate_sink!(PostgresSink);

impl PostgresSink {
    /// Takes a URL as [`PostgresSource`](cdc_postgres::PostgresSource::new) does. It does not connect yet.
    pub fn new(url: &str) -> Result<Self> {
        Ok(Self(MirrorSink::new(Store::new(PostgresOffsetStore::new(url)?))))
    }

    /// Asks this for the password at each login, and retries one that is refused.
    pub fn credentials(self, provider: impl CredentialProvider) -> Self {
        let database = self.0.store.link.database.clone().credentials(provider);
        self.in_database(database)
    }

    /// As [`PostgresOffsetStore::takeover_after`], where it stores the checkpoint.
    pub fn takeover_after(self, lease: Duration) -> Result<Self> {
        let database = self.0.store.link.database.clone().takeover_after(lease)?;
        Ok(self.in_database(database))
    }

    /// As [`MirrorSink::adopt`].
    pub fn adopt(self, adopts: bool) -> Self {
        Self(self.0.adopt(adopts))
    }

    /// Sets how long changes are gathered for one transaction. The default is 100 ms.
    pub fn flush_interval(mut self, interval: Duration) -> Self {
        self.0.store.flush_interval = interval;
        self
    }

    fn in_database(mut self, database: PostgresOffsetStore) -> Self {
        self.0.store.link = link::Link::new(database, None);
        self
    }
}
