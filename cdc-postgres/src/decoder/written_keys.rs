//! The keys that the stream has left in a copy since it first showed one of a table's partitions.
//!
//! Such a partition can have been detached, changed and attached again before the catalog is read,
//! and nothing there tells. Reading it brings its rows up to date, but removes none from the copy.
//! So that is enough only if every key that the stream has written is still on the server.

use std::collections::HashSet;

use cdc_core::Result;

use crate::{
    client::{Connection, array, identifier},
    pgoutput::{Datum, Images, Tuple, TypeId},
    schema::Table,
};

/// Keys past this much memory are given up.
const MOST_BYTES: usize = 4 << 20;
/// What a key's value takes beside its text.
const VALUE_OVERHEAD: usize = 64;

pub(crate) struct WrittenKeys {
    /// The partitions of which it has seen every row. A row does not say which one it is from.
    pub(crate) partitions: Vec<u32>,
    columns: Vec<KeyColumn>,
    keys: HashSet<Vec<String>>,
    bytes: usize,
}

#[derive(PartialEq)]
struct KeyColumn {
    index: usize,
    number: i16,
    type_id: TypeId,
}

fn key_columns(table: &Table) -> Vec<KeyColumn> {
    let fields = table.fields.iter().enumerate().filter(|(_, it)| table.key.contains(&it.number));
    fields.map(|(index, it)| KeyColumn { index, number: it.number, type_id: it.type_id }).collect()
}

impl WrittenKeys {
    pub(crate) fn new(table: &Table) -> Self {
        Self { partitions: Vec::new(), columns: key_columns(table), keys: HashSet::new(), bytes: 0 }
    }

    /// Whether the table has a key, and the same as when this began.
    pub(crate) fn fits(&self, table: &Table) -> bool {
        !self.columns.is_empty() && self.columns == key_columns(table)
    }

    /// Returns `None` if it can no longer tell the keys.
    #[cold]
    pub(super) fn apply(&mut self, images: Images<'_>) -> Option<()> {
        let size = |key: &[String]| key.iter().map(|it| it.len() + VALUE_OVERHEAD).sum::<usize>();
        if let Some(old) = images.old {
            let removed = self.keys.take(&self.key_of(old)?);
            self.bytes -= removed.as_deref().map_or(0, size);
        }
        if let Some(new) = images.new {
            let key = self.key_of(new)?;
            let bytes = size(&key);
            self.bytes += if self.keys.insert(key) { bytes } else { 0 };
        }
        (self.bytes <= MOST_BYTES).then_some(())
    }

    fn key_of(&self, mut row: Tuple<'_>) -> Option<Vec<String>> {
        let values: Vec<_> = (0..row.width).map(|_| row.next().ok()).collect::<Option<_>>()?;
        let text = |column: &KeyColumn| match values.get(column.index)? {
            Datum::Text(text) => Some(text.to_string()),
            _ => None,
        };
        self.columns.iter().map(text).collect()
    }

    /// Whether the server has every key, spelt the same. The table must [fit](Self::fits).
    pub(crate) async fn all_exist(
        &self,
        connection: &mut Connection,
        table: &Table,
    ) -> Result<bool> {
        let mut values = Vec::new();
        let mut aliases = Vec::new();
        let mut conditions = Vec::new();
        for (at, column) in self.columns.iter().enumerate() {
            let field = &table.fields[column.index];
            let stored = format!("stored.{}", identifier(&field.name));
            let written = format!("written.k{at}::{}", field.type_name);
            values.push(array(self.keys.iter().map(|key| &key[at]), "text"));
            aliases.push(format!("k{at}"));
            conditions.push(format!("{stored} = {written} AND {stored}::text = {written}::text"));
        }
        let sql = format!(
            "SELECT FROM unnest({}) written ({})
             WHERE NOT EXISTS (SELECT FROM {}.{} stored WHERE {}) LIMIT 1",
            values.join(", "),
            aliases.join(", "),
            identifier(&table.namespace),
            identifier(&table.name),
            conditions.join(" AND ")
        );
        // With no proof, the table is read again.
        Ok(connection.has_rows(&sql).await? == Some(false))
    }
}
