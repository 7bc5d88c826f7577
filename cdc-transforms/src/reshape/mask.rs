use std::fmt;

use cdc_core::{Column, DataType, Error, Result, Value};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// What stands in for a column's values, in [`Columns::mask`](crate::Columns::mask). NULL stays
/// NULL.
#[derive(Clone)]
pub struct Mask(Replacement);

#[derive(Clone)]
enum Replacement {
    Null,
    Text(String),
    Hash(Box<Hmac<Sha256>>),
}

/// Room for a hash, in hexadecimal.
pub(super) type Scratch = [u8; 64];

impl Mask {
    /// NULL. The column keeps its type.
    pub fn null() -> Self {
        Self(Replacement::Null)
    }

    /// This text.
    pub fn text(text: impl Into<String>) -> Self {
        Self(Replacement::Text(text.into()))
    }

    /// The HMAC-SHA-256 of the value's text, in hexadecimal. Equal values stay equal, so this can
    /// mask a key.
    pub fn hash(secret: impl AsRef<[u8]>) -> Self {
        let keyed = Hmac::new_from_slice(secret.as_ref()).expect("HMAC takes a key of any length");
        Self(Replacement::Hash(keyed.into()))
    }

    pub(super) fn keeps_values_apart(&self) -> bool {
        matches!(self.0, Replacement::Hash(_))
    }

    /// It differs between masks that give different values.
    pub(super) fn fingerprint(&self) -> Result<String> {
        match self.0 {
            // Any one value tells these apart.
            Replacement::Null | Replacement::Text(_) | Replacement::Hash(_) => {
                Ok(format!("{:?}", self.apply(Value::Text(""), &mut [0; 64])?))
            }
        }
    }

    pub(super) fn column(&self, column: &Column) -> Result<Column> {
        let masked = match self.0 {
            Replacement::Null => {
                return Ok(Column::new(
                    column.name(),
                    column.data_type().clone(),
                    column.source_type(),
                ));
            }
            _ => Column::new(column.name(), DataType::Text, "text"),
        };
        let masked = masked
            .with_nullable(column.is_nullable())
            .with_unknown_default(column.has_unknown_default());
        Ok(match column.default_value() {
            Some(default) => masked.with_default(self.apply(default, &mut [0; 64])?),
            None => masked,
        })
    }

    #[inline]
    pub(super) fn apply<'a>(
        &'a self,
        value: Value<'_>,
        scratch: &'a mut Scratch,
    ) -> Result<Value<'a>> {
        Ok(match (&self.0, value) {
            (_, Value::Absent) => Value::Absent,
            (Replacement::Null, _) | (_, Value::Null) => Value::Null,
            (Replacement::Text(text), _) => Value::Text(text),
            (Replacement::Hash(keyed), _) => {
                let mut hash = (**keyed).clone();
                feed(&mut hash, value)?;
                hex::encode_to_slice(hash.finalize().into_bytes(), scratch)
                    .map_err(Error::fatal)?;
                Value::Text(str::from_utf8(scratch).map_err(Error::fatal)?)
            }
        })
    }
}

/// Hashes are stored by those who receive them, so none of these spellings can ever change.
fn feed(hash: &mut Hmac<Sha256>, value: Value<'_>) -> Result<()> {
    let mut text = |text: &str| hash.update(text.as_bytes());
    match value {
        Value::Text(it) | Value::Decimal(it) | Value::Json(it) => text(it),
        Value::Bytes(bytes) => hash.update(bytes),
        Value::Null => text("null"),
        Value::Bool(it) => text(&it.to_string()),
        Value::Int(it) => text(itoa::Buffer::new().format(it)),
        Value::UInt(it) => text(itoa::Buffer::new().format(it)),
        Value::Float32(it) => text(&it.to_string()),
        Value::Float64(it) => text(&it.to_string()),
        Value::Date(it) => text(&it.to_string()),
        Value::Time(it) => text(&it.to_string()),
        Value::DateTime(it) => text(&it.to_string()),
        Value::Timestamp(it) => text(&format!("{it}Z")),
        Value::Infinity => text("infinity"),
        Value::NegativeInfinity => text("-infinity"),
        // Each element is hashed alone, so that no two lists run together into the same text.
        Value::Array(array) => {
            let fresh = hash.clone();
            for element in array.iter() {
                let mut inner = fresh.clone();
                inner.update(&[u8::from(element == Value::Null)]);
                feed(&mut inner, element)?;
                hash.update(&inner.finalize().into_bytes());
            }
        }
        _ => return Err(Error::fatal("the value is of a kind that cannot be hashed")),
    }
    Ok(())
}

impl fmt::Debug for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Replacement::Null => f.write_str("Mask::null()"),
            Replacement::Text(text) => write!(f, "Mask::text({text:?})"),
            Replacement::Hash(_) => f.write_str("Mask::hash(..)"),
        }
    }
}
