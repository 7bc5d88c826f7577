//! Runs the transforms, gives out versions, turns positions into marks and holds the barriers.

use std::{sync::Arc, time::SystemTime};

use tokio::sync::watch;

use super::{Delivery, Mark, queue, saver::Progress, shared::Shared, versions::Versions};
use crate::{
    Batch, Checkpoint, Error, Event, Position, Result, TableSchema, Transform, snapshot,
    transform::Shapes,
};

/// Where a [`Transform`] sends its batches.
pub struct Output<'a> {
    later_transforms: &'a mut [Box<dyn Transform>],
    /// With none, what the last transform sends is discarded.
    dispatcher: Option<&'a mut Dispatcher>,
}

/// Runs the transforms, and delivers nothing.
pub(super) async fn dry_run(batch: Batch, transforms: &mut [Box<dyn Transform>]) -> Result<()> {
    Output { later_transforms: transforms, dispatcher: None }.send(batch).await
}

impl Output<'_> {
    /// Passes a batch on. Waits while the pipeline is full.
    pub async fn send(&mut self, batch: Batch) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        match (self.later_transforms.split_first_mut(), self.dispatcher.as_deref_mut()) {
            (Some((next, later_transforms)), dispatcher) => {
                next.apply(batch, &mut Output { later_transforms, dispatcher }).await
            }
            (None, None) => Ok(()),
            (None, Some(dispatcher)) => match dispatcher.held.replace(batch) {
                Some(earlier) => {
                    dispatcher.hold_barrier(Some(&earlier), false).await?;
                    dispatcher.send(Some(earlier), None, false).await
                }
                None => Ok(()),
            },
        }
    }
}

pub(super) struct Dispatcher {
    deliveries: queue::Sender<Delivery>,
    versions: Versions,
    progress: watch::Receiver<Progress>,
    shared: Arc<Shared>,
    /// The transforms' latest batch, kept back so that its mark can travel with it.
    held: Option<Batch>,
    /// The latest position, unless part of a transaction has been delivered since.
    pub(super) boundary: Option<Position>,
    marks: u64,
    pub(super) snapshots: Arc<snapshot::Progress>,
    pub(super) shapes: Arc<Shapes>,
    /// Set if tables are read without being asked for.
    pub(super) rereader: Option<Arc<snapshot::Requests>>,
    /// Those that the next mark answers.
    pub(super) requests: Arc<Vec<String>>,
    /// The position of the last checkpoint, if the log has been lost since.
    pub(super) lost: Option<Position>,
}

impl Dispatcher {
    pub(super) fn new(
        deliveries: queue::Sender<Delivery>,
        versions: Versions,
        progress: watch::Receiver<Progress>,
        shared: Arc<Shared>,
    ) -> Self {
        Self {
            deliveries,
            versions,
            progress,
            shared,
            held: None,
            boundary: None,
            marks: 0,
            snapshots: Arc::default(),
            shapes: Arc::default(),
            rereader: None,
            requests: Arc::default(),
            lost: None,
        }
    }

    pub(super) fn next_version(&self) -> u64 {
        self.versions.next
    }

    /// Saves a checkpoint, and with it the range of versions that this run gives out.
    pub(super) async fn reserve(&mut self, position: Position) -> Result<()> {
        self.send(None, Some(position), true).await
    }

    /// `snapshots` and `shapes` hold at the end of the batch.
    pub(super) async fn pass(
        &mut self,
        batch: Batch,
        position: Option<Position>,
        (snapshots, shapes): (Arc<snapshot::Progress>, Arc<Shapes>),
        transforms: &mut [Box<dyn Transform>],
    ) -> Result<()> {
        let outdated_by_source = outdated(&batch).len();
        Output { later_transforms: transforms, dispatcher: Some(self) }.send(batch).await?;
        let batch = self.held.take();
        // The merge has seen only the source's events.
        let outdated = batch.as_ref().map(outdated).filter(|all| all.len() > outdated_by_source);
        if let Some((tables, rereader)) = outdated.zip(self.rereader.as_ref()) {
            for table in tables {
                rereader.add_table(table).await?;
            }
        }
        let is_awaited = position.as_ref().is_some_and(|it| it.is_awaited);
        let is_news = is_awaited
            || position != self.boundary
            || !Arc::ptr_eq(&snapshots, &self.snapshots)
            || !Arc::ptr_eq(&shapes, &self.shapes);
        if batch.is_none() && (position.is_none() || !is_news) {
            return Ok(());
        }
        self.hold_barrier(batch.as_ref(), position.is_some()).await?;
        let barrier = is_awaited || batch.as_ref().is_some_and(Batch::has_schema_change);
        (self.snapshots, self.shapes) = (snapshots, shapes);
        self.send(batch, position, barrier).await
    }

    /// Waits for a checkpoint just before a schema change.
    async fn hold_barrier(&mut self, batch: Option<&Batch>, has_position: bool) -> Result<()> {
        let Some(batch) = batch.filter(|batch| batch.has_schema_change()) else { return Ok(()) };
        if self.boundary.is_none() || !has_position || batch.change_count() > 0 {
            return Err(Error::fatal(
                "a schema change must be in a batch with no rows, between two positions",
            ));
        }
        self.settle().await
    }

    /// Waits until all that has been sent is checkpointed, unless it ends inside a transaction.
    pub(super) async fn settle(&mut self) -> Result<()> {
        match self.boundary.clone() {
            Some(position) => self.reserve(position).await,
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
        mut batch: Option<Batch>,
        position: Option<Position>,
        barrier: bool,
    ) -> Result<()> {
        if let Some(batch) = &mut batch {
            let saved_end = self.progress.borrow().versions_end;
            let count = batch.events().len();
            batch.first_version = self.versions.take(count, saved_end)?;
            self.shared.record_sent(batch);
        }
        let bytes = batch.as_ref().map_or(0, Batch::memory_bytes)
            + position.as_ref().map_or(0, |it| it.memory_bytes() + self.snapshots.memory_bytes());
        self.boundary.clone_from(&position);
        let mark = position.map(|position| {
            self.marks += 1;
            let is_lost = self.lost.as_ref() == Some(&position);
            let (versions_end, snapshots) = (self.versions.reserve(), self.snapshots.clone());
            let checkpoint =
                Checkpoint { position, versions_end, snapshots, shapes: self.shapes.clone() };
            Mark {
                number: self.marks,
                checkpoint,
                next_version: self.versions.next,
                barrier,
                is_lost,
                requests: self.requests.clone(),
            }
        });

        let mut heard = self.deliveries.send(bytes, Delivery { batch, mark }).await;
        if barrier && heard {
            heard =
                self.progress.wait_for(|progress| progress.released >= self.marks).await.is_ok();
        }
        if !heard {
            // A consumer or the saver has ended. Its own outcome ends the attempt.
            std::future::pending::<()>().await;
        }
        Ok(())
    }
}

/// The tables whose rows its schema changes do not account for.
fn outdated(batch: &Batch) -> Vec<&Arc<TableSchema>> {
    if !batch.has_schema_change() {
        return Vec::new();
    }
    let tables = batch.events().filter_map(|event| match event {
        Event::Schema(_, change) if change.has_unlogged_rows() => change.after(),
        _ => None,
    });
    tables.collect()
}
