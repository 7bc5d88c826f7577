//! A default's text as a value.

use cdc_core::{Column, DataType, Date, DateTime, Time, Value};

use super::{ColumnType, Kind};

/// Leaves the column without a default if the text is none of its type's.
pub(super) fn with_default(column: Column, text: &str) -> Column {
    let bytes: Vec<_> = text.chars().map(|byte| byte as u8).collect();
    let value = match column.data_type() {
        DataType::Int(_) | DataType::Year => text.parse().ok().map(Value::Int),
        DataType::UInt(_) | DataType::Bits(_) => text.parse().ok().map(Value::UInt),
        DataType::Float32 => text.parse().ok().map(|wide: f64| Value::Float32(wide as f32)),
        DataType::Float64 => text.parse().ok().map(Value::Float64),
        DataType::Decimal(_) => Some(Value::Decimal(text)),
        DataType::Text | DataType::Uuid | DataType::Enum(_) | DataType::Set(_) => {
            Some(Value::Text(text))
        }
        DataType::Bytes => Some(Value::Bytes(&bytes)),
        DataType::Date => date(text).map(Value::Date),
        DataType::Time(_) => time(text).map(Value::Time),
        DataType::DateTime(_) => date_time(text).map(Value::DateTime),
        DataType::Timestamp(_) => date_time(text).map(Value::Timestamp),
        _ => None,
    };
    match value {
        Some(value) => column.with_default(value),
        None => column,
    }
}

/// What existing rows get when a NOT NULL column with no default is added, if that is a value.
pub(super) fn zero(column_type: &ColumnType) -> Option<String> {
    Some(match column_type.kind {
        Kind::Decimal => format!("{:.*}", column_type.scale.into(), 0.0),
        Kind::Integer(_) | Kind::Float | Kind::Double | Kind::Bit | Kind::Year => "0".into(),
        Kind::Date => "0000-00-00".into(),
        Kind::Time => "00:00:00".into(),
        Kind::DateTime | Kind::Timestamp => "0000-00-00 00:00:00".into(),
        Kind::Char if column_type.charset.is_none() => {
            "\0".repeat(column_type.length.min(255) as usize)
        }
        Kind::Char | Kind::VarChar | Kind::Blob(_) | Kind::Set => String::new(),
        Kind::Enum => column_type.labels.first()?.clone(),
        Kind::Uuid => "00000000-0000-0000-0000-000000000000".into(),
        Kind::Inet4 => "0.0.0.0".into(),
        Kind::Inet6 => "::".into(),
        Kind::Json | Kind::Geometry(_) | Kind::Vector => return None,
    })
}

fn three_numbers(text: &str, separator: char) -> Option<[u16; 3]> {
    text.split(separator)
        .map(|digits| digits.parse().ok())
        .collect::<Option<Vec<_>>>()?
        .try_into()
        .ok()
}

fn date(text: &str) -> Option<Date> {
    let [year, month, day] = three_numbers(text, '-')?;
    Some(Date::new(year.into(), month.try_into().ok()?, day.try_into().ok()?))
}

fn time(text: &str) -> Option<Time> {
    let (sign, size) = text.strip_prefix('-').map_or((1, text), |size| (-1, size));
    let (whole, fraction) = size.split_once('.').unwrap_or((size, ""));
    let [hours, minutes, seconds] = three_numbers(whole, ':')?.map(i64::from);
    let micros: i64 = format!("{fraction:0<6.6}").parse().ok()?;
    Some(Time::from_micros(sign * ((hours * 3600 + minutes * 60 + seconds) * 1_000_000 + micros)))
}

fn date_time(text: &str) -> Option<DateTime> {
    let (day, clock) = text.split_once(' ')?;
    Some(DateTime::new(date(day)?, time(clock)?))
}
