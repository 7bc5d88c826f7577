use std::{fmt, time::Duration};

use cdc_core::{
    Checkpoint, CredentialProvider, Error, Finding, Lease, OffsetStore, Result, StoreContext,
    async_trait,
    offsets::sql::{SqlConnection, SqlStore, SqlSyntax},
};
use cdc_net::Provider;

use crate::client::{
    Connection, Options, SessionKind, Target, code, error_code, into_transient, texts,
};

/// Keeps each pipeline's checkpoint in Postgres, and lets one process at a time own it.
///
/// Others wait as standbys, and one takes over once the owner has been silent for a while. The old
/// owner can then save nothing. The database may be the source's: the tables are never captured.
///
/// A person can read it with `SELECT pipeline, position, saved_at, owner FROM cdc.cdc_checkpoints`.
#[derive(Clone)]
#[must_use]
pub struct PostgresOffsetStore(pub(crate) SqlStore, pub(crate) Options);

impl fmt::Debug for PostgresOffsetStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresOffsetStore").finish_non_exhaustive()
    }
}

impl PostgresOffsetStore {
    /// Takes a URL as [`PostgresSource`](crate::PostgresSource::new) does. Its tables go in the schema
    /// `cdc` of the URL's database. Of several hosts, it uses the primary.
    pub fn new(url: &str) -> Result<Self> {
        let options = Options::parse(url)?;
        let syntax = SqlSyntax {
            namespace: "cdc".into(),
            create_namespace: "CREATE SCHEMA IF NOT EXISTS cdc".into(),
            find_namespace: "SELECT 1 FROM pg_namespace WHERE nspname = 'cdc'".into(),
            name_type: "text",
            text_type: "text",
            time_type: "timestamptz",
            table_options: "",
            unless_present: "ON CONFLICT DO NOTHING",
            in_micros: |micros| format!("clock_timestamp() + interval '{micros} microseconds'"),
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

fn connector(options: Options) -> impl Fn() -> StoreConnection {
    move || StoreConnection { options: options.clone(), open: None }
}

struct StoreConnection {
    options: Options,
    open: Option<Connection>,
}

#[async_trait]
impl SqlConnection for StoreConnection {
    async fn query(&mut self, sql: &str) -> Result<Option<Vec<Vec<String>>>> {
        let at_server =
            |error: Error| error.context(format_args!("Postgres at {}", self.options.place()));
        let mut connection = match self.open.take() {
            Some(connection) => connection,
            None => {
                Connection::find(&self.options, Target::Primary, SessionKind::Queries)
                    .await
                    .map_err(at_server)?
                    .0
            }
        };
        let rows = match connection.query(sql).await {
            Ok(rows) => Some(rows),
            Err(error) => match error_code(&error) {
                Some(code::NO_TABLE | code::NO_SCHEMA) => None,
                // `IF NOT EXISTS` does not cover two that create at once.
                Some(
                    code::NOT_UNIQUE
                    | code::TABLE_EXISTS
                    | code::SCHEMA_EXISTS
                    | code::OBJECT_EXISTS,
                ) if sql.starts_with("CREATE") => Some(Vec::new()),
                Some(code::READ_ONLY) => return Err(at_server(into_transient(error))),
                _ => return Err(at_server(error)),
            },
        };
        self.open = Some(connection);
        Ok(rows.map(texts))
    }
}

#[async_trait]
impl OffsetStore for PostgresOffsetStore {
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
