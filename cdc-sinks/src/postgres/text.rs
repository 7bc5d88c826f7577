//! Values as Postgres writes them, so that one text serves to write a row and to verify it.

use std::fmt::Write;

use cdc_core::{Date, DateTime, Value, model::Array};

use super::types::{Scalar, Type};

const DAY_MICROS: i64 = 86_400_000_000;
/// In Unix days.
const FIRST_DAY: i64 = -2_440_588;
const MOST_DIMENSIONS: usize = 6;
/// SRID 0, little-endian, shape 1.
const POINT_START: [u8; 9] = [0, 0, 0, 0, 1, 1, 0, 0, 0];

fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}

impl Type {
    /// Appends a value that is not NULL. Gives none, and may have appended some, if it does not fit.
    #[inline]
    pub(super) fn write(self, value: Value<'_>, out: &mut String) -> Option<()> {
        match value {
            Value::Array(array) if self.is_array => write_array(self.scalar, array, out),
            _ => require(!self.is_array).and_then(|()| write_scalar(self.scalar, value, out)),
        }
    }

    /// Appends what the server has written. Its floats do not always have the digits that ours do.
    pub(super) fn respell(self, text: &str, out: &mut String) {
        if !matches!(self.scalar, Scalar::Float32 | Scalar::Float64 | Scalar::Point) {
            return out.push_str(text);
        }
        for part in text.split_inclusive([',', '(', ')', '{', '}']) {
            let (number, rest) = part.split_at(part.trim_end_matches([',', ')', '}']).len());
            let written = match self.scalar {
                Scalar::Float32 => number.parse::<f32>().map(|it| write!(out, "{it:e}{rest}")),
                _ => number.parse::<f64>().map(|it| write!(out, "{it:e}{rest}")),
            };
            if written.is_err() {
                out.push_str(part);
            }
        }
    }
}

fn write_scalar(scalar: Scalar, value: Value<'_>, out: &mut String) -> Option<()> {
    use Scalar as S;
    let is_within = |most: Option<i32>, text: &str| {
        most.is_none_or(|it| text.len() <= it as usize || text.chars().count() <= it as usize)
    };
    let mut digits = itoa::Buffer::new();
    let text = match (scalar, value) {
        (S::Bool, Value::Bool(true) | Value::Int(1) | Value::UInt(1)) => "t",
        (S::Bool, Value::Bool(false) | Value::Int(0) | Value::UInt(0)) => "f",
        (S::Int(bits), Value::Int(it)) if matches!(it >> (bits - 1), 0 | -1) => digits.format(it),
        (S::Int(bits), Value::UInt(it)) if it >> (bits - 1) == 0 => digits.format(it),
        (S::Float32, Value::Float32(it)) => return write!(out, "{it:e}").ok(),
        (S::Float64, Value::Float64(it)) => return write!(out, "{it:e}").ok(),
        (S::Numeric(limits), Value::Decimal(it)) => return write_numeric(limits, it, out),
        (S::Numeric(limits), Value::Int(it)) => {
            return write_numeric(limits, digits.format(it), out);
        }
        (S::Numeric(limits), Value::UInt(it)) => {
            return write_numeric(limits, digits.format(it), out);
        }
        (S::Text(most) | S::VarBit(most), Value::Text(it) | Value::Json(it))
            if is_within(most, it) =>
        {
            it
        }
        (S::Char(length) | S::Bit(length), Value::Text(it))
            if it.chars().count() == length as usize =>
        {
            it
        }
        (S::Bit(length), Value::UInt(it)) => return write!(out, "{it:00$b}", length as usize).ok(),
        (S::Uuid, Value::Text(it)) if is_uuid(it) => it,
        (S::Opaque, Value::Text(it)) | (S::Json, Value::Json(it)) => it,
        (S::Jsonb, Value::Json(it)) if !it.split(r"\\").any(|it| it.contains(r"\u0000")) => it,
        (S::Bytes, Value::Bytes(it)) => return write!(out, "\\x{}", hex::encode(it)).ok(),
        (S::Point, Value::Bytes(it)) => {
            let (x, y) = it.strip_prefix(&POINT_START)?.split_first_chunk()?;
            let (x, y) = (f64::from_le_bytes(*x), f64::from_le_bytes(y.try_into().ok()?));
            return write!(out, "({x:e},{y:e})").ok();
        }
        (S::Date, Value::Date(it)) => write_date(it, 5_874_897, out)?,
        (S::Time(digits), Value::Time(it)) => return write_time(it.micros(), digits, out),
        (S::DateTime(digits), Value::DateTime(it)) => write_date_time(it, digits, "", out)?,
        (S::Timestamp(digits), Value::Timestamp(it)) => write_date_time(it, digits, "+00", out)?,
        (S::Date | S::DateTime(_) | S::Timestamp(_) | S::Opaque, Value::Infinity) => "infinity",
        (S::Date | S::DateTime(_) | S::Timestamp(_) | S::Opaque, Value::NegativeInfinity) => {
            "-infinity"
        }
        _ => return None,
    };
    require(!text.contains('\0')).map(|()| out.push_str(text))
}

fn is_uuid(text: &str) -> bool {
    let is_right = |(index, byte)| match index {
        8 | 13 | 18 | 23 => byte == b'-',
        _ => matches!(byte, b'0'..=b'9' | b'a'..=b'f'),
    };
    text.len() == 36 && text.bytes().enumerate().all(is_right)
}

/// The server would round one that has too many digits.
fn write_numeric(limits: Option<(i32, i32)>, text: &str, out: &mut String) -> Option<()> {
    let Some((precision, scale)) = limits.filter(|_| text != "NaN") else {
        out.push_str(text);
        return Some(());
    };
    require(!text.ends_with("Infinity"))?;
    let unsigned = text.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let (whole, fraction) = (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
    let is_zero = whole.is_empty() && fraction.is_empty();
    let length = |digits: &str| i32::try_from(digits.len()).ok();
    // The powers of ten just above its first digit, and of its last.
    let highest = match whole {
        "" => length(fraction.trim_start_matches('0'))? - length(fraction)?,
        _ => length(whole)?,
    };
    let lowest = match fraction {
        "" => length(whole)? - length(whole.trim_end_matches('0'))?,
        _ => -length(fraction)?,
    };
    require(is_zero || highest <= precision - scale && lowest >= -scale)?;
    out.extend((text.starts_with('-') && !is_zero).then_some('-'));
    out.push_str(if whole.is_empty() { "0" } else { whole });
    if scale > 0 {
        out.extend([".", fraction]);
        out.extend(std::iter::repeat_n('0', scale as usize - fraction.len()));
    }
    Some(())
}

fn write_padded(before: &str, number: i64, width: usize, out: &mut String) {
    let mut digits = itoa::Buffer::new();
    let digits = digits.format(number);
    out.extend([before, &"00000"[..width.saturating_sub(digits.len())], digits]);
}

/// Returns its era, which goes at the very end.
fn write_date(date: Date, last_year: i32, out: &mut String) -> Option<&'static str> {
    require(date.unix_days()? >= FIRST_DAY && date.year() <= last_year)?;
    let (year, era) = if date.year() > 0 { (date.year(), "") } else { (1 - date.year(), " BC") };
    write_padded("", year.into(), 4, out);
    write_padded("-", date.month().into(), 2, out);
    write_padded("-", date.day().into(), 2, out);
    Some(era)
}

fn write_time(micros: i64, digits: i32, out: &mut String) -> Option<()> {
    require((0..=DAY_MICROS).contains(&micros) && micros % 10i64.pow(6 - digits as u32) == 0)?;
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    write_padded("", seconds / 3600, 2, out);
    write_padded(":", seconds / 60 % 60, 2, out);
    write_padded(":", seconds % 60, 2, out);
    if fraction > 0 {
        write_padded(".", fraction, 6, out);
        out.truncate(out.trim_end_matches('0').len());
    }
    Some(())
}

fn write_date_time(
    at: DateTime,
    digits: i32,
    zone: &str,
    out: &mut String,
) -> Option<&'static str> {
    let era = write_date(at.date(), 294_276, out)?;
    out.push(' ');
    require(at.time().micros() < DAY_MICROS)?;
    write_time(at.time().micros(), digits, out)?;
    out.push_str(zone);
    Some(era)
}

fn write_array(scalar: Scalar, array: Array<'_>, out: &mut String) -> Option<()> {
    let inner = |array: &Array<'_>| (array.lower_bound(), array.iter().len());
    let (mut dimensions, mut first) = (vec![inner(&array)], array);
    while let Some(Value::Array(next)) = first.iter().next() {
        require(next.iter().len() > 0 && dimensions.len() < MOST_DIMENSIONS)?;
        dimensions.push(inner(&next));
        first = next;
    }
    if dimensions.iter().any(|(lower, length)| *lower != 1 && *length > 0) {
        for (lower, length) in &dimensions {
            write!(out, "[{lower}:{}]", i64::from(*lower) + *length as i64 - 1).ok()?;
        }
        out.push('=');
    }
    write_elements(scalar, array, &dimensions[1..], out)
}

fn write_elements(
    scalar: Scalar,
    array: Array<'_>,
    inner: &[(i32, usize)],
    out: &mut String,
) -> Option<()> {
    out.push('{');
    for (index, element) in array.iter().enumerate() {
        out.extend((index > 0).then_some(','));
        match (element, inner.split_first()) {
            (Value::Array(row), Some((own, rest))) => {
                require(*own == (row.lower_bound(), row.iter().len()))?;
                write_elements(scalar, row, rest, out)?
            }
            (_, Some(_)) => return None,
            (Value::Null, None) => out.push_str("NULL"),
            (_, None) => {
                let start = out.len();
                write_scalar(scalar, element, out)?;
                let text = &out[start..];
                let is_special =
                    |it| matches!(it, '{' | '}' | ',' | '"' | '\\' | ' ' | '\t'..='\r');
                if text.is_empty() || text.eq_ignore_ascii_case("null") || text.contains(is_special)
                {
                    let text = out.split_off(start).replace('\\', r"\\").replace('"', "\\\"");
                    out.extend(["\"", &text, "\""]);
                }
            }
        }
    }
    out.push('}');
    Some(())
}
