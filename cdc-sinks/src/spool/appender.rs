//! The writing side: appends to the last segment, within the size limit.

use std::{fs::File, io::Write, os::unix::fs::MetadataExt, sync::Arc};

use cdc_core::{Batch, Error, Result};
use tokio::sync::Mutex;

use super::{
    disk::{damaged, failed, private_file, sync_folder, unblock},
    events::Encoder,
    ledger::{LASTING_FAILURE, Ledger, State},
    records::{Record, Tally},
};

const LARGEST_SEGMENT: u64 = 16 << 20;

/// Held while a file is being changed, also after the call that began that is cancelled.
pub(super) type Turn = Arc<Mutex<()>>;

pub(super) struct Appender {
    ledger: Arc<Ledger>,
    turn: Turn,
    limit: u64,
    file: Arc<File>,
    encoder: Encoder,
    start: Tally,
    marked: Tally,
    end: Tally,
    /// The source's position at the last mark.
    position: String,
}

impl Appender {
    /// Discards whatever follows the last mark that is synced.
    pub(super) async fn open(ledger: Arc<Ledger>, turn: Turn, limit: u64) -> Result<Self> {
        let (durable, owner) = (ledger.progress().durable, ledger.clone());
        let file = in_turn(&turn, move || {
            let last = owner.state.borrow().segments.last().copied().unwrap_or_default();
            let file = private_file().append(true).open(last.segment(&owner.folder));
            let cut = |file: File| {
                file.set_len(durable.bytes - last.bytes).and_then(|()| file.sync_all())
            };
            file.and_then(cut).map_err(failed)?;
            start_segment(&owner, durable)
        })
        .await?;
        let (encoder, position) = Default::default();
        let [start, marked, end] = [durable; 3];
        Ok(Self { ledger, turn, limit, file, encoder, start, marked, end, position })
    }

    pub(super) async fn write(&mut self, batch: &Batch) -> Result<()> {
        if self.end == self.marked
            && self.end.bytes - self.start.bytes >= (self.limit / 8).min(LARGEST_SEGMENT)
        {
            self.roll().await?;
        }
        // It takes less room on disk than in memory.
        let size = batch.memory_bytes() as u64;
        if !self.wait_for_room(size).await? {
            // Only the transaction under way is in the way, so it is delivered in parts.
            self.mark(&self.position.clone()).await?;
            self.roll().await?;
            self.wait_for_room(size).await?;
        }
        let mut bytes = Vec::new();
        self.encoder.encode(batch, &mut bytes)?;
        self.end.changes += batch.change_count() as u64;
        self.append(bytes).await
    }

    pub(super) async fn mark(&mut self, position: &str) -> Result<()> {
        position.clone_into(&mut self.position);
        if self.end != self.marked {
            let mut bytes = Vec::new();
            Record::Mark(self.end.changes, position).append(&[], &mut bytes)?;
            self.append(bytes).await?;
            self.marked = self.end;
        }
        Ok(())
    }

    /// Makes the last mark durable, and so ready for delivery.
    pub(super) fn sync(&self) -> impl Future<Output = Result<()>> + use<> {
        let (ledger, file, marked) = (self.ledger.clone(), self.file.clone(), self.marked);
        async move {
            if ledger.progress().durable < marked {
                let metadata = unblock(move || {
                    file.sync_data().and_then(|()| file.metadata()).map_err(failed)
                })
                .await?;
                // Another sync may have passed it meanwhile, after which the segment can go.
                if metadata.nlink() == 0 && ledger.progress().durable < marked {
                    return Err(damaged("a segment was removed while it was being written"));
                }
                ledger.state.send_modify(|State { progress, .. }| {
                    progress.durable = progress.durable.max(marked)
                });
            }
            Ok(())
        }
    }

    async fn append(&mut self, bytes: Vec<u8>) -> Result<()> {
        self.end.bytes += bytes.len() as u64;
        let file = self.file.clone();
        in_turn(&self.turn, move || (&*file).write_all(&bytes).map_err(failed)).await
    }

    /// Call it at a mark.
    async fn roll(&mut self) -> Result<()> {
        self.sync().await?;
        let (ledger, start) = (self.ledger.clone(), self.marked);
        self.file = in_turn(&self.turn, move || start_segment(&ledger, start)).await?;
        (self.start, self.encoder) = (start, Encoder::default());
        Ok(())
    }

    /// Returns false if there is still none when all that is marked has been delivered.
    async fn wait_for_room(&self, size: u64) -> Result<bool> {
        let fits_from = |first: Tally| self.end.bytes - first.bytes + size <= self.limit;
        if fits_from(self.ledger.state.borrow().segments[0]) {
            return Ok(true);
        }
        let would_fit =
            |state: &State| fits_from(state.segments[state.first_needed(state.progress.delivered)]);
        self.sync().await?;
        let is_over = |state: &State| would_fit(state) || state.progress.delivered >= self.marked;
        self.ledger.until(|it| is_over(it) || it.progress.attempts >= LASTING_FAILURE).await?;
        // The pipeline then retries, and can be stopped or give up, as it would with no spool.
        if !is_over(&self.ledger.state.borrow()) {
            let (_, cause) = self.ledger.progress().last_error.unzip();
            return Err(Error::transient(cause.unwrap_or_default()).context("it is full"));
        }
        self.ledger.save().await?;
        Ok(fits_from(self.ledger.state.borrow().segments[0]))
    }
}

fn start_segment(ledger: &Ledger, start: Tally) -> Result<Arc<File>> {
    let file = private_file().append(true).open(start.segment(&ledger.folder)).map_err(failed)?;
    // Once it is there, a restart takes it for the last, so this must too.
    ledger.state.send_modify(|State { segments, .. }| {
        segments.extend((segments.last() != Some(&start)).then_some(start))
    });
    sync_folder(&ledger.folder).map(|()| file.into())
}

async fn in_turn<T: Send + 'static>(
    turn: &Turn,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let turn = turn.clone().lock_owned().await;
    unblock(move || work().inspect(|_| drop(turn))).await
}
