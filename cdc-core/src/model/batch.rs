use std::{any::Any, fmt, sync::Arc};

use super::{
    cascade::Cascade,
    contents::{Contents, Entry, Kind, StoredCascade},
    event::{Change, Event, Meta, Transaction},
    removed_rows::RemovedRows,
    schema::TableSchema,
    value::Value,
};
use crate::error::Result;

/// Consecutive events, in commit order. It is cheap to clone, and reading it allocates nothing.
///
/// A batch can hold many transactions, and a transaction can span many batches.
#[derive(Clone, Default)]
pub struct Batch {
    pub(super) contents: Arc<Contents>,
    /// Each event's version is this plus its index.
    pub(crate) first_version: u64,
    /// What a stream needs in order to commit it.
    pub(crate) receipt: Option<Arc<dyn Any + Send + Sync>>,
}

impl Batch {
    /// Every event.
    #[inline]
    pub fn events(&self) -> impl DoubleEndedIterator<Item = Event<'_>> + ExactSizeIterator {
        self.contents.events(self.first_version)
    }

    /// The row changes alone. Code that keeps a copy of a table must also handle
    /// [`Event::Truncate`], [`Event::Cascade`] and [`Event::Schema`], and so reads
    /// [`events`](Self::events).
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
        self.schemas().map(|table| &**table)
    }

    /// The number of row changes of each table that has any, some perhaps in several parts.
    pub(crate) fn change_counts(&self) -> impl Iterator<Item = (&TableSchema, u64)> {
        let Contents { tables, entries, change_count, .. } = &*self.contents;
        let mut counts = vec![0; tables.len()];
        match &mut counts[..] {
            [only] => *only = *change_count as u64,
            _ => {
                let changes = entries.iter().filter(|entry| matches!(entry.kind, Kind::Change(_)));
                changes.for_each(|entry| counts[entry.table as usize] += 1);
            }
        }
        self.tables().zip(counts).filter(|(_, count)| *count > 0)
    }

    pub(crate) fn schemas(&self) -> impl Iterator<Item = &Arc<TableSchema>> {
        self.contents.tables.iter()
    }

    /// Each run of events of one transaction: its id, and whether it ends with the commit. A
    /// restart is a run with no id.
    pub(crate) fn transactions(&self) -> impl Iterator<Item = (Option<&str>, bool)> {
        let ends_run = |entry: &Entry| matches!(entry.kind, Kind::Commit | Kind::Restart);
        let runs = self
            .contents
            .entries
            .chunk_by(move |it, next| it.transaction == next.transaction && !ends_run(it));
        runs.filter_map(<[_]>::last).map(|last| match last.kind {
            Kind::Restart => (None, false),
            kind => (
                Some(Transaction::at(&self.contents, last.transaction).id()),
                matches!(kind, Kind::Commit),
            ),
        })
    }

    /// It looks at no event of a batch that has none.
    pub(crate) fn cascades(&self) -> impl Iterator<Item = (Meta<'_>, Cascade<'_>)> {
        let events = (!self.contents.cascades.is_empty()).then(|| self.events());
        events.into_iter().flatten().filter_map(|event| match event {
            Event::Cascade(meta, cascade) => Some((meta, cascade)),
            _ => None,
        })
    }

    /// Makes inexact the cascades that are chained to an inexact one, or to one that it lacks.
    pub(crate) fn cut_broken_chains(&mut self) {
        if self.contents.cascades.is_empty() {
            return;
        }
        for index in self.contents.broken_chains() {
            Arc::make_mut(&mut self.contents).cascades[index] = StoredCascade::default();
        }
    }

    /// Makes inexact the cascades that a copy cannot follow while these tables are being read. It may
    /// lack the parent rows of a chain. And a row whose key changes may pass from a part of its table
    /// that has yet to be read to one that has been.
    pub(crate) fn blur_cascades(&mut self, is_being_read: impl Fn(&TableSchema) -> bool) {
        let sets_values = |(_, cascade): (_, Cascade<'_>)| {
            cascade.after().is_some_and(|row| {
                row.values().any(|it| !matches!(it, Value::Absent | Value::Null))
            })
        };
        let has_updates = self.cascades().any(sets_values);
        let is_blurred = |(meta, cascade): (Meta<'_>, Cascade<'_>)| {
            let (Kind::Cascade(index), key) = (meta.entry.kind, cascade.key()?) else {
                return None;
            };
            let (table, is_chained) = (meta.schema(), cascade.before().is_none());
            let is_in_key = key.columns.iter().any(|(own, _)| table.key().contains(own));
            let may_move = is_in_key && (cascade.after().is_some() || (is_chained && has_updates));
            ((is_chained && is_being_read(&key.parent)) || (may_move && is_being_read(table)))
                .then_some(index)
        };
        for index in self.cascades().filter_map(is_blurred).collect::<Vec<_>>() {
            Arc::make_mut(&mut self.contents).cascades[index as usize] = StoredCascade::default();
        }
    }

    /// Says of each cascade whether it [follows all reads](Cascade::follows_all_reads) of its table.
    pub(crate) fn order_cascades(&mut self, has_open_read: impl Fn(&TableSchema) -> bool) {
        let Contents { entries, tables, cascades, .. } = Arc::make_mut(&mut self.contents);
        for entry in entries {
            if let Kind::Cascade(index) = entry.kind {
                cascades[index as usize].follows_all_reads =
                    !has_open_read(&tables[entry.table as usize]);
            }
        }
    }

    /// Its schema changes that have removed rows.
    pub(crate) fn removals(&self) -> impl Iterator<Item = (Meta<'_>, &RemovedRows)> {
        let events = self.has_schema_change().then(|| self.events());
        events.into_iter().flatten().filter_map(|event| match event {
            Event::Schema(meta, change) => Some((meta, change.removed_rows()?)),
            _ => None,
        })
    }

    /// Replaces the removed rows of each schema change that has some, by its table.
    pub(crate) fn set_removed_rows(&mut self, of: impl Fn(&TableSchema) -> Option<RemovedRows>) {
        if self.removals().next().is_some() {
            let changes = Arc::make_mut(&mut self.contents).schema_changes.iter_mut();
            for change in changes.filter(|it| it.removed_rows().is_some()) {
                *change = change.clone().with_removed_rows(of(change.table()));
            }
        }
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
