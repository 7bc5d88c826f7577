use std::{fmt, sync::Arc};

use sha2::{Digest, Sha256};

/// A place in a source's log, between two transactions, with the schemas that are valid there.
///
/// The cursor and the schemas are text that only the source understands. It puts a format version
/// in both, since they are stored.
#[derive(Clone)]
pub struct Position {
    cursor: Arc<str>,
    pub(super) summary: Arc<str>,
    pub(super) schemas: Arc<SchemasText>,
    shares_schemas: bool,
    pub(crate) is_awaited: bool,
}

pub(crate) struct SchemasText {
    pub(crate) id: String,
    pub(crate) text: String,
}

impl SchemasText {
    pub(crate) fn new(text: String) -> Arc<Self> {
        Arc::new(Self { id: digest(&text), text })
    }
}

pub(crate) fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..16])
}

impl Position {
    /// A position with new schemas. `summary` is the cursor for people to read.
    pub fn new(cursor: &str, summary: &str, schemas: String) -> Self {
        Self {
            cursor: cursor.into(),
            summary: summary.into(),
            schemas: SchemasText::new(schemas),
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
