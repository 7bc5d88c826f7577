use std::time::Duration;

use async_trait::async_trait;

use super::{
    Sink,
    context::SinkContext,
    flush::{Flushed, Opened},
};
use crate::{checkpoint::Checkpoint, error::Result, model::Batch};

/// Makes a sink of a closure. A batch counts as durable once the closure's future returns `Ok`.
pub fn sink_fn<F, Done>(write: F) -> impl Sink
where
    F: FnMut(Batch) -> Done + Send + 'static,
    Done: Future<Output = Result<()>> + Send,
{
    FnSink(write)
}

struct FnSink<F>(F);

#[async_trait]
impl<F, Done> Sink for FnSink<F>
where
    F: FnMut(Batch) -> Done + Send + 'static,
    Done: Future<Output = Result<()>> + Send,
{
    async fn open(&mut self, _cx: &SinkContext) -> Result<Opened> {
        Ok(Opened::default().flush_after(Duration::ZERO).allow_skipped_events())
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        (self.0)(batch).await
    }

    async fn flush(&mut self, _at: &Checkpoint) -> Result<Flushed> {
        Ok(Flushed::done())
    }
}
