//! One table's changes that have not been sent yet.

use std::sync::Arc;

use cdc_core::{Change, Result};

use super::{RowEncoder, keyed::PendingLookups, keyless::Removals};

/// A buffer that grows this large gets all its room at once. That is only address space until it is
/// used, and goes back to the system, whereas the allocator keeps each step of a growing one.
const LARGE_BYTES: usize = 1 << 20;
const ROOM_BYTES: usize = 40 << 20;

pub(crate) struct Buffer {
    pub(super) encoder: Arc<RowEncoder>,
    /// Whole rows and tombstones, in RowBinary.
    pub(super) rows: Vec<u8>,
    pub(super) unfinished: PendingLookups,
    pub(super) removals: Removals,
    /// A truncate: rows older than this version are deleted before the insert.
    pub(super) truncated_at: Option<u64>,
    /// A snapshot's end: rows older than this version are deleted after the insert, so that no row
    /// is missing in between.
    pub(super) swept_at: Option<u64>,
    /// The highest version of its changes.
    newest: u64,
    /// The mirror may hold a row under sorting or partition values that the source never had.
    pub(super) may_be_misplaced: bool,
}

impl Buffer {
    pub(crate) fn new(encoder: Arc<RowEncoder>, may_be_misplaced: bool) -> Self {
        Self {
            encoder,
            rows: Vec::new(),
            unfinished: PendingLookups::default(),
            removals: Removals::default(),
            truncated_at: None,
            swept_at: None,
            newest: 0,
            may_be_misplaced,
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, change: Change<'_>) -> Result<()> {
        if (LARGE_BYTES..ROOM_BYTES).contains(&self.rows.capacity()) {
            self.rows.reserve(ROOM_BYTES);
        }
        self.newest = self.newest.max(change.meta().version());
        match self.encoder.layout.id {
            None => self.push_keyed(change),
            Some(_) => self.push_keyless(change),
        }
    }

    /// Returns false, and does nothing, if it has changes that come after the truncate.
    pub(crate) fn truncate(&mut self, version: u64) -> bool {
        let is_last = self.newest <= version;
        if is_last {
            self.take();
            (self.truncated_at, self.newest) = (Some(version), version);
        }
        is_last
    }

    pub(crate) fn sweep(&mut self, since: u64) {
        self.swept_at = self.swept_at.max(Some(since));
    }

    /// Roughly the memory that it holds.
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.rows.len() + self.unfinished.bytes + self.removals.bytes
    }

    /// Leaves it empty, and returns what it had, if anything.
    pub(crate) fn take(&mut self) -> Option<Self> {
        (self.bytes() > 0 || self.truncated_at.or(self.swept_at).is_some()).then(|| {
            let empty = Self::new(self.encoder.clone(), self.may_be_misplaced);
            std::mem::replace(self, empty)
        })
    }
}
