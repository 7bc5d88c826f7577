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
//! | `#[serde(rename = "..credentials")]` on a field | It gets the keys of a `CredentialsConfig` |
//! | `#[serde(rename = "*")]` on a variant | It gets a section of any other type, as a `CustomConfig` |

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

pub(crate) const OTHER_KEYS: &str = "..";
pub(crate) const CREDENTIALS: &str = "..credentials";
pub(crate) const CREDENTIAL_KEYS: [&str; 3] = ["password_file", "password_command", "rds_iam"];
const OTHER_TYPE: &str = "*";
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
        choose(&self.word()?, choices)
    }

    fn word(&self) -> KeyResult<String> {
        if self.value.is_str() { self.text() } else { Ok(String::new()) }
    }

    /// A variable is text, so a number may be in quotes.
    fn number<'de, V: Visitor<'de>>(self, visitor: V) -> KeyResult<V::Value> {
        let text = self.word()?;
        match (text.trim().parse(), text.trim().parse()) {
            (Ok(whole), _) => visitor.visit_i64(whole),
            (_, Ok(real)) => visitor.visit_f64(real),
            _ => self.deserialize_any(visitor),
        }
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

pub(crate) fn choose<'a>(text: &str, choices: &[&'a str]) -> KeyResult<&'a str> {
    let found = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text.trim()));
    found.copied().ok_or_else(|| {
        let is_word = !text.is_empty() && text.chars().all(char::is_alphanumeric);
        let found = if is_word { format!(", and not \"{text}\"") } else { String::new() };
        KeyError::custom(format_args!("expected \"{}\"{found}", choices.join("\" or \"")))
    })
}

macro_rules! numbers {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> KeyResult<V::Value> {
            self.number(visitor)
        }
    )*};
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
        let keys: Vec<_> =
            fields.iter().copied().filter(|key| !key.starts_with(OTHER_KEYS)).collect();
        let mut own = self.take(&keys)?;
        if fields.contains(&CREDENTIALS) {
            own.insert(CREDENTIALS.into(), self.take(&CREDENTIAL_KEYS)?.into());
        }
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
        let kind = match self.take(&[key])?.remove(key) {
            Some(value) => Self::new(value).word().at(key)?,
            None => default.ok_or_else(|| KeyError::missing(key))?.into(),
        };
        let built_in: Vec<_> = variants.iter().copied().filter(|it| *it != OTHER_TYPE).collect();
        visitor.visit_enum(match choose(&kind, &built_in) {
            Err(_) if variants.contains(&OTHER_TYPE) => {
                let custom =
                    [("kind", kind.into()), ("built_in", built_in.into()), ("keys", self.value)];
                let custom =
                    Table::from_iter(custom.map(|(name, value): (_, Value)| (name.into(), value)));
                TaggedSection { variant: OTHER_TYPE, content: Self::new(custom) }
            }
            variant => TaggedSection { variant: variant.at(key)?, content: self },
        })
    }

    numbers! {
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_u8 deserialize_u16
        deserialize_u32 deserialize_u64 deserialize_f32 deserialize_f64
    }

    forward_to_deserialize_any! {
        char bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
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
        let read = seed.deserialize(ValueReader::new(value));
        if key == CREDENTIALS { read } else { read.at(key.as_str()) }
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
