//! A batch's buffers.

use std::sync::Arc;

use super::{
    cells::{Cell, Heap, Span},
    foreign_key::ForeignKey,
    op::Op,
    part::Part,
    place::Place,
    schema::TableSchema,
    schema_change::SchemaChange,
};
use crate::error::{Error, Result};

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
    pub(super) cascades: Vec<StoredCascade>,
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
    Cascade(u32),
    Schema(u32),
    Statement(Span),
    /// Its cells.
    Message(Span),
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

/// The default is an inexact one.
#[derive(Clone, Default)]
pub(super) struct StoredCascade {
    pub(super) key: Option<Arc<ForeignKey>>,
    /// No image, the before image, or both.
    pub(super) cells: Span,
    pub(super) follows_all_reads: bool,
}

#[derive(Clone)]
pub(super) struct StoredTransaction {
    pub(super) id: Span,
    pub(super) committed_at: i64,
    pub(super) details: Span,
    pub(super) part: Part,
}

impl Contents {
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
            + of(&self.cascades, retained)
    }
}
