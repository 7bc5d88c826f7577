/// Halfway between two integer keys, unless there is room for only a few chunks between them.
pub fn middle(first: i128, last: i128, chunk_rows: usize) -> Option<i128> {
    let half = last.checked_sub(first)? / 2;
    (half > chunk_rows as i128).then(|| first + half)
}
