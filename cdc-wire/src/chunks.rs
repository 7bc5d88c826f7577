//! What the table readers share.

use std::time::Duration;

use cdc_core::Chunk;

/// How many chunks a range that is split off by counting rows has.
pub const CHUNKS_PER_SPLIT: usize = 8;

/// Halfway between two integer keys, unless there is room for only a few chunks between them.
pub fn middle(first: i128, last: i128, chunk_rows: usize) -> Option<i128> {
    let half = last.checked_sub(first)? / 2;
    (half > chunk_rows as i128).then(|| first + half)
}

/// How long a chunk's query may be silent. One that is merely slow gets there in the end.
pub fn patience(read_timeout: Duration, chunk: &Chunk) -> Duration {
    read_timeout.saturating_mul(1 << chunk.failed_attempts().min(8))
}

/// How long a view's query may be silent.
pub fn patience_with_views(read_timeout: Duration) -> Duration {
    read_timeout.saturating_mul(10)
}
