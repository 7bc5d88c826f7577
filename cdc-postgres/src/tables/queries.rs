//! The queries of views.

use std::sync::Arc;

use cdc_core::{
    Change, Column, Error, Position, Result, TableSchema, Value, async_trait,
    source::{QueryResult, SqlSession},
};
use cdc_net::malformed;

use super::{
    Tables, literal,
    visibility::{invisible_xid, xid_of},
};
use crate::{
    client::{self, Connection, SessionKind, data, server_error},
    cursor::FORMAT,
    pgoutput::{Datum, TypeId},
    schema::{Type, Types},
    server::Server,
    transactions::PgSnapshot,
    values::{InvalidText, Scratch, ValueMismatch},
    wire::{Reader, backend},
};

/// Functions and operators are found as in any other session of the role.
const SETTINGS: &str = "RESET search_path; SET row_security = off; \
    SET default_transaction_read_only = on; SET max_parallel_workers_per_gather = 0";

pub(super) struct ViewSession {
    tables: Arc<Tables>,
    is_following: bool,
    /// A query takes it, and puts it back only after reading the whole answer.
    connection: Option<Connection>,
    types: Types,
}

enum Received {
    Rows(Box<QueryResult>),
    TooMuch,
    /// The types of the result's columns, some of which must be looked up first.
    Unknown(Vec<TypeId>),
}

impl ViewSession {
    pub(super) fn new(tables: Arc<Tables>, is_following: bool) -> Self {
        Self { tables, is_following, connection: None, types: Types::default() }
    }

    async fn take_connection(&mut self) -> Result<Connection> {
        if let Some(connection) = self.connection.take() {
            return Ok(connection);
        }
        let mut connection = match self.is_following {
            true => self.tables.server()?.0.connect(SessionKind::Rows).await?,
            false => Server::find(&self.tables.options).await?.0.connect(SessionKind::Rows).await?,
        };
        let timeout = cdc_core::source::view_timeout(self.tables.options.read_timeout);
        // An answer that nobody is left to read would keep its tables locked.
        let unread = client::millis(timeout);
        connection.query(&format!("{SETTINGS}; SET tcp_user_timeout = {unread}")).await?;
        connection.raw()?.incoming.timeout = timeout;
        Ok(connection)
    }
}

/// From the description of a result.
fn type_ids(body: &[u8]) -> Result<Vec<TypeId>> {
    let mut reader = Reader::new(body);
    let count = reader.u16()?;
    let column = |_| {
        let _name = reader.text()?;
        let _table_and_column = reader.take(6)?;
        let oid = reader.u32()?;
        let _size = reader.u16()?;
        let modifier = reader.u32()?;
        let _format = reader.u16()?;
        Ok((oid, modifier as i32))
    };
    (0..count).map(column).collect()
}

async fn receive(
    connection: &mut Connection,
    types: &Types,
    invalid_text: &InvalidText,
    most_bytes: usize,
) -> Result<Received> {
    let mut received = None;
    let mut columns = Vec::<&Type>::new();
    let mut scratch = Scratch::default();
    loop {
        match (connection.raw()?.incoming.next().await?, &mut received) {
            ((backend::ROW_DESCRIPTION, body), _) => {
                let ids = type_ids(body)?;
                columns = ids.iter().filter_map(|id| types.get(*id)).collect();
                let column = |(number, of): (usize, &&Type)| {
                    Column::new(format!("{number}"), of.kind.data_type(), &of.name)
                };
                received = Some(match columns.len() == ids.len() {
                    true => Received::Rows(
                        QueryResult::new((1..).zip(&columns).map(column).collect())?.into(),
                    ),
                    false => Received::Unknown(ids),
                });
            }
            ((backend::DATA_ROW, body), Some(Received::Rows(answer))) => {
                let schema = answer.schema().clone();
                answer.push(|row| {
                    for (index, (of, datum)) in columns.iter().zip(data(body)?).enumerate() {
                        match datum? {
                            Datum::Text(text) => of.kind.push(text, row, &mut scratch),
                            Datum::Invalid(bytes) => of.kind.push(
                                &invalid_text.replace(bytes, &schema, index)?,
                                row,
                                &mut scratch,
                            ),
                            Datum::Null | Datum::Unchanged => {
                                row.push(Value::Null);
                                Ok(())
                            }
                        }
                        .map_err(|it| mismatch_error(it, of))?;
                    }
                    Ok(())
                })?;
                if answer.bytes() > most_bytes {
                    return Ok(Received::TooMuch);
                }
            }
            ((backend::ERROR_RESPONSE, body), _) => return Err(server_error(body)),
            ((backend::READY_FOR_QUERY, _), _) => break,
            _notice_or_unwanted_row => {}
        }
    }
    connection.raw()?.mark_answered();
    received.ok_or_else(|| malformed("rows were expected"))
}

fn mismatch_error(mismatch: ValueMismatch, Type { name, .. }: &Type) -> Error {
    match mismatch {
        ValueMismatch::Label(_) => Error::transient(format!("{name} has a new label")),
        _ => malformed(&format!("a value is not a valid {name}")),
    }
}

#[async_trait]
impl SqlSession for ViewSession {
    async fn awaited(
        &mut self,
        at: &Position,
        changes: &[Change<'_>],
        tables: &[Arc<TableSchema>],
    ) -> Result<Option<String>> {
        let mut connection = self.take_connection().await?;
        let catalog = self.tables.catalog.at(at, &FORMAT)?;
        let snapshot = PgSnapshot::now(&mut connection).await?;
        let mut xids = changes.iter().filter_map(|change| xid_of(change.meta().transaction()));
        let mut xid = xids.find(|xid| !connection.is_standby && !snapshot.has_ended(*xid));
        for table in tables.iter().filter_map(|table| catalog.find(table)) {
            xid = xid.or(invisible_xid(&self.tables, &mut connection, table).await?);
        }
        self.connection = Some(connection);
        Ok(xid.map(|xid| format!("transaction {xid} has not ended, or is not visible yet")))
    }

    async fn query(&mut self, sql: &str, most_bytes: usize) -> Result<Option<QueryResult>> {
        let mut connection = self.take_connection().await?;
        let invalid_text = self.tables.state().invalid_text.clone();
        for _ in 0..2 {
            connection.raw()?.submit(sql).await?;
            match receive(&mut connection, &self.types, &invalid_text, most_bytes).await? {
                Received::Rows(answer) => {
                    self.connection = Some(connection);
                    return Ok(Some(*answer));
                }
                Received::TooMuch => return Ok(None),
                Received::Unknown(ids) => {
                    self.types.add(Types::load(&mut connection, ids.into_iter()).await?)
                }
            }
        }
        Err(Error::transient("the types of its columns keep changing"))
    }

    fn literal(&self, column: &Column, value: Value<'_>) -> Option<String> {
        let text = match value {
            Value::Null => "NULL".into(),
            other => client::literal(&literal::text(column, other)?),
        };
        // Untyped, it would be read as what it is compared with, which may be narrower.
        Some(format!("{text}::{}", column.source_type()))
    }

    async fn close(self: Box<Self>) {
        if let Some(connection) = self.connection {
            connection.close().await;
        }
    }
}
