//! The delivering side: from the segments to the wrapped sink's driver.

use std::{
    fs,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use cdc_core::{
    Batch, BatchBuilder, Checkpoint, Error, ErrorKind, Event, Position, Result, Sink, SinkContext,
    retry::Backoff, sink::SinkDriver,
};
use futures::FutureExt;
use tokio::{
    sync::{OwnedMutexGuard, watch},
    time::{Instant, sleep, timeout_at},
};

use super::{
    aside,
    disk::{if_found, unblock},
    ledger::{Ledger, State, Stop},
    reader::{Entry, Reader},
    records::Tally,
};

const RETRY_POLL: Duration = Duration::from_secs(1);

type Driver<'a> = SinkDriver<'a, Tally>;

pub(super) struct DeliveryWorker {
    /// That of the pipeline's latest attempt, whose lease is the only one that can hold.
    contexts: watch::Receiver<SinkContext>,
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

fn checkpoint(position: &str) -> Checkpoint {
    Checkpoint::at(Position::new("", position, String::new()))
}

fn alone(event: Event<'_>) -> Result<Batch> {
    let mut builder = BatchBuilder::new();
    builder.copy(event).map(|()| builder.finish())
}

impl DeliveryWorker {
    pub(super) fn new(
        contexts: watch::Receiver<SinkContext>,
        ledger: Arc<Ledger>,
        aside_limit: Option<u64>,
    ) -> Self {
        Self {
            contexts,
            ledger,
            aside_limit,
            aside_bytes: None,
            written: 0,
            suspect: 0,
            at: checkpoint(""),
        }
    }

    pub(super) async fn run(mut self, mut sink: OwnedMutexGuard<Box<dyn Sink>>) -> Result<()> {
        let mut is_replay = self.ledger.progress().is_pending();
        loop {
            let cx = self.contexts.borrow_and_update().clone();
            let Err(error) = self.attempt(&mut **sink, &cx, is_replay).await else {
                return sink.close().await;
            };
            is_replay |= self.written > 0;
            if let Some(Err(_)) = cx.confirm_ownership().now_or_never() {
                tokio::select! {
                    Ok(()) = self.contexts.changed() => continue,
                    ended = self.ledger.until(|state| state.stop != Stop::Never) => return ended,
                }
            }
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
            cx.warnings()
                .raise("spool_retrying", format_args!("changes wait in {folder}: {error}"));
            let failures = self.ledger.progress().attempts.try_into().unwrap_or(u32::MAX);
            let is_over = |State { stop, progress, .. }: &State| match stop {
                Stop::Never => false,
                Stop::WhenEmpty => !progress.is_pending(),
                Stop::AtNextMark => true,
            };
            tokio::select! {
                () = sleep(Backoff::DEFAULT.delay(failures)) => {}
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

    async fn attempt(
        &mut self,
        sink: &mut dyn Sink,
        cx: &SinkContext,
        is_replay: bool,
    ) -> Result<()> {
        // To open a sink can cut another owner's off.
        cx.confirm_ownership().await?;
        let state = self.ledger.state.clone();
        let note_delivered = move |mark| {
            state.send_modify(|State { progress, .. }| {
                (progress.delivered, progress.attempts) = (mark, 0)
            });
        };
        let mut driver = Driver::open(sink, cx, note_delivered).await?;
        self.ledger.state.send_modify(|state| state.has_opened_sink = true);
        if !driver.policy().may_skip_events() && self.aside_limit.take().is_some() {
            return Err(Error::fatal(
                "its sink keeps a mirror, which setting events aside would spoil",
            )
            .with_hint(
                "turn set_aside off, and see the sink's own policy for values that do not fit",
            ));
        }
        if is_replay {
            driver.write(alone(Event::Restart)?).await?;
        }
        self.deliver(&mut driver).await?;
        driver.settle().await
    }

    /// Returns at a mark, once the spool is stopping.
    async fn deliver(&mut self, driver: &mut Driver<'_>) -> Result<()> {
        let mut reader = Reader::new(self.ledger.clone());
        let (mut mark, mut next_poll) = (self.ledger.progress().delivered, Instant::now());
        let (mut is_at_mark, mut is_barrier) = (true, false);
        loop {
            let stop = self.ledger.state.borrow().stop;
            if is_at_mark {
                if stop == Stop::AtNextMark {
                    return Ok(());
                }
                if std::mem::take(&mut is_barrier) {
                    self.settle(driver).await?;
                } else if driver.flush_deadline().is_some_and(|due| due <= Instant::now()) {
                    driver.flush().await?;
                }
                if next_poll <= Instant::now() {
                    next_poll = Instant::now() + RETRY_POLL;
                    self.retry_wanted(driver).await?;
                }
            }
            match driver.wait(reader.next()).await?? {
                Some(Entry::Batch(batch, end)) => {
                    if batch.events().any(|event| matches!(event, Event::Schema(..))) {
                        self.settle(driver).await?;
                        is_barrier = true;
                    }
                    (is_at_mark, self.written) = (false, self.written.max(end));
                    match end <= self.suspect {
                        true => self.deliver_suspect(driver, batch, end).await?,
                        false => driver.write(batch).await?,
                    }
                }
                Some(Entry::Mark(next, position)) => {
                    (mark, is_at_mark, self.at) = (next, true, checkpoint(&position));
                    driver.mark(self.at.clone(), mark);
                }
                None if stop != Stop::Never => return Ok(()),
                None => {
                    let has_news =
                        |state: &State| state.progress.durable > mark || state.stop != stop;
                    let wake = driver.flush_deadline().map_or(next_poll, |due| due.min(next_poll));
                    driver
                        .wait(timeout_at(wake, self.ledger.until(has_news)))
                        .await?
                        .unwrap_or(Ok(()))?;
                }
            }
        }
    }

    /// Afterwards, nothing before the last mark can be delivered again.
    async fn settle(&mut self, driver: &mut Driver<'_>) -> Result<()> {
        driver.settle().await?;
        self.ledger.save().await
    }

    async fn deliver_suspect(
        &mut self,
        driver: &mut Driver<'_>,
        batch: Batch,
        end: u64,
    ) -> Result<()> {
        driver.settle().await?;
        if driver.offer(batch.clone(), &self.at).await?.is_none() {
            return Ok(());
        }
        for (index, event) in batch.events().enumerate() {
            match (driver.offer(alone(event)?, &self.at).await?, event.meta()) {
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
        self.contexts
            .borrow()
            .warnings()
            .raise("spool_set_aside", format_args!("an event was set aside: {refusal}"));
        Ok(())
    }

    /// Offers again the events that a user has asked for.
    async fn retry_wanted(&mut self, driver: &mut Driver<'_>) -> Result<()> {
        let folder = self.ledger.folder.clone();
        for path in unblock(move || aside::list(&folder, &[aside::WANTED])).await? {
            self.settle(driver).await?;
            self.retry(driver, path).await?;
        }
        Ok(())
    }

    async fn retry(&mut self, driver: &mut Driver<'_>, path: PathBuf) -> Result<()> {
        let (file, folder) = (path.clone(), self.ledger.folder.clone());
        let Some((batch, _)) = unblock(move || aside::load(&file)).await? else { return Ok(()) };
        let refusal = driver.offer(batch.clone(), &self.at).await?;
        unblock(move || {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            refusal.map(|refusal| aside::store(&folder, &name, &batch, &refusal)).transpose()?;
            if_found(fs::remove_file(path)).map(drop)
        })
        .await
    }
}
