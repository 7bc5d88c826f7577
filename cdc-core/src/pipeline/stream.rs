use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::{Stream, StreamExt};
use tokio::sync::{mpsc, oneshot};

use super::{Delivery, Mark, Pipeline, Reloader, Status, queue, saver::Acker};
use crate::{Batch, Result};

/// A pipeline that your own loop reads, as a `Stream` of batches. Polling it is cancel-safe.
///
/// Transient errors are retried inside, and show as [`Event::Restart`](crate::Event::Restart). An
/// error that it yields is its last item.
#[must_use = "dropping the stream stops the pipeline"]
pub struct ChangeStream {
    pipeline: Pipeline,
    taps: mpsc::UnboundedReceiver<Tap>,
    tap: Option<Tap>,
    early: Option<Batch>,
    ended: bool,
}

impl ChangeStream {
    pub(super) async fn open(
        pipeline: Pipeline,
        taps: mpsc::UnboundedReceiver<Tap>,
    ) -> Result<Self> {
        let shared = pipeline.shared.clone();
        let mut stream = Self { pipeline, taps, tap: None, early: None, ended: false };
        // The starting position is saved only as the stream is polled.
        tokio::select! {
            biased;
            ready = shared.ready() => ready?,
            first = stream.try_next() => stream.early = first?,
        }
        Ok(stream)
    }

    /// Waits for the next batch. `None` means that the pipeline has ended. It is cancel-safe.
    pub async fn try_next(&mut self) -> Result<Option<Batch>> {
        self.next().await.transpose()
    }

    /// Says that this batch and all before it are dealt with, so they need not come again.
    ///
    /// Nothing else acknowledges a batch. The checkpoint moves to the last whole transaction, and
    /// is saved in the background. If every earlier batch is committed when a schema change comes,
    /// and that is committed before the next is asked for, it is a barrier as it is for a sink.
    pub fn commit(&mut self, batch: &Batch) {
        if let (Some(tap), Some(receipt)) = (&mut self.tap, &batch.receipt) {
            tap.commit(receipt);
        }
    }

    /// What the pipeline is doing now.
    pub fn status(&self) -> Status {
        self.pipeline.status()
    }

    /// As [`Pipeline::snapshot`].
    pub async fn snapshot(
        &mut self,
        tables: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<()> {
        self.pipeline.snapshot(tables).await
    }

    /// As [`Pipeline::reloader`].
    pub fn reloader(&self) -> Reloader {
        self.pipeline.reloader()
    }

    /// Stops the pipeline, and saves what has been committed.
    pub async fn close(self) -> Result<()> {
        self.pipeline.shared.request_stop();
        drop((self.tap, self.taps));
        self.pipeline.join().await
    }
}

impl Stream for ChangeStream {
    type Item = Result<Batch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Some(batch) = self.early.take() {
            return Poll::Ready(Some(Ok(batch)));
        }
        while !self.ended {
            if let Some(tap) = &mut self.tap {
                match ready!(tap.poll_batch(cx)) {
                    Some(batch) => return Poll::Ready(Some(Ok(batch))),
                    // The tap stays, so that a commit after the last batch is still saved.
                    None if tap.finished.try_recv().is_ok() => self.ended = true,
                    None => self.tap = None,
                }
            } else if let Some(tap) = ready!(self.taps.poll_recv(cx)) {
                self.tap = Some(tap);
            } else {
                self.ended = true;
                return Poll::Ready(self.pipeline.shared.outcome().and_then(Result::err).map(Err));
            }
        }
        Poll::Ready(None)
    }
}

/// The stream's end of one attempt.
pub(super) struct Tap {
    queue: queue::Receiver<Delivery>,
    acker: Acker,
    finished: oneshot::Receiver<()>,
    identity: Arc<()>,
    latest: Option<Mark>,
    delivered: u64,
    committed: u64,
}

/// Travels in a batch, so that batches which are never committed cost the stream no memory.
pub(crate) struct Receipt {
    tap: Arc<()>,
    number: u64,
    mark: Option<Mark>,
}

impl Tap {
    pub(super) fn new(
        queue: queue::Receiver<Delivery>,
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

    fn poll_batch(&mut self, cx: &mut Context<'_>) -> Poll<Option<Batch>> {
        loop {
            // A reader that commits only now and then would wait for ever at a barrier.
            if let Some(mark) =
                self.latest.as_ref().filter(|mark| mark.barrier && self.committed < self.delivered)
            {
                self.acker.waive(mark);
            }
            let Some((delivery, _charge)) = ready!(self.queue.poll_recv(cx)) else {
                return Poll::Ready(None);
            };
            self.latest = delivery.mark.or(self.latest.take());
            if let Some(mut batch) = delivery.batch {
                self.delivered += 1;
                let receipt = Receipt {
                    tap: self.identity.clone(),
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

    fn commit(&mut self, receipt: &Receipt) {
        // A batch from before a restart comes again anyway.
        if Arc::ptr_eq(&receipt.tap, &self.identity) {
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
