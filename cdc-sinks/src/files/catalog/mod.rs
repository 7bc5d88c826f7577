//! Which folder each table has, and which fields its files have. It is committed with the files.
//!
//! One external table must read all of a folder, and Hive's text has no names. So a table's fields
//! only ever grow at the end, and none changes its name or its type. A column that is renamed or
//! retyped goes on in a new field, and the merge puts the pieces together.

mod table;

use std::collections::{HashMap, HashSet};

use cdc_core::{Error, Result, TableSchema};
use serde::{Deserialize, Serialize};

pub(super) use self::table::{Field, FieldIndexes, Lineage, Moment, Table};
use super::{format::Encoding, names};

/// What all files of a folder must have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Layout {
    pub(super) encoding: Encoding,
    pub(super) partition_columns: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Catalog {
    pub(super) layout: Layout,
    pub(super) tables: Vec<Table>,
    /// The ids of the latest batch of schema changes, which an offset store may have missed.
    pub(super) applied: Vec<String>,
    #[serde(skip)]
    pub(super) is_changed: bool,
    #[serde(skip)]
    by_name: HashMap<(String, String), usize>,
    #[serde(skip)]
    folders: HashSet<String>,
    /// Those of the tables that are not dropped.
    #[serde(skip)]
    hive_names: HashSet<String>,
}

fn name_of(table: &TableSchema) -> (String, String) {
    (table.namespace().into(), table.name().into())
}

/// As in `shop/orders`.
fn safe_name(table: &TableSchema) -> String {
    format!("{}/{}", names::of_table(table.namespace()), names::of_table(table.name()))
}

impl Catalog {
    /// Makes one that has just been read ready for use.
    pub(super) fn indexed(mut self) -> Result<Self> {
        for (index, table) in self.tables.iter().enumerate() {
            table.check()?;
            let name = (table.namespace.clone(), table.name.clone());
            self.folders.insert(table.folder.clone());
            if table.is_dropped {
                self.by_name.entry(name).or_insert(index);
            } else {
                self.by_name.insert(name, index);
                self.hive_names.insert(table.hive_name.clone());
            }
        }
        Ok(self)
    }

    pub(super) fn adopt(&mut self, layout: Layout) -> Result<()> {
        if !self.tables.is_empty() && self.layout != layout {
            let Layout { encoding, partition_columns } = &self.layout;
            let columns = partition_columns.join(", ");
            return Err(Error::fatal(format!(
                "the files that are there are {encoding}, with the partition columns ({columns})"
            ))
            .with_hint("keep that format and partitioning, or start afresh in an empty folder"));
        }
        self.layout = layout;
        Ok(())
    }

    /// A dropped table's name may have gone to another.
    pub(super) fn has_its_hive_name(&self, table: &Table) -> bool {
        !table.is_dropped || !self.hive_names.contains(&table.hive_name)
    }

    /// One that is not dropped.
    pub(super) fn find(&self, table: &TableSchema) -> Option<usize> {
        self.by_name.get(&name_of(table)).copied().filter(|it| !self.tables[*it].is_dropped)
    }

    /// A table that is made again goes on in its folder.
    pub(super) fn find_or_add(&mut self, table: &TableSchema) -> usize {
        if let Some(index) = self.find(table) {
            return index;
        }
        let index = self.by_name.get(&name_of(table)).copied().unwrap_or_else(|| {
            let folder = names::unique(safe_name(table), |it| self.folders.contains(it));
            self.folders.insert(folder.clone());
            self.tables.push(Table::new(folder));
            self.tables.len() - 1
        });
        self.give_name(index, table);
        index
    }

    fn give_name(&mut self, index: usize, table: &TableSchema) {
        let hive_name = names::unique(safe_name(table), |it| self.hive_names.contains(it));
        self.hive_names.insert(hive_name.clone());
        self.by_name.insert(name_of(table), index);
        let entry = &mut self.tables[index];
        (entry.namespace, entry.name) = name_of(table);
        (entry.hive_name, entry.is_dropped, self.is_changed) = (hive_name, false, true);
    }

    /// It keeps its folder, since its earlier records are there.
    pub(super) fn rename(&mut self, index: usize, to: &TableSchema) {
        let Table { namespace, name, hive_name, .. } = &self.tables[index];
        self.by_name.remove(&(namespace.clone(), name.clone()));
        self.hive_names.remove(hive_name);
        self.give_name(index, to);
    }

    pub(super) fn drop_table(&mut self, index: usize) {
        self.hive_names.remove(&self.tables[index].hive_name);
        self.tables[index].drop_all();
        self.is_changed = true;
    }
}
