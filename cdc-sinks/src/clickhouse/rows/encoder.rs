//! How one table's rows are written: its columns, then the mirror's own.

use std::sync::Arc;

use cdc_core::{Change, Op, Result, Row, TableSchema, Value};

use super::{Field, UnfitPolicy};
use crate::clickhouse::{
    client::Client,
    sql::{Target, given, identifier, list},
    tables::{Layout, Mirror},
    values::{Fit, write_length, write_string},
};

/// A row's values in RowBinary, of which some may be unknown.
pub(super) type Cells = Vec<Option<Vec<u8>>>;

pub(crate) struct RowEncoder {
    pub(super) schema: Arc<TableSchema>,
    pub(super) target: Target,
    pub(super) layout: Layout,
    pub(super) fields: Vec<Field>,
    /// The columns of the placement that are not in the key.
    pub(super) placing: Vec<usize>,
    pub(super) policy: UnfitPolicy,
    /// The statement that takes its rows, and the names and types that go before them.
    pub(super) insert: (String, Vec<u8>),
    /// Other processes write other partitions of the same stream.
    pub(super) is_shared: bool,
}

impl RowEncoder {
    pub(crate) fn new(schema: Arc<TableSchema>, mirror: Mirror, policy: UnfitPolicy) -> Self {
        let Mirror { target, layout, fields, is_shared, .. } = mirror;
        let mirrored = fields.iter().map(|(_, actual)| (&*actual.name, &*actual.type_name));
        let (names, types): (Vec<_>, Vec<_>) = mirrored.chain(layout.own_columns()).unzip();
        let mut header = Vec::new();
        write_length(names.len(), &mut header);
        names.iter().chain(&types).for_each(|text| write_string(text.as_bytes(), &mut header));
        let names = list(names.into_iter().map(identifier));
        let insert = format!("INSERT INTO {target} ({names}) FORMAT RowBinaryWithNamesAndTypes");

        let is_placing =
            |index: &usize| fields[*index].1.is_placing && !schema.key().contains(index);
        let placing = (0..fields.len()).filter(is_placing).collect();
        let fields = fields.into_iter().map(|(field, _)| field).collect();
        Self {
            schema,
            target,
            layout,
            fields,
            placing,
            policy,
            insert: (insert, header),
            is_shared,
        }
    }

    /// An insert that a killed process sent must not land after a truncate, so inserts take the
    /// table's lock. Those of several processes would queue for it, and their keys change hands
    /// only after seconds.
    pub(super) fn writer(&self, client: &Client) -> Client {
        match self.is_shared && self.layout.id.is_none() {
            true => client.clone(),
            false => client.locking(&self.target),
        }
    }

    /// Appends a value of the row that `change` leaves.
    #[inline]
    fn write_new(
        &self,
        index: usize,
        value: Value<'_>,
        change: Change<'_>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let field = &self.fields[index];
        match self.policy.write(field, value, out) {
            Fit::Exact => Ok(()),
            fit => {
                let row = match self.schema.key() {
                    [] => format_args!("in change {}", change.meta().id()),
                    _ => format_args!("in row {}", change.key()),
                };
                self.policy.judge(fit, (&self.schema, index), field, value, row)
            }
        }
    }

    /// Appends an old value. The policy judged it when it was new, but a key must name the right
    /// row even if the mirror never had it.
    #[inline]
    fn write_old(
        &self,
        index: usize,
        value: Value<'_>,
        change: Change<'_>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let start = out.len();
        match self.policy.write(&self.fields[index], value, out) {
            Fit::Replaced if !self.schema.key().contains(&index) => Ok(()),
            Fit::Exact | Fit::NullArray => Ok(()),
            _ => {
                out.truncate(start);
                self.write_new(index, value, change, out)
            }
        }
    }

    /// Appends the values of a row that is whole, or that is an insert and so has its defaults.
    #[inline]
    pub(super) fn write_after(&self, change: Change<'_>, out: &mut Vec<u8>) -> Result<()> {
        let Some(row) = change.after() else { return Ok(()) };
        for (index, (column, value)) in row.iter().enumerate() {
            match value {
                Value::Absent => match column.default_value() {
                    Some(default) => self.write_new(index, default, change, out)?,
                    None => {
                        if column.has_unknown_default() {
                            let (table, name) = (change.table(), column.name());
                            self.policy.warnings.raise(
                                "clickhouse_default_unknown",
                                format_args!("an insert left out {table}.{name}, which is blank until its row is read"),
                            );
                        }
                        self.fields[index].data_type.write_blank(out);
                    }
                },
                _ => self.write_new(index, value, change, out)?,
            }
        }
        Ok(())
    }

    /// Appends the values of a tombstone: those that are known, since a TTL may depend on them.
    pub(super) fn write_before(&self, change: Change<'_>, out: &mut Vec<u8>) -> Result<()> {
        for (index, value) in self.old_values(change).enumerate() {
            match value {
                Value::Absent => self.fields[index].data_type.write_blank(out),
                _ => self.write_old(index, value, change, out)?,
            }
        }
        Ok(())
    }

    /// The cells that it returns always include the old key.
    fn old_values<'a>(&self, change: Change<'a>) -> impl Iterator<Item = Value<'a>> {
        let mut before = change.before().map(|row| row.values());
        let key = change.old_key().unwrap_or(change.key());
        (0..self.fields.len()).map(move |index| {
            match before.as_mut().and_then(Iterator::next).unwrap_or(Value::Absent) {
                Value::Absent => {
                    let place = self.schema.key().iter().position(|part| *part == index);
                    place.and_then(|place| key.values().nth(place)).unwrap_or(Value::Absent)
                }
                value => value,
            }
        })
    }

    pub(super) fn old_cells(&self, change: Change<'_>) -> Result<Cells> {
        cells(self.old_values(change), |at, value, out| self.write_old(at, value, change, out))
    }

    pub(super) fn new_cells(&self, change: Change<'_>) -> Result<Cells> {
        let values = change.after().into_iter().flat_map(|row| row.values());
        cells(values, |at, value, out| self.write_new(at, value, change, out))
    }

    /// An unknown cell is written blank.
    pub(super) fn write_cells<'a>(
        &self,
        cells: impl Iterator<Item = Option<&'a [u8]>>,
        out: &mut Vec<u8>,
    ) {
        for (field, cell) in self.fields.iter().zip(cells) {
            match cell {
                Some(cell) => out.extend_from_slice(cell),
                None => field.data_type.write_blank(out),
            }
        }
    }

    /// The key's values, one after another.
    pub(super) fn key(&self, key: Row<'_>, change: Change<'_>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for (index, value) in self.schema.key().iter().zip(key.values()) {
            self.write_old(*index, value, change, &mut bytes)?;
        }
        Ok(bytes)
    }

    pub(super) fn names(&self, indexes: impl IntoIterator<Item = usize>) -> String {
        list(indexes.into_iter().map(|index| identifier(&self.fields[index].name)))
    }

    /// The condition that a row has one of these keys.
    pub(super) fn has_key<'a>(&self, keys: impl Iterator<Item = &'a Vec<u8>>) -> String {
        let key = self.schema.key();
        let types = key.iter().map(|index| self.fields[*index].data_type.to_string());
        let keys: Vec<u8> = keys.flatten().copied().collect();
        format!("({}) IN {}", self.names(key.iter().copied()), given(types, &keys))
    }
}

/// Whether it leaves out a column that it did not change.
pub(super) fn is_partial(change: Change<'_>) -> bool {
    let has_absent = |row: Row<'_>| row.values().any(|value| matches!(value, Value::Absent));
    change.op() == Op::Update && change.after().is_some_and(has_absent)
}

/// Fills unknown cells.
pub(super) fn fill(cells: &mut Cells, from: impl Iterator<Item = Option<impl Into<Vec<u8>>>>) {
    for (cell, other) in cells.iter_mut().zip(from).filter(|(cell, _)| cell.is_none()) {
        *cell = other.map(Into::into);
    }
}

/// Ends a row.
#[inline]
pub(super) fn write_end(version: u64, is_deleted: bool, out: &mut Vec<u8>) {
    out.extend_from_slice(&version.to_le_bytes());
    out.push(is_deleted.into());
}

fn cells<'a>(
    values: impl Iterator<Item = Value<'a>>,
    write: impl Fn(usize, Value<'a>, &mut Vec<u8>) -> Result<()>,
) -> Result<Cells> {
    let cell = |(index, value)| {
        let mut bytes = Vec::new();
        match value {
            Value::Absent => Ok(None),
            _ => write(index, value, &mut bytes).map(|()| Some(bytes)),
        }
    };
    values.enumerate().map(cell).collect()
}
