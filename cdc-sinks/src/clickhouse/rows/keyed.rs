//! Changes of a table that has a key.
//!
//! A row's `_version` is twice its change's version, plus one. That leaves a number just below for
//! the tombstone in its old place, which must lose if the two places turn out to be one.
//!
//! From Kafka, a change can follow a newer one of its key, so what is newest goes by versions.

use std::collections::{HashMap, hash_map::Entry};

use cdc_core::{Change, Op, Result};

use super::{
    Buffer, RowEncoder,
    encoder::{Cells, fill, is_partial, write_end},
};

/// What a map's entry and a `Vec` cost beyond their contents.
pub(super) const OVERHEAD: usize = 64;

pub(super) fn tombstone_version(version: u64) -> u64 {
    2 * version
}

/// The changes that cannot be written without a query of the mirror.
#[derive(Default)]
pub(super) struct PendingLookups {
    /// By key. Each is newer than the buffer's rows with that key that came before it.
    pub(super) drafts: HashMap<Vec<u8>, PartialRow>,
    /// The keys whose rows from before a `_version` are to be deleted, wherever they are.
    pub(super) displaced: HashMap<Vec<u8>, u64>,
    /// The `_version` of each key's newest row in the buffer, and where it starts. It is made only
    /// when it is asked.
    index: HashMap<Vec<u8>, (u64, usize)>,
    indexed: usize,
    pub(super) bytes: usize,
}

pub(super) struct PartialRow {
    pub(super) cells: Cells,
    /// The key of the stored row that has its unknown cells.
    pub(super) base: Vec<u8>,
    pub(super) version: u64,
}

impl PartialRow {
    fn bytes(&self) -> usize {
        let cells = self.cells.iter().map(|cell| cell.as_ref().map_or(0, Vec::len) + OVERHEAD);
        cells.sum::<usize>() + 2 * (self.base.len() + OVERHEAD)
    }
}

impl Buffer {
    #[inline]
    pub(super) fn push_keyed(&mut self, change: Change<'_>) -> Result<()> {
        let (encoder, op) = (&*self.encoder, change.op());
        let version = tombstone_version(change.meta().version());
        let has_old_row = matches!(op, Op::Update | Op::Delete);
        if is_partial(change) || (has_old_row && !encoder.placing.is_empty()) {
            return self.push_with_old_row(change, version);
        }
        let old_key = change.old_key();
        if !self.unfinished.drafts.is_empty() {
            for key in old_key.into_iter().chain([change.key()]) {
                self.unfinished.take_draft(&encoder.key(key, change)?, version);
            }
        }
        if op == Op::Read
            && (self.may_be_misplaced || encoder.is_shared)
            && !encoder.placing.is_empty()
        {
            self.unfinished.displace(encoder.key(change.key(), change)?, version);
        }
        if op == Op::Delete || old_key.is_some() {
            encoder.write_before(change, &mut self.rows)?;
            write_end(version, true, &mut self.rows);
        }
        if op != Op::Delete {
            encoder.write_after(change, &mut self.rows)?;
            write_end(version + 1, false, &mut self.rows);
        }
        Ok(())
    }

    fn push_with_old_row(&mut self, change: Change<'_>, version: u64) -> Result<()> {
        let (encoder, unfinished) = (&*self.encoder, &mut self.unfinished);
        let key = encoder.key(change.key(), change)?;
        let old_key = encoder.key(change.old_key().unwrap_or(change.key()), change)?;
        let (mut old, mut new) = (encoder.old_cells(change)?, encoder.new_cells(change)?);
        let is_placed = |cells: &Cells| encoder.placing.iter().all(|index| cells[*index].is_some());
        let mut base = old_key.clone();
        if let Some(draft) = unfinished.take_draft(&old_key, version) {
            fill(&mut old, draft.cells.into_iter());
            base = draft.base;
        } else if !is_placed(&old) || new.contains(&None) {
            let buffered = unfinished.last_row(encoder, &self.rows, &old_key);
            fill(&mut old, buffered.into_iter().map(Some));
        }

        let is_gone = change.op() == Op::Delete || key != old_key;
        let differs = |index: &usize| new[*index].is_some() && new[*index] != old[*index];
        // A row that moved from another partition's key may have been filled in too early or late.
        let is_sought = !is_placed(&old) || (encoder.is_shared && !encoder.placing.is_empty());
        // A search does not find the old key's row if its partition lags, so that needs both.
        let needs_tombstone = match is_sought {
            true => key != old_key && is_placed(&old),
            false => is_gone || encoder.placing.iter().any(differs),
        };
        if needs_tombstone {
            encoder.write_cells(old.iter().map(Option::as_deref), &mut self.rows);
            write_end(version, true, &mut self.rows);
        }
        if is_sought {
            unfinished.displace(old_key, version);
        }
        if change.op() != Op::Delete {
            fill(&mut new, old.into_iter());
            self.may_be_misplaced |= !is_placed(&new);
            unfinished.take_draft(&key, version);
            if let Entry::Vacant(entry) = unfinished.drafts.entry(key) {
                unfinished.bytes +=
                    entry.insert(PartialRow { cells: new, base, version: version + 1 }).bytes();
            }
        }
        Ok(())
    }
}

impl PendingLookups {
    /// Leaves one that is newer than the change with this tombstone version.
    fn take_draft(&mut self, key: &[u8], version: u64) -> Option<PartialRow> {
        self.drafts.get(key).filter(|draft| draft.version < version)?;
        self.drafts.remove(key).inspect(|draft| self.bytes -= draft.bytes())
    }

    fn displace(&mut self, key: Vec<u8>, version: u64) {
        self.bytes += key.len() + OVERHEAD;
        let bound = self.displaced.entry(key).or_default();
        *bound = version.max(*bound);
    }

    /// Its cells, or none if it is a tombstone or there is no such row.
    fn last_row<'a>(&mut self, encoder: &RowEncoder, rows: &'a [u8], key: &[u8]) -> Vec<&'a [u8]> {
        let read = |start: usize| {
            let mut rest = &rows[start..];
            let cells = encoder.fields.iter().map(|field| field.data_type.take(&mut rest));
            let cells: Vec<_> = cells.collect::<Option<_>>()?;
            let ([version @ .., is_deleted], rest) = rest.split_first_chunk::<9>()?;
            Some((cells, u64::from_le_bytes(*version), *is_deleted == 1, rows.len() - rest.len()))
        };
        while let Some((cells, version, _, end)) = read(self.indexed) {
            let key: Vec<_> =
                encoder.schema.key().iter().flat_map(|at| cells[*at]).copied().collect();
            self.bytes += key.len() + OVERHEAD;
            let row = (version, std::mem::replace(&mut self.indexed, end));
            let newest = self.index.entry(key).or_insert(row);
            *newest = row.max(*newest);
        }
        match self.index.get(key).and_then(|(_, start)| read(*start)) {
            Some((cells, _, false, _)) => cells,
            _ => Vec::new(),
        }
    }
}
