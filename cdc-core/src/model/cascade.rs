use std::{collections::HashSet, fmt, sync::Arc};

use super::{
    contents::{Contents, Entry, Kind, StoredCascade},
    foreign_key::ForeignKey,
    row::Row,
    schema::TableSchema,
};

/// What a foreign key may have done to a table's rows, where the log has only the parent's change.
///
/// | [`key`](Self::key) | [`before`](Self::before) | [`after`](Self::after) | Meaning |
/// |---|---|---|---|
/// | Some | Some | None | The rows with the values of `before` were deleted |
/// | Some | Some | Some | They were given the values of `after`, which are NULL for `SET NULL` |
/// | Some | None | None | *Chained*: the key acted for each parent row that a cascade changed |
/// | None | None | None | *Inexact*: any row may have changed, so the table must be read again |
///
/// The cascades of one change follow it in the same batch, with the chained ones last. To follow
/// them, apply the others in order. For each row that this deletes or changes, apply every chained
/// key whose parent is that row's table, and so on until nothing changes. NULL matches no row.
///
/// That needs a whole copy, so a chain is inexact while its parent is being read. A row that was
/// [read](crate::Op::Read) before a cascade can still arrive after it, unless that
/// [follows all reads](Self::follows_all_reads).
#[derive(Clone, Copy)]
pub struct Cascade<'a> {
    pub(super) contents: &'a Contents,
    pub(super) table: &'a TableSchema,
    pub(super) stored: &'a StoredCascade,
}

impl<'a> Cascade<'a> {
    /// The foreign key, unless it is inexact.
    pub fn key(&self) -> Option<&'a Arc<ForeignKey>> {
        self.stored.key.as_ref()
    }

    /// What the changed rows had in the key's columns. The other columns are absent.
    pub fn before(&self) -> Option<Row<'a>> {
        self.image(0)
    }

    /// What they have in those columns now, unless they were deleted.
    pub fn after(&self) -> Option<Row<'a>> {
        self.image(1)
    }

    /// Whether every row of its table that was read before it has been delivered before it.
    pub fn follows_all_reads(&self) -> bool {
        self.stored.follows_all_reads
    }

    fn image(&self, index: usize) -> Option<Row<'a>> {
        let Contents { cells, heap, .. } = self.contents;
        let width = self.table.columns().len().max(1);
        let cells = cells[self.stored.cells.range()].chunks(width).nth(index)?;
        Some(Row::new(self.table, heap, cells))
    }
}

impl fmt::Debug for Cascade<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cascade")
            .field("parent", &self.key().map(|key| key.parent.full_name()))
            .field("before", &self.before())
            .field("after", &self.after())
            .finish()
    }
}

impl Contents {
    /// The indexes of the chained cascades that cannot be followed, since the batch has no cascade
    /// of their parent, or has an inexact one.
    pub(super) fn broken_chains(&self) -> Vec<usize> {
        let cascade = |entry: &Entry| {
            let Kind::Cascade(index) = entry.kind else { return None };
            let table = self.tables[entry.table as usize].full_name();
            Some((index as usize, table, &self.cascades[index as usize]))
        };
        let (mut exact, mut inexact, mut chained) = (HashSet::new(), HashSet::new(), Vec::new());
        for (index, table, StoredCascade { key, cells, .. }) in
            self.entries.iter().filter_map(cascade)
        {
            let Some(key) = key else {
                inexact.insert(table);
                continue;
            };
            exact.insert(table);
            if cells.range().is_empty() {
                chained.push((index, table, key.parent.full_name()));
            }
        }
        let mut broken = Vec::new();
        loop {
            let count = broken.len();
            chained.retain(|(index, table, parent)| {
                let holds = exact.contains(parent) && !inexact.contains(parent);
                if !holds {
                    inexact.insert(*table);
                    broken.push(*index);
                }
                holds
            });
            if broken.len() == count {
                return broken;
            }
        }
    }
}
