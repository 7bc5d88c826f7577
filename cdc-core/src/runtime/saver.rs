//! Saves the newest checkpoint that every sink has acknowledged.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use super::{delivery::Mark, shared::Shared};
use crate::{
    checkpoint::Position,
    error::Result,
    offsets::{Lease, LeaseDeadline},
    requests::Requests,
};

/// The least time between two saves that nothing waits for.
const SAVE_INTERVAL: Duration = Duration::from_millis(250);
/// The same, with no event between them. A save in the source's own database moves its log, and so
/// calls for the next.
const IDLE_SAVE_INTERVAL: Duration = Duration::from_secs(2);

/// What the dispatcher may go on to do.
#[derive(Default)]
pub(super) struct SavedProgress {
    /// Barriers up to this mark no longer hold.
    pub(super) released: u64,
    pub(super) versions_end: u64,
}

/// Each consumer's latest durable mark.
#[derive(Default)]
pub(super) struct Acks {
    marks: watch::Sender<Vec<Option<Mark>>>,
    progress: watch::Sender<SavedProgress>,
}

impl Acks {
    pub(super) fn consumer(&self) -> Acker {
        let slot = self.marks.borrow().len();
        self.marks.send_modify(|marks| marks.push(None));
        Acker { slot, marks: self.marks.clone(), progress: self.progress.clone() }
    }

    pub(super) fn saved(&self) -> watch::Receiver<SavedProgress> {
        self.progress.subscribe()
    }
}

/// Acknowledges for one consumer. The saver ends, after a last save, when all of them are dropped.
pub(super) struct Acker {
    slot: usize,
    marks: watch::Sender<Vec<Option<Mark>>>,
    progress: watch::Sender<SavedProgress>,
}

impl Acker {
    pub(super) fn durable(&self, mark: Mark) {
        self.marks.send_modify(|marks| {
            let slot = &mut marks[self.slot];
            if slot.as_ref().is_none_or(|latest| latest.number < mark.number) {
                *slot = Some(mark);
            }
        });
    }

    /// Lets the dispatcher give out this mark's versions, which are stored with whatever has them.
    pub(super) fn allow_versions(&self, mark: &Mark) {
        self.progress
            .send_modify(|it| it.versions_end = it.versions_end.max(mark.checkpoint.versions_end));
    }

    /// Lets the dispatcher past a barrier that has not been saved.
    pub(super) fn waive(&self, barrier: &Mark) {
        self.progress.send_modify(|it| it.released = it.released.max(barrier.number));
    }
}

fn durable_everywhere(marks: &[Option<Mark>]) -> Option<Mark> {
    marks.iter().min_by_key(|mark| mark.as_ref().map(|mark| mark.number))?.clone()
}

pub(super) struct Saver {
    pub(super) lease: Box<dyn Lease>,
    /// An exactly-once sink has stored a mark by the time it acknowledges it.
    pub(super) is_saved_by_sink: bool,
    pub(super) confirm: watch::Sender<Option<Position>>,
    pub(super) requests: Arc<Requests>,
    pub(super) shared: Arc<Shared>,
}

impl Saver {
    pub(super) async fn run(mut self, acks: Acks) -> Result<()> {
        let Acks { marks: sender, progress } = acks;
        let mut marks = sender.subscribe();
        drop(sender);
        let deadline = self.lease.deadline().unwrap_or_else(LeaseDeadline::unlimited);
        let (mut saved, mut saved_at, mut has_ended) = (None::<Mark>, Instant::now(), false);
        loop {
            let durable = durable_everywhere(&marks.borrow_and_update());
            let unsaved = durable.and_then(|mark| self.unsaved(mark, saved.as_ref()));
            if let Some(mark) = &unsaved {
                self.shared.lag().note_durable(&mark.checkpoint, mark.next_version);
            }
            let next_save = saved_at + self.pause(saved.as_ref(), unsaved.as_ref());
            let has_backlog = saved.as_ref().is_some_and(|it| it.checkpoint.has_pending_backlog());
            match unsaved {
                Some(mark) if mark.is_barrier || has_ended || next_save <= Instant::now() => {
                    self.save(&mark, saved.as_ref()).await?;
                    progress.send_modify(|progress| {
                        progress.released = progress.released.max(mark.number);
                        progress.versions_end =
                            progress.versions_end.max(mark.checkpoint.versions_end);
                    });
                    (saved, saved_at) = (Some(mark), Instant::now());
                }
                None if has_ended => {
                    self.shared.holds.close(&self.requests).await?;
                    self.lease.close().await;
                    return Ok(());
                }
                _ => tokio::select! {
                    error = deadline.ended() => return Err(error),
                    changed = marks.changed() => has_ended = changed.is_err(),
                    () = sleep_until(next_save), if unsaved.is_some() => {}
                    // Nothing says when a backlog has drained.
                    () = sleep(IDLE_SAVE_INTERVAL), if has_backlog => {}
                },
            }
        }
    }

    /// The mark with the sinks as they are now, unless that has been saved.
    fn unsaved(&self, mut mark: Mark, saved: Option<&Mark>) -> Option<Mark> {
        mark.checkpoint.sinks = Some(self.shared.sinks.current());
        let is_new = |saved: &Mark| {
            saved.number < mark.number
                || (!self.is_saved_by_sink && saved.checkpoint.sinks != mark.checkpoint.sinks)
        };
        saved.is_none_or(is_new).then_some(mark)
    }

    fn pause(&self, saved: Option<&Mark>, unsaved: Option<&Mark>) -> Duration {
        let progress = |mark: &Mark| (mark.next_version, mark.requests.len());
        match saved.map(progress) {
            None => Duration::ZERO,
            same if same == unsaved.map(progress) && !self.is_saved_by_sink => IDLE_SAVE_INTERVAL,
            _ => SAVE_INTERVAL,
        }
    }

    async fn save(&mut self, mark: &Mark, earlier: Option<&Mark>) -> Result<()> {
        if !self.is_saved_by_sink && earlier.is_none_or(|it| it.checkpoint != mark.checkpoint) {
            self.lease.save(&mark.checkpoint.stamped()).await?;
        }
        self.shared.record_save(&mark.checkpoint, mark.number);
        if !mark.is_lost {
            self.confirm.send_replace(Some(mark.checkpoint.position.clone()));
        }
        for request in &mark.requests[earlier.map_or(0, |it| it.requests.len())..] {
            self.requests.remove(request).await?;
        }
        self.shared.holds.tidy(&self.requests, Some(mark.next_version)).await
    }
}
