//! Bulk requests side by side. A lane sends one at a time, and an id always takes the same lane.

use std::hash::{BuildHasher, RandomState};

use cdc_core::{Result, SinkContext};
use futures::{
    FutureExt,
    future::{RemoteHandle, Shared, try_join_all},
};

use super::{
    bulk::{Action, Bulk, Target},
    client::Client,
};

const BULK_BYTES: usize = 2 << 20;

/// The request is given up when the last copy is dropped.
type Sending = Shared<RemoteHandle<Result<()>>>;

#[derive(Default)]
struct Lane {
    filling: Bulk,
    sending: Option<Sending>,
}

pub(super) struct Lanes {
    lanes: Vec<Lane>,
    hasher: RandomState,
    client: Client,
    cx: SinkContext,
}

impl Lanes {
    pub(super) fn new(count: usize, client: Client, cx: SinkContext) -> Self {
        let lanes = std::iter::repeat_with(Lane::default).take(count).collect();
        Self { lanes, hasher: RandomState::new(), client, cx }
    }

    /// `write` appends the document, unless the action deletes it.
    #[inline]
    pub(super) async fn push(
        &mut self,
        action: Action,
        target: Target<'_>,
        write: impl FnOnce(&mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let hash = self.hasher.hash_one((target.index, target.id));
        let lane = (hash % self.lanes.len() as u64) as usize;
        self.lanes[lane].filling.push((action, hash), target, write)?;
        match self.lanes[lane].filling.bytes() < BULK_BYTES {
            true => Ok(()),
            false => self.send(lane).await,
        }
    }

    async fn send(&mut self, lane: usize) -> Result<()> {
        let Lane { filling, sending } = &mut self.lanes[lane];
        if filling.bytes() == 0 {
            return Ok(());
        }
        let (bulk, client, cx) = (std::mem::take(filling), self.client.clone(), self.cx.clone());
        let (earlier, awaited) = (sending.take(), |it: Option<Sending>| try_join_all(it));
        let turn = awaited(earlier.clone());
        let (task, handle) = async move {
            turn.await?;
            bulk.deliver(&client, cx.warnings(), cx.repeats_versions()).await
        }
        .remote_handle();
        tokio::spawn(task);
        *sending = Some(handle.shared());
        awaited(earlier).await.map(drop)
    }

    /// Sends what there is. The future is done once the server has taken all of that.
    pub(super) async fn flush(&mut self) -> Result<impl Future<Output = Result<()>> + use<>> {
        for lane in 0..self.lanes.len() {
            self.send(lane).await?;
        }
        let all: Vec<_> = self.lanes.iter().filter_map(|lane| lane.sending.clone()).collect();
        Ok(async { try_join_all(all).await.map(drop) })
    }

    pub(super) async fn drain(&mut self) -> Result<()> {
        self.flush().await?.await
    }
}
