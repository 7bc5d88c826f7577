//! Reads TOML so that every error names its key and line. No error repeats a line, or a value that
//! could be a URL, since either may hold a password.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use cdc_core::{Error, Result};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::variables;

pub(super) struct Document<'a> {
    file: &'a Path,
    text: &'a str,
    root: DeTable<'a>,
}

/// Where something is: its dotted key, and its offset in the text.
#[derive(Clone)]
struct Location<'a> {
    document: &'a Document<'a>,
    key: String,
    offset: usize,
}

pub(super) struct Section<'a> {
    location: Location<'a>,
    table: &'a DeTable<'a>,
    /// A key that is read elsewhere.
    also: Option<&'static str>,
}

#[derive(Clone)]
pub(super) struct Entry<'a> {
    location: Location<'a>,
    value: &'a DeValue<'a>,
}

impl<'a> Document<'a> {
    pub(super) fn parse(file: &'a Path, text: &'a str) -> Result<Self> {
        let mut document = Self { file, text, root: DeTable::new() };
        match DeTable::parse(text) {
            Ok(root) => document.root = root.into_inner(),
            Err(cause) => {
                let offset = cause.span().map_or(0, |span| span.start);
                let line = text.lines().nth(document.line_at(offset) - 1).unwrap_or_default();
                let is_key = |key: &&str| {
                    key.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
                };
                let key = line
                    .split_once('=')
                    .map(|(key, _)| key.trim())
                    .filter(is_key)
                    .unwrap_or_default();
                let mut error =
                    Error::fatal(format!("this is not valid TOML: {}", cause.message()));
                if line.contains(['“', '”', '‘', '’']) {
                    error = error.with_hint("replace the curly quotes with straight ones");
                } else if line.contains(|blank: char| blank.is_whitespace() && !blank.is_ascii()) {
                    error = error.with_hint("replace the no-break or wide space with a plain one");
                } else if line.contains('\\') {
                    error = error.with_hint("put text that has a backslash in 'single quotes'");
                }
                return Err(Location { document: &document, key: key.into(), offset }.blame(error));
            }
        }
        Ok(document)
    }

    pub(super) fn root(&'a self) -> Section<'a> {
        Section {
            location: Location { document: self, key: String::new(), offset: 0 },
            table: &self.root,
            also: None,
        }
    }

    /// Each value or list of values as text, by its key. Sections of one name are numbered.
    pub(super) fn values(&self) -> BTreeMap<String, String> {
        fn add(key: &str, value: &DeValue<'_>, all: &mut BTreeMap<String, String>) {
            match value {
                DeValue::Table(table) => table.iter().for_each(|(name, it)| {
                    add(&format!("{key}.{}", name.get_ref()), it.get_ref(), all)
                }),
                DeValue::Array(items) => {
                    (1..).zip(items).for_each(|(number, it)| match it.get_ref() {
                        table @ DeValue::Table(_) => add(&format!("{key}[{number}]"), table, all),
                        item => add(key, item, all),
                    })
                }
                scalar => *all.entry(key.into()).or_default() += &format!("{scalar:?}"),
            }
        }
        let mut all = BTreeMap::new();
        self.root.iter().for_each(|(name, value)| add(name.get_ref(), value.get_ref(), &mut all));
        all
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
    }
}

impl Location<'_> {
    fn blame(&self, error: Error) -> Error {
        let error = if self.key.is_empty() { error } else { error.context(&self.key) };
        error.context(format_args!(
            "{}, line {}",
            self.document.file.display(),
            self.document.line_at(self.offset)
        ))
    }

    fn child(&self, name: &str, offset: usize) -> Self {
        let key = if self.key.is_empty() { name.into() } else { format!("{}.{name}", self.key) };
        Self { key, offset, ..*self }
    }
}

impl<'a> Section<'a> {
    pub(super) fn blame(&self, error: Error) -> Error {
        self.location.blame(error)
    }

    pub(super) fn allowing(self, key: &'static str) -> Self {
        Self { also: Some(key), ..self }
    }

    /// The sections under a key that can be left out.
    pub(super) fn list(&self, name: &str) -> Result<Vec<Self>> {
        self.get(name)
            .filter(|it| !it.items().is_empty())
            .map_or(Ok(Vec::new()), |it| it.sections())
    }

    /// Refuses any other key, which would otherwise be a setting that silently does nothing.
    pub(super) fn allow(&self, keys: &[&str]) -> Result<()> {
        let keys = [keys, self.also.as_slice()].concat();
        let unknown = self.table.keys().filter(|key| !keys.contains(&key.get_ref().as_ref()));
        let Some(key) = unknown.min_by_key(|key| key.span().start) else { return Ok(()) };
        let error =
            Error::fatal("unknown key").with_hint(format!("the keys here are {}", keys.join(", ")));
        Err(self.location.child(key.get_ref(), key.span().start).blame(error))
    }

    pub(super) fn get(&self, name: &str) -> Option<Entry<'a>> {
        let value = self.table.get(name)?;
        Some(Entry {
            location: self.location.child(name, value.span().start),
            value: value.get_ref(),
        })
    }

    /// For a section whose keys are the user's own names. They come in the file's order.
    pub(super) fn entries(&self) -> impl Iterator<Item = (&'a str, Entry<'a>)> + use<'a> {
        let names = self.table.keys().map(|key| &**key.get_ref());
        let mut entries: Vec<_> = names.filter_map(|name| Some((name, self.get(name)?))).collect();
        entries.sort_by_key(|(_, entry)| entry.location.offset);
        entries.into_iter()
    }

    pub(super) fn required(&self, name: &str) -> Result<Entry<'a>> {
        self.get(name).ok_or_else(|| {
            self.location
                .child(name, self.location.offset)
                .blame(Error::fatal("this key is missing"))
        })
    }
}

impl<'a> Entry<'a> {
    pub(super) fn blame(&self, error: Error) -> Error {
        self.location.blame(error)
    }

    pub(super) fn expected(&self, what: &str) -> Error {
        self.blame(Error::fatal(format!("expected {what}")))
    }

    pub(super) fn section(&self) -> Result<Section<'a>> {
        let table = self
            .value
            .as_table()
            .ok_or_else(|| self.expected(&format!("one [{}] section", self.location.key)))?;
        Ok(Section { location: self.location.clone(), table, also: None })
    }

    pub(super) fn sections(&self) -> Result<Vec<Section<'a>>> {
        let sections =
            self.items().iter().map(Self::section).collect::<Result<Vec<_>>>().unwrap_or_default();
        if sections.is_empty() {
            return Err(self.expected(&format!("at least one [[{}]] section", self.location.key)));
        }
        Ok(sections)
    }

    /// A single value counts as a list of one.
    pub(super) fn items(&self) -> Vec<Self> {
        let item = |item: &'a Spanned<DeValue<'a>>| Self {
            location: Location { offset: item.span().start, ..self.location.clone() },
            value: item.get_ref(),
        };
        self.value
            .as_array()
            .map_or_else(|| vec![self.clone()], |array| array.iter().map(item).collect())
    }

    /// With environment variables filled in, and never empty.
    pub(super) fn text(&self) -> Result<String> {
        let written = self.value.as_str().ok_or_else(|| self.expected("text in quotes"))?;
        let text = variables::expand(written).map_err(|error| self.blame(error))?;
        if text.trim().is_empty() {
            return Err(self.blame(Error::fatal("it is empty")));
        }
        Ok(text)
    }

    /// Text, a number or a truth, as text.
    pub(super) fn plain(&self) -> Result<String> {
        match self.value {
            DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
                .map(|number| number.to_string())
                .map_err(|_| self.expected("a smaller number")),
            DeValue::Float(number) => Ok(number.as_str().into()),
            DeValue::Boolean(truth) => Ok(truth.to_string()),
            _ => self.text(),
        }
    }

    /// One character, which may be a blank. In single quotes, `\t` and `\001` are still escapes.
    pub(super) fn letter(&self) -> Result<char> {
        let text = self.value.as_str().unwrap_or_default();
        let code = |digits, radix| u8::from_str_radix(digits, radix).ok().map(char::from);
        let letter = match text.strip_prefix('\\') {
            Some("t") => Some('\t'),
            Some(rest) if rest.starts_with(['u', 'x']) => code(&rest[1..], 16),
            Some(octal) if !octal.is_empty() => code(octal, 8),
            _ => text.parse().ok(),
        };
        letter
            .ok_or_else(|| self.expected(r#"one character in quotes, as in "|", "\t" or "\u0001""#))
    }

    /// Text as it is, and a table as JSON.
    pub(super) fn json(&self) -> Result<String> {
        match self.value.as_str() {
            Some(_) => self.text(),
            None => self.json_value().map(|value| value.to_string()),
        }
    }

    fn json_value(&self) -> Result<serde_json::Value> {
        match self.value {
            DeValue::Table(_) => {
                self.section()?.entries().map(|(name, it)| Ok((name, it.json_value()?))).collect()
            }
            DeValue::Array(_) => self.items().iter().map(Self::json_value).collect(),
            // An analyzer's settings have empty texts, and patterns with a `$`.
            DeValue::String(text) => Ok((**text).into()),
            _ => self.plain()?.parse().map_err(|_| self.expected("a value that JSON has")),
        }
    }

    /// Gives its text to the library, whose refusal is then blamed on it.
    pub(super) fn parsed<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        parse(&self.text()?).map_err(|error| self.blame(error))
    }

    pub(super) fn path(&self) -> Result<PathBuf> {
        let text = self.text()?;
        if text.starts_with('~') || text.contains("://") {
            return Err(self.blame(
                Error::fatal("expected a plain path, with no ~ and no scheme")
                    .with_hint("write ${HOME} for ~"),
            ));
        }
        Ok(text.into())
    }

    pub(super) fn choice(&self, choices: &[&'static str]) -> Result<&'static str> {
        let text = if self.value.is_str() { self.text()? } else { String::new() };
        choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(text.trim())).ok_or_else(
            || {
                let is_word = !text.is_empty() && text.chars().all(char::is_alphanumeric);
                let found = if is_word { format!(", and not \"{text}\"") } else { String::new() };
                self.expected(&format!("\"{}\"{found}", choices.join("\" or \"")))
            },
        )
    }

    /// It may be in quotes, as it must be to come from a variable.
    pub(super) fn boolean(&self) -> Result<bool> {
        self.value.as_bool().map_or_else(|| Ok(self.choice(&["true", "false"])? == "true"), Ok)
    }

    pub(super) fn positive(&self) -> Result<u32> {
        let number = match self.value {
            DeValue::Integer(number) => u32::from_str_radix(number.as_str(), number.radix()).ok(),
            DeValue::String(_) => self.text()?.trim().parse().ok(),
            _ => None,
        };
        number
            .filter(|number| *number > 0)
            .ok_or_else(|| self.expected("a whole number from 1 to 4294967295"))
    }

    pub(super) fn duration(&self) -> Result<Duration> {
        let text = if self.value.is_str() { self.text()? } else { String::new() };
        humantime::parse_duration(text.trim())
            .map_err(|_| self.expected("a time with its unit, in quotes, as in \"30s\" or \"5m\""))
    }

    pub(super) fn timeout(&self) -> Result<Duration> {
        let timeout = Some(self.duration()?).filter(|timeout| !timeout.is_zero());
        timeout.ok_or_else(|| self.blame(Error::fatal("it must be more than zero")))
    }

    /// It may be in quotes or be one of TOML's own dates.
    pub(super) fn instant(&self) -> Result<SystemTime> {
        let text = match self.value {
            DeValue::Datetime(time) => time.to_string(),
            DeValue::String(_) => self.text()?,
            _ => String::new(),
        };
        let time = text.trim().parse::<jiff::Timestamp>().map(SystemTime::from);
        time.map_err(|_| {
            self.expected("a time with its offset from UTC, as in 2026-01-31T09:00:00Z")
        })
    }

    fn bytes(&self) -> Result<Option<u64>> {
        let text = if self.value.is_str() { self.text()? } else { String::new() };
        let size = parse_size::parse_size(text.trim()).ok();
        Ok(size.filter(|size| *size >= 1 << 16 && text.contains(char::is_alphabetic)))
    }

    pub(super) fn disk_size(&self) -> Result<u64> {
        self.bytes()?.ok_or_else(|| {
            self.expected("a size of 64KiB or more with its unit, in quotes, as in \"10GiB\"")
        })
    }

    pub(super) fn size(&self) -> Result<usize> {
        let size =
            self.bytes()?.filter(|size| *size <= 1 << 32).and_then(|size| size.try_into().ok());
        size.ok_or_else(|| {
            self.expected("a size from 64KiB to 4GiB with its unit, in quotes, as in \"16MiB\"")
        })
    }
}

/// Settings whose names have dots, which TOML takes for sections unless they are in quotes.
pub(super) fn dotted(entry: Option<Entry<'_>>) -> Result<Vec<(String, Entry<'_>)>> {
    let mut settings = Vec::new();
    for (name, entry) in entry.map(|it| it.section()).transpose()?.iter().flat_map(Section::entries)
    {
        if entry.section().is_ok() {
            let inner = dotted(Some(entry))?.into_iter();
            settings.extend(inner.map(|(rest, entry)| (format!("{name}.{rest}"), entry)));
        } else {
            settings.push((name.into(), entry));
        }
    }
    Ok(settings)
}
