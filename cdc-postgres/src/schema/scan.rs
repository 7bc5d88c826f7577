//! Scans the catalog for changed tables, and works out what must be read again to bring a copy up
//! to date.

use std::collections::HashMap;

use cdc_core::{Error, Result};

use super::{
    Baseline, Catalog, Definition, ObservedTable, Read, Table, TableChange,
    probe::{self, Probes},
    removal,
};
use crate::{
    client::{Connection, identifier},
    cursor::Lsn,
    poll::Writes,
    selection::{Selection, UnloggedPolicy},
    watch::{TableVersion, TableVersions},
};

/// A scan applies once the stream reaches `head`, except to a table that the stream announces
/// before that.
pub(super) struct CatalogScan {
    pub(super) head: Lsn,
    pub(super) tables: Vec<ScannedTable>,
}

pub(super) struct ScannedTable {
    pub(super) oid: u32,
    pub(super) version: Option<TableVersion>,
    /// It has none if it is no longer captured.
    pub(super) new: Option<TableChange>,
    /// It must wait for the transactions that are writing to the table.
    pub(super) awaits_writers: bool,
    /// See [`Tracker::needs_reconnect`](super::Tracker::needs_reconnect).
    pub(super) needs_reconnect: bool,
    /// See [`RequiredReads::suspects`](super::baseline::RequiredReads::suspects).
    pub(super) suspects: Vec<u32>,
}

impl ScannedTable {
    pub(super) async fn load(
        connection: &mut Connection,
        oids: &[u32],
        observed: &HashMap<u32, ObservedTable>,
        versions: &TableVersions,
        catalog: &Catalog,
        (publications, selection): (&[String], &Selection),
    ) -> Result<Vec<Self>> {
        let old_types: Vec<_> =
            oids.iter().filter_map(|oid| catalog.get(*oid)).flat_map(Table::type_ids).collect();
        let (found, types) = Definition::load(connection, oids, publications, &old_types).await?;
        let found: HashMap<_, _> =
            found.into_iter().filter(|it| it.is_in(selection)).map(|it| (it.oid, it)).collect();

        let mut scanned = Vec::new();
        for oid in oids.iter().copied() {
            let version = versions.get(&oid);
            let old = catalog.get(oid);
            let Some((definition, now)) = found.get(&oid).zip(observed.get(&oid)) else {
                scanned.push(Self {
                    oid,
                    version: None,
                    new: None,
                    awaits_writers: false,
                    needs_reconnect: false,
                    suspects: Vec::new(),
                });
                continue;
            };
            let mut new = TableChange::new(old, &definition.relation(), Some(definition), &types);
            let baseline = old.and_then(|old| old.baseline.as_ref());
            if baseline.is_some_and(|it| it.has_left_publication(now))
                && !selection.owns_publications
                && selection.unlogged != UnloggedPolicy::Ignore
            {
                return Err(unpublished(&new.table, &publications[0]));
            }
            let writes =
                version.map_or(baseline.and_then(|it| it.writes.as_ref()), |it| it.writes.as_ref());
            let mut needs_reconnect = false;
            let mut suspects = Vec::new();
            if baseline.is_some_and(|it| it.is_current(now, definition.key_id, writes)) {
                new.table.baseline = baseline.cloned();
            } else {
                let none = Baseline::default();
                let known = baseline.unwrap_or(&none);
                let mut probes = probes(connection, known, now, catalog.since).await?;
                if selection.misses_detachments && known.is_relinked(now, &probes) {
                    needs_reconnect = true;
                    // Its rows are left out until then, also those that come after the probe.
                    let refiled = now.fingerprint.leaves.iter().filter(|(oid, leaf)| {
                        leaf.file != **oid && !known.fingerprint.leaves.contains_key(oid)
                    });
                    refiled
                        .for_each(|(oid, _)| probes.entry(*oid).or_default().may_have_rows = true);
                }
                let comparison =
                    Comparison { now, key: definition.key_id, writes, probes, selection };
                match old.zip(baseline) {
                    Some((old, baseline)) => {
                        let is_same_shape = !new.is_rewritten && old.looks_like(&new.table);
                        suspects = comparison.update_baseline(&mut new, old, baseline);
                        if is_same_shape && new.is_rewritten {
                            comparison.narrow(connection, publications, &mut new, baseline).await?;
                        }
                    }
                    None => comparison.set_first_baseline(&mut new, old),
                }
            }
            // One that no survey has seen yet needs a version too, or its drop would change nothing.
            let version = Some(TableVersion {
                digest: now.digest(),
                writes: writes.cloned(),
                is_delivered: version.is_none_or(|it| it.is_delivered),
            });
            let may_be_in_old_form = match baseline {
                Some(baseline) => {
                    let has_other_names =
                        !now.aliases.is_empty() && baseline.writes.as_ref() != writes;
                    new.is_rewritten || baseline.is_uncertain || has_other_names
                }
                None => {
                    !now.fingerprint.types.is_empty()
                        || !now.aliases.is_empty()
                        || !selection.owns_publications
                }
            };
            let awaits_writers = may_be_in_old_form && selection.takes_snapshots;
            scanned.push(Self {
                oid,
                version,
                new: Some(new),
                awaits_writers,
                needs_reconnect,
                suspects,
            });
        }
        Ok(scanned)
    }
}

fn unpublished(Table { namespace, name, .. }: &Table, publication: &str) -> Error {
    let problem = format!("{namespace}.{name} has left publication {}", identifier(publication));
    Error::fatal(problem).with_hint("publish it again, which has it read again, or exclude it")
}

async fn probes(
    connection: &mut Connection,
    baseline: &Baseline,
    now: &ObservedTable,
    since: u64,
) -> Result<Probes> {
    let oids: Vec<_> = baseline.leaves_to_probe(&now.fingerprint).chain([now.oid]).collect();
    let mut probes = probe::load(connection, &oids, since).await?;
    for (leaf, probe) in &mut probes {
        if baseline.has_new_file(*leaf, &now.fingerprint) {
            probe.look_for_rows_before(baseline.horizon, connection).await?;
        }
    }
    Ok(probes)
}

struct Comparison<'a> {
    now: &'a ObservedTable,
    key: u32,
    writes: Option<&'a Writes>,
    probes: Probes,
    selection: &'a Selection,
}

impl Comparison<'_> {
    /// `announced` is the table as the stream has delivered it so far, with no baseline.
    fn set_first_baseline(&self, new: &mut TableChange, announced: Option<&Table>) {
        let baseline = Baseline::first(self.now, self.key, self.writes.cloned(), &self.probes);
        let fingerprint = &self.now.fingerprint;
        // A publication of all tables, or of a schema, has one from its creation.
        let was_unpublished = !fingerprint.memberships.is_empty()
            || fingerprint.leaves.iter().any(|(oid, leaf)| leaf.file != *oid);
        let has_rows = fingerprint
            .leaves()
            .any(|leaf| self.probes.get(&leaf).is_some_and(|it| it.may_have_rows));
        // Its snapshot has waited for this, and starts again so as to replace what was delivered.
        let restarts = announced.is_some() && self.selection.takes_snapshots;
        if restarts || (was_unpublished && has_rows && self.has_seed_rows(self.now.oid)) {
            new.reads.push(Read::Table);
        }
        new.is_rewritten |= announced.is_some_and(|it| it.is_stale);
        (new.table.baseline, new.table.is_stale) = (Some(baseline), false);
    }

    /// Returns the partitions that may have lost rows.
    fn update_baseline(&self, new: &mut TableChange, old: &Table, baseline: &Baseline) -> Vec<u32> {
        let mut baseline = baseline.clone();
        baseline.note_types(self.now, |number| old.field(number).is_some());
        let (next, required) =
            baseline.next(self.now, self.key, self.writes.cloned(), &self.probes);
        new.is_rewritten |= required.needs_table;
        for partition in required.partitions {
            match self.selection.takes_snapshots || self.has_seed_rows(partition) {
                true => new.reads.push(Read::Partition(partition)),
                false => new.is_rewritten = true,
            }
        }
        let has_unlogged_writes = match (&baseline.writes, self.writes) {
            (Some(old), Some(new)) => old != new,
            // Its last changes may not have been counted, and no publication changes with that.
            (Some(old), None) if !self.selection.owns_publications => old.is_from_statistics(),
            (old, new) => old.as_ref().or(new).is_some_and(|it| it.count > 0),
        };
        let is_published_late = baseline.fingerprint.publications.is_empty()
            && !self.now.fingerprint.publications.is_empty();
        if (has_unlogged_writes && self.selection.unlogged == UnloggedPolicy::Poll)
            || (is_published_late && self.has_seed_rows(self.now.oid))
        {
            new.reads.push(Read::Table);
        }
        new.table.baseline = Some(next);
        required.suspects
    }

    /// Has only the changed partitions' rows removed and read again, where that will do.
    async fn narrow(
        &self,
        connection: &mut Connection,
        publications: &[String],
        new: &mut TableChange,
        old: &Baseline,
    ) -> Result<()> {
        let Some(next) = &new.table.baseline else { return Ok(()) };
        if old.may_have_detached_rows(&next.fingerprint) {
            return Ok(());
        }
        let unchanged = old.unchanged_leaves(next);
        if unchanged.is_empty() || new.reads.iter().any(|it| matches!(it, Read::Table)) {
            return Ok(());
        }
        let removal = removal::load(connection, (self.now.oid, &new.table), &unchanged).await?;
        let (Some((rows, kept)), Some(next)) = (removal, &mut new.table.baseline) else {
            return Ok(());
        };
        // The bounds are newer than the fingerprint, so one may have been attached again with others.
        let later = ObservedTable::load(connection, &[self.now.oid], publications).await?.pop();
        let has_stayed = |leaf| {
            later.as_ref().and_then(|it| it.fingerprint.leaves.get(leaf))
                == next.fingerprint.leaves.get(leaf)
        };
        if !kept.iter().all(has_stayed) {
            return Ok(());
        }
        // The stream may yet deliver a row of one that was filled, with no word of its partition.
        let is_filled = |leaf: &u32| old.filled.contains(leaf) || next.filled.contains(leaf);
        let reads: Vec<_> =
            next.fingerprint.leaves().filter(|it| is_filled(it) && !kept.contains(it)).collect();
        // With no key, rows that the stream delivers meanwhile would come twice.
        let may_repeat = self.key == 0 && reads.iter().any(|it| old.filled.contains(it));
        if may_repeat || !(reads.is_empty() || self.selection.takes_snapshots) {
            return Ok(());
        }
        next.filled.extend(&reads);
        (new.removed, new.reads) = (Some(rows), reads.into_iter().map(Read::Partition).collect());
        Ok(())
    }

    /// With snapshots off, existing rows are not wanted. Those of a table that was created after
    /// the first start are not existing rows. Another's publication can come with no right to read.
    fn has_seed_rows(&self, oid: u32) -> bool {
        let Selection { takes_snapshots, owns_publications, unlogged, .. } = self.selection;
        !takes_snapshots
            && *unlogged != UnloggedPolicy::Ignore
            && self.probes.get(&oid).is_some_and(|it| it.is_new)
            && (*owns_publications
                || self.probes.get(&self.now.oid).is_some_and(|it| it.is_readable))
    }
}
