//! The argument that is a source's URL, for the commands that need no config.

use cdc_config::source::SourceKind;
use cdc_core::{Error, PipelineBuilder, Result};
use cdc_mysql::MySqlSource;
use cdc_postgres::PostgresSource;

#[derive(Clone)]
pub(crate) enum UrlSource {
    MySql(MySqlSource),
    Postgres(PostgresSource),
}

impl UrlSource {
    pub(crate) fn parse(url: &str) -> Result<Self> {
        match SourceKind::of_url(url)? {
            SourceKind::MySql => MySqlSource::new(url).map(Self::MySql),
            SourceKind::Postgres => PostgresSource::new(url).map(Self::Postgres),
            SourceKind::Kafka => {
                Err(Error::fatal("a Kafka source needs a config file, for its topics"))
            }
        }
    }

    pub(crate) fn tables(self, patterns: Vec<String>) -> Self {
        match self {
            Self::MySql(source) => Self::MySql(source.tables(patterns)),
            Self::Postgres(source) => Self::Postgres(source.tables(patterns)),
        }
    }

    pub(crate) fn add_to(self, pipeline: PipelineBuilder) -> PipelineBuilder {
        match self {
            Self::MySql(source) => pipeline.source(source),
            Self::Postgres(source) => pipeline.source(source),
        }
    }
}
