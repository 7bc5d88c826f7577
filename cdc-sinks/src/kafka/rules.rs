//! Canal's `dynamicTopic` and `partitionHash` rules.

use cdc_core::{Error, Result, TableSchema};
use cdc_net::kafka::check_topic;
use regex::{Regex, RegexBuilder};

/// A name, or a regular expression over all of one. Case does not matter.
#[derive(Clone)]
struct Pattern {
    regex: Regex,
    /// A regular expression is for tables if it has `\.`, and otherwise for databases.
    is_for_tables: Option<bool>,
}

impl Pattern {
    fn parse(text: &str) -> Result<Self> {
        // A properties file doubles each backslash, and people copy from those.
        let text = text.trim().replace(r"\\", r"\");
        let is_name = !text.contains(|letter| r"*?+|(){}[]\^$".contains(letter));
        let source = if is_name { regex::escape(&text) } else { text.clone() };
        let regex = RegexBuilder::new(&format!("^(?:{source})$")).case_insensitive(true).build();
        let regex = regex.ok().filter(|_| !text.is_empty()).ok_or_else(|| {
            Error::fatal(format!("{text:.200?} is neither a name nor a regular expression"))
        })?;
        Ok(Self { regex, is_for_tables: (!is_name).then(|| text.contains(r"\.")) })
    }
}

fn each(rules: &str) -> impl Iterator<Item = &str> {
    rules.split([',', ';']).map(str::trim).filter(|rule| !rule.is_empty())
}

#[derive(Clone, Default)]
pub(super) struct TopicRules(Vec<(Option<String>, Pattern)>);

impl TopicRules {
    pub(super) fn parse(rules: &str) -> Result<Self> {
        let rule = |rule: &str| match rule.split_once(':') {
            Some((topic, pattern)) => {
                check_topic(topic.trim())?;
                Ok((Some(topic.trim().into()), Pattern::parse(pattern)?))
            }
            None => Ok((None, Pattern::parse(rule)?)),
        };
        each(rules).map(rule).collect::<Result<_>>().map(Self)
    }

    pub(super) fn naming(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(topic, pattern)| {
            format!("{} to {}", pattern.regex, topic.as_deref().unwrap_or("its name"))
        })
    }

    pub(super) fn topic(&self, table: &TableSchema) -> Option<String> {
        let first = |name: &str, is_table: bool| {
            let (topic, _) = self.0.iter().find(|(_, pattern)| {
                pattern.is_for_tables.is_none_or(|it| it == is_table)
                    && pattern.regex.is_match(name)
            })?;
            Some(topic.clone().unwrap_or_else(|| name.to_lowercase()).replace('.', "_"))
        };
        let is_named = !table.namespace().is_empty() && !table.name().is_empty();
        is_named
            .then(|| first(table.full_name(), true).or_else(|| first(table.namespace(), false)))?
    }
}

#[derive(Clone)]
enum Hashed {
    Table,
    Key,
    Columns(Vec<String>),
}

/// What a table's rows are partitioned by.
pub(super) enum Hash {
    Table,
    Columns(Vec<usize>),
}

#[derive(Clone, Default)]
pub(super) struct HashRules(Vec<(Pattern, Hashed)>);

impl HashRules {
    pub(super) fn parse(rules: &str) -> Result<Self> {
        let rule = |rule: &str| {
            let (pattern, hashed) = match rule.rsplit_once(':') {
                None => (rule, Hashed::Table),
                Some((pattern, key)) if key.trim().eq_ignore_ascii_case("$pk$") => {
                    (pattern, Hashed::Key)
                }
                Some((pattern, names)) => (
                    pattern,
                    Hashed::Columns(names.split('^').map(|it| it.trim().into()).collect()),
                ),
            };
            Ok((Pattern::parse(pattern)?, hashed))
        };
        each(rules).map(rule).collect::<Result<_>>().map(Self)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn has_columns(&self) -> bool {
        self.0.iter().any(|(_, hashed)| !matches!(hashed, Hashed::Table))
    }

    /// `missing` is told of each column that the table lacks, which Canal too leaves out.
    pub(super) fn hash(&self, table: &TableSchema, missing: impl Fn(&str)) -> Option<Hash> {
        let (_, hashed) = self.0.iter().find(|(it, _)| it.regex.is_match(table.full_name()))?;
        let index = |name: &String| {
            let found = table.columns().iter().position(|it| it.name().eq_ignore_ascii_case(name));
            found.or_else(|| {
                missing(name);
                None
            })
        };
        Some(match hashed {
            Hashed::Table => Hash::Table,
            Hashed::Key => Hash::Columns(table.key().into()),
            Hashed::Columns(names) => Hash::Columns(names.iter().filter_map(index).collect()),
        })
    }
}
