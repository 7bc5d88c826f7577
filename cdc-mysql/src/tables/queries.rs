//! The queries of views.

use std::sync::Arc;

use cdc_core::{
    Change, Column, Error, ErrorKind, Position, Result, TableSchema, Value, async_trait,
    source::{QueryResult, Scope, SqlSession, TableReader},
};

use super::{
    Tables,
    select::{self, Select},
    visibility::{Visibility, all_logged, sees_commits},
};
use crate::{
    client::{Options, QueryClient, ResultColumn, code, error_code, reclassify},
    cursor::FORMAT,
    schema::{ColumnType, Kind},
    server::Settings,
    values::{Encodings, RowDecoder, Scratch},
};

/// As for a snapshot, but SQL is read as a default server reads it.
const SETTINGS: &[&str] = &[
    "SET character_set_results = NULL, sql_mode = 'ONLY_FULL_GROUP_BY,ALLOW_INVALID_DATES', \
     innodb_lock_wait_timeout = 1, max_sort_length = 16384, sort_buffer_size = 2097152 \
     /*!50708 , max_execution_time = 0 */ /*M! , max_statement_time = 0 */",
    "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
];
const KEYS_PER_WAIT: usize = 500;

pub(super) struct ViewSession {
    tables: Arc<Tables>,
    is_following: bool,
    open: Option<ViewConnection>,
}

struct ViewConnection {
    client: QueryClient,
    settings: Settings,
    encodings: Encodings,
    sees_commits: bool,
}

impl ViewConnection {
    async fn new(options: Options) -> Result<Self> {
        let mut client = QueryClient::new(options).with_settings(SETTINGS);
        let connection = client.connection().await?;
        let settings = Settings::read(connection).await?;
        let encodings = Encodings::read(connection, &settings).await?;
        let sees_commits = !settings.is_mariadb() && sees_commits(connection).await?;
        client.query_timeout = cdc_core::source::view_timeout(client.options.read_timeout);
        Ok(Self { client, settings, encodings, sees_commits })
    }

    async fn query(
        &mut self,
        sql: &str,
        most_bytes: usize,
        mut scratch: Scratch,
    ) -> Result<Option<QueryResult>> {
        let statement = self.client.connection().await?.prepare(sql).await?;
        let statement = match self.load_charsets(&statement.result_columns).await? {
            // That may have taken so long that the connection is a new one.
            true => self.client.connection().await?.prepare(sql).await?,
            false => statement,
        };
        let connection = self.client.connection().await?;
        let result_columns = connection.execute(&statement).await?;
        let types: Vec<_> =
            result_columns.iter().map(|it| column_type(it, &self.encodings)).collect();
        let column = |(number, of): (usize, &ColumnType)| {
            Column::new(format!("{number}"), of.data_type(), of.to_string())
        };
        let mut answer = QueryResult::new((1..).zip(&types).map(column).collect())?;
        let types: Vec<_> = types.iter().collect();
        let row_decoder = RowDecoder::new(answer.schema().clone(), &types, &self.encodings);
        while let Some(packet) = connection.next_row().await? {
            answer.push(|row| {
                row_decoder.read_selected(&result_columns, packet, &mut scratch, row)
            })?;
            if answer.bytes() > most_bytes {
                self.client.discard_connection();
                return Ok(None);
            }
        }
        connection.close_statement(statement).await.map(|()| Some(answer))
    }

    /// Returns whether any was new.
    async fn load_charsets(&mut self, result_columns: &[ResultColumn]) -> Result<bool> {
        let names = result_columns.iter().filter_map(|it| column_type(it, &self.encodings).charset);
        let new: Vec<_> = names.filter(|name| self.encodings.get(name).is_none()).collect();
        for name in &new {
            self.encodings.load(name, &mut self.client).await?;
        }
        Ok(!new.is_empty())
    }
}

/// An ENUM and a SET come as text.
fn column_type(column: &ResultColumn, encodings: &Encodings) -> ColumnType {
    use mysql_common::constants::ColumnType::*;
    let ResultColumn { width, decimals, unsigned, .. } = *column;
    let fraction = decimals.min(6).into();
    let (kind, length) = match column.kind {
        MYSQL_TYPE_DECIMAL | MYSQL_TYPE_NEWDECIMAL => {
            let marks = u32::from(decimals > 0) + u32::from(!unsigned);
            (Kind::Decimal, width.saturating_sub(marks).max(decimals.max(1).into()))
        }
        MYSQL_TYPE_TINY => (Kind::Integer(1), 0),
        MYSQL_TYPE_SHORT => (Kind::Integer(2), 0),
        MYSQL_TYPE_LONG => (Kind::Integer(4), 0),
        MYSQL_TYPE_FLOAT => (Kind::Float, 0),
        MYSQL_TYPE_DOUBLE => (Kind::Double, 0),
        MYSQL_TYPE_TIMESTAMP => (Kind::Timestamp, fraction),
        MYSQL_TYPE_LONGLONG => (Kind::Integer(8), 0),
        MYSQL_TYPE_INT24 => (Kind::Integer(3), 0),
        MYSQL_TYPE_DATE => (Kind::Date, 0),
        MYSQL_TYPE_TIME => (Kind::Time, fraction),
        MYSQL_TYPE_DATETIME => (Kind::DateTime, fraction),
        MYSQL_TYPE_YEAR => (Kind::Year, 0),
        MYSQL_TYPE_BIT => (Kind::Bit, width.min(64)),
        MYSQL_TYPE_VECTOR => (Kind::Vector, width / 4),
        MYSQL_TYPE_JSON => (Kind::Json, 0),
        MYSQL_TYPE_GEOMETRY => (Kind::Geometry(0), 0),
        _ => (Kind::Blob(4), 0),
    };
    let charset = encodings.of_collation(column.collation);
    ColumnType {
        length,
        scale: if kind == Kind::Decimal { decimals } else { 0 },
        unsigned: unsigned && matches!(kind, Kind::Integer(_)),
        charset: charset.filter(|it| kind == Kind::Blob(4) && *it != "binary").map(String::from),
        ..ColumnType::of(kind)
    }
}

impl ViewSession {
    pub(super) fn new(tables: Arc<Tables>, is_following: bool) -> Self {
        Self { tables, is_following, open: None }
    }

    async fn open(&mut self) -> Result<&mut ViewConnection> {
        match &mut self.open {
            Some(open) => Ok(open),
            none if self.is_following => {
                Ok(none.insert(ViewConnection::new(self.tables.options()?).await?))
            }
            none => Ok(none.insert(self.tables.at_any_host(ViewConnection::new).await?)),
        }
    }

    /// A transaction becomes visible all at once, so one row of each is enough to wait for.
    fn rows_of(&self, changes: &[Change<'_>]) -> Vec<(Arc<TableSchema>, Scope)> {
        let mut rows: Vec<(Arc<TableSchema>, Scope)> = Vec::new();
        let is_together = |a: &Change<'_>, b: &Change<'_>| {
            a.meta().transaction().id() == b.meta().transaction().id()
        };
        for transaction in changes.chunk_by(is_together) {
            let mut keyed = transaction.iter().filter(|it| !it.meta().schema().key().is_empty());
            let found = keyed.find_map(|it| Some((it.meta().schema(), self.tables.key(it.key())?)));
            let Some((table, key)) = found else {
                let table = transaction[0].meta().schema();
                rows.retain(|(other, _)| other != table);
                rows.push((table.clone(), Scope::Whole));
                continue;
            };
            match rows.iter_mut().rfind(|(other, _)| other == table) {
                Some((_, Scope::Keys(keys))) if keys.len() < KEYS_PER_WAIT => keys.push(key),
                _ => rows.push((table.clone(), Scope::Keys(vec![key]))),
            }
        }
        rows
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
        let ViewConnection { client, settings, sees_commits, .. } = self.open().await?;
        match all_logged(FORMAT.read(at.cursor())?, client, settings, *sees_commits).await? {
            Visibility::Visible => return Ok(None),
            Visibility::NotYetVisible => {
                return Ok(Some("a commit is in the log, and does not show yet".into()));
            }
            Visibility::NeedsLockingRead => {}
        }
        let (catalog, whole) =
            (self.tables.catalog(at)?, tables.iter().map(|it| (it.clone(), Scope::Whole)));
        for (table, scope) in self.rows_of(changes).into_iter().chain(whole) {
            let sql = Select::new(&catalog, &table)?.waiting(&scope)?;
            match self.open().await?.client.connection().await?.query(&sql).await {
                Err(error)
                    if matches!(error_code(&error), Some(code::LOCK_TIMEOUT | code::DEADLOCK)) =>
                {
                    return Ok(Some(format!("a row of {} is locked", table.full_name())));
                }
                // The table has been altered since, and that waited for its writers.
                Err(error) if error.kind() == ErrorKind::Fatal => {}
                outcome => drop(outcome?),
            }
        }
        Ok(None)
    }

    async fn query(&mut self, sql: &str, most_bytes: usize) -> Result<Option<QueryResult>> {
        let scratch = Scratch::new(self.tables.replacements());
        let outcome = self.open().await?.query(sql, most_bytes, scratch).await;
        outcome.map_err(|error| match error_code(&error) {
            Some(code::TABLE_CHANGED | code::REPREPARE) => reclassify(error, Error::transient),
            _ => error,
        })
    }

    fn literal(&self, _column: &Column, value: Value<'_>) -> Option<String> {
        match value {
            Value::Null => Some("NULL".into()),
            Value::Json(text) => select::literal(Value::Text(text)).ok(),
            other => select::literal(other).ok(),
        }
    }

    async fn close(self: Box<Self>) {
        if let Some(mut open) = self.open {
            open.client.close().await;
        }
    }
}
