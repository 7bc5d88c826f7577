//! Feeds one sink, flushes it by its policy and acknowledges what it has made durable.

use metrics::Histogram;
use tokio::{sync::mpsc, time::Instant};

use super::{Delivery, Mark, queue, saver::Acker};
use crate::{Flushed, Opened, Result, Sink, SinkContext};

/// With the one being awaited and the one waiting for room, this makes the documented four.
const QUEUED_CONFIRMATIONS: usize = 2;

pub(super) async fn run(
    sink: &mut dyn Sink,
    context: &SinkContext,
    queue: queue::Receiver<Delivery>,
    acker: &Acker,
    flushes: Histogram,
) -> Result<()> {
    let policy = sink.open(context).await?;
    let (confirmations, mut pending) = mpsc::channel::<(Flushed, Mark)>(QUEUED_CONFIRMATIONS);
    let writer = Writer {
        sink: &mut *sink,
        policy,
        context,
        confirmations,
        flushes,
        mark: None,
        in_transaction: false,
        unflushed: None,
    };
    let confirm = async {
        while let Some((flushed, mark)) = pending.recv().await {
            flushed.confirmed().await?;
            acker.durable(mark);
        }
        Ok(())
    };
    tokio::try_join!(writer.run(queue), confirm).map(drop)
}

struct Writer<'a> {
    sink: &'a mut dyn Sink,
    policy: Opened,
    context: &'a SinkContext,
    confirmations: mpsc::Sender<(Flushed, Mark)>,
    flushes: Histogram,
    /// The latest mark that no flush has covered.
    mark: Option<Mark>,
    in_transaction: bool,
    unflushed: Option<Unflushed>,
}

struct Unflushed {
    rows: usize,
    bytes: usize,
    /// `None` if the policy's delay is too long for the clock.
    due: Option<Instant>,
}

impl Writer<'_> {
    async fn run(mut self, mut queue: queue::Receiver<Delivery>) -> Result<()> {
        loop {
            let due = self.unflushed.as_ref().and_then(|unflushed| unflushed.due);
            let next = match due.filter(|_| !self.in_transaction) {
                Some(due) => tokio::time::timeout_at(due, queue.recv()).await,
                None => Ok(queue.recv().await),
            };
            match next {
                Ok(Some((delivery, charge))) => {
                    self.take(delivery).await?;
                    drop(charge);
                    if self.is_due() {
                        self.flush().await?;
                    }
                }
                Err(_elapsed) => self.flush().await?,
                // Part of a transaction must not be committed under the checkpoint before it.
                Ok(None) if self.in_transaction && self.context.stores_checkpoint => return Ok(()),
                Ok(None) => return self.flush().await,
            }
        }
    }

    async fn take(&mut self, delivery: Delivery) -> Result<()> {
        // To a sink that stores the checkpoint, a bare position is something to flush too.
        if delivery.batch.is_some() || self.context.stores_checkpoint {
            let fresh = || Unflushed {
                rows: 0,
                bytes: 0,
                due: Instant::now().checked_add(self.policy.delay),
            };
            let unflushed = self.unflushed.get_or_insert_with(fresh);
            if let Some(batch) = delivery.batch {
                unflushed.rows += batch.change_count();
                unflushed.bytes += batch.memory_bytes();
                self.context.confirm_ownership().await?;
                self.sink.write(batch).await?;
            }
        }
        self.in_transaction = delivery.mark.is_none();
        self.mark = delivery.mark.or(self.mark.take());
        Ok(())
    }

    fn is_due(&self) -> bool {
        let over_limit = |unflushed: &Unflushed| {
            unflushed.rows >= self.policy.rows
                || unflushed.bytes >= self.policy.bytes
                || unflushed.due.is_some_and(|due| due <= Instant::now())
        };
        let barrier = self.mark.as_ref().is_some_and(|mark| mark.barrier);
        !self.in_transaction && (barrier || self.unflushed.as_ref().is_none_or(over_limit))
    }

    async fn flush(&mut self) -> Result<()> {
        let Some(mark) = self.mark.take() else { return Ok(()) };
        let flushed = match self.unflushed.take() {
            Some(_) => {
                self.context.confirm_ownership().await?;
                let (started, flushes) = (Instant::now(), self.flushes.clone());
                let flushed = self.sink.flush(&mark.checkpoint).await?;
                Flushed::later(async move {
                    flushed.confirmed().await.map(|()| flushes.record(started.elapsed()))
                })
            }
            None => Flushed::done(),
        };
        // The receiver is gone only after its own error, which `try_join!` returns.
        let _ = self.confirmations.send((flushed, mark)).await;
        Ok(())
    }
}
