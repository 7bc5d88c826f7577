//! The `[source]` section. The URL's scheme picks the source.

mod database;
mod kafka;
mod mysql;
mod postgres;

use std::fmt;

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
    credentials::CredentialsConfig,
    de::{CREDENTIAL_KEYS, ValueReader},
    error::{AtKey, KeyError, KeyResult, Step},
    registry::Context,
    value::Secret,
};

const UNKNOWN_SCHEME: &str = "the URL does not start with mysql://, postgres:// or kafka://";

/// The source's keys.
#[derive(Clone, Debug, schemars::JsonSchema)]
#[schemars(untagged)]
#[non_exhaustive]
pub enum SourceConfig {
    /// For `mysql://` and `mariadb://`.
    MySql(DatabaseConfig<MySqlConfig>),
    /// For `postgres://` and `postgresql://`.
    Postgres(DatabaseConfig<PostgresConfig>),
    /// For `kafka://`.
    Kafka(KafkaSourceConfig),
    /// For a scheme of a [`Registry`](crate::Registry).
    #[schemars(skip)]
    Custom(CustomSourceConfig),
}

/// The keys of a source that is not built in.
#[derive(Clone)]
pub struct CustomSourceConfig {
    url: Secret,
    credentials: CredentialsConfig,
    keys: Table,
}

impl CustomSourceConfig {
    fn new(url: String, keys: Table) -> KeyResult<Self> {
        let (own, keys): (Table, _) =
            keys.into_iter().partition(|(key, _)| CREDENTIAL_KEYS.contains(&&**key));
        let credentials = CredentialsConfig::deserialize(ValueReader::new(own))?;
        Ok(Self { url: Secret(url), credentials, keys })
    }

    fn build(&self, cx: &Context<'_>) -> KeyResult<Box<dyn Source>> {
        let (scheme, _) = self.url.trim().split_once(':').unwrap_or_default();
        let mut known = cx.registry.sources.iter();
        let Some((_, factory)) = known.find(|(it, _)| it.eq_ignore_ascii_case(scheme)) else {
            let more: String =
                cx.registry.sources.keys().map(|it| format!(" or {it}://")).collect();
            return Err(KeyError::new("url", format!("{UNKNOWN_SCHEME}{more}")));
        };
        factory(self.keys.clone(), cx)
    }
}

/// A value may be a password.
impl fmt::Debug for CustomSourceConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomSourceConfig").finish_non_exhaustive()
    }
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
            _ => Err(Error::fatal(UNKNOWN_SCHEME)),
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
        match SourceKind::of_url(&url) {
            Ok(kind) => kind.read(table),
            Err(_) => CustomSourceConfig::new(url, table).map(Self::Custom),
        }
    }

    pub(crate) fn build(&self, cx: &Context<'_>, has_views: bool) -> KeyResult<Box<dyn Source>> {
        match self {
            Self::MySql(it) => {
                cx.with_credentials(&it.credentials, || Ok(Box::new(it.build(cx, has_views)?) as _))
            }
            Self::Postgres(it) => {
                cx.with_credentials(&it.credentials, || Ok(Box::new(it.build(cx, has_views)?) as _))
            }
            Self::Kafka(it) => {
                cx.with_credentials(&it.credentials, || Ok(Box::new(it.build(cx)?) as _))
            }
            Self::Custom(it) => cx.with_credentials(&it.credentials, || it.build(cx)),
        }
    }

    pub(crate) fn configure_snapshots(&self, pipeline: PipelineBuilder) -> PipelineBuilder {
        match self {
            Self::MySql(config) => config.configure_snapshots(pipeline),
            Self::Postgres(config) => config.configure_snapshots(pipeline),
            Self::Kafka(_) | Self::Custom(_) => pipeline,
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
