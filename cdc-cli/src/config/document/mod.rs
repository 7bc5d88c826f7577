//! Reads TOML so that every error names its key and line. No error repeats a line, or a value that
//! could be a URL, since either may hold a password.

mod entry;

use std::{collections::BTreeMap, path::Path};

use cdc_core::{Error, Result};
use toml::de::{DeTable, DeValue};

pub(super) use self::entry::dotted;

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
