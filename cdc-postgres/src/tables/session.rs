use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use cdc_core::{
    Error, Result, Value, async_trait,
    source::{Chunk, LogEnd, ReadOutcome, Scope, TableSession},
};
use cdc_net::malformed;

use super::{
    Tables,
    locked_table::LockedTable,
    rows::{RowReceiver, STREAM_IS_BEHIND},
    select::{Select, sql_name},
    visibility::{ReadWatermarks, invisible_xid},
};
use crate::{
    client::{Connection, SessionKind, code, error_code, field, from_json, millis},
    cursor::{Cursor, FORMAT},
    schema::{Fingerprint, Table},
    server::{self, Server},
    values::ColumnKind,
};

/// Row security must be an error, and not hide rows. Poor statistics must not make each chunk sort
/// the rest of its table.
const SETTINGS: &str = "SET row_security = off; SET enable_sort = off; \
    SET max_parallel_workers_per_gather = 0; SET plan_cache_mode = force_generic_plan; \
    SET lock_timeout = 1000; \
    SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'transaction_timeout'";
const PARTLY_GRANTED: &str = "SELECT oid FROM pg_class WHERE relkind IN ('r', 'p') \
    AND NOT has_table_privilege(oid, 'SELECT') AND has_any_column_privilege(oid, 'SELECT')";
const ATTEMPTS_WHILE_DENIED: u32 = 20;

pub(super) struct SnapshotSession {
    tables: Arc<Tables>,
    connection: Option<Connection>,
    /// The table as the latest read found it.
    locked: Option<LockedTable>,
    /// The oids of the tables of which the role could read only some columns when it connected.
    partly_granted: HashSet<u32>,
    /// For asking where the log ends, whether the source is running or not.
    lag_connection: Option<Connection>,
}

impl SnapshotSession {
    pub(super) fn new(tables: Arc<Tables>) -> Self {
        Self {
            tables,
            connection: None,
            locked: None,
            partly_granted: HashSet::new(),
            lag_connection: None,
        }
    }

    /// Takes the connection, or opens one. Callers put it back only outside a transaction, so a
    /// failed or cancelled read closes it.
    async fn take_connection(&mut self) -> Result<Connection> {
        if let Some(connection) = self.connection.take() {
            return Ok(connection);
        }
        let mut connection = self.tables.server()?.0.connect(SessionKind::Rows).await?;
        connection.query(SETTINGS).await?;
        let rows = connection.query(PARTLY_GRANTED).await?;
        let oid = |row| field(row, 0)?.parse().map_err(|_| malformed("an oid was expected"));
        self.partly_granted = rows.iter().map(oid).collect::<Result<_>>()?;
        Ok(connection)
    }

    async fn try_read(&mut self, chunk: &mut Chunk) -> Result<ReadOutcome> {
        let schema = chunk.table().clone();
        let scope = chunk.scope().clone();
        let catalog = self.tables.catalog.at(chunk.position(), &FORMAT)?;
        let (oid, table) =
            catalog.find(&schema).ok_or_else(|| Error::fatal("the table is not captured"))?;
        let mut connection = self.take_connection().await?;
        if let Some(xid) = invisible_xid(&self.tables, &mut connection, (oid, table)).await? {
            self.connection = Some(connection);
            return Ok(ReadOutcome::Later(format!(
                "transaction {xid} has not ended, or is not visible yet"
            )));
        }

        let low = match connection.is_standby {
            true => Some(connection.text("SELECT pg_last_wal_replay_lsn()").await?.parse()?),
            false => None,
        };
        let Some(locked) = self.begin(&mut connection, chunk, (oid, table)).await? else {
            connection.query("ROLLBACK").await?;
            self.connection = Some(connection);
            return Ok(ReadOutcome::Later(STREAM_IS_BEHIND.into()));
        };
        let (Server { options, .. }, _) = self.tables.server()?;
        connection.raw()?.incoming.timeout = chunk.timeout(options.read_timeout);
        let details = [
            ("connector", Value::Text("postgresql")),
            ("database", Value::Text(&options.database)),
        ];
        let order: Vec<_> = locked.key.iter().map(|column| column.collation).collect();
        let at = FORMAT.read::<Cursor>(chunk.position().cursor())?.lsn;
        chunk.begin(format!("{order:?}"), details, at.0)?;

        let snapshot = locked.snapshot.clone();
        let bounds = (low, locked.written);
        if scope == Scope::Whole {
            chunk.set_watermarks(
                ReadWatermarks::of(snapshot.clone(), bounds, &self.tables, &mut connection).await?,
            );
        }
        let is_omitted = |index: &usize| {
            locked.denied.iter().flatten().any(|it| *it == table.fields[*index].number)
                && !chunk.needs_column(*index)
        };
        let omitted: Vec<_> = (0..table.fields.len()).filter(is_omitted).collect();
        let select = Select {
            schema: &schema,
            locked: &locked,
            partition: partition(chunk),
            omitted: &omitted,
        };
        let sql = select.rows(&scope)? + "; COMMIT";
        let rows =
            RowReceiver { table, omitted, invalid_text: self.tables.state().invalid_text.clone() };
        let started = Instant::now();
        let (outcome, is_complete) = rows.receive(&mut connection, &sql, chunk).await?;
        if table.baseline.as_ref().is_some_and(|it| it.writes.is_some()) {
            self.tables.state().polling.add_query(started.elapsed());
        }
        if !is_complete {
            connection = self.take_connection().await?;
        }
        if scope != Scope::Whole {
            chunk.set_watermarks(
                ReadWatermarks::of(snapshot, bounds, &self.tables, &mut connection).await?,
            );
        }
        (self.connection, self.locked) = (Some(connection), Some(locked));
        Ok(outcome)
    }

    /// Starts the read's transaction. Returns nothing unless the table is as the stream has it.
    async fn begin(
        &self,
        connection: &mut Connection,
        chunk: &Chunk,
        (oid, table): (u32, &Table),
    ) -> Result<Option<LockedTable>> {
        let (Server { options, .. }, publications) = self.tables.server()?;
        let read_shape = LockedTable::statement(
            connection,
            &publications,
            &sql_name(chunk.table()),
            &table.key,
            partition(chunk),
            self.partly_granted.contains(&oid),
        )
        .await?;
        let read_fingerprint =
            Fingerprint::statement(connection, oid, table, &publications).await?;
        // If the client disappears, the server must release the lock.
        let idle = millis(options.read_timeout.max(Duration::from_secs(1)));
        // One round trip, since a snapshot of many small tables is mostly these statements.
        let sql = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; \
             SET idle_in_transaction_session_timeout = {idle}; SET tcp_user_timeout = {idle}; \
             {read_shape}; {read_fingerprint}"
        );
        // A row is missing if the table was dropped, or its name is now another table's.
        let [locked, fingerprint] = &connection.query(&sql).await?[..] else { return Ok(None) };
        let mut locked: LockedTable = from_json(locked)?;
        let fingerprint = Fingerprint::from_row(fingerprint)?;
        // It has left the table since its read was asked for.
        if partition(chunk).is_some_and(|leaf| !fingerprint.has_leaf(leaf)) {
            locked.partition_constraint = Some("false".into());
        }
        let is_admitted = table.baseline.as_ref().is_some_and(|it| it.admits(&fingerprint));
        Ok(Some(locked).filter(|locked| is_admitted && locked.fits(oid, table)))
    }

    async fn first_row(&mut self, sql: &str) -> Result<Option<crate::client::Row>> {
        let mut connection = self.take_connection().await?;
        let rows = match connection.query(sql).await {
            Err(error) if is_retryable(&error) => Vec::new(),
            rows => rows?,
        };
        self.connection = Some(connection);
        Ok(rows.into_iter().next())
    }
}

/// Whether the error comes from a lock, or from DDL that the stream has not reached yet.
fn is_retryable(error: &Error) -> bool {
    let retryable =
        [code::LOCKED, code::DEADLOCK, code::NO_TABLE, code::NO_SCHEMA, code::INVALID_TEXT];
    error_code(error).is_some_and(|found| retryable.contains(&found))
}

/// The oid of the chunk's partition, which may have been detached since.
fn partition(chunk: &Chunk) -> Option<u32> {
    chunk.part()?.parse().ok()
}

#[async_trait]
impl TableSession for SnapshotSession {
    async fn read(&mut self, chunk: &mut Chunk) -> Result<ReadOutcome> {
        match self.try_read(chunk).await {
            Err(error) if is_retryable(&error) => Ok(ReadOutcome::Later(error.to_string())),
            // A new table's GRANT may be the next statement.
            Err(error) if error_code(&error) == Some(code::DENIED) && chunk.failed_attempts() < ATTEMPTS_WHILE_DENIED => Ok(ReadOutcome::Later(error.to_string())),
            Err(error) if error_code(&error) == Some(code::DENIED) => Err(error.with_hint(format!(
                "GRANT SELECT ON {} to the role, with USAGE on its schema and BYPASSRLS if it has \
                 row security; or exclude the table",
                sql_name(chunk.table())
            ))),
            outcome => outcome,
        }
    }

    async fn split(&mut self, chunk: &Chunk) -> Result<Option<String>> {
        let (Scope::Range { after: Some(after), limit, .. }, Some(locked)) =
            (chunk.scope(), &self.locked)
        else {
            return Ok(None);
        };
        let catalog = self.tables.catalog.at(chunk.position(), &FORMAT)?;
        let Some((_, table)) = catalog.find(chunk.table()) else { return Ok(None) };
        // Halving a range of integers costs no scan.
        let is_integer = matches!(chunk.table().key(), [only] if matches!(table.fields[*only].kind, ColumnKind::Int(_)));
        let offset = (!is_integer).then(|| limit * cdc_core::source::CHUNKS_PER_SPLIT);
        let sql =
            Select { schema: chunk.table(), locked, partition: partition(chunk), omitted: &[] }
                .key_at(chunk.scope(), offset)?;
        let Some(key) = self.first_row(&sql).await? else { return Ok(None) };
        if !is_integer {
            return FORMAT.write(&key).map(Some);
        }
        let number = |key| field(key, 0)?.parse().map_err(Error::fatal);
        let middle =
            cdc_core::source::integer_split(number(&FORMAT.read(after)?)?, number(&key)?, *limit);
        middle.map(|middle| FORMAT.write(&[middle.to_string()])).transpose()
    }

    async fn estimate(&mut self, chunk: &Chunk) -> Result<Option<u64>> {
        if chunk.part().is_some() {
            return Ok(None);
        }
        // Unlike `reltuples`, the planner has a figure for a table that was never analyzed.
        let sql = format!("EXPLAIN (FORMAT JSON) SELECT FROM {}", sql_name(chunk.table()));
        let Some(row) = self.first_row(&sql).await? else { return Ok(None) };
        let plans: serde_json::Value = field(&row, 0)?.parse().map_err(Error::fatal)?;
        Ok(plans[0]["Plan"]["Plan Rows"].as_f64().map(|rows| rows as u64))
    }

    async fn log_end(&mut self) -> Result<Option<Box<dyn LogEnd>>> {
        let connection = match &mut self.lag_connection {
            Some(connection) => connection,
            none => none.insert(Server::find(&self.tables.options).await?.1),
        };
        Ok(Some(Box::new(server::head(connection).await?)))
    }

    async fn close(self: Box<Self>) {
        for connection in self.connection.into_iter().chain(self.lag_connection) {
            connection.close().await;
        }
    }
}
