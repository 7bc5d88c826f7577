//! Values as text, with no quotes and no escapes.

use std::io::Write;

use cdc_core::{DateTime, Result, Value};
use cdc_formats::Native;
use serde::{Deserialize, Serialize};

use super::Encoding;

/// Gives the text of a value that is not NULL or an array. It is the native format's, with a date
/// and time as Hive writes it.
#[inline]
pub(super) fn of<'a>(value: Value<'a>, scratch: &'a mut Vec<u8>) -> Result<&'a [u8]> {
    scratch.clear();
    match value {
        Value::Text(text) | Value::Json(text) | Value::Decimal(text) => return Ok(text.as_bytes()),
        Value::DateTime(at) | Value::Timestamp(at) => date_time(at, scratch),
        _ => Native::write_value(value, scratch)?,
    }
    let unquoted = scratch.strip_prefix(b"\"").and_then(|it| it.strip_suffix(b"\""));
    Ok(unquoted.unwrap_or(scratch))
}

fn date_time(at: DateTime, out: &mut Vec<u8>) {
    let _ = write!(out, "{} {}", at.date(), at.time());
}

/// A column's default, as it is stored for the merge.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(in crate::files) enum Literal {
    Text(String),
    List(Vec<Option<Literal>>),
}

impl Literal {
    /// NULL has none.
    pub(in crate::files) fn of(value: Value<'_>, encoding: Encoding) -> Option<Self> {
        match value {
            Value::Null | Value::Absent => None,
            Value::Array(array) => (encoding.can_tell(value))
                .then(|| Self::List(array.iter().map(|it| Self::of(it, encoding)).collect())),
            _ => Some(Self::Text(String::from_utf8_lossy(of(value, &mut Vec::new()).ok()?).into())),
        }
    }
}
