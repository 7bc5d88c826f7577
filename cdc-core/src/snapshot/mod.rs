//! Existing rows, read in chunks beside the live log.
//!
//! A row that is read and then simply delivered can overwrite a newer change of it. Locks would
//! prevent that, and so would holding the log back, but both hurt the source. Instead:
//!
//! - A read starts between two transactions, and sees everything delivered before it. That is its
//!   low watermark, and the [reader](TableSession::read) answers for it.
//! - Every change of the table from then on is [folded](fold) into the rows that were read. It does
//!   not matter which of them the read has seen, since a column ends with its last logged value.
//! - The rows are delivered once the stream has passed all that the read can have seen, its high
//!   watermark. So each is exactly the row at that place in the stream.
//!
//! A row that the read lacks arrived after the low watermark, and the log has delivered it. That
//! leaves one case: a row that moves to a new key and has absent columns. Its key is read again.
//!
//! Rows with no key cannot be folded, so such a table is delivered [in one piece](pass).
//!
//! [`Merge`] makes every decision, with no I/O and no clock.

mod fold;
mod merge;
#[cfg(test)]
mod model;
mod pass;
mod read;
mod schedule;
mod spill;
pub(crate) mod whole_rows;

pub(crate) use self::{
    merge::{Merge, MergeStep},
    read::read_chunk,
    schedule::SnapshotLimits,
    spill::read_whole,
};

/// When a pipeline reads existing rows without being [asked](crate::Pipeline::snapshot).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SnapshotMode {
    /// On the first run, for a table that is new to the filter, and for rows that change in ways
    /// that the log does not describe.
    Initial,
    /// As with `Initial`. And if the log is lost, it starts again at the head and reads every table.
    WhenNeeded,
    /// Never. Only the log is delivered.
    Never,
}
