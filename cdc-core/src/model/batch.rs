use std::{fmt, sync::Arc};

use super::{
    Change, Event, Meta, Op, Place, SchemaChange, TableSchema, Transaction,
    cells::{Cell, Heap, Span},
};
use crate::{Error, Result, pipeline::Receipt};

/// Consecutive events, in commit order. It is cheap to clone, and reading it allocates nothing.
///
/// A batch can hold many transactions, and a transaction can span many batches.
#[derive(Clone, Default)]
pub struct Batch {
    pub(super) contents: Arc<Contents>,
    /// Each event's version is this plus its index.
    pub(crate) first_version: u64,
    pub(crate) receipt: Option<Arc<Receipt>>,
}

#[derive(Clone, Default)]
pub(super) struct Contents {
    pub(super) entries: Vec<Entry>,
    pub(super) cells: Vec<Cell>,
    pub(super) heap: Heap,
    pub(super) tables: Vec<Arc<TableSchema>>,
    pub(super) transactions: Vec<StoredTransaction>,
    pub(super) details: Vec<(&'static str, Cell)>,
    pub(super) labels: Vec<Span>,
    pub(super) schema_changes: Vec<SchemaChange>,
    pub(super) change_count: usize,
}

/// `table` and `transaction` index the lists of those names, for the kinds that have them.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) kind: Kind,
    pub(super) table: u32,
    pub(super) transaction: u32,
    pub(super) place: Place,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Change(StoredChange),
    Truncate,
    Schema(u32),
    Statement(Span),
    Commit,
    SnapshotStart,
    SnapshotEnd(u64),
    Restart,
}

/// Its cells start at `first_cell`: the before image if it has one, then the after image.
#[derive(Clone, Copy)]
pub(super) struct StoredChange {
    pub(super) op: Op,
    pub(super) has_before: bool,
    pub(super) first_cell: u32,
    pub(super) label: Option<u32>,
}

#[derive(Clone)]
pub(super) struct StoredTransaction {
    pub(super) id: Span,
    pub(super) committed_at: i64,
    pub(super) details: Span,
}

impl Contents {
    #[inline]
    pub(super) fn events(
        &self,
        first_version: u64,
    ) -> impl DoubleEndedIterator<Item = Event<'_>> + ExactSizeIterator {
        self.entries.iter().enumerate().map(move |(index, entry)| {
            let meta = Meta { contents: self, entry, version: first_version + index as u64 };
            match entry.kind {
                Kind::Change(stored) => Event::Change(Change { meta, stored }),
                Kind::Truncate => Event::Truncate(meta),
                Kind::Schema(index) => Event::Schema(meta, &self.schema_changes[index as usize]),
                Kind::Statement(text) => Event::Statement(meta, self.heap.read_text(text)),
                Kind::Commit => Event::Commit(Transaction::at(self, entry.transaction)),
                Kind::SnapshotStart => Event::SnapshotStart(meta),
                Kind::SnapshotEnd(since) => Event::SnapshotEnd(meta, since),
                Kind::Restart => Event::Restart,
            }
        })
    }

    pub(super) fn label(&mut self, event: usize, label: &str) -> Result<()> {
        let Some(Entry { kind: Kind::Change(change), .. }) = self.entries.get_mut(event) else {
            return Err(Error::fatal("only a row change can have a label"));
        };
        change.label = Some(self.labels.len() as u32);
        self.labels.push(self.heap.write_text(label));
        Ok(())
    }

    /// The size of the buffers: what is in use of them, or all that they retain.
    #[inline]
    pub(super) fn bytes(&self, retained: bool) -> usize {
        fn of<T>(list: &Vec<T>, retained: bool) -> usize {
            size_of::<T>() * if retained { list.capacity() } else { list.len() }
        }
        let text = if retained { self.heap.text.capacity() } else { self.heap.text.len() };
        text + of(&self.heap.bytes, retained)
            + of(&self.heap.elements, retained)
            + of(&self.entries, retained)
            + of(&self.cells, retained)
            + of(&self.tables, retained)
            + of(&self.transactions, retained)
            + of(&self.details, retained)
            + of(&self.labels, retained)
    }
}

impl Batch {
    /// Every event.
    #[inline]
    pub fn events(&self) -> impl DoubleEndedIterator<Item = Event<'_>> + ExactSizeIterator {
        self.contents.events(self.first_version)
    }

    /// The row changes alone. Code that keeps a copy of a table must also handle
    /// [`Event::Truncate`] and [`Event::Schema`], and so reads [`events`](Self::events).
    #[inline]
    pub fn changes(&self) -> impl DoubleEndedIterator<Item = Change<'_>> {
        self.events().filter_map(|event| match event {
            Event::Change(change) => Some(change),
            _ => None,
        })
    }

    /// Labels the row change at this index of its [events](Self::events). It copies the batch only
    /// if that has a clone.
    pub fn label(&mut self, event: usize, label: &str) -> Result<()> {
        Arc::make_mut(&mut self.contents).label(event, label)
    }

    /// The number of row changes.
    pub fn change_count(&self) -> usize {
        self.contents.change_count
    }

    /// Whether it has no event at all.
    pub fn is_empty(&self) -> bool {
        self.contents.entries.is_empty()
    }

    /// The memory that holding this batch retains, apart from the schemas that batches share.
    pub fn memory_bytes(&self) -> usize {
        size_of::<Contents>() + self.contents.bytes(true)
    }

    /// Those that its events are about, some perhaps more than once.
    pub(crate) fn tables(&self) -> impl Iterator<Item = &TableSchema> {
        self.contents.tables.iter().map(|table| &**table)
    }

    pub(crate) fn has_schema_change(&self) -> bool {
        !self.contents.schema_changes.is_empty()
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.events()).finish()
    }
}
