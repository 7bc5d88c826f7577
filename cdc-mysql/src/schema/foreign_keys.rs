//! The foreign keys of each table at the reader's place in the log.
//!
//! They are kept apart from the definitions, since a cascade also passes through tables whose
//! columns are unknown. Keys with no action are kept too, since they take up generated names.

use std::collections::{BTreeMap, BTreeSet};

use cdc_core::model::ForeignKeyAction;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{TableName, definition::is_same_name, is_default};

/// Either list of columns is empty if it is unknown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ForeignKey {
    pub(crate) name: String,
    pub(crate) columns: Vec<String>,
    pub(crate) parent: TableName,
    pub(crate) parent_columns: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) on_delete: Option<ForeignKeyAction>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) on_update: Option<ForeignKeyAction>,
}

/// Those of which one table is the child.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct TableKeys {
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) keys: Vec<ForeignKey>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) certainty: Certainty,
    /// It is not known to be InnoDB's. Most other engines accept a key and ignore it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) may_ignore_keys: bool,
    /// Not even their parents are shown. Every start asks again.
    #[serde(skip)]
    pub(super) may_have_any_parent: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Certainty {
    #[default]
    Sure,
    /// They are a guess, until the server's can be shown to hold at the reader's place.
    Unsure,
    /// They are a guess, since the server does not show the table to the account.
    Hidden,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct ForeignKeys {
    /// Of a table with no entry, nothing is known.
    #[serde(serialize_with = "write_pairs", deserialize_with = "read_pairs")]
    pub(super) tables: BTreeMap<TableName, TableKeys>,
    /// The captured tables that an unknown key may have changed, and whose event is yet to be sent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) missed: BTreeSet<TableName>,
}

fn write_pairs<S: Serializer>(
    tables: &BTreeMap<TableName, TableKeys>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(tables)
}

fn read_pairs<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<TableName, TableKeys>, D::Error> {
    Vec::deserialize(deserializer).map(BTreeMap::from_iter)
}

/// A key that has an action, with its child.
#[derive(Clone, Copy)]
pub(super) struct Link<'a> {
    pub(super) child: &'a TableName,
    pub(super) key: &'a ForeignKey,
    pub(super) is_sure: bool,
}

impl ForeignKey {
    fn has_action(&self) -> bool {
        self.on_delete.or(self.on_update).is_some()
    }

    pub(super) fn shares_column_with(&self, other: &Self) -> bool {
        self.columns.iter().any(|name| other.has_column(name))
    }

    fn has_column(&self, name: &str) -> bool {
        self.columns.iter().any(|it| is_same_name(it, name))
    }

    /// Whether it references any of the columns that the other, a key of its parent, changes.
    pub(super) fn depends_on(&self, other: &Self) -> bool {
        other.columns.is_empty()
            || self.parent_columns.is_empty()
            || self.parent_columns.iter().any(|name| other.has_column(name))
    }
}

impl ForeignKeys {
    pub(super) fn links(&self) -> impl Iterator<Item = Link<'_>> {
        self.tables.iter().flat_map(|(child, TableKeys { keys, certainty, .. })| {
            let is_sure = *certainty == Certainty::Sure;
            keys.iter().filter(|key| key.has_action()).map(move |key| Link { child, key, is_sure })
        })
    }

    pub(super) fn with_ancestors(&self, tables: BTreeSet<TableName>) -> BTreeSet<TableName> {
        self.closure(tables, |link| (link.child, &link.key.parent))
    }

    pub(super) fn with_descendants(&self, tables: BTreeSet<TableName>) -> BTreeSet<TableName> {
        self.closure(tables, |link| (&link.key.parent, link.child))
    }

    /// The tables that a key which is not known yet may change.
    pub(super) fn in_doubt(&self) -> BTreeSet<TableName> {
        let unsure = self.tables.iter().filter(|(_, it)| it.certainty == Certainty::Unsure);
        self.with_descendants(unsure.map(|(name, _)| name.clone()).collect())
    }

    /// The tables that a change of any other may change, for all that the account can see.
    pub(super) fn below_any_table(&self) -> BTreeSet<TableName> {
        let hidden = self.tables.iter().filter(|(_, it)| it.may_have_any_parent);
        self.with_descendants(hidden.map(|(name, _)| name.clone()).collect())
    }

    fn closure<'a>(
        &'a self,
        mut tables: BTreeSet<TableName>,
        ends: impl Fn(Link<'a>) -> (&'a TableName, &'a TableName),
    ) -> BTreeSet<TableName> {
        loop {
            let count = tables.len();
            for (from, to) in self.links().map(&ends) {
                if tables.contains(from) && !tables.contains(to) {
                    tables.insert(to.clone());
                }
            }
            if tables.len() == count {
                return tables;
            }
        }
    }
}
