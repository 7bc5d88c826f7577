//! The `[source]` section. The URL's scheme picks the source.

mod database;
mod kafka;
mod mysql;
mod postgres;

use cdc_core::{Error, PipelineBuilder, Result, Source};
use serde::Deserialize;
use toml::Table;

pub use self::{
    database::{DatabaseConfig, Parallelism, SnapshotWhen},
    kafka::{KafkaSourceConfig, SchemaConfig, StartFrom},
    mysql::{BinlogPosition, MySqlConfig},
    postgres::PostgresConfig,
};
use crate::{
    de::ValueReader,
    error::{AtKey, KeyError, KeyResult, Step},
    folder::Folder,
};

/// The source's keys.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum SourceConfig {
    /// For `mysql://` and `mariadb://`.
    MySql(DatabaseConfig<MySqlConfig>),
    /// For `postgres://` and `postgresql://`.
    Postgres(DatabaseConfig<PostgresConfig>),
    /// For `kafka://`.
    Kafka(KafkaSourceConfig),
}

/// The kinds of source.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SourceKind {
    /// MySQL or MariaDB.
    MySql,
    /// Postgres.
    Postgres,
    /// Kafka.
    Kafka,
}

impl SourceKind {
    const ALL: [Self; 3] = [Self::MySql, Self::Postgres, Self::Kafka];

    /// The kind that a URL's scheme stands for.
    pub fn of_url(url: &str) -> Result<Self> {
        let url = url.trim().to_ascii_lowercase();
        // The source itself says how to rewrite a JDBC URL.
        match url.trim_start_matches("jdbc:").split_once(':').unwrap_or_default().0 {
            "mysql" | "mariadb" => Ok(Self::MySql),
            "postgres" | "postgresql" => Ok(Self::Postgres),
            "kafka" => Ok(Self::Kafka),
            _ => Err(Error::fatal("the URL does not start with mysql://, postgres:// or kafka://")),
        }
    }

    fn read(self, table: Table) -> KeyResult<SourceConfig> {
        let reader = ValueReader::new(table);
        match self {
            Self::MySql => Deserialize::deserialize(reader).map(SourceConfig::MySql),
            Self::Postgres => Deserialize::deserialize(reader).map(SourceConfig::Postgres),
            Self::Kafka => Deserialize::deserialize(reader).map(SourceConfig::Kafka),
        }
    }
}

impl SourceConfig {
    pub(crate) fn from_table(table: Table) -> KeyResult<Self> {
        let Some(url) = table.get("url") else { return Err(explain_missing_url(&table)) };
        let url = String::deserialize(ValueReader::new(url.clone())).at("url")?;
        SourceKind::of_url(&url).at("url")?.read(table)
    }

    pub(crate) fn build(&self, folder: &Folder, has_views: bool) -> KeyResult<Box<dyn Source>> {
        Ok(match self {
            Self::MySql(config) => Box::new(config.build(folder, has_views)?),
            Self::Postgres(config) => Box::new(config.build(folder, has_views)?),
            Self::Kafka(config) => Box::new(config.build(folder)?),
        })
    }

    pub(crate) fn configure_snapshots(&self, pipeline: PipelineBuilder) -> PipelineBuilder {
        match self {
            Self::MySql(config) => config.configure_snapshots(pipeline),
            Self::Postgres(config) => config.configure_snapshots(pipeline),
            Self::Kafka(_) => pipeline,
        }
    }
}

/// The key may be misspelt, so this is the error of the kind of source that reads furthest.
fn explain_missing_url(table: &Table) -> KeyError {
    let progress = |error: &KeyError| match error.path.first() {
        Some(Step::Key(key)) => table.keys().take_while(|it| *it != key).count(),
        _ => 0,
    };
    let errors = SourceKind::ALL.into_iter().filter_map(|kind| kind.read(table.clone()).err());
    errors.rev().max_by_key(progress).unwrap_or_else(|| KeyError::missing("url"))
}
