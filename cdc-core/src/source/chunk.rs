//! One read, as a session sees it and as it reaches the merge.

use std::{sync::Arc, time::Duration};

use tokio::sync::mpsc;

use super::watermarks::Watermarks;
use crate::{
    checkpoint::Position,
    error::{Error, Result},
    model::{Batch, BatchBuilder, DateTime, Op, Place, RowWriter, TableSchema, Value},
    warnings::Warnings,
};

/// Which rows of a table to read. Fail on a kind that you do not know.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// The first rows between two bounds, in the order of the table's key.
    Range {
        /// With none, from the first row.
        after: Option<String>,
        /// With none, to the last row.
        through: Option<String>,
        /// The most rows to read.
        limit: usize,
    },
    /// Those that have one of these [keys](crate::source::TableReader::key).
    Keys(Vec<String>),
    /// All of a table that has no key, as it is at one moment.
    Whole,
}

/// How a read ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReadOutcome {
    /// The scope has no more rows.
    Done,
    /// The range may have rows after this bound, which is that of the last row.
    More(String),
    /// It cannot be read yet for this reason, such as a lock. The log goes on meanwhile.
    Later(String),
}

/// What the merge wants read.
pub(crate) struct ReadOrder {
    /// Also the id of the transaction that delivers it.
    pub(crate) id: String,
    pub(crate) table: Arc<TableSchema>,
    pub(crate) position: Position,
    pub(crate) scope: Scope,
    pub(crate) part: Option<String>,
    /// For each column, unless all are needed.
    pub(crate) needed_columns: Vec<bool>,
    pub(crate) failed_attempts: u32,
    pub(crate) batch_bytes: usize,
    pub(crate) most_bytes: usize,
    pub(crate) wants_split: bool,
    pub(crate) wants_estimate: bool,
}

/// The rows of one read. Only a table with no key arrives in several parts.
#[derive(Default)]
pub(crate) struct ReadRows {
    pub(crate) batches: Vec<Batch>,
    pub(crate) rows: usize,
    pub(crate) bytes: usize,
    pub(crate) watermarks: Option<Box<dyn Watermarks>>,
    pub(crate) order: String,
    pub(crate) middle: Option<String>,
    pub(crate) estimate: Option<u64>,
    /// `None` until the last part.
    pub(crate) outcome: Option<Result<ReadOutcome>>,
}

impl ReadRows {
    pub(crate) fn is_last(&self) -> bool {
        self.outcome.is_some()
    }
}

/// Says what to read, and takes the rows.
pub struct Chunk {
    pub(crate) order: ReadOrder,
    /// What its rows are delivered as.
    label: Arc<TableSchema>,
    warnings: Warnings,
    builder: BatchBuilder,
    offset: u64,
    count: u64,
    pub(crate) arrival: ReadRows,
    /// For the parts before the last.
    out: mpsc::Sender<ReadRows>,
}

impl Chunk {
    pub(crate) fn new(order: ReadOrder, warnings: Warnings, out: mpsc::Sender<ReadRows>) -> Self {
        Self {
            label: order.table.clone(),
            order,
            warnings,
            builder: BatchBuilder::new(),
            offset: 0,
            count: 0,
            arrival: ReadRows::default(),
            out,
        }
    }

    /// The table, as it is at the [position](Self::position).
    pub fn table(&self) -> &Arc<TableSchema> {
        &self.order.table
    }

    /// How far the log had been delivered when this read began.
    pub fn position(&self) -> &Position {
        &self.order.position
    }

    /// Which rows to read.
    pub fn scope(&self) -> &Scope {
        &self.order.scope
    }

    /// Whether the column at this index is in the key, is delivered, or is read by a transform.
    /// If it is not, and the account may not read it, push NULL in its place.
    pub fn needs_column(&self, column: usize) -> bool {
        self.order.needed_columns.get(column).is_none_or(|is_needed| *is_needed)
    }

    /// The [part](crate::source::Reread::Part) of the table to which the scope is confined, if any.
    pub fn part(&self) -> Option<&str> {
        self.order.part.as_deref()
    }

    /// How many reads of the table in a row have come to nothing.
    pub fn failed_attempts(&self) -> u32 {
        self.order.failed_attempts
    }

    /// How long its query may be silent. It doubles with each failed attempt, so that a query which
    /// is merely slow gets there in the end.
    pub fn timeout(&self, read_timeout: Duration) -> Duration {
        read_timeout.saturating_mul(1 << self.failed_attempts().min(8))
    }

    /// Where to count lossy conversions.
    pub fn warnings(&self) -> &Warnings {
        &self.warnings
    }

    /// Call it before the first row, and also if there are none.
    ///
    /// `order` is text that changes when the order of the keys does with no change of the schema,
    /// as with a new collation. The table then starts again. `details` are those of the rows'
    /// [transaction](crate::Transaction::details), and `offset` that of their [`Place`].
    pub fn begin<'a>(
        &mut self,
        order: String,
        details: impl IntoIterator<Item = (&'static str, Value<'a>)>,
        offset: u64,
    ) -> Result<()> {
        (self.arrival.order, self.offset) = (order, offset);
        self.builder.begin(&self.order.id, DateTime::now(), details)
    }

    /// Says which transactions the read saw. With [`Scope::Whole`], call it before the first row.
    pub fn set_watermarks(&mut self, watermarks: impl Watermarks) {
        self.arrival.watermarks = Some(Box::new(watermarks));
    }

    /// Adds a row, for which `write` pushes a value for every column.
    ///
    /// Returns whether there is room for another. Only a range can run out of it, and then ends
    /// with [`ReadOutcome::More`].
    #[inline]
    pub async fn push(
        &mut self,
        write: impl FnOnce(&mut RowWriter<'_>) -> Result<()>,
    ) -> Result<bool> {
        let place = Place::new(self.count).in_record(self.offset, 0);
        self.builder.change(&self.label, Op::Read, place, write)?;
        self.count += 1;
        if self.builder.bytes() < self.order.batch_bytes {
            return Ok(true);
        }
        self.finish_batch();
        match self.order.scope {
            Scope::Range { .. } => Ok(self.arrival.bytes < self.order.most_bytes),
            Scope::Keys(_) => Ok(true),
            Scope::Whole => {
                let sent = self.out.send(std::mem::take(&mut self.arrival)).await;
                sent.map(|()| true).map_err(|_| Error::transient("the read is no longer wanted"))
            }
        }
    }

    /// Has another table read, whose rows go by the name of this one.
    pub(crate) fn read_in_its_place(&mut self, other: Arc<TableSchema>) -> Result<()> {
        let (columns, key) = (other.columns().into(), other.key().into());
        self.label = TableSchema::new(self.label.namespace(), self.label.name(), columns, key)?;
        self.order.table = other;
        self.order.needed_columns.clear();
        Ok(())
    }

    fn finish_batch(&mut self) {
        self.arrival.bytes += self.builder.bytes();
        let batch = self.builder.finish();
        self.arrival.rows += batch.change_count();
        self.arrival.batches.push(batch);
    }

    /// Ends the transaction of the rows that have been pushed.
    pub(crate) fn commit(&mut self) -> Result<()> {
        if self.count > 0 {
            self.builder.commit()?;
            self.finish_batch();
        }
        Ok(())
    }
}

opaque_debug!(Chunk);
