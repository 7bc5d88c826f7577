use cdc_sinks::{ClickHouseSink, ClickHouseTable, UnfitValues};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    error::{AtKey, KeyResult, build_each},
    registry::Context,
    value::{Entries, Interval, Secret, Timeout},
};

/// The keys of a sink of the type `clickhouse`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ClickHouseConfig {
    /// The server's HTTP interface, and the account.
    pub url: Secret,
    /// The cluster that DDL is sent to.
    pub cluster: Option<String>,
    /// What follows a mirror's name in that of its view.
    pub view_suffix: Option<String>,
    /// The zone of the time columns.
    pub time_zone: Option<String>,
    /// What becomes of a value that its column cannot hold.
    pub unfit_values: Option<UnfitValuesPolicy>,
    /// Whether the mirror keeps what the source drops.
    pub keep_dropped: Option<bool>,
    /// Whether it takes over what another pipeline or another tool has filled.
    pub adopt: Option<bool>,
    /// How long changes are gathered for one insert.
    pub flush_interval: Option<Interval>,
    /// How long a request may take.
    pub timeout: Option<Timeout>,
    /// Overrides for some tables.
    #[serde(default)]
    pub tables: Vec<ClickHouseTableConfig>,
}

/// What becomes of a value that its column cannot hold.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum UnfitValuesPolicy {
    /// It is kept as text, in a column beside its own.
    Keep,
    /// It is an error.
    Stop,
    /// It becomes null.
    Null,
    /// It becomes the nearest value that fits.
    Nearest,
}

/// A ClickHouse sink's `[[sinks.tables]]` section.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ClickHouseTableConfig {
    /// The key `match`: the tables that it is for.
    #[serde(rename = "match")]
    pub pattern: String,
    /// A template of the database's name.
    pub database: Option<String>,
    /// A template of the table's name.
    pub name: Option<String>,
    /// The column that parts the tables which share a mirror.
    pub origin_column: Option<String>,
    /// The sorting key.
    pub order_by: Option<Vec<String>>,
    /// The partition key.
    pub partition_by: Option<String>,
    /// The table's engine.
    pub engine: Option<String>,
    /// Names in ClickHouse, by the source's column.
    #[serde(default)]
    pub column_names: Entries<String>,
    /// Types in ClickHouse, by the source's column.
    #[serde(default)]
    pub column_types: Entries<String>,
}

impl ClickHouseConfig {
    pub(super) fn build(&self, cx: &Context<'_>) -> KeyResult<ClickHouseSink> {
        let mut sink = cx.log_in(
            ClickHouseSink::new(&cx.folder.url(&self.url)).at("url")?,
            ClickHouseSink::credentials,
        );
        if let Some(name) = &self.cluster {
            sink = sink.cluster(name);
        }
        if let Some(suffix) = &self.view_suffix {
            sink = sink.view_suffix(suffix).at("view_suffix")?;
        }
        if let Some(name) = &self.time_zone {
            sink = sink.time_zone(name).at("time_zone")?;
        }
        if let Some(policy) = self.unfit_values {
            sink = sink.unfit_values(match policy {
                UnfitValuesPolicy::Keep => UnfitValues::Keep,
                UnfitValuesPolicy::Stop => UnfitValues::Stop,
                UnfitValuesPolicy::Null => UnfitValues::Null,
                UnfitValuesPolicy::Nearest => UnfitValues::Nearest,
            });
        }
        if let Some(keeps) = self.keep_dropped {
            sink = sink.keep_dropped(keeps);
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
        let tables = build_each("tables", &self.tables, ClickHouseTableConfig::build)?;
        Ok(tables.into_iter().fold(sink, ClickHouseSink::table))
    }
}

impl ClickHouseTableConfig {
    fn build(&self) -> KeyResult<ClickHouseTable> {
        let mut table = ClickHouseTable::matching(&self.pattern).at("match")?;
        if let Some(template) = &self.database {
            table = table.database(template).at("database")?;
        }
        if let Some(template) = &self.name {
            table = table.name(template).at("name")?;
        }
        if let Some(name) = &self.origin_column {
            table = table.origin_column(name).at("origin_column")?;
        }
        if let Some(expressions) = &self.order_by {
            table = table.order_by(expressions);
        }
        if let Some(expression) = &self.partition_by {
            table = table.partition_by(expression);
        }
        if let Some(engine) = &self.engine {
            table = table.engine(engine).at("engine")?;
        }
        for (column, name) in &self.column_names.0 {
            table = table.column_name(column, name);
        }
        for (column, name) in &self.column_types.0 {
            table = table.column_type(column, name).at(&**column).at("column_types")?;
        }
        Ok(table)
    }
}
