//! From the text that the server writes to values.
//!
//! Its binary mode applies to all types or none, and most have no documented binary form.

mod array;
mod invalid_text;
pub(crate) mod temporal;

use cdc_core::{DataType, RowWriter, Value};
use serde::{Deserialize, Serialize};

pub(crate) use self::{array::only_element, invalid_text::InvalidText};

/// How a column's text is read. Domains have their base type's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ColumnKind {
    Bool,
    Int(u8),
    UInt(u8),
    Float32,
    Float64,
    Decimal(Option<(u16, i16)>),
    /// With the currency's digits of fraction.
    Money(u8),
    Text,
    Uuid,
    Interval,
    ZonedTime,
    Bits(u8),
    BitString,
    Bytes,
    Json,
    Date,
    Time(u8),
    DateTime(u8),
    Timestamp(u8),
    Point,
    Enum(Vec<String>),
    Array {
        element: Box<ColumnKind>,
        delimiter: char,
    },
}

/// Why a value does not fit its column.
#[derive(Debug, PartialEq)]
pub(crate) enum ValueMismatch {
    Malformed,
    Null,
    /// Enums gain labels with no word in the log.
    Label(String),
}

/// A value that had to be rewritten, on its way into the batch.
#[derive(Default)]
pub(crate) struct Scratch {
    text: String,
    bytes: Vec<u8>,
}

impl ColumnKind {
    pub(crate) fn data_type(&self) -> DataType {
        match self {
            Self::Bool => DataType::Bool,
            Self::Int(bits) => DataType::Int(*bits),
            Self::UInt(bits) => DataType::UInt(*bits),
            Self::Float32 => DataType::Float32,
            Self::Float64 => DataType::Float64,
            Self::Decimal(digits) => DataType::Decimal(*digits),
            Self::Money(scale) => DataType::Decimal(Some((19, (*scale).into()))),
            Self::Text => DataType::Text,
            Self::Uuid => DataType::Uuid,
            Self::Interval => DataType::Interval,
            Self::ZonedTime => DataType::ZonedTime,
            Self::Bits(width) => DataType::Bits(*width),
            Self::BitString => DataType::BitString,
            Self::Bytes => DataType::Bytes,
            Self::Json => DataType::Json,
            Self::Date => DataType::Date,
            Self::Time(digits) => DataType::Time(*digits),
            Self::DateTime(digits) => DataType::DateTime(*digits),
            Self::Timestamp(digits) => DataType::Timestamp(*digits),
            Self::Point => DataType::Point,
            Self::Enum(labels) => DataType::Enum(labels.clone()),
            Self::Array { element, .. } => DataType::Array(Box::new(element.data_type())),
        }
    }

    /// The labels of an enum, or of an array of one.
    pub(crate) fn labels(&self) -> &[String] {
        match self {
            Self::Enum(labels) => labels,
            Self::Array { element, .. } => element.labels(),
            _ => &[],
        }
    }

    pub(crate) fn labels_mut(&mut self) -> Option<&mut Vec<String>> {
        match self {
            Self::Enum(labels) => Some(labels),
            Self::Array { element, .. } => element.labels_mut(),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn push(
        &self,
        text: &str,
        row: &mut RowWriter<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), ValueMismatch> {
        // Each arm has its own push, since a value that merges them goes through memory.
        match self {
            Self::Text | Self::Uuid | Self::ZonedTime | Self::BitString => {
                put(Some(Value::Text(text)), row)
            }
            Self::Date | Self::DateTime(_) | Self::Timestamp(_) | Self::Interval
                if text.ends_with("infinity") =>
            {
                put(
                    Some(if text.starts_with('-') {
                        Value::NegativeInfinity
                    } else {
                        Value::Infinity
                    }),
                    row,
                )
            }
            Self::Interval => put(Some(Value::Text(text)), row),
            Self::Bool => put(matches!(text, "t" | "f").then(|| Value::Bool(text == "t")), row),
            Self::Int(_) => put(text.parse().ok().map(Value::Int), row),
            Self::UInt(_) => put(text.parse().ok().map(Value::UInt), row),
            Self::Float32 => put(text.parse().ok().map(Value::Float32), row),
            Self::Float64 => put(text.parse().ok().map(Value::Float64), row),
            Self::Decimal(_) => put(Some(Value::Decimal(text)), row),
            Self::Money(scale) => {
                put(money(text, *scale, &mut scratch.text).map(Value::Decimal), row)
            }
            Self::Bits(_) => put(u64::from_str_radix(text, 2).ok().map(Value::UInt), row),
            Self::Bytes => put(bytes(text, &mut scratch.bytes).map(Value::Bytes), row),
            Self::Json => put(Some(Value::Json(text)), row),
            Self::Date => put(temporal::date(text).map(Value::Date), row),
            Self::Time(_) => put(temporal::time(text).map(Value::Time), row),
            Self::DateTime(_) => put(temporal::date_time(text, false).map(Value::DateTime), row),
            Self::Timestamp(_) => put(temporal::date_time(text, true).map(Value::Timestamp), row),
            Self::Point => put(point(text, &mut scratch.bytes).map(Value::Bytes), row),
            Self::Enum(labels) if labels.iter().any(|label| label == text) => {
                put(Some(Value::Text(text)), row)
            }
            Self::Enum(_) => Err(ValueMismatch::Label(text.into())),
            Self::Array { element, delimiter } => {
                array::push(text, element, *delimiter, row, scratch)
            }
        }
    }
}

#[inline(always)]
fn put(value: Option<Value<'_>>, row: &mut RowWriter<'_>) -> Result<(), ValueMismatch> {
    row.push(value.ok_or(ValueMismatch::Malformed)?);
    Ok(())
}

/// Whatever the locale, the server writes every digit of the stored integer.
fn money<'a>(text: &str, scale: u8, out: &'a mut String) -> Option<&'a str> {
    let scale = usize::from(scale);
    out.clear();
    out.extend(text.chars().filter(char::is_ascii_digit));
    let whole = out.len().checked_sub(scale).filter(|whole| *whole > 0)?;
    if scale > 0 {
        out.insert(whole, '.');
    }
    if text.contains(['-', '(', '−']) {
        out.insert(0, '-');
    }
    Some(out)
}

fn bytes<'a>(text: &str, out: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    let digits = text.strip_prefix("\\x")?;
    out.resize(digits.len() / 2, 0);
    hex::decode_to_slice(digits, out).ok().map(|()| &out[..])
}

fn point<'a>(text: &str, out: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    /// SRID 0, little-endian, shape 1.
    const START: [u8; 9] = [0, 0, 0, 0, 1, 1, 0, 0, 0];
    let (x, y) = text.strip_prefix('(')?.strip_suffix(')')?.split_once(',')?;
    out.clear();
    out.extend(START);
    for coordinate in [x, y] {
        out.extend(coordinate.parse::<f64>().ok()?.to_le_bytes());
    }
    Some(out)
}
