//! Decides, from the entries of one key, whether the mirror is wrong.

use std::collections::HashMap;

use super::{
    entry::{CELL_BYTES, EntryKind, LedgerEntry, UNKNOWN},
    outcome::DifferenceKind,
};

#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub(super) has_key: bool,
    /// The transforms hold deletes back.
    pub(super) keeps_extras: bool,
}

#[derive(Default)]
pub(super) struct Counts {
    pub(super) rows: u64,
    pub(super) rows_in_flux: u64,
}

#[derive(Clone)]
pub(super) struct WrongRow {
    pub(super) copy: usize,
    pub(super) kind: DifferenceKind,
    pub(super) name: String,
    pub(super) columns: Vec<usize>,
    /// The id and the version of the mirror's row.
    pub(super) stored: Option<(Vec<u8>, u64)>,
    /// The source's key, if it has the row and that is known. A twin's removal can take that row too.
    pub(super) key: Option<String>,
}

/// An entry that outlives the part that it was read from.
#[derive(Default)]
struct Kept {
    cells: Vec<u8>,
    /// The name, and then the handle.
    text: Vec<u8>,
    name_bytes: usize,
    version: u64,
}

#[derive(Default)]
struct Tally {
    copy: usize,
    expected: Kept,
    /// Of equal rows with no key, only the first.
    stored: Vec<Kept>,
    expected_count: u64,
    stored_count: u64,
    late_puts: u64,
    late_removals: u64,
}

pub(super) struct Tallies<'a> {
    rules: &'a [Option<Rules>],
    by_key: HashMap<u128, Tally>,
}

fn cells(bytes: &[u8]) -> &[[u8; CELL_BYTES]] {
    bytes.as_chunks().0
}

impl Kept {
    fn of(LedgerEntry { cells, name, handle, version, .. }: LedgerEntry<'_>) -> Self {
        Self { cells: cells.into(), text: [name, handle].concat(), name_bytes: name.len(), version }
    }

    fn name(&self) -> String {
        String::from_utf8_lossy(&self.text[..self.name_bytes]).into()
    }

    fn handle(&self) -> Vec<u8> {
        self.text[self.name_bytes..].into()
    }

    /// Sets each cell that `given` knows.
    fn patch(&mut self, given: &[u8], new: impl Fn([u8; CELL_BYTES]) -> [u8; CELL_BYTES]) {
        let pairs = self.cells.as_chunks_mut().0.iter_mut().zip(cells(given));
        pairs.filter(|(_, given)| **given != UNKNOWN).for_each(|(own, given)| *own = new(*given));
    }

    fn differences(&self, other: &Self) -> Vec<usize> {
        let pairs = cells(&self.cells).iter().zip(cells(&other.cells)).enumerate();
        let differing = pairs.filter(|(_, (a, b))| a != b && **a != UNKNOWN && **b != UNKNOWN);
        differing.map(|(index, _)| index).collect()
    }
}

impl<'a> Tallies<'a> {
    pub(super) fn new(rules: &'a [Option<Rules>]) -> Self {
        Self { rules, by_key: HashMap::new() }
    }

    /// Gives `None` for bytes that are no entry.
    pub(super) fn add(&mut self, entry: &[u8]) -> Option<()> {
        let entry = LedgerEntry::read(entry)?;
        if let Some(rules) = self.rules.get(entry.copy as usize)? {
            self.by_key.entry(entry.key).or_default().add(entry, rules.has_key);
        }
        Some(())
    }

    pub(super) fn judge(self, counts: &mut Counts, mut report: impl FnMut(WrongRow)) {
        for tally in self.by_key.into_values() {
            let Some(rules) = self.rules[tally.copy] else { continue };
            match tally.late_puts + tally.late_removals {
                0 => counts.rows += tally.expected_count,
                _ => counts.rows_in_flux += tally.expected_count,
            }
            let mut report = |wrong_row: WrongRow| match wrong_row.kind {
                _ if !rules.keeps_extras => report(wrong_row),
                DifferenceKind::Extra => {}
                // If the source deletes it before it is read again, the mirror has the only copy.
                _ => report(WrongRow { stored: None, ..wrong_row }),
            };
            match rules.has_key {
                true => tally.judge_keyed(&mut report),
                false => tally.judge_keyless(&mut report),
            }
        }
    }
}

impl Tally {
    fn add(&mut self, entry: LedgerEntry<'_>, has_key: bool) {
        self.copy = entry.copy as usize;
        match entry.kind {
            EntryKind::Stored => {
                self.stored.extend((has_key || self.stored.is_empty()).then(|| Kept::of(entry)));
                self.stored_count += 1;
            }
            EntryKind::Patched if self.expected_count > 0 => {
                self.expected.patch(entry.cells, |it| it)
            }
            EntryKind::Put | EntryKind::Patched => {
                self.expected = Kept::of(entry);
                self.expected_count = if has_key { 1 } else { self.expected_count + 1 };
            }
            EntryKind::Gone => self.expected_count = self.expected_count.saturating_sub(1),
            // A view's row can pass through values that were never seen here, so even a cell that is
            // given as it was is in doubt.
            EntryKind::LatePatched => {
                self.expected.patch(entry.cells, |_| UNKNOWN);
                self.late_puts += 1;
            }
            EntryKind::LatePut => {
                self.expected.cells.fill(0);
                self.late_puts += 1;
            }
            EntryKind::LateGone => {
                self.expected.cells.fill(0);
                self.late_removals += 1;
            }
        }
    }

    fn wrong_row(&self, kind: DifferenceKind, stored: Option<&Kept>) -> WrongRow {
        let is_extra = kind == DifferenceKind::Extra;
        let key = String::from_utf8(self.expected.handle()).ok();
        WrongRow {
            copy: self.copy,
            kind,
            name: stored.filter(|_| is_extra).unwrap_or(&self.expected).name(),
            columns: stored
                .filter(|_| !is_extra)
                .map_or(Vec::new(), |it| it.differences(&self.expected)),
            stored: stored.map(|it| (it.handle(), it.version)),
            key: key.filter(|key| !key.is_empty() && self.expected_count > 0),
        }
    }

    fn judge_keyed(mut self, report: &mut impl FnMut(WrongRow)) {
        // As a row moves within a mirror, it can be there twice or not at all.
        let is_in_flux = self.late_puts + self.late_removals > 0;
        if is_in_flux && (self.expected_count, self.stored_count) != (1, 1) {
            return;
        }
        let mut stored = std::mem::take(&mut self.stored);
        if self.expected_count > 0 {
            stored.sort_by_key(|it| std::cmp::Reverse(it.differences(&self.expected).len()));
            match stored.pop() {
                None => report(self.wrong_row(DifferenceKind::Missing, None)),
                Some(nearest) if nearest.differences(&self.expected).is_empty() => {}
                Some(nearest) => report(self.wrong_row(DifferenceKind::Different, Some(&nearest))),
            }
        }
        stored.iter().for_each(|it| report(self.wrong_row(DifferenceKind::Extra, Some(it))));
    }

    fn judge_keyless(self, report: &mut impl FnMut(WrongRow)) {
        let least = self.expected_count.saturating_sub(self.late_removals);
        let most = self.expected_count + self.late_puts;
        (self.stored_count..least)
            .for_each(|_| report(self.wrong_row(DifferenceKind::Missing, None)));
        for _ in most..self.stored_count {
            report(self.wrong_row(DifferenceKind::Extra, self.stored.first()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{
        DifferenceKind::{Different, Extra, Missing},
        EntryKind::*,
        *,
    };

    /// Each entry has two cells, of which 0 is unknown.
    fn verdict(
        has_key: bool,
        entries: &[(EntryKind, [u32; 2])],
    ) -> Vec<(DifferenceKind, Vec<usize>)> {
        let rules = [Some(Rules { has_key, keeps_extras: false })];
        let (mut tallies, mut wrong_rows) = (Tallies::new(&rules), Vec::new());
        for &(kind, cells) in entries {
            let (cells, mut bytes) = (&cells.map(u32::to_le_bytes).concat(), Vec::new());
            LedgerEntry { key: 1, copy: 0, kind, version: 0, cells, name: b"", handle: b"" }
                .write(&mut bytes);
            tallies.add(&bytes).unwrap();
        }
        tallies.judge(&mut Counts::default(), |wrong_row| {
            wrong_rows.push((wrong_row.kind, wrong_row.columns))
        });
        wrong_rows
    }

    #[test]
    fn a_settled_row_must_be_as_the_log_left_it() {
        let changed = |stored| verdict(true, &[(Put, [1, 2]), (Patched, [0, 3]), (Stored, stored)]);
        assert_eq!(changed([1, 3]), []);
        assert_eq!(changed([1, 2]), [(Different, vec![1])]);
        assert_eq!(changed([9, 3]), [(Different, vec![0])]);
        assert_eq!(verdict(true, &[(Patched, [0, 3])]), [(Missing, vec![])]);
        assert_eq!(
            verdict(true, &[(Put, [1, 2]), (Gone, [0, 0]), (Stored, [1, 2])]),
            [(Extra, vec![])]
        );
        assert_eq!(
            verdict(true, &[(Put, [1, 2]), (Stored, [1, 2]), (Stored, [1, 9])]),
            [(Extra, vec![])]
        );
    }

    #[test]
    fn of_a_row_in_flux_only_what_no_change_gave_is_compared() {
        let changing =
            |stored| verdict(true, &[(Put, [1, 2]), (Stored, stored), (LatePatched, [0, 3])]);
        assert_eq!(changing([1, 9]), []);
        assert_eq!(changing([9, 3]), [(Different, vec![0])]);
        assert_eq!(verdict(true, &[(Put, [1, 2]), (LateGone, [0, 0])]), []);
        assert_eq!(verdict(true, &[(Stored, [1, 2]), (LatePut, [1, 2]), (LateGone, [0, 0])]), []);
        assert_eq!(verdict(true, &[(Put, [1, 2]), (LatePut, [0, 0]), (Stored, [8, 9])]), []);
    }

    #[test]
    fn equal_rows_with_no_key_are_counted() {
        let with = |kinds: &[EntryKind]| {
            let entries: Vec<_> =
                [Put, Put].iter().chain(kinds).map(|kind| (*kind, [1, 2])).collect();
            verdict(false, &entries).into_iter().map(|(kind, _)| kind).collect::<Vec<_>>()
        };
        assert_eq!(with(&[Stored, Stored]), []);
        assert_eq!(with(&[]), [Missing, Missing]);
        assert_eq!(with(&[Gone, Stored, Stored]), [Extra]);
        assert_eq!(with(&[LateGone]), [Missing]);
        assert_eq!(with(&[LatePut, Stored, Stored, Stored]), []);
    }
}
