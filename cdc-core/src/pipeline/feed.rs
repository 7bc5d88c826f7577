//! Gives the merge the log, the chunks, the requests and the time, and does what it says.

use std::{collections::VecDeque, future::poll_fn, sync::Arc, time::Duration};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until, timeout},
};

use super::{
    Sourced, State, dispatcher::Dispatcher, lanes::Lanes, queue, reload::Reloads, shared::Shared,
    views::Stage,
};
use crate::{
    Batch, BatchBuilder, Checkpoint, Error, Event, Mirror, Position, Result, SnapshotMode,
    TableFilter, TableReader, TableSchema, Transform,
    snapshot::{Limits, Logged, Merge, Repair, Request, Requests, Step, gap},
};

const REQUEST_INTERVAL: Duration = Duration::from_secs(1);
/// A table that cannot be read yet rests this much longer each time, up to the longest.
const REST: Duration = Duration::from_millis(10);
const LONGEST_REST: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub(super) struct Snapshots {
    pub(super) mode: SnapshotMode,
    pub(super) limits: Limits,
    pub(super) rows_per_second: Option<u32>,
}

pub(super) enum Ending {
    CaughtUp,
    SourceEnded,
    Reloading,
}

pub(super) struct Feed<'a> {
    pub(super) dispatcher: Dispatcher,
    pub(super) transforms: &'a mut Vec<Box<dyn Transform>>,
    pub(super) views: Stage<'a>,
    pub(super) reloads: &'a Reloads,
    /// The id of the source's schemas from which the dispatcher's shapes were made.
    pub(super) shaped_for: String,
    /// The source's tables in those schemas.
    pub(super) known_tables: Vec<Arc<TableSchema>>,
    pub(super) snapshots: Snapshots,
    pub(super) requests: &'a Requests,
    /// The requests that wait for their turn, each with what it says.
    pub(super) repairs: VecDeque<(String, Repair)>,
    /// One for each sink.
    pub(super) mirrors: &'a [Option<Arc<dyn Mirror>>],
    pub(super) has_sinks: bool,
    pub(super) shared: &'a Shared,
}

impl Feed<'_> {
    pub(super) async fn run(
        &mut self,
        inbox: queue::Receiver<Sourced>,
        saved: Option<Checkpoint>,
    ) -> Result<Ending> {
        // A look at the store must go on while this waits for a save, which may need its lock.
        let ((found, requests), store) = (mpsc::channel(1), self.requests);
        tokio::select! {
            biased;
            ending = self.feed(inbox, saved, requests) => ending,
            Err(error) = watch(store, found) => Err(error),
        }
    }

    async fn feed(
        &mut self,
        mut inbox: queue::Receiver<Sourced>,
        saved: Option<Checkpoint>,
        mut requests: mpsc::Receiver<Vec<String>>,
    ) -> Result<Ending> {
        let start = match inbox.recv().await {
            Some((Sourced::Logged(Logged { batch, position: Some(start), .. }), _))
                if batch.is_empty() =>
            {
                start
            }
            Some(_) => {
                return Err(Error::fatal(
                    "the source must first advance to its starting position, with an empty batch",
                ));
            }
            None => return Ok(Ending::SourceEnded),
        };
        let reader = self.reloads.reader();
        self.require_whole(reader.tables(&start)?.iter().map(|table| &**table))?;
        let mut merge = self.begin(&reader, saved, start).await?;
        let mut lanes =
            Lanes::new(reader, self.shared.warnings.clone(), self.snapshots.rows_per_second);

        // Those that came while it was stopped count towards catching up.
        self.take_stored(&mut merge).await?;

        let (mut is_caught_up, mut wake_at, mut _charge) = (false, None, None);
        loop {
            let is_throttled = lanes.is_throttled();
            if let Some(step) = merge.step(self.dispatcher.next_version(), !is_throttled)? {
                self.carry_out(step, &mut lanes, &mut merge).await?;
                continue;
            }
            lanes.tidy(&mut merge);
            if (self.views.is_stale || self.reloads.is_waiting() || self.has_repair_due(&merge))
                && merge.is_between_transactions()
                && let Some(at) = self.dispatcher.boundary.clone()
            {
                if self.views.is_stale {
                    self.reopen_views(&mut merge, at).await?;
                } else if !self.reloads.is_waiting() {
                    self.repair(&mut merge, at).await?;
                } else if !self.take_reload(&mut merge, at).await? {
                    return Ok(Ending::Reloading);
                }
                continue;
            }
            if is_caught_up && merge.is_done() {
                // A sink may ask for a snapshot because of what it has yet to take in.
                if self.has_sinks && merge.takes_requests() {
                    self.dispatcher.settle().await?;
                    if self.take_stored(&mut merge).await? {
                        continue;
                    }
                }
                let goodbyes = async { tokio::join!(lanes.finish(), self.views.close()) };
                let _ = timeout(REQUEST_INTERVAL, goodbyes).await;
                return Ok(Ending::CaughtUp);
            }
            let rest = |delays| Instant::now() + (REST * delays).min(LONGEST_REST);
            wake_at = wake_at.or_else(|| merge.delays().map(rest));
            let (free_at, wake) = (lanes.free_at, wake_at.unwrap_or(lanes.free_at));
            if merge.wants_log() {
                _charge = None;
            }
            tokio::select! {
                sourced = inbox.recv(), if merge.wants_log() => match sourced {
                    Some((Sourced::Logged(logged), charge)) => {
                        self.views.preview(&logged, &mut merge);
                        merge.log(logged);
                        _charge = Some(charge);
                    }
                    Some((Sourced::CaughtUp, _)) => is_caught_up = true,
                    None => return Ok(Ending::SourceEnded),
                },
                arrival = poll_fn(|cx| lanes.poll_arrival(&mut merge, cx)) => {
                    let (id, arrival) = arrival?;
                    merge.arrive(&id, arrival)?;
                }
                Some(found) = requests.recv(), if merge.takes_requests() => self.take(&mut merge, found)?,
                () = self.reloads.arrived.notified() => {}
                () = until(free_at), if is_throttled => {}
                () = until(wake), if wake_at.is_some() => {
                    wake_at = None;
                    merge.wake();
                }
            }
        }
    }

    async fn begin(
        &mut self,
        reader: &Arc<dyn TableReader>,
        saved: Option<Checkpoint>,
        start: Position,
    ) -> Result<Merge> {
        let (lost, version) = (self.dispatcher.lost.clone(), self.dispatcher.next_version());
        let mut merge = Merge::new(
            reader.clone(),
            self.snapshots.limits,
            self.snapshots.mode != SnapshotMode::Never,
            saved.as_ref().filter(|_| lost.is_none()),
            start.clone(),
            version,
        )?;
        merge.hidden.clone_from(&self.views.outlines.hidden);
        self.views.count_from(version);
        // The first checkpoint keeps a crash from moving a first run's start. After a gap it must
        // stay behind the gap, until the sinks have been told what became of the tables.
        let first = lost.clone().unwrap_or_else(|| start.clone());
        let reshaping = self.first_shapes(saved.as_ref(), &first)?;
        self.dispatcher.snapshots = merge.progress().clone();
        self.shared.record_snapshots(merge.progress());
        self.dispatcher.reserve(first.clone()).await?;
        if lost.is_none() {
            self.shared.enter(State::Running);
        }
        self.shared.log(format_args!("following the log from {start:?}"));

        if saved.is_some() {
            merge.assume_touched();
            let mut builder = BatchBuilder::new();
            builder.copy(Event::Restart)?;
            self.pass(builder.finish(), first.clone()).await?;
        }
        if let Some(reshaping) = reshaping {
            self.reshape(reshaping, first, &mut merge).await?;
        }
        if let Some(lost) = lost {
            self.refuse_new_doubts(&start)?;
            let (old, new) = (reader.tables(&lost)?, reader.tables(&start)?);
            self.pass(gap::schema_changes(&format!("gap-{version:x}"), &old, &new)?, start.clone())
                .await?;
            self.dispatcher.reserve(start).await?;
            self.shared.enter(State::Running);
        }
        self.reloads.answer_all();
        Ok(merge)
    }

    async fn pass(&mut self, batch: Batch, position: Position) -> Result<()> {
        let after = (self.dispatcher.snapshots.clone(), self.shapes_at(Some(&position))?);
        self.dispatcher.pass(batch, Some(position), after, self.transforms).await
    }

    async fn carry_out(&mut self, step: Step, lanes: &mut Lanes, merge: &mut Merge) -> Result<()> {
        match step {
            Step::Read(mut order) => {
                order.needed_columns = self.needed_columns(&order.table);
                lanes.start(order);
            }
            Step::PutOff(table, reason, is_first) => lanes.note_wait(table, &reason, is_first),
            Step::Withhold(batch) => self.try_withheld(batch).await?,
            Step::Deliver(batch, position, mut progress) => {
                self.require_whole(batch.tables())?;
                let at = merge.position();
                let batch =
                    self.views.pass(batch, at, &mut self.dispatcher, self.transforms).await?;
                // No step waits behind a batch from the log, so none has an older progress.
                for view in self.views.lost.drain(..) {
                    merge.owe(view);
                    progress = merge.progress().clone();
                }
                if !Arc::ptr_eq(&progress, &self.dispatcher.snapshots) {
                    if self.dispatcher.snapshots.has_tables() && !progress.has_tables() {
                        self.shared.log(format_args!("the snapshot is complete"));
                    }
                    self.shared.record_snapshots(&progress);
                }
                let after = (progress, self.shapes_at(position.as_ref())?);
                self.dispatcher.pass(batch, position, after, self.transforms).await?;
            }
        }
        Ok(())
    }

    /// Returns whether any was new.
    async fn take_stored(&mut self, merge: &mut Merge) -> Result<bool> {
        let count = |feed: &Self| feed.dispatcher.requests.len() + feed.repairs.len();
        let taken = count(self);
        self.take(merge, self.requests.store.requests(&self.requests.cx).await?)?;
        Ok(count(self) > taken)
    }

    fn take(&mut self, merge: &mut Merge, mut requests: Vec<String>) -> Result<()> {
        requests.retain(|request| {
            !self.dispatcher.requests.contains(request)
                && self.repairs.iter().all(|(it, _)| it != request)
        });
        let mut taken = Vec::new();
        for request in requests {
            match Request::read(&request)? {
                Request { repair: Some(repair), .. } => self.repairs.push_back((request, repair)),
                Request { tables, .. } => {
                    let count = merge.request(&TableFilter::new(&tables, &[])?)?;
                    self.shared.log(format_args!("a snapshot was asked for, of {count} tables"));
                    taken.push(request);
                }
            }
        }
        self.answer(merge, taken);
        Ok(())
    }

    /// Has these leave the store with the next checkpoint.
    pub(super) fn answer(&mut self, merge: &mut Merge, requests: Vec<String>) {
        if !requests.is_empty() {
            merge.answer_requests();
            Arc::make_mut(&mut self.dispatcher.requests).extend(requests);
        }
    }
}

/// Unlike a bare `Sleep`, it costs nothing in a branch that is switched off.
async fn until(deadline: Instant) {
    sleep_until(deadline).await;
}

/// Sends what the store holds, every so often.
async fn watch(requests: &Requests, found: mpsc::Sender<Vec<String>>) -> Result<()> {
    while requests.reader().is_some() {
        let _ = timeout(REQUEST_INTERVAL, requests.added.notified()).await;
        let stored = requests.store.requests(&requests.cx).await?;
        found.send(stored).await.map_err(Error::fatal)?;
    }
    Ok(())
}
