//! Values as Canal's strings, and back.

use std::fmt::Write;

use cdc_core::{DataType, DateTime, Error, Result, RowWriter, Time, Value};
use jiff::{Timestamp, tz::TimeZone};

use crate::{decoding::document, json::unknown, native, parse};

/// It is not NULL or absent.
pub(super) fn of<'a>(
    value: Value<'a>,
    data_type: &DataType,
    zone: &TimeZone,
    scratch: &'a mut String,
) -> Result<&'a str> {
    let no_label = |label: &str| Error::fatal(format!("{label:.100?} is not one of its labels"));
    let digits = match *data_type {
        DataType::Time(digits) | DataType::DateTime(digits) | DataType::Timestamp(digits) => digits,
        _ => 6,
    };
    scratch.clear();
    let written = match (value, data_type) {
        (Value::Text(label), DataType::Enum(labels)) => {
            let index = labels.iter().position(|it| it == label).map(|index| index + 1);
            let index = index.or(label.is_empty().then_some(0)).ok_or_else(|| no_label(label))?;
            write!(scratch, "{index}")
        }
        (Value::Text(chosen), DataType::Set(labels)) => {
            let bit =
                |label| labels.iter().take(64).position(|it| it == label).map(|at| 1u64 << at);
            let bits = chosen.split(',').filter(|_| !chosen.is_empty());
            let mask = bits.map(bit).try_fold(0, |mask, bit| Some(mask | bit?));
            write!(scratch, "{}", mask.ok_or_else(|| no_label(chosen))?)
        }
        (Value::Text(text) | Value::Json(text) | Value::Decimal(text), _) => return Ok(text),
        (Value::Int(year), DataType::Year) => write!(scratch, "{year:04}"),
        (Value::Int(number), _) => scratch.write_str(itoa::Buffer::new().format(number)),
        (Value::UInt(number), _) => scratch.write_str(itoa::Buffer::new().format(number)),
        (Value::Bool(truth), _) => return Ok(if truth { "1" } else { "0" }),
        (Value::Float32(number), _) => float(number, scratch),
        (Value::Float64(number), _) => float(number, scratch),
        (Value::Bytes(bytes), _) => {
            bytes.iter().try_for_each(|it| scratch.write_char((*it).into()))
        }
        (Value::Date(date), _) => write!(scratch, "{date}"),
        (Value::Time(time), _) => clock(time, digits, scratch),
        (Value::DateTime(at), _) => date_time(at, digits, scratch),
        (Value::Timestamp(at), _) => date_time(shown(at, zone).unwrap_or(at), digits, scratch),
        (Value::Infinity, _) => return Ok("infinity"),
        (Value::NegativeInfinity, _) => return Ok("-infinity"),
        (Value::Array(_), _) => {
            scratch.write_str(&String::from_utf8_lossy(native::value(value, &mut Vec::new())?))
        }
        _ => return unknown(value),
    };
    written.map_err(Error::fatal)?;
    Ok(scratch)
}

/// As Java writes it.
fn float<T>(number: T, out: &mut String) -> std::fmt::Result
where
    T: std::fmt::Debug + std::fmt::LowerExp + Into<f64> + Copy,
{
    let size = number.into().abs();
    match format!("{number:e}").split_once('e') {
        None if size.is_nan() => out.write_str("NaN"),
        None => out.write_str(if number.into() < 0.0 { "-Infinity" } else { "Infinity" }),
        Some(_) if size == 0.0 || (1e-3..1e7).contains(&size) => write!(out, "{number:?}"),
        Some((digits, power)) if digits.contains('.') => write!(out, "{digits}E{power}"),
        Some((digit, power)) => write!(out, "{digit}.0E{power}"),
    }
}

fn clock(time: Time, digits: u8, out: &mut String) -> std::fmt::Result {
    let (size, width) = (time.micros().unsigned_abs(), usize::from(digits.min(6)));
    let (whole, fraction) = (Time::from_micros((size - size % 1_000_000) as i64), size % 1_000_000);
    write!(out, "{}{whole}", if time.micros() < 0 { "-" } else { "" })?;
    match width {
        0 => Ok(()),
        _ => write!(out, ".{:0width$}", fraction / 10u64.pow(6 - width as u32)),
    }
}

fn date_time(at: DateTime, digits: u8, out: &mut String) -> std::fmt::Result {
    write!(out, "{} ", at.date())?;
    clock(at.time(), digits, out)
}

/// What the zone's clocks show at an instant. A zero date, or one beyond its rules, has no answer.
fn shown(at: DateTime, zone: &TimeZone) -> Option<DateTime> {
    let micros = at.unix_micros()?;
    let east = zone.to_offset(Timestamp::from_microsecond(micros).ok()?).seconds();
    Some(DateTime::from_unix_micros(micros + i64::from(east) * 1_000_000))
}

/// The first instant at which they show this.
fn instant(shown: DateTime, zone: &TimeZone) -> Option<DateTime> {
    let clock = TimeZone::UTC.to_datetime(Timestamp::from_microsecond(shown.unix_micros()?).ok()?);
    Some(DateTime::from_unix_micros(zone.to_timestamp(clock).ok()?.as_microsecond()))
}

pub(super) fn push(
    text: &str,
    data_type: &DataType,
    zone: &TimeZone,
    row: &mut RowWriter<'_>,
) -> Option<()> {
    // Java has no unsigned long.
    let bits = || text.parse::<u64>().or_else(|_| text.parse::<i64>().map(|it| it as u64)).ok();
    match data_type {
        DataType::Enum(labels) => row.push(Value::Text(match text.parse::<usize>().ok()? {
            0 => "",
            index => labels.get(index - 1)?,
        })),
        DataType::Set(labels) => {
            let mask = bits().filter(|mask| 64 - mask.leading_zeros() as usize <= labels.len())?;
            let chosen = labels.iter().zip(0..64).filter(|(_, bit)| mask >> bit & 1 == 1);
            row.push(Value::Text(&chosen.map(|(label, _)| &**label).collect::<Vec<_>>().join(",")));
        }
        DataType::Bits(64) => row.push(Value::UInt(bits()?)),
        DataType::Bool if matches!(text, "0" | "1") => row.push(Value::Bool(text == "1")),
        DataType::Json => row.push(document(text)?),
        DataType::Bytes | DataType::Geometry | DataType::Point => {
            let bytes: Option<Vec<u8>> = text.chars().map(|it| it.try_into().ok()).collect();
            row.push(Value::Bytes(&bytes?));
        }
        DataType::Timestamp(_) if !text.ends_with("infinity") => {
            let shown = parse::date_time(text)?;
            row.push(Value::Timestamp(instant(shown, zone).unwrap_or(shown)));
        }
        _ => row.push(parse::value(text, data_type)?),
    }
    Some(())
}
