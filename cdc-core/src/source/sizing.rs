//! The sizes and timeouts that suit a table reader.

use std::time::Duration;

/// How many chunks a range that is split off by counting rows has.
pub const CHUNKS_PER_SPLIT: usize = 8;

/// Halfway between two integer keys, unless there is room for only a few chunks between them.
pub fn integer_split(first: i128, last: i128, chunk_rows: usize) -> Option<i128> {
    let half = last.checked_sub(first)? / 2;
    (half > chunk_rows as i128).then(|| first + half)
}

/// How long a view's query may be silent.
pub fn view_timeout(read_timeout: Duration) -> Duration {
    read_timeout.saturating_mul(10)
}
