//! One read, as a session sees it and as it reaches the merge.

use std::{
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use tokio::sync::mpsc;

use super::{Outcome, TableSession, Watermarks};
use crate::{
    Batch, BatchBuilder, DateTime, Error, ErrorKind, Op, Place, Position, Result, RowWriter,
    TableSchema, Value, Warnings,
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
    /// Those that have one of these [keys](crate::TableReader::key).
    Keys(Vec<String>),
    /// All of a table that has no key, as it is at one moment.
    Whole,
}

/// What the merge wants read.
pub(crate) struct Order {
    /// Also the id of the transaction that delivers it.
    pub(crate) id: String,
    pub(crate) table: Arc<TableSchema>,
    pub(crate) position: Position,
    pub(crate) scope: Scope,
    pub(super) part: Option<String>,
    /// For each column, unless all are needed.
    pub(crate) needed_columns: Vec<bool>,
    pub(super) delays: u32,
    pub(super) batch_bytes: usize,
    pub(super) most_bytes: usize,
    pub(super) wants_split: bool,
    pub(super) wants_estimate: bool,
}

/// The rows of one read. Only a table with no key arrives in several parts.
#[derive(Default)]
pub(crate) struct Arrival {
    pub(super) batches: Vec<Batch>,
    pub(crate) rows: usize,
    pub(super) bytes: usize,
    pub(super) watermarks: Option<Box<dyn Watermarks>>,
    pub(super) order: String,
    pub(super) middle: Option<String>,
    pub(super) estimate: Option<u64>,
    /// `None` until the last part.
    pub(super) outcome: Option<Result<Outcome>>,
}

/// The session comes back with the last part, if it is fit for another read.
pub(crate) type Report = (Arrival, Option<Box<dyn TableSession>>);

impl Arrival {
    pub(crate) fn is_last(&self) -> bool {
        self.outcome.is_some()
    }
}

/// Says what to read, and takes the rows.
pub struct Chunk {
    order: Order,
    /// What its rows are delivered as.
    label: Arc<TableSchema>,
    warnings: Warnings,
    builder: BatchBuilder,
    offset: u64,
    count: u64,
    arrival: Arrival,
    out: mpsc::Sender<Report>,
}

pub(super) fn now() -> DateTime {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    DateTime::from_unix_micros(since_epoch.as_micros() as i64)
}

impl Chunk {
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

    /// The [part](crate::Reread::Part) of the table to which the scope is confined, if any.
    pub fn part(&self) -> Option<&str> {
        self.order.part.as_deref()
    }

    /// How many reads of the table in a row have come to nothing.
    pub fn failed_attempts(&self) -> u32 {
        self.order.delays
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
        self.builder.begin(&self.order.id, now(), details)
    }

    /// Says which transactions the read saw. With [`Scope::Whole`], call it before the first row.
    pub fn set_watermarks(&mut self, watermarks: impl Watermarks) {
        self.arrival.watermarks = Some(Box::new(watermarks));
    }

    /// Adds a row, for which `write` pushes a value for every column.
    ///
    /// Returns whether there is room for another. Only a range can run out of it, and then ends
    /// with [`Outcome::More`].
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
                let sent = self.out.send((std::mem::take(&mut self.arrival), None)).await;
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

    /// Carries out an order, and sends what it finds to `out`.
    pub(crate) async fn read(
        order: Order,
        mut session: Box<dyn TableSession>,
        warnings: Warnings,
        out: mpsc::Sender<Report>,
    ) {
        let (builder, arrival) = Default::default();
        let label = order.table.clone();
        let mut chunk = Self { order, label, warnings, builder, offset: 0, count: 0, arrival, out };
        let outcome = chunk.fill(&mut *session).await;
        let place = format!("reading {}", chunk.table().full_name());
        let session = outcome.is_ok().then_some(session);
        chunk.arrival.outcome = Some(outcome.map_err(|error| error.context(place)));
        // If the merge has lost interest, nothing is owed.
        let _ = chunk.out.send((chunk.arrival, session)).await;
    }

    async fn fill(&mut self, session: &mut dyn TableSession) -> Result<Outcome> {
        if self.order.wants_estimate && self.order.scope == Scope::Whole {
            self.arrival.estimate = advice(session.estimate(self).await)?;
        }
        let outcome = session.read(self).await?;
        if self.count > 0 {
            self.builder.commit()?;
            self.finish_batch();
        }
        if let (Outcome::More(last), Scope::Range { after, .. }) = (&outcome, &mut self.order.scope)
        {
            if after.replace(last.clone()).as_ref() == Some(last) {
                return Err(Error::fatal(format!("the rows after the key {last} end with it")));
            }
            if self.order.wants_split {
                self.arrival.middle = advice(session.split(self).await)?;
            }
            if self.order.wants_estimate {
                self.arrival.estimate = advice(session.estimate(self).await)?;
            }
        }
        Ok(outcome)
    }
}

/// The snapshot can do without it, and the table may just have changed.
fn advice<T>(answer: Result<Option<T>>) -> Result<Option<T>> {
    answer.or_else(|error| if error.kind() == ErrorKind::Fatal { Ok(None) } else { Err(error) })
}
