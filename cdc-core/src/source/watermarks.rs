//! Places in the log that a reader compares positions with.

use crate::{checkpoint::Position, error::Result, model::Transaction};

/// Which transactions a read saw.
pub trait Watermarks: Send + Sync + 'static {
    /// Whether every transaction that it can have seen is before `position`.
    fn is_passed(&self, position: &Position) -> Result<bool>;

    /// Whether it saw this one, if that is known. It is asked only of a table with no key, which
    /// is read again if the answer is not known.
    fn saw(&self, transaction: Transaction<'_>) -> Option<bool>;
}

/// The end of the log at one moment. A stream reaches it with no further writes.
pub trait LogEnd: Send + Sync + 'static {
    /// Whether all that had been committed, or sent to any reader, is before `position`.
    fn is_reached(&self, position: &Position) -> Result<bool>;

    /// How much log lies between `position` and it, if that is known.
    fn bytes_after(&self, position: &Position) -> Option<u64>;
}
