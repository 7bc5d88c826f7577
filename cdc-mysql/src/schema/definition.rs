//! A table's columns and indexes.

use std::sync::Arc;

use cdc_core::{Result, TableSchema};
use serde::{Deserialize, Serialize};

use super::{ColumnType, Kind, Partitions, TableName, constant, is_default};
use crate::{sql::Literal, values::Encodings};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Definition {
    pub(crate) columns: Vec<Column>,
    /// In the server's order.
    pub(super) indexes: Vec<Index>,
    /// The default character set of its columns, or `None` if unknown.
    pub(super) charset: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) partitions: Partitions,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Column {
    pub(super) name: String,
    #[serde(rename = "type")]
    pub(crate) column_type: ColumnType,
    pub(super) nullable: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) fill: ColumnDefault,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) lineage: Lineage,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) is_placeholder: bool,
    /// The labels as the statement wrote them, kept until the server has evaluated them.
    #[serde(skip)]
    pub(super) written_labels: Vec<Literal>,
}

/// What a column holds where a row gives it no value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ColumnDefault {
    /// NULL, or else the zero of its type.
    #[default]
    Implicit,
    /// As the server prints it, in UTC, and with one character for each byte of a binary value.
    Constant(String),
    /// The default as the statement wrote it, kept until the server has evaluated it.
    #[serde(skip)]
    Written(Literal),
    Expression,
    Generated,
    AutoIncrement,
}

/// Which column this was when the table was last delivered or, if it is not captured, created.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Lineage {
    #[default]
    Same,
    Was(String),
    Added,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Index {
    pub(crate) name: String,
    pub(crate) kind: IndexKind,
    pub(crate) parts: Vec<Part>,
    /// MariaDB enforces such a key through a hidden column.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) is_hash: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum IndexKind {
    Primary,
    Unique,
    Plain,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Part {
    /// `None` for an expression.
    pub(crate) column: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) prefix: Option<u32>,
}

impl Index {
    pub(crate) const PRIMARY: &str = "PRIMARY";
}

/// The names of columns and indexes ignore case on every server.
pub(super) fn is_same_name(left: &str, right: &str) -> bool {
    left.chars().flat_map(char::to_lowercase).eq(right.chars().flat_map(char::to_lowercase))
}

impl Column {
    pub(super) fn new(name: String, column_type: ColumnType, nullable: bool) -> Self {
        Self {
            name,
            column_type,
            nullable,
            fill: ColumnDefault::default(),
            lineage: Lineage::default(),
            is_placeholder: false,
            written_labels: Vec::new(),
        }
    }

    pub(super) fn former_name(&self) -> Option<&str> {
        match &self.lineage {
            Lineage::Same => Some(&self.name),
            Lineage::Was(name) => Some(name),
            Lineage::Added => None,
        }
    }

    fn public(&self) -> cdc_core::Column {
        if self.is_placeholder {
            return cdc_core::Column::placeholder(&self.name);
        }
        let column_type = &self.column_type;
        let column =
            cdc_core::Column::new(&self.name, column_type.data_type(), column_type.to_string())
                .with_nullable(self.nullable);
        let column = match &self.fill {
            ColumnDefault::Constant(text) => constant::with_default(column, text),
            _ => column,
        };
        let is_known = column.default_value().is_some()
            || (self.nullable && self.fill == ColumnDefault::Implicit);
        column.with_unknown_default(!is_known)
    }
}

impl Definition {
    pub(crate) fn schema(&self, name: &TableName) -> Result<Arc<TableSchema>> {
        let columns = self.columns.iter().map(Column::public).collect();
        TableSchema::new(&name.database, &name.table, columns, self.key())
    }

    pub(super) fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| is_same_name(&column.name, name))
    }

    fn column_of(&self, part: &Part) -> Option<&Column> {
        Some(&self.columns[self.position(part.column.as_ref()?)?])
    }

    /// The primary key, or else the first unique key on NOT NULL columns, as the server chooses.
    pub(super) fn key(&self) -> Vec<usize> {
        let place = |part: &Part| {
            self.position(part.column.as_ref()?).filter(|at| !self.columns[*at].nullable)
        };
        let mut unique = self.indexes.iter().filter(|index| index.kind != IndexKind::Plain);
        unique.find_map(|index| index.parts.iter().map(place).collect()).unwrap_or_default()
    }

    /// Orders the indexes as the server does after each statement.
    pub(super) fn sort_indexes(&mut self) {
        let mut indexes = std::mem::take(&mut self.indexes);
        indexes.sort_by_cached_key(|index| {
            let has = |test: fn(&Part, &Column) -> bool| {
                index.parts.iter().any(|part| self.column_of(part).is_none_or(|it| test(part, it)))
            };
            (
                index.kind != IndexKind::Primary,
                index.kind == IndexKind::Plain,
                index.is_hash || has(is_whole_blob),
                has(|_, column| column.nullable),
                has(|part, column| {
                    part.prefix.is_some_and(|prefix| prefix != column.column_type.length)
                }),
            )
        });
        self.indexes = indexes;
    }

    /// The most hidden columns that MariaDB may have added, each for a key too long for an index.
    pub(super) fn possible_hashes(&self, encodings: &Encodings) -> usize {
        const SHORTEST_LIMIT: u64 = 767;
        let bytes = |part: &Part| Some(self.column_of(part)?.column_type.max_bytes(encodings));
        let is_unbounded = |part: &Part| {
            self.column_of(part).is_some_and(|it| {
                is_whole_blob(part, it) || matches!(it.column_type.kind, Kind::Geometry(_))
            })
        };
        let is_hashed = |index: &&Index| {
            index.is_hash
                || index.parts.iter().filter_map(bytes).sum::<u64>() > SHORTEST_LIMIT
                || index.parts.iter().any(is_unbounded)
        };
        self.indexes
            .iter()
            .filter(|index| index.kind == IndexKind::Unique)
            .filter(is_hashed)
            .count()
    }

    pub(super) fn forget_lineage(&mut self) {
        self.columns.iter_mut().for_each(|column| column.lineage = Lineage::Same);
    }
}

fn is_whole_blob(part: &Part, column: &Column) -> bool {
    part.prefix.is_none() && matches!(column.column_type.kind, Kind::Blob(_))
}
