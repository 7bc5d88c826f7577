//! The sinks of a pipeline in which one of them stores the checkpoint.
//!
//! That sink may commit only what the others have made durable. With a queue each, it would wait
//! for sinks that can be inside a later transaction, whose end waits for room in its own queue. So
//! they all move in step, as one sink.

use async_trait::async_trait;
use futures::future::try_join_all;

use super::labelled::Labelled;
use crate::{Batch, Checkpoint, Flushed, Opened, Result, Sink, SinkContext};

pub(super) struct CommitsLast {
    pub(super) others: Vec<Labelled>,
    pub(super) last: Labelled,
}

impl CommitsLast {
    fn all(&mut self) -> impl Iterator<Item = &mut Labelled> {
        self.others.iter_mut().chain([&mut self.last])
    }
}

#[async_trait]
impl Sink for CommitsLast {
    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        let plain = SinkContext { stores_checkpoint: false, ..cx.clone() };
        let others = try_join_all(self.others.iter_mut().map(|sink| sink.open(&plain))).await?;
        Ok(others.into_iter().fold(self.last.open(cx).await?, |strictest, policy| Opened {
            rows: strictest.rows.min(policy.rows),
            bytes: strictest.bytes.min(policy.bytes),
            delay: strictest.delay.min(policy.delay),
            ..strictest
        }))
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        try_join_all(self.all().map(|sink| sink.write(batch.clone()))).await.map(drop)
    }

    async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed> {
        let others =
            self.others.iter_mut().map(|sink| async { sink.flush(at).await?.confirmed().await });
        try_join_all(others).await?;
        self.last.flush(at).await
    }

    async fn close(&mut self) -> Result<()> {
        try_join_all(self.all().map(|sink| sink.close())).await.map(drop)
    }
}
