//! Runs the transforms, gives out versions, turns positions into marks and holds the barriers.

use std::sync::Arc;

use tokio::sync::watch;

use super::{
    Delivery, Mark, Sourced, State, queue, saver::Progress, status::Shared, versions::Versions,
};
use crate::{Batch, BatchBuilder, Checkpoint, Error, Event, Position, Result, Transform};

/// Where a [`Transform`] sends its batches.
pub struct Output<'a> {
    later_transforms: &'a mut [Box<dyn Transform>],
    dispatcher: &'a mut Dispatcher,
}

impl Output<'_> {
    /// Passes a batch on. Waits while the pipeline is full.
    pub async fn send(&mut self, batch: Batch) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        let dispatcher = &mut *self.dispatcher;
        match self.later_transforms.split_first_mut() {
            Some((next, later_transforms)) => {
                next.apply(batch, &mut Output { later_transforms, dispatcher }).await
            }
            None => match dispatcher.held.replace(batch) {
                Some(earlier) => dispatcher.deliver(Some(earlier), None).await,
                None => Ok(()),
            },
        }
    }
}

pub(super) struct Dispatcher {
    deliveries: queue::Sender<Delivery>,
    versions: Versions,
    progress: watch::Receiver<Progress>,
    resumed: bool,
    shared: Arc<Shared>,
    /// The transforms' latest batch, kept back so that its mark can travel with it.
    held: Option<Batch>,
    /// The latest position, unless part of a transaction has been delivered since.
    boundary: Option<Position>,
    marks: u64,
}

impl Dispatcher {
    pub(super) fn new(
        deliveries: queue::Sender<Delivery>,
        versions: Versions,
        progress: watch::Receiver<Progress>,
        resumed: bool,
        shared: Arc<Shared>,
    ) -> Self {
        Self {
            deliveries,
            versions,
            progress,
            resumed,
            shared,
            held: None,
            boundary: None,
            marks: 0,
        }
    }

    pub(super) async fn run(
        &mut self,
        mut inbox: queue::Receiver<Sourced>,
        transforms: &mut [Box<dyn Transform>],
    ) -> Result<()> {
        let start = match inbox.recv().await {
            Some((Sourced { batch, position: Some(start) }, _)) if batch.is_empty() => start,
            Some(_) => {
                return Err(Error::fatal(
                    "the source must first advance to its starting position, with an empty batch",
                ));
            }
            None => return Ok(()),
        };
        // This reserves the versions, and keeps a crash from moving a first run's start.
        self.send(None, Some(start.clone()), true).await?;
        self.shared.enter(State::Running);
        tracing::info!(pipeline = %self.shared.name, "following the log from {start:?}");

        if self.resumed {
            let mut builder = BatchBuilder::new();
            builder.copy(Event::Restart)?;
            self.pass(Sourced { batch: builder.finish(), position: Some(start) }, transforms)
                .await?;
        }
        while let Some((sourced, _charge)) = inbox.recv().await {
            self.pass(sourced, transforms).await?;
        }
        Ok(())
    }

    async fn pass(
        &mut self,
        sourced: Sourced,
        transforms: &mut [Box<dyn Transform>],
    ) -> Result<()> {
        Output { later_transforms: transforms, dispatcher: self }.send(sourced.batch).await?;
        let batch = self.held.take();
        if batch.is_none() && (sourced.position.is_none() || sourced.position == self.boundary) {
            return Ok(());
        }
        self.deliver(batch, sourced.position).await
    }

    async fn deliver(&mut self, batch: Option<Batch>, position: Option<Position>) -> Result<()> {
        let schema_batch = batch.as_ref().filter(|batch| batch.has_schema_change());
        if let Some(schema_batch) = schema_batch {
            if self.boundary.is_none() || position.is_none() || schema_batch.change_count() > 0 {
                return Err(Error::fatal(
                    "a schema change must be in a batch with no rows, between two positions",
                ));
            }
            self.send(None, self.boundary.clone(), true).await?;
        }
        let barrier = schema_batch.is_some();
        self.send(batch, position, barrier).await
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
        }
        let bytes = batch.as_ref().map_or(0, Batch::memory_bytes)
            + position.as_ref().map_or(0, Position::memory_bytes);
        self.boundary.clone_from(&position);
        let mark = position.map(|position| {
            self.marks += 1;
            let checkpoint = Checkpoint { position, versions_end: self.versions.reserve() };
            Mark { number: self.marks, checkpoint, barrier }
        });

        self.shared.record_changes(batch.as_ref().map_or(0, Batch::change_count));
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
