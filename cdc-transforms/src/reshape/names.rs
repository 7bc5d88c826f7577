//! Lists of column names, and their conversion to camelCase.

use cdc_core::{Error, Result};
use regex::RegexSet;

/// In each, `*` stands for any text.
pub(super) struct Names {
    given: Vec<String>,
    matcher: Result<RegexSet>,
}

impl Names {
    pub(super) fn new(given: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let given: Vec<String> = given.into_iter().map(|it| it.as_ref().into()).collect();
        let expression =
            |name: &String| format!("^(?s:{})$", regex::escape(name).replace(r"\*", ".*"));
        let matcher = match given.is_empty() {
            true => Err(Error::fatal("the list of columns is empty")),
            false => RegexSet::new(given.iter().map(expression)).map_err(Error::fatal),
        };
        Self { given, matcher }
    }

    pub(super) fn has(&self, column: &str) -> Result<bool> {
        Ok(self.matcher.as_ref().map_err(Error::clone)?.is_match(column))
    }

    pub(super) fn has_wildcard(&self) -> bool {
        self.given.iter().any(|name| name.contains('*'))
    }

    /// Those with no wildcard.
    pub(super) fn exact(&self) -> Result<Vec<&str>> {
        self.has("")?;
        Ok(self.given.iter().map(String::as_str).filter(|name| !name.contains('*')).collect())
    }
}

/// Leading underscores stay, since `_id` and `id` are often both there.
pub(super) fn camel_case(name: &str) -> String {
    let rest = name.trim_start_matches('_');
    let mut camel = name[..name.len() - rest.len()].to_string();
    for (index, word) in rest.split(['_', '-', ' ']).filter(|word| !word.is_empty()).enumerate() {
        let word =
            if word.contains(char::is_lowercase) { word.into() } else { word.to_lowercase() };
        let mut letters = word.chars();
        match letters.next() {
            Some(first) if index == 0 => camel.extend(first.to_lowercase()),
            first => camel.extend(first.into_iter().flat_map(char::to_uppercase)),
        }
        camel.extend(letters);
    }
    if camel.is_empty() { name.into() } else { camel }
}
