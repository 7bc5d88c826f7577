//! Saves the newest checkpoint that every consumer has acknowledged.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, time::Instant};

use super::{Mark, shared::Shared};
use crate::{Lease, Position, Result, snapshot::Requests};

/// The least time between two saves that nothing waits for.
const SAVE_INTERVAL: Duration = Duration::from_millis(250);
/// The same, with no event between them. A save in the source's own database moves its log, and so
/// calls for the next.
const IDLE_SAVE_INTERVAL: Duration = Duration::from_secs(2);

/// What the dispatcher may go on to do.
#[derive(Default)]
pub(super) struct Progress {
    /// Barriers up to this mark no longer hold.
    pub(super) released: u64,
    pub(super) versions_end: u64,
}

/// Each consumer's latest durable mark.
#[derive(Default)]
pub(super) struct Acks {
    marks: watch::Sender<Vec<Option<Mark>>>,
    progress: watch::Sender<Progress>,
}

impl Acks {
    pub(super) fn consumer(&self) -> Acker {
        let slot = self.marks.borrow().len();
        self.marks.send_modify(|marks| marks.push(None));
        Acker { slot, marks: self.marks.clone(), progress: self.progress.clone() }
    }

    pub(super) fn progress(&self) -> watch::Receiver<Progress> {
        self.progress.subscribe()
    }
}

/// One consumer's voice. The saver ends, after a last save, when all of them are dropped.
pub(super) struct Acker {
    slot: usize,
    marks: watch::Sender<Vec<Option<Mark>>>,
    progress: watch::Sender<Progress>,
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

    /// Lets the dispatcher past a barrier that has not been saved.
    pub(super) fn waive(&self, barrier: &Mark) {
        self.progress
            .send_modify(|progress| progress.released = progress.released.max(barrier.number));
    }
}

fn durable_everywhere(marks: &[Option<Mark>]) -> Option<Mark> {
    marks.iter().min_by_key(|mark| mark.as_ref().map(|mark| mark.number))?.clone()
}

pub(super) struct Saver {
    pub(super) lease: Box<dyn Lease>,
    /// An exactly-once sink has stored a mark by the time it acknowledges it.
    pub(super) sink_saves: bool,
    pub(super) confirm: watch::Sender<Option<Position>>,
    pub(super) requests: Arc<Requests>,
    pub(super) shared: Arc<Shared>,
}

impl Saver {
    fn pause(&self, saved: Option<&Mark>, unsaved: Option<&Mark>) -> Duration {
        let progress = |mark: &Mark| (mark.next_version, mark.requests.len());
        match saved.map(progress) {
            None => Duration::ZERO,
            same if same == unsaved.map(progress) && !self.sink_saves => IDLE_SAVE_INTERVAL,
            _ => SAVE_INTERVAL,
        }
    }

    pub(super) async fn run(mut self, acks: Acks) -> Result<()> {
        let Acks { marks: sender, progress } = acks;
        let mut marks = sender.subscribe();
        drop(sender);
        let tenure = self.lease.tenure();
        let mut deposed = std::pin::pin!(async {
            match tenure {
                Some(tenure) => tenure.ended().await,
                None => std::future::pending().await,
            }
        });
        let (mut saved, mut saved_at, mut ended) = (None::<Mark>, Instant::now(), false);
        loop {
            let is_new =
                |mark: &Mark| saved.as_ref().is_none_or(|saved| saved.number < mark.number);
            let unsaved = durable_everywhere(&marks.borrow_and_update()).filter(is_new);
            if let Some(mark) = &unsaved {
                self.shared.lag().note_durable(&mark.checkpoint, mark.next_version);
            }
            let next_save = saved_at + self.pause(saved.as_ref(), unsaved.as_ref());
            match unsaved {
                Some(mark) if mark.barrier || ended || next_save <= Instant::now() => {
                    if !self.sink_saves
                        && saved.as_ref().is_none_or(|saved| saved.checkpoint != mark.checkpoint)
                    {
                        self.lease.save(&mark.checkpoint).await?;
                    }
                    self.shared.record_save(&mark.checkpoint);
                    if !mark.is_lost {
                        self.confirm.send_replace(Some(mark.checkpoint.position.clone()));
                    }
                    let Requests { store, cx, .. } = &*self.requests;
                    for request in &mark.requests[saved.map_or(0, |saved| saved.requests.len())..] {
                        store.remove_request(cx, request).await?;
                    }
                    progress.send_modify(|progress| {
                        progress.released = progress.released.max(mark.number);
                        progress.versions_end = mark.checkpoint.versions_end;
                    });
                    (saved, saved_at) = (Some(mark), Instant::now());
                }
                None if ended => {
                    self.lease.close().await;
                    return Ok(());
                }
                _ => tokio::select! {
                    error = &mut deposed => return Err(error),
                    changed = marks.changed() => ended = changed.is_err(),
                    () = tokio::time::sleep_until(next_save), if unsaved.is_some() => {}
                },
            }
        }
    }
}
