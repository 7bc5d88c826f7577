use cdc_core::{PipelineBuilder, SnapshotMode};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    credentials::CredentialsConfig,
    error::KeyResult,
    value::{Pattern, Positive, Secret, Timeout, non_empty_texts, parsed_value, texts},
};

/// The keys that MySQL and Postgres share, around those that `T` adds.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct DatabaseConfig<T> {
    /// The server and the account.
    pub url: Secret,
    /// Where the password comes from.
    #[serde(rename = "..credentials")]
    pub credentials: CredentialsConfig,
    /// The tables to capture.
    pub tables: Option<Vec<Pattern>>,
    /// The tables to leave out.
    #[serde(default)]
    pub exclude_tables: Vec<Pattern>,
    /// When existing rows are read.
    pub snapshot: Option<SnapshotWhen>,
    /// How many chunks are read at once.
    pub snapshot_parallelism: Option<Parallelism>,
    /// A limit on reading existing rows.
    pub snapshot_rows_per_second: Option<Positive>,
    /// Whether a table that loses a partition is read again for the sinks that are not mirrors.
    pub reread_after_partitions: Option<bool>,
    /// Whether a row that the log gives in part is read in its place.
    #[serde(default)]
    pub whole_rows: bool,
    /// How long the server may be silent before a reconnect.
    pub read_timeout: Option<Timeout>,
    /// Whether bytes that are no character become U+FFFD, instead of stopping the pipeline.
    #[serde(default)]
    pub replace_invalid_text: bool,
    /// The keys of this database alone.
    #[serde(rename = "..")]
    pub specific: T,
}

/// When existing rows are read. See [`SnapshotMode`].
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SnapshotWhen {
    /// When a table is first captured.
    Initial,
    /// Also when the log has been lost.
    WhenNeeded,
    /// Never unasked.
    Never,
}

parsed_value! {
    /// A number of chunks, from 1 to 64.
    Parallelism(usize),
    takes_unquoted: true,
    expected: "a number from 1 to 64",
    parse: |text| text.parse().ok().filter(|chunks| (1..=64).contains(chunks))
}

impl<T> DatabaseConfig<T> {
    /// A pipeline that has a view or messages needs no table besides.
    pub(super) fn captured_tables(&self, has_views: bool) -> KeyResult<Option<Vec<String>>> {
        match &self.tables {
            Some(patterns) if has_views => Ok(Some(texts(patterns))),
            Some(patterns) => non_empty_texts("tables", patterns).map(Some),
            None => Ok(None),
        }
    }

    pub(super) fn configure_snapshots(&self, mut pipeline: PipelineBuilder) -> PipelineBuilder {
        if let Some(when) = self.snapshot {
            pipeline = pipeline.snapshot_mode(match when {
                SnapshotWhen::Initial => SnapshotMode::Initial,
                SnapshotWhen::WhenNeeded => SnapshotMode::WhenNeeded,
                SnapshotWhen::Never => SnapshotMode::Never,
            });
        }
        if let Some(chunks) = &self.snapshot_parallelism {
            pipeline = pipeline.snapshot_parallelism(chunks.0);
        }
        if let Some(rows) = &self.snapshot_rows_per_second {
            pipeline = pipeline.snapshot_rows_per_second(rows.0);
        }
        if let Some(rereads) = self.reread_after_partitions {
            pipeline = pipeline.reread_after_partitions(rereads);
        }
        if self.whole_rows { pipeline.whole_rows() } else { pipeline }
    }
}
