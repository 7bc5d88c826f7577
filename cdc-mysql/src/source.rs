use std::time::Duration;

use cdc_core::{
    AdminContext, Error, Finding, Result, Source, SourceContext, TableFilter, async_trait,
};

use crate::{
    binlog::{Dump, Start},
    check,
    client::{Connection, Options},
    continuity,
    cursor::FORMAT,
    decoder::Decoder,
    follow::{Finish, Follower},
    schema::{Catalog, Dictionary, visible_tables},
    server::{Head, Settings},
    values::Scratch,
};

const SYSTEM_TABLES: [&str; 4] =
    ["mysql.*", "sys.*", "information_schema.*", "performance_schema.*"];

/// Reads row changes from a MySQL server's binlog, as a replica would.
///
/// The account needs `REPLICATION SLAVE`, `REPLICATION CLIENT`, and `SELECT` on the captured
/// tables. [`PipelineBuilder::check`](cdc_core::PipelineBuilder::check) reports what is missing.
#[derive(Clone)]
pub struct MySqlSource {
    options: Options,
    include: Option<Vec<String>>,
    exclude: Vec<String>,
    server_id: Option<u32>,
    replace_invalid_text: bool,
}

impl MySqlSource {
    /// Takes `mysql://user:password@host:port/database?parameter=value`. It does not connect yet.
    ///
    /// | Parameter | Meaning |
    /// |---|---|
    /// | `ssl-mode` | `disabled`, `preferred` (the default), `required`, `verify_ca` or `verify_identity` |
    /// | `ssl-ca` | A PEM file of authorities to trust in place of the system's. It makes `verify_ca` the default |
    /// | `ssl-cert`, `ssl-key` | PEM files of a client certificate and its key |
    pub fn new(url: &str) -> Result<Self> {
        Ok(Self {
            options: Options::parse(url)?,
            include: None,
            exclude: Vec::new(),
            server_id: None,
            replace_invalid_text: false,
        })
    }

    /// Captures the tables that match one of these [patterns](cdc_core::TablePattern).
    ///
    /// The default is the URL's database, or else every database. The server's own databases are
    /// captured only by a pattern that spells out their name.
    #[must_use]
    pub fn tables(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { include: Some(patterns.into_iter().map(Into::into).collect()), ..self }
    }

    /// Leaves out the tables that match one of these [patterns](cdc_core::TablePattern).
    #[must_use]
    pub fn exclude_tables(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { exclude: patterns.into_iter().map(Into::into).collect(), ..self }
    }

    /// Sets the replica id, which no other reader of the server may have. The default is random.
    #[must_use]
    pub fn server_id(self, id: u32) -> Self {
        Self { server_id: Some(id), ..self }
    }

    /// Reconnects when the server is silent for this long. The default is 30 seconds. An idle
    /// server is asked for four heartbeats in that time.
    #[must_use]
    pub fn read_timeout(mut self, timeout: Duration) -> Self {
        self.options.read_timeout = timeout;
        self
    }

    /// Delivers U+FFFD for bytes in a text column that stand for no Unicode character, and counts
    /// the warning `mysql_invalid_text`. By default such a value stops the pipeline.
    #[must_use]
    pub fn replace_invalid_text(self, replace: bool) -> Self {
        Self { replace_invalid_text: replace, ..self }
    }

    fn filter(&self) -> Result<TableFilter> {
        let default =
            || vec![self.options.database.as_deref().map_or("*".into(), without_wildcards) + ".*"];
        let include: Vec<String> = self.include.clone().unwrap_or_else(default);
        if include.is_empty() {
            return Err(Error::fatal("the list of tables to capture is empty"));
        }
        let is_named = |system: &&str| {
            include.iter().any(|pattern| pattern.starts_with(system.trim_end_matches('*')))
        };
        let system = SYSTEM_TABLES.into_iter().filter(|system| !is_named(system)).map(String::from);
        TableFilter::new(&include, &system.chain(self.exclude.clone()).collect::<Vec<_>>())
    }

    async fn follow(&mut self, cx: &SourceContext, filter: &TableFilter) -> Result<()> {
        let mut connection = Connection::open(&self.options).await?;
        let settings = Settings::read(&mut connection).await?;
        let mut options = self.options.clone();
        options.pinned_server = Some(settings.identity().into());
        let options = &options;
        check::require_row_log(&settings)?;
        let head = Head::read(&mut connection).await?;
        let visible = visible_tables(&mut connection).await?;
        check::require_logged_tables(&mut connection, &head, filter, &visible).await?;

        let (cursor, mut catalog) = match cx.resume_from() {
            Some(saved) => {
                let cursor = continuity::resume(
                    &mut connection,
                    options,
                    &settings,
                    &head,
                    FORMAT.read(saved.cursor())?,
                );
                (cursor.await?, Catalog::from_stored(saved.schemas())?)
            }
            None => {
                (continuity::start_at_head(options, &settings, &head).await?, Catalog::default())
            }
        };
        let mut dictionary = Dictionary::new(&mut connection, options, &settings).await?;
        dictionary.fill(&mut connection, &mut catalog, filter, visible, &cursor.at).await?;
        connection.close().await;

        let (start, finish) = match &cursor.gtids {
            Some(gtids) => (Start::After(gtids), Finish::Including(head.executed()?)),
            None => (Start::At(&cursor.at), Finish::At(head.at)),
        };
        // Keeping the id makes the server end what is left of this source's last connection.
        let server_id = *self.server_id.get_or_insert_with(|| fastrand::u32(1 << 24..));
        let dump = Dump::open(options, start, Some(server_id)).await?;

        let decoder = Decoder::new(
            cursor,
            Scratch::new(self.replace_invalid_text.then(|| cx.warnings().clone())),
        );
        let position = cx.resume_from().cloned();
        let follower = Follower {
            cx,
            options,
            filter,
            dictionary,
            catalog,
            decoder,
            position,
            sent_part: false,
        };
        follower.run(dump, cx.until_caught_up().then_some(finish)).await
    }

    fn at_server(&self, error: Error) -> Error {
        error.context(format_args!("MySQL at {}", self.options.address()))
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
        if self.server_id == Some(0) {
            return Err(Error::fatal("server_id cannot be 0"));
        }
        let filter = self.filter()?;
        self.follow(cx, &filter).await.map_err(|error| self.at_server(error))
    }

    async fn check(&mut self, _cx: &AdminContext) -> Result<Vec<Finding>> {
        let filter = self.filter()?;
        check::run(&self.options, &filter).await.map_err(|error| self.at_server(error))
    }
}
