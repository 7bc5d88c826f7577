//! `cdc run`.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use cdc_config::{Config, ListenAddress};
use cdc_core::{Error, Pipeline, PipelineBuilder, Result};
use futures::future::join_all;
use tracing::{Instrument, Span};

use crate::{
    config, progress,
    serve::Server,
    signals::{Ending, Signals},
    watch::Watcher,
};

/// A run that is meant to end should not hang on a server that is gone.
const CATCH_UP_RETRY: Duration = Duration::from_secs(30);

/// A pipeline whose config has been accepted.
struct Job {
    path: PathBuf,
    text: String,
    config: Config,
    signals: Signals,
    until_caught_up: bool,
}

/// None starts unless every config is right. After that, one that fails leaves the others running.
pub(crate) async fn run(
    paths: &[PathBuf],
    until_caught_up: bool,
    listen: Option<ListenAddress>,
) -> Result<()> {
    let loaded = paths.iter().map(|path| Job::load(path, until_caught_up));
    let (jobs, builders): (Vec<_>, Vec<_>) = loaded.collect::<Result<_>>()?;
    let mut names = HashSet::new();
    if let Some(Job { config, .. }) = jobs.iter().find(|it| !names.insert(&it.config.name)) {
        return Err(Error::fatal(format!("two pipelines have the name {}", config.name))
            .with_hint("give each its own"));
    }
    jobs.iter().take(1).try_for_each(|first| config::enter_folder(&first.config))?;
    let server = match listen.map_or_else(|| shared_address(&jobs), |it| Ok(Some(it)))? {
        Some(address) => Some(Server::bind(address.0).await?),
        None => None,
    };
    let names = jobs.iter().map(|job| job.config.name.clone());
    let pipelines: Arc<[_]> = names.zip(builders.into_iter().map(PipelineBuilder::spawn)).collect();
    let serving = async { Some(server?.run(pipelines.clone()).await) };
    let is_alone = pipelines.len() == 1;
    let running = jobs.into_iter().zip(&*pipelines).map(|(job, (name, pipeline))| async move {
        let span = if is_alone { Span::none() } else { tracing::error_span!("pipeline", name) };
        let outcome = job.supervise(pipeline).instrument(span).await;
        if let Some(error) = outcome.as_ref().err().filter(|_| !is_alone) {
            tracing::error!(pipeline = %name, "{error}");
        }
        outcome.map_err(|error| (name, error))
    });
    let outcomes = tokio::select! {
        outcomes = join_all(running) => outcomes,
        Some(never) = serving => match never {},
    };
    let (failed, mut errors): (Vec<_>, Vec<_>) =
        outcomes.into_iter().filter_map(Result::err).map(|(name, error)| (&**name, error)).unzip();
    match errors.pop() {
        None => Ok(()),
        Some(error) if is_alone => Err(error),
        Some(_) => Err(Error::fatal(format!("these pipelines failed: {}", failed.join(", ")))),
    }
}

fn shared_address(jobs: &[Job]) -> Result<Option<ListenAddress>> {
    let mut addresses = jobs.iter().filter_map(|job| Some(job.config.metrics.clone()?.listen));
    let first = addresses.next();
    match addresses.all(|other| Some(other) == first) {
        true => Ok(first),
        false => {
            Err(Error::fatal("the configs differ in metrics.listen, and a process has one address")
                .with_hint("choose it with --listen"))
        }
    }
}

impl Job {
    fn load(path: &Path, until_caught_up: bool) -> Result<(Self, PipelineBuilder)> {
        let (signals, (config, text)) = (Signals::new()?, config::read(path)?);
        let mut builder = config.pipeline()?;
        if until_caught_up {
            let retry_for = config.retry_for.as_ref().map_or(CATCH_UP_RETRY, |limit| limit.0);
            builder = builder.until_caught_up().retry_for(retry_for);
        }
        let path = std::path::absolute(path).map_err(Error::fatal)?;
        Ok((Self { path, text, config, signals, until_caught_up }, builder))
    }

    async fn supervise(mut self, pipeline: &Pipeline) -> Result<()> {
        let ending = tokio::select! {
            ending = self.signals.supervise(pipeline) => ending?,
            never = Watcher::new(self.path, self.config).run(self.text, pipeline.reloader()) => match never {},
            never = progress::show(pipeline) => match never {},
        };
        let status = pipeline.status();
        let saved = status.checkpoint().map_or(String::new(), |it| format!(" at {}", it.summary()));
        tracing::info!("stopped{saved} after {} changes", status.changes());
        match ending {
            Ending::Signalled if self.until_caught_up => {
                Err(Error::fatal("stopped before catching up"))
            }
            _ => Ok(()),
        }
    }
}
