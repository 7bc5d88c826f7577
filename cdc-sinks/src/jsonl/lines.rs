//! Encodes batches, and hands them to a thread that writes them in order.
//!
//! The thread has a short queue, so it never idles while the executor is busy decoding.

use std::{sync::mpsc as blocking, thread};

use crate::shared::not_open;
use cdc_core::{Batch, Error, Result, SinkContext};
use cdc_formats::{Encoder, Native, write_lines};
use tokio::sync::mpsc;

/// The most memory that buffers take while they wait to be written, beyond the latest.
const QUEUED_BYTES: usize = 2 << 20;

pub(super) struct Lines {
    pub(super) encoder: Box<dyn Encoder>,
    /// Dropping it ends the thread, once that has written what is queued.
    queue: Option<blocking::Sender<Vec<u8>>>,
    /// Each buffer comes back once it is written. After an error, nothing more is written.
    returned: mpsc::UnboundedReceiver<Result<Vec<u8>>>,
    queued_bytes: usize,
}

impl Default for Lines {
    fn default() -> Self {
        let returned = mpsc::unbounded_channel().1;
        Self { encoder: Box::new(Native::new()), queue: None, returned, queued_bytes: 0 }
    }
}

impl Lines {
    /// An error of `write` is returned by a later call of this sink.
    pub(super) fn open(
        &mut self,
        cx: &SinkContext,
        write: impl Fn(&[u8]) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.encoder.open(cx);
        let ((queue, buffers), (done, returned)) =
            (blocking::channel::<Vec<u8>>(), mpsc::unbounded_channel());
        let writer = move || {
            let outcome = buffers
                .iter()
                .try_for_each(|lines| write(&lines).map(|()| drop(done.send(Ok(lines)))));
            // What it writes to must be closed by the time that `close` returns.
            drop(write);
            let _ = outcome.map_err(|error| done.send(Err(error)));
        };
        thread::Builder::new().name("cdc-lines".into()).spawn(writer).map_err(Error::transient)?;
        (self.queue, self.returned, self.queued_bytes) = (Some(queue), returned, 0);
        Ok(())
    }

    pub(super) async fn write(&mut self, batch: Batch) -> Result<()> {
        let mut lines = Vec::new();
        while self.queued_bytes > QUEUED_BYTES || !self.returned.is_empty() {
            lines = self.next_written().await?;
        }
        lines.clear();
        lines.shrink_to(QUEUED_BYTES);
        write_lines(&mut *self.encoder, &batch, &mut lines)?;
        if lines.is_empty() {
            return Ok(());
        }
        self.queued_bytes += lines.capacity();
        // If the thread has ended, its error is waiting for the next call.
        let _ = self.queue.as_ref().ok_or_else(not_open)?.send(lines);
        Ok(())
    }

    /// Waits until everything is written.
    pub(super) async fn written(&mut self) -> Result<()> {
        while self.queued_bytes > 0 {
            self.next_written().await?;
        }
        Ok(())
    }

    /// Waits for the thread to end. If cancelled, the next call waits for it again.
    pub(super) async fn close(&mut self) -> Result<()> {
        self.queue = None;
        while let Some(written) = self.returned.recv().await {
            written?;
        }
        Ok(())
    }

    async fn next_written(&mut self) -> Result<Vec<u8>> {
        let lines = self.returned.recv().await.ok_or_else(not_open)??;
        self.queued_bytes -= lines.capacity();
        Ok(lines)
    }
}
