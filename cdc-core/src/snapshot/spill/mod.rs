//! Lets the read of a table with no key end at the server's pace, however slow the sinks are.
//!
//! Its query holds a lock on the table. DDL waits for that, and every other statement on the table
//! queues behind the DDL. So once the sinks have held the read up, the rest of it goes by way of a
//! temporary file.

mod file;
mod values;

use std::time::Duration;

use tokio::{
    sync::mpsc::{self, Receiver, Sender},
    time::{Instant, timeout},
};

use self::file::SpillFile;
use super::read::read_chunk;
use crate::{
    error::Result,
    source::{ReadOrder, ReadRows, TableSession},
    warnings::Warnings,
};

/// How long the sinks may hold a read up in all.
const LONGEST_STALL: Duration = Duration::from_millis(500);

/// As [`read_chunk`].
pub(crate) async fn read_whole(
    order: ReadOrder,
    session: Box<dyn TableSession>,
    warnings: Warnings,
    out: Sender<ReadRows>,
    idle: impl FnOnce(Box<dyn TableSession>),
) {
    let (table, (sender, mut parts)) = (order.table.full_name().to_string(), mpsc::channel(1));
    let relay = async move {
        let Some(held) = forward(&mut parts, &out).await else { return };
        if let Err(error) = spill(held, parts, &out, &table).await {
            let error = error.context(format_args!("reading {table} back from a temporary file"));
            let failure = ReadRows { outcome: Some(Err(error)), ..ReadRows::default() };
            let _ = out.send(failure).await;
        }
    };
    tokio::join!(read_chunk(order, session, warnings, sender, idle), relay);
}

/// Returns the part that was not taken in time, unless the read has ended.
async fn forward(parts: &mut Receiver<ReadRows>, out: &Sender<ReadRows>) -> Option<ReadRows> {
    let mut stalled = Duration::ZERO;
    loop {
        let (part, started) = (parts.recv().await?, Instant::now());
        match timeout(LONGEST_STALL.saturating_sub(stalled), out.reserve()).await {
            Ok(permit) => permit.ok()?.send(part),
            Err(_) => return Some(part),
        }
        stalled += started.elapsed();
    }
}

/// Parts leave in this order: `next`, those in the file, and then `after_file`.
async fn spill(
    held: ReadRows,
    mut parts: Receiver<ReadRows>,
    out: &Sender<ReadRows>,
    table: &str,
) -> Result<()> {
    let (mut file, mut next, mut after_file) = (SpillFile::default(), Some(held), None);
    let (mut is_reading, mut is_writable) = (true, true);
    loop {
        if next.is_none() {
            next = file.pop().await?.or_else(|| after_file.take());
        }
        tokio::select! {
            biased;
            permit = out.reserve(), if next.is_some() => match permit.ok().zip(next.take()) {
                Some((permit, part)) => permit.send(part),
                None => return Ok(()),
            },
            part = parts.recv(), if is_reading && after_file.is_none() => match part {
                None => is_reading = false,
                Some(part) if next.is_none() || part.is_last() || !is_writable => {
                    after_file = Some(part);
                }
                Some(part) => if let Err(error) = file.push(&part).await {
                    tracing::warn!(
                        "the read of {table} waits for the sinks, and DDL on it waits too: cannot \
                         write a temporary file: {error}; set TMPDIR to a folder with room for it"
                    );
                    (is_writable, after_file) = (false, Some(part));
                },
            },
            else => return Ok(()),
        }
    }
}
