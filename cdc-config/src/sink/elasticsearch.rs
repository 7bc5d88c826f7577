use cdc_sinks::{ElasticsearchSink, ElasticsearchTable};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    credentials::AwsConfig,
    error::{AtKey, KeyResult, build_each},
    registry::Context,
    value::{Entries, Interval, Json, Positive, Secret, Timeout},
};

/// The keys of a sink of the type `elasticsearch`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ElasticsearchConfig {
    /// The server and the account.
    pub url: Secret,
    /// An encoded API key, in place of an account.
    pub api_key: Option<Secret>,
    /// For Amazon's OpenSearch: sign each request.
    pub sigv4: Option<SigV4Config>,
    /// Whether it takes over what another pipeline or another tool has filled.
    pub adopt: Option<bool>,
    /// How many requests are sent at once.
    pub concurrency: Option<Positive>,
    /// How long changes are gathered for one request.
    pub flush_interval: Option<Interval>,
    /// How long a request may take.
    pub timeout: Option<Timeout>,
    /// Overrides for some tables.
    #[serde(default)]
    pub tables: Vec<ElasticsearchTableConfig>,
}

/// How requests to Amazon's OpenSearch are signed.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SigV4Config {
    /// The default is `es`. Serverless has `aoss`.
    pub service: Option<String>,
    /// The region and the keys.
    #[serde(rename = "..")]
    pub aws: AwsConfig,
}

/// An Elasticsearch sink's `[[sinks.tables]]` section.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ElasticsearchTableConfig {
    /// The key `match`: the tables that it is for.
    #[serde(rename = "match")]
    pub pattern: String,
    /// A template of the index's name.
    pub index: Option<String>,
    /// The field that parts the tables which share an index.
    pub origin_column: Option<String>,
    /// Mappings, by the source's column.
    #[serde(default)]
    pub mappings: Entries<Json>,
    /// The index's settings.
    pub settings: Option<Json>,
}

impl ElasticsearchConfig {
    pub(super) fn build(&self, cx: &Context<'_>) -> KeyResult<ElasticsearchSink> {
        let mut sink = cx.log_in(
            ElasticsearchSink::new(&cx.folder.url(&self.url)).at("url")?,
            ElasticsearchSink::credentials,
        );
        if let Some(key) = &self.api_key {
            sink = sink.api_key(key).at("api_key")?;
        }
        if let Some(SigV4Config { service, aws }) = &self.sigv4 {
            sink = aws.sign(sink, service.as_deref().unwrap_or("es")).at("sigv4")?;
        }
        if let Some(requests) = &self.concurrency {
            sink = sink.concurrency(requests.0 as usize).at("concurrency")?;
        }
        if let Some(adopts) = self.adopt {
            sink = sink.adopt(adopts);
        }
        if let Some(interval) = &self.flush_interval {
            sink = sink.flush_interval(interval.0);
        }
        if let Some(timeout) = &self.timeout {
            sink = sink.timeout(timeout.0);
        }
        let tables = build_each("tables", &self.tables, ElasticsearchTableConfig::build)?;
        Ok(tables.into_iter().fold(sink, ElasticsearchSink::table))
    }
}

impl ElasticsearchTableConfig {
    fn build(&self) -> KeyResult<ElasticsearchTable> {
        let mut table = ElasticsearchTable::matching(&self.pattern).at("match")?;
        if let Some(template) = &self.index {
            table = table.index(template).at("index")?;
        }
        if let Some(name) = &self.origin_column {
            table = table.origin_column(name).at("origin_column")?;
        }
        for (column, mapping) in &self.mappings.0 {
            table = table.mapping(column, &mapping.0).at(&**column).at("mappings")?;
        }
        if let Some(settings) = &self.settings {
            table = table.settings(&settings.0).at("settings")?;
        }
        Ok(table)
    }
}
