//! One chunk's query, between its watermarks.

use cdc_core::{
    Result, Value,
    source::{Chunk, ReadOutcome, Scope},
};

use super::{
    select::Select,
    visibility::{LOOKS, Low, Seen, sees_commits},
    write_lock::{self, WriteLock},
};
use crate::{
    client::{Line, Options},
    cursor::{Cursor, FORMAT},
    server::Settings,
    values::{Encodings, Plan, Scratch},
};

/// Text comes as it is stored, since the log has it so. The log waits for some reads, so those must
/// not wait long for a lock. A key that no index orders is sorted, and by all of its length.
const SETTINGS: &[&str] = &[
    "SET character_set_results = NULL, sql_mode = 'NO_BACKSLASH_ESCAPES,ALLOW_INVALID_DATES', \
     lock_wait_timeout = 1, innodb_lock_wait_timeout = 1, \
     max_sort_length = 16384, sort_buffer_size = 2097152 \
     /*!50708 , max_execution_time = 0 */ /*M! , max_statement_time = 0 */",
    "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
];
const LOCKING: &str = "a snapshot has to lock each row for an instant, and so waits for the \
    transactions that write to it. To avoid that, turn GTIDs on. If there is no XA, it is enough \
    that performance_schema.events_transactions_current is on, and that the account can read it";

pub(super) struct Open {
    pub(super) line: Line,
    /// For what must be asked while rows are arriving on the other.
    pub(super) side: Line,
    pub(super) settings: Settings,
    encodings: Encodings,
    sees_commits: bool,
    write_lock: WriteLock,
}

impl Open {
    pub(super) async fn new(options: Options) -> Result<Self> {
        let [mut line, side] = [(); 2].map(|()| Line::new(options.clone()).with_settings(SETTINGS));
        let connection = line.open().await?;
        let settings = Settings::read(connection).await?;
        let encodings = Encodings::read(connection, &settings).await?;
        let sees_commits = !settings.is_mariadb() && sees_commits(connection).await?;
        Ok(Self { line, side, settings, encodings, sees_commits, write_lock: WriteLock::default() })
    }

    pub(super) async fn read(
        &mut self,
        chunk: &mut Chunk,
        select: &Select<'_>,
        mut scratch: Scratch,
    ) -> Result<ReadOutcome> {
        let (schema, mut scope) = (chunk.table().clone(), chunk.scope().clone());
        for charset in select.types.iter().flat_map(|it| &it.charset) {
            self.encodings.load(charset, &mut self.line).await?;
        }
        let plan = Plan::new(schema.clone(), &select.types, &self.encodings);
        let cursor: Cursor = FORMAT.read(chunk.position().cursor())?;
        let patience = chunk.timeout(self.line.options.read_timeout);
        [&mut self.line, &mut self.side].into_iter().for_each(|line| line.patience = patience);
        let is_whole = scope == Scope::Whole;
        let Self { line, side, settings, write_lock, .. } = self;
        let locked_at = match is_whole {
            true => write_lock.take_if_needed(chunk, select, side, settings).await?,
            false => None,
        };
        let low = match locked_at {
            Some(at) => Some(Low::At(at)),
            None => Low::past(&cursor, line, settings, self.sees_commits, LOOKS).await?,
        };
        let mut outcome = ReadOutcome::Done;
        let mut low = match low {
            None => {
                return Ok(ReadOutcome::Later(
                    "a commit is in the log, and does not show yet".into(),
                ));
            }
            Some(Low::Logged(at)) => {
                chunk.warnings().raise("mysql_snapshot_locks", LOCKING);
                outcome = self.wait_for_writers(select, &mut scope).await?;
                Some(Low::At(at))
            }
            low => low,
        };
        // If this side is lost, the read must not go on holding up DDL.
        let unread = self.line.options.timeout_seconds();
        let connection = self.line.open().await?;
        connection.query(&format!("SET net_write_timeout = {unread}")).await?;
        let statement = connection.prepare(&select.rows(&scope)?).await?;
        let result_columns = connection.execute(&statement).await?;
        let order =
            schema.key().iter().filter_map(|index| Some(result_columns.get(*index)?.collation));
        let details = [
            ("connector", Value::Text("mysql")),
            ("server_id", Value::UInt(0)),
            ("file", Value::Text(&cursor.at.file)),
        ];
        chunk.begin(format!("{:?}", order.collect::<Vec<_>>()), details, cursor.at.offset)?;

        let limit = if let Scope::Range { limit, .. } = scope { limit } else { usize::MAX };
        let (mut count, mut has_room) = (0, true);
        while has_room && let Some(packet) = connection.next_row().await? {
            if is_whole && count == 0 {
                chunk.set_watermarks(whole_seen(low.take(), &mut self.side, &self.settings).await?);
            }
            has_room = chunk
                .push(|row| plan.read_selected(&result_columns, packet, &mut scratch, row))
                .await?;
            count += 1;
            if count == limit || !has_room {
                outcome = ReadOutcome::More(select.bound(&result_columns, packet, schema.key())?);
            }
        }
        match has_room {
            true => connection.close_statement(statement).await?,
            false => self.line.abandon(),
        }
        if !is_whole {
            chunk.set_watermarks(Seen::now(low, self.line.open().await?, &self.settings).await?);
        } else if count == 0 {
            chunk.set_watermarks(whole_seen(low, &mut self.side, &self.settings).await?);
        }
        Ok(outcome)
    }

    /// Ends a range where its chunk will, and returns how a read of all of that ends.
    async fn wait_for_writers(
        &mut self,
        select: &Select<'_>,
        scope: &mut Scope,
    ) -> Result<ReadOutcome> {
        let mut outcome = ReadOutcome::Done;
        if let Scope::Range { after, limit, .. } = scope.clone() {
            let sql = select.key_at(scope, Some(limit.saturating_sub(1)))?;
            if let Some(last) = first_bound(&mut self.line, select, &sql).await? {
                *scope = Scope::Range { after, through: Some(last.clone()), limit };
                outcome = ReadOutcome::More(last);
            }
        }
        self.line.open().await?.query(&select.waiting(scope)?).await.map(|_| outcome)
    }
}

async fn whole_seen(low: Option<Low>, side: &mut Line, settings: &Settings) -> Result<Seen> {
    let side = side.open().await?;
    let seen = Seen::now(low, side, settings).await?;
    write_lock::release(side).await.map(|()| seen)
}

pub(super) async fn first_bound(
    line: &mut Line,
    select: &Select<'_>,
    sql: &str,
) -> Result<Option<String>> {
    let connection = line.open().await?;
    let statement = connection.prepare(sql).await?;
    let result_columns = connection.execute(&statement).await?;
    let (places, mut bound): (Vec<_>, _) = ((0..result_columns.len()).collect(), None);
    while let Some(row) = connection.next_row().await? {
        bound = Some(select.bound(&result_columns, row, &places)?);
    }
    connection.close_statement(statement).await.map(|()| bound)
}
