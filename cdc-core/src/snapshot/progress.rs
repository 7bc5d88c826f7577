//! What is left to read. It is part of the checkpoint.

use std::{collections::VecDeque, fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{TableFilter, TableSchema};

/// A namespace and a name, either of which can have a dot in it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Name(Arc<(String, String)>);

impl Name {
    pub(crate) fn new(namespace: &str, name: &str) -> Self {
        Self(Arc::new((namespace.into(), name.into())))
    }

    pub(crate) fn of(table: &TableSchema) -> Self {
        Self::new(table.namespace(), table.name())
    }

    pub(crate) fn is(&self, table: &TableSchema) -> bool {
        self.0.1 == table.name() && self.0.0 == table.namespace()
    }

    pub(crate) fn matches(&self, filter: &TableFilter) -> bool {
        filter.matches(&self.0.0, &self.0.1)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0.0, self.0.1)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Some of this may not have been asked for, and so ends when snapshots are turned off.
    pub(super) is_automatic: bool,
    pub(crate) waiting: VecDeque<Name>,
    pub(crate) reading: Vec<Reading>,
    /// The rows to read again, oldest first. No list is empty.
    pub(super) keys: Vec<(Name, Vec<String>)>,
    /// The parts that wait to be read, each until nothing else of its table is being read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) parts: Vec<(Name, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Reading {
    pub(crate) table: Name,
    /// Only this part is read, with no event for its start or its end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) part: Option<String>,
    /// The version at its start, once that has been delivered.
    pub(super) since: Option<u64>,
    /// The order that the bounds are in.
    pub(super) order: Option<String>,
    pub(super) ranges: Vec<Range>,
    /// Another snapshot of the table must follow this one.
    pub(super) is_owed_again: bool,
    pub(crate) rows: u64,
    pub(crate) estimate: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Range {
    pub(super) after: Option<String>,
    pub(super) through: Option<String>,
}

impl Reading {
    pub(super) fn new(table: Name, part: Option<String>) -> Self {
        let ranges = vec![Range::default()];
        Self {
            table,
            part,
            since: None,
            order: None,
            ranges,
            is_owed_again: false,
            rows: 0,
            estimate: None,
        }
    }
}

impl Progress {
    pub(crate) fn is_empty(&self) -> bool {
        !self.has_tables() && self.keys.is_empty()
    }

    pub(crate) fn has_tables(&self) -> bool {
        !self.waiting.is_empty() || !self.reading.is_empty() || !self.parts.is_empty()
    }

    /// Those that are being read, or wait for that.
    pub(crate) fn tables(&self) -> impl Iterator<Item = &Name> {
        let parts = self.parts.iter().map(|(table, _)| table);
        self.reading.iter().map(|reading| &reading.table).chain(&self.waiting).chain(parts)
    }

    /// Those that are being read, or wait for that.
    pub(super) fn parts(&self) -> impl Iterator<Item = (&Name, &String)> {
        let reading = self.reading.iter().filter_map(|it| Some((&it.table, it.part.as_ref()?)));
        reading.chain(self.parts.iter().map(|(table, part)| (table, part)))
    }

    pub(crate) fn queued_keys(&self) -> impl Iterator<Item = (Name, String)> {
        self.keys
            .iter()
            .flat_map(|(table, keys)| keys.iter().map(|key| (table.clone(), key.clone())))
    }

    pub(super) fn reading(&self, table: &Name) -> Option<&Reading> {
        self.reading.iter().find(|reading| reading.table == *table)
    }

    pub(super) fn reading_mut(&mut self, table: &Name) -> Option<&mut Reading> {
        self.reading.iter_mut().find(|reading| reading.table == *table)
    }

    pub(super) fn keys(&self, table: &Name) -> &[String] {
        self.keys.iter().find(|(name, _)| name == table).map_or(&[], |(_, keys)| keys)
    }

    /// Whether a snapshot that has yet to start will read all of it.
    pub(super) fn will_start(&self, table: &Name) -> bool {
        self.waiting.contains(table) || self.reading(table).is_some_and(|it| it.is_owed_again)
    }

    /// Whether it has been started, and no chunk of it has been delivered.
    pub(super) fn has_read_nothing(&self, table: &Name) -> bool {
        self.reading(table).is_some_and(|it| it.order.is_none())
    }

    /// Whether some of its rows have been delivered, and others are owed.
    pub(super) fn is_under_way(&self, table: &Name) -> bool {
        self.reading(table).is_some()
            || !self.keys(table).is_empty()
            || self.parts.iter().any(|(name, _)| name == table)
    }

    /// Takes the next table that waits, or else the next part.
    pub(super) fn start_next(&mut self) -> Option<Reading> {
        if let Some(table) = self.waiting.pop_front() {
            return Some(Reading::new(table, None));
        }
        let (table, part) = self.parts.remove(self.next_part()?);
        Some(Reading::new(table, Some(part)))
    }

    pub(super) fn next_part(&self) -> Option<usize> {
        self.parts.iter().position(|(table, _)| self.reading(table).is_none())
    }

    pub(super) fn retain(&mut self, keeps: impl Fn(&Name) -> bool) {
        self.waiting.retain(&keeps);
        self.reading.retain(|reading| keeps(&reading.table));
        self.keys.retain(|(table, _)| keeps(table));
        self.parts.retain(|(table, _)| keeps(table));
    }

    pub(super) fn rename(&mut self, old: &Name, new: &Name) {
        let reading = self.reading.iter_mut().map(|reading| &mut reading.table);
        let keys = self.keys.iter_mut().map(|(table, _)| table);
        let keys = keys.chain(self.parts.iter_mut().map(|(table, _)| table));
        for name in self.waiting.iter_mut().chain(reading).chain(keys).filter(|it| *it == old) {
            name.clone_from(new);
        }
    }

    pub(super) fn push_key(&mut self, table: &Name, key: String) {
        match self.keys.iter_mut().find(|(name, _)| name == table) {
            Some((_, keys)) => keys.push(key),
            None => self.keys.push((table.clone(), vec![key])),
        }
    }

    pub(super) fn pop_keys(&mut self, table: &Name, count: usize) {
        self.keys.retain_mut(|(name, keys)| {
            keys.drain(..if name == table { count } else { 0 });
            !keys.is_empty()
        });
    }

    /// Roughly what a copy takes.
    pub(crate) fn memory_bytes(&self) -> usize {
        let keys = self.keys.iter().flat_map(|(_, keys)| keys);
        self.waiting.len() * size_of::<Name>()
            + self.parts.len() * size_of::<(Name, String)>()
            + self.reading.len() * size_of::<Reading>()
            + keys.map(|key| size_of::<String>() + key.len()).sum::<usize>()
    }
}
