//! Where an attempt starts.

use std::sync::{Arc, OnceLock};

use crate::{
    checkpoint::{
        Checkpoint, Downtime, Position, SavedBacklogs, SinkRecord, SinkRenames, match_sinks,
    },
    sink::SinkRoster,
};

pub(super) struct Resume {
    /// Its snapshots and schemas have the sinks under the names that they have now.
    pub(super) saved: Option<Checkpoint>,
    /// The log no longer reaches that checkpoint, so the attempt recovers by a snapshot.
    is_lost: bool,
    /// The indexes of the sinks that the checkpoint does not know. One of format 1 records no sinks,
    /// and is taken to have had these.
    pub(super) added_sinks: Vec<usize>,
    pub(super) renames: SinkRenames,
    saved_sinks: Arc<[SinkRecord]>,
    /// The checkpoint's, or else the source sets it.
    pub(super) source_id: Arc<OnceLock<Arc<str>>>,
}

impl Resume {
    pub(super) fn new(
        saved: Option<Checkpoint>,
        sinks: &SinkRoster,
        lost: Option<&Position>,
    ) -> Self {
        let (current, recorded) = (sinks.current(), saved.as_ref().and_then(|it| it.sinks.clone()));
        let saved_sinks = recorded.clone().unwrap_or_default();
        let matches = match_sinks(&current, &saved_sinks);
        let renames = current
            .iter()
            .zip(&matches)
            .filter_map(|(new, old)| Some(((*old)?.name.clone(), new.name.clone())));
        let renames = renames.collect();
        let source_id = saved.as_ref().and_then(|saved| saved.source_id.clone());
        Self {
            source_id: source_id.map_or_else(OnceLock::new, OnceLock::from).into(),
            is_lost: saved.as_ref().is_some_and(|saved| Some(&saved.position) == lost),
            saved: saved.map(|saved| saved.renamed(&renames)),
            added_sinks: (0..current.len())
                .filter(|it| recorded.is_some() && matches[*it].is_none())
                .collect(),
            renames,
            saved_sinks,
        }
    }

    /// The checkpoint from which the log goes on.
    pub(super) fn checkpoint(&self) -> Option<&Checkpoint> {
        self.saved.as_ref().filter(|_| !self.is_lost)
    }

    pub(super) fn lost_position(&self) -> Option<&Position> {
        self.saved.as_ref().filter(|_| self.is_lost).map(|saved| &saved.position)
    }

    /// The present name of a sink, as it was called by the last checkpoint or since.
    pub(super) fn name_of(&self, sink: &str, sinks: &SinkRoster) -> Option<String> {
        let present = || sinks.names().find(|name| *name == sink).map(String::from);
        self.renames.get(sink).cloned().or_else(present)
    }

    pub(super) fn downtimes_for(&self, sink: &str) -> Vec<Downtime> {
        let is_own = |it: &&SinkRecord| self.renames.get(&it.name).is_some_and(|now| now == sink);
        let kept = self.saved_sinks.iter().find(is_own).map(|it| it.downtimes.clone());
        let all = self.saved.as_ref().map(|it| Downtime::since(it, kept.unwrap_or_default()));
        all.unwrap_or_default()
    }

    pub(super) fn backlogs_for(&self, sink: &str) -> SavedBacklogs {
        let mut backlogs = SavedBacklogs::default();
        for SinkRecord { name, backlog, .. } in self.saved_sinks.iter() {
            match self.renames.get(name) {
                Some(now) if now == sink => {
                    (backlogs.is_known, backlogs.own) = (true, backlog.clone())
                }
                now => backlogs.others.extend(backlog.clone().map(|it| (now.cloned(), it))),
            }
        }
        backlogs
    }
}
