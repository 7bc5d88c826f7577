//! The stored form of values and of tables.

use std::{borrow::Cow, sync::Arc};

use cdc_core::{
    BatchBuilder, Column, Date, DateTime, Error, Op, Result, RowWriter, TableSchema, Time, Value,
    model::Place,
};
use serde::{Deserialize, Serialize};

type Day = (i32, u8, u8);

#[derive(Serialize, Deserialize)]
pub(super) enum Cell<'a> {
    Absent,
    Null,
    Bool(bool),
    Int(i64),
    UInt(u64),
    Float32(f32),
    Float64(f64),
    Decimal(&'a str),
    Text(&'a str),
    Bytes(&'a [u8]),
    Json(&'a str),
    Date(Day),
    Time(i64),
    DateTime(Day, i64),
    Timestamp(Day, i64),
    Infinity,
    NegativeInfinity,
    /// With its lower bound.
    Array(i32, Vec<Cell<'a>>),
}

impl<'a> Cell<'a> {
    #[inline]
    pub(super) fn of(value: Value<'a>) -> Result<Self> {
        let day = |date: Date| (date.year(), date.month(), date.day());
        Ok(match value {
            Value::Absent => Self::Absent,
            Value::Null => Self::Null,
            Value::Bool(it) => Self::Bool(it),
            Value::Int(it) => Self::Int(it),
            Value::UInt(it) => Self::UInt(it),
            Value::Float32(it) => Self::Float32(it),
            Value::Float64(it) => Self::Float64(it),
            Value::Decimal(it) => Self::Decimal(it),
            Value::Text(it) => Self::Text(it),
            Value::Bytes(it) => Self::Bytes(it),
            Value::Json(it) => Self::Json(it),
            Value::Date(it) => Self::Date(day(it)),
            Value::Time(it) => Self::Time(it.micros()),
            Value::DateTime(it) => Self::DateTime(day(it.date()), it.time().micros()),
            Value::Timestamp(it) => Self::Timestamp(day(it.date()), it.time().micros()),
            Value::Infinity => Self::Infinity,
            Value::NegativeInfinity => Self::NegativeInfinity,
            Value::Array(it) => {
                Self::Array(it.lower_bound(), it.iter().map(Self::of).collect::<Result<_>>()?)
            }
            _ => return Err(unknown("a value")),
        })
    }

    /// An array is no value until it is in a batch.
    #[inline]
    fn scalar(&self) -> Option<Value<'a>> {
        let date = |(year, month, day)| Date::new(year, month, day);
        let moment = |day, micros| DateTime::new(date(day), Time::from_micros(micros));
        Some(match *self {
            Self::Absent => Value::Absent,
            Self::Null => Value::Null,
            Self::Bool(it) => Value::Bool(it),
            Self::Int(it) => Value::Int(it),
            Self::UInt(it) => Value::UInt(it),
            Self::Float32(it) => Value::Float32(it),
            Self::Float64(it) => Value::Float64(it),
            Self::Decimal(it) => Value::Decimal(it),
            Self::Text(it) => Value::Text(it),
            Self::Bytes(it) => Value::Bytes(it),
            Self::Json(it) => Value::Json(it),
            Self::Date(it) => Value::Date(date(it)),
            Self::Time(it) => Value::Time(Time::from_micros(it)),
            Self::DateTime(day, micros) => Value::DateTime(moment(day, micros)),
            Self::Timestamp(day, micros) => Value::Timestamp(moment(day, micros)),
            Self::Infinity => Value::Infinity,
            Self::NegativeInfinity => Value::NegativeInfinity,
            Self::Array(..) => return None,
        })
    }

    #[inline]
    pub(super) fn push(&self, row: &mut RowWriter<'_>) {
        match self {
            Self::Array(lower_bound, all) => {
                row.array(*lower_bound, |row| all.iter().for_each(|it| it.push(row)))
            }
            _ => self.scalar().into_iter().for_each(|value| row.push(value)),
        }
    }
}

/// Lends cells as values, outside any row.
pub(super) fn with_values<T>(
    cells: &[&Cell<'_>],
    borrower: impl FnOnce(&[Value<'_>]) -> T,
) -> Result<T> {
    if let Some(values) = cells.iter().map(|cell| cell.scalar()).collect::<Option<Vec<_>>>() {
        return Ok(borrower(&values));
    }
    let column = Column::new("", cdc_core::DataType::Text, "");
    let holder = TableSchema::new("", "", vec![column; cells.len()], Vec::new())?;
    let mut builder = BatchBuilder::new();
    builder.begin("values", DateTime::from_unix_micros(0), [])?;
    builder.change(&holder, Op::Insert, Place::default(), |row| {
        cells.iter().for_each(|cell| cell.push(row));
        Ok(())
    })?;
    let batch = builder.finish();
    Ok(borrower(
        &batch.changes().flat_map(|it| it.after()).flat_map(|row| row.values()).collect::<Vec<_>>(),
    ))
}

pub(super) fn unknown(what: &str) -> Error {
    Error::fatal(format!("cannot store {what} of this kind")).with_hint("upgrade cdc-sinks")
}

#[derive(Serialize, Deserialize)]
pub(super) struct Table<'a> {
    namespace: &'a str,
    name: &'a str,
    columns: Vec<Field<'a>>,
    key: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
struct Field<'a> {
    name: &'a str,
    data_type: Cow<'a, str>,
    source_type: &'a str,
    is_nullable: bool,
    default: Option<Cell<'a>>,
    has_unknown_default: bool,
}

impl<'a> Table<'a> {
    pub(super) fn of(table: &'a TableSchema) -> Result<Self> {
        let field = |column: &'a Column| {
            // What could not be read back must not be acknowledged.
            let data_type = column.data_type().to_string();
            if data_type.parse::<cdc_core::DataType>()? != *column.data_type() {
                return Err(unknown("a type"));
            }
            Ok(Field {
                name: column.name(),
                data_type: data_type.into(),
                source_type: column.source_type(),
                is_nullable: column.is_nullable(),
                default: column.default_value().map(Cell::of).transpose()?,
                has_unknown_default: column.has_unknown_default(),
            })
        };
        let columns = table.columns().iter().map(field).collect::<Result<_>>()?;
        Ok(Self {
            namespace: table.namespace(),
            name: table.name(),
            columns,
            key: table.key().into(),
        })
    }

    pub(super) fn schema(self) -> Result<Arc<TableSchema>> {
        let column = |field: &Field<'_>| {
            let column = Column::new(field.name, field.data_type.parse()?, field.source_type)
                .with_nullable(field.is_nullable)
                .with_unknown_default(field.has_unknown_default);
            match &field.default {
                Some(default) => with_values(&[default], |values| column.with_default(values[0])),
                None => Ok(column),
            }
        };
        let columns = self.columns.iter().map(column).collect::<Result<_>>()?;
        TableSchema::new(self.namespace, self.name, columns, self.key)
    }
}
