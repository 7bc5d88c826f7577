//! What a checkpoint records of the sinks, so that a later run can tell which of its own are new.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::Downtime;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SinkRecord {
    pub(crate) name: String,
    /// A digest of where it writes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) destination: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) backlog: Option<BacklogRecord>,
    /// Those that the sink has yet to look into.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) downtimes: Vec<Downtime>,
}

/// See [`Opened::with_backlog`](crate::Opened::with_backlog).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BacklogRecord {
    pub(crate) location: String,
    pub(crate) is_pending: bool,
}

/// The backlogs at a checkpoint, as they bear on one sink.
#[derive(Clone, Debug, Default)]
pub(crate) struct SavedBacklogs {
    /// The checkpoint has a record of this sink.
    pub(crate) is_known: bool,
    pub(crate) own: Option<BacklogRecord>,
    /// Those of the other sinks, each with that sink's name unless it has been removed.
    pub(crate) others: Vec<(Option<String>, BacklogRecord)>,
}

/// For each current sink, its saved record.
///
/// A default name depends on the order of the sinks, so the destination counts for more.
pub(crate) fn match_sinks<'a>(
    current: &[SinkRecord],
    saved: &'a [SinkRecord],
) -> Vec<Option<&'a SinkRecord>> {
    let mut matching =
        Matching { current, found: vec![None; current.len()], left: saved.iter().collect() };
    matching.pair(|new, old| new.name == old.name && new.destination == old.destination);
    matching.pair(|new, old| new.destination.is_some() && new.destination == old.destination);
    // If one sink has moved and another is new, the new one may have taken the other's name.
    let has_new_sink = current.len() > saved.len();
    matching.pair(|new, old| {
        let has_moved = new.destination.is_some() && old.destination.is_some();
        new.name == old.name && !(has_moved && has_new_sink)
    });
    matching.found
}

struct Matching<'c, 's> {
    current: &'c [SinkRecord],
    found: Vec<Option<&'s SinkRecord>>,
    left: Vec<&'s SinkRecord>,
}

impl Matching<'_, '_> {
    fn pair(&mut self, is_same: impl Fn(&SinkRecord, &SinkRecord) -> bool) {
        for (new, found) in self.current.iter().zip(&mut self.found).filter(|(_, it)| it.is_none())
        {
            let index = self.left.iter().position(|old| is_same(new, old));
            *found = index.map(|index| self.left.remove(index));
        }
    }
}

/// Each saved sink's name now. It lacks the sinks that have been removed.
pub(crate) type SinkRenames = HashMap<String, String>;

/// The sinks that a snapshot is for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum SinkSet {
    #[default]
    All,
    Only(Arc<BTreeSet<String>>),
}

impl SinkSet {
    pub(crate) fn only(names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self::Only(Arc::new(names.into_iter().map(|name| name.as_ref().into()).collect()))
    }

    pub(crate) fn is_all(&self) -> bool {
        *self == Self::All
    }

    /// There are none for all sinks.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        let names = if let Self::Only(names) = self { Some(names.iter()) } else { None };
        names.into_iter().flatten().map(String::as_str)
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.is_all() || self.names().any(|it| it == name)
    }

    pub(crate) fn union(&self, other: &Self) -> Self {
        match self.is_all() || other.is_all() {
            true => Self::All,
            false => Self::only(self.names().chain(other.names())),
        }
    }
}

impl fmt::Display for SinkSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.names().collect::<Vec<_>>()[..] {
            [] => f.write_str("every sink"),
            [only] => write!(f, "sink {only}"),
            names => write!(f, "sinks {}", names.join(", ")),
        }
    }
}
