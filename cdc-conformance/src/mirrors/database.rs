//! A database in memory, and its log.

use std::{collections::BTreeMap, sync::Arc};

use cdc_core::{
    Column, Op, RowWriter, SchemaChange, TableSchema, Value,
    model::{ForeignKey, RemovedRows},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Datum {
    One(Value<'static>),
    List(&'static [Value<'static>]),
}

pub(super) type Row = Vec<Datum>;

impl Datum {
    pub(super) const NULL: Self = Self::One(Value::Null);
    pub(super) const ABSENT: Self = Self::One(Value::Absent);

    pub(super) fn write(self, row: &mut RowWriter<'_>) {
        match self {
            Self::One(value) => row.push(value),
            Self::List(values) => row.array(1, |row| values.iter().for_each(|it| row.push(*it))),
        }
    }
}

#[derive(Clone)]
pub(super) struct Table {
    pub(super) schema: Arc<TableSchema>,
    pub(super) rows: Vec<Row>,
}

pub(super) type Tables = BTreeMap<String, Table>;

#[derive(Clone)]
pub(super) enum Logged {
    /// With the values of the old row, and then those of the new.
    Change(Arc<TableSchema>, Op, Vec<Datum>),
    /// With the values of its images.
    Cascade(Arc<TableSchema>, Arc<ForeignKey>, Vec<Datum>),
    Truncate(Arc<TableSchema>),
    Schema(SchemaChange),
}

/// A transaction, and the tables that it leaves.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) events: Vec<Logged>,
    pub(super) tables: Tables,
}

#[derive(Clone)]
pub(super) struct Log {
    pub(super) namespace: String,
    pub(super) entries: Vec<Entry>,
}

/// Where a column of an altered table has its values from.
pub(super) enum Origin {
    Column(usize),
    Constant(Datum),
}

/// A transaction that is under way.
pub(super) struct Session {
    namespace: String,
    pub(super) tables: Tables,
    pub(super) events: Vec<Logged>,
    /// An update logs only its key and what it changes, and a delete only its key.
    pub(super) is_minimal: bool,
}

impl Log {
    pub(super) fn new(namespace: &str) -> Self {
        Self { namespace: namespace.into(), entries: Vec::new() }
    }

    pub(super) fn tables_at(&self, index: usize) -> Tables {
        self.entries[..index].last().map(|entry| entry.tables.clone()).unwrap_or_default()
    }

    /// A transaction has either rows or schema changes.
    pub(super) fn commit(&mut self, work: impl FnOnce(&mut Session)) {
        let (namespace, tables) = (self.namespace.clone(), self.tables_at(self.entries.len()));
        let mut session = Session { namespace, tables, events: Vec::new(), is_minimal: false };
        work(&mut session);
        self.entries.push(Entry { events: session.events, tables: session.tables });
    }
}

impl Session {
    pub(super) fn table(&mut self, name: &str) -> &mut Table {
        self.tables.get_mut(name).expect("a history names its own tables")
    }

    fn schema(&self, name: &str, columns: Vec<Column>, key: &[usize]) -> Arc<TableSchema> {
        TableSchema::new(&self.namespace, name, columns, key.into())
            .expect("a history's schemas are valid")
    }

    pub(super) fn insert(&mut self, name: &str, row: Row) {
        let table = self.table(name);
        table.rows.push(row.clone());
        let event = Logged::Change(table.schema.clone(), Op::Insert, row);
        self.events.push(event);
    }

    /// Sets one column of the row at this index.
    pub(super) fn update(&mut self, name: &str, index: usize, column: usize, value: Datum) {
        let (before, is_minimal) = (self.old_image(name, index), self.is_minimal);
        let Table { schema, rows } = self.table(name);
        rows[index][column] = value;
        let is_logged = |it: usize| !is_minimal || schema.key().is_empty() || it == column;
        let after = rows[index]
            .iter()
            .enumerate()
            .map(|(it, value)| if is_logged(it) { *value } else { Datum::ABSENT });
        let event =
            Logged::Change(schema.clone(), Op::Update, before.into_iter().chain(after).collect());
        self.events.push(event);
    }

    pub(super) fn delete(&mut self, name: &str, index: usize) {
        let before = self.old_image(name, index);
        let table = self.table(name);
        table.rows.remove(index);
        let event = Logged::Change(table.schema.clone(), Op::Delete, before);
        self.events.push(event);
    }

    fn old_image(&self, name: &str, index: usize) -> Row {
        let Table { schema, rows } = &self.tables[name];
        let is_logged =
            |it| !self.is_minimal || schema.key().is_empty() || schema.key().contains(&it);
        rows[index]
            .iter()
            .enumerate()
            .map(|(it, value)| if is_logged(it) { *value } else { Datum::ABSENT })
            .collect()
    }

    pub(super) fn truncate(&mut self, name: &str) {
        let table = self.table(name);
        table.rows.clear();
        let event = Logged::Truncate(table.schema.clone());
        self.events.push(event);
    }

    /// As when a partition of a range of the column at this index is dropped.
    pub(super) fn remove(
        &mut self,
        name: &str,
        column: usize,
        range: (Option<i64>, Option<i64>),
        nulls: bool,
    ) {
        let Table { schema, rows } = self.table(name);
        let removed = RemovedRows {
            column: schema.columns()[column].name().into(),
            ranges: vec![range],
            nulls,
        };
        rows.retain(
            |row| !matches!(row[column], Datum::One(it) if removed.contains(it) == Some(true)),
        );
        let change = SchemaChange::alter(schema.clone(), schema.clone(), Vec::new());
        self.events
            .push(Logged::Schema(change.with_unlogged_rows(true).with_removed_rows(Some(removed))));
    }

    /// The log lacks any `rows`, as when a table comes in from one that is not captured.
    pub(super) fn create(
        &mut self,
        name: &str,
        columns: Vec<Column>,
        key: &[usize],
        rows: Vec<Row>,
    ) {
        let schema = self.schema(name, columns, key);
        let change = SchemaChange::create(schema.clone()).with_unlogged_rows(!rows.is_empty());
        self.events.push(Logged::Schema(change));
        self.tables.insert(name.into(), Table { schema, rows });
    }

    pub(super) fn drop(&mut self, name: &str) {
        let gone = self.tables.remove(name).map(|table| SchemaChange::drop(table.schema));
        self.events.extend(gone.map(Logged::Schema));
    }

    pub(super) fn rename(&mut self, old: &str, new: &str) {
        let Some(Table { schema: before, rows }) = self.tables.remove(old) else { return };
        let schema = self.schema(new, before.columns().into(), before.key());
        self.events.push(Logged::Schema(SchemaChange::alter(before, schema.clone(), Vec::new())));
        self.tables.insert(new.into(), Table { schema, rows });
    }

    /// `edit` gets each column with its own values, and the key.
    pub(super) fn alter(
        &mut self,
        name: &str,
        edit: impl FnOnce(&mut Vec<(Column, Origin)>, &mut Vec<usize>),
    ) {
        let before = self.table(name).schema.clone();
        let own = before.columns().iter().cloned().zip((0..).map(Origin::Column));
        let (mut columns, mut key) = (own.collect(), before.key().to_vec());
        edit(&mut columns, &mut key);
        let (columns, origins): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
        let after = self.schema(name, columns, &key);
        let old_index = |index: usize| match origins[index] {
            Origin::Column(old) => Some(old),
            Origin::Constant(_) => None,
        };
        self.events.push(Logged::Schema(SchemaChange::between(before, after.clone(), old_index)));
        let table = self.table(name);
        table.schema = after;
        for row in &mut table.rows {
            let value = |origin: &Origin| match *origin {
                Origin::Column(old) => row[old],
                Origin::Constant(value) => value,
            };
            *row = origins.iter().map(value).collect();
        }
    }
}
