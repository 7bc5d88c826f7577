//! One run of every stage, from the saved checkpoint until the end or the first failure.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::{
    sync::{mpsc, watch},
    time::{Instant, timeout},
};

use super::{
    dispatcher::Dispatcher,
    parts::Parts,
    reload::Reload,
    resume::Resume,
    saver::{Acks, Saver},
    shared::Shared,
    stages::Stages,
    status::State,
    tasks::{Tasks, join_tasks},
};
use crate::{
    checkpoint::{Checkpoint, Position},
    error::{Error, Result},
    holds::SinkTable,
    offsets::{Lease, LeaseDeadline},
    requests::Requests,
    snapshot::SnapshotMode,
    source::DurablePositions,
};

/// An attempt that ran this long with nothing to deliver counts as having worked.
const HEALTHY_IDLE: Duration = Duration::from_secs(60);
/// How long a source may take to confirm the last save to its server.
const LAST_CONFIRMATION: Duration = Duration::from_secs(5);

/// What one attempt tells the supervisor, and the next attempt.
#[derive(Default)]
pub(super) struct RetryState {
    pub(super) has_progressed: bool,
    /// It ended well only so that the next can recover from a lost log, use another source, or take a
    /// snapshot that has been requested.
    pub(super) should_restart: bool,
    /// A position that the log no longer reaches, from which to recover by a snapshot.
    lost: Option<Position>,
}

pub(super) async fn attempt(
    parts: &Arc<Parts>,
    shared: &Arc<Shared>,
    state: &mut RetryState,
) -> Result<()> {
    let Some((lease, saved)) = acquire(parts, shared).await? else { return Ok(()) };
    let resume = Arc::new(Resume::new(saved, &shared.sinks, state.lost.as_ref()));
    prepare_parts(parts, &resume).await?;
    let requests = shared.requests.get_or_init(|| parts.reloads.requests.clone());
    shared.holds.load(requests, |sink| resume.name_of(sink, &shared.sinks)).await?;
    let version_floor = shared.version_floor.load(Ordering::Relaxed);

    let mut stages = Stages {
        parts: parts.clone(),
        shared: shared.clone(),
        lowest_version: version_floor,
        resume: resume.clone(),
        source_deadline: LeaseDeadline::unlimited(),
        tasks: Tasks::new(),
    };
    let acks = Acks::default();
    let (deliveries, finished) = stages.start_sinks(&acks, lease.deadline());
    let dispatcher = Dispatcher::new(deliveries, acks.saved(), &resume, shared.clone());
    let (confirm, saved) = watch::channel(None);
    let (in_use, mut on_confirmed) = mpsc::channel(1);
    let source = stages.start_source(DurablePositions { saved: saved.clone(), _in_use: in_use });
    let mut on_reloading = stages.start_feed(source, dispatcher, finished);
    let saver = Saver {
        lease,
        is_saved_by_sink: parts.is_exactly_once,
        confirm,
        requests: parts.reloads.requests.clone(),
        shared: shared.clone(),
    };

    let started = Instant::now();
    let outcome = join_tasks(stages.tasks, saver.run(acks), shared).await;
    let _ = timeout(LAST_CONFIRMATION, on_confirmed.recv()).await;
    let confirmed = saved.borrow().clone();
    state.has_progressed = confirmed.as_ref().is_some_and(|confirmed| {
        resume.saved.as_ref().is_none_or(|it| it.position != *confirmed)
            || started.elapsed() >= HEALTHY_IDLE
    });
    state.should_restart = on_reloading.try_recv().is_ok()
        || (outcome.is_ok() && has_late_requests(parts, shared).await?);
    let reached = confirmed.or_else(|| resume.checkpoint().map(|it| it.position.clone()));
    match (outcome, reached) {
        (Err(error), Some(at))
            if error.is_lost_log() && parts.snapshots.mode == SnapshotMode::WhenNeeded =>
        {
            recover_lost_log(error, at, shared, state)
        }
        (Err(_), _) if shared.version_floor.load(Ordering::Relaxed) > version_floor => {
            shared.log(format_args!("starting again, with versions above those in the sinks"));
            state.should_restart = true;
            Ok(())
        }
        (Ok(()), _) if parts.until_caught_up && !state.should_restart && !shared.is_stopping() => {
            refuse_pauses(shared)
        }
        (outcome, _) => outcome,
    }
}

/// A run that was to catch up has not, while a table is paused.
pub(super) fn refuse_pauses(shared: &Shared) -> Result<()> {
    let paused = shared.holds.paused();
    let Some((SinkTable { sink, table }, cause)) = paused.first() else { return Ok(()) };
    let others = match paused.len() {
        1 => String::new(),
        count => format!(" (one of {count}, which `cdc status` lists)"),
    };
    Err(cause.clone().context(format_args!("{table} is paused in sink {sink}{others}")))
}

/// Gives nothing if the pipeline is stopped while it stands by.
async fn acquire(
    parts: &Parts,
    shared: &Shared,
) -> Result<Option<(Box<dyn Lease>, Option<Checkpoint>)>> {
    shared.enter(State::Standby);
    let Requests { store, cx, .. } = &*parts.reloads.requests;
    let mut lease = tokio::select! {
        biased;
        () = shared.stop_requested() => return Ok(None),
        lease = store.acquire(cx) => lease?,
    };
    shared.enter(State::Starting);
    let loaded = lease.load().await?;
    if let (None, Some(saved)) = (&loaded, shared.summary().checkpoint()) {
        let problem =
            format!("the checkpoint at {} has vanished from the offset store", saved.summary());
        return Err(Error::fatal(problem)
            .with_hint("restore it, since a run without it skips to the log's head"));
    }
    shared.record_load(loaded.as_ref());
    Ok(Some((lease, loaded)))
}

async fn prepare_parts(parts: &Parts, resume: &Resume) -> Result<()> {
    let reloads = &parts.reloads;
    let mut routes = parts.routes.lock().await;
    routes.group(resume.saved.as_ref());
    if let Some(Reload { source: Some((source, reader)), transforms, trial, answer }) =
        reloads.take_if(|it| it.source.is_some())
    {
        match routes.replace(transforms, &trial, &reloads.views.current()) {
            Ok(_) => {
                *parts.source.lock().await = source;
                reloads.requests.set_reader(reader);
                reloads.answer_later(answer);
            }
            Err(error) => drop(answer.send(Err(error))),
        }
    }
    // A sink may ask for a snapshot before the source has started.
    reloads
        .requests
        .set_delivered(resume.saved.as_ref().map(|it| it.delivered.clone()).unwrap_or_default());
    if resume.lost_position().is_some() && !parts.is_ephemeral() {
        parts.source.lock().await.remove(&reloads.cx).await?;
    }
    Ok(())
}

/// A sink that delivers in the background may have asked for a snapshot as it closed.
async fn has_late_requests(parts: &Parts, shared: &Shared) -> Result<bool> {
    let requests = &parts.reloads.requests;
    let may_have = parts.until_caught_up
        && !(parts.sinks.is_empty()
            || parts.is_exactly_once
            || parts.is_ephemeral()
            || shared.is_stopping())
        && requests.reader().is_some();
    Ok(may_have && !requests.stored().await?.is_empty())
}

fn recover_lost_log(
    error: Error,
    at: Position,
    shared: &Shared,
    state: &mut RetryState,
) -> Result<()> {
    if state.lost.is_some()
        && shared.summary().checkpoint().is_some_and(|it| it.snapshots.has_tables())
    {
        return Err(error
            .context("the log was lost again during the recovery")
            .with_hint("make the server keep more of its log"));
    }
    let cause = error.to_string();
    let cause = cause.lines().next().unwrap_or_default();
    let message =
        format_args!("starting at the head of the log, and reading every table again: {cause}");
    shared.warnings.announce("log_lost", message);
    state.lost = Some(at);
    state.should_restart = true;
    Ok(())
}
