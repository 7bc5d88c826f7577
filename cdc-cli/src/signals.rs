//! SIGINT and SIGTERM.

use cdc_core::{Error, Pipeline, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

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
