//! The kinds of value that keys take.

use std::{
    fmt,
    marker::PhantomData,
    ops::Deref,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use cdc_core::{Error, Result, TablePattern};
use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, Unexpected, Visitor},
};
use toml::Value;

use crate::{
    error::{AtKey, KeyError, KeyResult},
    variables,
};

const SMALLEST_SIZE: u64 = 64 << 10;
const LARGEST_MEMORY_SIZE: u64 = 4 << 30;

/// Reads a value as text.
pub(crate) struct TextVisitor {
    pub(crate) expected: &'static str,
    /// Whether a number or a boolean counts as its text.
    pub(crate) takes_unquoted: bool,
}

impl TextVisitor {
    fn unquoted<E: de::Error>(self, value: impl fmt::Debug) -> Result<String, E> {
        match self.takes_unquoted {
            true => Ok(format!("{value:?}")),
            false => Err(E::invalid_type(Unexpected::Other("no quotes"), &self)),
        }
    }
}

impl Visitor<'_> for TextVisitor {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<String, E> {
        Ok(text.into())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<String, E> {
        self.unquoted(number)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<String, E> {
        self.unquoted(number)
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<String, E> {
        self.unquoted(truth)
    }
}

/// Declares a type that is parsed from text, with what to write in place of text that it refuses.
macro_rules! parsed_value {
    (
        $(#[$doc:meta])* $name:ident($inner:ty),
        takes_unquoted: $unquoted:literal, expected: $expected:literal, parse: $parse:expr
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name(pub $inner);

        impl std::str::FromStr for $name {
            type Err = cdc_core::Error;

            fn from_str(text: &str) -> cdc_core::Result<Self> {
                let parse: fn(&str) -> Option<$inner> = $parse;
                let refusal = || cdc_core::Error::fatal(concat!("expected ", $expected));
                parse(text.trim()).map(Self).ok_or_else(refusal)
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                let types: &[_] = if $unquoted { &["string", "integer"] } else { &["string"] };
                schemars::json_schema!({"type": types, "description": $expected})
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                let visitor =
                    $crate::value::TextVisitor { expected: $expected, takes_unquoted: $unquoted };
                input.deserialize_str(visitor)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use parsed_value;

parsed_value! {
    /// A whole number from 1.
    Positive(u32),
    takes_unquoted: true,
    expected: "a whole number from 1 to 4294967295",
    parse: |text| text.parse().ok().filter(|number| *number > 0)
}

parsed_value! {
    /// A length of time, as in `"30s"`.
    Interval(Duration),
    takes_unquoted: false,
    expected: "a time with its unit, in quotes, as in \"30s\" or \"5m\"",
    parse: |text| humantime::parse_duration(text).ok()
}

parsed_value! {
    /// An instant, in quotes or as one of TOML's own dates.
    Timestamp(SystemTime),
    takes_unquoted: false,
    expected: "a time with its offset from UTC, as in 2026-01-31T09:00:00Z",
    parse: |text| text.parse::<jiff::Timestamp>().ok().map(SystemTime::from)
}

parsed_value! {
    /// A number of bytes on disk, as in `"10GiB"`.
    DiskSize(u64),
    takes_unquoted: false,
    expected: "a size of 64KiB or more with its unit, in quotes, as in \"10GiB\"",
    parse: parse_size
}

parsed_value! {
    /// A number of bytes in memory, as in `"16MiB"`.
    MemorySize(usize),
    takes_unquoted: false,
    expected: "a size from 64KiB to 4GiB with its unit, in quotes, as in \"16MiB\"",
    parse: |text| parse_size(text).filter(|size| *size <= LARGEST_MEMORY_SIZE)?.try_into().ok()
}

parsed_value! {
    /// A file's permissions, as in `"0640"`. It needs quotes, since 640 and 0o640 are two numbers.
    FileMode(u32),
    takes_unquoted: false,
    expected: "octal permissions in quotes, with which the owner can read and write, as in \"0640\"",
    parse: |text| {
        let mode = u32::from_str_radix(text.strip_prefix("0o").unwrap_or(text), 8).ok()?;
        (0o600..=0o777).contains(&mode).then_some(mode)
    }
}

fn parse_size(text: &str) -> Option<u64> {
    let has_unit = text.contains(char::is_alphabetic);
    parse_size::parse_size(text).ok().filter(|size| has_unit && *size >= SMALLEST_SIZE)
}

/// An [`Interval`] that is more than zero.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Interval")]
pub struct Timeout(pub Duration);

impl TryFrom<Interval> for Timeout {
    type Error = Error;

    fn try_from(Interval(time): Interval) -> Result<Self> {
        if time.is_zero() { Err(Error::fatal("it must be more than zero")) } else { Ok(Self(time)) }
    }
}

/// Text that may hold a password, such as a URL. `Debug` does not show it.
#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
pub struct Secret(pub String);

impl Deref for Secret {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// A path as it is written. A relative one starts at the config's folder.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct LocalPath(pub PathBuf);

impl TryFrom<String> for LocalPath {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        if text.starts_with('~') || text.contains("://") {
            return Err(Error::fatal("expected a plain path, with no ~ and no scheme")
                .with_hint("write ${HOME} for ~"));
        }
        Ok(Self(text.into()))
    }
}

/// The text of a valid [`TablePattern`].
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Pattern(pub String);

impl TryFrom<String> for Pattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse::<TablePattern>().map(|_| Self(text))
    }
}

pub(crate) fn texts(patterns: &[Pattern]) -> Vec<String> {
    patterns.iter().map(|pattern| pattern.0.clone()).collect()
}

/// For a key whose absence means every table, so that an empty list is a mistake.
pub(crate) fn non_empty_texts(key: &str, patterns: &[Pattern]) -> KeyResult<Vec<String>> {
    if patterns.is_empty() {
        return Err(KeyError::new(key, "the list is empty")
            .with_hint("leave the key out to mean every table"));
    }
    Ok(texts(patterns))
}

/// One character, which may be a blank. In single quotes, `\t` and `\001` are still escapes.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "String")]
pub struct Delimiter(pub char);

impl TryFrom<Value> for Delimiter {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let text = value.as_str().unwrap_or_default();
        let code = |digits, radix| u8::from_str_radix(digits, radix).ok().map(char::from);
        let character = match text.strip_prefix('\\') {
            Some("t") => Some('\t'),
            Some(hex) if hex.starts_with(['u', 'x']) => code(&hex[1..], 16),
            Some(octal) if !octal.is_empty() => code(octal, 8),
            _ => text.parse().ok(),
        };
        character
            .map(Self)
            .ok_or(r#"expected one character in quotes, as in "|", "\t" or "\u0001""#)
    }
}

/// JSON, which is written as text or as a table. The text inside a table is taken as it is, since
/// an analyzer's settings have empty strings, and patterns with a `$`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "serde_json::Value")]
pub struct Json(pub String);

impl TryFrom<Value> for Json {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        fn is_json(value: &Value) -> bool {
            match value {
                Value::Float(number) => number.is_finite(),
                Value::Array(items) => items.iter().all(is_json),
                Value::Table(table) => table.values().all(is_json),
                _ => true,
            }
        }
        match value {
            Value::String(text) => variables::expand(&text).map(Self),
            value if is_json(&value) => {
                serde_json::to_value(value).map(|json| Self(json.to_string())).map_err(Error::fatal)
            }
            _ => Err(Error::fatal("expected a value that JSON has")),
        }
    }
}

/// A section whose keys are your own names, in the order of the file.
#[derive(Clone, Debug, PartialEq, JsonSchema)]
#[schemars(with = "std::collections::BTreeMap<String, T>", bound = "T: JsonSchema")]
pub struct Entries<T>(pub Vec<(String, T)>);

impl<T> Default for Entries<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Entries<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(EntriesVisitor(PhantomData))
    }
}

struct EntriesVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for EntriesVisitor<T> {
    type Value = Entries<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a section")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Entries<T>, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Entries)
    }
}

/// A client's own settings, by their dotted names, which need no quotes.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(from = "Entries<Property>")]
#[schemars(with = "Entries<serde_json::Value>")]
pub struct Properties(pub Vec<(String, Secret)>);

impl Properties {
    /// Sets each on `target`, and blames a refusal on that property.
    pub(crate) fn apply<T>(
        &self,
        target: T,
        set: impl Fn(T, &str, &str) -> Result<T>,
    ) -> KeyResult<T> {
        self.0.iter().try_fold(target, |target, (name, value)| set(target, name, value).at(&**name))
    }
}

impl From<Entries<Property>> for Properties {
    fn from(entries: Entries<Property>) -> Self {
        let mut all = Vec::new();
        for (name, property) in entries.0 {
            match property {
                Property::Value(value) => all.push((name, Secret(value))),
                Property::Nested(Self(nested)) => {
                    all.extend(nested.into_iter().map(|(rest, it)| (format!("{name}.{rest}"), it)));
                }
            }
        }
        Self(all)
    }
}

/// TOML takes a dotted name with no quotes for nested sections.
enum Property {
    Value(String),
    Nested(Properties),
}

impl<'de> Deserialize<'de> for Property {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_str(PropertyVisitor)
    }
}

struct PropertyVisitor;

impl<'de> Visitor<'de> for PropertyVisitor {
    type Value = Property;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text in quotes, a number or a boolean")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Property, E> {
        Ok(Property::Value(text.into()))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Property, E> {
        Ok(Property::Value(number.to_string()))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Property, E> {
        Ok(Property::Value(format!("{number:?}")))
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<Property, E> {
        Ok(Property::Value(truth.to_string()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Property, A::Error> {
        EntriesVisitor(PhantomData).visit_map(map).map(|it| Property::Nested(it.into()))
    }
}

/// Reads an optional key, and adds a hint to its error.
pub(crate) fn with_hint<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
    hint: &str,
) -> Result<Option<T>, D::Error> {
    let add_hint =
        |error: D::Error| de::Error::custom(Error::fatal(error.to_string()).with_hint(hint));
    T::deserialize(input).map(Some).map_err(add_hint)
}
