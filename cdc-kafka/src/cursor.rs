//! How far each partition has been read, as a position and as a group's committed offset.

use std::{collections::BTreeMap, fmt::Write, sync::Arc};

use cdc_core::{Position, Result, source::CursorFormat};
use serde::{Deserialize, Serialize};

use crate::topics::Topics;

const FORMAT: CursorFormat = CursorFormat { source: "Kafka", version: 2 };
/// How the metadata of a committed offset starts.
pub(crate) const METADATA: &str = "cdc v1 ";
const SUMMARISED_PARTITIONS: usize = 8;

/// A topic, and the number of one of its partitions.
pub(crate) type Partition = (Arc<str>, i32);

/// How far one partition has been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Mark {
    /// The offset of the next message to read.
    pub(crate) offset: i64,
    /// [`before`] or [`after`] of the producer's version, or 0 if the messages have no versions.
    pub(crate) progress: u64,
}

/// The progress of a partition whose next event has this version.
pub(crate) fn before(version: u64) -> u64 {
    2 * version
}

pub(crate) fn after(version: u64) -> u64 {
    2 * version + 1
}

impl Mark {
    /// Another client's metadata says nothing about progress.
    pub(crate) fn committed(offset: i64, metadata: &str) -> Self {
        let progress = metadata.strip_prefix(METADATA).and_then(|number| number.parse().ok());
        Self { offset, progress: progress.unwrap_or(0) }
    }

    pub(crate) fn metadata(&self) -> String {
        format!("{METADATA}{}", self.progress)
    }
}

pub(crate) type Marks = BTreeMap<Partition, Mark>;

#[derive(Serialize, Deserialize)]
struct Cursor<Name, List, Map> {
    group: Name,
    partitions: List,
    #[serde(default)]
    topics: Map,
}

/// A position at these marks, with the schemas of `earlier`.
pub(crate) fn position(
    group: &str,
    marks: &Marks,
    topics: &Topics,
    earlier: &Position,
) -> Result<Position> {
    let partitions: Vec<_> = marks.iter().collect();
    let mut summary = format!("group {group}");
    for ((topic, number), mark) in marks.iter().take(SUMMARISED_PARTITIONS) {
        let _ = write!(summary, ", {topic}[{number}] at {}", mark.offset);
    }
    if marks.len() > SUMMARISED_PARTITIONS {
        summary.push_str(", …");
    }
    Ok(earlier.moved_to(&FORMAT.write(&Cursor { group, partitions, topics })?, &summary))
}

/// The marks, and their topics as they were first seen. Another group's position has none.
pub(crate) fn read(group: &str, position: &Position) -> Result<(Marks, Topics)> {
    let cursor: Cursor<String, Vec<(Partition, Mark)>, Topics> = FORMAT.read(position.cursor())?;
    Ok(match cursor.group == group {
        true => (cursor.partitions.into_iter().collect(), cursor.topics),
        false => Default::default(),
    })
}
