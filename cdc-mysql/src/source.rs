use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use cdc_core::{
    AdminContext, CredentialProvider, Error, Finding, Result, Source, SourceContext, async_trait,
    source::{Dialect, TableReader},
};
use cdc_net::Provider;

use crate::{
    client::Options,
    continuity,
    cursor::{FORMAT, FilePosition},
    decoder::Decoder,
    follow::Follower,
    hosts,
    schema::{Patterns, Selection, filter_of},
    seek::FirstStart,
    start::{Started, start},
    tables::Tables,
    values::Scratch,
};

const SYSTEM_TABLES: [&str; 4] =
    ["mysql.*", "sys.*", "information_schema.*", "performance_schema.*"];

/// Reads row changes from the binlog of MySQL or MariaDB, as a replica would.
///
/// The account needs `REPLICATION SLAVE`, `REPLICATION CLIENT`, and `SELECT` on the captured
/// tables. [`PipelineBuilder::check`](cdc_core::PipelineBuilder::check) reports what is missing.
#[derive(Clone)]
#[must_use]
pub struct MySqlSource {
    options: Options,
    include: Option<Vec<String>>,
    exclude: Vec<String>,
    also: Vec<(String, String)>,
    server_id: Option<u32>,
    replace_invalid_text: bool,
    ddl: bool,
    account_statements: bool,
    first_start: FirstStart,
    /// It only watches, while another process owns the pipeline.
    is_observer: bool,
    /// The index of the host to try first.
    host: usize,
    reader: Arc<Tables>,
}

impl fmt::Debug for MySqlSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MySqlSource")
            .field("addresses", &self.options.addresses)
            .field("database", &self.options.database)
            .field("tables", &self.include)
            .field("exclude_tables", &self.exclude)
            .field("server_id", &self.server_id)
            .finish_non_exhaustive()
    }
}

impl MySqlSource {
    /// Takes `mysql://user:password@host:port/database?parameter=value`. It does not connect yet.
    ///
    /// With several hosts, as in `mysql://user@one:3306,other:3306`, it fails over by GTID.
    ///
    /// | Parameter | Meaning |
    /// |---|---|
    /// | `ssl-mode` | `disabled`, `preferred` (the default), `required`, `verify_ca` or `verify_identity` |
    /// | `ssl-ca` | A PEM file of authorities to trust in place of the system's. It makes `verify_ca` the default |
    /// | `ssl-cert`, `ssl-key` | PEM files of a client certificate and its key |
    pub fn new(url: &str) -> Result<Self> {
        let options = Options::parse(url)?;
        Ok(Self {
            reader: Arc::new(Tables::new(options.clone(), Default::default(), false)),
            options,
            include: None,
            exclude: Vec::new(),
            also: Vec::new(),
            server_id: None,
            replace_invalid_text: false,
            ddl: true,
            account_statements: false,
            first_start: FirstStart::Head,
            is_observer: false,
            host: 0,
        })
    }

    /// Captures the tables that match one of these [patterns](cdc_core::TablePattern).
    ///
    /// The default is the URL's database, or else every database. With a [view](cdc_core::View) it
    /// is none. The server's own databases are captured only by a pattern that spells out their name,
    /// and so are the shadow tables of online schema change tools, such as `_orders_gho`.
    pub fn tables(self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { include: Some(patterns.into_iter().map(|it| it.as_ref().into()).collect()), ..self }
    }

    /// Leaves out the tables that match one of these patterns, in place of any earlier list.
    pub fn exclude_tables(self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { exclude: patterns.into_iter().map(|it| it.as_ref().into()).collect(), ..self }
    }

    /// Sets the replica id, which no other reader of the server may have. The default is random.
    pub fn server_id(self, id: u32) -> Self {
        Self { server_id: Some(id), ..self }
    }

    /// Asks this for the password at each login, and retries one that is refused.
    pub fn credentials(mut self, provider: impl CredentialProvider) -> Self {
        self.options.provider = Some(Provider::new(provider));
        self
    }

    /// Reconnects when the server is silent for this long. The default is 30 seconds. An idle
    /// server is asked for four heartbeats in that time.
    pub fn read_timeout(mut self, timeout: Duration) -> Self {
        self.options.read_timeout = timeout;
        self
    }

    /// Delivers U+FFFD for bytes in a text column that stand for no Unicode character, and counts
    /// the warning `mysql_invalid_text`. By default such a value stops the pipeline.
    pub fn replace_invalid_text(self, replace: bool) -> Self {
        Self { replace_invalid_text: replace, ..self }
    }

    /// Whether to deliver [schema changes](cdc_core::Event::Schema), and the other DDL
    /// [statements](cdc_core::Event::Statement) about captured names. The default is true.
    ///
    /// Rows have the right schema either way, but a sink that mirrors tables needs these events.
    pub fn ddl(self, deliver: bool) -> Self {
        Self { ddl: deliver, ..self }
    }

    /// Whether to deliver [statements](cdc_core::Event::Statement) about users, roles and
    /// privileges. The default is false, since they can hold passwords or their hashes.
    pub fn account_statements(self, deliver: bool) -> Self {
        Self { account_statements: deliver, ..self }
    }

    /// Makes a run with no checkpoint start after these transactions, and not at the log's head.
    /// It takes a MySQL GTID set, or a MariaDB GTID position.
    pub fn start_after_gtids(self, gtids: impl Into<String>) -> Self {
        Self { first_start: FirstStart::After(gtids.into()), ..self }
    }

    /// Makes a run with no checkpoint start at this offset in a binlog file, between transactions.
    pub fn start_at_position(self, file: impl Into<String>, offset: u64) -> Self {
        // The server's messages put a folder before the name.
        let file = file.into().rsplit('/').next().unwrap_or_default().into();
        Self { first_start: FirstStart::At(FilePosition { file, offset }), ..self }
    }

    /// Makes a run with no checkpoint start at the first transaction that committed then or later.
    ///
    /// MySQL 5.7 and MariaDB log only the second in which the committing statement began. There,
    /// give a time that is earlier by as long as a statement can take.
    pub fn start_at_time(self, time: SystemTime) -> Self {
        Self { first_start: FirstStart::Since(time), ..self }
    }

    fn selection(&self) -> Result<Selection> {
        let database = self.options.database.as_deref().map_or("*".into(), without_wildcards);
        let default = self.also.is_empty().then_some(database + ".*");
        let include = self.include.clone().unwrap_or(Vec::from_iter(default));
        if include.is_empty() && self.also.is_empty() {
            return Err(Error::fatal("the list of tables to capture is empty"));
        }
        let is_named = |system: &&str| {
            include.iter().any(|pattern| pattern.starts_with(system.trim_end_matches('*')))
        };
        let system = SYSTEM_TABLES.into_iter().filter(|system| !is_named(system)).map(String::from);
        let exclude = system.chain(self.exclude.clone()).collect();
        let patterns = Patterns { include, exclude, also: self.also.clone() };
        filter_of(&patterns, false)?;
        let Self { ddl, account_statements, .. } = *self;
        Ok(Selection {
            patterns,
            ddl,
            account_statements,
            is_observer: self.is_observer,
            has_mirror: false,
        })
    }

    async fn follow(&mut self, cx: &SourceContext, started: Started<'_>) -> Result<()> {
        let Started { tracker, cursor, dump, head } = started;
        self.reader.read_from(&tracker.client.options, cx.warnings());
        let scratch = Scratch::new(self.replace_invalid_text.then(|| cx.warnings().clone()));
        let can_move = cursor.gtids.is_some();
        let follower = Follower::new(cx, tracker, Decoder::new(cursor, scratch, cx.batch_bytes()));
        tokio::select! {
            outcome = follower.run(dump, cx.until_caught_up().then_some(head)) => outcome,
            host = hosts::better_host(&self.options, self.host), if can_move => {
                self.host = host;
                Err(Error::transient("it is read-only, and stands still while another host goes on"))
            }
        }
    }
}

fn without_wildcards(name: &str) -> String {
    let escaped = name.chars().map(|letter| match letter.is_alphanumeric() || letter == '_' {
        true => letter.to_string(),
        false => format!("\\{letter}"),
    });
    escaped.collect()
}

#[async_trait]
impl Source for MySqlSource {
    async fn run(&mut self, cx: &SourceContext) -> Result<()> {
        if self.is_observer {
            (self.server_id, self.first_start) = (None, FirstStart::Head);
        }
        if self.server_id == Some(0) {
            return Err(Error::fatal("server_id cannot be 0"));
        }
        if !cx.is_first_run()
            && !matches!(
                std::mem::replace(&mut self.first_start, FirstStart::Head),
                FirstStart::Head
            )
        {
            tracing::info!(
                "the place to start at is unused, since there is a checkpoint; `cdc remove` \
                 clears that"
            );
        }
        // Keeping the id makes the server end what is left of this source's last connection.
        let server_id = *self.server_id.get_or_insert_with(|| fastrand::u32(1 << 24..));
        let selection = Selection { has_mirror: cx.has_mirror(), ..self.selection()? };
        let (count, mut errors) = (self.options.addresses.len(), Vec::new());
        for host in (self.host..count).chain(0..self.host) {
            let options = self.options.at(host);
            match start(cx, options.clone(), &selection, &self.first_start, server_id).await {
                Ok(started) => {
                    errors.iter().for_each(|error| tracing::info!("passed over {error}"));
                    self.host = host;
                    if count > 1 {
                        tracing::info!("reading from {}", options.name());
                    }
                    return self
                        .follow(cx, started)
                        .await
                        .map_err(|error| error.context(options.name()));
                }
                Err(error) => errors.push(error.context(options.name())),
            }
        }
        Err(hosts::combined(errors))
    }

    fn tables(&mut self) -> Option<Arc<dyn TableReader>> {
        // A mistake in them is the run's error.
        let patterns = self.selection().map(|it| it.patterns).unwrap_or_default();
        self.reader =
            Arc::new(Tables::new(self.options.clone(), patterns, self.replace_invalid_text));
        Some(self.reader.clone())
    }

    fn observe_only(&mut self) {
        self.is_observer = true;
    }

    fn dialect(&self) -> Option<Dialect> {
        Some(Dialect::MySql)
    }

    fn capture_also(&mut self, tables: &[(String, String)]) {
        self.also = tables.into();
    }

    async fn check(&mut self, cx: &AdminContext) -> Result<Vec<Finding>> {
        let mut findings = hosts::check(&self.options, &self.selection()?.patterns, cx).await?;
        if !findings.iter().any(Finding::is_error) {
            match cx.resume_from() {
                Some(saved) => findings
                    .extend(continuity::check(&self.options, &FORMAT.read(saved.cursor())?).await),
                None => findings.extend(self.first_start.check(&self.options).await),
            }
        }
        Ok(findings)
    }
}
