//! What is stored so that a pipeline can resume.

mod delivered;
mod downtime;
mod position;
mod progress;
mod sinks;

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

pub(crate) use self::{
    delivered::{DeliveredColumn, DeliveredSchemas, DeliveredTable, DeliveredTables},
    position::{SchemasText, digest},
    progress::{KeyRange, SnapshotProgress},
    sinks::{BacklogRecord, SavedBacklogs, SinkRecord, SinkRenames, SinkSet, match_sinks},
};
pub use self::{downtime::Downtime, position::Position};
use crate::error::{Error, Result};

/// Format 2 adds the time, the source's id, the sinks, and what is recorded for some of them only.
const FORMAT: u32 = 2;

/// Everything that a pipeline needs in order to resume.
///
/// A store keeps two texts: the [`state`](Self::state), which is small outside a snapshot and changes with every
/// save, and the [`schemas`](Self::schemas), which can be megabytes and need writing only when
/// their [`schemas_id`](Self::schemas_id) changes.
#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    pub(crate) position: Position,
    /// No change has been, or will be, given this version or a higher one under this checkpoint.
    pub(crate) versions_end: u64,
    pub(crate) snapshots: Arc<SnapshotProgress>,
    pub(crate) delivered: Arc<DeliveredSchemas>,
    /// They are filled in when it is saved. Format 1 has none.
    pub(crate) sinks: Option<Arc<[SinkRecord]>>,
    /// What the source [said that it is](crate::SourceContext::identify) when it was first read.
    pub(crate) source_id: Option<Arc<str>>,
    /// In Unix microseconds. It has none if a sink stores it with the data.
    pub(crate) saved_at: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct StoredState {
    format: u32,
    summary: String,
    cursor: String,
    schemas_id: String,
    versions_end: u64,
    #[serde(default)]
    snapshots: Arc<SnapshotProgress>,
    /// How much of the schemas is about the transforms' output. The rest is the source's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shapes_bytes: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sinks: Option<Arc<[SinkRecord]>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    source_id: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    saved_at: Option<u64>,
}

impl StoredState {
    fn parse(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let damaged = |cause| {
            Error::fatal(cause)
                .context("the checkpoint is damaged")
                .with_hint("restore it, or run `cdc remove` to start afresh")
        };
        let Header { format } = serde_json::from_str(text).map_err(damaged)?;
        if !(1..=FORMAT).contains(&format) {
            let message =
                format!("the checkpoint has format {format}, and this release reads {FORMAT}");
            return Err(
                Error::fatal(message).with_hint("run the release that wrote it, or a later one")
            );
        }
        serde_json::from_str(text).map_err(damaged)
    }
}

/// Both of its parts as one text, which `parse` reads back.
impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.state(), self.schemas())
    }
}

impl FromStr for Checkpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (state, schemas) = text.split_once('\n').unwrap_or((text, ""));
        Self::restore(state, schemas.into())
    }
}

impl Checkpoint {
    /// One that is only a position, for a sink that drives another, and for tests.
    pub fn at(position: Position) -> Self {
        Self {
            position,
            versions_end: 0,
            snapshots: Arc::default(),
            delivered: Arc::default(),
            sinks: None,
            source_id: None,
            saved_at: None,
        }
    }

    /// Puts a stored checkpoint back together, and fails unless the two parts belong together.
    pub fn restore(state: &str, schemas: String) -> Result<Self> {
        let state = StoredState::parse(state)?;
        let mut position = Position::new(&state.cursor, &state.summary, schemas);
        if position.schemas.id != state.schemas_id {
            return Err(Error::fatal(
                "the stored schemas are damaged, or belong to another checkpoint",
            ));
        }
        let mut delivered = DeliveredSchemas::default();
        if let Some(length) = state.shapes_bytes {
            let of_source;
            (delivered, of_source) = DeliveredSchemas::restore(position.schemas, length)?;
            position.schemas = SchemasText::new(of_source);
        }
        let StoredState { versions_end, snapshots, sinks, source_id, saved_at, .. } = state;
        Ok(Self {
            position,
            versions_end,
            snapshots,
            delivered: delivered.into(),
            sinks,
            source_id,
            saved_at,
        })
    }

    /// The id of the schemas that a stored state refers to.
    pub(crate) fn schemas_id_in(state: &str) -> Result<String> {
        Ok(StoredState::parse(state)?.schemas_id)
    }

    /// The position, for people to read.
    pub fn summary(&self) -> &str {
        &self.position.summary
    }

    /// The part to store on every save: one line of versioned text.
    pub fn state(&self) -> String {
        let state = StoredState {
            format: FORMAT,
            summary: self.summary().into(),
            cursor: self.position.cursor().into(),
            schemas_id: self.schemas_id().into(),
            versions_end: self.versions_end,
            snapshots: self.snapshots.clone(),
            shapes_bytes: self.delivered.stored().map(|(_, length)| length),
            sinks: self.sinks.clone(),
            source_id: self.source_id.clone(),
            saved_at: self.saved_at,
        };
        serde_json::to_string(&state).expect("strings and integers serialize")
    }

    /// 32 hexadecimal digits that change when the schemas do.
    pub fn schemas_id(&self) -> &str {
        &self.stored_schemas().id
    }

    /// The part to store when its id changes.
    pub fn schemas(&self) -> &str {
        &self.stored_schemas().text
    }

    /// The same under the names that the sinks have now.
    pub(crate) fn renamed(mut self, renames: &SinkRenames) -> Self {
        let mut saved = self.sinks.iter().flat_map(|sinks| sinks.iter());
        if saved.any(|old| renames.get(&old.name) != Some(&old.name)) {
            Arc::make_mut(&mut self.snapshots).rename_sinks(renames);
            self.delivered = self.delivered.renamed(renames, &self.position).into();
        }
        self
    }

    /// The same, as it is saved now.
    pub(crate) fn stamped(&self) -> Self {
        Self { saved_at: Some(downtime::unix_micros()), ..self.clone() }
    }

    pub(crate) fn has_pending_backlog(&self) -> bool {
        let mut sinks = self.sinks.iter().flat_map(|sinks| sinks.iter());
        sinks.any(|sink| sink.backlog.as_ref().is_some_and(|it| it.is_pending))
    }

    fn stored_schemas(&self) -> &SchemasText {
        self.delivered.stored().map_or(&self.position.schemas, |(schemas, _)| schemas)
    }
}
