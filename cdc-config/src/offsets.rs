//! The `[offsets]` section.

use std::{path::Path, time::Duration};

use cdc_core::{FileOffsetStore, PipelineBuilder, Result};
use cdc_mysql::MySqlOffsetStore;
use cdc_postgres::PostgresOffsetStore;
use cdc_sinks::ClickHouseOffsetStore;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    credentials::{CredentialsConfig, Provider},
    error::{AtKey, KeyError, KeyResult},
    registry::Context,
    value::{Interval, LocalPath, Secret},
};

const DEFAULT_FOLDER: &str = "state";

/// Where the checkpoint is kept, by the section's `type`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename = "tag:type=file", rename_all = "lowercase")]
#[schemars(extend("x-tag" = "type=file"))]
#[non_exhaustive]
pub enum OffsetsConfig {
    /// In a folder.
    File(FileStoreConfig),
    /// In ClickHouse.
    ClickHouse(DatabaseStoreConfig),
    /// In MySQL.
    MySql(DatabaseStoreConfig),
    /// In Postgres.
    Postgres(DatabaseStoreConfig),
    /// In the exactly-once sink.
    Sink,
}

/// The keys of the file store.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct FileStoreConfig {
    /// Its folder. The default is `state`.
    pub path: Option<LocalPath>,
}

/// The keys that the stores in a database share.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct DatabaseStoreConfig {
    /// The server and the account.
    pub url: Secret,
    /// Where the password comes from.
    #[serde(rename = "..credentials")]
    pub credentials: CredentialsConfig,
    /// How long an owner may be silent before a standby takes over.
    pub takeover_after: Option<Interval>,
}

impl Default for OffsetsConfig {
    fn default() -> Self {
        Self::File(FileStoreConfig::default())
    }
}

impl OffsetsConfig {
    /// For a pipeline that has no exactly-once sink.
    pub(crate) fn add_to(
        &self,
        pipeline: PipelineBuilder,
        cx: &Context<'_>,
    ) -> KeyResult<PipelineBuilder> {
        Ok(match self {
            Self::File(FileStoreConfig { path }) => {
                let path = path.as_ref().map_or(Path::new(DEFAULT_FOLDER), |path| &path.0);
                pipeline.offsets(FileOffsetStore::new(cx.path(path)))
            }
            Self::ClickHouse(store) => pipeline.offsets(store.build(
                cx,
                ClickHouseOffsetStore::new,
                ClickHouseOffsetStore::takeover_after,
                ClickHouseOffsetStore::credentials,
            )?),
            Self::MySql(store) => pipeline.offsets(store.build(
                cx,
                MySqlOffsetStore::new,
                MySqlOffsetStore::takeover_after,
                MySqlOffsetStore::credentials,
            )?),
            Self::Postgres(store) => pipeline.offsets(store.build(
                cx,
                PostgresOffsetStore::new,
                PostgresOffsetStore::takeover_after,
                PostgresOffsetStore::credentials,
            )?),
            Self::Sink => {
                return Err(KeyError::new("type", "no sink stores the checkpoint")
                    .with_hint("give one exactly_once = true"));
            }
        })
    }
}

impl DatabaseStoreConfig {
    fn build<S>(
        &self,
        cx: &Context<'_>,
        new: fn(&str) -> Result<S>,
        takeover_after: fn(S, Duration) -> Result<S>,
        credentials: fn(S, Provider) -> S,
    ) -> KeyResult<S> {
        let store = new(&cx.folder.url(&self.url)).at("url")?;
        let store = cx.with_credentials(&self.credentials, || Ok(cx.log_in(store, credentials)))?;
        match &self.takeover_after {
            Some(time) => takeover_after(store, time.0).at("takeover_after"),
            None => Ok(store),
        }
    }
}
