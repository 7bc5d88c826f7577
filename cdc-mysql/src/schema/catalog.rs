use std::{collections::BTreeMap, fmt};

use cdc_core::Result;
use serde::{Deserialize, Serialize};

use super::definition::Definition;
use crate::{client::identifier, cursor::FORMAT};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct TableName {
    pub(crate) database: String,
    pub(crate) table: String,
}

impl TableName {
    pub(crate) fn quoted(&self) -> String {
        format!("{}.{}", identifier(&self.database), identifier(&self.table))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.database, self.table)
    }
}

/// The definitions that are stored with the checkpoint.
#[derive(Default)]
pub(crate) struct Catalog {
    tables: BTreeMap<TableName, Definition>,
    changed: bool,
}

impl Catalog {
    pub(crate) fn from_stored(text: &str) -> Result<Self> {
        let tables: Vec<(TableName, Definition)> = FORMAT.read(text)?;
        Ok(Self { tables: tables.into_iter().collect(), changed: false })
    }

    pub(crate) fn to_stored(&self) -> Result<String> {
        FORMAT.write(&self.tables.iter().collect::<Vec<_>>())
    }

    /// Whether it has changed since this was last asked.
    pub(crate) fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    pub(crate) fn get(&self, name: &TableName) -> Option<&Definition> {
        self.tables.get(name)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &TableName> {
        self.tables.keys()
    }

    pub(super) fn insert(&mut self, name: TableName, definition: Definition) {
        self.tables.insert(name, definition);
        self.changed = true;
    }

    pub(crate) fn remove(&mut self, name: &TableName) -> Option<Definition> {
        self.tables.remove(name).inspect(|_| self.changed = true)
    }

    /// Returns whether there is such a table.
    pub(crate) fn doubt(&mut self, name: &TableName) -> bool {
        let Some(definition) = self.tables.get_mut(name) else { return false };
        self.changed |= !std::mem::replace(&mut definition.in_doubt, true);
        true
    }
}
