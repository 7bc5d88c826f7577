//! What can change in a config while its pipeline runs.

use std::{collections::BTreeMap, fmt};

use cdc_core::{Error, Reloader, Result};
use toml::{Table, Value};

use crate::{
    Config,
    error::AtKey,
    transform::{self, TransformConfig},
};

const TABLE_FILTER: [&str; 2] = ["source.tables", "source.exclude_tables"];
const TRANSFORMS: &str = "transforms";

/// A config's values by their keys, as in `sinks[1].path`, whatever its layout and its comments.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct WrittenValues(BTreeMap<String, Vec<Value>>);

impl WrittenValues {
    pub(crate) fn of(root: &Table) -> Self {
        let mut all = Self::default();
        root.iter().for_each(|(key, value)| all.add(key, value));
        all
    }

    fn add(&mut self, key: &str, value: &Value) {
        match value {
            Value::Table(table) => {
                table.iter().for_each(|(name, value)| self.add(&format!("{key}.{name}"), value));
            }
            Value::Array(items) => (1..).zip(items).for_each(|(number, item)| match item {
                Value::Table(_) => self.add(&format!("{key}[{number}]"), item),
                _ => self.add(key, item),
            }),
            scalar => self.0.entry(key.into()).or_default().push(scalar.clone()),
        }
    }
}

impl fmt::Debug for WrittenValues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// The comparisons are of configs as they were read, and ignore later changes to their fields.
impl Config {
    /// Whether the two differ only in layout and comments.
    pub fn has_settings_of(&self, other: &Self) -> bool {
        self.written == other.written
    }

    /// Whether the two have the same `source.tables` and `source.exclude_tables`.
    pub fn has_table_filter_of(&self, other: &Self) -> bool {
        TABLE_FILTER.iter().all(|key| self.written.0.get(*key) == other.written.0.get(*key))
    }

    /// Whether `other` has a key that this lacks, as a file does while it is half written.
    pub fn lacks_keys_of(&self, other: &Self) -> bool {
        other.written.0.keys().any(|key| !self.written.0.contains_key(key))
    }

    /// Fails if `edited` is wrong, or differs from this in more than a reload can change.
    pub fn check_edit(&self, edited: &Self) -> Result<()> {
        drop(edited.pipeline()?);
        let (old, new) = (&self.written.0, &edited.written.0);
        let is_reloadable = |key: &str| key.starts_with(TRANSFORMS) || TABLE_FILTER.contains(&key);
        let mut keys = old.keys().chain(new.keys());
        match keys.find(|key| !is_reloadable(key) && old.get(*key) != new.get(*key)) {
            Some(key) => Err(Error::fatal(format!("{key} can change only with a restart"))
                .with_hint(
                    "a reload takes [[transforms]], source.tables and source.exclude_tables",
                )),
            None => Ok(()),
        }
    }

    /// Gives a running pipeline this config's `[[transforms]]`, and with `with_source` its table
    /// filter too, for which it reconnects.
    pub async fn reload(&self, reloader: &Reloader, with_source: bool) -> Result<()> {
        let transforms = transform::build_all(&self.transforms, &self.context())
            .map_err(|it| self.locate(&it))?;
        if !with_source {
            return reloader.reload(transforms).await;
        }
        let source = self.source.build(&self.context(), !self.views.is_empty()).at("source");
        reloader.reload_with_source(source.map_err(|it| self.locate(&it))?, transforms).await
    }

    /// The keys of the `[[sinks.routes]]` whose label no rule gives. That is no error, since a
    /// reload may bring the rule, and messages from Kafka have labels.
    pub fn unmatched_labels(&self) -> Vec<String> {
        let mut keys = Vec::new();
        for (sink_number, sink) in (1..).zip(&self.sinks) {
            let rules = self.transforms.iter().chain(&sink.transforms);
            let given: Vec<_> = rules.filter_map(TransformConfig::label).collect();
            for (route_number, label) in (1..).zip(sink.kind.route_labels()) {
                if label.is_some_and(|label| !given.contains(&label)) {
                    keys.push(format!("sinks[{sink_number}].routes[{route_number}].label"));
                }
            }
        }
        keys
    }
}
