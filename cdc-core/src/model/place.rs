use std::num::NonZeroU64;

use crate::error::{Error, Result};

/// Where an event is in its transaction and in the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    sequence: u64,
    offset: u64,
    row: u32,
    /// One more than the version that the source supplied.
    pub(super) next_version: Option<NonZeroU64>,
}

impl Place {
    /// `sequence` tells the event from the others of its transaction, and is the same on a replay.
    #[inline]
    pub fn new(sequence: u64) -> Self {
        Self { sequence, offset: 0, row: 0, next_version: None }
    }

    /// Adds the offset of the log record, and the row's index within that record.
    #[inline]
    #[must_use]
    pub fn in_record(self, offset: u64, row: u32) -> Self {
        Self { offset, row, ..self }
    }

    /// Gives the event this [version](crate::Meta::version), in place of one from the pipeline. It is for
    /// a source that several processes read together, and fails unless the version is below 2^63.
    #[inline]
    pub fn with_version(self, version: u64) -> Result<Self> {
        match i64::try_from(version) {
            Ok(_) => Ok(Self { next_version: NonZeroU64::new(version + 1), ..self }),
            Err(_) => Err(Error::fatal(format!("the version {version} is not below 2^63"))),
        }
    }

    /// What tells the event from the others of its transaction.
    #[inline]
    pub fn sequence(self) -> u64 {
        self.sequence
    }

    /// The offset of the log record.
    #[inline]
    pub fn offset(self) -> u64 {
        self.offset
    }

    /// The row's index within the log record.
    #[inline]
    pub fn row(self) -> u32 {
        self.row
    }
}
