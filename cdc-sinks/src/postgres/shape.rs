//! How one table's rows are held in memory, and how they reach SQL.
//!
//! A row is a text of *cells*, one for each of the source's columns. A cell is a tag, a text and a NUL,
//! which no text of Postgres has. A row's *id* is the cells of its key, or all of them if it has none.

use std::sync::Arc;

use cdc_core::{Error, Result, Row, TableSchema, Value};
use cdc_formats::Native;
use cdc_postgres::sql::{Session, classify, identifier};
use tokio_postgres::{RowStream, types::Type as Parameter};

use super::{
    definition::{Attribute, Definition, qualified, refusal},
    types::Type,
};
use crate::mirror::Prepared;

const NULL: char = 'n';
const VALUE: char = 'v';
/// It does not fit, and is JSON for the side column.
const UNFIT: char = 'u';

pub(super) struct Shape {
    pub(super) table: Arc<TableSchema>,
    pub(super) oid: u32,
    /// Quoted.
    pub(super) name: String,
    pub(super) fields: Vec<Field>,
    pub(super) key: Vec<usize>,
}

/// Where one of the source's columns goes.
pub(super) struct Field {
    pub(super) own: Attribute,
    pub(super) side: Option<Attribute>,
    pub(super) data_type: Type,
}

/// A column of the table, and the cell that has its value.
pub(super) struct Slot<'a> {
    pub(super) column: &'a Attribute,
    cell: usize,
    tag: char,
}

pub(super) fn cells(row: &str) -> impl Iterator<Item = &str> {
    row.split_terminator('\0')
}

/// Its text, unless it is NULL or does not fit.
pub(super) fn value_of(cell: &str) -> Option<&str> {
    cell.strip_prefix(VALUE)
}

/// Whether its values all fit, so that it can be the id of a row.
pub(super) fn is_storable(id: &str) -> bool {
    cells(id).all(|cell| cell.starts_with(VALUE))
}

pub(super) fn list<T>(items: impl IntoIterator<Item = T>, each: impl FnMut(T) -> String) -> String {
    items.into_iter().map(each).collect::<Vec<_>>().join(", ")
}

pub(super) fn side_text(value: Value<'_>) -> Result<String> {
    let mut json = Vec::new();
    Native::write_value(value, &mut json)?;
    String::from_utf8(json).map_err(Error::fatal)
}

impl Field {
    /// Appends a cell, and returns whether the value fits.
    #[inline]
    pub(super) fn write(&self, value: Value<'_>, out: &mut String) -> Result<bool> {
        let (start, mut fits) = (out.len(), true);
        if let Value::Null | Value::Absent = value {
            out.push(NULL);
        } else {
            out.push(VALUE);
            fits = self.data_type.write(value, out).is_some();
        }
        if !fits {
            out.truncate(start);
            out.push(UNFIT);
            out.push_str(&side_text(value)?);
        }
        out.push('\0');
        Ok(fits)
    }

    pub(super) fn fits(&self, value: Value<'_>) -> bool {
        self.write(value, &mut String::new()).unwrap_or(false)
    }

    /// SQL for its cell in the row `t`, less the NUL. A cast would trim or extend some values.
    pub(super) fn select(&self) -> String {
        let own = identifier(&self.own.name);
        let side = self.side.as_ref().map(|it| identifier(&it.name));
        let side = side.map(|it| format!("WHEN t.{it} IS NOT NULL THEN '{UNFIT}' || t.{it}"));
        format!(
            "CASE WHEN num_nulls(t.{own}) = 0 THEN concat('{VALUE}', t.{own}) {} ELSE '{NULL}' END",
            side.unwrap_or_default()
        )
    }

    /// The cell for what that has selected.
    pub(super) fn read(&self, selected: &str) -> String {
        let mut cell = String::with_capacity(selected.len() + 1);
        match value_of(selected) {
            Some(text) => {
                cell.push(VALUE);
                self.data_type.respell(text, &mut cell);
            }
            None => cell.push_str(selected),
        }
        cell + "\0"
    }
}

impl Slot<'_> {
    pub(super) fn name(&self) -> String {
        identifier(&self.column.name)
    }

    /// SQL for its value in the [given](Shape::given) row `s`.
    pub(super) fn given(&self) -> String {
        format!("s.{}{}::{}", self.tag, self.cell, self.column.type_name)
    }

    #[inline]
    pub(super) fn value<'r>(&self, cells: &[&'r str]) -> Option<&'r str> {
        cells.get(self.cell)?.strip_prefix(self.tag)
    }
}

impl Shape {
    pub(super) async fn load(session: &Session, mirror: &Prepared) -> Result<Self> {
        let Prepared { location, table, record, .. } = mirror;
        let definition = Definition::load(session, location).await?;
        definition.check(mirror)?;
        let (mut own, mut sides) =
            (vec![None; table.columns().len()], vec![None; table.columns().len()]);
        for column in record.columns() {
            let Some(index) = column.source_in(table) else { continue };
            let all = if column.is_side { &mut sides } else { &mut own };
            all[index] = definition.column(&column.name).cloned();
        }
        let field = |((own, side), source): ((Option<Attribute>, _), &cdc_core::Column)| {
            let lacks =
                || refusal(format!("{location} lacks the column {}", source.name()), "add it");
            own.map(|own| Field { data_type: Type::parse(&own.base), own, side }).ok_or_else(lacks)
        };
        let fields = own.into_iter().zip(sides).zip(table.columns()).map(field);
        let (oid, name, key) = (definition.oid, qualified(location), table.key().into());
        Ok(Self { table: table.clone(), oid, name, fields: fields.collect::<Result<_>>()?, key })
    }

    /// Appends the id of the row with this key.
    pub(super) fn write_id(&self, key: Row<'_>, out: &mut String) -> Result<()> {
        let mut parts = self.key.iter().zip(key.values());
        parts.try_for_each(|(index, value)| self.fields[*index].write(value, out).map(drop))
    }

    /// For texts that have the cells of these columns.
    pub(super) fn slots(&self, columns: impl IntoIterator<Item = usize>) -> Vec<Slot<'_>> {
        let mut slots = Vec::new();
        for (cell, index) in columns.into_iter().enumerate() {
            let Field { own, side, .. } = &self.fields[index];
            slots.push(Slot { column: own, cell, tag: VALUE });
            slots.extend(side.iter().map(|column| Slot { column, cell, tag: UNFIT }));
        }
        slots
    }

    /// Those of some of the table's columns, for whole rows.
    pub(super) fn slots_of(&self, is_wanted: impl Fn(&Attribute) -> bool) -> Vec<Slot<'_>> {
        self.slots(0..self.fields.len()).into_iter().filter(|it| is_wanted(it.column)).collect()
    }

    pub(super) fn id_slots(&self) -> Vec<Slot<'_>> {
        match self.key.is_empty() {
            true => self.slots(0..self.fields.len()),
            false => self.slots(self.key.iter().copied()),
        }
    }

    /// Runs the SQL that `sql` makes of a relation `s`, which has these rows, each with its `number`.
    pub(super) async fn given(
        session: &Session,
        sql: impl FnOnce(&str) -> String,
        slots: &[Slot<'_>],
        rows: impl IntoIterator<Item = (u64, &str)>,
    ) -> Result<RowStream> {
        let (mut numbers, mut columns, mut own) =
            (Vec::new(), vec![Vec::new(); slots.len()], Vec::new());
        for (number, row) in rows {
            own.clear();
            own.extend(cells(row));
            numbers.push(number as i64);
            columns.iter_mut().zip(slots).for_each(|(column, slot)| column.push(slot.value(&own)));
        }
        let arrays = list(1..=slots.len() + 1, |place| format!("${place}"));
        let names = list(slots, |slot| format!("{}{}", slot.tag, slot.cell));
        let sql = sql(&format!("unnest({arrays}) s (number, {names})"));
        let mut parameters: Vec<(&(dyn tokio_postgres::types::ToSql + Sync), _)> =
            vec![(&numbers, Parameter::INT8_ARRAY)];
        parameters.extend(columns.iter().map(|column| (column as _, Parameter::TEXT_ARRAY)));
        session.query_typed_raw(&sql, parameters).await.map_err(classify)
    }
}

/// SQL that is true if the table's row `t` has the values of the given row `s`.
pub(super) fn matching(slots: &[Slot<'_>]) -> String {
    let is_equal =
        |slot: &Slot<'_>| format!("t.{} {} {}", slot.name(), slot.column.equals, slot.given());
    slots.iter().map(is_equal).collect::<Vec<_>>().join(" AND ")
}
