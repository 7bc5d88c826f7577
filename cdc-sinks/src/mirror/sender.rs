//! Sends one round of buffers at a time in the background, while the next ones fill.

use std::sync::Arc;

use cdc_core::{Error, Result, SinkContext};
use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared, ready},
};
use tokio::{sync::oneshot, task::JoinSet};

use super::{Destination, Writer, catalog::Ready, table::Health, writer::TABLES_AT_ONCE};

/// The outcome of a round, and of all before it.
pub(super) type InFlight = Shared<BoxFuture<'static, Result<()>>>;

/// One table's part in a round.
pub(super) struct Job<W> {
    pub(super) ready: Arc<Ready>,
    pub(super) health: Arc<Health>,
    pub(super) truncated_at: Option<u64>,
    pub(super) writer: Option<W>,
    pub(super) swept_at: Option<u64>,
    /// The highest version of its changes.
    pub(super) newest: u64,
}

pub(super) struct Sender<D> {
    store: D,
    cx: SinkContext,
    pub(super) sent: InFlight,
    tasks: JoinSet<()>,
}

impl<D: Destination> Sender<D> {
    pub(super) fn new(store: D, cx: SinkContext) -> Self {
        Self { store, cx, sent: ready(Ok(())).boxed().shared(), tasks: JoinSet::new() }
    }

    /// Starts a round, and returns once the one before it is durable.
    pub(super) async fn send(&mut self, jobs: Vec<Job<D::Writer>>) -> Result<()> {
        let (earlier, (report, outcome)) = (self.sent.clone(), oneshot::channel());
        if !jobs.is_empty() {
            while self.tasks.try_join_next().is_some() {}
            let round = run(self.store.clone(), self.cx.clone(), jobs, earlier.clone());
            self.tasks.spawn(round.map(|outcome| drop(report.send(outcome))));
            let broke_off = |_| Err(Error::fatal("a write panicked"));
            self.sent = outcome.map(move |it| it.unwrap_or_else(broke_off)).boxed().shared();
            earlier.await?;
        }
        Ok(())
    }
}

async fn run<D: Destination>(
    store: D,
    cx: SinkContext,
    mut jobs: Vec<Job<D::Writer>>,
    earlier: InFlight,
) -> Result<()> {
    let seal = move || {
        jobs.iter_mut().flat_map(|job| &mut job.writer).try_for_each(Writer::seal).map(|()| jobs)
    };
    let mut jobs = tokio::task::spawn_blocking(seal).await.map_err(Error::transient)??;
    earlier.await?;

    sweep(&store, &cx, &jobs, true).await?;
    let take = |(index, job): (usize, &mut Job<_>)| {
        Some((index, job.writer.take().filter(|_| !job.health.is_paused())?))
    };
    let (indexes, writers): (Vec<_>, Vec<_>) = jobs.iter_mut().enumerate().filter_map(take).unzip();
    for (index, outcome) in indexes.into_iter().zip(D::Writer::send_all(writers).await) {
        jobs[index].report(outcome, &cx).await?;
    }
    sweep(&store, &cx, &jobs, false).await?;

    for job in jobs.iter().filter(|job| !job.health.is_paused()) {
        job.health.trial.iter().for_each(|start| cx.resume(&job.ready.mirror.table, *start));
    }
    Ok(())
}

async fn sweep<D: Destination>(
    store: &D,
    cx: &SinkContext,
    jobs: &[Job<D::Writer>],
    truncates: bool,
) -> Result<()> {
    let mut sweeps = Vec::new();
    for job in jobs.iter().filter(|job| !job.health.is_paused()) {
        let version = if truncates { job.truncated_at } else { job.swept_at };
        sweeps.extend(version.map(|version| async move {
            let delete = if truncates { D::truncate } else { D::sweep };
            job.report(delete(store, &job.ready.mirror, version).await, cx).await
        }));
    }
    let mut outcomes = futures::stream::iter(sweeps).buffer_unordered(TABLES_AT_ONCE);
    while outcomes.next().await.transpose()?.is_some() {}
    Ok(())
}

impl<W> Job<W> {
    pub(super) async fn report(&self, outcome: Result<()>, cx: &SinkContext) -> Result<()> {
        match outcome {
            Ok(()) => Ok(()),
            Err(error) => self.health.report(&self.ready.mirror.table, error, cx).await,
        }
    }
}
