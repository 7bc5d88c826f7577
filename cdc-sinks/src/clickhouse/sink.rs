use std::{fmt, sync::Arc, time::Duration};

use cdc_core::{CredentialProvider, Error, Result};

use super::{
    ClickHouseTable, UnfitValues, client::Client, destination::ClickHouse, endpoint::Endpoint,
    options::Options, values::Zone,
};
use crate::mirror::{MirrorSink, delegate_sink};

/// Keeps a live copy of each table in ClickHouse, where `SELECT … FINAL` gives what the source holds.
///
/// `a.b` is mirrored as table `b` in database `a`. Databases and tables are created as needed, and
/// follow the source's schema changes.
///
/// ```no_run
/// use cdc_core::{Pipeline, Result, Source};
/// use cdc_sinks::{ClickHouseOffsetStore, ClickHouseSink};
///
/// async fn mirror(source: impl Source) -> Result<()> {
///     let url = "http://cdc:secret@127.0.0.1:8123";
///     let pipeline = Pipeline::builder("shop")
///         .source(source)
///         .sink(ClickHouseSink::new(url)?)
///         .offsets(ClickHouseOffsetStore::new(url)?)
///         .spawn();
///     pipeline.join().await
/// }
/// ```
#[must_use]
pub struct ClickHouseSink(MirrorSink<ClickHouse>);

delegate_sink!(ClickHouseSink);

impl fmt::Debug for ClickHouseSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ClickHouse { client, options, .. } = &self.0.store;
        f.debug_struct("ClickHouseSink")
            .field("server", &client.location())
            .field("database", &options.database)
            .field("tables", &options.tables)
            .field("flush_interval", &options.flush_interval)
            .finish_non_exhaustive()
    }
}

impl ClickHouseSink {
    /// Takes `http://user:password@host:8123`, or `https://`. It connects when it is opened.
    ///
    /// A path names one database for all tables. `ssl-ca`, `ssl-cert` and `ssl-key` name PEM files,
    /// and any other parameter is a ClickHouse setting.
    pub fn new(url: &str) -> Result<Self> {
        let endpoint = Endpoint::parse(url)?;
        let options = Options {
            database: endpoint.database.clone(),
            zone: Zone::UTC,
            unfit_values: UnfitValues::default(),
            flush_interval: None,
            cluster: None,
            view_suffix: None,
            tables: Vec::new(),
        };
        Ok(Self(MirrorSink::new(ClickHouse {
            client: Client::new(endpoint),
            options: options.into(),
            missing: Arc::default(),
            databases: Arc::default(),
            recent: Arc::default(),
            reopened_at: None,
        })))
    }

    /// Adds overrides. Where several match a table, the later ones prevail.
    pub fn table(mut self, overrides: ClickHouseTable) -> Self {
        self.options().tables.push(overrides);
        self
    }

    /// Sets the zone of date-and-time columns, such as `Asia/Shanghai`. The default is UTC.
    ///
    /// An instant stays that instant, and a wall-clock time shows the same digits in this zone.
    pub fn time_zone(mut self, name: &str) -> Result<Self> {
        self.options().zone = Zone::named(name)?;
        Ok(self)
    }

    /// Sets what becomes of a value that its column cannot hold. By default it is kept beside it.
    pub fn unfit_values(mut self, policy: UnfitValues) -> Self {
        self.options().unfit_values = policy;
        self
    }

    /// Sends DDL `ON CLUSTER`, and makes replicated tables. The cluster must have one shard. A Replicated
    /// database and ClickHouse Cloud do not need it.
    pub fn cluster(mut self, name: impl Into<String>) -> Self {
        self.options().cluster = Some(name.into());
        self
    }

    /// Gives each mirror a view with this after its name, such as `orders_live`. It needs no `FINAL`, and
    /// has none of the mirror's own columns.
    pub fn view_suffix(mut self, suffix: &str) -> Result<Self> {
        if suffix.is_empty() {
            return Err(
                Error::fatal("a view cannot have its mirror's name").with_hint("try \"_live\"")
            );
        }
        self.options().view_suffix = Some(suffix.into());
        Ok(self)
    }

    /// Keeps the tables and columns that the source drops. What a transform drops still goes.
    pub fn keep_dropped(self, keeps: bool) -> Self {
        Self(self.0.keep_dropped(keeps))
    }

    /// Takes over the tables that another pipeline or another tool has filled, and replaces their
    /// rows. By default such a table is refused. Stop its other writer first.
    pub fn adopt(self, adopts: bool) -> Self {
        Self(self.0.adopt(adopts))
    }

    /// Limits how long a change waits to be inserted. By default that is 750 ms for every 32 tables
    /// that have changes, up to 30 seconds, and 750 ms for a table that has 100 changes by then.
    pub fn flush_interval(mut self, flush_interval: Duration) -> Self {
        self.options().flush_interval = Some(flush_interval);
        self
    }

    /// Asks this for the password each minute, and when that is refused.
    pub fn credentials(mut self, provider: impl CredentialProvider) -> Self {
        self.0.store.client.set_provider(provider);
        self
    }

    /// Limits how long a statement may take before it is tried again. The default is a minute.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.store.client.timeout = timeout;
        self
    }

    fn options(&mut self) -> &mut Options {
        Arc::make_mut(&mut self.0.store.options)
    }
}
