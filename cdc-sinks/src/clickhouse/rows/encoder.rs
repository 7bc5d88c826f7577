//! How one table's rows are written: its columns, then the mirror's own.

use std::sync::{Arc, atomic::AtomicBool};

use cdc_core::{Error, Result, Row, TableSchema, Value};

use super::{Scope, UnfitPolicy, field::Field};
use crate::{
    clickhouse::{
        client::Client,
        destination::ClickHouse,
        sql::{given, identifier, list, split_before},
        tables::{ExistingTable, HASH, Layout},
        values::{Fit, Type, Zone, write_length, write_string},
    },
    mirror::{Cell, Prepared, Upsert},
};

pub(crate) struct RowEncoder {
    pub(super) schema: Arc<TableSchema>,
    pub(super) scope: Scope,
    /// How many of a row's first fields its hash covers, if it has one.
    pub(super) hashed_fields: Option<usize>,
    pub(super) layout: Layout,
    pub(super) fields: Vec<Field>,
    /// The columns of the placement that are not in the key.
    pub(super) placing: Vec<usize>,
    pub(super) policy: UnfitPolicy,
    /// The statement that takes its rows, and the names and types that go before them.
    pub(super) insert: (String, Vec<u8>),
    /// Other processes write other partitions of the same stream.
    pub(super) is_shared: bool,
    /// The mirror may hold a row under sorting or partition values that the source does not have.
    pub(super) may_be_misplaced: AtomicBool,
    pub(super) client: Client,
}

impl RowEncoder {
    pub(crate) fn new(
        mirror: &Prepared,
        existing: &ExistingTable,
        store: &ClickHouse,
    ) -> Result<Self> {
        let Prepared { location, table, record, .. } = mirror;
        let (layout, zone) = (Layout::of(record)?, Zone::named(&existing.server_zone)?);
        let lacks = store.missing()? | &layout.lacks;
        let ttl = split_before(split_before(&existing.engine, &[" TTL "]).1, &[" SETTINGS "]).0;
        let (mut fields, mut placing, mut columns) = (Vec::new(), Vec::new(), Vec::new());
        for (index, column) in table.columns().iter().enumerate() {
            let find = |is_side| {
                let mut own = record.columns().iter().filter(|it| it.is_side == is_side);
                let own = own.find(|it| it.source.as_deref() == Some(column.name()))?;
                existing.columns.iter().find(|actual| actual.name == own.name)
            };
            let (actual, side) = (
                find(false).ok_or_else(|| {
                    Error::transient(format!("{location} has lost its column {}", column.name()))
                        .with_hint("`cdc snapshot` has the pipeline make it again")
                })?,
                find(true),
            );
            let data_type = Type::parse(&actual.type_name, &zone)
                .map_err(|error| {
                    error
                        .context(format_args!("column {} of {location}", actual.name))
                        .into_refusal()
                })?
                .without(&lacks);
            let is_key = table.key().contains(&index);
            placing.extend((actual.is_fixed && !is_key).then_some(index));
            columns.extend([actual].into_iter().chain(side).map(|it| (&*it.name, &*it.type_name)));
            fields.push(Field {
                name: actual.name.clone(),
                is_in_tombstone: is_key
                    || actual.is_fixed
                    || data_type.is_temporal()
                    || ttl.contains(&actual.name),
                data_type,
                side: side.map(|side| side.name.clone()),
            });
        }

        let hashed_fields = layout.hashed_columns.filter(|_| existing.has_column(HASH));
        columns.extend(hashed_fields.map(|_| (HASH, "UInt32")));
        let (names, types): (Vec<_>, Vec<_>) =
            columns.into_iter().chain(layout.own_columns()).unzip();
        let mut header = Vec::new();
        write_length(names.len(), &mut header);
        names.iter().chain(&types).for_each(|text| write_string(text.as_bytes(), &mut header));
        let (scope, names) = (Scope::of(mirror), list(names.into_iter().map(identifier)));
        let insert =
            format!("INSERT INTO {} ({names}) FORMAT RowBinaryWithNamesAndTypes", scope.table);
        Ok(Self {
            schema: table.clone(),
            scope,
            hashed_fields,
            layout,
            fields,
            placing,
            policy: store.policy(),
            insert: (insert, header),
            is_shared: store.is_shared(),
            may_be_misplaced: (!existing.is_empty).into(),
            client: store.client.clone(),
        })
    }

    /// An insert that a killed process sent must not land after a truncate, so inserts take the
    /// table's lock. Those of several processes would queue for it, and their keys change hands
    /// only after seconds.
    pub(super) fn writer(&self) -> Client {
        match self.is_shared && self.layout.id.is_none() {
            true => self.client.clone(),
            false => self.scope.locking(&self.client),
        }
    }

    /// Appends a value, whether it fits or not.
    #[inline]
    pub(super) fn write_value(&self, index: usize, value: Value<'_>, out: &mut Vec<u8>) -> Fit {
        self.fields[index].write(value, self.policy.prefers_null(), out)
    }

    /// Whether a value that does not fit must wait for a side column.
    pub(super) fn lacks_side(&self, index: usize) -> bool {
        self.policy.keeps()
            && self.fields[index].side.is_none()
            && !self.schema.key().contains(&index)
    }

    /// Appends a row's values. Returns false, and appends nothing, if one needs a side column.
    #[inline]
    pub(super) fn write_row(&self, row: &Upsert<'_>, out: &mut Vec<u8>) -> Result<bool> {
        let start = out.len();
        for (index, cell) in row.cells.iter().enumerate() {
            match *cell {
                Cell::Value(Value::Absent) => self.fields[index].write_blank(out),
                Cell::Value(value) => match self.write_value(index, value, out) {
                    Fit::Exact => {}
                    _ if self.lacks_side(index) => {
                        out.truncate(start);
                        return Ok(false);
                    }
                    fit => match self.schema.key() {
                        [] => self.judge(
                            fit,
                            index,
                            value,
                            format_args!("in change {}", row.meta.id()),
                        )?,
                        _ => self.judge(fit, index, value, format_args!("in row {}", row.key))?,
                    },
                },
                Cell::Stored(bytes) => out.extend_from_slice(bytes),
            }
        }
        Ok(true)
    }

    fn judge(
        &self,
        fit: Fit,
        index: usize,
        value: Value<'_>,
        row: std::fmt::Arguments<'_>,
    ) -> Result<()> {
        self.policy.judge(fit, (&self.schema, index), &self.fields[index].data_type, value, row)
    }

    /// Appends an old value, which the policy judged when it was new.
    pub(super) fn write_old(&self, index: usize, value: Value<'_>, out: &mut Vec<u8>) {
        let start = out.len();
        if value == Value::Absent || self.write_value(index, value, out) == Fit::WrongKind {
            out.truncate(start);
            self.fields[index].write_blank(out);
        }
    }

    /// A key must name the right row even if the mirror never had it.
    fn write_key_part(
        &self,
        index: usize,
        value: Value<'_>,
        key: Row<'_>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        match self.write_value(index, value, out) {
            Fit::Exact => Ok(()),
            fit => self.judge(fit, index, value, format_args!("in row {key}")),
        }
    }

    /// Appends the key's values, one after another.
    pub(super) fn write_key(&self, key: Row<'_>, out: &mut Vec<u8>) -> Result<()> {
        let mut parts = self.schema.key().iter().zip(key.values());
        parts.try_for_each(|(index, value)| self.write_key_part(*index, value, key, out))
    }

    /// Appends the values of a tombstone. It outlives its row, so it has as few as it can.
    pub(super) fn write_tombstone(
        &self,
        key: Row<'_>,
        before: Option<Row<'_>>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        for (index, field) in self.fields.iter().enumerate() {
            let old = || before.and_then(|row| row.at(index)).unwrap_or(Value::Absent);
            match self
                .schema
                .key()
                .iter()
                .position(|part| *part == index)
                .and_then(|it| key.values().nth(it))
            {
                Some(value) => self.write_key_part(index, value, key, out)?,
                None if field.is_in_tombstone => self.write_old(index, old(), out),
                None => field.write_blank(out),
            }
        }
        Ok(())
    }

    pub(super) fn names(&self, indexes: impl IntoIterator<Item = usize>) -> String {
        list(indexes.into_iter().flat_map(|index| self.fields[index].names()))
    }

    /// The condition that a row has one of these keys.
    pub(super) fn has_key<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) -> String {
        let key = self.schema.key();
        let types = key.iter().map(|index| self.fields[*index].data_type.to_string());
        let keys: Vec<u8> = keys.flatten().copied().collect();
        let (names, own) = (self.names(key.iter().copied()), &self.scope.condition);
        format!("{own} AND ({names}) IN {}", given(types, &keys))
    }

    /// Ends a row.
    #[inline]
    pub(super) fn write_end(&self, version: u64, is_deleted: bool, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.scope.origin);
        out.extend_from_slice(&version.to_le_bytes());
        out.push(is_deleted.into());
    }
}
