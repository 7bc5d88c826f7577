//! What format 1 stored of a table in place of a baseline.

use serde::{Deserialize, Serialize};

use super::{Baseline, Fingerprint, Table, fingerprint::Leaf};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Storage {
    /// Each leaf's oid and file.
    files: Vec<(u32, u32)>,
    attached: Vec<u32>,
    columns_stamp: u64,
    /// Those of the table and of its partitions.
    memberships: Vec<u32>,
}

impl Storage {
    /// What it did not record is taken to have been as it is today.
    pub(super) fn baseline(&self, table: &Table, current: Fingerprint, key: u32) -> Baseline {
        let known =
            |all: &[u32]| all.iter().copied().filter(|it| self.memberships.contains(it)).collect();
        let leaf = |(oid, file): &(u32, u32)| {
            let now = current.leaves.get(oid).cloned().unwrap_or_default();
            (*oid, Leaf { file: *file, memberships: known(&now.memberships), ..now })
        };
        let last_column = match self.columns_stamp == current.columns {
            true => current.last_column,
            false => table.fields.last().map_or(0, |field| field.number),
        };
        let fingerprint = Fingerprint {
            columns: self.columns_stamp,
            last_column,
            memberships: known(&current.memberships),
            leaves: self.files.iter().map(leaf).collect(),
            ..current
        };
        Baseline { filled: fingerprint.leaves().collect(), fingerprint, key, ..Baseline::default() }
    }
}
