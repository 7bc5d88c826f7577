use cdc_postgres::PostgresSource;
use schemars::JsonSchema;
use serde::Deserialize;

use super::DatabaseConfig;
use crate::{
    error::{AtKey, KeyResult},
    registry::Context,
    value::{Pattern, texts},
};

/// The keys that only a Postgres source has.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct PostgresConfig {
    /// An existing slot to read.
    pub slot: Option<String>,
    /// An existing publication to read.
    pub publication: Option<String>,
    /// The tables with no replica identity whose inserts are all that is needed.
    pub insert_only_tables: Option<Vec<Pattern>>,
    /// The prefixes of the logical messages to deliver, in which `*` is any text.
    #[serde(default)]
    pub messages: Vec<String>,
}

impl DatabaseConfig<PostgresConfig> {
    pub(super) fn build(&self, cx: &Context<'_>, has_views: bool) -> KeyResult<PostgresSource> {
        let mut source = cx
            .log_in(
                PostgresSource::new(&cx.folder.url(&self.url)).at("url")?,
                PostgresSource::credentials,
            )
            .messages(&self.specific.messages)
            .exclude_tables(texts(&self.exclude_tables))
            .replace_invalid_text(self.replace_invalid_text);
        if let Some(tables) =
            self.captured_tables(has_views || !self.specific.messages.is_empty())?
        {
            source = source.tables(tables);
        }
        if let Some(timeout) = &self.read_timeout {
            source = source.read_timeout(timeout.0);
        }
        if let Some(name) = &self.specific.slot {
            source = source.slot(name.trim());
        }
        if let Some(name) = &self.specific.publication {
            source = source.publication(name.trim());
        }
        if let Some(patterns) = &self.specific.insert_only_tables {
            source = source.insert_only_tables(texts(patterns));
        }
        Ok(source)
    }
}
