//! The captured tables at the reader's place, and the events that take them to the next.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    sync::Arc,
};

use cdc_core::{Result, SchemaChange, TableFilter, TableSchema, source::CursorFormat};
use serde::{Deserialize, Serialize};

use super::{Table, TableChange, steps};
use crate::cursor::FORMAT;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Catalog {
    /// How many changes have been made.
    revision: u64,
    /// By oid, which a rename keeps and a new table of the same name does not.
    tables: BTreeMap<u32, Table>,
    /// A table that this transaction or a later one created has no rows from before the pipeline.
    #[serde(default)]
    pub(super) since: u64,
    /// The filter under which that is so.
    #[serde(default)]
    patterns: Option<String>,
    #[serde(skip)]
    is_changed: bool,
    /// Those whose [baseline](super::Baseline) is uncertain.
    #[serde(skip)]
    uncertain: BTreeSet<u32>,
    /// Those that have been built since their tables last changed.
    #[serde(skip)]
    built: BTreeMap<u32, Arc<TableSchema>>,
}

/// An event that is due keeps its id through an upgrade.
const ID_FORMAT: CursorFormat = CursorFormat { version: 1, ..FORMAT };

/// Events that take effect together.
pub(crate) struct Revision {
    /// It does not come from the log, since a replay may notice the same change at another place.
    pub(crate) id: String,
    pub(crate) changes: Vec<SchemaChange>,
}

impl Catalog {
    /// A table that the filter no longer has is forgotten, and not dropped.
    pub(crate) fn from_stored(text: &str, filter: &TableFilter) -> Result<Self> {
        let mut catalog: Self = FORMAT.read(text)?;
        let count = catalog.tables.len();
        catalog.tables.retain(|oid, table| table.is_in(filter, *oid));
        catalog.is_changed = catalog.tables.len() != count;
        let uncertain = catalog.tables.iter().filter(|(_, table)| is_uncertain(table));
        catalog.uncertain = uncertain.map(|(oid, _)| *oid).collect();
        Ok(catalog)
    }

    /// With other patterns than before, a table that is older than `xid` is only new to the filter.
    pub(crate) fn set_filter(&mut self, patterns: &str, xid: u64) {
        if self.patterns.as_deref() != Some(patterns) {
            (self.patterns, self.since) = (Some(patterns.into()), self.since.max(xid));
            self.is_changed = true;
        }
    }

    pub(crate) fn tables_mut(&mut self) -> impl Iterator<Item = (u32, &mut Table)> {
        self.built.clear();
        self.tables.iter_mut().map(|(oid, table)| (*oid, table))
    }

    pub(crate) fn uncertain(&self) -> impl Iterator<Item = &Table> {
        self.uncertain.iter().filter_map(|oid| self.tables.get(oid))
    }

    /// Records that a row of partition `leaf` was sent under the name of `root`. Returns the tables
    /// whose baselines changed.
    pub(super) fn note_partition(
        &mut self,
        root: u32,
        leaf: u32,
        xid: u32,
        may_be_detached: bool,
    ) -> Vec<u32> {
        let mut changed = Vec::new();
        for (oid, table) in &mut self.tables {
            let Some(baseline) = &mut table.baseline else { continue };
            let is_changed = match *oid == root {
                true => baseline.note_partition(leaf, xid, may_be_detached),
                false => baseline.note_foreign_row(leaf),
            };
            changed.extend(is_changed.then_some(oid));
        }
        self.is_changed |= !changed.is_empty();
        changed
    }

    /// Marks a table to be read again at its next scan. Returns its oid, if it is captured.
    pub(super) fn note_stale(&mut self, oid: u32) -> Vec<u32> {
        let Some(table) = self.tables.get_mut(&oid) else { return Vec::new() };
        *table.baseline.as_mut().map_or(&mut table.is_stale, |it| &mut it.is_stale) = true;
        self.is_changed = true;
        vec![oid]
    }

    /// The text to store, if it is not what was stored last.
    pub(crate) fn take_changed(&mut self) -> Result<Option<String>> {
        std::mem::take(&mut self.is_changed).then(|| FORMAT.write(self)).transpose()
    }

    pub(crate) fn starting_with(tables: impl Iterator<Item = (u32, Table)>) -> Self {
        Self { tables: tables.collect(), is_changed: true, ..Self::default() }
    }

    pub(crate) fn get(&self, oid: u32) -> Option<&Table> {
        self.tables.get(&oid)
    }

    pub(crate) fn find(&self, schema: &TableSchema) -> Option<(u32, &Table)> {
        let is_named =
            |table: &Table| table.name == schema.name() && table.namespace == schema.namespace();
        self.tables.iter().find(|(_, table)| is_named(table)).map(|(oid, table)| (*oid, table))
    }

    pub(crate) fn schemas(&self) -> Result<Vec<Arc<TableSchema>>> {
        self.tables.values().map(Table::schema).collect()
    }

    /// The same, for a caller that asks after each change.
    pub(crate) fn cached_schemas(&mut self) -> Result<Vec<Arc<TableSchema>>> {
        for (oid, table) in &self.tables {
            if let Entry::Vacant(entry) = self.built.entry(*oid) {
                entry.insert(table.schema()?);
            }
        }
        Ok(self.built.values().cloned().collect())
    }

    pub(crate) fn oids(&self) -> impl Iterator<Item = u32> {
        self.tables.keys().copied()
    }

    /// Another table that has the name which the one with `oid` is to take.
    pub(crate) fn name_conflict(&self, oid: u32, table: &Table) -> Option<(u32, &Table)> {
        if self.get(oid).is_some_and(|old| old.has_name_of(table)) {
            return None;
        }
        self.tables
            .iter()
            .find(|(_, other)| other.has_name_of(table))
            .map(|(oid, other)| (*oid, other))
    }

    /// Whether [`define`](Self::define) would have events for this.
    pub(crate) fn differs(&self, oid: u32, new: Option<&TableChange>) -> bool {
        match (self.get(oid), new) {
            (Some(old), Some(new)) => new.is_rewritten || !old.looks_like(&new.table),
            (old, new) => old.is_some() || new.is_some(),
        }
    }

    /// Gives a table its new shape, or with none drops it.
    pub(crate) fn define(
        &mut self,
        oid: u32,
        new: Option<TableChange>,
    ) -> Result<Option<Revision>> {
        let changes = match (self.get(oid), &new) {
            (Some(old), Some(new)) => alterations(old, new)?,
            // Nothing shows whether it had rows before it was published.
            (None, Some(new)) => {
                vec![SchemaChange::create(new.table.schema()?).with_unlogged_rows(true)]
            }
            (Some(old), None) => vec![SchemaChange::drop(old.schema()?)],
            (None, None) => Vec::new(),
        };
        let new = new.map(|new| new.table);
        self.built.remove(&oid);
        self.is_changed |= self.get(oid) != new.as_ref();
        let shape = new.clone().map(|new| Table { baseline: None, ..new });
        let checksum = crc32fast::hash(ID_FORMAT.write(&shape)?.as_bytes());
        match new.as_ref().is_some_and(is_uncertain) {
            true => self.uncertain.insert(oid),
            false => self.uncertain.remove(&oid),
        };
        match new {
            Some(new) => self.tables.insert(oid, new),
            None => self.tables.remove(&oid),
        };
        if changes.is_empty() {
            return Ok(None);
        }
        self.revision += 1;
        Ok(Some(Revision {
            id: format!("schema-{:x}-{oid:x}-{checksum:x}", self.revision),
            changes,
        }))
    }
}

fn is_uncertain(table: &Table) -> bool {
    table.baseline.as_ref().is_some_and(|it| it.is_uncertain)
}

/// A column is added with the default that its existing rows hold, and then takes its own.
fn alterations(old: &Table, new: &TableChange) -> Result<Vec<SchemaChange>> {
    let mut filled = new.table.clone();
    for field in &mut filled.fields {
        if let Some((_, fill)) = new.fills.iter().find(|(number, _)| *number == field.number) {
            field.default.clone_from(fill);
        }
    }
    let stages = [(old, &filled, new.is_rewritten), (&filled, &new.table, false)].into_iter();
    let alter = |(from, to, is_rewritten): (&Table, &Table, bool)| {
        let change = SchemaChange::alter(from.schema()?, to.schema()?, steps::between(from, to));
        Ok(change.with_unlogged_rows(is_rewritten).with_removed_rows(new.removed.clone()))
    };
    stages
        .filter(|(from, to, is_rewritten)| *is_rewritten || !from.looks_like(to))
        .map(alter)
        .collect()
}
