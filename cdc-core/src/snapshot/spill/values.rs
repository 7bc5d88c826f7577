//! Values as bytes: a tag, and then the content. Only the process that wrote them reads them.

use crate::{
    error::{Error, Result},
    model::{Date, DateTime, RowWriter, Time, Value},
};

mod tag {
    pub(super) const ABSENT: u8 = 0;
    pub(super) const NULL: u8 = 1;
    pub(super) const BOOL: u8 = 2;
    pub(super) const INT: u8 = 3;
    pub(super) const UINT: u8 = 4;
    pub(super) const FLOAT32: u8 = 5;
    pub(super) const FLOAT64: u8 = 6;
    pub(super) const DECIMAL: u8 = 7;
    pub(super) const TEXT: u8 = 8;
    pub(super) const BYTES: u8 = 9;
    pub(super) const JSON: u8 = 10;
    pub(super) const DATE: u8 = 11;
    pub(super) const TIME: u8 = 12;
    pub(super) const DATE_TIME: u8 = 13;
    pub(super) const TIMESTAMP: u8 = 14;
    pub(super) const INFINITY: u8 = 15;
    pub(super) const NEGATIVE_INFINITY: u8 = 16;
    pub(super) const ARRAY: u8 = 17;
}

pub(super) fn encode(value: Value<'_>, out: &mut Vec<u8>) {
    let mut put = |tag: u8, pieces: &[&[u8]]| {
        out.push(tag);
        pieces.iter().for_each(|piece| out.extend_from_slice(piece));
    };
    // A batch is smaller than 4 GiB.
    let length = |length: usize| (length as u32).to_le_bytes();
    let date = |it: Date| {
        let [a, b, c, d] = it.year().to_le_bytes();
        [a, b, c, d, it.month(), it.day()]
    };
    let time = |it: Time| it.micros().to_le_bytes();
    match value {
        Value::Absent => put(tag::ABSENT, &[]),
        Value::Null => put(tag::NULL, &[]),
        Value::Bool(it) => put(tag::BOOL, &[&[it.into()]]),
        Value::Int(it) => put(tag::INT, &[&it.to_le_bytes()]),
        Value::UInt(it) => put(tag::UINT, &[&it.to_le_bytes()]),
        Value::Float32(it) => put(tag::FLOAT32, &[&it.to_le_bytes()]),
        Value::Float64(it) => put(tag::FLOAT64, &[&it.to_le_bytes()]),
        Value::Decimal(it) => put(tag::DECIMAL, &[&length(it.len()), it.as_bytes()]),
        Value::Text(it) => put(tag::TEXT, &[&length(it.len()), it.as_bytes()]),
        Value::Bytes(it) => put(tag::BYTES, &[&length(it.len()), it]),
        Value::Json(it) => put(tag::JSON, &[&length(it.len()), it.as_bytes()]),
        Value::Date(it) => put(tag::DATE, &[&date(it)]),
        Value::Time(it) => put(tag::TIME, &[&time(it)]),
        Value::DateTime(it) => put(tag::DATE_TIME, &[&date(it.date()), &time(it.time())]),
        Value::Timestamp(it) => put(tag::TIMESTAMP, &[&date(it.date()), &time(it.time())]),
        Value::Infinity => put(tag::INFINITY, &[]),
        Value::NegativeInfinity => put(tag::NEGATIVE_INFINITY, &[]),
        Value::Array(it) => {
            put(tag::ARRAY, &[&it.lower_bound().to_le_bytes(), &length(it.iter().len())]);
            it.iter().for_each(|element| encode(element, out));
        }
    }
}

/// With the bytes that are left.
pub(super) struct Decoder<'a>(pub(super) &'a [u8]);

fn damaged() -> Error {
    Error::transient("it is damaged")
}

impl<'a> Decoder<'a> {
    pub(super) fn value(&mut self, row: &mut RowWriter<'_>) -> Result<()> {
        let [tag] = self.array()?;
        let value = match tag {
            tag::ABSENT => Value::Absent,
            tag::NULL => Value::Null,
            tag::BOOL => Value::Bool(self.array()? != [0]),
            tag::INT => Value::Int(i64::from_le_bytes(self.array()?)),
            tag::UINT => Value::UInt(u64::from_le_bytes(self.array()?)),
            tag::FLOAT32 => Value::Float32(f32::from_le_bytes(self.array()?)),
            tag::FLOAT64 => Value::Float64(f64::from_le_bytes(self.array()?)),
            tag::DECIMAL => Value::Decimal(self.text()?),
            tag::TEXT => Value::Text(self.text()?),
            tag::BYTES => Value::Bytes(self.bytes()?),
            tag::JSON => Value::Json(self.text()?),
            tag::DATE => Value::Date(self.date()?),
            tag::TIME => Value::Time(self.time()?),
            tag::DATE_TIME => Value::DateTime(DateTime::new(self.date()?, self.time()?)),
            tag::TIMESTAMP => Value::Timestamp(DateTime::new(self.date()?, self.time()?)),
            tag::INFINITY => Value::Infinity,
            tag::NEGATIVE_INFINITY => Value::NegativeInfinity,
            tag::ARRAY => {
                let (lower_bound, length) = (i32::from_le_bytes(self.array()?), self.length()?);
                return row.array(lower_bound, |row| (0..length).try_for_each(|_| self.value(row)));
            }
            _ => return Err(damaged()),
        };
        row.push(value);
        Ok(())
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().ok_or_else(damaged)?;
        self.0 = rest;
        Ok(*array)
    }

    fn length(&mut self) -> Result<usize> {
        Ok(u32::from_le_bytes(self.array()?) as usize)
    }

    fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.length()?;
        self.0.split_off(..length).ok_or_else(damaged)
    }

    fn text(&mut self) -> Result<&'a str> {
        str::from_utf8(self.bytes()?).map_err(|_| damaged())
    }

    fn date(&mut self) -> Result<Date> {
        let (year, [month, day]) = (i32::from_le_bytes(self.array()?), self.array()?);
        Ok(Date::new(year, month, day))
    }

    fn time(&mut self) -> Result<Time> {
        Ok(Time::from_micros(i64::from_le_bytes(self.array()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Array, BatchBuilder, Column, DataType, Op, TableSchema, model::Place};

    #[test]
    fn every_kind_of_value_comes_back() {
        let at = DateTime::new(Date::new(-44, 3, 15), Time::from_micros(1));
        let inner = [Value::Text("é"), Value::Null];
        let values = [
            Value::Absent,
            Value::Bool(true),
            Value::Int(i64::MIN),
            Value::UInt(u64::MAX),
            Value::Float32(1.5),
            Value::Float64(f64::INFINITY),
            Value::Decimal("-1.50"),
            Value::Bytes(&[0, 255]),
            Value::Json("{}"),
            Value::Date(Date::new(0, 0, 0)),
            Value::Time(Time::from_micros(-1)),
            Value::DateTime(at),
            Value::Timestamp(at),
            Value::Infinity,
            Value::NegativeInfinity,
            Value::Array(Array::new(&inner)),
        ];
        let (all, mut bytes) = (Value::Array(Array::new(&values)), Vec::new());
        encode(all, &mut bytes);

        let column = Column::new("a", DataType::Array(DataType::Text.into()), "any");
        let table = TableSchema::new("d", "t", vec![column], Vec::new()).unwrap();
        let mut builder = BatchBuilder::new();
        builder.begin("1", DateTime::from_unix_micros(0), []).unwrap();
        builder.change(&table, Op::Read, Place::new(0), |row| Decoder(&bytes).value(row)).unwrap();
        let batch = builder.finish();
        assert_eq!(batch.changes().next().unwrap().after().unwrap().get("a"), Some(all));
    }
}
