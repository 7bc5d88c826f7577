use cdc_sinks::PostgresSink;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    error::{AtKey, KeyResult},
    registry::Context,
    value::{Interval, Secret},
};

/// The keys of a sink of the type `postgres`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct PostgresSinkConfig {
    /// The server, the account and the database.
    pub url: Secret,
    /// Whether it commits the checkpoint with the rows. By default it does as the only sink, with no `[offsets]`.
    pub exactly_once: Option<bool>,
    /// Whether it takes over what another pipeline or another tool has filled.
    #[serde(default)]
    pub adopt: bool,
    /// How long changes are gathered for one transaction.
    pub flush_interval: Option<Interval>,
    /// How long an owner may be silent before a standby takes over.
    pub takeover_after: Option<Interval>,
}

impl PostgresSinkConfig {
    pub(super) fn build(&self, cx: &Context<'_>) -> KeyResult<PostgresSink> {
        let sink = PostgresSink::new(&cx.folder.url(&self.url)).at("url")?;
        let mut sink = cx.log_in(sink, PostgresSink::credentials);
        if let Some(interval) = &self.flush_interval {
            sink = sink.flush_interval(interval.0);
        }
        if let Some(time) = &self.takeover_after {
            sink = sink.takeover_after(time.0).at("takeover_after")?;
        }
        Ok(sink.adopt(self.adopt))
    }
}
