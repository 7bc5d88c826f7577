//! Which pipeline may write to a mirror.
//!
//! A pipeline deletes the rows that its source lacks, and its versions outrank those of any that
//! started earlier. So a second writer would silently undo the first one's work, and each mirror
//! records its owner. A name is not enough, since a config is often copied for another database.

use std::fmt;

use cdc_core::{AdminContext, Error, Result, SinkContext, TableSchema};
use serde::{Deserialize, Serialize};

/// Its consumers share their mirrors, whatever their names.
const SHARED_SOURCE: &str = "Kafka or another shared log";

/// It is stored with the mirror. A part that is unknown matches any other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Owner {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pipeline: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    source_id: Option<String>,
}

impl Owner {
    /// Ask each time, since a spool can deliver before the source has connected.
    pub(crate) fn of_sink(cx: &SinkContext) -> Self {
        match cx.can_snapshot() {
            true => Self::new(cx.pipeline(), cx.source_id()),
            false => Self { pipeline: None, source_id: Some(SHARED_SOURCE.into()) },
        }
    }

    /// In a mirror of shards, Kafka's consumers go by the name of their group.
    pub(super) fn of_shard(cx: &SinkContext) -> Self {
        match cx.can_snapshot() {
            true => Self::of_sink(cx),
            false => Self { pipeline: cx.source_id().map(String::from), ..Self::of_sink(cx) },
        }
    }

    pub(crate) fn of_admin(cx: &AdminContext) -> Self {
        Self::new(cx.pipeline(), cx.source_id())
    }

    fn new(pipeline: &str, source_id: Option<&str>) -> Self {
        Self { pipeline: Some(pipeline.into()), source_id: source_id.map(String::from) }
    }

    pub(crate) fn matches(&self, other: &Self) -> bool {
        let agree = |a: &Option<String>, b: &Option<String>| a.is_none() || b.is_none() || a == b;
        agree(&self.pipeline, &other.pipeline) && agree(&self.source_id, &other.source_id)
    }

    pub(super) fn has_name_of(&self, other: &Self) -> bool {
        self.pipeline == other.pipeline
    }

    /// Whether it is another pipeline of the same database. Kafka's groups may read different ones.
    pub(super) fn is_rival_of(&self, other: &Self) -> bool {
        let is_known = self.source_id.as_ref().is_some_and(|it| it != SHARED_SOURCE);
        is_known && self.source_id == other.source_id && !self.has_name_of(other)
    }

    /// Two servers often have tables of the same names.
    pub(super) fn origin_of(&self, table: &TableSchema) -> Result<String> {
        let name = self.pipeline.as_ref().ok_or_else(unidentified)?;
        Ok(format!("{name}/{}", table.full_name()))
    }

    /// Fails for now if it is too early to tell whether `writer` is this owner.
    pub(crate) fn await_source(&self, writer: &Self) -> Result<()> {
        match self.source_id.is_some() && writer.source_id.is_none() && self.matches(writer) {
            true => Err(unidentified()),
            false => Ok(()),
        }
    }

    /// What to store in place of an owner that [matches](Self::matches).
    pub(crate) fn or(self, stored: &Self) -> Self {
        Self {
            pipeline: self.pipeline.or_else(|| stored.pipeline.clone()),
            source_id: self.source_id.or_else(|| stored.source_id.clone()),
        }
    }

    /// Fails unless `writer` is this owner. `setting` is the one that chooses another mirror.
    pub(crate) fn admit(
        &self,
        writer: &Self,
        mirror: impl fmt::Display,
        setting: &str,
    ) -> Result<()> {
        if self.matches(writer) {
            return Ok(());
        }
        Err(Error::fatal(format!("{mirror} belongs to {self}, and this is {writer}")).with_hint(
            format!(
                "give one of the two another {setting}; or, if the other \
                 has stopped for good, set `adopt = true` to replace its rows"
            ),
        ))
    }
}

fn unidentified() -> Error {
    Error::transient("the source has yet to say which server it reads")
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pipeline {
            Some(name) => write!(f, "the pipeline {name}")?,
            None => f.write_str("a pipeline")?,
        }
        self.source_id.iter().try_for_each(|source| write!(f, " from {source}"))
    }
}
