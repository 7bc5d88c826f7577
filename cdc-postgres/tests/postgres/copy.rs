//! A copy of a database that knows only the events, and the server's SELECT to compare it with.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use cdc_core::{Batch, Change, Event, Op, Row, SchemaChange, SchemaStep, TableSchema, Value};
use cdc_testkit::Session;

/// By column, as the server writes it.
type Cells = BTreeMap<String, Option<String>>;

#[derive(Clone, Default)]
pub(crate) struct Copy {
    tables: BTreeMap<String, Table>,
    /// The ids of the events that must not be applied twice.
    seen: HashSet<String>,
    /// How many rows snapshots have delivered.
    pub(crate) reads: usize,
}

#[derive(Clone)]
struct Table {
    schema: Arc<TableSchema>,
    /// With each one's version.
    rows: Vec<(u64, Cells)>,
}

fn text(value: Value<'_>) -> Option<String> {
    let element = |value| match text(value) {
        Some(text) if text.contains(['"', ',', ' ', '{', '\\']) => {
            format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
        }
        text => text.unwrap_or("NULL".into()),
    };
    Some(match value {
        Value::Null => return None,
        Value::Bool(is_true) => if is_true { "t" } else { "f" }.into(),
        Value::Int(number) => number.to_string(),
        Value::Text(text) | Value::Decimal(text) => text.into(),
        Value::DateTime(at) => at.to_string().replace('T', " "),
        Value::Timestamp(at) => at.to_string().replace('T', " ") + "+00",
        Value::Array(all) => {
            format!("{{{}}}", all.iter().map(element).collect::<Vec<_>>().join(","))
        }
        other => format!("{other:?}"),
    })
}

fn cells(row: Row<'_>) -> Cells {
    let present = row.iter().filter(|(_, value)| *value != Value::Absent);
    present.map(|(column, value)| (column.name().into(), text(value))).collect()
}

impl Table {
    /// Takes out every row with this key, or with none the first that is equal.
    fn take(&mut self, row: &Cells) -> Option<Cells> {
        let Self { schema, rows } = self;
        let key = || schema.key().iter().map(|index| schema.columns()[*index].name());
        if schema.key().is_empty() {
            return Some(rows.remove(rows.iter().position(|(_, other)| other == row)?).1);
        }
        let same =
            rows.extract_if(.., |(_, other)| key().all(|name| other.get(name) == row.get(name)));
        same.last().map(|(_, cells)| cells)
    }

    fn change(&mut self, change: Change<'_>) {
        let old = change.before().and_then(|row| self.take(&cells(row)));
        let Some(new) = change.after().map(cells) else { return };
        let replaced = if self.schema.key().is_empty() { None } else { self.take(&new) };
        let mut row = old.or(replaced).unwrap_or_default();
        row.extend(new);
        self.rows.push((change.meta().version(), row));
    }

    fn alter(&mut self, steps: &[SchemaStep]) {
        for (_, row) in &mut self.rows {
            for step in steps {
                match step {
                    SchemaStep::AddColumn(name) => {
                        let column =
                            self.schema.columns().iter().find(|it| it.name() == name).unwrap();
                        row.insert(name.clone(), column.default_value().and_then(text));
                    }
                    SchemaStep::RenameColumn(from, to) => {
                        let value = row.remove(from);
                        row.extend(value.map(|value| (to.clone(), value)));
                    }
                    SchemaStep::DropColumn(name) => drop(row.remove(name)),
                    _ => {}
                }
            }
        }
    }
}

impl Copy {
    pub(crate) fn apply(&mut self, batch: &Batch) {
        for event in batch.events() {
            let Some(meta) = event.meta() else { continue };
            let (schema, is_repeat) = (meta.schema(), !self.seen.insert(meta.id().to_string()));
            if is_repeat && (schema.key().is_empty() || matches!(event, Event::Schema(..))) {
                continue;
            }
            if let Event::Schema(_, change) = event {
                self.redefine(change);
                continue;
            }
            let table = self.tables.entry(meta.table().into());
            let table = table.or_insert_with(|| Table { schema: schema.clone(), rows: Vec::new() });
            assert_eq!(&table.schema, schema, "a table has changed with no event");
            match event {
                Event::Change(change) => {
                    self.reads += usize::from(change.op() == Op::Read);
                    table.change(change);
                }
                Event::Truncate(_) => table.rows.clear(),
                Event::SnapshotEnd(_, since) => table.rows.retain(|(version, _)| *version >= since),
                _ => {}
            }
        }
    }

    fn redefine(&mut self, change: &SchemaChange) {
        let old = change.before().and_then(|before| self.tables.remove(before.full_name()));
        let Some(schema) = change.after().cloned() else { return };
        let mut table = Table { schema, rows: old.map(|old| old.rows).unwrap_or_default() };
        table.alter(change.steps());
        if let Some(removed) = change.removed_rows() {
            let value = |row: &Cells| {
                row[&removed.column]
                    .as_ref()
                    .map_or(Value::Null, |it| Value::Int(it.parse().unwrap()))
            };
            table.rows.retain(|(_, row)| !removed.contains(value(row)).unwrap());
        }
        let replaced = self.tables.insert(table.schema.full_name().into(), table);
        assert!(replaced.is_none(), "two tables have one name after {change:?}");
    }

    /// How it differs from the tables in the session's schema, if it does.
    pub(crate) async fn difference(&self, session: &mut Session) -> Option<String> {
        let tables = "SELECT current_schema() || '.' || relname FROM pg_class WHERE relkind IN ('r', 'p') \
            AND relnamespace = current_schema()::regnamespace AND coalesce(pg_partition_root(oid), oid) = oid";
        let mut names = session.texts(tables).await;
        names.sort();
        if !self.tables.keys().eq(&names) {
            return Some(format!(
                "the copy has {:?}, and the server {names:?}",
                self.tables.keys()
            ));
        }
        for (name, table) in &self.tables {
            let mut ours: Vec<_> = table.rows.iter().map(|(_, row)| row).collect();
            let mut theirs = select(session, name).await;
            ours.sort();
            theirs.sort();
            if !ours.iter().copied().eq(&theirs) {
                let only_ours: Vec<_> =
                    ours.iter().filter(|it| !theirs.contains(it)).take(2).collect();
                let only_theirs: Vec<_> =
                    theirs.iter().filter(|it| !ours.contains(it)).take(2).collect();
                let counts = (ours.len(), theirs.len());
                return Some(format!(
                    "{name} has {counts:?} rows, with {only_ours:.60?} in the copy and {only_theirs:.60?} on the server"
                ));
            }
        }
        None
    }
}

/// With the columns that the server can send, and no rows of tables that inherit from it.
async fn select(session: &mut Session, table: &str) -> Vec<Cells> {
    let columns = format!(
        "SELECT attname FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped
           AND (attgenerated = '' OR attgenerated = 's' AND current_setting('server_version_num')::int >= 180000)"
    );
    let columns = session.texts(&columns).await;
    let only = format!(
        "SELECT CASE relkind WHEN 'r' THEN 'ONLY' ELSE '' END FROM pg_class WHERE oid = '{table}'::regclass"
    );
    let only = session.text(&only).await;
    let rows = session.rows(&format!("SELECT {} FROM {only} {table}", columns.join(", "))).await;
    let text = |bytes: Option<Vec<u8>>| bytes.map(|it| String::from_utf8(it).unwrap());
    rows.into_iter()
        .map(|row| columns.iter().cloned().zip(row.into_iter().map(text)).collect())
        .collect()
}
