//! From Debezium's types to values.

use base64::{Engine, engine::general_purpose::URL_SAFE};
use cdc_core::{DataType, DateTime, RowWriter, Time, Value};
use serde::Deserialize;

use super::{BinaryMode, DecimalMode, Modes, UNAVAILABLE, decimal, temporal};
use crate::{
    decoding::{DEEPEST_ARRAY, Raw, base64, document, is_null, part, scalar, string},
    parse,
};

const UNAVAILABLE_BYTES: &str = "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==";
const UNAVAILABLE_UUID: &str = "b68a35a7-17ad-35b3-af2a-ae46edb4545a";
const MICROS_PER_DAY: i64 = 86_400_000_000;

#[derive(Clone, Copy)]
pub(super) struct Reader {
    pub(super) modes: Modes,
    /// A time of day is in milliseconds.
    pub(super) has_millis: bool,
}

/// An array has the stand-in as its one element, or its bytes as numbers, and an hstore as a pair.
pub(super) fn is_unavailable(json: Raw<'_>) -> bool {
    let text = json.get().trim_start_matches(['[', '"']).trim_end_matches([']', '"']);
    text == UNAVAILABLE
        || text == UNAVAILABLE_BYTES
        || (text == UNAVAILABLE_UUID && json.get().starts_with('['))
        || (text.starts_with('{')
            && text.len() < 80
            && text.replace(['\\', '"', ' '], "") == format!("{{{UNAVAILABLE}:{UNAVAILABLE}}}"))
        || (text.starts_with("95,95,") && part(json) == Some(UNAVAILABLE.as_bytes().to_vec()))
}

/// Whether Debezium could have put it in place of a value that it was not sent.
pub(super) fn is_filler(json: Raw<'_>, default: Option<&str>) -> bool {
    let zeros = ["null", "0", "0.0", "false", "[]", r#""""#, r#""AA==""#, r#""{}""#];
    let json = json.get();
    zeros.contains(&json)
        || default == Some(json)
        || json.starts_with("\"1970-01-01T")
        || json.bytes().all(|byte| b"\"0.-:Z".contains(&byte))
        || json.ends_with(r#""value":"AA=="}"#)
}

impl Reader {
    #[inline]
    pub(super) fn push(
        &self,
        json: Raw<'_>,
        data_type: &DataType,
        depth: usize,
        row: &mut RowWriter<'_>,
    ) -> Option<()> {
        let is_string = json.get().starts_with('"');
        let count = || json.get().parse::<i64>().ok();
        match data_type {
            _ if is_null(json) => row.push(Value::Null),
            DataType::Array(element) => self.push_array(json, element, depth, row)?,
            DataType::Json if is_string => row.push(document(&string(json)?)?),
            DataType::Json => row.push(Value::Json(json.get())),
            DataType::Bytes => row.push(Value::Bytes(&match self.modes.binary {
                BinaryMode::Bytes | BinaryMode::Base64 => base64(json)?,
                BinaryMode::Base64UrlSafe => URL_SAFE.decode(&*string(json)?).ok()?,
                BinaryMode::Hex => hex::decode(&*string(json)?).ok()?,
            })),
            DataType::Decimal(fixed) => {
                row.push(parse::decimal(&self.decimal(json, fixed.map(|(_, scale)| scale))?)?);
            }
            DataType::UInt(_) if is_string => {
                row.push(parse::value(&decimal::read(&base64(json)?, 0)?, data_type)?);
            }
            // Debezium writes the upper half of the range as negative numbers.
            DataType::UInt(64) if json.get().starts_with('-') => {
                row.push(Value::UInt(count()? as u64))
            }
            DataType::Bits(_) if !is_string => row.push(Value::UInt(part::<bool>(json)?.into())),
            DataType::Bits(_) => {
                let mut bytes = [0; 8];
                let given = base64(json)?;
                bytes.get_mut(..given.len())?.copy_from_slice(&given);
                row.push(Value::UInt(u64::from_le_bytes(bytes)));
            }
            DataType::BitString => {
                let bits: String =
                    base64(json)?.iter().rev().map(|it| format!("{it:08b}")).collect();
                row.push(Value::Text(bits.trim_start_matches('0')));
            }
            DataType::Enum(labels) => {
                let label = string(json)?;
                let is_escaped = label.contains("\\,") && !labels.iter().any(|it| *it == label);
                row.push(Value::Text(&if is_escaped {
                    label.replace("\\,", ",").into()
                } else {
                    label
                }));
            }
            DataType::Date | DataType::DateTime(_) | DataType::Interval if !is_string => {
                let count: i128 = json.get().parse().ok()?;
                match temporal::read_infinity(count, data_type) {
                    Some(infinity) => row.push(infinity),
                    None if *data_type == DataType::Interval => {
                        row.push(Value::Text(&temporal::read_interval(count)));
                    }
                    None => row.push(calendar(count.try_into().ok()?, data_type)?),
                }
            }
            DataType::Time(_) if !is_string => {
                let micros = count()?.checked_mul(if self.has_millis { 1000 } else { 1 })?;
                row.push(Value::Time(Time::from_micros(micros)));
            }
            DataType::ZonedTime => row.push(Value::Text(&string(json)?.replace('Z', "+00"))),
            DataType::Geometry | DataType::Point => row.push(Value::Bytes(&geometry(json)?)),
            _ => row.push(parse::value(&scalar(json)?, data_type)?),
        }
        Some(())
    }

    fn push_array(
        &self,
        json: Raw<'_>,
        element: &DataType,
        depth: usize,
        row: &mut RowWriter<'_>,
    ) -> Option<()> {
        let elements: Vec<Raw<'_>> = part(json).filter(|_| depth < DEEPEST_ARRAY)?;
        let is_array = matches!(element, DataType::Array(_));
        row.array(1, |row| {
            elements.into_iter().try_for_each(|json| match json.get().starts_with('[') {
                true if !is_array => self.push_array(json, element, depth + 1, row),
                _ => self.push(json, element, depth + 1, row),
            })
        })
    }

    fn decimal(&self, json: Raw<'_>, scale: Option<i16>) -> Option<String> {
        #[derive(Deserialize)]
        struct VariableScaleDecimal<'a> {
            scale: i16,
            #[serde(borrow)]
            value: Raw<'a>,
        }
        if json.get().starts_with('{') {
            let VariableScaleDecimal { scale, value } = part(json)?;
            return decimal::read(&base64(value)?, scale);
        }
        let (text, is_string) = (scalar(json)?, json.get().starts_with('"'));
        match &*text {
            "NaN" | "NAN" => Some("NaN".into()),
            "+Infinity" | "POSITIVE_INFINITY" => Some("Infinity".into()),
            "-Infinity" | "NEGATIVE_INFINITY" => Some("-Infinity".into()),
            _ if is_string && self.modes.decimals == DecimalMode::Precise => {
                decimal::read(&base64(json)?, scale?)
            }
            _ => decimal::without_exponent(&text),
        }
    }
}

fn calendar(count: i64, data_type: &DataType) -> Option<Value<'static>> {
    let at = |unit: i64| count.checked_mul(unit).map(DateTime::from_unix_micros);
    match data_type {
        DataType::Date => {
            // Postgres's dates go further than microseconds count, and repeat every 400 years.
            let (cycles, days) = (count.div_euclid(146_097), count.rem_euclid(146_097));
            let date = DateTime::from_unix_micros(days * MICROS_PER_DAY).date();
            let year = i32::try_from(i64::from(date.year()) + cycles * 400).ok()?;
            Some(Value::Date(cdc_core::Date::new(year, date.month(), date.day())))
        }
        DataType::DateTime(..=3) => at(1000).map(Value::DateTime),
        _ => at(1).map(Value::DateTime),
    }
}

fn geometry(json: Raw<'_>) -> Option<Vec<u8>> {
    #[derive(Deserialize)]
    struct Geometry<'a> {
        #[serde(borrow)]
        wkb: Option<Raw<'a>>,
        srid: Option<u32>,
        #[serde(borrow)]
        x: Option<Raw<'a>>,
        #[serde(borrow)]
        y: Option<Raw<'a>>,
    }
    let Geometry { wkb, srid, x, y } = part(json)?;
    let coordinate = |json: Option<Raw<'_>>| part::<f64>(json?).map(f64::to_le_bytes);
    let shape = match wkb {
        Some(wkb) => base64(wkb)?,
        None => [&[1, 1, 0, 0, 0][..], &coordinate(x)?, &coordinate(y)?].concat(),
    };
    Some([&srid.unwrap_or(0).to_le_bytes(), &shape[..]].concat())
}
