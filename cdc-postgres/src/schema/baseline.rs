//! Heals the changes of rows that the log does not have.
//!
//! DDL can change what a SELECT shows, and the log says nothing of it. Where it stands among the
//! rows cannot be known either, since the catalog shows only today. So that is never asked.
//!
//! **The rule.** Each table has a *baseline*, stored with the checkpoint: its [`Fingerprint`] at
//! the last time that it was compared. A newer fingerprint is taken together with the end of the
//! log. Only when the stream has passed that place does it become the baseline, and whatever
//! differs between the two is then read again. A read goes ahead only if, under its lock, the
//! table's fingerprint is the baseline.
//!
//! **Why that is enough.** All the DDL behind a difference committed before that end of the log. So
//! every row that was logged before the DDL has been delivered when the read begins, and the read
//! replaces it, however far behind the stream is. DDL after the fingerprint makes the next
//! difference. A read cannot bring in a state that no baseline has, since it checks. And a crash
//! cannot part the two, since the new baseline and the read that is owed are saved together.
//!
//! Some DDL does not lock writers out, so an open transaction can log rows in the old form later
//! still. The end of the log is therefore taken only once the table's writers have ended.
//!
//! That leaves what comes and goes between two fingerprints: a partition, a column or an enum
//! label. Only the stream can have delivered rows of it, and the stream notes that in the baseline.
//! An attached partition that the stream showed first may have been detached, changed and attached
//! again since, which leaves no trace. Its read repairs that, but for rows that were deleted. So the
//! [keys that the stream wrote](crate::decoder::WrittenKeys) must all be on the server still.
//!
//! **What is read.** A partition that brings rows is read by itself. Rows that must leave a copy are
//! [removed by their range](super::removal), or else take the whole table. A partition that the copy
//! has no row of, and that has none, costs nothing.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    Fingerprint, ObservedTable,
    fingerprint::Leaf,
    probe::{Probe, Probes},
};
use crate::{poll::Writes, transactions::precedes};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Baseline {
    pub(crate) fingerprint: Fingerprint,
    /// Every transaction before this had ended when the fingerprint was taken.
    pub(super) horizon: u64,
    /// The oid of the constraint or index behind the key.
    pub(super) key: u32,
    /// What shows the changes that the server does not publish.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) writes: Option<Writes>,
    /// The leaves that a copy may have rows of.
    pub(super) filled: BTreeSet<u32>,
    /// The partitions that only the stream has shown, each with the first transaction that did.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) streamed: BTreeMap<u32, u32>,
    /// Those of them that it has shown twice in that transaction, as it does after a truncate.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) repeated: BTreeSet<u32>,
    /// On a server that [misses detachments](crate::selection::Selection::misses_detachments), the
    /// leaves that the stream has announced since. It announces one again after a detach.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) announced: BTreeSet<u32>,
    /// The stream has shown that the table must be read again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_stale: bool,
    /// The rows that the stream delivers until the next baseline may be wrong, and are read again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_uncertain: bool,
}

/// What must be read on the way from one baseline to the next.
#[derive(Default)]
pub(super) struct RequiredReads {
    pub(super) needs_table: bool,
    /// Those that have brought rows.
    pub(super) partitions: Vec<u32>,
    /// Those that may have lost rows that the stream delivered. If they have, the table is read.
    pub(super) suspects: Vec<u32>,
}

fn has_gained(old: &[u32], new: &[u32]) -> bool {
    new.iter().any(|entry| !old.contains(entry))
}

impl Baseline {
    /// For a table that is read whole, or whose existing rows are not wanted.
    pub(super) fn first(
        now: &ObservedTable,
        key: u32,
        writes: Option<Writes>,
        probes: &Probes,
    ) -> Self {
        let is_filled = |leaf: &u32| {
            *leaf == now.oid || probes.get(leaf).is_some_and(|it| it.may_have_rows || !it.is_logged)
        };
        let fingerprint = now.fingerprint.clone();
        let filled = now.fingerprint.leaves().filter(is_filled).collect();
        Self { fingerprint, horizon: now.horizon, key, writes, filled, ..Self::default() }
    }

    /// Whether a read may go ahead.
    pub(crate) fn admits(&self, now: &Fingerprint) -> bool {
        self.fingerprint == *now && !self.is_uncertain && !self.is_stale
    }

    pub(super) fn is_current(
        &self,
        now: &ObservedTable,
        key: u32,
        writes: Option<&Writes>,
    ) -> bool {
        self.admits(&now.fingerprint)
            && self.streamed.is_empty()
            && (self.key, self.writes.as_ref()) == (key, writes)
    }

    pub(super) fn has_left_publication(&self, now: &ObservedTable) -> bool {
        !self.fingerprint.publications.is_empty() && now.fingerprint.publications.is_empty()
    }

    /// Whether neither a scan nor the stream has shown this partition.
    pub(super) fn lacks_partition(&self, leaf: u32) -> bool {
        !self.fingerprint.has_leaf(leaf) && !self.streamed.contains_key(&leaf)
    }

    /// The stream has announced a row of this partition. Returns whether that is news.
    pub(super) fn note_partition(&mut self, leaf: u32, xid: u32, may_be_detached: bool) -> bool {
        let is_announced = may_be_detached && self.announced.insert(leaf);
        let is_repeated = self.streamed.get(&leaf) == Some(&xid) && self.repeated.insert(leaf);
        if !self.fingerprint.leaves.contains_key(&leaf) {
            self.streamed.entry(leaf).or_insert(xid);
        }
        self.filled.insert(leaf) || is_repeated || is_announced
    }

    /// The same for a row that has gone by another table's name.
    pub(super) fn note_foreign_row(&mut self, leaf: u32) -> bool {
        self.filled.contains(&leaf) && !std::mem::replace(&mut self.is_stale, true)
    }

    /// Takes in the types as they are `now`. `has_column` tells the columns of which rows have been
    /// delivered. A type that is new here and has been altered can have had any text before.
    pub(super) fn note_types(&mut self, now: &ObservedTable, has_column: impl Fn(i16) -> bool) {
        let known = &mut self.fingerprint.types;
        let new: Vec<_> =
            now.altered_types.iter().filter(|it| !known.contains_key(&it.oid)).collect();
        self.is_stale |= new.iter().any(|it| it.is_opaque && has_column(it.column));
        // The decoder notices a label that is gone, unless another has taken its name.
        self.is_uncertain |= new.iter().any(|it| it.is_opaque || it.oid != new[0].oid);
        for (oid, version) in &now.fingerprint.types {
            self.is_stale |= known.insert(*oid, *version).is_some_and(|old| old != *version);
        }
    }

    /// The leaves of which [`next`](Self::next) needs a probe. One that was empty can have got rows
    /// that were not published, which a read is about to deliver.
    pub(super) fn leaves_to_probe(&self, now: &Fingerprint) -> impl Iterator<Item = u32> {
        let is_known = |oid: &u32| {
            self.filled.contains(oid) && self.fingerprint.leaves.get(oid) == now.leaves.get(oid)
        };
        now.leaves().chain(self.filled.iter().copied()).filter(move |oid| !is_known(oid))
    }

    /// Whether a table that may have been written has been attached or detached.
    pub(super) fn is_relinked(&self, now: &ObservedTable, probes: &Probes) -> bool {
        probes.iter().filter(|(oid, _)| **oid != now.oid).any(|(oid, probe)| {
            match [&self.fingerprint, &now.fingerprint].map(|it| it.leaves.get(oid)) {
                [_, None] => true,
                [Some(old), Some(new)] if old.links == new.links => false,
                [_, Some(new)] => {
                    !probe.is_created_as_partition && (probe.may_have_rows || new.file != *oid)
                }
            }
        })
    }

    /// Whether it matters why this leaf has another file.
    pub(super) fn has_new_file(&self, leaf: u32, now: &Fingerprint) -> bool {
        let files = [&self.fingerprint, now].map(|it| it.leaves.get(&leaf).map(|leaf| leaf.file));
        self.filled.contains(&leaf) && matches!(files, [Some(old), Some(new)] if old != new)
    }

    /// Call [`note_types`](Self::note_types) first.
    pub(super) fn next(
        &self,
        now: &ObservedTable,
        key: u32,
        writes: Option<Writes>,
        probes: &Probes,
    ) -> (Self, RequiredReads) {
        let old = &self.fingerprint;
        let new = &now.fingerprint;
        let mut next = Self::first(now, key, writes, probes);
        let mut required = RequiredReads {
            needs_table: self.has_missed_changes(new)
                || self.filled.iter().any(|leaf| !new.leaves.contains_key(leaf)),
            ..RequiredReads::default()
        };
        let dropped_since = Probe::default();
        for (oid, leaf) in &new.leaves {
            let before = old.leaves.get(oid);
            let was_filled = self.filled.contains(oid);
            let probe = probes.get(oid).unwrap_or(&dropped_since);
            if before != Some(leaf) {
                let is_all_logged = before.is_none()
                    && probe.is_created_as_partition
                    && leaf.file == *oid
                    && leaf.memberships.is_empty();
                if *oid != now.oid
                    && probe.may_have_rows
                    && !is_all_logged
                    && (before.is_none() || !was_filled)
                {
                    required.partitions.push(*oid);
                    // With no key, the rows that are read would repeat the logged ones.
                    required.needs_table |= was_filled && key == 0;
                }
                required.needs_table |= was_filled
                    && match before {
                        Some(before) => self.is_outdated(*oid, before, now, probe),
                        None => self.may_have_unlogged_changes(*oid, leaf, key, probe),
                    };
                if was_filled && before.is_none() && !self.was_never_detached(*oid, leaf, probe) {
                    required.suspects.push(*oid);
                }
            }
            next.filled.extend(
                (was_filled && (before == Some(leaf) || !required.needs_table)).then_some(oid),
            );
        }
        // The value of an added column in old rows may have been taken from such a partition.
        required.needs_table |=
            !required.partitions.is_empty() && old.last_column != new.last_column;
        (next, required)
    }

    fn has_missed_changes(&self, new: &Fingerprint) -> bool {
        self.is_stale
            || has_gained(&self.fingerprint.memberships, &new.memberships)
            || has_gained(&self.fingerprint.publications, &new.publications)
    }

    /// The partitions whose rows a copy still has right, if nothing but other partitions has changed.
    pub(super) fn unchanged_leaves(&self, next: &Self) -> BTreeSet<u32> {
        let (old, new) = (&self.fingerprint, &next.fingerprint);
        let is_same_table = (old.columns, &old.types, self.key)
            == (new.columns, &new.types, next.key)
            && !(self.has_missed_changes(new) || self.is_uncertain);
        let is_same = |oid: &u32| is_same_table && old.leaves.get(oid) == new.leaves.get(oid);
        new.leaves().filter(is_same).collect()
    }

    /// Whether the stream may have delivered rows of a partition while that was out of the table.
    pub(super) fn may_have_detached_rows(&self, now: &Fingerprint) -> bool {
        self.announced.iter().any(|oid| {
            let links = [&self.fingerprint, now].map(|it| it.leaves.get(oid).map(|it| &it.links));
            !matches!(links, [Some(old), Some(new)] if old == new)
        })
    }

    /// For a leaf that both fingerprints have, and that a copy has rows of.
    fn is_outdated(&self, oid: u32, before: &Leaf, now: &ObservedTable, probe: &Probe) -> bool {
        let old = &self.fingerprint;
        let new = &now.fingerprint;
        let leaf = &new.leaves[&oid];
        // The log has the truncates of a listed table, which cannot be made unlogged either.
        let is_logged = oid == now.oid && !new.memberships.is_empty() && old.columns == new.columns;
        // A new file forgets what an added column's old rows hold.
        let is_compacted = probe.has_old_rows && old.last_column == new.last_column;
        before.links != leaf.links
            || has_gained(&before.memberships, &leaf.memberships)
            || (before.file != leaf.file && !is_logged && !is_compacted)
    }

    /// For a partition that the stream showed first: whether its rows may have changed unlogged
    /// since the stream began to deliver them.
    fn may_have_unlogged_changes(&self, oid: u32, leaf: &Leaf, key: u32, probe: &Probe) -> bool {
        // A truncate in the transaction that created it keeps the file. With no index it leaves no trace.
        let may_be_truncated = !self.was_created_before_rows(oid, probe)
            && (key == 0 || !probe.may_have_rows || self.repeated.contains(&oid));
        leaf.file != oid || !leaf.memberships.is_empty() || may_be_truncated
    }

    /// For the same: whether it has been in its place since the stream's first row of it.
    fn was_never_detached(&self, oid: u32, leaf: &Leaf, probe: &Probe) -> bool {
        probe.is_created_as_partition
            || (self.was_created_before_rows(oid, probe)
                && leaf.links.iter().all(|xid| *xid == probe.created_by))
    }

    /// Another transaction can write to a table only once the one that created it has ended. A
    /// subtransaction of the writer has a higher id.
    fn was_created_before_rows(&self, oid: u32, probe: &Probe) -> bool {
        self.streamed.get(&oid).is_some_and(|first| precedes(probe.created_by, *first))
    }
}
