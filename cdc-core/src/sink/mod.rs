//! For writing a sink, and for making its copies verifiable.

mod closure;
mod context;
mod driver;
mod flush;
mod healing;
mod mirror;
mod roster;

use std::sync::Arc;

use async_trait::async_trait;

pub use self::{
    closure::{WriteFn, sink_fn, sink_with},
    context::SinkContext,
    driver::SinkDriver,
    flush::{Flushed, Opened},
    mirror::{Mirror, MirrorTable, Scan},
};
pub(crate) use self::{mirror::ScanOutput, roster::SinkRoster};
pub use crate::checkpoint::Downtime;
use crate::{
    check::{AdminContext, Finding},
    checkpoint::Checkpoint,
    error::Result,
    model::Batch,
    offsets::OffsetStore,
};

/// A destination for changes. Each sink runs in a task of its own and sees commit order.
///
/// Whatever was written after the last saved checkpoint is written again after a crash or a
/// transient error, with the same [ids](crate::Meta::id) and higher
/// [versions](crate::Meta::version), unless it [repeats](SinkContext::repeats_versions) them. After an error or a cancelled call, the next call is `open`.
#[async_trait]
pub trait Sink: Send + 'static {
    /// Called at start and on every recovery. Discards unflushed work, and says when to flush.
    async fn open(&mut self, _cx: &SinkContext) -> Result<Opened> {
        Ok(Opened::default())
    }

    /// Takes the next batch, which may begin or end inside a transaction.
    ///
    /// It may buffer, up to a limit of its own: the pipeline's memory budget stops counting the
    /// batch when this returns, and a large transaction has no flush until its end.
    async fn write(&mut self, batch: Batch) -> Result<()>;

    /// Makes everything written so far durable. `at` is the checkpoint that this allows.
    ///
    /// It comes between transactions. Only when the pipeline stops may the start of another
    /// transaction have been written, and never to an
    /// [exactly-once sink](crate::PipelineBuilder::exactly_once_sink).
    async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed>;

    /// Called after the last flush, when the pipeline stops or its source fails.
    async fn close(&mut self) -> Result<()> {
        Ok(())
    }

    /// Reports what would keep it from taking the pipeline's [tables](AdminContext::tables). It is
    /// not open, changes nothing, and may be used beside a running pipeline.
    async fn check(&mut self, _cx: &AdminContext) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// What it is, in a word such as `kafka`. That is its [default name](crate::Route::name).
    fn kind(&self) -> Option<&'static str> {
        None
    }

    /// Where it writes, such as a path or a URL with no password. It tells sinks apart when they are
    /// renamed or put in another order. Only a digest is stored.
    fn destination(&self) -> Option<String> {
        None
    }

    /// For a sink that keeps a copy of each table: what lets that be
    /// [verified](crate::PipelineBuilder::verify) and repaired.
    fn mirror(&self) -> Option<Arc<dyn Mirror>> {
        None
    }

    /// Whether it keeps a copy of each table, whether or not that can be [verified](Self::mirror).
    fn is_mirror(&self) -> bool {
        self.mirror().is_some()
    }

    /// For a sink that can store a checkpoint atomically with its data: the store that reads those
    /// checkpoints back. See [`SinkContext::stores_checkpoint`].
    fn offset_store(&self) -> Option<Arc<dyn OffsetStore>> {
        None
    }

    /// Whether it is [exactly once](crate::PipelineBuilder::exactly_once_sink) unasked, as the only
    /// sink of a pipeline that has been given no offset store.
    fn prefers_exactly_once(&self) -> bool {
        false
    }
}

#[async_trait]
impl<S: Sink + ?Sized> Sink for Box<S> {
    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        (**self).open(cx).await
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        (**self).write(batch).await
    }

    async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed> {
        (**self).flush(at).await
    }

    async fn close(&mut self) -> Result<()> {
        (**self).close().await
    }

    async fn check(&mut self, cx: &AdminContext) -> Result<Vec<Finding>> {
        (**self).check(cx).await
    }

    fn kind(&self) -> Option<&'static str> {
        (**self).kind()
    }

    fn destination(&self) -> Option<String> {
        (**self).destination()
    }

    fn mirror(&self) -> Option<Arc<dyn Mirror>> {
        (**self).mirror()
    }

    fn is_mirror(&self) -> bool {
        (**self).is_mirror()
    }

    fn offset_store(&self) -> Option<Arc<dyn OffsetStore>> {
        (**self).offset_store()
    }

    fn prefers_exactly_once(&self) -> bool {
        (**self).prefers_exactly_once()
    }
}
