use std::{
    io::{self, Write},
    time::Duration,
};

use cdc_core::{Batch, Checkpoint, Error, Flushed, Opened, Result, Sink, SinkContext, async_trait};
use cdc_formats::Encoder;

use super::lines::Lines;

/// Prints a line of JSON for each change. A line counts as delivered once it is written, so what
/// a reader of the pipe has yet to act on is that reader's to keep.
#[derive(Default)]
#[must_use]
pub struct StdoutSink {
    lines: Lines,
}

impl StdoutSink {
    /// A sink in the [native](cdc_formats::Native) format.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the format.
    pub fn format(mut self, encoder: impl Encoder) -> Self {
        self.lines.encoder = Box::new(encoder);
        self
    }
}

#[async_trait]
impl Sink for StdoutSink {
    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        self.lines.close().await?;
        self.lines.open(cx, print)?;
        Ok(Opened::default().allow_skipped_events().flush_after(Duration::from_millis(100)))
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        self.lines.write(batch).await
    }

    async fn flush(&mut self, _at: &Checkpoint) -> Result<Flushed> {
        self.lines.written().await.map(|()| Flushed::done())
    }

    fn kind(&self) -> Option<&'static str> {
        Some("stdout")
    }

    fn destination(&self) -> Option<String> {
        Some("standard output".into())
    }

    async fn close(&mut self) -> Result<()> {
        self.lines.close().await
    }
}

/// No error is retried, since a replay would continue a line that was cut short.
fn print(lines: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let printed = stdout.write_all(lines).and_then(|()| stdout.flush());
    printed.map_err(|cause| Error::fatal(cause).context("standard output"))
}
