use std::{fmt, sync::Arc, time::Duration};

use cdc_core::{
    AdminContext, CredentialProvider, Error, Finding, Result, Source, SourceContext, TableFilter,
    async_trait,
    source::{Dialect, TableReader},
};
use cdc_net::Provider;
use regex::RegexSet;

use crate::{
    check,
    client::{Connection, Options, SessionKind, code, error_code, literal, not_the_primary},
    crash::CrashCount,
    cursor::{Cursor, FORMAT},
    names::{Names, Origin},
    publication,
    selection::{Selection, UnloggedPolicy},
    server::Server,
    slot::{self, Slot, TimelineHistory},
    start::{self, SourceRun},
    survey::FIRST_TO_NOTICE_ATTACHMENT,
    survey::Survey,
    tables::Tables,
    values::InvalidText,
};

/// Reads row changes from one Postgres database, by logical replication.
///
/// The server needs `wal_level = logical`, and the role `REPLICATION`, and `SELECT` for snapshots. By default the source keeps
/// a slot and publications that are named after the pipeline, for which the role must also own the
/// tables and have `CREATE` on the database. [`PipelineBuilder::check`] reports what is missing.
///
/// A slot makes the server keep its log, also while the pipeline is stopped. When a pipeline is
/// no longer wanted, call [`PipelineBuilder::remove`].
///
/// [`PipelineBuilder::check`]: cdc_core::PipelineBuilder::check
/// [`PipelineBuilder::remove`]: cdc_core::PipelineBuilder::remove
#[derive(Clone)]
#[must_use]
pub struct PostgresSource {
    options: Options,
    include: Option<Vec<String>>,
    exclude: Vec<String>,
    insert_only: Vec<String>,
    messages: Vec<String>,
    replaces_invalid_text: bool,
    /// It only watches a pipeline that another process owns, through that pipeline's publications.
    is_observer: bool,
    also: Vec<(String, String)>,
    slot: Option<String>,
    publication: Option<String>,
    reader: Arc<Tables>,
    crashes: CrashCount,
}

/// It leaves out the URL, which has the password.
impl fmt::Debug for PostgresSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresSource")
            .field("server", &self.options.place())
            .field("tables", &self.include)
            .field("exclude_tables", &self.exclude)
            .field("slot", &self.slot)
            .field("publication", &self.publication)
            .finish_non_exhaustive()
    }
}

impl PostgresSource {
    /// Takes `postgres://user:password@host:port/database?parameter=value`, as libpq does. It does
    /// not connect yet. Of several hosts with commas between them, the primary is used, or with
    /// `target_session_attrs=standby` a standby. A standby needs a [`publication`](Self::publication).
    ///
    /// | Parameter | Meaning |
    /// |---|---|
    /// | `sslmode` | `disable`, `allow`, `prefer` (the default), `require`, `verify-ca` or `verify-full` |
    /// | `sslrootcert` | A PEM file of authorities to trust, or `system` |
    /// | `sslcert`, `sslkey` | PEM files of a client certificate and its key |
    ///
    /// It also takes `host`, `port`, `user`, `password`, `dbname`, `channel_binding`,
    /// `connect_timeout`, `application_name`, `options` and `target_session_attrs`.
    pub fn new(url: &str) -> Result<Self> {
        let options = Options::parse(url)?;
        Ok(Self {
            reader: Arc::new(Tables::new(options.clone(), None, None, false)),
            options,
            include: None,
            exclude: Vec::new(),
            insert_only: Vec::new(),
            messages: Vec::new(),
            replaces_invalid_text: false,
            is_observer: false,
            also: Vec::new(),
            slot: None,
            publication: None,
            crashes: CrashCount::default(),
        })
    }

    /// Captures the tables that match one of these [patterns](cdc_core::TablePattern), as in
    /// `public.*`. The default is every table, or none with a [view](cdc_core::View). A partitioned
    /// table goes by the name of its root.
    pub fn tables(self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { include: Some(patterns.into_iter().map(|it| it.as_ref().into()).collect()), ..self }
    }

    /// Leaves out the tables that match one of these patterns, in place of any earlier list.
    pub fn exclude_tables(self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { exclude: patterns.into_iter().map(|it| it.as_ref().into()).collect(), ..self }
    }

    /// Declares that the logged inserts of these tables are all that is wanted, if they have no
    /// replica identity. Otherwise such a table is read again whenever it has had an update or a
    /// delete, and with snapshots off it is refused.
    pub fn insert_only_tables(self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { insert_only: patterns.into_iter().map(|it| it.as_ref().into()).collect(), ..self }
    }

    /// Delivers what `pg_logical_emit_message` writes with one of these prefixes, in which `*` is any
    /// text, as an [`Event::Message`](cdc_core::Event::Message). The list of tables may then be empty.
    pub fn messages(self, prefixes: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { messages: prefixes.into_iter().map(|it| it.as_ref().into()).collect(), ..self }
    }

    /// Delivers U+FFFD for bytes that are not UTF-8, which a `SQL_ASCII` database can have, and counts
    /// the warning `postgres_invalid_text`. By default such a value stops the pipeline.
    pub fn replace_invalid_text(self, replace: bool) -> Self {
        Self { replaces_invalid_text: replace, ..self }
    }

    /// Reads an existing publication, and so needs to own nothing. It is never altered or removed.
    pub fn publication(self, name: impl Into<String>) -> Self {
        Self { publication: Some(name.into()), ..self }
    }

    /// Reads an existing slot, from where that stands, and never removes it. It needs a
    /// [`publication`](Self::publication) that is older.
    pub fn slot(self, name: impl Into<String>) -> Self {
        Self { slot: Some(name.into()), ..self }
    }

    /// Asks this for the password at each login, and retries one that is refused.
    pub fn credentials(mut self, provider: impl CredentialProvider) -> Self {
        self.options.provider = Some(Provider::new(provider));
        self
    }

    /// Reconnects when the server is silent for this long. The default is 30 seconds. It is also
    /// the session's `wal_sender_timeout`.
    pub fn read_timeout(mut self, timeout: Duration) -> Self {
        self.options.read_timeout = timeout;
        self
    }

    fn filter(&self) -> Result<TableFilter> {
        let default = Vec::from_iter(self.also.is_empty().then(|| "*".into()));
        let include = self.include.as_ref().unwrap_or(&default);
        if include.is_empty() && self.also.is_empty() && self.messages.is_empty() {
            return Err(Error::fatal("the list of tables to capture is empty"));
        }
        let exclude =
            [&self.exclude[..], &cdc_core::offsets::sql::STORE_TABLES.map(String::from)].concat();
        Ok(TableFilter::new(include, &exclude)?.with_tables(&self.also))
    }

    async fn selection(
        &self,
        connection: &mut Connection,
        takes_snapshots: bool,
        unlogged: UnloggedPolicy,
    ) -> Result<Selection> {
        Ok(Selection {
            filter: self.filter()?,
            patterns: format!("{:?}", (&self.include, &self.exclude, &self.also)),
            insert_only: TableFilter::new(&self.insert_only, &[])?,
            owns_publications: self.publication.is_none(),
            takes_snapshots,
            is_on_standby: connection.is_standby,
            misses_detachments: connection.version < FIRST_TO_NOTICE_ATTACHMENT,
            has_counts: !connection.is_standby
                && connection.text("SHOW track_counts").await? == "on",
            unlogged,
        })
    }

    async fn follow(&mut self, cx: &SourceContext, names: &Names) -> Result<()> {
        let unlogged = match self.is_observer {
            true => UnloggedPolicy::Ignore,
            false => UnloggedPolicy::of(cx.takes_snapshots(), cx.is_ephemeral()),
        };
        let (server, mut connection) = Server::find(&self.options).await?;
        if let Some(saved) = cx.resume_from() {
            let Cursor { lsn, .. } = FORMAT.read(saved.cursor())?;
            self.crashes.check(&mut connection, names, lsn).await?;
        }
        let selection = self.selection(&mut connection, cx.takes_snapshots(), unlogged).await?;
        let invalid_text = InvalidText(self.replaces_invalid_text.then(|| cx.warnings().clone()));
        let prefixes = self.messages.iter().filter(|_| !self.is_observer);
        let messages = RegexSet::new(
            prefixes.map(|it| format!("^(?s:{})$", regex::escape(it).replace(r"\*", ".*"))),
        );
        let messages = messages.map_err(Error::fatal)?;
        SourceRun { cx, server, names, selection, tables: &self.reader, invalid_text, messages }
            .start(connection)
            .await
    }

    fn names(&self, pipeline: &str, is_ephemeral: bool) -> Result<Names> {
        Names::new(pipeline, is_ephemeral, self.slot.as_deref(), self.publication.as_deref())
    }

    async fn findings(&self, cx: &AdminContext) -> Result<Vec<Finding>> {
        let names = self.names(cx.pipeline(), cx.is_ephemeral())?;
        let filter = self.filter()?;
        let saved =
            cx.resume_from().map(|saved| FORMAT.read::<Cursor>(saved.cursor())).transpose()?;
        let (server, mut connection) = Server::find(&self.options).await?;
        start::require_same_role(&server, saved.as_ref())?;
        let unlogged = UnloggedPolicy::of(cx.takes_snapshots(), cx.is_ephemeral());
        let selection = self.selection(&mut connection, cx.takes_snapshots(), unlogged).await?;
        let survey = Survey::read(&mut connection, &names.publications, &filter).await?;
        let mut findings = check::setup(
            &mut connection,
            &self.options,
            &names,
            &selection,
            &survey,
            saved.is_none(),
        )
        .await?;
        if check::require(&findings).is_ok() {
            let slot = Slot::read(&mut connection, &names.slot).await?;
            let history = TimelineHistory::read(
                &mut server.connect(SessionKind::Replication).await?,
                saved.as_ref(),
            )
            .await?;
            let proof = match &saved {
                Some(cursor) => history
                    .check_continuity(cursor)
                    .and_then(|()| slot::check_continuity(slot.as_ref(), &names, cursor)),
                None => slot.map_or(Ok(()), |slot| slot.usable().map(drop)),
            };
            findings.extend(proof.err().map(Finding::if_fatal).transpose()?);
        }
        if cx.takes_snapshots() {
            findings.extend(check::snapshots(
                &survey,
                &selection,
                saved.is_none(),
                cx.has_transforms(),
            ));
        }
        Ok(findings)
    }

    /// The slot goes first, since that fails while it is being read.
    async fn remove_own(&self, cx: &AdminContext) -> Result<()> {
        let names = self.names(cx.pipeline(), false)?;
        let (_, mut connection) = Server::find(&self.options).await?;
        if connection.is_standby && names.publication_origin == Origin::Pipeline {
            return Err(not_the_primary());
        }
        let slot = Slot::read(&mut connection, &names.slot).await?;
        if names.slot_origin == Origin::Pipeline && slot.is_some_and(|slot| slot.is_ours) {
            let sql = format!("SELECT pg_drop_replication_slot({})", literal(&names.slot));
            connection.query(&sql).await.map_err(|error| match error_code(&error) {
                Some(code::IN_USE) => error.with_hint("stop the pipeline first"),
                _ => error,
            })?;
            tracing::info!("dropped slot {}", names.slot);
        }
        if connection.is_standby {
            return Ok(());
        }
        if names.publication_origin == Origin::Pipeline {
            connection.query(&publication::drop_sql(&names.publications)).await?;
        }
        publication::drop_abandoned(&mut connection).await
    }

    fn at_server(&self, error: Error) -> Error {
        error.context(format_args!("Postgres at {}", self.options.place()))
    }
}

#[async_trait]
impl Source for PostgresSource {
    async fn run(&mut self, cx: &SourceContext) -> Result<()> {
        let names = match self.is_observer {
            true => self.names(cx.pipeline(), false)?.borrowed()?,
            false => self.names(cx.pipeline(), cx.is_ephemeral())?,
        };
        // A mistake in the patterns should show before the server is asked.
        self.filter()?;
        self.follow(cx, &names).await.map_err(|error| self.at_server(error))
    }

    fn tables(&mut self) -> Option<Arc<dyn TableReader>> {
        // An invalid filter is reported by `run`.
        let options = self.options.clone();
        let publication = self.publication.clone();
        self.reader =
            Arc::new(Tables::new(options, publication, self.filter().ok(), self.is_observer));
        Some(self.reader.clone())
    }

    fn observe_only(&mut self) {
        self.is_observer = true;
    }

    fn dialect(&self) -> Option<Dialect> {
        Some(Dialect::Postgres)
    }

    fn capture_also(&mut self, tables: &[(String, String)]) {
        self.also = tables.into();
    }

    async fn check(&mut self, cx: &AdminContext) -> Result<Vec<Finding>> {
        self.findings(cx).await.map_err(|error| self.at_server(error))
    }

    async fn remove(&mut self, cx: &AdminContext) -> Result<()> {
        self.remove_own(cx).await.map_err(|error| self.at_server(error))
    }
}
