//! Takes deliveries from the queue to a sink's driver, and acknowledges what is durable.
//!
//! Each sink has a worker, unless one of them stores the checkpoint. That sink may commit only what
//! the others have made durable. With a queue each, it would wait for sinks that can be inside a
//! later transaction, whose end waits for room in its own queue. So one worker moves them all in step.

use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, timeout_at};

use super::{
    delivery::{Delivery, Mark},
    parts::Parts,
    saver::Acker,
    shared::Shared,
    tasks::Failure,
};
use crate::{
    checkpoint::Checkpoint,
    error::Result,
    queue::QueueReceiver,
    sink::{Opened, Sink, SinkContext, SinkDriver},
};

/// `contexts` are those of its sinks, of which only the last may store the checkpoint.
pub(super) async fn run_worker(
    parts: &Parts,
    shared: &Shared,
    contexts: Vec<SinkContext>,
    queue: QueueReceiver<Delivery>,
    acker: Acker,
) -> Result<(), Failure> {
    let mut sinks = join_all(contexts.iter().map(|cx| parts.sinks[cx.index].sink.lock())).await;
    let run = async {
        let count = sinks.len();
        let opening = (1..).zip(&mut sinks).zip(&contexts).map(|((number, sink), cx)| {
            NamedDriver::open(&mut ***sink, cx, Some(&acker).filter(|_| number == count))
        });
        let mut others = try_join_all(opening).await?;
        let Some(last) = others.pop() else { return Ok(None) };
        Worker { others, last }.run(queue, shared).await
    };
    let last_checkpoint = run.await.map_err(Failure::Downstream)?;
    let close = async {
        let mut all: Vec<_> = sinks.iter_mut().zip(&contexts).collect();
        let Some((last, cx)) = all.pop() else { return Ok(()) };
        try_join_all(all.into_iter().map(|(sink, cx)| async { named(cx, sink.close().await) }))
            .await?;
        if let Some(at) = last_checkpoint.filter(|_| cx.stores_checkpoint()) {
            named(cx, save_backlogs(&mut ***last, cx, at).await)?;
        }
        named(cx, last.close().await)
    };
    close.await.map_err(Failure::Upstream)
}

/// The other sinks may have drained their backlogs as they closed, which the last flush did not know.
async fn save_backlogs(sink: &mut dyn Sink, cx: &SinkContext, mut at: Checkpoint) -> Result<()> {
    let sinks = cx.roster.current();
    if sinks.iter().all(|sink| sink.backlog.is_none()) {
        return Ok(());
    }
    at.sinks = Some(sinks);
    cx.confirm_ownership().await?;
    sink.flush(&at).await?.confirmed().await
}

fn named<T>(cx: &SinkContext, outcome: Result<T>) -> Result<T> {
    outcome.map_err(|error| error.context(format_args!("sink {}", cx.name())))
}

struct NamedDriver<'a> {
    cx: &'a SinkContext,
    driver: SinkDriver<'a, Mark>,
    needs_healing: bool,
}

impl<'a> NamedDriver<'a> {
    async fn open(
        sink: &'a mut dyn Sink,
        cx: &'a SinkContext,
        acker: Option<&'a Acker>,
    ) -> Result<Self> {
        let acknowledge =
            move |mark| acker.into_iter().zip([mark]).for_each(|(it, mark)| it.durable(mark));
        let is_mirror = sink.is_mirror();
        let driver = named(cx, SinkDriver::open(sink, cx, acknowledge).await)?;
        named(cx, cx.adopt_backlog(driver.policy().backlog.clone()).await)?;
        let Opened { follows_unlogged_changes, backlog, .. } = driver.policy();
        // A spool keeps neither the order between consumers nor the rows that a change removes.
        let needs_healing = is_mirror && (!follows_unlogged_changes || backlog.is_some());
        Ok(Self { cx, driver, needs_healing })
    }

    async fn take(&mut self, delivery: &Delivery) -> Result<()> {
        if let Some(batch) = &delivery.batches[self.cx.index] {
            if self.needs_healing {
                named(
                    self.cx,
                    self.driver.wait(self.cx.heal_unlogged_changes(batch)).await.flatten(),
                )?;
            }
            named(self.cx, self.driver.write(batch.clone()).await)?;
        }
        if let Some(mark) = &delivery.mark {
            self.driver.mark(mark.checkpoint.clone(), mark.clone());
        }
        Ok(())
    }
}

struct Worker<'a> {
    others: Vec<NamedDriver<'a>>,
    last: NamedDriver<'a>,
}

impl Worker<'_> {
    /// Returns the last checkpoint, unless it ends inside a transaction.
    async fn run(
        mut self,
        mut queue: QueueReceiver<Delivery>,
        shared: &Shared,
    ) -> Result<Option<Checkpoint>> {
        let (mut is_at_barrier, mut last_checkpoint) = (false, None);
        while self.is_in_transaction() || !shared.is_drain_over() {
            let deadline = self.flush_deadline();
            if std::mem::take(&mut is_at_barrier) || deadline.is_some_and(|it| it <= Instant::now())
            {
                self.flush().await?;
                continue;
            }
            let next = async {
                match deadline {
                    Some(deadline) => timeout_at(deadline, queue.recv()).await,
                    None => Ok(queue.recv().await),
                }
            };
            match named(self.last.cx, self.last.driver.wait(next).await)? {
                Ok(Some((delivery, _charge))) => {
                    is_at_barrier = delivery.mark.as_ref().is_some_and(|mark| mark.is_barrier);
                    last_checkpoint = delivery.mark.as_ref().map(|mark| mark.checkpoint.clone());
                    let all = self.others.iter_mut().chain([&mut self.last]);
                    try_join_all(all.map(|sink| sink.take(&delivery))).await?;
                }
                Ok(None) => break,
                Err(_elapsed) => {}
            }
        }
        // Part of a transaction must not be committed under the checkpoint before it.
        if !(self.is_in_transaction() && self.last.cx.stores_checkpoint()) {
            self.flush().await?;
        }
        named(self.last.cx, self.last.driver.confirmed().await).map(|()| last_checkpoint)
    }

    fn is_in_transaction(&self) -> bool {
        self.others.iter().chain([&self.last]).any(|sink| sink.driver.is_in_transaction())
    }

    fn flush_deadline(&self) -> Option<Instant> {
        let others = self.others.iter().filter(|sink| sink.driver.has_unflushed());
        let deadlines = others.chain([&self.last]).filter_map(|sink| sink.driver.flush_deadline());
        deadlines.min().filter(|_| !self.is_in_transaction())
    }

    async fn flush(&mut self) -> Result<()> {
        let others =
            self.others.iter_mut().map(|it| async { named(it.cx, it.driver.settle().await) });
        named(self.last.cx, self.last.driver.wait(try_join_all(others)).await)??;
        named(self.last.cx, self.last.driver.flush().await)
    }
}
