//! Which topics are read.

use cdc_core::{Error, Result};
use cdc_wire::kafka::check_topic;
use regex::Regex;

/// Those that only their exact names match.
const INTERNAL_PREFIXES: [&str; 2] = ["__", "cdc-checkpoints-"];

#[derive(Clone)]
pub(crate) enum Pattern {
    Name(String),
    Many(Regex),
}

impl Pattern {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let source = match text.strip_prefix('/').and_then(|rest| rest.strip_suffix('/')) {
            Some(source) => source.into(),
            None => {
                check_topic(&text.replace(['*', '?'], "x")).map_err(|error| {
                    error.with_hint("give a name, a pattern with * or ?, or a /regular expression/")
                })?;
                if !text.contains(['*', '?']) {
                    return Ok(Self::Name(text.into()));
                }
                text.replace('.', r"\.").replace('*', ".*").replace('?', ".")
            }
        };
        Regex::new(&format!("^(?:{source})$")).map(Self::Many).map_err(Error::fatal)
    }

    fn matches(&self, topic: &str) -> bool {
        match self {
            Self::Name(name) => name == topic,
            Self::Many(regex) => {
                regex.is_match(topic) && !INTERNAL_PREFIXES.iter().any(|it| topic.starts_with(it))
            }
        }
    }
}

#[derive(Clone, Default)]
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
        unmatched
            .map(|pattern| match pattern {
                Pattern::Name(name) => name,
                Pattern::Many(regex) => regex.as_str(),
            })
            .collect()
    }
}
