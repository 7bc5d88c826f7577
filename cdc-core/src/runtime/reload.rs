//! Other transforms, and another table filter, for a pipeline that is running.
//!
//! The caller's task tries the settings against the server, and leaves them here. The feed takes
//! transforms between two transactions. For a source it ends the attempt there, and the next
//! attempt takes both.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering},
};

use tokio::sync::{Notify, oneshot};

use super::{check::check_source, resume::Resume, routes::Routes, shared::Shared};
use crate::{
    check::{AdminContext, Finding},
    checkpoint::Checkpoint,
    error::{Error, Result},
    requests::Requests,
    source::{NoTables, Source, TableReader},
    transform::{Chain, Planner, Transform, Trial},
    view::Views,
};

/// Changes the settings of a running pipeline. It comes from [`Pipeline::reloader`].
///
/// The settings are first tried against the server. If that gives an error, the old ones stay.
/// Otherwise they apply between two transactions, and each table that looks different reaches the
/// sinks as a [schema change](crate::Event::Schema). A table whose delivered rows are then out of
/// date is read again, unless snapshots are [off](crate::SnapshotMode::Never).
///
/// A call returns once the settings are in force, so it waits while the pipeline stalls or stands
/// by, and a [`ChangeStream`](crate::ChangeStream) must be read meanwhile. One that is cancelled
/// may still take effect.
///
/// [`Pipeline::reloader`]: crate::Pipeline::reloader
#[derive(Clone)]
pub struct Reloader {
    pub(super) shared: Arc<Shared>,
    pub(super) reloads: Result<Arc<Reloads>>,
}

type NewSource = (Box<dyn Source>, Arc<dyn TableReader>);

pub(super) struct Reload {
    pub(super) source: Option<NewSource>,
    pub(super) transforms: Chain,
    pub(super) trial: Trial,
    pub(super) answer: oneshot::Sender<Result<()>>,
}

pub(super) struct Reloads {
    pub(super) requests: Arc<Requests>,
    pub(super) views: Arc<Views>,
    pub(super) cx: AdminContext,
    /// Some sink has a filter or transforms of its own.
    has_own_chains: bool,
    pub(super) arrived: Notify,
    /// Held for the whole of one reload.
    exclusive: tokio::sync::Mutex<()>,
    waiting: Mutex<Option<Reload>>,
    /// Those whose parts are in place, for an attempt that has yet to get under way.
    unanswered: Mutex<Vec<oneshot::Sender<Result<()>>>>,
    is_validated: AtomicBool,
}

impl Reloader {
    /// Replaces all of the pipeline's transforms. The views and the sinks' own transforms stay.
    pub async fn reload(&self, transforms: Vec<Box<dyn Transform>>) -> Result<()> {
        self.submit(None, transforms).await
    }

    /// Also replaces the source, by one for the same database with another table filter. It
    /// reconnects at the checkpoint, so the pipeline needs an offset store.
    ///
    /// A table that enters the filter is announced as new. One that leaves it is not announced as
    /// dropped, so that its copies stay.
    pub async fn reload_with_source(
        &self,
        source: impl Source,
        transforms: Vec<Box<dyn Transform>>,
    ) -> Result<()> {
        self.submit(Some(Box::new(source)), transforms).await
    }

    async fn submit(
        &self,
        source: Option<Box<dyn Source>>,
        transforms: Vec<Box<dyn Transform>>,
    ) -> Result<()> {
        let reloads = self.reloads.clone()?;
        let _exclusive = reloads.exclusive.lock().await;
        let source = match source {
            Some(source) => Some(
                reloads
                    .try_source(source, reloads.has_own_chains || !transforms.is_empty())
                    .await?,
            ),
            None => None,
        };
        let reader = source.as_ref().map_or_else(|| reloads.reader(), |(_, it)| it.clone());
        // The transforms are tried against the views too, whose columns are known only by then.
        tokio::select! {
            () = reloads.views.opened() => {}
            ended = self.shared.ended() => return ended.and(Err(stopped())),
        }
        let saved = reloads.requests.store.peek(&reloads.requests.cx).await?;
        let saved = Resume::new(saved, &self.shared.sinks, None).saved;
        let (views, transforms) = (reloads.views.current(), Chain::new(transforms, None));
        let trial = Trial::load(&*reader, &views, saved.as_ref(), &reloads.cx).await?;
        // The sinks' own transforms are in use, so with those the answer must wait for the pipeline.
        if !reloads.has_own_chains {
            trial.validate(Planner { views: &views, pipeline: &transforms, route: None })?;
        }

        let (answer, answered) = oneshot::channel();
        *lock(&reloads.waiting) = Some(Reload { source, transforms, trial, answer });
        reloads.arrived.notify_one();
        tokio::select! {
            biased;
            Ok(outcome) = answered => outcome,
            ended = self.shared.ended() => ended.and(Err(stopped())),
        }
    }
}

impl Reloads {
    pub(super) fn new(
        requests: Arc<Requests>,
        views: Arc<Views>,
        cx: AdminContext,
        has_own_chains: bool,
    ) -> Self {
        Self {
            requests,
            views,
            cx,
            has_own_chains,
            arrived: Notify::new(),
            exclusive: tokio::sync::Mutex::default(),
            waiting: Mutex::default(),
            unanswered: Mutex::default(),
            is_validated: AtomicBool::new(false),
        }
    }

    pub(super) fn reader(&self) -> Arc<dyn TableReader> {
        self.requests.reader().unwrap_or_else(|| Arc::new(NoTables))
    }

    async fn try_source(
        &self,
        mut source: Box<dyn Source>,
        has_transforms: bool,
    ) -> Result<NewSource> {
        let is_possible = !self.cx.is_ephemeral && self.requests.reader().is_some();
        let reader = self.views.attach(&mut *source).filter(|_| is_possible).ok_or_else(|| {
            Error::fatal(
                "only a database source with an offset store can be replaced while it runs",
            )
        })?;
        let cx = AdminContext { has_transforms, ..self.cx.clone() };
        let (findings, _) = check_source(&mut *source, Some(&*self.requests.store), &cx).await?;
        match findings.into_iter().find(Finding::refuses_reload) {
            Some(finding) => Err(Error::fatal(finding.problem()).with_hint(finding.fix())),
            None => Ok((source, reader)),
        }
    }

    pub(super) fn is_waiting(&self) -> bool {
        lock(&self.waiting).is_some()
    }

    pub(super) fn take_if(&self, is_wanted: impl FnOnce(&mut Reload) -> bool) -> Option<Reload> {
        lock(&self.waiting).take_if(is_wanted)
    }

    pub(super) fn answer_later(&self, answer: oneshot::Sender<Result<()>>) {
        self.is_validated.store(true, Ordering::Relaxed);
        lock(&self.unanswered).push(answer);
    }

    pub(super) fn has_unanswered(&self) -> bool {
        !lock(&self.unanswered).is_empty()
    }

    pub(super) fn answer_all(&self) {
        lock(&self.unanswered).drain(..).for_each(|answer| drop(answer.send(Ok(()))));
    }

    /// Tries the first transforms, once, before the source has created anything on its server.
    pub(super) async fn validate_once(
        &self,
        routes: &mut Routes,
        saved: Option<&Checkpoint>,
    ) -> Result<()> {
        // Having none needs trying too, if there were some.
        let had_any = saved.is_some_and(|saved| saved.delivered.stored().is_some());
        if (had_any || self.cx.delivers_whole_rows || !routes.is_plain())
            && !self.is_validated.load(Ordering::Relaxed)
        {
            let views = self.views.current();
            let trial = Trial::load(&*self.reader(), &views, saved, &self.cx).await?;
            routes.validate(&trial, &views)?;
            self.is_validated.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

opaque_debug!(Reloader);

fn stopped() -> Error {
    Error::fatal("the pipeline has stopped")
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
