//! From a key's value back to text that the server reads.

use cdc_core::{Array, DataType, Date, Error, Result, Value};

pub(super) fn text(of: &DataType, value: Value<'_>) -> Result<String> {
    Ok(match (value, of) {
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
        (Value::Array(array), DataType::Array(of)) => bounds(array) + &elements(array, of)?,
        (other, _) => return Err(Error::fatal(format!("a key cannot hold {other:?}"))),
    })
}

fn dated(date: Date, time: impl std::fmt::Display) -> String {
    let (year, era) = if date.year() > 0 { (date.year(), "") } else { (1 - date.year(), " BC") };
    format!("{year:04}-{:02}-{:02} {time}{era}", date.month(), date.day())
}

fn bounds(array: Array<'_>) -> String {
    let (lower, length) = (i64::from(array.lower_bound()), array.iter().len() as i64);
    match array.iter().next() {
        None => String::new(),
        Some(Value::Array(inner)) => format!("[{lower}:{}]{}", lower + length - 1, bounds(inner)),
        Some(_) => format!("[{lower}:{}]=", lower + length - 1),
    }
}

fn elements(array: Array<'_>, of: &DataType) -> Result<String> {
    let each = array.iter().map(|element| match element {
        Value::Null => Ok("NULL".into()),
        Value::Array(inner) => elements(inner, of),
        _ => Ok(format!("\"{}\"", text(of, element)?.replace('\\', r"\\").replace('"', "\\\""))),
    });
    Ok(format!("{{{}}}", each.collect::<Result<Vec<_>>>()?.join(",")))
}
