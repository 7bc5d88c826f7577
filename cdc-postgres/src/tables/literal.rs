//! From a key's value back to text that the server reads.

use cdc_core::{Column, DataType, Date, Value};

/// `None` where the value does not say how the server writes it, as with nested arrays.
pub(super) fn text(column: &Column, value: Value<'_>) -> Option<String> {
    Some(match (value, column.data_type()) {
        _ if column.source_type() == "money" => return None,
        (Value::UInt(bits), DataType::Bits(width)) => format!("{bits:00$b}", usize::from(*width)),
        (Value::Bool(truth), _) => truth.to_string(),
        (Value::Int(number), _) => number.to_string(),
        (Value::UInt(number), _) => number.to_string(),
        (Value::Float32(number), _) => format!("{number:e}"),
        (Value::Float64(number), _) => format!("{number:e}"),
        (Value::Decimal(text) | Value::Text(text) | Value::Json(text), _) => text.into(),
        (Value::Bytes(bytes), _) => format!("\\x{}", hex::encode(bytes)),
        (Value::Date(date), _) => dated(date, ""),
        (Value::Time(time), _) => time.to_string(),
        // The session is in UTC.
        (Value::DateTime(at) | Value::Timestamp(at), _) => dated(at.date(), at.time()),
        (Value::Infinity, _) => "infinity".into(),
        (Value::NegativeInfinity, _) => "-infinity".into(),
        _ => return None,
    })
}

fn dated(date: Date, time: impl std::fmt::Display) -> String {
    let (year, era) = if date.year() > 0 { (date.year(), "") } else { (1 - date.year(), " BC") };
    format!("{year:04}-{:02}-{:02} {time}{era}", date.month(), date.day())
}
