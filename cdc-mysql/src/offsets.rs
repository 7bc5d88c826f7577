use std::{fmt, time::Duration};

use cdc_core::{
    Checkpoint, CredentialProvider, Error, Finding, Lease, OffsetStore, Result, StoreContext,
    async_trait,
    offsets::sql::{SqlConnection, SqlStore, SqlSyntax},
};
use cdc_net::Provider;

use crate::{
    client::{Connection, Options, code, error_code, identifier, literal, reclassify},
    hosts,
};

/// Keeps each pipeline's checkpoint in MySQL or MariaDB, and lets one process at a time own it.
///
/// Others wait as standbys, and one takes over once the owner has been silent for a while. The old
/// owner can then save nothing. The server may be the source's: the tables are never captured.
///
/// A person can read it with `SELECT pipeline, position, saved_at, owner FROM cdc.cdc_checkpoints`.
#[derive(Clone)]
#[must_use]
pub struct MySqlOffsetStore(SqlStore, Options);

impl fmt::Debug for MySqlOffsetStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MySqlOffsetStore").finish_non_exhaustive()
    }
}

impl MySqlOffsetStore {
    /// Takes a URL as [`MySqlSource`](crate::MySqlSource::new) does. Its tables go in the URL's
    /// database, or else in `cdc`. Of several hosts, it uses one that is not read-only.
    pub fn new(url: &str) -> Result<Self> {
        let mut options = Options::parse(url)?;
        let database = options.database.take().unwrap_or_else(|| "cdc".into());
        let syntax = SqlSyntax {
            namespace: identifier(&database),
            create_namespace: format!("CREATE DATABASE IF NOT EXISTS {}", identifier(&database)),
            find_namespace: format!(
                "SELECT 1 FROM information_schema.schemata WHERE schema_name = {}",
                literal(&database)
            ),
            name_type: "VARBINARY(255)",
            text_type: "LONGTEXT",
            time_type: "DATETIME(6)",
            table_options: "ENGINE = InnoDB CHARACTER SET utf8mb4",
            unless_present: "ON DUPLICATE KEY UPDATE pipeline = pipeline",
            in_micros: |micros| format!("UTC_TIMESTAMP(6) + INTERVAL {micros} MICROSECOND"),
        };
        Ok(Self(SqlStore::new(syntax, connector(options.clone())), options))
    }

    /// Asks this for the password at each login, and retries one that is refused.
    pub fn credentials(mut self, provider: impl CredentialProvider) -> Self {
        self.1.provider = Some(Provider::new(provider));
        Self(self.0.connecting(connector(self.1.clone())), self.1)
    }

    /// Sets how long an owner may be silent before another process can take over, and so how long
    /// a restart after a crash waits. It is from 100 ms to an hour, and the default is 5 seconds.
    pub fn takeover_after(self, lease: Duration) -> Result<Self> {
        Ok(Self(self.0.takeover_after(lease)?, self.1))
    }
}

fn connector(options: Options) -> impl Fn() -> Primary {
    move || Primary { options: options.clone(), open: None }
}

struct Primary {
    options: Options,
    open: Option<Connection>,
}

impl Primary {
    /// A replica would answer with an old checkpoint.
    async fn connect(&self) -> Result<Connection> {
        let mut errors = Vec::new();
        for options in (0..self.options.addresses.len()).map(|host| self.options.at(host)) {
            let writable = async {
                let mut connection = Connection::open(&options).await?;
                match &*connection.text("SELECT @@read_only").await? {
                    "0" | "OFF" => Ok(connection),
                    _ => Err(Error::transient("it is read-only")),
                }
            };
            match writable.await {
                Ok(connection) => return Ok(connection),
                Err(error) => errors.push(error.context(options.name())),
            }
        }
        Err(hosts::combined(errors))
    }
}

#[async_trait]
impl SqlConnection for Primary {
    async fn query(&mut self, sql: &str) -> Result<Option<Vec<Vec<String>>>> {
        let mut connection = match self.open.take() {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let rows = match connection.query(sql).await {
            Ok(rows) => Some(rows),
            Err(error) => match error_code(&error) {
                Some(code::NO_SUCH_TABLE | code::NO_SUCH_DATABASE) => None,
                Some(code::OPTION_PREVENTS | code::READ_ONLY) => {
                    return Err(reclassify(error, Error::transient));
                }
                _ => return Err(error),
            },
        };
        self.open = Some(connection);
        rows.map(|rows| rows.iter().map(|row| row.texts()).collect()).transpose()
    }
}

#[async_trait]
impl OffsetStore for MySqlOffsetStore {
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        self.0.acquire(cx).await
    }

    async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        self.0.peek(cx).await
    }

    async fn add_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.0.add_request(cx, request).await
    }

    async fn requests(&self, cx: &StoreContext) -> Result<Vec<String>> {
        self.0.requests(cx).await
    }

    async fn remove_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.0.remove_request(cx, request).await
    }

    async fn save_report(&self, cx: &StoreContext, report: &str) -> Result<()> {
        self.0.save_report(cx, report).await
    }

    async fn report(&self, cx: &StoreContext) -> Result<Option<String>> {
        self.0.report(cx).await
    }

    async fn check(&self, cx: &StoreContext) -> Result<Vec<Finding>> {
        self.0.check(cx).await
    }

    fn fences(&self) -> bool {
        true
    }
}
