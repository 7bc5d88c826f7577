//! What the server has announced on this connection, and the plans made from it.

use std::collections::HashMap;

use cdc_core::Result;
use cdc_wire::malformed;

use super::plan::Plan;
use crate::{pgoutput::Relation, schema::Table};

#[derive(Default)]
pub(crate) struct Relations {
    entries: HashMap<u32, Entry>,
    /// For each partitioned table, which of its partitions have a FULL identity. Theirs decides
    /// what an old row holds, and a row does not say which one it is from.
    partitions: HashMap<u32, HashMap<u32, bool>>,
    /// A relation that no change has followed yet.
    latest: Option<u32>,
}

struct Entry {
    relation: Relation,
    state: State,
}

pub(super) enum State {
    Announced,
    Skipped,
    Captured(Plan),
}

impl Relations {
    pub(super) fn announce(&mut self, relation: Relation) {
        self.latest = Some(relation.oid);
        self.replace(relation);
    }

    /// Its plan is made again at its next change.
    pub(crate) fn replace(&mut self, relation: Relation) {
        self.entries.insert(relation.oid, Entry { relation, state: State::Announced });
    }

    /// A relation that comes just before a row of another is the partition that holds the row.
    #[inline]
    pub(super) fn note_change(&mut self, row_of: Option<u32>) {
        if let Some((latest, root)) = self.latest.take().zip(row_of)
            && latest != root
            && let Some(Entry { relation, .. }) = self.entries.remove(&latest)
        {
            self.partitions.entry(root).or_default().insert(latest, relation.has_full_identity);
        }
    }

    pub(crate) fn relation(&self, oid: u32) -> Result<&Relation> {
        self.entry(oid).map(|entry| &entry.relation)
    }

    #[inline]
    pub(super) fn state(&self, oid: u32) -> Result<&State> {
        self.entry(oid).map(|entry| &entry.state)
    }

    /// With no table, its changes are skipped.
    pub(crate) fn plan(&mut self, oid: u32, table: Option<&Table>) -> Result<()> {
        let entry = self.entries.get_mut(&oid).ok_or_else(unannounced)?;
        let is_full = self
            .partitions
            .get(&oid)
            .map_or(entry.relation.has_full_identity, |all| all.values().all(|is_full| *is_full));
        entry.state = match table {
            Some(table) => State::Captured(Plan::new(table, is_full)?),
            None => State::Skipped,
        };
        Ok(())
    }

    #[inline]
    fn entry(&self, oid: u32) -> Result<&Entry> {
        self.entries.get(&oid).ok_or_else(unannounced)
    }
}

fn unannounced() -> cdc_core::Error {
    malformed("a change is of a table that was not announced")
}
