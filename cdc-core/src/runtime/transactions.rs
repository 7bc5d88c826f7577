//! The pull stream, a transaction at a time.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures::{Stream, StreamExt};

use super::{status::Status, stream::ChangeStream};
use crate::{
    checkpoint::Checkpoint,
    error::{Error, Result},
    model::{Batch, Change, Event},
};

/// A pipeline that your own loop reads, as a `Stream` of whole transactions. Polling it is cancel-safe.
///
/// A chunk of a snapshot is one too, and so are all the existing rows of a table with no key. Kafka's
/// messages have no transactions, and come some at a time.
#[must_use = "dropping the stream stops the pipeline"]
pub struct TransactionStream {
    stream: ChangeStream,
    most_bytes: usize,
    /// Those of the transaction under way, and their size.
    batches: Vec<Batch>,
    bytes: usize,
    has_failed: bool,
}

/// The events from one checkpoint to the next.
#[derive(Clone, Debug)]
pub struct WholeTransaction {
    batches: Vec<Batch>,
    checkpoint: Checkpoint,
}

impl WholeTransaction {
    /// Every event, up to its commit.
    pub fn events(&self) -> impl DoubleEndedIterator<Item = Event<'_>> {
        self.batches.iter().flat_map(Batch::events)
    }

    /// As [`Batch::changes`].
    pub fn changes(&self) -> impl DoubleEndedIterator<Item = Change<'_>> {
        self.batches.iter().flat_map(Batch::changes)
    }

    /// Where to resume after it.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }
}

impl TransactionStream {
    pub(super) fn new(stream: ChangeStream, most_bytes: usize) -> Self {
        Self { stream, most_bytes, batches: Vec::new(), bytes: 0, has_failed: false }
    }

    /// Waits for the next. `None` means that the pipeline has ended. It is cancel-safe.
    pub async fn try_next(&mut self) -> Result<Option<WholeTransaction>> {
        self.next().await.transpose()
    }

    /// Says that it and all before it are dealt with. Any that is not when you ask for the next can
    /// come again, after an [`Event::Restart`].
    pub fn commit(&mut self, transaction: &WholeTransaction) {
        transaction.batches.last().into_iter().for_each(|last| self.stream.commit(last));
    }

    /// What the pipeline is doing now.
    pub fn status(&self) -> Status {
        self.stream.status()
    }

    /// As [`ChangeStream::caught_up`].
    pub fn caught_up(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.stream.caught_up()
    }

    /// As [`ChangeStream::snapshot`]. If you store the checkpoints, the request is in one of the next.
    pub async fn snapshot(
        &mut self,
        tables: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<()> {
        self.stream.snapshot(tables).await
    }

    /// As [`ChangeStream::close`].
    pub async fn close(self) -> Result<()> {
        self.stream.close().await
    }

    fn add(&mut self, batch: Batch) -> Result<Option<WholeTransaction>> {
        let receipt = self.stream.receipt(&batch);
        let earlier = self.batches.last().and_then(|it| self.stream.receipt(it));
        // A transaction that a restart has cut off comes again.
        if earlier.zip(receipt).is_none_or(|(earlier, it)| !it.has_attempt_of(earlier)) {
            (self.batches, self.bytes) = (Vec::new(), 0);
        }
        let checkpoint = receipt.and_then(|it| it.checkpoint()).cloned();
        self.bytes += batch.memory_bytes();
        self.batches.push(batch);
        if self.bytes > self.most_bytes {
            let (batches, most) = (std::mem::take(&mut self.batches), self.most_bytes);
            let first = batches.iter().flat_map(Batch::events).find_map(|it| it.meta());
            let id = first.map_or("", |meta| meta.transaction().id());
            self.has_failed = true;
            return Err(Error::fatal(format!("transaction {id} needs more than {most} bytes"))
                .with_hint("raise the limit, or read the stream by batches"));
        }
        let whole = |checkpoint| WholeTransaction {
            batches: std::mem::take(&mut self.batches),
            checkpoint,
        };
        Ok(checkpoint.map(whole))
    }
}

impl Stream for TransactionStream {
    type Item = Result<WholeTransaction>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while !self.has_failed
            && let Some(batch) = ready!(self.stream.poll_next_unpin(cx))
        {
            if let Some(item) = batch.and_then(|batch| self.add(batch)).transpose() {
                return Poll::Ready(Some(item));
            }
        }
        Poll::Ready(None)
    }
}

opaque_debug!(TransactionStream);
