//! A table as it is stored with the checkpoint.

use std::sync::Arc;

use cdc_core::{
    BatchBuilder, Column, DateTime, Error, Op, Result, TableFilter, TableSchema, model::Place,
};
use serde::{Deserialize, Serialize};

use super::{Baseline, format1::Storage};
use crate::{
    pgoutput::{Relation, SentColumn, TypeId},
    values::{ColumnKind, Scratch},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Table {
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// Only the columns that the server sends.
    pub(crate) fields: Vec<Field>,
    /// The numbers of the key's columns.
    pub(crate) key: Vec<i16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) storage: Option<Storage>,
    /// `None` for a table that the stream has announced and that has not been scanned yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) baseline: Option<Baseline>,
    /// While it has no baseline: the stream has shown that it must be read again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_stale: bool,
    /// The numbers of the columns in which an old row's NULL may stand for the default that the
    /// column was added with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) unsure_nulls: Vec<i16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Field {
    /// Its `attnum`.
    pub(crate) number: i16,
    pub(crate) name: String,
    pub(crate) type_id: TypeId,
    pub(crate) type_name: String,
    pub(crate) kind: ColumnKind,
    pub(crate) nullable: bool,
    /// As the server would send it.
    pub(crate) default: Option<String>,
}

impl Table {
    pub(crate) fn field(&self, number: i16) -> Option<&Field> {
        self.fields.iter().find(|field| field.number == number)
    }

    pub(super) fn type_ids(&self) -> impl Iterator<Item = TypeId> {
        self.fields.iter().map(|field| field.type_id)
    }

    /// What the server would send before one of its rows, less the identity.
    pub(super) fn relation(&self, oid: u32) -> Relation {
        let column = |field: &Field| SentColumn {
            name: field.name.clone(),
            type_id: field.type_id,
            in_identity: false,
        };
        Relation {
            oid,
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            has_full_identity: false,
            columns: self.fields.iter().map(column).collect(),
        }
    }

    pub(crate) fn has_name_of(&self, other: &Self) -> bool {
        (&self.namespace, &self.name) == (&other.namespace, &other.name)
    }

    /// Gives it a name that no other table has, until the one that it is to take is free.
    pub(crate) fn use_temporary_name(&mut self, oid: u32) {
        self.name += &temporary_suffix(oid);
    }

    pub(crate) fn is_in(&self, filter: &TableFilter, oid: u32) -> bool {
        filter.matches(&self.namespace, self.name.trim_end_matches(&temporary_suffix(oid)))
    }

    /// Whether sinks would see no difference.
    pub(crate) fn looks_like(&self, other: &Self) -> bool {
        self.has_name_of(other) && self.fields == other.fields && self.key == other.key
    }

    pub(crate) fn schema(&self) -> Result<Arc<TableSchema>> {
        let index = |number: &i16| self.fields.iter().position(|field| field.number == *number);
        let columns = self.fields.iter().map(Field::column).collect::<Result<_>>()?;
        TableSchema::new(
            &self.namespace,
            &self.name,
            columns,
            self.key.iter().filter_map(index).collect(),
        )
    }
}

fn temporary_suffix(oid: u32) -> String {
    format!("~{oid}")
}

impl Field {
    fn column(&self) -> Result<Column> {
        let column = Column::new(&self.name, self.kind.data_type(), &self.type_name)
            .with_nullable(self.nullable);
        let Some(default) = &self.default else { return Ok(column) };

        // Values are decoded only into batches.
        let mut builder = BatchBuilder::new();
        let alone = TableSchema::new("", "", vec![column.clone()], Vec::new())?;
        builder.begin("default", DateTime::from_unix_micros(0), [])?;
        // One that does not decode is of a later type than the column has here.
        let _ = builder.change(&alone, Op::Insert, Place::default(), |row| {
            self.kind
                .push(default, row, &mut Scratch::default())
                .map_err(|_| Error::fatal("the value does not fit its column"))
        });
        let batch = builder.finish();
        Ok(match batch.changes().find_map(|change| change.after()?.values().next()) {
            Some(value) => column.with_default(value),
            None => column,
        })
    }
}
