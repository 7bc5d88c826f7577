use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Error, Result, snapshot::Progress, transform::Shapes};

const FORMAT: u32 = 1;

/// A place in a source's log, between two transactions, with the schemas that are valid there.
///
/// The cursor and the schemas are text that only the source understands. It puts a format version
/// in both, since they are stored.
#[derive(Clone)]
pub struct Position {
    cursor: Arc<str>,
    summary: Arc<str>,
    schemas: Arc<Schemas>,
    shares_schemas: bool,
    pub(crate) is_awaited: bool,
}

pub(crate) struct Schemas {
    pub(crate) id: String,
    pub(crate) text: String,
}

impl Schemas {
    pub(crate) fn new(text: String) -> Arc<Self> {
        Arc::new(Self { id: digest(&text), text })
    }
}

pub(crate) fn digest(text: &str) -> String {
    Sha256::digest(text)[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Position {
    /// A position with new schemas. `summary` is the cursor for people to read.
    pub fn new(cursor: &str, summary: &str, schemas: String) -> Self {
        Self {
            cursor: cursor.into(),
            summary: summary.into(),
            schemas: Schemas::new(schemas),
            shares_schemas: false,
            is_awaited: false,
        }
    }

    /// A later position with the same schemas, which are shared and not stored again.
    #[must_use]
    pub fn moved_to(&self, cursor: &str, summary: &str) -> Self {
        Self {
            cursor: cursor.into(),
            summary: summary.into(),
            schemas: self.schemas.clone(),
            shares_schemas: true,
            is_awaited: false,
        }
    }

    /// Has the sinks flushed here whatever their policies, for a source that cannot go on until the
    /// position is [durable](crate::SourceContext::durable).
    #[must_use]
    pub fn awaited(self) -> Self {
        Self { is_awaited: true, ..self }
    }

    /// Where the source resumes.
    pub fn cursor(&self) -> &str {
        &self.cursor
    }

    /// The source's record of its tables at this position.
    pub fn schemas(&self) -> &str {
        &self.schemas.text
    }

    /// It changes when the schemas do.
    pub fn schemas_id(&self) -> &str {
        &self.schemas.id
    }

    /// The memory that queueing it retains, beyond what earlier positions do.
    pub(crate) fn memory_bytes(&self) -> usize {
        self.cursor.len()
            + self.summary.len()
            + if self.shares_schemas { 0 } else { self.schemas.text.len() }
    }
}

impl PartialEq for Position {
    fn eq(&self, other: &Self) -> bool {
        self.cursor == other.cursor && self.schemas.id == other.schemas.id
    }
}

impl fmt::Debug for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)
    }
}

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
    pub(crate) snapshots: Arc<Progress>,
    pub(crate) shapes: Arc<Shapes>,
}

#[derive(Serialize, Deserialize)]
struct State {
    format: u32,
    summary: String,
    cursor: String,
    schemas_id: String,
    versions_end: u64,
    #[serde(default)]
    snapshots: Arc<Progress>,
    /// How much of the schemas is about the transforms' output. The rest is the source's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shapes_bytes: Option<usize>,
}

impl State {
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
        if format != FORMAT {
            let message =
                format!("the checkpoint has format {format}, and this release reads {FORMAT}");
            return Err(
                Error::fatal(message).with_hint("run the release that wrote it, or a later one")
            );
        }
        serde_json::from_str(text).map_err(damaged)
    }
}

impl Checkpoint {
    /// One that is only a position, for a sink that drives another, and for tests.
    pub fn at(position: Position) -> Self {
        Self { position, versions_end: 0, snapshots: Arc::default(), shapes: Arc::default() }
    }

    /// Puts a stored checkpoint back together, and fails unless the two parts belong together.
    pub fn restore(state: &str, schemas: String) -> Result<Self> {
        let state = State::parse(state)?;
        let mut position = Position::new(&state.cursor, &state.summary, schemas);
        if position.schemas.id != state.schemas_id {
            return Err(Error::fatal(
                "the stored schemas are damaged, or belong to another checkpoint",
            ));
        }
        let mut shapes = Shapes::default();
        if let Some(length) = state.shapes_bytes {
            let of_source;
            (shapes, of_source) = Shapes::restore(position.schemas, length)?;
            position.schemas = Schemas::new(of_source);
        }
        let State { versions_end, snapshots, .. } = state;
        Ok(Self { position, versions_end, snapshots, shapes: shapes.into() })
    }

    /// The id of the schemas that a stored state refers to.
    pub(crate) fn schemas_id_in(state: &str) -> Result<String> {
        Ok(State::parse(state)?.schemas_id)
    }

    /// The position, for people to read.
    pub fn summary(&self) -> &str {
        &self.position.summary
    }

    /// The part to store on every save: one line of versioned text.
    pub fn state(&self) -> String {
        let state = State {
            format: FORMAT,
            summary: self.summary().into(),
            cursor: self.position.cursor().into(),
            schemas_id: self.schemas_id().into(),
            versions_end: self.versions_end,
            snapshots: self.snapshots.clone(),
            shapes_bytes: self.shapes.stored().map(|(_, length)| length),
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

    fn stored_schemas(&self) -> &Schemas {
        self.shapes.stored().map_or(&self.position.schemas, |(schemas, _)| schemas)
    }
}
