//! The tables with which a run starts.

use std::collections::HashMap;

use cdc_core::Result;

use super::{Baseline, Catalog, Definition, ObservedTable, Table, TableChange, probe};
use crate::{client::Connection, watch::TableVersions};

/// Tables as the catalog has them now, with no baselines.
pub(crate) struct CurrentTables {
    tables: Vec<(Definition, Table)>,
    observed: HashMap<u32, ObservedTable>,
}

impl CurrentTables {
    pub(crate) async fn load(
        connection: &mut Connection,
        oids: &[u32],
        publications: &[String],
    ) -> Result<Self> {
        let observed = ObservedTable::load(connection, oids, publications).await?;
        let (found, types) = Definition::load(connection, oids, publications, &[]).await?;
        let with_table = |it: Definition| {
            let table = TableChange::new(None, &it.relation(), Some(&it), &types).table;
            (it, table)
        };
        Ok(Self {
            tables: found.into_iter().map(with_table).collect(),
            observed: observed.into_iter().map(|it| (it.oid, it)).collect(),
        })
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = (u32, &Table)> {
        self.tables.iter().map(|(definition, table)| (definition.oid, table))
    }

    /// Call it once the slot exists. A partition that is empty then gets rows only through the log.
    pub(crate) async fn into_catalog(
        self,
        connection: &mut Connection,
        versions: &TableVersions,
    ) -> Result<Catalog> {
        let partitions = self
            .observed
            .values()
            .flat_map(|it| it.fingerprint.leaves().filter(|leaf| *leaf != it.oid));
        let probes = probe::load(connection, &partitions.collect::<Vec<_>>(), 0).await?;
        let with_baseline = |(Definition { oid, key_id, .. }, table): (Definition, Table)| {
            let writes = versions.get(&oid).and_then(|version| version.writes.clone());
            let baseline =
                self.observed.get(&oid).map(|now| Baseline::first(now, key_id, writes, &probes));
            (oid, Table { baseline, ..table })
        };
        Ok(Catalog::starting_with(self.tables.into_iter().map(with_baseline)))
    }

    /// Gives each table of format 1 a baseline.
    pub(crate) async fn upgrade<'a>(
        connection: &mut Connection,
        tables: impl Iterator<Item = (u32, &'a mut Table)>,
        publications: &[String],
    ) -> Result<()> {
        let tables: Vec<_> =
            tables.filter(|(_, it)| it.storage.is_some() && it.baseline.is_none()).collect();
        if tables.is_empty() {
            return Ok(());
        }
        let oids: Vec<_> = tables.iter().map(|(oid, _)| *oid).collect();
        let current = Self::load(connection, &oids, publications).await?;
        let keys: HashMap<_, _> =
            current.tables.iter().map(|(it, _)| (it.oid, it.key_id)).collect();
        for (oid, table) in tables {
            let fingerprint =
                current.observed.get(&oid).map(|it| it.fingerprint.clone()).unwrap_or_default();
            let key = keys.get(&oid).copied().unwrap_or_default();
            table.baseline = table.storage.as_ref().map(|it| it.baseline(table, fingerprint, key));
        }
        Ok(())
    }
}
