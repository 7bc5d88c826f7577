use std::{collections::VecDeque, fmt};

use futures::future::BoxFuture;
use tokio::time::Instant;

use super::{
    Sink,
    context::SinkContext,
    flush::{Flushed, Opened},
};
use crate::{
    checkpoint::Checkpoint,
    error::{Error, ErrorKind, Result},
    model::Batch,
};

/// The most flushes that may wait for their confirmation.
const MOST_UNCONFIRMED: usize = 4;

/// Calls a sink as its [contract](Sink) says. A pipeline has one for each sink, and so has a sink
/// that feeds another, such as a spool.
///
/// Give it batches, and a *mark* at the end of each transaction. [Flush](Self::flush) it at its
/// [deadline](Self::flush_deadline). It hands a mark back once all before that is durable. After an
/// error, or a cancelled call other than [`wait`](Self::wait), drop it and open another.
pub struct SinkDriver<'a, Mark> {
    sink: &'a mut dyn Sink,
    cx: &'a SinkContext,
    policy: Opened,
    unflushed: Option<Unflushed>,
    /// The latest that no flush has covered.
    mark: Option<(Checkpoint, Mark)>,
    is_in_transaction: bool,
    confirmations: Confirmations<'a, Mark>,
}

struct Unflushed {
    rows: usize,
    bytes: usize,
    since: Instant,
}

struct Confirmations<'a, Mark> {
    waiting: VecDeque<(BoxFuture<'static, Result<()>>, Mark)>,
    on_durable: Box<dyn FnMut(Mark) + Send + 'a>,
}

impl<Mark> Confirmations<'_, Mark> {
    /// Waits until no more than so many are left. It is cancel-safe.
    async fn drain_to(&mut self, left: usize) -> Result<()> {
        while self.waiting.len() > left {
            self.waiting[0].0.as_mut().await?;
            self.waiting.pop_front().into_iter().for_each(|(_, mark)| (self.on_durable)(mark));
        }
        Ok(())
    }

    /// A confirmation makes progress only while it is polled.
    async fn beside<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            Err(error) = self.drain_to(0) => Err(error),
            outcome = work => outcome,
        }
    }
}

impl<'a, Mark> SinkDriver<'a, Mark> {
    /// Opens the sink. `on_durable` gets marks in their order, and not every one.
    pub async fn open(
        sink: &'a mut dyn Sink,
        cx: &'a SinkContext,
        on_durable: impl FnMut(Mark) + Send + 'a,
    ) -> Result<Self> {
        let policy = sink.open(cx).await?;
        cx.retain_downtimes(|_| policy.keeps_downtimes);
        Ok(Self {
            sink,
            cx,
            policy,
            unflushed: None,
            mark: None,
            is_in_transaction: false,
            confirmations: Confirmations {
                waiting: VecDeque::new(),
                on_durable: Box::new(on_durable),
            },
        })
    }

    /// What the sink said when it was opened.
    pub fn policy(&self) -> &Opened {
        &self.policy
    }

    /// Whether a batch has been written since the last mark.
    pub fn is_in_transaction(&self) -> bool {
        self.is_in_transaction
    }

    /// Whether the next flush has anything to make durable.
    pub fn has_unflushed(&self) -> bool {
        self.unflushed.is_some()
    }

    /// Writes the next batch.
    pub async fn write(&mut self, batch: Batch) -> Result<()> {
        let unflushed = self.unflushed();
        unflushed.rows += batch.change_count();
        unflushed.bytes += batch.memory_bytes();
        self.is_in_transaction = true;
        let (sink, cx) = (&mut *self.sink, self.cx);
        let write = async {
            cx.confirm_ownership().await?;
            sink.write(batch).await
        };
        self.confirmations.beside(write).await
    }

    /// Says that what has been written ends with a transaction, at this checkpoint.
    pub fn mark(&mut self, at: Checkpoint, mark: Mark) {
        // To a sink that stores the checkpoint, a bare position is something to flush too.
        if self.cx.stores_checkpoint() {
            self.unflushed();
        }
        self.mark = Some((at, mark));
        self.is_in_transaction = false;
    }

    /// When to flush, which may be now. There is none inside a transaction, or with no new mark.
    pub fn flush_deadline(&self) -> Option<Instant> {
        self.mark.as_ref().filter(|_| !self.is_in_transaction)?;
        match &self.unflushed {
            Some(it) => it.since.checked_add(self.policy.max_delay(it.rows, it.bytes)),
            None => Some(Instant::now()),
        }
    }

    /// Flushes up to the latest mark, if there is a new one. Its confirmation may come later.
    pub async fn flush(&mut self) -> Result<()> {
        let Some((mut at, mark)) = self.mark.take() else { return Ok(()) };
        let confirmation: BoxFuture<'static, _> = match self.unflushed.take() {
            Some(_) => {
                let (sink, cx) = (&mut *self.sink, self.cx);
                at.sinks = cx.stores_checkpoint().then(|| cx.roster.current());
                let flush = async {
                    cx.confirm_ownership().await?;
                    Ok((Instant::now(), sink.flush(&at).await?))
                };
                let (started, flushed) = self.confirmations.beside(flush).await?;
                Box::pin(timed(flushed, started, cx.flush_times.clone()))
            }
            None => Box::pin(Flushed::done().confirmed()),
        };
        self.confirmations.waiting.push_back((confirmation, mark));
        self.confirmations.drain_to(MOST_UNCONFIRMED - 1).await
    }

    /// Flushes, and waits for every confirmation.
    pub async fn settle(&mut self) -> Result<()> {
        self.flush().await?;
        self.confirmed().await
    }

    /// Waits for the confirmation of every flush so far.
    pub async fn confirmed(&mut self) -> Result<()> {
        self.confirmations.drain_to(0).await
    }

    /// Waits for the caller's next input, and takes confirmations meanwhile.
    pub async fn wait<T>(&mut self, input: impl Future<Output = T>) -> Result<T> {
        self.confirmations.beside(async { Ok(input.await) }).await
    }

    /// Writes and flushes a batch by itself, once the driver has [settled](Self::settle). If the
    /// sink has a fatal error for it, this returns that error, and opens the sink again.
    pub async fn offer(&mut self, batch: Batch, at: &Checkpoint) -> Result<Option<Error>> {
        self.cx.confirm_ownership().await?;
        let outcome = async {
            self.sink.write(batch).await?;
            self.sink.flush(at).await?.confirmed().await
        };
        match outcome.await {
            Err(refusal) if refusal.kind() == ErrorKind::Fatal => {
                self.sink.open(self.cx).await.map(|_| Some(refusal))
            }
            outcome => outcome.map(|()| None),
        }
    }

    fn unflushed(&mut self) -> &mut Unflushed {
        self.unflushed.get_or_insert_with(|| Unflushed { rows: 0, bytes: 0, since: Instant::now() })
    }
}

async fn timed(flushed: Flushed, started: Instant, times: metrics::Histogram) -> Result<()> {
    flushed.confirmed().await.map(|()| times.record(started.elapsed()))
}

impl<Mark> fmt::Debug for SinkDriver<'_, Mark> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SinkDriver").field("cx", self.cx).finish_non_exhaustive()
    }
}
