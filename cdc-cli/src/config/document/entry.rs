//! One value, as each kind of thing that a key can take.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use cdc_core::{Error, Result};
use toml::{Spanned, de::DeValue};

use super::{Entry, Location, Section};
use crate::config::variables;

impl<'a> Entry<'a> {
    pub(in crate::config) fn blame(&self, error: Error) -> Error {
        self.location.blame(error)
    }

    pub(in crate::config) fn expected(&self, what: &str) -> Error {
        self.blame(Error::fatal(format!("expected {what}")))
    }

    pub(in crate::config) fn section(&self) -> Result<Section<'a>> {
        let table = self
            .value
            .as_table()
            .ok_or_else(|| self.expected(&format!("one [{}] section", self.location.key)))?;
        Ok(Section { location: self.location.clone(), table, also: None })
    }

    pub(in crate::config) fn sections(&self) -> Result<Vec<Section<'a>>> {
        let sections =
            self.items().iter().map(Self::section).collect::<Result<Vec<_>>>().unwrap_or_default();
        if sections.is_empty() {
            return Err(self.expected(&format!("at least one [[{}]] section", self.location.key)));
        }
        Ok(sections)
    }

    /// A single value counts as a list of one.
    pub(in crate::config) fn items(&self) -> Vec<Self> {
        let item = |item: &'a Spanned<DeValue<'a>>| Self {
            location: Location { offset: item.span().start, ..self.location.clone() },
            value: item.get_ref(),
        };
        self.value
            .as_array()
            .map_or_else(|| vec![self.clone()], |array| array.iter().map(item).collect())
    }

    /// With environment variables filled in, and never empty.
    pub(in crate::config) fn text(&self) -> Result<String> {
        let written = self.value.as_str().ok_or_else(|| self.expected("text in quotes"))?;
        let text = variables::expand(written).map_err(|error| self.blame(error))?;
        if text.trim().is_empty() {
            return Err(self.blame(Error::fatal("it is empty")));
        }
        Ok(text)
    }

    /// Text, a number or a truth, as text.
    pub(in crate::config) fn plain(&self) -> Result<String> {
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
    pub(in crate::config) fn letter(&self) -> Result<char> {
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
    pub(in crate::config) fn json(&self) -> Result<String> {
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
    pub(in crate::config) fn parsed<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        parse(&self.text()?).map_err(|error| self.blame(error))
    }

    pub(in crate::config) fn path(&self) -> Result<PathBuf> {
        let text = self.text()?;
        if text.starts_with('~') || text.contains("://") {
            return Err(self.blame(
                Error::fatal("expected a plain path, with no ~ and no scheme")
                    .with_hint("write ${HOME} for ~"),
            ));
        }
        Ok(text.into())
    }

    pub(in crate::config) fn choice(&self, choices: &[&'static str]) -> Result<&'static str> {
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
    pub(in crate::config) fn boolean(&self) -> Result<bool> {
        self.value.as_bool().map_or_else(|| Ok(self.choice(&["true", "false"])? == "true"), Ok)
    }

    pub(in crate::config) fn positive(&self) -> Result<u32> {
        let number = match self.value {
            DeValue::Integer(number) => u32::from_str_radix(number.as_str(), number.radix()).ok(),
            DeValue::String(_) => self.text()?.trim().parse().ok(),
            _ => None,
        };
        number
            .filter(|number| *number > 0)
            .ok_or_else(|| self.expected("a whole number from 1 to 4294967295"))
    }

    pub(in crate::config) fn duration(&self) -> Result<Duration> {
        let text = if self.value.is_str() { self.text()? } else { String::new() };
        humantime::parse_duration(text.trim())
            .map_err(|_| self.expected("a time with its unit, in quotes, as in \"30s\" or \"5m\""))
    }

    pub(in crate::config) fn timeout(&self) -> Result<Duration> {
        let timeout = Some(self.duration()?).filter(|timeout| !timeout.is_zero());
        timeout.ok_or_else(|| self.blame(Error::fatal("it must be more than zero")))
    }

    /// It may be in quotes or be one of TOML's own dates.
    pub(in crate::config) fn instant(&self) -> Result<SystemTime> {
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

    pub(in crate::config) fn disk_size(&self) -> Result<u64> {
        self.bytes()?.ok_or_else(|| {
            self.expected("a size of 64KiB or more with its unit, in quotes, as in \"10GiB\"")
        })
    }

    pub(in crate::config) fn size(&self) -> Result<usize> {
        let size =
            self.bytes()?.filter(|size| *size <= 1 << 32).and_then(|size| size.try_into().ok());
        size.ok_or_else(|| {
            self.expected("a size from 64KiB to 4GiB with its unit, in quotes, as in \"16MiB\"")
        })
    }
}

/// Settings whose names have dots, which TOML takes for sections unless they are in quotes.
pub(in crate::config) fn dotted(entry: Option<Entry<'_>>) -> Result<Vec<(String, Entry<'_>)>> {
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
