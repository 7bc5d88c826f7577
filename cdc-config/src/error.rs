//! An error that knows which key it is about.

use std::fmt;

use cdc_core::Error;
use serde::de::{self, Expected, Unexpected};

pub(crate) type KeyResult<T> = Result<T, KeyError>;

#[derive(Debug)]
pub(crate) struct KeyError {
    /// From the outermost section inwards. Each caller adds its own step in front.
    pub(crate) path: Vec<Step>,
    /// None if a section was expected, whose name is known only once the path is complete.
    cause: Option<Error>,
}

#[derive(Debug)]
pub(crate) enum Step {
    Key(String),
    Index(usize),
}

impl From<&str> for Step {
    fn from(key: &str) -> Self {
        Self::Key(key.into())
    }
}

impl From<usize> for Step {
    fn from(index: usize) -> Self {
        Self::Index(index)
    }
}

impl KeyError {
    pub(crate) fn new(key: &str, problem: impl Into<String>) -> Self {
        Self::from(Error::fatal(problem.into())).under(key)
    }

    pub(crate) fn missing(key: &str) -> Self {
        Self::new(key, "this key is missing")
    }

    pub(crate) fn not_a_section() -> Self {
        Self { path: Vec::new(), cause: None }
    }

    pub(crate) fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { cause: self.cause.map(|cause| cause.with_hint(hint)), ..self }
    }

    pub(crate) fn under(mut self, step: impl Into<Step>) -> Self {
        self.path.insert(0, step.into());
        self
    }

    /// The error, with its dotted key in front.
    pub(crate) fn to_error(&self) -> Error {
        let keys = self.path.iter().filter_map(|step| match step {
            Step::Key(key) => Some(key.as_str()),
            Step::Index(_) => None,
        });
        let key = keys.collect::<Vec<_>>().join(".");
        let not_a_section = || Error::fatal(format!("expected one [{key}] section"));
        let error = self.cause.clone().unwrap_or_else(not_a_section);
        if key.is_empty() { error } else { error.context(key) }
    }
}

impl From<Error> for KeyError {
    fn from(cause: Error) -> Self {
        Self { path: Vec::new(), cause: Some(cause) }
    }
}

impl fmt::Display for KeyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_error().fmt(f)
    }
}

impl std::error::Error for KeyError {}

/// Serde's own messages quote the value, which may hold a password.
impl de::Error for KeyError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Error::fatal(message.to_string()).into()
    }

    fn invalid_type(_: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::custom(format_args!("expected {expected}"))
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::invalid_type(found, expected)
    }

    fn missing_field(key: &'static str) -> Self {
        Self::missing(key)
    }
}

pub(crate) trait AtKey<T> {
    /// Blames a failure on this key, or on this item of a list.
    fn at(self, step: impl Into<Step>) -> KeyResult<T>;
}

impl<T, E: Into<KeyError>> AtKey<T> for Result<T, E> {
    fn at(self, step: impl Into<Step>) -> KeyResult<T> {
        self.map_err(|error| error.into().under(step))
    }
}

/// Builds each item of the list under `key`, and blames a failure on its item.
pub(crate) fn build_each<C, T>(
    key: &str,
    items: &[C],
    mut build: impl FnMut(&C) -> KeyResult<T>,
) -> KeyResult<Vec<T>> {
    items.iter().enumerate().map(|(index, item)| build(item).at(index).at(key)).collect()
}
