use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use cdc_core::{
    AdminContext, Batch, Checkpoint, Error, Finding, Flushed, Opened, Result, Sink, SinkContext,
    async_trait,
};
use tokio::{
    sync::{Mutex, OwnedMutexGuard, watch},
    task::JoinSet,
    time::timeout,
};

use super::{
    SpoolStatus,
    appender::{Appender, Turn},
    aside,
    disk::unblock,
    ledger::{LASTING_FAILURE, Ledger, State, Stop},
    worker::DeliveryWorker,
};
use crate::shared::not_open;

/// How long a stop waits for what is pending, and then for what is under way.
const GRACE: Duration = Duration::from_millis(1250);

/// Keeps changes on local disk until another sink has taken them, so that an outage of that sink
/// does not hold up the database's log.
///
/// A change is acknowledged once it is synced to disk. It is then delivered in the background, in
/// order, at least once, and with the id and version that it had. Transient errors are retried
/// for ever. A fatal one stops the pipeline, and what is pending stays.
///
/// A pipeline that is shut down leaves what it cannot deliver within a few seconds for its next
/// run. One that runs [until caught up](cdc_core::PipelineBuilder::until_caught_up) delivers all of
/// it, or fails.
///
/// ```no_run
/// use cdc_core::{FileOffsetStore, Pipeline, Result, Sink, Source};
/// use cdc_sinks::Spool;
///
/// async fn publish(source: impl Source, broker: impl Sink) -> Result<()> {
///     let sink = Spool::new("spool", broker).max_size(10 << 30);
///     let offsets = FileOffsetStore::new("state");
///     Pipeline::builder("shop").source(source).sink(sink).offsets(offsets).spawn().join().await
/// }
/// ```
#[must_use]
pub struct Spool {
    folder: PathBuf,
    sink: Arc<Mutex<Box<dyn Sink>>>,
    /// These three are the wrapped sink's, which is locked while it delivers.
    kind: Option<&'static str>,
    destination: Option<String>,
    is_mirror: bool,
    limit: u64,
    sets_aside: bool,
    turn: Turn,
    appender: Option<Appender>,
    run: Option<Run>,
}

/// It outlasts the pipeline's retries, so that a full disk can drain.
struct Run {
    ledger: Arc<Ledger>,
    contexts: watch::Sender<SinkContext>,
    tasks: JoinSet<()>,
    until_caught_up: bool,
}

impl Spool {
    /// A spool for `sink`, in a folder of its own, which is created when first needed.
    pub fn new(folder: impl Into<PathBuf>, sink: impl Sink) -> Self {
        Self {
            folder: folder.into(),
            kind: sink.kind(),
            destination: sink.destination(),
            is_mirror: sink.is_mirror(),
            sink: Arc::new(Mutex::new(Box::new(sink))),
            limit: 1 << 30,
            sets_aside: false,
            turn: Turn::default(),
            appender: None,
            run: None,
        }
    }

    /// Limits the bytes on disk, beyond which the pipeline waits. The default is 1 GiB.
    ///
    /// A larger transaction is delivered in parts, with a flush after each.
    pub fn max_size(self, bytes: u64) -> Self {
        Self { limit: bytes, ..self }
    }

    /// Sets whether to go on without an event for which the sink has a fatal error. By default
    /// that stops the pipeline.
    ///
    /// The event is found by sending its neighbours again, one at a time, and is kept in a file.
    /// Such files may take as much room as the spool itself. The sink must
    /// [allow it](Opened::allow_skipped_events), which a mirror does not.
    pub fn set_aside(self, sets_aside: bool) -> Self {
        Self { sets_aside, ..self }
    }

    /// Looks at the spool in a folder, whether its pipeline is running or stopped.
    pub async fn status(folder: impl Into<PathBuf>) -> Result<SpoolStatus> {
        let folder = folder.into();
        unblock(move || SpoolStatus::read(&folder).map_err(within(&folder))).await
    }

    /// Has the events that are set aside in a folder offered to the sink again, within a second or
    /// at the next run, and returns their number. They arrive after later changes.
    pub async fn retry(folder: impl Into<PathBuf>) -> Result<usize> {
        let folder = folder.into();
        unblock(move || aside::ask_again(&folder).map_err(within(&folder))).await
    }

    async fn start(&mut self, cx: &SinkContext) -> Result<Arc<Ledger>> {
        self.appender = None;
        let is_kept = match &self.run {
            Some(run) => {
                !run.is_ending() && matches!(cx.claim_backlog(&run.ledger.location).await, Ok(true))
            }
            None => false,
        };
        if let Some(mut run) = self.run.take_if(|_| !is_kept) {
            run.tasks.shutdown().await;
            // The worker lets go of the sink as it ends, and of the folder with it.
            drop(self.sink.lock().await);
        }
        let ledger = match &self.run {
            Some(run) => run.ledger.clone(),
            None => open_ledger(self.folder.clone(), cx).await?,
        };
        let appender = Appender::open(ledger.clone(), self.turn.clone(), self.limit).await;
        match &self.run {
            Some(run) => drop(run.contexts.send_replace(cx.for_replays())),
            None => {
                let sink = self.sink.clone().lock_owned().await;
                self.run = Some(Run::start(
                    sink,
                    ledger.clone(),
                    self.sets_aside.then_some(self.limit),
                    cx,
                ));
            }
        }
        self.appender = Some(appender?);
        Ok(ledger)
    }

    fn appender(&mut self) -> Result<&mut Appender> {
        let outcome = self.run.as_ref().and_then(|run| run.ledger.state.borrow().outcome.clone());
        outcome.transpose()?;
        self.appender.as_mut().ok_or_else(not_open)
    }
}

impl Run {
    fn start(
        sink: OwnedMutexGuard<Box<dyn Sink>>,
        ledger: Arc<Ledger>,
        aside_limit: Option<u64>,
        cx: &SinkContext,
    ) -> Self {
        let (mut tasks, mut delivery, shared) = (JoinSet::new(), JoinSet::new(), ledger.clone());
        let pipeline = cx.clone();
        let contexts = watch::Sender::new(cx.for_replays());
        delivery.spawn(
            DeliveryWorker::new(contexts.subscribe(), ledger.clone(), aside_limit).run(sink),
        );
        tasks.spawn(ledger.clone().keep_saving());
        tasks.spawn(async move {
            let joined = delivery.join_next().await;
            let outcome = joined.map_or(Ok(()), |it| {
                it.unwrap_or_else(|panic| Err(Error::fatal(panic.to_string())))
            });
            let _ = shared.save().await;
            let failure =
                outcome.clone().err().filter(|_| shared.state.borrow().stop == Stop::Never);
            shared.state.send_modify(|state| state.outcome = Some(outcome));
            failure.into_iter().for_each(|error| pipeline.fail(within(&shared.folder)(error)));
        });
        Self { ledger, contexts, tasks, until_caught_up: cx.until_caught_up() }
    }

    fn is_ending(&self) -> bool {
        let state = self.ledger.state.borrow();
        state.stop != Stop::Never || state.outcome.is_some()
    }

    async fn finish(&self) -> Result<()> {
        let stop = |stop| self.ledger.state.send_modify(|state| state.stop = stop);
        let has_failed = |times| move |state: &State| state.progress.attempts >= times;
        stop(Stop::WhenEmpty);
        if self.until_caught_up {
            self.ledger.until(has_failed(LASTING_FAILURE)).await?;
        } else {
            timeout(GRACE, self.ledger.until(has_failed(1))).await.unwrap_or(Ok(()))?;
        }
        stop(Stop::AtNextMark);
        timeout(GRACE, self.ledger.until(|_| false)).await.unwrap_or(Ok(()))?;
        self.ledger.save().await?;
        let progress = self.ledger.progress();
        let pending = progress.durable.changes - progress.delivered.changes;
        match progress.last_error.clone().filter(|_| progress.is_pending()) {
            Some((_, cause)) if self.until_caught_up => Err(Error::fatal(cause)
                .context(format_args!("{pending} changes wait for the next run"))),
            _ => {
                if pending > 0 {
                    tracing::info!(
                        "{pending} changes wait in {} for the next run",
                        self.ledger.folder.display()
                    );
                }
                Ok(())
            }
        }
    }
}

async fn open_ledger(folder: PathBuf, cx: &SinkContext) -> Result<Arc<Ledger>> {
    let pipeline = cx.pipeline().to_string();
    let ledger = Arc::new(unblock(move || Ledger::open(folder, &pipeline)).await?);
    let progress = ledger.progress();
    if !cx.claim_backlog(&ledger.location).await? && progress.is_pending() {
        let count = progress.durable.changes - progress.delivered.changes;
        let folder = ledger.folder.display();
        let message =
            format!("{count} changes in {folder} are discarded, since the sink has had later ones");
        cx.warnings().announce("spool_discarded", message);
        ledger.state.send_modify(|State { progress, .. }| progress.delivered = progress.durable);
        ledger.save().await?;
    }
    Ok(ledger)
}

fn within(folder: &Path) -> impl FnOnce(Error) -> Error + use<> {
    let folder = folder.display().to_string();
    move |error| error.context(format_args!("spool {folder}"))
}

#[async_trait]
impl Sink for Spool {
    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        let ledger = self.start(cx).await.map_err(within(&self.folder))?;
        let state = ledger.state.subscribe();
        let is_pending = move || state.borrow().progress.is_pending();
        Ok(Opened::default()
            .flush_after(Duration::ZERO)
            .keep_downtimes(!ledger.state.borrow().has_opened_sink)
            .with_backlog(&ledger.location, is_pending))
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        async { self.appender()?.write(&batch).await }.await.map_err(|it| within(&self.folder)(it))
    }

    async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed> {
        let marked = async {
            let appender = self.appender()?;
            appender.mark(at.summary()).await.map(|()| appender.sync())
        };
        let (synced, blame) =
            (marked.await.map_err(|it| within(&self.folder)(it))?, within(&self.folder));
        Ok(Flushed::later(async { synced.await.map_err(blame) }))
    }

    async fn close(&mut self) -> Result<()> {
        self.appender = None;
        let Some(run) = &mut self.run else { return Ok(()) };
        let outcome = run.finish().await;
        run.tasks.shutdown().await;
        // The worker lets go of the sink as it ends, and of the folder with it.
        drop(self.sink.lock().await);
        self.run = None;
        outcome.map_err(within(&self.folder))
    }

    async fn check(&mut self, cx: &AdminContext) -> Result<Vec<Finding>> {
        let own = Finding::unless_writable(&self.folder).await;
        let inner = self
            .sink
            .lock()
            .await
            .check(cx)
            .await
            .unwrap_or_else(|it| vec![Finding::from_error(&it)]);
        Ok(own.into_iter().chain(inner).collect())
    }

    fn kind(&self) -> Option<&'static str> {
        self.kind
    }

    fn destination(&self) -> Option<String> {
        self.destination.clone()
    }

    fn is_mirror(&self) -> bool {
        self.is_mirror
    }
}

impl fmt::Debug for Spool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Spool").field("folder", &self.folder).finish_non_exhaustive()
    }
}
