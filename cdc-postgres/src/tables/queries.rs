//! The queries of views.

use std::sync::Arc;

use cdc_core::{
    Change, Column, Error, Position, Result, TableSchema, Value, async_trait,
    source::{QueryResult, SqlSession},
};
use cdc_net::malformed;

use super::{
    Tables, literal,
    visibility::{hidden, xid_of},
};
use crate::{
    client::{self, Connection, Purpose, data, server_error},
    cursor::FORMAT,
    pgoutput::{Datum, TypeId},
    schema::{Type, Types},
    server::Server,
    transactions::View,
    values::{InvalidText, Misfit, Scratch},
    wire::Reader,
};

/// Functions and operators are found as in any other session of the role.
const SETTINGS: &str = "RESET search_path; SET row_security = off; \
    SET default_transaction_read_only = on; SET max_parallel_workers_per_gather = 0";

pub(super) struct Queries {
    tables: Arc<Tables>,
    is_following: bool,
    /// It is put back only if it has had all of its answer.
    connection: Option<Connection>,
    types: Types,
}

enum Received {
    Rows(Box<QueryResult>),
    TooMuch,
    /// The types of its columns, of which some have yet to be looked up.
    Unknown(Vec<TypeId>),
}

impl Queries {
    pub(super) fn new(tables: Arc<Tables>, is_following: bool) -> Self {
        Self { tables, is_following, connection: None, types: Types::default() }
    }

    async fn take_connection(&mut self) -> Result<Connection> {
        if let Some(connection) = self.connection.take() {
            return Ok(connection);
        }
        let mut connection = match self.is_following {
            true => self.tables.server()?.0.connect(Purpose::Queries).await?,
            false => Server::find(&self.tables.options).await?.1,
        };
        let patience = cdc_core::source::view_timeout(self.tables.options.read_timeout);
        // An answer that nobody is left to read would keep its tables locked.
        let unread = client::millis(patience);
        connection.query(&format!("{SETTINGS}; SET tcp_user_timeout = {unread}")).await?;
        connection.inbox.timeout = patience;
        Ok(connection)
    }
}

/// From the description of a result.
fn type_ids(body: &[u8]) -> Result<Vec<TypeId>> {
    let mut reader = Reader::new(body);
    let count = reader.u16()?;
    let column = |_| {
        let (_name, _table_and_column) = (reader.text()?, reader.take(6)?);
        let (oid, _size, modifier, _format) =
            (reader.u32()?, reader.u16()?, reader.u32()?, reader.u16()?);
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
    let (mut received, mut columns) = (None, Vec::<&Type>::new());
    let mut scratch = Scratch::default();
    loop {
        match (connection.inbox.next().await?, &mut received) {
            ((b'T', body), _) => {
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
            ((b'D', body), Some(Received::Rows(answer))) => {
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
                        .map_err(|it| misfit(it, of))?;
                    }
                    Ok(())
                })?;
                if answer.bytes() > most_bytes {
                    return Ok(Received::TooMuch);
                }
            }
            ((b'E', body), _) => return Err(server_error(body)),
            ((b'Z', _), _) => break,
            _notice_or_unwanted_row => {}
        }
    }
    connection.mark_answered();
    received.ok_or_else(|| malformed("rows were expected"))
}

fn misfit(misfit: Misfit, Type { name, .. }: &Type) -> Error {
    match misfit {
        Misfit::Label(_) => Error::transient(format!("{name} has a new label")),
        _ => malformed(&format!("a value is no {name}")),
    }
}

#[async_trait]
impl SqlSession for Queries {
    async fn awaited(
        &mut self,
        at: &Position,
        changes: &[Change<'_>],
        tables: &[Arc<TableSchema>],
    ) -> Result<Option<String>> {
        let (mut connection, catalog) =
            (self.take_connection().await?, self.tables.catalog.at(at, &FORMAT)?);
        let view = View::now(&mut connection).await?;
        let mut xids = changes.iter().filter_map(|change| xid_of(change.meta().transaction()));
        let mut xid = xids.find(|xid| !connection.is_standby && !view.has_ended(*xid));
        for table in tables.iter().filter_map(|table| catalog.find(table)) {
            xid = xid.or(hidden(&self.tables, &mut connection, table).await?);
        }
        self.connection = Some(connection);
        Ok(xid.map(|xid| format!("transaction {xid} has not ended, or does not show yet")))
    }

    async fn query(&mut self, sql: &str, most_bytes: usize) -> Result<Option<QueryResult>> {
        let mut connection = self.take_connection().await?;
        let invalid_text = self.tables.run().invalid_text.clone();
        for _ in 0..2 {
            connection.submit(sql).await?;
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
