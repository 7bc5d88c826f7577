use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::{Stream, StreamExt};
use tokio::sync::mpsc;

use super::{
    handle::Pipeline,
    reload::Reloader,
    status::Status,
    stream_receiver::{Receipt, StreamReceiver},
};
use crate::{
    error::{Error, Result},
    model::Batch,
};

/// A pipeline that your own loop reads, as a `Stream` of batches. Polling it is cancel-safe.
///
/// Transient errors are retried inside, and show as [`Event::Restart`](crate::Event::Restart). An
/// error that it yields is its last item.
#[must_use = "dropping the stream stops the pipeline"]
pub struct ChangeStream {
    pipeline: Pipeline,
    receivers: mpsc::UnboundedReceiver<StreamReceiver>,
    receiver: Option<StreamReceiver>,
    early: Option<Batch>,
    ended: bool,
    /// Tells its own batches from those of any other stream.
    identity: Arc<()>,
    /// A wrong commit, which the next call reports.
    mistake: Option<Error>,
}

impl ChangeStream {
    pub(super) fn new(
        pipeline: Pipeline,
        receivers: mpsc::UnboundedReceiver<StreamReceiver>,
    ) -> Self {
        Self {
            pipeline,
            receivers,
            receiver: None,
            early: None,
            ended: false,
            identity: Arc::new(()),
            mistake: None,
        }
    }

    /// As [`Pipeline::ready`]. It is cancel-safe.
    pub async fn ready(&mut self) -> Result<()> {
        let shared = self.pipeline.shared.clone();
        // The starting position is saved only as the stream is polled.
        tokio::select! {
            biased;
            ready = shared.ready() => ready,
            first = self.try_next() => first.map(|first| self.early = first),
        }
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
    ///
    /// A batch that this stream did not yield ends it with an error.
    pub fn commit(&mut self, batch: &Batch) {
        match (Receipt::of(batch, &self.identity), &mut self.receiver) {
            (Some(receipt), Some(receiver)) => receiver.commit(receipt),
            (Some(_), None) => {}
            (None, _) => {
                let mistake =
                    Error::fatal("a batch was committed to a stream that did not yield it");
                self.mistake =
                    Some(mistake.with_hint("commit each batch to the stream that it came from"));
                self.pipeline.shared.request_stop();
            }
        }
    }

    pub(super) fn receipt<'a>(&self, batch: &'a Batch) -> Option<&'a Receipt> {
        Receipt::of(batch, &self.identity)
    }

    /// What the pipeline is doing now.
    pub fn status(&self) -> Status {
        self.pipeline.status()
    }

    /// As [`Pipeline::caught_up`]. Go on reading and committing while you wait for it.
    pub fn caught_up(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.pipeline.caught_up()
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
        drop((self.receiver, self.receivers));
        self.pipeline.join().await.and(self.mistake.map_or(Ok(()), Err))
    }
}

impl Stream for ChangeStream {
    type Item = Result<Batch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Some(mistake) = self.mistake.take() {
            (self.ended, self.early, self.receiver) = (true, None, None);
            return Poll::Ready(Some(Err(mistake)));
        }
        if let Some(batch) = self.early.take() {
            return Poll::Ready(Some(Ok(batch)));
        }
        let identity = self.identity.clone();
        while !self.ended {
            if let Some(receiver) = &mut self.receiver {
                match ready!(receiver.poll_batch(&identity, cx)) {
                    Some(batch) => return Poll::Ready(Some(Ok(batch))),
                    // The receiver stays, so that a commit after the last batch is still saved.
                    None if receiver.is_finished() => self.ended = true,
                    None => self.receiver = None,
                }
            } else if let Some(receiver) = ready!(self.receivers.poll_recv(cx)) {
                self.receiver = Some(receiver);
            } else {
                self.ended = true;
                return Poll::Ready(self.pipeline.shared.outcome().and_then(Result::err).map(Err));
            }
        }
        Poll::Ready(None)
    }
}

opaque_debug!(ChangeStream);
