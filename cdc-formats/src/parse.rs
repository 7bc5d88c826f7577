//! Values from their text. Each gives none for text that is not such a value.

use cdc_core::{DataType, Date, DateTime, Time, Value};

/// Far beyond any database's, and short of an overflow.
const MOST_YEARS: u32 = 10_000_000;
const MOST_HOURS: i64 = 1_000_000;

fn natural<T: std::str::FromStr>(digits: &str) -> Option<T> {
    digits.starts_with(|first: char| first.is_ascii_digit()).then(|| digits.parse().ok())?
}

fn date(text: &str) -> Option<Date> {
    let mut parts = text.rsplitn(3, '-');
    let (day, month) = (natural(parts.next()?)?, natural(parts.next()?)?);
    let year: i32 = parts.next()?.parse().ok()?;
    (day <= 31 && month <= 12 && year.unsigned_abs() < MOST_YEARS)
        .then_some(Date::new(year, month, day))
}

fn time(text: &str) -> Option<Time> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let mut parts = whole.splitn(3, ':').map(natural::<i64>);
    let (hours, minutes, seconds) =
        (parts.next()??, parts.next()??, parts.next().unwrap_or(Some(0))?);
    let (fraction, beyond) = fraction.split_at_checked(fraction.len().min(6))?;
    let micros = natural::<i64>(fraction)? * 10i64.pow(6 - fraction.len() as u32);
    (hours < MOST_HOURS && minutes < 60 && seconds < 60 && beyond.bytes().all(|it| it == b'0'))
        .then(|| {
            Time::from_micros(sign * ((hours * 3600 + minutes * 60 + seconds) * 1_000_000 + micros))
        })
}

pub(crate) fn date_time(text: &str) -> Option<DateTime> {
    let (day, clock) = text.split_once(['T', ' '])?;
    let clock = time(clock).filter(|clock| (0..86_400_000_000).contains(&clock.micros()))?;
    Some(DateTime::new(date(day)?, clock))
}

/// It ends in `Z`, or in an offset such as `+08:00`.
pub(crate) fn instant(text: &str) -> Option<DateTime> {
    if let Some(utc) = text.strip_suffix('Z') {
        return date_time(utc);
    }
    let (local, offset) = text.split_at(text.rfind(['+', '-'])?);
    let east = time(offset.strip_prefix('+').unwrap_or(offset))?.micros();
    Some(DateTime::from_unix_micros(date_time(local)?.unix_micros()?.checked_sub(east)?))
}

pub(crate) fn decimal(text: &str) -> Option<Value<'_>> {
    let size = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = size.split_once('.').unwrap_or((size, "0"));
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_digit());
    ((is_digits(whole) && is_digits(fraction)) || size == "Infinity" || text == "NaN")
        .then_some(Value::Decimal(text))
}

/// A number that is too large is not infinity.
fn float<T: std::str::FromStr + Into<f64> + Copy>(text: &str) -> Option<T> {
    let is_number = text.ends_with(|last: char| last.is_ascii_digit());
    text.parse().ok().filter(|number: &T| !is_number || (*number).into().is_finite())
}

/// For every type whose usual text is enough: not bytes, JSON or arrays.
#[inline]
pub(crate) fn value<'a>(text: &'a str, data_type: &DataType) -> Option<Value<'a>> {
    use DataType as Type;
    let unused = |bits: u8| 64 - u32::from(bits.clamp(1, 64));
    let is_temporal = || {
        matches!(data_type, Type::Date | Type::DateTime(_) | Type::Timestamp(_) | Type::Interval)
    };
    match *data_type {
        Type::Int(bits) => {
            let number: i64 = text.parse().ok()?;
            (number << unused(bits) >> unused(bits) == number).then_some(Value::Int(number))
        }
        Type::Text | Type::Enum(_) | Type::Set(_) | Type::Uuid | Type::BitString => {
            Some(Value::Text(text))
        }
        Type::UInt(bits) | Type::Bits(bits) => {
            let number: u64 = text.parse().ok()?;
            (number.leading_zeros() >= unused(bits)).then_some(Value::UInt(number))
        }
        Type::Year => text.parse().ok().map(Value::Int),
        Type::Bool => text.parse().ok().map(Value::Bool),
        Type::Float32 => float(text).map(Value::Float32),
        Type::Float64 => float(text).map(Value::Float64),
        Type::Decimal(_) => decimal(text),
        _ if text == "infinity" && is_temporal() => Some(Value::Infinity),
        _ if text == "-infinity" && is_temporal() => Some(Value::NegativeInfinity),
        Type::ZonedTime | Type::Interval => Some(Value::Text(text)),
        Type::Date => date(text).map(Value::Date),
        Type::Time(_) => time(text).map(Value::Time),
        Type::DateTime(_) => date_time(text).map(Value::DateTime),
        Type::Timestamp(_) => instant(text).map(Value::Timestamp),
        _ => None,
    }
}
