//! The delivering side. To the wrapped sink it is what a pipeline would be.

use std::{
    fs,
    sync::Arc,
    time::{Duration, SystemTime},
};

use cdc_core::{
    Batch, BatchBuilder, Checkpoint, Error, ErrorKind, Event, Flushed, Opened, Position, Result,
    Sink, SinkContext,
};
use tokio::{
    sync::{OwnedMutexGuard, mpsc},
    time::{Instant, sleep, timeout_at},
};

use super::{
    aside,
    disk::{if_found, unblock},
    ledger::{Ledger, State, Stop},
    reader::{Entry, Reader},
    records::Tally,
};

const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(10);
const RETRY_POLL: Duration = Duration::from_secs(1);

pub(super) struct Courier {
    sink: OwnedMutexGuard<Box<dyn Sink>>,
    cx: SinkContext,
    ledger: Arc<Ledger>,
    /// If events may be set aside: how much room they may take.
    aside_limit: Option<u64>,
    aside_bytes: Option<u64>,
    /// The end of the last batch that the sink was given.
    written: u64,
    /// The batches up to here are delivered one at a time, since the sink refuses one of them.
    suspect: u64,
    at: Checkpoint,
}

#[derive(Default)]
struct Unflushed {
    rows: usize,
    bytes: usize,
    since: Option<Instant>,
    mark: Option<Tally>,
}

impl Unflushed {
    fn due(&self, policy: &Opened) -> Option<Instant> {
        let since = self.mark.map(|_| self.since)?;
        since.map_or(Some(Instant::now()), |since| {
            since.checked_add(policy.patience(self.rows, self.bytes))
        })
    }
}

fn checkpoint(position: &str) -> Checkpoint {
    Checkpoint::at(Position::new("", position, String::new()))
}

fn alone(event: Event<'_>) -> Result<Batch> {
    let mut builder = BatchBuilder::new();
    builder.copy(event).map(|()| builder.finish())
}

impl Courier {
    pub(super) fn new(
        sink: OwnedMutexGuard<Box<dyn Sink>>,
        cx: SinkContext,
        ledger: Arc<Ledger>,
        aside_limit: Option<u64>,
    ) -> Self {
        Self {
            sink,
            cx,
            ledger,
            aside_limit,
            aside_bytes: None,
            written: 0,
            suspect: 0,
            at: checkpoint(""),
        }
    }

    pub(super) async fn run(mut self) -> Result<()> {
        let mut is_replay = self.ledger.progress().delivered < self.ledger.progress().durable;
        loop {
            let Err(error) = self.attempt(is_replay).await else { return self.sink.close().await };
            is_replay |= self.written > 0;
            let is_fatal = error.kind() == ErrorKind::Fatal;
            let is_unexplained =
                self.written > self.suspect.max(self.ledger.progress().delivered.bytes);
            if is_fatal && is_unexplained && self.aside_limit.is_some() {
                self.suspect = self.written;
                continue;
            }
            self.record(&error, 1);
            if is_fatal {
                return Err(error);
            }
            let folder = self.ledger.folder.display();
            self.cx
                .warnings()
                .raise("spool_retrying", format_args!("changes wait in {folder}: {error}"));
            let doublings = self.ledger.progress().attempts.clamp(1, 16) - 1;
            let is_over = |State { stop, progress, .. }: &State| match stop {
                Stop::Never => false,
                Stop::WhenEmpty => progress.delivered >= progress.durable,
                Stop::AtNextMark => true,
            };
            tokio::select! {
                () = sleep((FIRST_DELAY * (1 << doublings)).min(LONGEST_DELAY)) => {}
                ended = self.ledger.until(is_over) => return ended,
            }
        }
    }

    fn record(&self, error: &Error, failed_attempts: u64) {
        self.ledger.state.send_modify(|State { progress, .. }| {
            progress.attempts += failed_attempts;
            progress.last_error = Some((SystemTime::now(), format!("{:.1500}", error.to_string())));
        });
    }

    async fn attempt(&mut self, is_replay: bool) -> Result<()> {
        let policy = self.sink.open(&self.cx).await?;
        if !policy.may_skip_events() && self.aside_limit.take().is_some() {
            return Err(Error::fatal(
                "its sink keeps a mirror, which setting events aside would spoil",
            )
            .with_hint(
                "turn set_aside off, and see the sink's own policy for values that do not fit",
            ));
        }
        if is_replay {
            self.sink.write(alone(Event::Restart)?).await?;
        }
        let (flushes, mut pending) = mpsc::channel::<(Flushed, Tally)>(2);
        let ledger = self.ledger.clone();
        let confirm = async move {
            while let Some((flushed, mark)) = pending.recv().await {
                flushed.confirmed().await?;
                ledger.state.send_modify(|State { progress, .. }| {
                    (progress.delivered, progress.attempts) = (mark, 0)
                });
            }
            Ok(())
        };
        tokio::try_join!(self.deliver(&policy, flushes), confirm).map(drop)
    }

    async fn deliver(
        &mut self,
        policy: &Opened,
        flushes: mpsc::Sender<(Flushed, Tally)>,
    ) -> Result<()> {
        let (mut reader, mut unflushed) = (Reader::new(self.ledger.clone()), Unflushed::default());
        let (mut mark, mut next_poll) = (self.ledger.progress().delivered, Instant::now());
        let (mut is_at_mark, mut is_barrier) = (true, false);
        loop {
            let stop = self.ledger.state.borrow().stop;
            if is_at_mark {
                if stop == Stop::AtNextMark {
                    return self.flush(&mut unflushed, &flushes).await;
                }
                if std::mem::take(&mut is_barrier) {
                    self.settle(mark, &mut unflushed, &flushes).await?;
                } else if unflushed.due(policy).is_some_and(|due| due <= Instant::now()) {
                    self.flush(&mut unflushed, &flushes).await?;
                }
                if next_poll <= Instant::now() {
                    next_poll = Instant::now() + RETRY_POLL;
                    let folder = self.ledger.folder.clone();
                    for path in unblock(move || aside::list(&folder, &[aside::WANTED])).await? {
                        self.settle(mark, &mut unflushed, &flushes).await?;
                        self.retry(path).await?;
                    }
                }
            }
            match reader.next().await? {
                Some(Entry::Batch(batch, end)) => {
                    if batch.events().any(|event| matches!(event, Event::Schema(..))) {
                        self.settle(mark, &mut unflushed, &flushes).await?;
                        is_barrier = true;
                    }
                    (is_at_mark, self.written) = (false, self.written.max(end));
                    if end <= self.suspect {
                        self.deliver_suspect(batch, end).await?;
                        continue;
                    }
                    unflushed.rows += batch.change_count();
                    unflushed.bytes += batch.memory_bytes();
                    unflushed.since.get_or_insert_with(Instant::now);
                    self.sink.write(batch).await?;
                }
                Some(Entry::Mark(next, position)) => {
                    (mark, unflushed.mark, is_at_mark) = (next, Some(next), true);
                    self.at = checkpoint(&position);
                }
                None if stop != Stop::Never => return self.flush(&mut unflushed, &flushes).await,
                None => {
                    let has_news =
                        |state: &State| state.progress.durable > mark || state.stop != stop;
                    let wake = unflushed.due(policy).map_or(next_poll, |due| due.min(next_poll));
                    timeout_at(wake, self.ledger.until(has_news)).await.unwrap_or(Ok(()))?;
                }
            }
        }
    }

    async fn flush(
        &mut self,
        unflushed: &mut Unflushed,
        flushes: &mpsc::Sender<(Flushed, Tally)>,
    ) -> Result<()> {
        let Some(mark) = unflushed.mark else { return Ok(()) };
        let flushed = match std::mem::take(unflushed).since {
            Some(_) => self.sink.flush(&self.at).await?,
            None => Flushed::done(),
        };
        // The receiver is gone only after its own error, which ends the attempt.
        let _ = flushes.send((flushed, mark)).await;
        Ok(())
    }

    /// Afterwards, nothing before the mark can be delivered again.
    async fn settle(
        &mut self,
        mark: Tally,
        unflushed: &mut Unflushed,
        flushes: &mpsc::Sender<(Flushed, Tally)>,
    ) -> Result<()> {
        self.flush(unflushed, flushes).await?;
        self.ledger.until(|state| state.progress.delivered >= mark).await?;
        self.ledger.save().await
    }

    /// Returns the fatal error that the sink has for it, if any, and leaves the sink open.
    async fn offer(&mut self, batch: Batch) -> Result<Option<Error>> {
        let outcome = async {
            self.sink.write(batch).await?;
            self.sink.flush(&self.at).await?.confirmed().await
        };
        match outcome.await {
            Err(refusal) if refusal.kind() == ErrorKind::Fatal => {
                self.sink.open(&self.cx).await.map(|_| Some(refusal))
            }
            outcome => outcome.map(|()| None),
        }
    }

    async fn deliver_suspect(&mut self, batch: Batch, end: u64) -> Result<()> {
        if self.offer(batch.clone()).await?.is_none() {
            return Ok(());
        }
        for (index, event) in batch.events().enumerate() {
            match (self.offer(alone(event)?).await?, event.meta()) {
                (None, _) => {}
                (Some(refusal), None) => return Err(refusal),
                (Some(refusal), Some(_)) => {
                    self.set_aside(format!("{end:020}-{index:08}"), alone(event)?, refusal).await?
                }
            }
        }
        Ok(())
    }

    async fn set_aside(&mut self, name: String, batch: Batch, refusal: Error) -> Result<()> {
        let (folder, limit) = (self.ledger.folder.clone(), self.aside_limit.unwrap_or(u64::MAX));
        let (known, reason) = (self.aside_bytes.filter(|bytes| *bytes < limit), refusal.clone());
        let stored = unblock(move || match known.map_or_else(|| aside::size(&folder), Ok)? {
            bytes if bytes < limit => Ok(bytes + aside::store(&folder, &name, &batch, &reason)?),
            _ => Err(reason.context("there is no more room to set events aside")),
        });
        self.aside_bytes = Some(stored.await?);
        self.record(&refusal, 0);
        self.cx
            .warnings()
            .raise("spool_set_aside", format_args!("an event was set aside: {refusal}"));
        Ok(())
    }

    async fn retry(&mut self, path: std::path::PathBuf) -> Result<()> {
        let (file, folder) = (path.clone(), self.ledger.folder.clone());
        let Some((batch, _)) = unblock(move || aside::load(&file)).await? else { return Ok(()) };
        let refusal = self.offer(batch.clone()).await?;
        unblock(move || {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            refusal.map(|refusal| aside::store(&folder, &name, &batch, &refusal)).transpose()?;
            if_found(fs::remove_file(path)).map(drop)
        })
        .await
    }
}
