//! One chunk's query, between its watermarks.

use cdc_core::{Chunk, ErrorKind, Outcome, Result, Scope, Value};

use super::{
    select::Select,
    visibility::{Low, Seen, sees_commits},
};
use crate::{
    client::{Line, Options},
    cursor::{Cursor, FORMAT},
    schema::Catalog,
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
const ATTEMPTS_BEFORE_LOCKING: u32 = 10;
const SHARE: &str = "LOCK IN SHARE MODE";
const LOCKING: &str = "a snapshot locks each chunk's rows while it reads them. To avoid that, turn \
    GTIDs on, or use no XA and let the account read performance_schema.events_transactions_current";

pub(super) struct Open {
    pub(super) line: Line,
    /// For what must be asked while rows are arriving on the other.
    pub(super) side: Line,
    pub(super) settings: Settings,
    encodings: Encodings,
    sees_commits: bool,
}

impl Open {
    pub(super) async fn new(options: Options) -> Result<Self> {
        let [mut line, side] = [(); 2].map(|()| Line::new(options.clone()).with_settings(SETTINGS));
        let connection = line.open().await?;
        let settings = Settings::read(connection).await?;
        let encodings = Encodings::read(connection, &settings).await?;
        let sees_commits = !settings.is_mariadb() && sees_commits(connection).await?;
        Ok(Self { line, side, settings, encodings, sees_commits })
    }

    pub(super) async fn read(
        &mut self,
        chunk: &mut Chunk,
        catalog: &Catalog,
        mut scratch: Scratch,
    ) -> Result<Outcome> {
        let (schema, scope) = (chunk.table().clone(), chunk.scope().clone());
        let select = Select::new(catalog, &schema)?;
        for charset in select.types.iter().flat_map(|it| &it.charset) {
            self.encodings.load(charset, &mut self.line).await?;
        }
        let plan = Plan::new(schema.clone(), &select.types, select.types.len(), &self.encodings);
        let cursor: Cursor = FORMAT.read(chunk.position().cursor())?;
        let patience = cdc_wire::patience(self.line.options.read_timeout, chunk);
        [&mut self.line, &mut self.side].into_iter().for_each(|line| line.patience = patience);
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
                // It waits for each row's writer, and keeps no lock since no row matches. In a
                // secondary index, it would miss the writers of other columns.
                side.query(&format!("SELECT 1 FROM {table} USE INDEX () WHERE RAND() < 0 {SHARE}"))
                    .await?;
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
