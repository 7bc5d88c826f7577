//! Rows as serde input.
//!
//! Serde does not say which of a column's forms a field takes. So a row is converted with the usual
//! ones, and again with a [second form](Field::has_second_form) for each column that was refused.

mod field;
mod maybe;

use std::cell::Cell;

use serde::{
    Deserialize, Deserializer,
    de::{
        DeserializeSeed, Error as _, MapAccess, SeqAccess, Visitor,
        value::{BorrowedStrDeserializer, Error},
    },
};

use self::field::Field;
pub use self::maybe::Maybe;
use super::{row::Row, schema::Column, value::Value};

impl<'a> Row<'a> {
    /// Converts it with serde: to a struct by column name, or to a tuple by position. A row of one
    /// column, as most keys are, also converts to that column's value. Columns that a struct does not
    /// have are skipped.
    ///
    /// | Value | Converts to |
    /// |---|---|
    /// | `Null` | `None` |
    /// | `Absent` | An error, unless the field is a [`Maybe`](crate::Maybe) |
    /// | Integers | Any number that holds them; 0 and 1 also to `bool` |
    /// | `Decimal` | A string; a float or an integer if the field is one |
    /// | `Text` | A string, a `Uuid`, or an enum's variant of that name. A `SET` also to a sequence of those. |
    /// | `Bytes` | `Vec<u8>`, `&[u8]` or a `Uuid` |
    /// | `Json` | The document's text if the field takes that, or else what the document converts to |
    /// | Dates and times | The types of chrono, jiff and time; ISO 8601 strings, or `infinity` or `-infinity` |
    /// | `Array` | A sequence, whatever its lower bound |
    #[inline]
    pub fn deserialize<T: Deserialize<'a>>(&self) -> crate::Result<T> {
        self.convert(None)
    }

    /// One column, converted as by [`deserialize`](Self::deserialize).
    pub fn try_get<T: Deserialize<'a>>(&self, column: &str) -> crate::Result<T> {
        match self.iter().position(|(it, _)| it.name() == column) {
            Some(index) => self.convert(Some(index)),
            None => Err(self.error(Error::custom(format_args!("there is no column {column}")))),
        }
    }

    #[inline]
    fn convert<T: Deserialize<'a>>(&self, only: Option<usize>) -> crate::Result<T> {
        let mut reader = RowReader {
            row: *self,
            in_second_form: Vec::new(),
            retry: Cell::new(None),
            is_untyped: Cell::new(false),
        };
        let (mut only, mut first_error) = (only, None);
        loop {
            let outcome = match only {
                Some(index) => reader.column(index, T::deserialize),
                None => T::deserialize(&reader),
            };
            let error = match outcome {
                Ok(converted) => return Ok(converted),
                Err(error) => error,
            };
            match reader.retry.take() {
                // The usual form gives the clearer message.
                Some(index) if reader.in_second_form.contains(&index) => {
                    return Err(self.error(first_error.unwrap_or(error)));
                }
                Some(index) => reader.in_second_form.push(index),
                // Some types, such as decimals, do not say that they want one value.
                None if only.is_none() && reader.is_untyped.get() && self.iter().len() == 1 => {
                    only = Some(0)
                }
                None => return Err(self.error(error)),
            }
            first_error = Some(error);
        }
    }

    #[cold]
    fn error(&self, cause: Error) -> crate::Error {
        let table = self.schema.full_name();
        crate::Error::fatal(cause).context(format_args!("converting a row of {table}"))
    }
}

struct RowReader<'de> {
    row: Row<'de>,
    in_second_form: Vec<usize>,
    /// The column that was refused, if it has a second form.
    retry: Cell<Option<usize>>,
    /// The target has asked for whatever there is.
    is_untyped: Cell<bool>,
}

impl<'de> RowReader<'de> {
    fn column<T>(
        &self,
        index: usize,
        read: impl FnOnce(Field<'de>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let cell = self.row.iter().nth(index).ok_or_else(|| Error::custom("it has no columns"))?;
        self.read(index, cell, read)
    }

    #[inline]
    fn read<T>(
        &self,
        index: usize,
        (column, value): (&Column, Value<'de>),
        read: impl FnOnce(Field<'de>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let field = Field::new(column, value, self.in_second_form.contains(&index));
        read(field).map_err(|cause| {
            self.retry.set(field.has_second_form().then_some(index));
            Error::custom(format_args!("column {}: {cause}", column.name()))
        })
    }

    fn only_column<T>(
        &self,
        read: impl FnOnce(Field<'de>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        match self.row.iter().len() {
            1 => self.column(0, read),
            count => Err(Error::custom(format_args!("{count} columns need a struct or a tuple"))),
        }
    }

    #[inline]
    fn columns(
        &self,
    ) -> Columns<'_, 'de, impl Iterator<Item = (usize, (&'de Column, Value<'de>))>> {
        Columns { reader: self, rest: self.row.iter().enumerate(), current: None }
    }
}

macro_rules! from_only_column {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.only_column(|field| field.$method(visitor))
        }
    )*};
}

impl<'de> Deserializer<'de> for &RowReader<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.is_untyped.set(true);
        self.deserialize_map(visitor)
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(self.columns())
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_map(visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.row.iter().len() {
            count if count == length => visitor.visit_seq(self.columns()),
            1 => self.only_column(|field| field.deserialize_tuple(length, visitor)),
            count => Err(Error::custom(format_args!("it has {count} columns, and not {length}"))),
        }
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.only_column(|field| field.deserialize_enum(name, variants, visitor))
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    from_only_column! {
        deserialize_bool deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64
        deserialize_i128 deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64
        deserialize_u128 deserialize_f32 deserialize_f64 deserialize_char deserialize_str
        deserialize_string deserialize_bytes deserialize_byte_buf deserialize_option deserialize_seq
    }

    serde::forward_to_deserialize_any! { unit_struct identifier ignored_any }
}

struct Columns<'r, 'de, I> {
    reader: &'r RowReader<'de>,
    rest: I,
    current: Option<(usize, (&'de Column, Value<'de>))>,
}

impl<'de, I: Iterator<Item = (usize, (&'de Column, Value<'de>))>> MapAccess<'de>
    for Columns<'_, 'de, I>
{
    type Error = Error;

    #[inline]
    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        self.current = self.rest.next();
        let name = self.current.map(|(_, (column, _))| BorrowedStrDeserializer::new(column.name()));
        name.map(|name| seed.deserialize(name)).transpose()
    }

    #[inline]
    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        let (index, cell) = self.current.ok_or_else(|| Error::custom("no column is left"))?;
        self.reader.read(index, cell, |field| seed.deserialize(field))
    }
}

impl<'de, I: Iterator<Item = (usize, (&'de Column, Value<'de>))>> SeqAccess<'de>
    for Columns<'_, 'de, I>
{
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.current = self.rest.next();
        self.current.is_some().then(|| self.next_value_seed(seed)).transpose()
    }
}
