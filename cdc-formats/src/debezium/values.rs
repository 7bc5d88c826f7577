//! Values as Kafka Connect's JSON converter writes Debezium's types.

use base64::{Engine, engine::general_purpose::URL_SAFE};
use cdc_core::{Column, DataType, Date, Error, Result, Value, Warnings};

use super::{BinaryMode, Connector, DecimalMode, Modes, UNAVAILABLE, decimal, temporal};
use crate::{json::Json, native};

pub(super) struct Field<'a> {
    pub(super) connector: Connector,
    pub(super) modes: &'a Modes,
    pub(super) table: &'a str,
    pub(super) column: &'a Column,
    pub(super) warnings: &'a Warnings,
}

impl Field<'_> {
    #[inline(always)]
    pub(super) fn write<'a>(
        &self,
        data_type: &DataType,
        value: Value<'_>,
        out: &'a mut Vec<u8>,
    ) -> Result<&'a mut Vec<u8>> {
        Ok(match (value, data_type) {
            (Value::Int(number), _) => out.integer(number),
            (Value::Text(text), DataType::BitString) => bit_string(text, out),
            (Value::Text(text), DataType::ZonedTime) => {
                temporal::zoned_time(text, out).ok_or_else(|| self.cannot_hold(text))?
            }
            (Value::Text(text), DataType::Interval) => self.interval(text, out)?,
            (Value::Text(text) | Value::Json(text), _) => out.string(text),
            (Value::UInt(bits), DataType::Bits(1)) => {
                out.raw(if bits == 0 { "false" } else { "true" })
            }
            (Value::UInt(bits), DataType::Bits(width)) => {
                let width = match self.connector {
                    Connector::MySql => u32::from(*width).min(u64::BITS),
                    Connector::Postgres => u64::BITS - bits.leading_zeros(),
                };
                out.base64(&bits.to_le_bytes()[..width.div_ceil(8) as usize])
            }
            (Value::UInt(number), DataType::UInt(64)) if self.modes.has_precise_unsigned => {
                decimal::write(itoa::Buffer::new().format(number), Some(0), out)
                    .ok_or_else(|| self.cannot_hold("the number"))?
            }
            (Value::UInt(number), _)
                if self.modes.has_schemas && i64::try_from(number).is_err() =>
            {
                self.lossy(
                    "debezium_unsigned_overflow",
                    "is beyond its schema's int64; set bigint_unsigned_handling_mode to \"precise\"",
                );
                out.integer(number)
            }
            (Value::Decimal(digits), _) if self.modes.decimals != DecimalMode::Precise => {
                self.imprecise(digits, out)?
            }
            (Value::Decimal(digits), DataType::Decimal(fixed)) => {
                decimal::write(digits, fixed.map(|(_, scale)| scale), out)
                    .ok_or_else(|| self.cannot_hold(digits))?
            }
            (Value::Date(date), _) => match date.unix_days() {
                Some(days) => out.integer(days),
                None => self.invalid_date(date, "0", out),
            },
            (Value::Time(time), DataType::Time(..=3)) if self.connector == Connector::Postgres => {
                out.integer(time.micros() / 1000)
            }
            (Value::Time(time), _) => out.integer(time.micros()),
            (Value::DateTime(at), _) => match (at.unix_micros(), data_type) {
                (Some(micros), DataType::DateTime(..=3)) => out.integer(micros.div_euclid(1000)),
                (Some(micros), _) => out.integer(micros),
                (None, _) => self.invalid_date(at.date(), "0", out),
            },
            (Value::Timestamp(at), DataType::Timestamp(digits)) => match at.date().unix_days() {
                Some(_) if self.connector == Connector::Postgres => temporal::timestamp(at, 6, out),
                Some(_) => temporal::timestamp(at, *digits, out),
                None => self.invalid_date(at.date(), "\"1970-01-01T00:00:00Z\"", out),
            },
            (Value::Bytes(bytes), DataType::Geometry | DataType::Point) => {
                geometry(bytes, *data_type == DataType::Point, out)
                    .ok_or_else(|| self.cannot_hold("a shape that is cut short"))?
            }
            (Value::Bytes(bytes), _) => match self.modes.binary {
                BinaryMode::Bytes | BinaryMode::Base64 => out.base64(bytes),
                BinaryMode::Base64UrlSafe => out.string(&URL_SAFE.encode(bytes)),
                BinaryMode::Hex => out.string(&hex::encode(bytes)),
            },
            (Value::Infinity | Value::NegativeInfinity, DataType::Interval)
                if self.modes.has_string_intervals =>
            {
                native::value(value, out)?
            }
            (Value::Infinity, _) => temporal::infinity(false, data_type, out),
            (Value::NegativeInfinity, _) => temporal::infinity(true, data_type, out),
            (Value::Array(array), DataType::Array(element)) => {
                return self.array(element, array, out);
            }
            // A further dimension.
            (Value::Array(array), _) => return self.array(data_type, array, out),
            _ => native::value(value, out)?,
        })
    }

    /// For a column that the source did not send.
    #[inline(never)]
    pub(super) fn stand_in(&self, name: &[u8], is_old_row: bool, out: &mut Vec<u8>) -> Result<()> {
        let data_type = self.column.data_type();
        if let Some(mut value) = stand_in(self.connector, data_type, is_old_row) {
            if matches!(value, Value::Bytes(_)) && self.modes.binary != BinaryMode::Bytes {
                value = Value::Text(UNAVAILABLE);
            }
            self.write(data_type, value, out.raw(name))?.push(b',');
        }
        Ok(())
    }

    fn array<'a>(
        &self,
        element: &DataType,
        array: cdc_core::Array<'_>,
        out: &'a mut Vec<u8>,
    ) -> Result<&'a mut Vec<u8>> {
        if array.lower_bound() != 1 {
            self.lossy(
                "debezium_array_bounds",
                "has an array that does not start at index 1, and that is not written",
            );
        }
        out.raw("[");
        for value in array.iter() {
            self.write(element, value, out)?.push(b',');
        }
        Ok(out.close(b']'))
    }

    fn imprecise<'a>(&self, digits: &str, out: &'a mut Vec<u8>) -> Result<&'a mut Vec<u8>> {
        if self.modes.decimals == DecimalMode::String {
            return Ok(out.string(match digits {
                "NaN" => "NAN",
                "Infinity" => "POSITIVE_INFINITY",
                "-Infinity" => "NEGATIVE_INFINITY",
                _ => digits,
            }));
        }
        let double: f64 = digits.parse().map_err(|_| self.cannot_hold(digits))?;
        let exact = match digits.contains('.') {
            true => digits.trim_end_matches('0').trim_end_matches('.'),
            false => digits,
        };
        if !decimal::is_special(digits) && double.to_string() != exact {
            self.lossy("debezium_decimal_rounded", "has a decimal that no double holds");
        }
        Ok(out.float(double))
    }

    #[cold]
    fn invalid_date<'a>(&self, date: Date, epoch: &str, out: &'a mut Vec<u8>) -> &'a mut Vec<u8> {
        let written = if self.column.is_nullable() { "null" } else { epoch };
        self.lossy(
            "debezium_invalid_date",
            format_args!("has the date {date}, which is written as {written}"),
        );
        out.raw(written)
    }

    fn interval<'a>(&self, text: &str, out: &'a mut Vec<u8>) -> Result<&'a mut Vec<u8>> {
        if self.modes.has_string_intervals {
            let in_full = temporal::interval_in_full(text).ok_or_else(|| self.cannot_hold(text))?;
            return Ok(out.string(&in_full));
        }
        let (micros, has_months) =
            temporal::interval(text).ok_or_else(|| self.cannot_hold(text))?;
        if has_months {
            self.lossy(
                "debezium_interval_months",
                "has months, which are written as 30.4375 days each",
            );
        }
        Ok(out.integer(micros))
    }

    #[cold]
    fn lossy(&self, name: &'static str, what: impl std::fmt::Display) {
        self.warnings.raise(name, format_args!("{}.{} {what}", self.table, self.column.name()));
    }

    #[cold]
    fn cannot_hold(&self, what: &str) -> Error {
        Error::fatal(format!(
            "{}.{}: Debezium's format cannot hold {what}",
            self.table,
            self.column.name()
        ))
        .with_hint("use the native format")
    }
}

/// With none, the column is left out.
pub(super) fn stand_in(
    connector: Connector,
    data_type: &DataType,
    is_old_row: bool,
) -> Option<Value<'static>> {
    match data_type {
        _ if connector == Connector::MySql => None,
        _ if is_old_row => Some(Value::Null),
        DataType::Text | DataType::Json => Some(Value::Text(UNAVAILABLE)),
        DataType::Bytes => Some(Value::Bytes(UNAVAILABLE.as_bytes())),
        DataType::Array(element) if matches!(**element, DataType::Text | DataType::Json) => {
            Some(Value::Array(cdc_core::Array::new(&[Value::Text(UNAVAILABLE)])))
        }
        _ => None,
    }
}

/// The last bit is the lowest of the first byte, and high bytes of zero are left out.
fn bit_string<'a>(bits: &str, out: &'a mut Vec<u8>) -> &'a mut Vec<u8> {
    let bytes = bits.trim_start_matches('0').as_bytes().rchunks(8);
    let bytes = bytes.map(|byte| byte.iter().fold(0, |sum, bit| sum << 1 | bit & 1));
    out.base64(&bytes.collect::<Vec<_>>())
}

fn geometry<'a>(bytes: &[u8], is_point: bool, out: &'a mut Vec<u8>) -> Option<&'a mut Vec<u8>> {
    let (srid, shape) = bytes.split_first_chunk()?;
    out.raw("{");
    if is_point {
        let read = if shape.first() == Some(&0) { f64::from_be_bytes } else { f64::from_le_bytes };
        let [x, y, ..] = shape.get(5..)?.as_chunks().0 else { return None };
        out.raw("\"x\":").float(read(*x)).raw(",\"y\":").float(read(*y)).raw(",");
    }
    out.raw("\"wkb\":").base64(shape).raw(",\"srid\":");
    Some(match u32::from_le_bytes(*srid) {
        0 => out.raw("null}"),
        srid => out.integer(srid).raw("}"),
    })
}
