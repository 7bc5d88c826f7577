//! The deserializer between parsed TOML and the config's types.
//!
//! It fills in `${NAME}`, refuses unknown keys, and has every error name its key and not its
//! value. Since a variable is text, a boolean may be in quotes. A single value is a list of one.
//!
//! Serde's `tag` and `flatten` copy a section into a buffer that bypasses all this. The types use
//! these in their place:
//!
//! | Attribute | Meaning |
//! |---|---|
//! | `#[serde(rename = "tag:type")]` on an enum | The section's key `type` picks the variant |
//! | `#[serde(rename = "tag:type=file")]` | The same, with a default |
//! | `#[serde(rename = "..")]` on a field | It gets the keys that the other fields leave |

use serde::{
    Deserializer,
    de::{
        DeserializeSeed, EnumAccess, Error as _, IntoDeserializer, MapAccess, SeqAccess,
        VariantAccess, Visitor,
    },
    forward_to_deserialize_any,
};
use toml::{Table, Value};

use crate::{
    error::{AtKey, KeyError, KeyResult},
    variables,
};

const OTHER_KEYS: &str = "..";
const TAG_PREFIX: &str = "tag:";

pub(crate) struct ValueReader {
    value: Value,
    /// The keys of this section that an enclosing type has taken, for the hint at an unknown one.
    taken_keys: Vec<&'static str>,
}

impl ValueReader {
    pub(crate) fn new(value: impl Into<Value>) -> Self {
        Self { value: value.into(), taken_keys: Vec::new() }
    }

    fn table(&mut self) -> KeyResult<&mut Table> {
        self.value.as_table_mut().ok_or_else(KeyError::not_a_section)
    }

    fn text(&self) -> KeyResult<String> {
        let text = self.value.as_str().ok_or_else(|| KeyError::custom("expected text in quotes"));
        let text = variables::expand(text?)?;
        if text.trim().is_empty() { Err(KeyError::custom("it is empty")) } else { Ok(text) }
    }

    fn choice(&self, choices: &[&'static str]) -> KeyResult<&'static str> {
        let text = if self.value.is_str() { self.text()? } else { String::new() };
        let found = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| {
            let is_word = !text.is_empty() && text.chars().all(char::is_alphanumeric);
            let found = if is_word { format!(", and not \"{text}\"") } else { String::new() };
            KeyError::custom(format_args!("expected \"{}\"{found}", choices.join("\" or \"")))
        })
    }

    /// Removes these keys from the section, and returns them.
    fn take(&mut self, keys: &[&'static str]) -> KeyResult<Table> {
        let section = std::mem::take(self.table()?);
        let (taken, left) = section.into_iter().partition(|(key, _)| keys.contains(&key.as_str()));
        self.value = Value::Table(left);
        self.taken_keys.extend(keys);
        Ok(taken)
    }

    /// An unknown key would otherwise be a setting that silently does nothing.
    fn refuse_other_keys(&self) -> KeyResult<()> {
        match self.value.as_table().and_then(|table| table.keys().next()) {
            Some(key) => Err(KeyError::new(key, "unknown key")
                .with_hint(format!("the keys here are {}", self.taken_keys.join(", ")))),
            None => Ok(()),
        }
    }
}

impl<'de> Deserializer<'de> for ValueReader {
    type Error = KeyError;

    /// Gives the value as it is written, with no variable filled in.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> KeyResult<V::Value> {
        match self.value {
            Value::String(text) => visitor.visit_string(text),
            Value::Integer(number) => visitor.visit_i64(number),
            Value::Float(number) => visitor.visit_f64(number),
            Value::Boolean(truth) => visitor.visit_bool(truth),
            Value::Datetime(time) => visitor.visit_string(time.to_string()),
            Value::Array(items) => visitor.visit_seq(ListReader(items.into_iter().enumerate())),
            Value::Table(table) => visitor.visit_map(TableReader::new(table, None)),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> KeyResult<V::Value> {
        visitor.visit_string(self.text()?)
    }

    /// Leaves it to the visitor to say what it expects in place of anything but text.
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> KeyResult<V::Value> {
        match self.value {
            Value::String(_) => self.deserialize_string(visitor),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> KeyResult<V::Value> {
        visitor.visit_bool(match self.value {
            Value::Boolean(truth) => truth,
            _ => self.choice(&["true", "false"])? == "true",
        })
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> KeyResult<V::Value> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> KeyResult<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> KeyResult<V::Value> {
        match self.value {
            Value::Array(_) => self.deserialize_any(visitor),
            single => Self::new(vec![single]).deserialize_any(visitor),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(mut self, visitor: V) -> KeyResult<V::Value> {
        self.table()?;
        self.deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        mut self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> KeyResult<V::Value> {
        let keys: Vec<_> = fields.iter().copied().filter(|key| *key != OTHER_KEYS).collect();
        let own = self.take(&keys)?;
        if fields.contains(&OTHER_KEYS) {
            return visitor.visit_map(TableReader::new(own, Some(self)));
        }
        self.refuse_other_keys()?;
        visitor.visit_map(TableReader::new(own, None))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        mut self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> KeyResult<V::Value> {
        let Some(tag) = name.strip_prefix(TAG_PREFIX) else {
            return visitor.visit_enum(self.choice(variants)?.into_deserializer());
        };
        let (key, default) = tag.split_once('=').map_or((tag, None), |(key, it)| (key, Some(it)));
        let variant = match self.take(&[key])?.remove(key) {
            Some(value) => Self::new(value).choice(variants).at(key)?,
            None => default.ok_or_else(|| KeyError::missing(key))?,
        };
        visitor.visit_enum(TaggedSection { variant, content: self })
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char bytes byte_buf unit unit_struct tuple
        tuple_struct identifier ignored_any
    }
}

struct ListReader(std::iter::Enumerate<std::vec::IntoIter<Value>>);

impl<'de> SeqAccess<'de> for ListReader {
    type Error = KeyError;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> KeyResult<Option<S::Value>> {
        let read =
            |(index, item): (usize, Value)| seed.deserialize(ValueReader::new(item)).at(index);
        self.0.next().map(read).transpose()
    }
}

struct TableReader {
    /// They are read first, so that a misspelt key is not reported as a missing one.
    other_keys: Option<ValueReader>,
    entries: toml::map::IntoIter<String, Value>,
    current: Option<(String, Value)>,
}

impl TableReader {
    fn new(table: Table, other_keys: Option<ValueReader>) -> Self {
        Self { other_keys, entries: table.into_iter(), current: None }
    }
}

impl<'de> MapAccess<'de> for TableReader {
    type Error = KeyError;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> KeyResult<Option<S::Value>> {
        if self.other_keys.is_some() {
            return seed.deserialize(OTHER_KEYS.into_deserializer()).map(Some);
        }
        self.current = self.entries.next();
        let key = self.current.as_ref().map(|(key, _)| key.as_str());
        key.map(|key| seed.deserialize(key.into_deserializer())).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> KeyResult<S::Value> {
        if let Some(other_keys) = self.other_keys.take() {
            return seed.deserialize(other_keys);
        }
        let (key, value) = self.current.take().expect("serde asks for a key before its value");
        seed.deserialize(ValueReader::new(value)).at(key.as_str())
    }
}

struct TaggedSection {
    variant: &'static str,
    content: ValueReader,
}

impl<'de> EnumAccess<'de> for TaggedSection {
    type Error = KeyError;
    type Variant = ValueReader;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> KeyResult<(S::Value, ValueReader)> {
        seed.deserialize(self.variant.into_deserializer()).map(|variant| (variant, self.content))
    }
}

impl<'de> VariantAccess<'de> for ValueReader {
    type Error = KeyError;

    fn unit_variant(self) -> KeyResult<()> {
        self.refuse_other_keys()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> KeyResult<S::Value> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> KeyResult<V::Value> {
        self.deserialize_seq(visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> KeyResult<V::Value> {
        self.deserialize_struct("", fields, visitor)
    }
}
