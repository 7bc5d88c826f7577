//! Which topics are read.

use std::{collections::BTreeMap, sync::Arc};

use cdc_core::{Error, Result};
use cdc_net::kafka::check_topic;
use regex::Regex;
use serde::{Deserialize, Serialize};

/// Wildcards and regular expressions do not match topics with these prefixes.
const INTERNAL_PREFIXES: [&str; 2] = ["__", "cdc-checkpoints-"];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Topic {
    /// Brokers before 2.8 have none.
    pub(crate) id: Option<String>,
    pub(crate) partitions: i32,
}

impl Topic {
    pub(crate) fn is_replaced_by(&self, other: &Self) -> bool {
        self.id.as_ref().zip(other.id.as_ref()).is_some_and(|(own, other)| own != other)
    }
}

/// By name.
pub(crate) type Topics = BTreeMap<Arc<str>, Topic>;

#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    text: String,
    /// None for a plain name.
    regex: Option<Regex>,
}

impl Pattern {
    pub(crate) fn named(topic: String) -> Self {
        Self { text: topic, regex: None }
    }

    pub(crate) fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let source = match text.strip_prefix('/').and_then(|rest| rest.strip_suffix('/')) {
            Some(source) => source.into(),
            None if check_topic(text).is_ok() => return Ok(Self::named(text.into())),
            None if check_topic(&text.replace(['*', '?'], "x")).is_ok() => {
                text.replace('.', r"\.").replace('*', ".*").replace('?', ".")
            }
            None => {
                return Err(Error::fatal(format!("no topic can match {text:.300?}"))
                    .with_hint("give a name, a pattern with * or ?, or a /regular expression/"));
            }
        };
        let regex = Regex::new(&format!("^(?:{source})$")).map_err(Error::fatal)?;
        Ok(Self { text: text.into(), regex: Some(regex) })
    }

    fn matches(&self, topic: &str) -> bool {
        let is_internal = || INTERNAL_PREFIXES.iter().any(|prefix| topic.starts_with(prefix));
        self.regex.as_ref().map_or(self.text == topic, |it| it.is_match(topic) && !is_internal())
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Filter {
    pub(crate) included: Vec<Pattern>,
    pub(crate) excluded: Vec<Pattern>,
}

impl Filter {
    pub(crate) fn matches(&self, topic: &str) -> bool {
        let any = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(topic));
        any(&self.included) && !any(&self.excluded)
    }

    /// The patterns that none of these topics match.
    pub(crate) fn unmatched<'a>(&self, topics: impl Iterator<Item = &'a str> + Clone) -> Vec<&str> {
        let unmatched =
            self.included.iter().filter(|it| !topics.clone().any(|topic| it.matches(topic)));
        unmatched.map(|pattern| &*pattern.text).collect()
    }
}
