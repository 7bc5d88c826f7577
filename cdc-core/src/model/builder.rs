use std::sync::Arc;

use super::{
    batch::Batch,
    cascade::Cascade,
    cells::{Cell, Heap, Span},
    contents::{Contents, Entry, Kind, StoredCascade, StoredChange, StoredTransaction},
    event::{Change, Event, Transaction},
    foreign_key::ForeignKey,
    op::Op,
    part::Part,
    place::Place,
    schema::TableSchema,
    schema_change::SchemaChange,
    time::DateTime,
    value::Value,
};
use crate::error::{Error, Result};

/// With a hyphen and 16 digits of sequence, this makes a change's id at most 64 characters.
const MAX_TRANSACTION_ID: usize = 47;
/// How many of the latest tables are searched before a table is listed again.
const TABLE_LOOKBACK: usize = 8;

/// Builds batches, for sources and transforms.
///
/// ```
/// use cdc_core::{BatchBuilder, Column, DataType, DateTime, Op, TableSchema, Value, model::Place};
///
/// let id = Column::new("id", DataType::Int(32), "int");
/// let sku = TableSchema::new("shop", "sku", vec![id], vec![0])?;
///
/// let mut builder = BatchBuilder::new();
/// builder.begin("1", DateTime::from_unix_micros(0), [])?;
/// builder.change(&sku, Op::Insert, Place::new(0), |row| {
///     row.push(Value::Int(7));
///     Ok(())
/// })?;
/// builder.commit()?;
///
/// let batch = builder.finish();
/// let change = batch.changes().next().unwrap();
/// assert_eq!(change.key().get("id"), Some(Value::Int(7)));
/// # Ok::<(), cdc_core::Error>(())
/// ```
#[derive(Default)]
pub struct BatchBuilder {
    contents: Contents,
    /// Whether the last of `contents.transactions` is under way.
    in_transaction: bool,
}

/// Takes the values of one change, in [`BatchBuilder::change`].
pub struct RowWriter<'a>(&'a mut Contents);

impl RowWriter<'_> {
    /// Copies the next value into the batch.
    #[inline(always)]
    pub fn push(&mut self, value: Value<'_>) {
        let cell = self.0.heap.write(value);
        self.0.cells.push(cell);
    }

    /// Adds an [array](crate::Array) as the next value. What `write` pushes are its elements.
    pub fn array<T>(&mut self, lower_bound: i32, write: impl FnOnce(&mut Self) -> T) -> T {
        let first = self.0.cells.len();
        let outcome = write(self);
        let Contents { cells, heap, .. } = &mut *self.0;
        let start = heap.elements.len();
        heap.elements.extend(cells.drain(first..));
        cells.push(Cell::Array(Span::new(start, heap.elements.len()), lower_bound));
        outcome
    }
}

impl BatchBuilder {
    /// An empty builder.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts a transaction, to which the next events belong, in this batch and in later ones.
    ///
    /// `id` is the same on every replay, and has 1 to 47 ASCII letters, digits and hyphens.
    pub fn begin<'a>(
        &mut self,
        id: &str,
        committed_at: DateTime,
        details: impl IntoIterator<Item = (&'static str, Value<'a>)>,
    ) -> Result<()> {
        let plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        if !plain || !(1..=MAX_TRANSACTION_ID).contains(&id.len()) {
            return Err(Error::fatal(format!(
                "transaction id {id:?} is not 1 to {MAX_TRANSACTION_ID} ASCII letters, digits and \
                 hyphens"
            )));
        }
        let committed_at = committed_at.unix_micros();
        let committed_at =
            committed_at.ok_or_else(|| Error::fatal("a commit time must be a real date"))?;
        self.open(id, committed_at, details);
        Ok(())
    }

    /// Adds a row change. `write` pushes a value for every column of the old row, then of the new.
    ///
    /// A delete has only the old row, a read or an insert only the new one. An update has both, or
    /// only the new one if its key is unchanged. If this fails, no change is added.
    #[inline]
    pub fn change(
        &mut self,
        table: &Arc<TableSchema>,
        op: Op,
        place: Place,
        write: impl FnOnce(&mut RowWriter<'_>) -> Result<()>,
    ) -> Result<()> {
        let first_cell = self.contents.cells.len();
        write(&mut RowWriter(&mut self.contents))?;
        let (width, written) = (table.columns().len(), self.contents.cells.len() - first_cell);
        let has_both = op == Op::Update && written == 2 * width;
        if written != width && !has_both {
            let name = table.full_name();
            return Err(Error::fatal(format!(
                "{name} has {width} columns, but its {op} has {written} values"
            )));
        }
        if self.bytes() > u32::MAX as usize {
            return Err(Error::fatal(format!(
                "a change of {} takes its batch past 4 GiB",
                table.full_name()
            )));
        }
        let has_before = has_both || op == Op::Delete;
        let stored = StoredChange { op, has_before, first_cell: first_cell as u32, label: None };
        self.add(Kind::Change(stored), table, place)?;
        self.contents.change_count += 1;
        Ok(())
    }

    /// Labels the row change that was just added.
    pub fn label(&mut self, label: &str) -> Result<()> {
        self.contents.label(self.contents.entries.len().wrapping_sub(1), label)
    }

    /// Adds [`Event::Truncate`].
    pub fn truncate(&mut self, table: &Arc<TableSchema>, place: Place) -> Result<()> {
        self.add(Kind::Truncate, table, place)
    }

    /// Adds an exact [`Event::Cascade`]. `write` pushes a value for every column of its
    /// [`before`](crate::Cascade::before) and then of its [`after`](crate::Cascade::after), as far
    /// as it has those. If this fails, no event is added.
    pub fn cascade(
        &mut self,
        table: &Arc<TableSchema>,
        key: &Arc<ForeignKey>,
        place: Place,
        write: impl FnOnce(&mut RowWriter<'_>) -> Result<()>,
    ) -> Result<()> {
        let (first, width) = (self.contents.cells.len(), table.columns().len());
        write(&mut RowWriter(&mut self.contents))?;
        let cells = Span::new(first, self.contents.cells.len());
        let exists = |(own, referenced): &(usize, usize)| {
            *own < width && *referenced < key.parent.columns().len()
        };
        let is_sound = !key.columns.is_empty()
            && key.columns.iter().all(exists)
            && [0, width, 2 * width].contains(&cells.range().len());
        if !is_sound || self.bytes() > u32::MAX as usize {
            let name = table.full_name();
            return Err(Error::fatal(format!("a cascade does not fit {name}, or its batch")));
        }
        self.add_cascade(
            StoredCascade { key: Some(key.clone()), cells, follows_all_reads: false },
            table,
            place,
        )
    }

    /// For the cascade that has just been made from this one.
    pub(crate) fn keep_order_of(&mut self, original: Cascade<'_>) {
        if let Some(made) = self.contents.cascades.last_mut() {
            made.follows_all_reads = original.follows_all_reads();
        }
    }

    /// Adds an [`Event::Cascade`] that says only that the table must be read again.
    pub fn inexact_cascade(&mut self, table: &Arc<TableSchema>, place: Place) -> Result<()> {
        self.add_cascade(StoredCascade::default(), table, place)
    }

    /// Adds [`Event::Schema`].
    pub fn schema_change(&mut self, change: SchemaChange, place: Place) -> Result<()> {
        self.add(Kind::Schema(self.contents.schema_changes.len() as u32), change.table(), place)?;
        self.contents.schema_changes.push(change);
        Ok(())
    }

    /// Adds [`Event::Statement`].
    pub fn statement(
        &mut self,
        subject: &Arc<TableSchema>,
        text: &str,
        place: Place,
    ) -> Result<()> {
        let text = self.contents.heap.write_text(text);
        self.add(Kind::Statement(text), subject, place)
    }

    /// Adds [`Event::Message`]. `origin` has no columns.
    pub fn message<'a>(
        &mut self,
        origin: &Arc<TableSchema>,
        place: Place,
        topic: &str,
        key: Option<&[u8]>,
        payload: Option<&[u8]>,
        headers: impl IntoIterator<Item = (&'a str, &'a [u8])>,
    ) -> Result<()> {
        let first = self.contents.cells.len();
        let mut cells = RowWriter(&mut self.contents);
        cells.push(Value::Text(topic));
        [key, payload].into_iter().for_each(|it| cells.push(it.map_or(Value::Null, Value::Bytes)));
        for (name, value) in headers {
            cells.push(Value::Text(name));
            cells.push(Value::Bytes(value));
        }
        if self.bytes() > u32::MAX as usize {
            return Err(Error::fatal(format!("a message for {topic} takes its batch past 4 GiB")));
        }
        self.add(Kind::Message(Span::new(first, self.contents.cells.len())), origin, place)
    }

    /// Adds [`Event::SnapshotStart`].
    pub fn snapshot_start(&mut self, table: &Arc<TableSchema>, place: Place) -> Result<()> {
        self.add(Kind::SnapshotStart, table, place)
    }

    /// Adds [`Event::SnapshotEnd`].
    pub fn snapshot_end(
        &mut self,
        table: &Arc<TableSchema>,
        since: u64,
        place: Place,
    ) -> Result<()> {
        self.add(Kind::SnapshotEnd(since), table, place)
    }

    /// Adds [`Event::Commit`], which ends the transaction.
    pub fn commit(&mut self) -> Result<()> {
        self.commit_part(Part::Whole)
    }

    /// The same for a part of one.
    pub fn commit_part(&mut self, part: Part) -> Result<()> {
        let transaction = self.transaction()?;
        self.contents.transactions[transaction as usize].part = part;
        self.contents.entries.push(Entry {
            kind: Kind::Commit,
            table: 0,
            transaction,
            place: Place::default(),
        });
        self.in_transaction = false;
        Ok(())
    }

    /// Ends the transaction under way, if there is one, and removes its events from this batch.
    pub fn rollback(&mut self) {
        let Ok(open) = self.transaction() else { return };
        let Contents { entries, change_count, schema_changes, cascades, .. } = &mut self.contents;
        while let Some(entry) = entries
            .pop_if(|entry| entry.transaction == open && !matches!(entry.kind, Kind::Restart))
        {
            match entry.kind {
                Kind::Change(_) => *change_count -= 1,
                Kind::Schema(_) => drop(schema_changes.pop()),
                Kind::Cascade(_) => drop(cascades.pop()),
                _ => {}
            }
        }
        self.in_transaction = false;
    }

    /// Makes a transaction of another batch the current one, unless it is already.
    pub fn join(&mut self, transaction: Transaction<'_>) -> Result<()> {
        let current = self.transaction().map(|index| Transaction::at(&self.contents, index));
        if current.is_ok_and(|current| current.id() == transaction.id()) {
            return Ok(());
        }
        self.begin(transaction.id(), transaction.committed_at(), transaction.details())
    }

    /// Copies an event of another batch, with its id and its transaction.
    pub fn copy(&mut self, event: Event<'_>) -> Result<()> {
        match event {
            Event::Change(change) => self.copy_change(change),
            Event::Truncate(meta) | Event::SnapshotStart(meta) | Event::SnapshotEnd(meta, _) => {
                self.join(meta.transaction())?;
                self.add(meta.entry.kind, meta.schema(), meta.place())
            }
            Event::Cascade(meta, cascade) => {
                self.join(meta.transaction())?;
                let Some(key) = cascade.key() else {
                    return self.inexact_cascade(meta.schema(), meta.place());
                };
                self.cascade(meta.schema(), key, meta.place(), |row| {
                    let images = cascade.before().into_iter().chain(cascade.after());
                    images.flat_map(|image| image.values()).for_each(|value| row.push(value));
                    Ok(())
                })?;
                self.keep_order_of(cascade);
                Ok(())
            }
            Event::Schema(meta, change) => {
                self.join(meta.transaction())?;
                self.schema_change(change.clone(), meta.place())
            }
            Event::Statement(meta, text) => {
                self.join(meta.transaction())?;
                self.statement(meta.schema(), text, meta.place())
            }
            Event::Message(meta, it) => {
                self.join(meta.transaction())?;
                self.message(
                    meta.schema(),
                    meta.place(),
                    it.topic(),
                    it.key(),
                    it.payload(),
                    it.headers(),
                )
            }
            Event::Commit(transaction) => {
                self.join(transaction)?;
                self.commit_part(transaction.part())
            }
            Event::Restart => {
                self.contents.entries.push(Entry {
                    kind: Kind::Restart,
                    table: 0,
                    transaction: 0,
                    place: Place::default(),
                });
                Ok(())
            }
        }
    }

    /// What has been added since the last batch.
    #[inline]
    pub fn events(&self) -> impl DoubleEndedIterator<Item = Event<'_>> + ExactSizeIterator {
        self.contents.events(0)
    }

    /// The size of what has been added since the last batch.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.contents.bytes(false)
    }

    /// Takes what has been added as a batch. A transaction that is under way stays so.
    pub fn finish(&mut self) -> Batch {
        let next = room_for_as_much(&self.contents);
        let mut done = std::mem::replace(&mut self.contents, next);
        if let Some(open) = done.transactions.last().filter(|_| self.in_transaction) {
            let details = done.details[open.details.range()].iter();
            let details = details.map(|(name, cell)| (*name, done.heap.read(cell)));
            self.open(done.heap.read_text(open.id), open.committed_at, details);
        }
        if done.bytes(true) > 2 * done.bytes(false) {
            done.entries.shrink_to_fit();
            done.cells.shrink_to_fit();
            done.heap.text.shrink_to_fit();
            done.heap.bytes.shrink_to_fit();
        }
        Batch { contents: Arc::new(done), first_version: 0, receipt: None }
    }

    fn copy_change(&mut self, change: Change<'_>) -> Result<()> {
        let meta = change.meta();
        self.join(meta.transaction())?;
        self.change(meta.schema(), change.op(), meta.place(), |row| {
            for image in change.before().into_iter().chain(change.after()) {
                image.values().for_each(|value| row.push(value));
            }
            Ok(())
        })?;
        change.label().map_or(Ok(()), |label| self.label(label))
    }

    fn add_cascade(
        &mut self,
        cascade: StoredCascade,
        table: &Arc<TableSchema>,
        place: Place,
    ) -> Result<()> {
        self.add(Kind::Cascade(self.contents.cascades.len() as u32), table, place)?;
        self.contents.cascades.push(cascade);
        Ok(())
    }

    fn open<'a>(
        &mut self,
        id: &str,
        committed_at: i64,
        given: impl IntoIterator<Item = (&'static str, Value<'a>)>,
    ) {
        let Contents { heap, details, transactions, .. } = &mut self.contents;
        let first = details.len();
        details.extend(given.into_iter().map(|(name, value)| (name, heap.write(value))));
        let details = Span::new(first, details.len());
        transactions.push(StoredTransaction {
            id: heap.write_text(id),
            committed_at,
            details,
            part: Part::Whole,
        });
        self.in_transaction = true;
    }

    #[inline]
    fn transaction(&self) -> Result<u32> {
        if !self.in_transaction {
            return Err(Error::fatal(
                "an event needs a transaction: call BatchBuilder::begin first",
            ));
        }
        Ok(self.contents.transactions.len() as u32 - 1)
    }

    #[inline]
    fn add(&mut self, kind: Kind, table: &Arc<TableSchema>, place: Place) -> Result<()> {
        let transaction = self.transaction()?;
        let tables = &mut self.contents.tables;
        let mut recent = (0..tables.len()).rev().take(TABLE_LOOKBACK);
        let table = recent.find(|index| Arc::ptr_eq(&tables[*index], table)).unwrap_or_else(|| {
            tables.push(table.clone());
            tables.len() - 1
        });
        self.contents.entries.push(Entry { kind, table: table as u32, transaction, place });
        Ok(())
    }
}

/// The next batch is likely to be like the last, and growing its buffers would copy them.
fn room_for_as_much(last: &Contents) -> Contents {
    let room = |length: usize| (length + length / 8).min(1 << 20);
    let heap = Heap {
        text: String::with_capacity(room(last.heap.text.len())),
        bytes: Vec::with_capacity(room(last.heap.bytes.len())),
        elements: Vec::new(),
    };
    Contents {
        entries: Vec::with_capacity(room(last.entries.len())),
        cells: Vec::with_capacity(room(last.cells.len())),
        heap,
        ..Contents::default()
    }
}

opaque_debug!(BatchBuilder);
opaque_debug!(RowWriter<'_>);
