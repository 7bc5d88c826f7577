//! A config's text, and the line of an error in it. No error repeats a line, which may hold a
//! password.

use std::path::PathBuf;

use cdc_core::{Error, Result};
use toml::{
    Spanned, Table,
    de::{DeTable, DeValue},
};

use crate::{
    error::{KeyError, Step},
    value::Secret,
};

#[derive(Clone, Debug)]
pub(crate) struct Document {
    pub(crate) file: Option<PathBuf>,
    pub(crate) text: Secret,
}

impl Document {
    pub(crate) fn parse(&self) -> Result<Table> {
        toml::from_str(&self.text).map_err(|cause| self.syntax_error(&cause))
    }

    /// Puts the file, the line and the key in front of the error.
    pub(crate) fn locate(&self, error: &KeyError) -> Error {
        let Ok(root) = DeTable::parse(&self.text) else { return error.to_error() };
        let root = Spanned::new(0..0, DeValue::Table(root.into_inner()));
        // A key that is missing has the line of its section.
        let mut value = &root;
        for step in &error.path {
            value = match step {
                Step::Index(index) => value.get_ref().get(*index).unwrap_or(value),
                Step::Key(key) => match child(value, key) {
                    Some(child) => child,
                    None => break,
                },
            };
        }
        self.at_line(self.line_of(value.span().start), error.to_error())
    }

    fn syntax_error(&self, cause: &toml::de::Error) -> Error {
        let number = self.line_of(cause.span().map_or(0, |span| span.start));
        let line = self.text.lines().nth(number - 1).unwrap_or_default();
        // The parser quotes a number that is too large, which could be a password with no quotes.
        let problem = match cause.message() {
            message if message.starts_with("invalid type") => "the number is too large",
            message => message,
        };
        let mut error = Error::fatal(format!("this is not valid TOML: {problem}"));
        if line.contains(['“', '”', '‘', '’']) {
            error = error.with_hint("replace the curly quotes with straight ones");
        } else if line.contains(|blank: char| blank.is_whitespace() && !blank.is_ascii()) {
            error = error.with_hint("replace the no-break or wide space with a plain one");
        } else if line.contains('\\') {
            error = error.with_hint("put text that has a backslash in 'single quotes'");
        }
        let is_key = |key: &&str| {
            !key.is_empty() && key.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
        };
        if let Some(key) = line.split_once('=').map(|(key, _)| key.trim()).filter(is_key) {
            error = error.context(key);
        }
        self.at_line(number, error)
    }

    fn line_of(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
    }

    fn at_line(&self, line: usize, error: Error) -> Error {
        match &self.file {
            Some(file) => error.context(format_args!("{}, line {line}", file.display())),
            None => error.context(format_args!("line {line}")),
        }
    }
}

/// A property's dotted name is one key if it is in quotes, and otherwise several.
fn child<'a, 'i>(parent: &'a Spanned<DeValue<'i>>, key: &str) -> Option<&'a Spanned<DeValue<'i>>> {
    let get = |value: &'a Spanned<DeValue<'i>>, key: &str| value.get_ref().as_table()?.get(key);
    get(parent, key).or_else(|| key.split('.').try_fold(parent, get))
}
