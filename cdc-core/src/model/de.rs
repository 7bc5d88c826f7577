//! Rows as serde input.

use std::{fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer,
    de::{
        DeserializeSeed, Error as _, IntoDeserializer, MapAccess, Visitor,
        value::{BorrowedStrDeserializer, Error, MapAccessDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};

use super::{row::Row, schema::Column, value::Value};
use crate::error::Result;

/// The newtype name by which [`Maybe`] says that it accepts an absent value.
const MAYBE: &str = "cdc_core::Maybe";

/// A field for a column that the source may leave out. Use `Maybe<Option<T>>` if it is nullable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Maybe<T> {
    /// The source did not send the column.
    Absent,
    /// The column's value.
    Present(T),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Maybe<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct MaybeVisitor<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for MaybeVisitor<T> {
            type Value = Maybe<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a column that may be absent")
            }

            fn visit_unit<E>(self) -> Result<Self::Value, E> {
                Ok(Maybe::Absent)
            }

            fn visit_newtype_struct<D: Deserializer<'de>>(
                self,
                value: D,
            ) -> Result<Self::Value, D::Error> {
                T::deserialize(value).map(Maybe::Present)
            }
        }

        deserializer.deserialize_newtype_struct(MAYBE, MaybeVisitor(PhantomData))
    }
}

impl<'a> Row<'a> {
    /// Converts it with serde, by column name. Columns that `T` does not have are skipped.
    ///
    /// | Value | Converts to |
    /// |---|---|
    /// | `Null` | `None` |
    /// | `Absent` | An error, unless the field is a [`Maybe`](crate::Maybe) |
    /// | Integers | Any number that holds them; 0 and 1 also to `bool` |
    /// | `Decimal` | A string; a float or an integer if the field is one |
    /// | `Text` | A string, or an enum's variant of that name |
    /// | `Bytes` | `Vec<u8>` or `&[u8]` |
    /// | `Json` | The document's text if the field is a string, or else what the document converts to |
    /// | Dates and times | ISO 8601 strings, which date libraries' types accept; or `infinity` or `-infinity` |
    /// | `Array` | A sequence, whatever its lower bound |
    pub fn deserialize<T: Deserialize<'a>>(&self) -> crate::Result<T> {
        from_row(*self).map_err(|cause| {
            crate::Error::fatal(cause)
                .context(format_args!("converting a row of {}", self.schema.full_name()))
        })
    }
}

fn from_row<'de, T: Deserialize<'de>>(row: Row<'de>) -> Result<T, Error> {
    T::deserialize(MapAccessDeserializer::new(Columns { rest: row.iter(), current: None }))
}

struct Columns<'de, I> {
    rest: I,
    current: Option<(&'de Column, Value<'de>)>,
}

impl<'de, I: Iterator<Item = (&'de Column, Value<'de>)>> MapAccess<'de> for Columns<'de, I> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        self.current = self.rest.next();
        let name = self.current.map(|(column, _)| BorrowedStrDeserializer::new(column.name()));
        name.map(|name| seed.deserialize(name)).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        let (column, value) = self.current.ok_or_else(|| Error::custom("no column is left"))?;
        seed.deserialize(Field(value))
            .map_err(|cause| Error::custom(format_args!("column {}: {cause}", column.name())))
    }
}

struct Field<'de>(Value<'de>);

impl<'de> IntoDeserializer<'de> for Field<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// Lets a decimal into a numeric field, if it parses as that type.
macro_rules! parse_decimal {
    ($($method:ident => $visit:ident),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            match self.0 {
                Value::Decimal(digits) => visitor.$visit(digits.parse().map_err(Error::custom)?),
                _ => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for Field<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Absent => {
                Err(Error::custom("the source did not send it; make the field a cdc_core::Maybe"))
            }
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(value),
            Value::Int(value) => visitor.visit_i64(value),
            Value::UInt(value) => visitor.visit_u64(value),
            Value::Float32(value) => visitor.visit_f32(value),
            Value::Float64(value) => visitor.visit_f64(value),
            Value::Decimal(text) | Value::Text(text) => visitor.visit_borrowed_str(text),
            Value::Bytes(bytes) => {
                SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor)
            }
            Value::Json(text) => serde_json::Deserializer::from_str(text)
                .deserialize_any(visitor)
                .map_err(Error::custom),
            Value::Date(date) => visitor.visit_string(date.to_string()),
            Value::Time(time) => visitor.visit_string(time.to_string()),
            Value::DateTime(at) => visitor.visit_string(at.to_string()),
            Value::Timestamp(at) => visitor.visit_string(format!("{at}Z")),
            Value::Infinity => visitor.visit_borrowed_str("infinity"),
            Value::NegativeInfinity => visitor.visit_borrowed_str("-infinity"),
            Value::Array(array) => {
                SeqDeserializer::new(array.iter().map(Field)).deserialize_any(visitor)
            }
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0 == Value::Null { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Int(0) | Value::UInt(0) => visitor.visit_bool(false),
            Value::Int(1) | Value::UInt(1) => visitor.visit_bool(true),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Json(text) => visitor.visit_borrowed_str(text),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Bytes(bytes) => visitor.visit_borrowed_bytes(bytes),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        if name == MAYBE && self.0 == Value::Absent {
            visitor.visit_unit()
        } else {
            visitor.visit_newtype_struct(self)
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.0 {
            Value::Text(label) => visitor.visit_enum(BorrowedStrDeserializer::new(label)),
            Value::Json(text) => serde_json::Deserializer::from_str(text)
                .deserialize_enum(name, variants, visitor)
                .map_err(Error::custom),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    parse_decimal! {
        deserialize_i8 => visit_i8, deserialize_i16 => visit_i16, deserialize_i32 => visit_i32,
        deserialize_i64 => visit_i64, deserialize_i128 => visit_i128,
        deserialize_u8 => visit_u8, deserialize_u16 => visit_u16, deserialize_u32 => visit_u32,
        deserialize_u64 => visit_u64, deserialize_u128 => visit_u128,
        deserialize_f32 => visit_f32, deserialize_f64 => visit_f64
    }

    forward_to_deserialize_any! { char unit unit_struct seq tuple tuple_struct map struct identifier }
}
