use std::sync::Arc;

use async_trait::async_trait;

use crate::{Batch, Checkpoint, Error, Flushed, Opened, Result, Sink, SinkContext};

/// Says in each error which of several sinks it came from.
pub(super) struct Labelled {
    label: Arc<str>,
    sink: Box<dyn Sink>,
}

impl Labelled {
    pub(super) fn new(label: String, sink: Box<dyn Sink>) -> Self {
        Self { label: label.into(), sink }
    }

    fn labeller(&self) -> impl FnOnce(Error) -> Error + use<> {
        let label = self.label.clone();
        move |error| error.context(label)
    }
}

#[async_trait]
impl Sink for Labelled {
    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        self.sink.open(cx).await.map_err(self.labeller())
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        self.sink.write(batch).await.map_err(self.labeller())
    }

    async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed> {
        let flushed = self.sink.flush(at).await.map_err(self.labeller())?;
        let label = self.labeller();
        Ok(Flushed::later(async { flushed.confirmed().await.map_err(label) }))
    }

    async fn close(&mut self) -> Result<()> {
        self.sink.close().await.map_err(self.labeller())
    }
}
