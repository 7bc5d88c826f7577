use std::{net::SocketAddr, path::Path, sync::Arc, time::Duration};

use cdc_core::{Error, Pipeline, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{config::Config, progress, serve::Server, watch::Watcher};

/// A run that is meant to end should not hang on a server that is gone.
const CATCH_UP_RETRY: Duration = Duration::from_secs(30);

pub(crate) async fn run(
    path: &Path,
    until_caught_up: bool,
    listen: Option<SocketAddr>,
) -> Result<()> {
    let mut signals = Signals::new()?;
    let watched = std::path::absolute(path).map_err(Error::fatal)?;
    let config = Config::load(path)?;
    let retry_for = config.retry_for.or(until_caught_up.then_some(CATCH_UP_RETRY));
    let mut builder = config.pipeline.retry_for(retry_for.unwrap_or(Duration::MAX));
    if until_caught_up {
        builder = builder.until_caught_up();
    }
    let server = match listen.or(config.listen) {
        Some(address) => Some(Server::bind(address).await?),
        None => None,
    };
    let pipeline = Arc::new(builder.spawn());
    let serving = async { Some(server?.run(pipeline.clone()).await) };
    let ending = tokio::select! {
        ending = signals.supervise(&pipeline) => ending?,
        never = Watcher::new(watched, config.settings).run(config.text, pipeline.reloader()) => match never {},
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
