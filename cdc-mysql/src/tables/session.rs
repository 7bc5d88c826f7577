use std::sync::Arc;

use cdc_core::{Chunk, Error, ErrorKind, Outcome, Result, Scope, TableSession, Value, async_trait};

use super::{
    Tables,
    select::{self, Select},
    visibility::{Low, Seen, sees_commits},
};
use crate::{
    client::{Line, code, error_code},
    cursor::{Cursor, FORMAT},
    schema::{Catalog, Kind, TableName},
    server::{Head, Settings},
    values::{Encodings, Plan, Scratch},
};

/// Text comes as it is stored, since the log has it so. The log waits for some reads, so those must
/// not wait long for a lock. A key that no index orders is sorted, and by all of its length.
const SETTINGS: &[&str] = &[
    "SET character_set_results = NULL, sql_mode = 'NO_BACKSLASH_ESCAPES,ALLOW_INVALID_DATES', \
     lock_wait_timeout = 1, innodb_lock_wait_timeout = 1, net_write_timeout = 31536000, \
     max_sort_length = 16384, sort_buffer_size = 2097152 \
     /*!50708 , max_execution_time = 0 */ /*M! , max_statement_time = 0 */",
    "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
];
/// How many chunks a range that is split off by counting rows has.
const CHUNKS_PER_SPLIT: usize = 8;
const ATTEMPTS_BEFORE_LOCKING: u32 = 10;

pub(super) struct Session {
    tables: Arc<Tables>,
    open: Option<Open>,
}

struct Open {
    line: Line,
    /// For what must be asked while rows are arriving on the other.
    side: Line,
    settings: Settings,
    encodings: Encodings,
    sees_commits: bool,
}

impl Session {
    pub(super) fn new(tables: Arc<Tables>) -> Self {
        Self { tables, open: None }
    }

    async fn open(&mut self) -> Result<&mut Open> {
        match &mut self.open {
            Some(open) => Ok(open),
            none => {
                let options = self.tables.options()?;
                let mut line = Line::new(options.clone()).with_settings(SETTINGS);
                let connection = line.open().await?;
                let settings = Settings::read(connection).await?;
                let encodings = Encodings::read(connection, &settings).await?;
                let sees_commits = !settings.is_mariadb() && sees_commits(connection).await?;
                let side = Line::new(options).with_settings(SETTINGS);
                Ok(none.insert(Open { line, side, settings, encodings, sees_commits }))
            }
        }
    }
}

fn select<'a>(catalog: &'a Catalog, schema: &'a cdc_core::TableSchema) -> Result<Select<'a>> {
    let unknown = || {
        Error::fatal("its definition is unknown, since its DDL could not be followed")
            .with_hint("change one of its rows, or exclude the table and then include it again")
    };
    Ok(Select { schema, types: catalog.column_types(&TableName::of(schema)).ok_or_else(unknown)? })
}

#[async_trait]
impl TableSession for Session {
    async fn read(&mut self, chunk: &mut Chunk) -> Result<Outcome> {
        let catalog = self.tables.catalog(chunk.position())?;
        let replacements = self.tables.replaces_invalid_text.then(|| chunk.warnings().clone());
        let open = self.open().await?;
        let error = match open.read(chunk, &catalog, Scratch::new(replacements)).await {
            Err(error) => error,
            outcome => return outcome,
        };
        open.line.abandon();
        open.side.abandon();
        match error_code(&error) {
            Some(code::LOCK_TIMEOUT | code::DEADLOCK | code::TABLE_CHANGED | code::REPREPARE) => {
                return Ok(Outcome::Later(error.to_string()));
            }
            _ if error.kind() != ErrorKind::Fatal => return Err(error),
            _ => chunk
                .set_watermarks(Seen::now(None, open.side.open().await?, &open.settings).await?),
        }
        Err(crate::schema::with_grant(error, &TableName::of(chunk.table())))
    }

    async fn split(&mut self, chunk: &Chunk) -> Result<Option<String>> {
        let Scope::Range { after: Some(after), limit, .. } = chunk.scope() else { return Ok(None) };
        let catalog = self.tables.catalog(chunk.position())?;
        let select = select(&catalog, chunk.table())?;
        // Halving a range of integers costs no scan.
        let is_integer = matches!(chunk.table().key(), [only] if matches!(select.types[*only].kind, Kind::Integer(_)));
        let sql = select.key_at(chunk.scope(), (!is_integer).then(|| limit * CHUNKS_PER_SPLIT))?;
        let line = &mut self.open().await?.line;
        let found = first_bound(line, &select, &sql).await.inspect_err(|_| line.abandon())?;
        let Some(last) = found.as_ref().filter(|_| is_integer) else { return Ok(found) };
        let number = |bound| select.literals(bound)?[0].parse().map_err(Error::fatal);
        let middle = cdc_wire::middle(number(after)?, number(last)?, *limit);
        middle.map(|middle| select::store([Ok(middle.to_string())].into_iter())).transpose()
    }

    async fn estimate(&mut self, chunk: &Chunk) -> Result<Option<u64>> {
        let open = self.open().await?;
        // The figure in `information_schema` can be a day old.
        let table = TableName::of(chunk.table()).quoted();
        let sql = format!("EXPLAIN FORMAT=TRADITIONAL SELECT * FROM {table}");
        let rows = match open.line.open().await?.query(&sql).await {
            Err(error) if error_code(&error) == Some(code::LOCK_TIMEOUT) => Vec::new(),
            rows => rows?,
        };
        rows.first()
            .map_or(Ok(None), |row| row.number(if open.settings.is_mariadb() { 8 } else { 9 }))
    }

    async fn close(self: Box<Self>) {
        if let Some(Open { mut line, mut side, .. }) = self.open {
            line.close().await;
            side.close().await;
        }
    }
}

async fn first_bound(line: &mut Line, select: &Select<'_>, sql: &str) -> Result<Option<String>> {
    let connection = line.open().await?;
    let statement = connection.prepare(sql).await?;
    let headings = connection.execute(&statement).await?;
    let (places, mut bound): (Vec<_>, _) = ((0..headings.len()).collect(), None);
    while let Some(row) = connection.next_row().await? {
        bound = Some(select.bound(&headings, row, &places)?);
    }
    connection.forget(statement).await.map(|()| bound)
}

impl Open {
    async fn read(
        &mut self,
        chunk: &mut Chunk,
        catalog: &Catalog,
        mut scratch: Scratch,
    ) -> Result<Outcome> {
        let (schema, scope) = (chunk.table().clone(), chunk.scope().clone());
        let select = select(catalog, &schema)?;
        for charset in select.types.iter().flat_map(|it| &it.charset) {
            self.encodings.load(charset, &mut self.line).await?;
        }
        let plan = Plan::new(schema.clone(), &select.types, select.types.len(), &self.encodings);
        let cursor: Cursor = FORMAT.read(chunk.position().cursor())?;
        let (is_whole, mut sql) = (scope == Scope::Whole, select.rows(&scope)?);
        let low = match is_whole {
            true => self.low_for_whole(chunk, &cursor, &select.table()).await?,
            false => {
                Low::past(&cursor, self.line.open().await?, &self.settings, self.sees_commits)
                    .await?
            }
        };
        let (mut low, connection) = (low, self.line.open().await?);
        match low {
            None => {
                return Ok(Outcome::Later("a commit is in the log, and does not show yet".into()));
            }
            Some(Low::Logged(_)) => {
                chunk.warnings().raise("mysql_snapshot_locks", LOCKING);
                sql = format!("{sql} {SHARE}");
            }
            Some(_) => {}
        }
        let statement = connection.prepare(&sql).await?;
        let headings = connection.execute(&statement).await?;
        let order = schema.key().iter().filter_map(|index| Some(headings.get(*index)?.collation));
        let details = [
            ("connector", Value::Text("mysql")),
            ("server_id", Value::UInt(0)),
            ("file", Value::Text(&cursor.at.file)),
        ];
        chunk.begin(format!("{:?}", order.collect::<Vec<_>>()), details, cursor.at.offset)?;

        let limit = if let Scope::Range { limit, .. } = scope { limit } else { usize::MAX };
        let (mut count, mut outcome, mut has_room) = (0, Outcome::Done, true);
        while has_room && let Some(packet) = connection.next_row().await? {
            if is_whole && count == 0 {
                chunk.set_watermarks(whole_seen(low.take(), &mut self.side, &self.settings).await?);
            }
            has_room =
                chunk.push(|row| plan.read_selected(&headings, packet, &mut scratch, row)).await?;
            count += 1;
            if count == limit || !has_room {
                outcome = Outcome::More(select.bound(&headings, packet, schema.key())?);
            }
        }
        match has_room {
            true => connection.forget(statement).await?,
            false => self.line.abandon(),
        }
        if !is_whole {
            chunk.set_watermarks(Seen::now(low, self.line.open().await?, &self.settings).await?);
        } else if count == 0 {
            chunk.set_watermarks(whole_seen(low, &mut self.side, &self.settings).await?);
        }
        Ok(outcome)
    }

    /// The server does not say exactly which commits a read saw, so a table with no key needs a
    /// moment in which none of its own is under way. If waiting for one fails, a lock makes one.
    async fn low_for_whole(
        &mut self,
        chunk: &Chunk,
        cursor: &Cursor,
        table: &str,
    ) -> Result<Option<Low>> {
        let side = self.side.open().await?;
        if chunk.failed_attempts() >= ATTEMPTS_BEFORE_LOCKING {
            match side.query(&format!("LOCK TABLES {table} READ")).await {
                Err(error) if error.kind() == ErrorKind::Fatal => {}
                locked => {
                    locked?;
                    let message =
                        format!("writes to {table}, which has no key, are held up for a moment");
                    chunk.warnings().raise("mysql_snapshot_locks", message);
                    return Ok(Some(Low::At(Head::read(side, &self.settings).await?.at)));
                }
            }
        }
        match Low::past(cursor, side, &self.settings, self.sees_commits).await? {
            Some(Low::Logged(at)) => {
                chunk.warnings().raise("mysql_snapshot_locks", LOCKING);
                // It waits for each row's writer, and keeps no lock since no row matches.
                side.query(&format!("SELECT 1 FROM {table} WHERE RAND() < 0 {SHARE}")).await?;
                Ok(Some(Low::At(at)))
            }
            low => Ok(low),
        }
    }
}

async fn whole_seen(low: Option<Low>, side: &mut Line, settings: &Settings) -> Result<Seen> {
    let side = side.open().await?;
    let seen = Seen::now(low, side, settings).await?;
    side.query("UNLOCK TABLES").await.map(|_| seen)
}

const SHARE: &str = "LOCK IN SHARE MODE";
const LOCKING: &str = "a snapshot locks each chunk's rows while it reads them. To avoid that, turn \
    GTIDs on, or use no XA and let the account read performance_schema.events_transactions_current";
