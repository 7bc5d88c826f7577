//! What views need of a source.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{
    checkpoint::Position,
    error::Result,
    model::{
        BatchBuilder, Change, Column, DateTime, Event, Op, Place, Row, RowWriter, TableSchema,
        Value,
    },
};

/// The SQL that a source's server speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// MySQL's and MariaDB's, with backslash escapes and with names between backticks.
    MySql,
    /// Postgres's.
    Postgres,
}

/// Runs the queries of [views](crate::View). It connects when it is first used, and is dropped after
/// an error or a cancelled call.
#[async_trait]
pub trait SqlSession: Send {
    /// Says why a query might not yet see these changes, or all that was written to these tables
    /// before `at`. With `None` it would.
    async fn awaited(
        &mut self,
        at: &Position,
        changes: &[Change<'_>],
        tables: &[Arc<TableSchema>],
    ) -> Result<Option<String>>;

    /// Runs one SELECT. Its values are those that the log would give. Returns `None` if the
    /// [answer](QueryResult::bytes) grows past `most_bytes`. A wait for a lock ends in a transient error.
    async fn query(&mut self, sql: &str, most_bytes: usize) -> Result<Option<QueryResult>>;

    /// SQL for a value of this column, if it can be written.
    fn literal(&self, column: &Column, value: Value<'_>) -> Option<String>;

    /// Disconnects.
    async fn close(self: Box<Self>) {}
}

/// The result of a SELECT.
pub struct QueryResult {
    schema: Arc<TableSchema>,
    rows: BatchBuilder,
}

impl QueryResult {
    /// One with no rows yet.
    pub fn new(columns: Vec<Column>) -> Result<Self> {
        let mut rows = BatchBuilder::new();
        rows.begin("answer", DateTime::from_unix_micros(0), [])?;
        Ok(Self { schema: TableSchema::new("the", "answer", columns, Vec::new())?, rows })
    }

    /// Adds a row, for which `write` pushes a value for every column.
    #[inline]
    pub fn push(&mut self, write: impl FnOnce(&mut RowWriter<'_>) -> Result<()>) -> Result<()> {
        self.rows.change(&self.schema, Op::Read, Place::default(), write)
    }

    /// Its columns, as a table's.
    pub fn schema(&self) -> &Arc<TableSchema> {
        &self.schema
    }

    /// Its rows.
    pub fn rows(&self) -> impl DoubleEndedIterator<Item = Row<'_>> {
        self.rows.events().filter_map(|event| match event {
            Event::Change(change) => change.after(),
            _ => None,
        })
    }

    /// The size of its rows.
    pub fn bytes(&self) -> usize {
        self.rows.bytes()
    }
}

opaque_debug!(QueryResult);
