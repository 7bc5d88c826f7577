use std::{fmt, marker::PhantomData};

use serde::{Deserialize, Deserializer, de::Visitor};

/// The newtype name by which [`Maybe`] says that it accepts an absent value.
pub(super) const MAYBE: &str = "cdc_core::Maybe";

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
