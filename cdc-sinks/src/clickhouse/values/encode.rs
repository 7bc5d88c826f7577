//! Values into RowBinary.

use cdc_core::{Array, Value};

use super::{
    Type, decimal, text,
    time::{self, LONGEST_TIME, Years, clamp, ticks},
    types::Base,
};

/// How well a value went into its type, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    Exact,
    /// A NULL array was written as an empty one.
    NullArray,
    /// The nearest value was written, or NULL.
    Replaced,
    /// No value of its kind has a place in the type. What was written is of no use.
    WrongKind,
}

impl From<bool> for Fit {
    #[inline]
    fn from(is_exact: bool) -> Self {
        if is_exact { Self::Exact } else { Self::Replaced }
    }
}

#[inline]
pub(crate) fn write_length(mut length: usize, out: &mut Vec<u8>) {
    while length >= 0x80 {
        out.push(length as u8 | 0x80);
        length >>= 7;
    }
    out.push(length as u8);
}

#[inline]
pub(crate) fn write_string(bytes: &[u8], out: &mut Vec<u8>) {
    write_length(bytes.len(), out);
    out.extend_from_slice(bytes);
}

impl Type {
    /// Appends NULL, or else the type's zero.
    pub(crate) fn write_blank(&self, out: &mut Vec<u8>) {
        match self.is_nullable {
            true => out.push(1),
            false => out.resize(out.len() + self.base.width().unwrap_or(1), 0),
        }
    }

    /// With `prefers_null`, what it cannot hold becomes NULL where that is possible.
    #[inline]
    pub(crate) fn write(&self, value: Value<'_>, prefers_null: bool, out: &mut Vec<u8>) -> Fit {
        if let Value::Null = value {
            self.write_blank(out);
            return if self.is_array() { Fit::NullArray } else { self.is_nullable.into() };
        }
        let start = out.len();
        if self.is_nullable {
            out.push(0);
        }
        let fit = self.base.write(value, self.years, prefers_null, out).unwrap_or(Fit::WrongKind);
        if fit == Fit::Replaced && prefers_null && self.is_nullable {
            out.truncate(start);
            self.write_blank(out);
        }
        fit
    }
}

impl Base {
    #[inline]
    fn write(
        &self,
        value: Value<'_>,
        years: Years,
        prefers_null: bool,
        out: &mut Vec<u8>,
    ) -> Option<Fit> {
        let (number, is_exact) = match self {
            Self::String => {
                write_string(&text::of(value)?, out);
                return Some(Fit::Exact);
            }
            Self::Int { bits, is_signed: true } => {
                integer(value, -(1 << (bits - 1)), (1 << (bits - 1)) - 1)?
            }
            Self::Int { bits, is_signed: false } => integer(value, 0, (1 << bits) - 1)?,
            Self::Bool => integer(value, 0, 1)?,
            Self::Float32 => match value {
                Value::Float32(number) => (number.to_bits().into(), true),
                _ => float(value).map(|wide| {
                    let narrow = wide as f32;
                    (narrow.to_bits().into(), narrow.is_finite() == wide.is_finite())
                })?,
            },
            Self::Float64 => (float(value)?.to_bits() as i64, true),
            Self::Date => clamp(time::days(value)?, (0, u16::MAX.into())),
            Self::Date32 => clamp(time::days(value)?, years.days()),
            Self::DateTime(zone) => {
                clamp(ticks(time::micros(value, zone)?, 0), (0, u32::MAX.into()))
            }
            Self::DateTime64(digits, zone) => {
                ticks(years.limit(time::micros(value, zone)?, zone), *digits)
            }
            Self::Time64(digits) => {
                let Value::Time(time) = value else { return None };
                ticks(clamp((time.micros(), true), (-LONGEST_TIME, LONGEST_TIME)), *digits)
            }
            &Self::Decimal { digits, scale } => {
                let mut write =
                    |text| decimal::write(text, digits, scale, self.width()?, out).into();
                let is_exact: Option<bool> = match value {
                    Value::Decimal(text) => write(text),
                    Value::Int(number) => write(&number.to_string()),
                    Value::UInt(number) => write(&number.to_string()),
                    _ => None,
                };
                return is_exact.map(Fit::from);
            }
            Self::FixedString(length) => {
                let (text, length) = (text::of(value)?, usize::from(*length));
                out.extend(text.iter().chain(std::iter::repeat(&0)).take(length));
                return Some((text.len() <= length).into());
            }
            Self::Uuid => return uuid(value, out).map(Fit::from),
            Self::Array(element) => {
                let Value::Array(array) = value else { return None };
                return Some(write_array(element, array, prefers_null, out));
            }
        };
        out.extend_from_slice(&number.to_le_bytes()[..self.width()?]);
        Some(is_exact.into())
    }
}

/// The greatest unsigned numbers come back negative, with the same bits.
#[inline]
fn integer(value: Value<'_>, least: i128, most: i128) -> Option<(i64, bool)> {
    let (number, is_exact) = match value {
        Value::Int(number) => (number.into(), true),
        Value::UInt(number) => (number.into(), true),
        Value::Bool(truth) => (truth.into(), true),
        Value::Decimal(text) => {
            let mut bytes = Vec::new();
            let is_exact = decimal::write(text, 38, 0, 16, &mut bytes);
            (i128::from_le_bytes(bytes.try_into().ok()?), is_exact)
        }
        _ => return None,
    };
    Some((number.clamp(least, most) as i64, is_exact && (least..=most).contains(&number)))
}

/// Whoever chooses a float for another kind of number has chosen its rounding.
fn float(value: Value<'_>) -> Option<f64> {
    match value {
        Value::Float64(number) => Some(number),
        Value::Float32(number) => Some(number.into()),
        Value::Int(number) => Some(number as f64),
        Value::UInt(number) => Some(number as f64),
        Value::Decimal(text) => text.parse().ok(),
        _ => None,
    }
}

fn uuid(value: Value<'_>, out: &mut Vec<u8>) -> Option<bool> {
    let bytes = match value {
        Value::Text(text) => hex::decode(text.replace('-', "")).unwrap_or_default(),
        Value::Bytes(bytes) => bytes.into(),
        _ => return None,
    };
    let number = bytes.try_into().map(u128::from_be_bytes).ok();
    // The high half comes first, and each half is little-endian.
    out.extend(number.unwrap_or(0).rotate_left(64).to_le_bytes());
    Some(number.is_some())
}

/// The nearest to an array with more dimensions than its type is a list of all its elements.
fn write_array(element: &Type, array: Array<'_>, prefers_null: bool, out: &mut Vec<u8>) -> Fit {
    fn flatten<'a>(array: Array<'a>, all: &mut Vec<Value<'a>>) {
        for value in array.iter() {
            match value {
                Value::Array(inner) => flatten(inner, all),
                _ => all.push(value),
            }
        }
    }
    let is_too_deep = !element.is_array() && array.iter().any(|it| matches!(it, Value::Array(_)));
    let mut values = Vec::with_capacity(array.iter().len());
    match is_too_deep {
        true => flatten(array, &mut values),
        false => values.extend(array.iter()),
    }
    write_length(values.len(), out);
    let fits = values.into_iter().map(|value| element.write(value, prefers_null, out));
    fits.fold((!is_too_deep && array.lower_bound() == 1).into(), Fit::max)
}
