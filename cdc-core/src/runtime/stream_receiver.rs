use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::sync::oneshot;

use super::{
    delivery::{Delivery, Mark},
    saver::Acker,
};
use crate::{model::Batch, queue::QueueReceiver};

/// The stream's end of one attempt.
pub(super) struct StreamReceiver {
    queue: QueueReceiver<Delivery>,
    acker: Acker,
    finished: oneshot::Receiver<()>,
    identity: Arc<()>,
    latest: Option<Mark>,
    delivered: u64,
    committed: u64,
}

/// Travels in a batch, so that batches which are never committed cost the stream no memory.
pub(super) struct Receipt {
    stream: Arc<()>,
    receiver: Arc<()>,
    number: u64,
    mark: Option<Mark>,
}

impl Receipt {
    /// There is none unless that stream yielded the batch.
    pub(super) fn of<'a>(batch: &'a Batch, stream: &Arc<()>) -> Option<&'a Self> {
        batch.receipt.as_ref()?.downcast_ref::<Self>().filter(|it| Arc::ptr_eq(&it.stream, stream))
    }
}

impl StreamReceiver {
    pub(super) fn new(
        queue: QueueReceiver<Delivery>,
        acker: Acker,
        finished: oneshot::Receiver<()>,
    ) -> Self {
        Self {
            queue,
            acker,
            finished,
            identity: Arc::new(()),
            latest: None,
            delivered: 0,
            committed: 0,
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
            let Some((delivery, _charge)) = ready!(self.queue.poll_recv(cx)) else {
                return Poll::Ready(None);
            };
            self.latest = delivery.mark.or(self.latest.take());
            if let Some(mut batch) = delivery.batches.into_iter().flatten().next() {
                self.delivered += 1;
                let receipt = Receipt {
                    stream: stream.clone(),
                    receiver: self.identity.clone(),
                    number: self.delivered,
                    mark: self.latest.clone(),
                };
                batch.receipt = Some(Arc::new(receipt));
                return Poll::Ready(Some(batch));
            }
            if self.committed == self.delivered {
                self.acknowledge(self.latest.clone());
            }
        }
    }

    pub(super) fn commit(&mut self, receipt: &Receipt) {
        // A batch from before a restart comes again anyway.
        if Arc::ptr_eq(&receipt.receiver, &self.identity) {
            self.committed = self.committed.max(receipt.number);
            let mark = if self.committed == self.delivered { &self.latest } else { &receipt.mark };
            self.acknowledge(mark.clone());
        }
    }

    fn acknowledge(&self, mark: Option<Mark>) {
        if let Some(mark) = mark {
            self.acker.durable(mark);
        }
    }
}
