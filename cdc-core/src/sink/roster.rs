use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::flush::Backlog;
use crate::{
    checkpoint::{Downtime, SinkRecord, SinkSet},
    error::{Error, Result},
};

/// A pipeline's sinks, as its next checkpoint records them.
pub(crate) struct SinkRoster {
    records: Vec<SinkRecord>,
    /// What each sink said when it was last opened.
    backlogs: Mutex<Vec<Option<Backlog>>>,
    downtimes: Mutex<Vec<Vec<Downtime>>>,
}

impl SinkRoster {
    pub(crate) fn new(records: Vec<SinkRecord>) -> Self {
        Self {
            backlogs: Mutex::new(vec![None; records.len()]),
            downtimes: Mutex::new(vec![Vec::new(); records.len()]),
            records,
        }
    }

    pub(crate) fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.records.iter().map(|record| &*record.name)
    }

    pub(crate) fn name(&self, sink: usize) -> &str {
        &self.records[sink].name
    }

    /// Fails unless each is the name of a sink.
    pub(crate) fn select(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<SinkSet> {
        let sinks = SinkSet::only(names);
        let unknown = sinks.names().find(|name| self.names().all(|it| it != *name));
        let problem = match unknown {
            Some(unknown) => format!("the pipeline has no sink named {unknown}"),
            None if sinks.names().next().is_none() => "the list of sinks is empty".into(),
            None => return Ok(sinks),
        };
        let known = self.names().collect::<Vec<_>>().join(", ");
        Err(Error::fatal(problem).with_hint(format!("its sinks are {known}")))
    }

    pub(crate) fn set_backlog(&self, sink: usize, backlog: Option<Backlog>) {
        self.backlogs()[sink] = backlog;
    }

    /// Call it after the sinks have acknowledged the checkpoint that it is for. A backlog that is
    /// empty then has delivered all that the checkpoint covers.
    pub(crate) fn current(&self) -> Arc<[SinkRecord]> {
        let (backlogs, downtimes) = (self.backlogs(), self.downtimes());
        let current = |(sink, record): (usize, &SinkRecord)| SinkRecord {
            backlog: backlogs[sink].as_ref().map(Backlog::record),
            downtimes: downtimes[sink].clone(),
            ..record.clone()
        };
        self.records.iter().enumerate().map(current).collect()
    }

    /// Each sink's, oldest first.
    pub(crate) fn downtimes(&self) -> MutexGuard<'_, Vec<Vec<Downtime>>> {
        self.downtimes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn backlogs(&self) -> MutexGuard<'_, Vec<Option<Backlog>>> {
        self.backlogs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
