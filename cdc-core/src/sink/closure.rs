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
    FnSink(write, |write: &mut F, batch| write(batch))
}

struct FnSink<S, F>(S, F);

#[async_trait]
impl<S: Send + 'static, F: for<'a> WriteFn<'a, S>> Sink for FnSink<S, F> {
    async fn open(&mut self, _cx: &SinkContext) -> Result<Opened> {
        Ok(Opened::default().flush_after(Duration::ZERO).allow_skipped_events())
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        self.1.call(&mut self.0, batch).await
    }

    async fn flush(&mut self, _at: &Checkpoint) -> Result<Flushed> {
        Ok(Flushed::done())
    }
}

/// The same with state, such as a connection, that the closure can change and hold across an `await`.
///
/// ```
/// use cdc_core::{Batch, sink_with};
///
/// let sink = sink_with(0, async |count: &mut usize, batch: Batch| {
///     *count += batch.change_count();
///     Ok(())
/// });
/// ```
pub fn sink_with<S, F>(state: S, write: F) -> impl Sink
where
    S: Send + 'static,
    F: for<'a> WriteFn<'a, S>,
{
    FnSink(state, write)
}

/// An async function or closure of some state and a batch. It must keep what it needs in that state.
pub trait WriteFn<'a, S: 'a>: Send + 'static {
    /// What it returns.
    type Done: Future<Output = Result<()>> + Send;

    /// Calls it.
    fn call(&mut self, state: &'a mut S, batch: Batch) -> Self::Done;
}

impl<'a, S: 'a, F, Done> WriteFn<'a, S> for F
where
    F: FnMut(&'a mut S, Batch) -> Done + Send + 'static,
    Done: Future<Output = Result<()>> + Send,
{
    type Done = Done;

    fn call(&mut self, state: &'a mut S, batch: Batch) -> Done {
        self(state, batch)
    }
}
