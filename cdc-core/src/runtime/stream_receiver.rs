use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    sync::oneshot,
    time::{Sleep, sleep},
};

use super::{
    delivery::{Delivery, Mark},
    saver::Acker,
};
use crate::{checkpoint::Checkpoint, model::Batch, queue::QueueReceiver};

/// How often a reader that stores checkpoints is given one for an idle source. Its write may move the
/// log, and so call for the next.
const IDLE_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum StreamMode {
    Batches,
    /// The reader is told of each mark that ends a transaction, by an empty batch if need be.
    Transactions,
    /// It also stores the checkpoints. The source may be told of none that it has not been given.
    Checkpoints,
}

/// The stream's end of one attempt.
pub(super) struct StreamReceiver {
    queue: QueueReceiver<Delivery>,
    acker: Acker,
    finished: oneshot::Receiver<()>,
    identity: Arc<()>,
    latest: Option<Mark>,
    delivered: u64,
    committed: u64,
    mode: StreamMode,
    is_in_transaction: bool,
    /// When to tell the reader of the latest mark, if it has not been.
    idle: Option<Pin<Box<Sleep>>>,
}

/// Travels in a batch, so that batches which are never committed cost the stream no memory.
pub(super) struct Receipt {
    stream: Arc<()>,
    receiver: Arc<()>,
    number: u64,
    mark: Option<Mark>,
    ends_transaction: bool,
}

impl Receipt {
    /// There is none unless that stream yielded the batch.
    pub(super) fn of<'a>(batch: &'a Batch, stream: &Arc<()>) -> Option<&'a Self> {
        batch.receipt.as_ref()?.downcast_ref::<Self>().filter(|it| Arc::ptr_eq(&it.stream, stream))
    }

    /// There is none if its batch ends inside a transaction.
    pub(super) fn checkpoint(&self) -> Option<&Checkpoint> {
        self.mark.as_ref().filter(|_| self.ends_transaction).map(|mark| &mark.checkpoint)
    }

    pub(super) fn has_attempt_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.receiver, &other.receiver)
    }
}

impl StreamReceiver {
    pub(super) fn new(
        queue: QueueReceiver<Delivery>,
        acker: Acker,
        finished: oneshot::Receiver<()>,
        mode: StreamMode,
    ) -> Self {
        Self {
            queue,
            acker,
            finished,
            identity: Arc::new(()),
            latest: None,
            delivered: 0,
            committed: 0,
            mode,
            is_in_transaction: false,
            idle: None,
        }
    }

    /// Once its queue has ended: whether no other attempt follows.
    pub(super) fn is_finished(&mut self) -> bool {
        self.finished.try_recv().is_ok()
    }

    pub(super) fn poll_batch(
        &mut self,
        stream: &Arc<()>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Batch>> {
        loop {
            // A reader that commits only now and then would wait for ever at a barrier.
            if let Some(mark) = self
                .latest
                .as_ref()
                .filter(|mark| mark.is_barrier && self.committed < self.delivered)
            {
                self.acker.waive(mark);
            }
            if self.idle.as_mut().is_some_and(|idle| idle.as_mut().poll(cx).is_ready()) {
                return Poll::Ready(Some(self.with_receipt(Batch::default(), stream)));
            }
            let Some((delivery, _charge)) = ready!(self.queue.poll_recv(cx)) else {
                return Poll::Ready(
                    self.idle.is_some().then(|| self.with_receipt(Batch::default(), stream)),
                );
            };
            let was_in_transaction = self.is_in_transaction;
            let is_due =
                self.mode == StreamMode::Checkpoints && self.is_urgent(delivery.mark.as_ref());
            let stored = delivery.mark.as_ref().filter(|_| self.mode == StreamMode::Checkpoints);
            stored.into_iter().for_each(|mark| self.acker.allow_versions(mark));
            // Its reader has no store for requests, so a checkpoint must wait until it has taken them in.
            self.is_in_transaction =
                delivery.mark.is_none() || stored.is_some_and(|it| it.lacks_requests);
            self.latest = delivery.mark.or(self.latest.take());
            let batch = delivery.batches.into_iter().flatten().next();
            let ends_transaction = was_in_transaction && !self.is_in_transaction;
            if batch.is_some() || is_due || (ends_transaction && self.mode != StreamMode::Batches) {
                return Poll::Ready(Some(self.with_receipt(batch.unwrap_or_default(), stream)));
            }
            if self.mode != StreamMode::Checkpoints {
                self.acknowledge_idle();
            } else if !self.is_in_transaction {
                self.idle.get_or_insert_with(|| Box::pin(sleep(IDLE_CHECKPOINT_INTERVAL)));
            }
        }
    }

    /// Whether the pipeline waits for it, or it has rows to be read that only memory knows of.
    fn is_urgent(&self, mark: Option<&Mark>) -> bool {
        let snapshots = |mark: &Mark| Arc::as_ptr(&mark.checkpoint.snapshots);
        mark.is_some_and(|it| {
            it.is_barrier || self.latest.as_ref().map(snapshots) != Some(snapshots(it))
        })
    }

    fn with_receipt(&mut self, mut batch: Batch, stream: &Arc<()>) -> Batch {
        (self.delivered, self.idle) = (self.delivered + 1, None);
        batch.receipt = Some(Arc::new(Receipt {
            stream: stream.clone(),
            receiver: self.identity.clone(),
            number: self.delivered,
            mark: self.latest.clone(),
            ends_transaction: !self.is_in_transaction,
        }));
        batch
    }

    pub(super) fn commit(&mut self, receipt: &Receipt) {
        // A batch from before a restart comes again anyway.
        if Arc::ptr_eq(&receipt.receiver, &self.identity) {
            self.committed = self.committed.max(receipt.number);
            receipt.mark.iter().for_each(|mark| self.acker.durable(mark.clone()));
            if self.mode != StreamMode::Checkpoints {
                self.acknowledge_idle();
            }
        }
    }

    /// A mark with nothing uncommitted before it needs no commit of its own.
    fn acknowledge_idle(&self) {
        if let Some(mark) = self.latest.as_ref().filter(|_| self.committed == self.delivered) {
            self.acker.durable(mark.clone());
        }
    }
}
