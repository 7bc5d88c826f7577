//! What is stored with each mirror.

use cdc_core::{Column, Error, Result, SchemaChange, SchemaStep, TableSchema};
use serde::{Deserialize, Serialize};

use super::{ExistingColumn, owner::Owner, shard::Shards};

/// Format 2 adds `key`, `run`, `guarded_at`, `rebuild`, `shards` and side columns.
const FORMAT: u32 = 2;
/// Starts the name of a side column.
pub(crate) const SIDE_PREFIX: &str = "_cdc_unfit_";

/// The shape that a destination gives a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Design {
    /// Those that hold the source's columns.
    pub columns: Vec<MirrorColumn>,
    /// What else no alteration can change, in any form. A mirror with another is rebuilt.
    pub layout: serde_json::Value,
}

impl Design {
    /// With no layout.
    pub fn new(columns: impl IntoIterator<Item = MirrorColumn>) -> Self {
        Self { columns: columns.into_iter().collect(), layout: serde_json::Value::Null }
    }
}

/// A column of a mirror.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MirrorColumn {
    /// The column that it mirrors, unless that has been dropped.
    pub(crate) source: Option<String>,
    /// Its name in the store.
    pub name: String,
    /// Its type, in the store's own words.
    #[serde(rename = "type")]
    pub type_name: String,
    /// It keeps the values that [do not fit](super::Writer::fits) the column before it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_side: bool,
    /// The value that older rows get when it is added does not fit. A side column has that value.
    #[serde(skip)]
    pub(crate) has_unfit_default: bool,
}

impl MirrorColumn {
    /// For this column of the source.
    pub fn new(source: &Column, name: impl Into<String>, type_name: impl Into<String>) -> Self {
        Self {
            source: Some(source.name().into()),
            name: name.into(),
            type_name: type_name.into(),
            is_side: false,
            has_unfit_default: false,
        }
    }

    /// The index of the column that it mirrors.
    pub fn source_in(&self, table: &TableSchema) -> Option<usize> {
        table.columns().iter().position(|column| self.source.as_deref() == Some(column.name()))
    }

    pub(super) fn has_role_of(&self, other: &Self) -> bool {
        self.source == other.source && self.is_side == other.is_side
    }

    pub(super) fn side_name(&self) -> String {
        format!("{SIDE_PREFIX}{}", self.name)
    }

    pub(super) fn side(&self, type_name: String) -> Self {
        Self { name: self.side_name(), type_name, is_side: true, ..self.clone() }
    }
}

/// Which table a mirror is of, who owns it, and how far its schema has got. A destination stores it
/// as [text](Self::to_json).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub(super) cdc_format: u32,
    /// The namespace and name of what it mirrors, unless that has been dropped.
    pub(crate) source: Option<(String, String)>,
    /// The id of the last schema change that it took in.
    pub(super) change: Option<String>,
    /// That change's version, or 0.
    pub(crate) version: u64,
    /// Its rows are not to be trusted, and a snapshot may not have been asked for.
    pub(crate) owes_snapshot: bool,
    /// The topic whose offsets its versions are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) origin: Option<String>,
    #[serde(flatten)]
    pub(super) owner: Owner,
    /// A version of the last run that wrote to it.
    #[serde(default)]
    pub(crate) run: u64,
    /// A checkpoint from before this time, in Unix microseconds, would replay what it cannot take twice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) guarded_at: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) rebuild: Option<Rebuild>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) shards: Option<Shards>,
    /// By the source's names. A part that has been dropped has none.
    #[serde(default)]
    pub(super) key: Option<Vec<Option<String>>>,
    pub(super) layout: serde_json::Value,
    pub(super) columns: Vec<MirrorColumn>,
    /// It was stored with no columns, so they are taken to be what the source's were.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_bare: bool,
}

/// A table's part in a rebuild.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Rebuild {
    /// It is read, and no longer written. It must not be kept if new transforms hide its values.
    Serving { must_be_dropped: bool },
    /// It has had every change since this version. In the live place, the old table may be left over.
    Shadow { since: u64 },
}

pub(super) fn name_of(table: &TableSchema) -> Option<(String, String)> {
    Some((table.namespace().into(), table.name().into()))
}

impl Record {
    pub(super) fn new(table: &TableSchema, Design { columns, layout }: Design) -> Self {
        let key = table.key().iter().map(|index| Some(table.columns()[*index].name().into()));
        let bare = Self::bare(name_of(table), Owner::default(), None);
        Self { key: Some(key.collect()), layout, columns, is_bare: false, ..bare }
    }

    pub(crate) fn bare(
        source: Option<(String, String)>,
        owner: Owner,
        origin: Option<String>,
    ) -> Self {
        Self {
            cdc_format: FORMAT,
            source,
            change: None,
            version: 0,
            owes_snapshot: false,
            origin,
            owner,
            run: 0,
            guarded_at: None,
            rebuild: None,
            shards: None,
            key: None,
            layout: serde_json::Value::Null,
            columns: Vec::new(),
            is_bare: true,
        }
    }

    /// Gives none for text that is not a record, such as a person's comment.
    pub fn from_json(text: &str) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Header {
            cdc_format: u32,
        }
        match serde_json::from_str(text) {
            Err(_) => Ok(None),
            Ok(Header { cdc_format: 1..=FORMAT }) => match serde_json::from_str(text) {
                Ok(record) => Ok(Some(Self { cdc_format: FORMAT, ..record })),
                Err(cause) => Err(Error::fatal(cause).context("the table's record is damaged")),
            },
            Ok(Header { cdc_format }) => Err(Error::fatal(format!(
                "the table has format {cdc_format}, and this release reads up to {FORMAT}"
            ))
            .with_hint("run the release that wrote it, or a later one")),
        }
    }

    /// The text to store.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("strings and flags serialize")
    }

    /// The mirror's columns, in the source's order.
    pub fn columns(&self) -> &[MirrorColumn] {
        &self.columns
    }

    /// As its [design](Design::layout) had it.
    pub fn layout(&self) -> &serde_json::Value {
        &self.layout
    }

    #[cfg(feature = "clickhouse")]
    pub(crate) fn is_of_shards(&self) -> bool {
        self.shards.is_some()
    }

    pub(crate) fn is_serving(&self) -> bool {
        matches!(self.rebuild, Some(Rebuild::Serving { .. }))
    }

    /// Its history, with the shape of another.
    pub(super) fn shaped_as(self, other: Self) -> Self {
        Self {
            key: other.key,
            layout: other.layout,
            columns: other.columns,
            is_bare: false,
            ..self
        }
    }

    /// With the key of another, and the types of its columns.
    pub(super) fn typed_as(&self, other: &Self) -> Self {
        let mut record = Self { key: other.key.clone(), ..self.clone() };
        for column in &mut record.columns {
            if let Some(goal) = other.columns.iter().find(|it| it.has_role_of(column)) {
                column.type_name.clone_from(&goal.type_name);
            }
        }
        record
    }

    /// Unless it has these very columns, nothing shows what became of their values.
    pub(super) fn expect(&mut self, table: &TableSchema) -> bool {
        let sources = self.columns.iter().filter(|it| !it.is_side).map(|it| it.source.as_deref());
        let is_expected = sources.eq(table.columns().iter().map(|column| Some(column.name())));
        self.owes_snapshot |= !is_expected;
        is_expected
    }

    /// For rows that come in several shapes with no schema change between: makes `wanted` keep every
    /// column that this has, and takes as its own any that another process has just added.
    pub(super) fn cover(&mut self, wanted: &mut Self, actual: &[ExistingColumn]) {
        let is_new = |it: &&MirrorColumn| !self.columns.iter().any(|own| own.has_role_of(it));
        let new: Vec<_> = wanted.columns.iter().filter(is_new).cloned().collect();
        let goal = |own: &MirrorColumn| {
            wanted.columns.iter().find(|it| it.has_role_of(own)).unwrap_or(own).clone()
        };
        wanted.columns = self.columns.iter().map(goal).chain(new.iter().cloned()).collect();
        self.columns
            .extend(new.into_iter().filter(|new| actual.iter().any(|it| it.name == new.name)));
    }

    /// Relabels it, and changes nothing that the store has.
    pub(super) fn take_in(
        &mut self,
        (id, version): (&str, u64),
        change: &SchemaChange,
        goes_by_names: bool,
    ) {
        (self.change, self.version) = (Some(id.into()), version);
        self.source = name_of(change.table());
        if !goes_by_names && !self.expect(change.before().unwrap_or(change.table())) {
            return;
        }
        for step in change.steps() {
            let (old, new) = match step {
                SchemaStep::DropColumn(name) => (name, None),
                SchemaStep::RenameColumn(old, new) => (old, Some(new.clone())),
                _ => continue,
            };
            let columns = self.columns.iter_mut().map(|column| &mut column.source);
            for source in columns.chain(self.key.iter_mut().flatten()) {
                if source.as_ref() == Some(old) {
                    source.clone_from(&new);
                }
            }
        }
    }
}
