use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use async_trait::async_trait;

use super::{
    chunk::{Chunk, ReadOutcome},
    sql::SqlSession,
    watermarks::LogEnd,
};
use crate::{
    check::AdminContext,
    checkpoint::Position,
    error::{Error, Result},
    model::{Row, TableName, TableSchema},
};

/// A source's access to its tables, for snapshots.
///
/// Keys and bounds are text that only the reader understands. They are stored with the checkpoint.
#[async_trait]
pub trait TableReader: Send + Sync + 'static {
    /// The tables that are captured at a position of this source, less any that its filter now
    /// leaves out. It asks no server.
    fn tables(&self, at: &Position) -> Result<Vec<Arc<TableSchema>>>;

    /// The tables that the filter matches on the server now, to try transforms against. The source
    /// need not be running.
    async fn inventory(&self, _cx: &AdminContext) -> Result<Inventory> {
        Ok(Inventory::default())
    }

    /// A row's key, for [`Scope::Keys`](crate::source::Scope::Keys). With none, all of its table is read.
    fn key(&self, _key: Row<'_>) -> Option<String> {
        None
    }

    /// Whether a column that an insert leaves out holds its default. If not, the row is read.
    fn inserts_omit_defaults(&self) -> bool {
        false
    }

    /// A session, which connects when it is first used.
    fn session(self: Arc<Self>) -> Box<dyn TableSession>;

    /// One for views. If `is_following`, it must ask the server whose log the source follows.
    /// Otherwise any will do, and the source need not be running.
    fn sql_session(self: Arc<Self>, _is_following: bool) -> Option<Box<dyn SqlSession>> {
        None
    }
}

/// The answer of [`TableReader::inventory`].
#[derive(Clone, Debug, Default)]
pub struct Inventory {
    pub(crate) tables: Vec<Arc<TableSchema>>,
    pub(crate) without_old_values: HashMap<TableName, Error>,
    pub(crate) denied_columns: HashMap<TableName, Vec<(usize, Error)>>,
    pub(crate) unreliable: HashMap<TableName, Error>,
    pub(crate) hidden: HashSet<TableName>,
}

impl Inventory {
    /// Adds a table. Unless its updates and deletes come with the whole old row, `old_values` is an
    /// error that names the setting, with the fix as its hint.
    pub fn add(&mut self, table: Arc<TableSchema>, old_values: Result<()>) {
        self.without_old_values
            .extend(old_values.err().map(|error| (TableName::of(&table), error)));
        self.tables.push(table);
    }

    /// Says that the account may not read the column at this index. A pipeline with transforms is
    /// refused with `denial` if it [needs](Chunk::needs_column) the column.
    pub fn deny_column(&mut self, table: &TableSchema, column: usize, denial: Error) {
        self.denied_columns.entry(TableName::of(table)).or_default().push((column, denial));
    }

    /// Says that a table is [captured](crate::Source::capture_also) only for a view.
    pub fn hide(&mut self, table: &TableSchema) {
        self.hidden.insert(TableName::of(table));
    }

    /// Says why some of a table's changes do not reach the log, so that no view may use it.
    pub fn distrust(&mut self, table: &TableSchema, reason: Error) {
        self.unreliable.insert(TableName::of(table), reason);
    }
}

/// Reads one chunk at a time. After an error or a cancelled call it is dropped.
#[async_trait]
pub trait TableSession: Send {
    /// Reads the rows of the chunk's [scope](Chunk::scope), with the values that the log would give.
    ///
    /// It must see every transaction up to the chunk's [position](Chunk::position), which a server
    /// may log before it is visible. It need not guard against a logged change of the schema: the rows,
    /// or a fatal error that follows [`Chunk::set_watermarks`], are discarded if there was one.
    async fn read(&mut self, chunk: &mut Chunk) -> Result<ReadOutcome>;

    /// A bound that divides the chunk's range, for two sessions to read.
    async fn split(&mut self, _chunk: &Chunk) -> Result<Option<String>> {
        Ok(None)
    }

    /// Roughly how many rows the chunk's table has.
    async fn estimate(&mut self, _chunk: &Chunk) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Where the log ends now, for the lag and for verification. The source need not be running.
    async fn log_end(&mut self) -> Result<Option<Box<dyn LogEnd>>> {
        Ok(None)
    }

    /// Disconnects, when there is nothing left to read.
    async fn close(self: Box<Self>) {}
}

/// Stands in for the reader of a source that has none.
pub(crate) struct NoTables;

pub(crate) fn unreadable() -> Error {
    Error::fatal("this source cannot read existing rows")
}

impl TableReader for NoTables {
    fn tables(&self, _at: &Position) -> Result<Vec<Arc<TableSchema>>> {
        Ok(Vec::new())
    }

    fn session(self: Arc<Self>) -> Box<dyn TableSession> {
        Box::new(Self)
    }
}

#[async_trait]
impl TableSession for NoTables {
    async fn read(&mut self, _chunk: &mut Chunk) -> Result<ReadOutcome> {
        Err(unreadable())
    }
}
