//! What can change in a config while its pipeline runs.

use std::{collections::BTreeMap, path::Path};

use cdc_core::{Error, Reloader, Result};

use super::{Config, Source, document::Document, transforms};

const TABLE_FILTER: [&str; 2] = ["source.tables", "source.exclude_tables"];
const TRANSFORMS: &str = "transforms";

/// A config's values by their keys, whatever its layout and its comments.
#[derive(PartialEq)]
pub(crate) struct Settings(pub(super) BTreeMap<String, String>);

impl Settings {
    pub(crate) fn has_filter_of(&self, other: &Self) -> bool {
        TABLE_FILTER.iter().all(|key| self.0.get(*key) == other.0.get(*key))
    }

    /// As the start of a file would, while the rest is still being written.
    pub(crate) fn lacks_keys_of(&self, other: &Self) -> bool {
        other.0.keys().any(|key| !self.0.contains_key(key))
    }

    /// It is no error, since a reload may bring the rule, and messages from Kafka have labels.
    pub(crate) fn warn_of_idle_routes(&self) {
        let labels = |section| {
            self.0
                .iter()
                .filter(move |(key, _)| key.starts_with(section) && key.ends_with("].label"))
        };
        for (key, _) in
            labels("sinks").filter(|(_, it)| labels(TRANSFORMS).all(|(_, given)| given != *it))
        {
            tracing::warn!("no rule gives the label that {key} names");
        }
    }

    /// Fails for a config that is wrong, or that differs from this in more than a reload can change.
    pub(crate) fn edited(&self, path: &Path, text: &str) -> Result<Self> {
        let edited = Config::parse(path, text)?.settings;
        let is_fixed =
            |key: &&String| !key.starts_with(TRANSFORMS) && !TABLE_FILTER.contains(&&***key);
        let mut keys = self.0.keys().chain(edited.0.keys()).filter(is_fixed);
        match keys.find(|key| self.0.get(*key) != edited.0.get(*key)) {
            Some(key) => Err(Error::fatal(format!("{key} can change only with a restart"))
                .with_hint(
                    "a reload takes [[transforms]], source.tables and source.exclude_tables",
                )),
            None => Ok(edited),
        }
    }
}

pub(crate) async fn reload(
    reloader: &Reloader,
    path: &Path,
    text: &str,
    with_source: bool,
) -> Result<()> {
    let document = Document::parse(path, text)?;
    let transforms = transforms::read(&document.root())?;
    let source = with_source.then(|| Source::read(&document.root()));
    match source.transpose()? {
        Some(Source::MySql(source)) => reloader.reload_with_source(source, transforms).await,
        Some(Source::Postgres(source)) => reloader.reload_with_source(source, transforms).await,
        None => reloader.reload(transforms).await,
    }
}
