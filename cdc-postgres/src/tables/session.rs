use std::{sync::Arc, time::Duration};

use cdc_core::{
    Chunk, Error, LogEnd, Outcome, Result, RowWriter, Scope, TableSession, Value, async_trait,
};
use cdc_wire::malformed;

use super::{
    Tables,
    select::{Select, sql_name},
    shape::Shape,
    visibility::{Seen, hidden},
};
use crate::{
    client::{
        Connection, Purpose, array, code, error_code, field, literal, millis, server_error, texts,
    },
    cursor::{Cursor, FORMAT},
    schema::{Field, Table},
    server::{self, Server},
    values::{Kind, Misfit, Scratch},
};

/// Row security must be an error, and not hide rows. Poor statistics must not make each chunk sort
/// the rest of its table.
const SETTINGS: &str = "SET row_security = off; SET enable_sort = off; \
    SET max_parallel_workers_per_gather = 0; SET plan_cache_mode = force_generic_plan; \
    SET lock_timeout = 1000; \
    SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'transaction_timeout'";
const ATTEMPTS_WHILE_DENIED: u32 = 20;
const BEHIND: &str = "its definition has changed, and the stream has yet to get there";

pub(super) struct Session {
    tables: Arc<Tables>,
    connection: Option<Connection>,
    /// At the latest read.
    shape: Option<Shape>,
    /// For asking where the log ends, whether the source is running or not.
    lookout: Option<Connection>,
}

impl Session {
    pub(super) fn new(tables: Arc<Tables>) -> Self {
        Self { tables, connection: None, shape: None, lookout: None }
    }

    /// It is put back only if it is left between transactions.
    async fn take_connection(&mut self) -> Result<Connection> {
        if let Some(connection) = self.connection.take() {
            return Ok(connection);
        }
        let (server, publications) = self.tables.server()?;
        let mut connection = server.connect(Purpose::Queries).await?;
        connection.query(SETTINGS).await?;
        Shape::prepare(&mut connection, &publications).await?;
        Ok(connection)
    }

    async fn try_read(&mut self, chunk: &mut Chunk) -> Result<Outcome> {
        let (schema, scope) = (chunk.table().clone(), chunk.scope().clone());
        let catalog = self.tables.catalog.at(chunk.position(), &FORMAT)?;
        let (oid, table) =
            catalog.find(&schema).ok_or_else(|| Error::fatal("it is not captured"))?;
        let mut connection = self.take_connection().await?;
        if let Some(xid) = hidden(&self.tables, &mut connection, (oid, table)).await? {
            self.connection = Some(connection);
            return Ok(Outcome::Later(format!(
                "transaction {xid} has not ended, or does not show yet"
            )));
        }

        // If this side is lost, the lock must not outlast it. But a table with no key is sent only
        // as fast as the sinks take it.
        let (Server { options, .. }, _) = self.tables.server()?;
        let idle = millis(options.read_timeout.max(Duration::from_secs(1)));
        let unread = if scope == Scope::Whole { 0 } else { idle };
        // A table that is rewritten after the view is taken reads as empty, so the lock is first.
        let name = sql_name(&schema);
        let key = table.key.iter().map(i16::to_string).collect::<Vec<_>>();
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; \
             SET idle_in_transaction_session_timeout = {idle}; SET tcp_user_timeout = {unread}; \
             LOCK TABLE {name} IN ACCESS SHARE MODE; EXECUTE shape({}, {})",
            literal(&name),
            array(key, "int2")
        );
        let shape: Shape = serde_json::from_str(&connection.text(&begin).await?)
            .map_err(|cause| malformed(&cause.to_string()))?;
        if !shape.fits(oid, table) {
            connection.query("ROLLBACK").await?;
            self.connection = Some(connection);
            return Ok(Outcome::Later(BEHIND.into()));
        }
        connection.inbox.timeout = cdc_wire::patience(options.read_timeout, chunk);
        let details = [
            ("connector", Value::Text("postgresql")),
            ("database", Value::Text(&options.database)),
        ];
        let order: Vec<_> = shape.key.iter().map(|column| column.collation).collect();
        let at = FORMAT.read::<Cursor>(chunk.position().cursor())?.lsn;
        chunk.begin(format!("{order:?}"), details, at.0)?;

        let (view, written) = (shape.view.clone(), shape.written);
        if scope == Scope::Whole {
            chunk.set_watermarks(
                Seen::of(view.clone(), written, &self.tables, &mut connection).await?,
            );
        }
        let sql = Select { schema: &schema, shape: &shape }.rows(&scope)? + "; COMMIT";
        let (outcome, is_complete) = receive(&mut connection, &sql, table, chunk).await?;
        if !is_complete {
            connection = self.take_connection().await?;
        }
        if scope != Scope::Whole {
            chunk.set_watermarks(Seen::of(view, written, &self.tables, &mut connection).await?);
        }
        (self.connection, self.shape) = (Some(connection), Some(shape));
        Ok(outcome)
    }

    async fn first_row(&mut self, sql: &str) -> Result<Option<crate::client::Row>> {
        let mut connection = self.take_connection().await?;
        let rows = match connection.query(sql).await {
            Err(error) if is_passing(&error) => Vec::new(),
            rows => rows?,
        };
        self.connection = Some(connection);
        Ok(rows.into_iter().next())
    }
}

/// A lock, or DDL that the stream will show.
fn is_passing(error: &Error) -> bool {
    let passing =
        [code::LOCKED, code::DEADLOCK, code::NO_TABLE, code::NO_SCHEMA, code::INVALID_TEXT];
    error_code(error).is_some_and(|found| passing.contains(&found))
}

/// Also returns whether the connection has had all of its answer.
async fn receive(
    connection: &mut Connection,
    sql: &str,
    table: &Table,
    chunk: &mut Chunk,
) -> Result<(Outcome, bool)> {
    let limit = if let Scope::Range { limit, .. } = chunk.scope() { *limit } else { usize::MAX };
    let (mut count, mut outcome, mut scratch) = (0, Outcome::Done, Scratch::default());
    connection.submit(sql).await?;
    loop {
        let body = match connection.inbox.next().await? {
            (b'D', body) => body,
            (b'E', body) => return Err(server_error(body)),
            (b'Z', _) => break,
            _description_or_notice => continue,
        };
        let mut is_behind = false;
        let pushed = chunk.push(|row| {
            table.fields.iter().zip(texts(body)?).try_for_each(|(field, text)| {
                push(field, text?, row, &mut scratch).map_err(|misfit| {
                    is_behind = misfit != Misfit::Malformed;
                    let Field { name, type_name, .. } = field;
                    malformed(&format!("column {name} has a value that is no {type_name}"))
                })
            })
        });
        let has_room = match pushed.await {
            Err(_) if is_behind => return Ok((Outcome::Later(BEHIND.into()), false)),
            has_room => has_room?,
        };
        count += 1;
        if count == limit || !has_room {
            let texts = texts(body)?.collect::<Result<Vec<_>>>()?;
            let key: Vec<_> = chunk.table().key().iter().map(|index| texts[*index]).collect();
            outcome = Outcome::More(FORMAT.write(&key)?);
        }
        if !has_room {
            return Ok((outcome, false));
        }
    }
    connection.mark_answered();
    Ok((outcome, true))
}

#[inline(always)]
fn push(
    field: &Field,
    text: Option<&str>,
    row: &mut RowWriter<'_>,
    scratch: &mut Scratch,
) -> Result<(), Misfit> {
    match text {
        Some(text) => return field.kind.push(text, row, scratch),
        None if field.nullable => row.push(Value::Null),
        None => return Err(Misfit::Null),
    }
    Ok(())
}

#[async_trait]
impl TableSession for Session {
    async fn read(&mut self, chunk: &mut Chunk) -> Result<Outcome> {
        match self.try_read(chunk).await {
            Err(error) if is_passing(&error) => Ok(Outcome::Later(error.to_string())),
            // A new table's GRANT may be the next statement.
            Err(error) if error_code(&error) == Some(code::DENIED) && chunk.failed_attempts() < ATTEMPTS_WHILE_DENIED => Ok(Outcome::Later(error.to_string())),
            Err(error) if error_code(&error) == Some(code::DENIED) => Err(error.with_hint(format!(
                "GRANT SELECT ON {} to the role, with USAGE on its schema and BYPASSRLS if it has \
                 row security; or exclude the table, or set snapshot = \"never\"",
                sql_name(chunk.table())
            ))),
            outcome => outcome,
        }
    }

    async fn split(&mut self, chunk: &Chunk) -> Result<Option<String>> {
        let (Scope::Range { after: Some(after), limit, .. }, Some(shape)) =
            (chunk.scope(), &self.shape)
        else {
            return Ok(None);
        };
        let catalog = self.tables.catalog.at(chunk.position(), &FORMAT)?;
        // Halving a range of integers costs no scan.
        let is_integer = match (catalog.find(chunk.table()), chunk.table().key()) {
            (Some((_, table)), [only]) => matches!(table.fields[*only].kind, Kind::Int(_)),
            _ => false,
        };
        let offset = (!is_integer).then(|| limit * cdc_wire::CHUNKS_PER_SPLIT);
        let sql = Select { schema: chunk.table(), shape }.key_at(chunk.scope(), offset)?;
        let Some(key) = self.first_row(&sql).await? else { return Ok(None) };
        if !is_integer {
            return FORMAT.write(&key).map(Some);
        }
        let number = |key| field(key, 0)?.parse().map_err(Error::fatal);
        let middle = cdc_wire::middle(number(&FORMAT.read(after)?)?, number(&key)?, *limit);
        middle.map(|middle| FORMAT.write(&[middle.to_string()])).transpose()
    }

    async fn estimate(&mut self, chunk: &Chunk) -> Result<Option<u64>> {
        // Unlike `reltuples`, the planner has a figure for a table that was never analyzed.
        let sql = format!("EXPLAIN (FORMAT JSON) SELECT FROM {}", sql_name(chunk.table()));
        let Some(row) = self.first_row(&sql).await? else { return Ok(None) };
        let plans: serde_json::Value = field(&row, 0)?.parse().map_err(Error::fatal)?;
        Ok(plans[0]["Plan"]["Plan Rows"].as_f64().map(|rows| rows as u64))
    }

    async fn log_end(&mut self) -> Result<Option<Box<dyn LogEnd>>> {
        let connection = match &mut self.lookout {
            Some(connection) => connection,
            none => none.insert(Server::find(&self.tables.options).await?.1),
        };
        Ok(Some(Box::new(server::head(connection).await?)))
    }

    async fn close(self: Box<Self>) {
        for connection in self.connection.into_iter().chain(self.lookout) {
            connection.close().await;
        }
    }
}
