//! One chunk's query, between its watermarks.

use cdc_core::{
    Result, Value,
    source::{Chunk, ReadOutcome, Scope},
};

use super::{
    select::Select,
    visibility::{LowWatermark, MAX_POLLS, ReadWatermarks, sees_commits},
    write_lock::{self, WriteLock},
};
use crate::{
    client::{Options, QueryClient},
    cursor::{Cursor, FORMAT},
    server::Settings,
    values::{Encodings, RowDecoder, Scratch},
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

pub(super) struct ChunkReader {
    pub(super) client: QueryClient,
    /// For queries that must run while rows are arriving on `client`.
    pub(super) side_client: QueryClient,
    pub(super) settings: Settings,
    encodings: Encodings,
    sees_commits: bool,
    write_lock: WriteLock,
}

impl ChunkReader {
    pub(super) async fn new(options: Options) -> Result<Self> {
        let [mut client, side_client] =
            [(); 2].map(|()| QueryClient::new(options.clone()).with_settings(SETTINGS));
        let connection = client.connection().await?;
        let settings = Settings::read(connection).await?;
        let encodings = Encodings::read(connection, &settings).await?;
        let sees_commits = !settings.is_mariadb() && sees_commits(connection).await?;
        Ok(Self {
            client,
            side_client,
            settings,
            encodings,
            sees_commits,
            write_lock: WriteLock::default(),
        })
    }

    pub(super) async fn read(
        &mut self,
        chunk: &mut Chunk,
        select: &Select<'_>,
        mut scratch: Scratch,
    ) -> Result<ReadOutcome> {
        let (schema, mut scope) = (chunk.table().clone(), chunk.scope().clone());
        for charset in select.types.iter().flat_map(|it| &it.charset) {
            self.encodings.load(charset, &mut self.client).await?;
        }
        let row_decoder = RowDecoder::new(schema.clone(), &select.types, &self.encodings);
        let cursor: Cursor = FORMAT.read(chunk.position().cursor())?;
        let query_timeout = chunk.timeout(self.client.options.read_timeout);
        [&mut self.client, &mut self.side_client]
            .into_iter()
            .for_each(|client| client.query_timeout = query_timeout);
        let is_whole = scope == Scope::Whole;
        let Self { client, side_client, settings, write_lock, .. } = self;
        let locked_at = match is_whole {
            true => write_lock.take_if_needed(chunk, select, side_client, settings).await?,
            false => None,
        };
        let low = match locked_at {
            Some(at) => Some(LowWatermark::At(at)),
            None => {
                LowWatermark::past(&cursor, client, settings, self.sees_commits, MAX_POLLS).await?
            }
        };
        let mut outcome = ReadOutcome::Done;
        let mut low = match low {
            None => {
                return Ok(ReadOutcome::Later(
                    "a commit is in the log, and does not show yet".into(),
                ));
            }
            Some(LowWatermark::Logged(at)) => {
                chunk.warnings().raise("mysql_snapshot_locks", LOCKING);
                outcome = self.wait_for_writers(select, &mut scope).await?;
                Some(LowWatermark::At(at))
            }
            low => low,
        };
        // If this process or its network is lost, the read must not go on holding up DDL.
        let unread = self.client.options.timeout_seconds();
        let connection = self.client.connection().await?;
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
                chunk.set_watermarks(
                    whole_seen(low.take(), &mut self.side_client, &self.settings).await?,
                );
            }
            has_room = chunk
                .push(|row| row_decoder.read_selected(&result_columns, packet, &mut scratch, row))
                .await?;
            count += 1;
            if count == limit || !has_room {
                outcome = ReadOutcome::More(select.bound(&result_columns, packet, schema.key())?);
            }
        }
        match has_room {
            true => connection.close_statement(statement).await?,
            false => self.client.discard_connection(),
        }
        if !is_whole {
            chunk.set_watermarks(
                ReadWatermarks::now(low, self.client.connection().await?, &self.settings).await?,
            );
        } else if count == 0 {
            chunk.set_watermarks(whole_seen(low, &mut self.side_client, &self.settings).await?);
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
            if let Some(last) = first_bound(&mut self.client, select, &sql).await? {
                *scope = Scope::Range { after, through: Some(last.clone()), limit };
                outcome = ReadOutcome::More(last);
            }
        }
        self.client.connection().await?.query(&select.waiting(scope)?).await.map(|_| outcome)
    }
}

async fn whole_seen(
    low: Option<LowWatermark>,
    side_client: &mut QueryClient,
    settings: &Settings,
) -> Result<ReadWatermarks> {
    let side_client = side_client.connection().await?;
    let watermarks = ReadWatermarks::now(low, side_client, settings).await?;
    write_lock::release(side_client).await.map(|()| watermarks)
}

pub(super) async fn first_bound(
    client: &mut QueryClient,
    select: &Select<'_>,
    sql: &str,
) -> Result<Option<String>> {
    let connection = client.connection().await?;
    let statement = connection.prepare(sql).await?;
    let result_columns = connection.execute(&statement).await?;
    let (places, mut bound): (Vec<_>, _) = ((0..result_columns.len()).collect(), None);
    while let Some(row) = connection.next_row().await? {
        bound = Some(select.bound(&result_columns, row, &places)?);
    }
    connection.close_statement(statement).await.map(|()| bound)
}
