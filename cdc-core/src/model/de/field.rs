//! One value as serde input.

use serde::{
    Deserializer,
    de::{
        Error as _, IntoDeserializer, Visitor,
        value::{BorrowedStrDeserializer, Error, SeqDeserializer},
    },
    forward_to_deserialize_any,
};

use super::maybe::MAYBE;
use crate::model::{Column, DataType, Date, Time, Value};

const ABSENT: &str = "the source did not send it; ask the pipeline for whole_rows, or make the field a cdc_core::Maybe";

#[derive(Clone, Copy)]
pub(super) struct Field<'de> {
    value: Value<'de>,
    is_set: bool,
    is_in_second_form: bool,
}

impl<'de> Field<'de> {
    #[inline]
    pub(super) fn new(column: &Column, value: Value<'de>, is_in_second_form: bool) -> Self {
        Self { value, is_set: matches!(column.data_type(), DataType::Set(_)), is_in_second_form }
    }

    /// A document's is its contents and not its text. A date's or a time's is its [parts].
    pub(super) fn has_second_form(self) -> bool {
        matches!(self.value, Value::Json(_) | Value::Array(_)) || parts(self.value).is_some()
    }

    #[inline]
    fn document(self) -> Option<&'de str> {
        match self.value {
            Value::Json(text) if self.is_in_second_form => Some(text),
            _ => None,
        }
    }

    /// A list or a struct of the user's would take a date's parts for something else.
    fn without_parts(self) -> Self {
        Self { is_in_second_form: self.is_in_second_form && parts(self.value).is_none(), ..self }
    }

    fn element(self, value: Value<'de>) -> Self {
        Self { value, is_set: false, ..self }
    }
}

/// As the time crate has them, whose text is not ISO 8601: the year and its day, the time of day to the
/// nanosecond, and the offset.
fn parts(value: Value<'_>) -> Option<Vec<i64>> {
    let of_date = |date: Date| {
        let day = date.unix_days()? - Date::new(date.year(), 1, 1).unix_days()?;
        Some([date.year().into(), day + 1])
    };
    let of_time = |time: Time| {
        let (seconds, micros) = (time.micros() / 1_000_000, time.micros() % 1_000_000);
        [seconds / 3600, seconds / 60 % 60, seconds % 60, micros * 1000]
    };
    Some(match value {
        Value::Date(date) => of_date(date)?.into(),
        Value::Time(time) => of_time(time).into(),
        Value::DateTime(at) => [&of_date(at.date())?[..], &of_time(at.time())].concat(),
        Value::Timestamp(at) => [&of_date(at.date())?[..], &of_time(at.time()), &[0; 3]].concat(),
        _ => return None,
    })
}

fn json(text: &str) -> serde_json::Deserializer<serde_json::de::StrRead<'_>> {
    serde_json::Deserializer::from_str(text)
}

impl<'de> IntoDeserializer<'de> for Field<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// Lets a decimal into a numeric field, if it parses as that type.
macro_rules! parse_decimal {
    ($($method:ident => $visit:ident),*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            match self.value {
                Value::Int(value) => visitor.visit_i64(value),
                Value::Decimal(digits) => visitor.$visit(digits.parse().map_err(Error::custom)?),
                _ => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for Field<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.is_in_second_form
            && let Some(parts) = parts(self.value)
        {
            return SeqDeserializer::new(parts.into_iter()).deserialize_any(visitor);
        }
        match self.value {
            Value::Absent => {
                Unusable(UNUSABLE_DEPTH).deserialize_any(visitor).map_err(|_| Error::custom(ABSENT))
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
            Value::Json(text) => json(text).deserialize_any(visitor).map_err(Error::custom),
            Value::Date(date) => visitor.visit_string(date.to_string()),
            Value::Time(time) => visitor.visit_string(time.to_string()),
            Value::DateTime(at) => visitor.visit_string(at.to_string()),
            Value::Timestamp(at) => visitor.visit_string(format!("{at}Z")),
            Value::Infinity => visitor.visit_borrowed_str("infinity"),
            Value::NegativeInfinity => visitor.visit_borrowed_str("-infinity"),
            Value::Array(array) => SeqDeserializer::new(array.iter().map(|it| self.element(it)))
                .deserialize_any(visitor),
        }
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match matches!(self.value, Value::Null)
            || self.document().is_some_and(|it| it.trim() == "null")
        {
            true => visitor.visit_none(),
            false => visitor.visit_some(self),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Int(0) | Value::UInt(0) => visitor.visit_bool(false),
            Value::Int(1) | Value::UInt(1) => visitor.visit_bool(true),
            _ => self.deserialize_any(visitor),
        }
    }

    #[inline]
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Text(text) => visitor.visit_borrowed_str(text),
            Value::Json(text) if !self.is_in_second_form => visitor.visit_borrowed_str(text),
            Value::Bytes(bytes) => visitor.visit_borrowed_bytes(bytes),
            _ => self.deserialize_any(visitor),
        }
    }

    #[inline]
    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Bytes(bytes) => visitor.visit_borrowed_bytes(bytes),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Text(labels) if self.is_set => {
                let members = labels.split(',').filter(|_| !labels.is_empty());
                SeqDeserializer::new(members.map(|it| self.element(Value::Text(it))))
                    .deserialize_any(visitor)
            }
            _ => self.without_parts().deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.without_parts().deserialize_any(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.without_parts().deserialize_any(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match (self.value, self.document()) {
            (Value::Absent, _) if name == MAYBE => visitor.visit_unit(),
            // So that a `RawValue` works.
            (_, Some(text)) if name != MAYBE => {
                json(text).deserialize_newtype_struct(name, visitor).map_err(Error::custom)
            }
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.value {
            Value::Text(label) => visitor.visit_enum(BorrowedStrDeserializer::new(label)),
            Value::Json(text) => {
                json(text).deserialize_enum(name, variants, visitor).map_err(Error::custom)
            }
            _ => self.deserialize_any(visitor),
        }
    }

    #[inline]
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

    forward_to_deserialize_any! { char unit unit_struct tuple map identifier }
}

/// More newtypes than any field has around its value.
const UNUSABLE_DEPTH: u8 = 16;

/// Stands for an absent value. `#[serde(flatten)]` copies every column, wanted or not, so it must be
/// able to hold this. No field can take it, as an `Option` would take a missing column for NULL.
struct Unusable(u8);

impl<'de> Deserializer<'de> for Unusable {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            0 => visitor.visit_bytes(b"\xff"),
            depth => visitor.visit_newtype_struct(Self(depth - 1)),
        }
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}
