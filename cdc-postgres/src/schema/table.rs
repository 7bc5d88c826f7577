//! A table as it is stored with the checkpoint.

use std::sync::Arc;

use cdc_core::{
    BatchBuilder, Column, DateTime, Error, Op, Place, Result, TableFilter, TableSchema,
};
use serde::{Deserialize, Serialize};

use crate::{
    pgoutput::TypeId,
    values::{Kind, Scratch},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Table {
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// Only the columns that the server sends.
    pub(crate) fields: Vec<Field>,
    /// The numbers of the key's columns.
    pub(crate) key: Vec<i16>,
    pub(crate) storage: Storage,
}

/// What shows that DDL has changed rows with no word in the log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Storage {
    /// The oid of the table, or of each partition, with the file that a rewrite replaces.
    pub(super) files: Vec<(u32, u32)>,
    /// The partitions that began as tables of their own.
    pub(super) attached: Vec<u32>,
    /// It changes when any column is altered, even to the same type.
    pub(super) columns_stamp: u64,
    /// The entries by which it is published. Before each was made, changes may have been left out.
    pub(super) memberships: Vec<u32>,
}

impl Storage {
    pub(crate) fn leaves(&self) -> impl Iterator<Item = u32> {
        self.files.iter().map(|(oid, _)| *oid)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Field {
    /// Its `attnum`.
    pub(crate) number: i16,
    pub(crate) name: String,
    pub(crate) type_id: TypeId,
    pub(crate) type_name: String,
    pub(crate) kind: Kind,
    pub(crate) nullable: bool,
    /// As the server would send it.
    pub(crate) default: Option<String>,
}

impl Table {
    pub(crate) fn field(&self, number: i16) -> Option<&Field> {
        self.fields.iter().find(|field| field.number == number)
    }

    pub(crate) fn has_name_of(&self, other: &Self) -> bool {
        (&self.namespace, &self.name) == (&other.namespace, &other.name)
    }

    /// Gives it a name that no other table has, until the one that it is to take is free.
    pub(crate) fn set_aside(&mut self, oid: u32) {
        self.name += &aside(oid);
    }

    pub(crate) fn is_in(&self, filter: &TableFilter, oid: u32) -> bool {
        filter.matches(&self.namespace, self.name.trim_end_matches(&aside(oid)))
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

fn aside(oid: u32) -> String {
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
                .map_err(|_| Error::fatal("misfit"))
        });
        let batch = builder.finish();
        Ok(match batch.changes().find_map(|change| change.after()?.values().next()) {
            Some(value) => column.with_default(value),
            None => column,
        })
    }
}
