//! What is kept of a row: digests, and enough to name it and to ask for it again.

use std::hash::{BuildHasher, RandomState};

pub(super) const CELL_BYTES: usize = 4;
/// The digest of a value that was not given.
pub(super) const UNKNOWN: [u8; CELL_BYTES] = [0; CELL_BYTES];
const LONGEST_NAME: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum EntryKind {
    /// The mirror has it.
    Stored,
    /// The source has it, whatever that key had before.
    Put,
    /// Its unknown cells are as they were.
    Patched,
    Gone,
    /// The same three, once the mirror may or may not have them.
    LatePut,
    LatePatched,
    LateGone,
}

const KINDS: [EntryKind; 7] = {
    use EntryKind::*;
    [Stored, Put, Patched, Gone, LatePut, LatePatched, LateGone]
};

#[derive(Clone, Copy)]
pub(super) struct LedgerEntry<'a> {
    pub(super) key: u128,
    /// Which table, in which mirror.
    pub(super) copy: u32,
    pub(super) kind: EntryKind,
    pub(super) version: u64,
    pub(super) cells: &'a [u8],
    pub(super) name: &'a [u8],
    /// The mirror's id, or else the source's key, which is empty if it is not known.
    pub(super) handle: &'a [u8],
}

/// Appends them behind their length.
pub(super) fn frame(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend((bytes.len() as u32).to_le_bytes());
    out.extend_from_slice(bytes);
}

pub(super) fn unframe<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u32::from_le_bytes(take(bytes)?);
    bytes.split_off(..length as usize)
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

impl<'a> LedgerEntry<'a> {
    /// The key comes first, for the ledger to sort by.
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.key.to_le_bytes());
        out.extend(self.copy.to_le_bytes());
        out.push(self.kind as u8);
        out.extend(self.version.to_le_bytes());
        frame(self.cells, out);
        frame(&self.name[..self.name.len().min(LONGEST_NAME)], out);
        out.extend_from_slice(self.handle);
    }

    pub(super) fn read(mut bytes: &'a [u8]) -> Option<Self> {
        let rest = &mut bytes;
        Some(Self {
            key: u128::from_le_bytes(take(rest)?),
            copy: u32::from_le_bytes(take(rest)?),
            kind: *KINDS.get(usize::from(*rest.split_off_first()?))?,
            version: u64::from_le_bytes(take(rest)?),
            cells: unframe(rest)?,
            name: unframe(rest)?,
            handle: rest,
        })
    }
}

/// The digests of one row. They are keyed anew for each verification, so no two values are always
/// mistaken for each other.
#[derive(Clone, Default)]
pub(super) struct Digests {
    hashers: [RandomState; 2],
    cells: Vec<u8>,
    /// The cells at full width, which identify a row that has no key.
    wide: Vec<u64>,
}

impl Digests {
    pub(super) fn clear(&mut self) {
        self.cells.clear();
        self.wide.clear();
    }

    pub(super) fn push(&mut self, value: Option<&[u8]>) {
        let wide = value.map(|bytes| self.hashers[0].hash_one(bytes));
        self.cells.extend(wide.map_or(UNKNOWN, |wide| (wide as u32).max(1).to_le_bytes()));
        self.wide.push(wide.unwrap_or(0));
    }

    pub(super) fn count(&self) -> usize {
        self.wide.len()
    }

    pub(super) fn cells(&self) -> &[u8] {
        &self.cells
    }

    pub(super) fn key(&self, copy: u32, id: Option<&[u8]>) -> u128 {
        let [high, low] = self.hashers.each_ref().map(|hasher| match id {
            Some(id) => hasher.hash_one((copy, id)),
            None => hasher.hash_one((copy, &self.wide)),
        });
        u128::from(high) << 64 | u128::from(low)
    }
}
