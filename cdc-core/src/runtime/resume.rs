//! Where an attempt starts.

use crate::{
    checkpoint::{BacklogRecord, Checkpoint, Position},
    sink::SinkRoster,
};

pub(super) struct Resume {
    /// It has the sinks under the names that they have now.
    pub(super) saved: Option<Checkpoint>,
    /// The log no longer reaches that checkpoint, so the attempt recovers by a snapshot.
    is_lost: bool,
    /// The indexes of the sinks that the checkpoint does not know.
    pub(super) added_sinks: Vec<usize>,
}

impl Resume {
    pub(super) fn new(
        saved: Option<Checkpoint>,
        sinks: &SinkRoster,
        lost: Option<&Position>,
    ) -> Self {
        let (saved, added_sinks) = saved.map(|saved| saved.for_sinks(&sinks.current())).unzip();
        let is_lost = saved.as_ref().is_some_and(|saved| Some(&saved.position) == lost);
        Self { saved, is_lost, added_sinks: added_sinks.unwrap_or_default() }
    }

    /// The checkpoint from which the log goes on.
    pub(super) fn checkpoint(&self) -> Option<&Checkpoint> {
        self.saved.as_ref().filter(|_| !self.is_lost)
    }

    pub(super) fn lost_position(&self) -> Option<&Position> {
        self.saved.as_ref().filter(|_| self.is_lost).map(|saved| &saved.position)
    }

    pub(super) fn backlog_of(&self, sink: usize) -> Option<BacklogRecord> {
        self.saved.as_ref()?.sinks.as_ref()?[sink].backlog.clone()
    }
}
