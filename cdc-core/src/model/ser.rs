//! Rows as serde output. In JSON they are as in the native format, and nothing is cut short.

use std::fmt::Display;

use base64::{display::Base64Display, engine::general_purpose::STANDARD};
use serde::{
    Serialize, Serializer,
    ser::{Error as _, SerializeStruct},
};
use serde_json::value::RawValue;

use super::{Array, Change, Op, Row, Value};

/// It is serialized as its text.
pub(crate) struct Text<T>(pub(crate) T);

impl<T: Display> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&self.0)
    }
}

fn unreal<S: Serializer>(number: f64, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(match number {
        f64::INFINITY => "Infinity",
        f64::NEG_INFINITY => "-Infinity",
        _ => "NaN",
    })
}

/// Decimals are strings, dates and times are ISO 8601, and an absent value is an error. In JSON,
/// bytes are base64 and a document is nested. A binary format has them as bytes and as text.
impl Serialize for Value<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let is_text = out.is_human_readable();
        match *self {
            Self::Absent => Err(S::Error::custom("the source did not send the value")),
            Self::Null => out.serialize_none(),
            Self::Bool(truth) => out.serialize_bool(truth),
            Self::Int(number) => out.serialize_i64(number),
            Self::UInt(number) => out.serialize_u64(number),
            Self::Float32(number) if is_text && !number.is_finite() => unreal(number.into(), out),
            Self::Float64(number) if is_text && !number.is_finite() => unreal(number, out),
            Self::Float32(number) => out.serialize_f32(number),
            Self::Float64(number) => out.serialize_f64(number),
            Self::Json(text) if is_text => {
                serde_json::from_str::<&RawValue>(text).map_err(S::Error::custom)?.serialize(out)
            }
            Self::Decimal(text) | Self::Text(text) | Self::Json(text) => out.serialize_str(text),
            Self::Bytes(bytes) if is_text => out.collect_str(&Base64Display::new(bytes, &STANDARD)),
            Self::Bytes(bytes) => out.serialize_bytes(bytes),
            Self::Array(array) if array.lower_bound() == 1 => Elements(array).serialize(out),
            Self::Array(array) => {
                let mut bounded = out.serialize_struct("Array", 2)?;
                bounded.serialize_field("lower_bound", &array.lower_bound())?;
                bounded.serialize_field("elements", &Elements(array))?;
                bounded.end()
            }
            Self::Date(_)
            | Self::Time(_)
            | Self::DateTime(_)
            | Self::Timestamp(_)
            | Self::Infinity
            | Self::NegativeInfinity => out.collect_str(self),
        }
    }
}

struct Elements<'a>(Array<'a>);

impl Serialize for Elements<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.0.iter())
    }
}

/// A map by column name, without the absent columns.
impl Serialize for Row<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let sent = self.iter().filter(|(_, value)| !matches!(value, Value::Absent));
        // A binary format needs the length.
        out.collect_map(Vec::from_iter(sent.map(|(column, value)| (column.name(), value))))
    }
}

impl Row<'_> {
    /// Its exact form for programs, as in `{"id":7}`. `Display` is for people, and cuts values short.
    pub fn to_json(&self) -> crate::Result<String> {
        serde_json::to_string(self).map_err(crate::Error::fatal)
    }
}

impl Serialize for Op {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

/// `op`, `table`, `key`, `before`, `after`, any `label`, `id`, `version` and `committed_at`.
impl Serialize for Change<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let (meta, label) = (self.meta(), self.label());
        let mut change = out.serialize_struct("Change", 8 + label.iter().len())?;
        change.serialize_field("op", &self.op())?;
        change.serialize_field("table", self.table())?;
        change.serialize_field("key", &Some(self.key()).filter(|key| key.iter().len() > 0))?;
        change.serialize_field("before", &self.before())?;
        change.serialize_field("after", &self.after())?;
        label.map_or(Ok(()), |label| change.serialize_field("label", label))?;
        change.serialize_field("id", &Text(meta.id()))?;
        change.serialize_field("version", &Text(meta.version()))?;
        change.serialize_field(
            "committed_at",
            &Value::Timestamp(meta.transaction().committed_at()),
        )?;
        change.end()
    }
}
