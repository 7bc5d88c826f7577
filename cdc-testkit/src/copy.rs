//! A copy of some tables, kept as a mirroring sink would.

use std::{collections::HashMap, sync::Arc};

use cdc_core::{Batch, Change, Event, Op, Row, SchemaChange, SchemaStep, TableSchema, Value};

use crate::Session;

/// By column name. NULL is `None`.
type Fields = HashMap<String, Option<String>>;

/// It takes integers, decimals and text. A table with no key must only be appended to.
#[derive(Default)]
pub struct TableCopy {
    tables: HashMap<String, Table>,
    /// How many rows snapshots have delivered.
    pub reads: usize,
    /// The tables whose snapshots have ended, in order.
    pub ends: Vec<String>,
}

struct Table {
    schema: Arc<TableSchema>,
    /// By key or else by id, each with its version.
    rows: HashMap<String, (Fields, u64)>,
}

fn text(value: Value<'_>) -> Option<String> {
    match value {
        Value::Null => None,
        Value::Int(number) => Some(number.to_string()),
        Value::UInt(number) => Some(number.to_string()),
        Value::Text(text) | Value::Decimal(text) => Some(text.into()),
        other => panic!("a copy cannot hold {other:?}"),
    }
}

impl TableCopy {
    /// Applies batches in order.
    pub fn apply(&mut self, batches: &[Batch]) {
        for event in batches.iter().flat_map(Batch::events) {
            match event {
                Event::Change(change) => self.change(change),
                Event::Truncate(meta) => self.table(meta.schema()).rows.clear(),
                Event::Schema(_, change) => self.alter(change),
                Event::SnapshotEnd(meta, since) => {
                    self.table(meta.schema()).rows.retain(|_, (_, version)| *version >= since);
                    self.ends.push(meta.schema().name().into());
                }
                _ => {}
            }
        }
    }

    fn table(&mut self, schema: &Arc<TableSchema>) -> &mut Table {
        let new = || Table { schema: schema.clone(), rows: HashMap::new() };
        self.tables.entry(schema.name().into()).or_insert_with(new)
    }

    fn change(&mut self, change: Change<'_>) {
        self.reads += usize::from(change.op() == Op::Read);
        let key = |key: Row<'_>| match key.iter().len() {
            0 => change.meta().id().to_string(),
            _ => format!("{:?}", key.values().collect::<Vec<_>>()),
        };
        let rows = &mut self.table(change.meta().schema()).rows;
        // It keeps nothing from another key, so a row that moves is whole only if it is read again.
        change.old_key().map(|old| rows.remove(&key(old)));
        let (mut fields, _) = rows.remove(&key(change.key())).unwrap_or_default();
        let Some(after) = change.after() else { return };
        let sent = after.iter().filter(|(_, value)| *value != Value::Absent);
        fields.extend(sent.map(|(column, value)| (column.name().into(), text(value))));
        rows.insert(key(change.key()), (fields, change.meta().version()));
    }

    fn alter(&mut self, change: &SchemaChange) {
        let old = change.before().and_then(|before| self.tables.remove(before.name()));
        let Some(after) = change.after() else { return };
        let mut rows = old.map(|old| old.rows).unwrap_or_default();
        for (fields, _) in rows.values_mut() {
            for step in change.steps() {
                match step {
                    SchemaStep::AddColumn(name) => {
                        let column = after.columns().iter().find(|it| it.name() == name).unwrap();
                        fields.insert(name.clone(), column.default_value().and_then(text));
                    }
                    SchemaStep::DropColumn(name) => drop(fields.remove(name)),
                    SchemaStep::RenameColumn(old, new) => {
                        fields.remove(old).map(|value| fields.insert(new.clone(), value));
                    }
                    _ => {}
                }
            }
        }
        self.tables.insert(after.name().into(), Table { schema: after.clone(), rows });
    }

    /// The names of its tables, sorted.
    pub fn tables(&self) -> Vec<&str> {
        let mut names: Vec<_> = self.tables.keys().map(String::as_str).collect();
        names.sort();
        names
    }

    /// The names of a table's columns.
    pub fn columns(&self, table: &str) -> Vec<&str> {
        self.tables[table].schema.columns().iter().map(|column| column.name()).collect()
    }

    /// Asserts that it has the rows that the server has in a table.
    pub async fn assert_equals(&self, session: &mut Session, table: &str) {
        self.assert_has(session, table, table).await;
    }

    /// Asserts that its table has the rows of a FROM clause.
    pub async fn assert_has(&self, session: &mut Session, table: &str, from: &str) {
        let Table { schema, rows } = &self.tables[table];
        let names: Vec<_> = schema.columns().iter().map(|column| column.name()).collect();
        let field = |fields: &Fields, name: &str| {
            fields.get(name).cloned().unwrap_or(Some("absent".into()))
        };
        let row =
            |(fields, _): &(Fields, u64)| names.iter().map(|name| field(fields, name)).collect();
        let mut ours: Vec<Vec<_>> = rows.values().map(row).collect();
        let text = |field: Option<Vec<u8>>| field.map(|bytes| String::from_utf8(bytes).unwrap());
        let theirs = session.rows(&format!("SELECT {} FROM {from}", names.join(", "))).await;
        let mut theirs: Vec<Vec<_>> =
            theirs.into_iter().map(|row| row.into_iter().map(text).collect()).collect();
        ours.sort();
        theirs.sort();
        let differing =
            format!("{:?}", ours.iter().zip(&theirs).find(|(ours, theirs)| ours != theirs));
        assert!(
            ours == theirs,
            "{table}: {} rows for {}; {differing:.600}",
            ours.len(),
            theirs.len()
        );
    }
}
