//! Gives out versions, turns positions into marks, and holds the barriers.

use std::{
    sync::{Arc, OnceLock, atomic::Ordering},
    time::SystemTime,
};

use tokio::sync::watch;

use super::{
    delivery::{Delivery, Mark},
    resume::Resume,
    saver::SavedProgress,
    shared::Shared,
    versions::Versions,
};
use crate::{
    checkpoint::{Checkpoint, DeliveredSchemas, Position, SnapshotProgress},
    error::{Error, Result},
    model::Batch,
    queue::QueueSender,
};

/// A batch, with the indexes of the sinks that get it.
type Addressed = (Vec<usize>, Batch);

pub(super) struct Dispatcher {
    deliveries: QueueSender<Delivery>,
    versions: Versions,
    saved: watch::Receiver<SavedProgress>,
    shared: Arc<Shared>,
    /// The position of the last checkpoint, if the log has been lost since.
    lost: Option<Position>,
    source_id: Arc<OnceLock<Arc<str>>>,
    /// Each branch's latest batch, kept back so that its mark can travel with it.
    held: Vec<Addressed>,
    /// The latest position, unless part of a transaction has been delivered since.
    boundary: Option<Position>,
    marks: u64,
    /// From when a request is stored for what has been pushed, until that is answered.
    pub(super) lacks_requests: bool,
    /// These three go in the next mark.
    snapshots: Arc<SnapshotProgress>,
    delivered: Arc<DeliveredSchemas>,
    requests: Arc<Vec<String>>,
}

impl Dispatcher {
    pub(super) fn new(
        deliveries: QueueSender<Delivery>,
        saved: watch::Receiver<SavedProgress>,
        resume: &Resume,
        shared: Arc<Shared>,
    ) -> Self {
        let versions_end = resume.saved.as_ref().map_or(0, |saved| saved.versions_end);
        let versions_end = versions_end.max(shared.version_floor.load(Ordering::Relaxed));
        Self {
            deliveries,
            versions: Versions::start(versions_end, SystemTime::now()),
            saved,
            shared,
            lost: resume.lost_position().cloned(),
            source_id: resume.source_id.clone(),
            held: Vec::new(),
            boundary: None,
            marks: 0,
            lacks_requests: false,
            snapshots: Arc::default(),
            delivered: Arc::default(),
            requests: Arc::default(),
        }
    }

    pub(super) fn next_version(&self) -> u64 {
        self.versions.next
    }

    /// The latest position, unless part of a transaction has been delivered since.
    pub(super) fn boundary(&self) -> Option<&Position> {
        self.boundary.as_ref()
    }

    /// Removes these requests from the store once the next checkpoint is saved.
    pub(super) fn answer(&mut self, requests: Vec<String>) {
        self.lacks_requests = false;
        Arc::make_mut(&mut self.requests).extend(requests);
    }

    /// Takes a batch for these sinks. Call [`finish`](Self::finish) after the last.
    pub(super) async fn push(&mut self, sinks: Vec<usize>, batch: Batch) -> Result<()> {
        let earlier: Vec<_> = self.held.extract_if(.., |(others, _)| *others == sinks).collect();
        self.held.push((sinks, batch));
        if !earlier.is_empty() {
            self.hold_barrier(&earlier, false).await?;
            self.send(earlier, None, false).await?;
        }
        Ok(())
    }

    /// The batches that have been pushed and not sent.
    pub(super) fn held(&self) -> &[Addressed] {
        &self.held
    }

    /// Sends what has been pushed. With a position, it ends there. `snapshots` and `delivered` hold
    /// at its end.
    pub(super) async fn finish(
        &mut self,
        position: Option<Position>,
        snapshots: Arc<SnapshotProgress>,
        delivered: Arc<DeliveredSchemas>,
    ) -> Result<()> {
        let batches = std::mem::take(&mut self.held);
        let is_awaited = position.as_ref().is_some_and(|it| it.is_awaited);
        let has_moved_on = !Arc::ptr_eq(&snapshots, &self.snapshots);
        if has_moved_on {
            self.shared.record_snapshots(&snapshots, self.marks + 1);
        }
        let is_news = is_awaited
            || has_moved_on
            || position != self.boundary
            || !Arc::ptr_eq(&delivered, &self.delivered);
        if batches.is_empty() && (position.is_none() || !is_news) {
            return Ok(());
        }
        let has_schema_change = self.hold_barrier(&batches, position.is_some()).await?;
        (self.snapshots, self.delivered) = (snapshots, delivered);
        self.send(batches, position, is_awaited || has_schema_change).await
    }

    /// Waits for a checkpoint just before a schema change. Returns whether there is such a change.
    async fn hold_barrier(&mut self, batches: &[Addressed], has_position: bool) -> Result<bool> {
        if !batches.iter().any(|(_, batch)| batch.has_schema_change()) {
            return Ok(false);
        }
        let has_rows =
            batches.iter().any(|(_, it)| it.has_schema_change() && it.change_count() > 0);
        if self.boundary.is_none() || !has_position || has_rows {
            return Err(Error::fatal(
                "a schema change must be in a batch with no rows, between two positions",
            ));
        }
        self.settle().await.map(|()| true)
    }

    /// Waits until all that has been sent is checkpointed, unless it ends inside a transaction.
    pub(super) async fn settle(&mut self) -> Result<()> {
        match self.boundary.clone() {
            Some(position) => self.send(Vec::new(), Some(position), true).await,
            None => Ok(()),
        }
    }

    /// Moves the versions on as a restart would. Call it between transactions.
    pub(super) async fn skip_to_clock(&mut self) -> Result<()> {
        self.versions.skip_to(SystemTime::now());
        self.settle().await
    }

    async fn send(
        &mut self,
        mut addressed: Vec<Addressed>,
        position: Option<Position>,
        is_barrier: bool,
    ) -> Result<()> {
        let mut batches = vec![None; self.shared.sinks.names().len()];
        let mut bytes =
            position.as_ref().map_or(0, |it| it.memory_bytes() + self.snapshots.memory_bytes());
        for (sinks, batch) in &mut addressed {
            let saved_end = self.saved.borrow().versions_end;
            let count = batch.events().len();
            batch.first_version = self.versions.take(count, saved_end)?;
            bytes += batch.memory_bytes();
            sinks.iter().for_each(|sink| batches[*sink] = Some(batch.clone()));
        }
        // A change counts once, however many sinks get it.
        if let Some((_, largest)) = addressed.into_iter().max_by_key(|(_, it)| it.change_count()) {
            self.shared.record_sent(&largest);
        }
        self.boundary.clone_from(&position);
        let mark = position.map(|position| self.mark(position, is_barrier));

        let mut is_heard = self.deliveries.send(bytes, Delivery { batches, mark }).await;
        if is_barrier && is_heard {
            is_heard = self.saved.wait_for(|saved| saved.released >= self.marks).await.is_ok();
        }
        if !is_heard {
            // A worker or the saver has ended. Its own outcome ends the attempt.
            std::future::pending::<()>().await;
        }
        Ok(())
    }

    fn mark(&mut self, position: Position, is_barrier: bool) -> Mark {
        self.marks += 1;
        Mark {
            number: self.marks,
            is_lost: self.lost.as_ref() == Some(&position),
            checkpoint: Checkpoint {
                position,
                versions_end: self.versions.reserve(),
                snapshots: self.snapshots.clone(),
                delivered: self.delivered.clone(),
                sinks: None,
                saved_at: None,
                source_id: self.source_id.get().cloned(),
            },
            next_version: self.versions.next,
            is_barrier,
            lacks_requests: self.lacks_requests,
            requests: self.requests.clone(),
        }
    }
}
