//! The source's log, and the table that it leaves.

use std::collections::BTreeMap;

#[derive(Clone)]
pub(crate) enum Entry {
    /// Each row's new note, or none for a delete. No note is written twice.
    Rows(Vec<(i64, Option<String>)>),
    Uncaptured,
    AddColumn,
    Truncate,
    /// A delete that is missing from the log, so that only a snapshot finds it.
    UnloggedDelete(i64),
}

#[derive(Clone, Default)]
pub(crate) struct Script {
    pub(crate) log: Vec<Entry>,
    /// A fault to inject, once, in the middle of the transaction with this index.
    pub(crate) fault: Option<(usize, Fault)>,
    pub(crate) has_reached_fault: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Fault {
    Fail,
    Hang,
}

impl Script {
    pub(crate) fn rows_at(&self, index: usize) -> BTreeMap<i64, String> {
        let mut rows = BTreeMap::new();
        for entry in &self.log[..index] {
            match entry {
                Entry::Rows(changes) => changes.iter().for_each(|(id, note)| match note {
                    Some(note) => drop(rows.insert(*id, note.clone())),
                    None => drop(rows.remove(id)),
                }),
                Entry::Truncate => rows.clear(),
                Entry::UnloggedDelete(id) => drop(rows.remove(id)),
                Entry::Uncaptured | Entry::AddColumn => {}
            }
        }
        rows
    }

    pub(crate) fn changes(&self, end: usize) -> Vec<(i64, Option<String>)> {
        let each = self.log[..end]
            .iter()
            .filter_map(|it| if let Entry::Rows(rows) = it { Some(rows) } else { None });
        each.flatten().cloned().collect()
    }

    pub(crate) fn has_added_column(&self, index: usize) -> bool {
        self.log[..index].iter().any(|entry| matches!(entry, Entry::AddColumn))
    }
}
