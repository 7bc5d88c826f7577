//! `cdc run`.

use std::{path::Path, sync::Arc, time::Duration};

use cdc_config::ListenAddress;
use cdc_core::{Error, Pipeline, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{config, progress, serve::Server, watch::Watcher};

/// A run that is meant to end should not hang on a server that is gone.
const CATCH_UP_RETRY: Duration = Duration::from_secs(30);

pub(crate) async fn run(
    path: &Path,
    until_caught_up: bool,
    listen: Option<ListenAddress>,
) -> Result<()> {
    let mut signals = Signals::new()?;
    let watched = std::path::absolute(path).map_err(Error::fatal)?;
    let (config, text) = config::load_with_text(path)?;
    let mut builder = config.pipeline()?;
    if until_caught_up {
        let retry_for = config.retry_for.as_ref().map_or(CATCH_UP_RETRY, |limit| limit.0);
        builder = builder.until_caught_up().retry_for(retry_for);
    }
    let server = match listen.or_else(|| Some(config.metrics.clone()?.listen)) {
        Some(address) => Some(Server::bind(address.0).await?),
        None => None,
    };
    let pipeline = Arc::new(builder.spawn());
    let serving = async { Some(server?.run(pipeline.clone()).await) };
    let ending = tokio::select! {
        ending = signals.supervise(&pipeline) => ending?,
        never = Watcher::new(watched, config).run(text, pipeline.reloader()) => match never {},
        Some(never) = serving => match never {},
        never = progress::show(&pipeline) => match never {},
    };

    let status = pipeline.status();
    let saved = status
        .checkpoint()
        .map_or(String::new(), |checkpoint| format!(" at {}", checkpoint.summary()));
    tracing::info!("stopped{saved} after {} changes", status.changes());
    match ending {
        Ending::Signalled if until_caught_up => Err(Error::fatal("stopped before catching up")),
        _ => Ok(()),
    }
}

pub(crate) enum Ending {
    Finished,
    Signalled,
}

pub(crate) struct Signals([Signal; 2]);

impl Signals {
    pub(crate) fn new() -> Result<Self> {
        let listen = |kind| signal(kind).map_err(Error::fatal);
        Ok(Self([listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?]))
    }

    async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }

    /// Waits for the pipeline to end. One signal shuts it down, and a second abandons it.
    pub(crate) async fn supervise(&mut self, pipeline: &Pipeline) -> Result<Ending> {
        tokio::select! {
            outcome = pipeline.join() => return outcome.map(|()| Ending::Finished),
            () = self.next() => tracing::info!("finishing what is queued; signal again to stop at once"),
        }
        tokio::select! {
            outcome = pipeline.shutdown() => outcome.map(|()| Ending::Signalled),
            () = self.next() => Err(Error::fatal("stopped at once; the last changes will repeat")),
        }
    }
}
