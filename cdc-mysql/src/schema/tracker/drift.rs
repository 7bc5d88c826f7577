//! Finds DDL that ran with `sql_log_bin=0`, by comparing the stored definitions with the server's.
//!
//! The server is ahead of the reader, so a difference proves nothing at first. It does once the
//! reader has reached the end that the log had after the comparison, with no DDL on that table.

use std::collections::{BTreeMap, BTreeSet};

use cdc_core::{ErrorKind, Result, SchemaChange};
use tokio::task::JoinSet;

use super::{Revision, Tracker, captures};
use crate::{
    client::{Options, QueryClient, Row},
    cursor::Cursor,
    schema::{
        Catalog, ColumnType, IndexKind, Partitions, TableName,
        catalog::{Correction, Entry},
        ddl_effect::DdlEffect,
        definition::{Column, Definition},
        load::{list_columns, wait_for_table},
    },
    server::Head,
};

/// The server may be set not to show the key that it has generated.
const GENERATED_KEY: &str = "my_row_id";

/// The server's definitions that differ from the stored ones.
pub(super) struct SuspectedDrift {
    pub(super) tables: BTreeMap<TableName, Definition>,
    /// These change no row, and are taken with no event.
    pub(super) partitions: BTreeMap<TableName, Partitions>,
    /// Any logged DDL that would explain them is before this.
    head: Head,
}

/// The rows for the first comparison, by database. They only pick the tables to read, so they can
/// be old.
#[derive(Default)]
pub(crate) struct Prefetch(JoinSet<Option<BTreeMap<String, Vec<Row>>>>);

impl Prefetch {
    /// Asks on a connection of its own, so that a short run does not wait for them at its end.
    pub(crate) fn start(options: &Options, catalog: &Catalog) -> Self {
        let databases: BTreeSet<_> = catalog.names().map(|it| it.database).collect();
        let (mut client, mut task) = (QueryClient::new(options.clone()), JoinSet::new());
        task.spawn(async move {
            let mut listed = BTreeMap::new();
            for database in databases {
                let rows = list_columns(&mut client, &database).await.ok()?;
                listed.insert(database, rows);
            }
            client.close().await;
            Some(listed)
        });
        Self(task)
    }

    /// It is empty after the first time, and if a query failed.
    async fn take(&mut self) -> BTreeMap<String, Vec<Row>> {
        self.0.join_next().await.and_then(|it| it.ok()?).unwrap_or_default()
    }
}

impl Tracker<'_> {
    pub(crate) fn has_suspects(&self) -> bool {
        self.suspects.is_some()
    }

    /// It takes one query for each database, and reads in full only the tables that seem to differ.
    pub(crate) async fn compare_definitions(&mut self) -> Result<()> {
        let names: Vec<_> = self.catalog.names().filter(|it| captures(&self.filter, it)).collect();
        let mut tables = BTreeMap::new();
        let mut prefetched = self.prefetch.take().await;
        for names in names.chunk_by(|left, right| left.database == right.database) {
            let rows = match prefetched.remove(&names[0].database) {
                Some(rows) => rows,
                None => list_columns(&mut self.client, &names[0].database).await?,
            };
            let listed = self.loader().columns_by_table(&rows)?;
            for name in names {
                let stored = self.catalog.get(name).and_then(Entry::known);
                let stored = stored.filter(|it| !it.has_placeholders());
                let Some((stored, listed)) = stored.zip(listed.get(&name.table)) else { continue };
                let key = stored.key();
                let is_same = stored.columns.len() == listed.len()
                    && stored.columns.iter().zip(listed).enumerate().all(|(at, (old, new))| {
                        is_same_column(old, &new.column) && key.contains(&at) == new.is_in_key
                    });
                if !is_same {
                    tables.extend(self.other_definition(name).await?.map(|it| (name.clone(), it)));
                }
            }
        }
        self.suspect(tables, |it| *it != Partitions::None).await
    }

    /// Asks only for the partitions that are unknown.
    pub(crate) async fn learn_partitions(&mut self) -> Result<()> {
        self.suspect(BTreeMap::new(), |it| *it == Partitions::Unknown).await
    }

    async fn suspect(
        &mut self,
        mut tables: BTreeMap<TableName, Definition>,
        is_compared: fn(&Partitions) -> bool,
    ) -> Result<()> {
        let compared = |name| {
            let stored = self.catalog.get(&name)?.known()?;
            (is_compared(&stored.partitions) && captures(&self.filter, &name))
                .then(|| (name, stored.clone()))
        };
        let mut partitions = BTreeMap::new();
        for (name, stored) in self.catalog.names().filter_map(compared).collect::<Vec<_>>() {
            let now = self.loader().partitions(&name, &stored).await?;
            // Rows may have gone unlogged, or have been removed by the old limits.
            if stored.partitions.are_outdated_by(&now) {
                tables.entry(name).or_insert(Definition { partitions: now, ..stored });
            } else if now != stored.partitions {
                partitions.insert(name, now);
            }
        }
        if !(tables.is_empty() && partitions.is_empty()) {
            let head = Head::read(self.client.connection().await?, &self.settings).await?;
            self.suspects = Some(SuspectedDrift { tables, partitions, head });
        }
        self.has_unknown_partitions = false;
        Ok(())
    }

    /// The server's definition, if the account can read all of it and it differs from the stored
    /// one.
    async fn other_definition(&mut self, name: &TableName) -> Result<Option<Definition>> {
        let now = match self.loader().entry(name).await {
            Ok(Some(Entry::Known(now))) if !now.has_placeholders() => now,
            Err(error) if error.kind() != ErrorKind::Fatal => return Err(error),
            _ => return Ok(None),
        };
        // DDL that began during the read has been logged once this returns.
        wait_for_table(self.client.connection().await?, name).await?;
        let Some(stored) = self.catalog.get(name).and_then(Entry::known) else { return Ok(None) };
        let hides_key =
            stored.position(GENERATED_KEY).is_some() && now.position(GENERATED_KEY).is_none();
        let is_same = stored.columns.len() == now.columns.len()
            && stored.columns.iter().zip(&now.columns).all(|(old, new)| is_same_column(old, new))
            && is_same_key(stored, &now);
        Ok((!is_same && !hides_key).then_some(now))
    }

    /// Returns whether there is now a correction to store, and then to [make](Self::correct).
    pub(crate) fn confirm_suspects(&mut self, cursor: &Cursor) -> bool {
        let confirmed = self.suspects.take_if(|it| it.head.is_reached(cursor));
        let Some(SuspectedDrift { tables, partitions, .. }) = confirmed else { return false };
        for (name, partitions) in partitions {
            if let Some(stored) = self.catalog.get(&name).and_then(Entry::known).cloned() {
                self.catalog.insert(name, Entry::Known(Definition { partitions, ..stored }));
            }
        }
        if tables.is_empty() {
            return false;
        }
        let id = format!("unlogged-{:016x}", fastrand::u64(..));
        self.catalog.correction = Some(Correction { id, tables: tables.into_iter().collect() });
        self.catalog.has_changed = true;
        true
    }

    /// Makes the stored correction, if there is one. Returns its id and its events.
    pub(crate) fn correct(
        &mut self,
        cursor: &Cursor,
    ) -> Result<Option<(String, Vec<SchemaChange>)>> {
        let Some(Correction { id, tables }) = self.catalog.correction.take() else {
            return Ok(None);
        };
        self.catalog.has_changed = true;
        let mut ddl_effects = Vec::new();
        for (name, mut now) in tables.into_iter().filter(|(it, _)| captures(&self.filter, it)) {
            let Some(stored) = self.catalog.get(&name).and_then(Entry::known) else { continue };
            self.warnings.announce(
                "mysql_ddl_unreadable",
                format_args!(
                    "{name} follows the server, since DDL that is not in the log changed it"
                ),
            );
            now.infer_renames(stored);
            let ddl_effect = DdlEffect::new(Some(&name), Some(&name), Entry::Known(now));
            ddl_effects.push(DdlEffect { has_unlogged_rows: true, ..ddl_effect });
        }
        let changes = self.changes(&mut ddl_effects, false, &cursor.at)?;
        self.apply(Revision { ddl_effects, ..Revision::default() });
        Ok(Some((id, changes)))
    }
}

/// Defaults are left out, since the server does not show them all exactly.
fn is_same_column(stored: &Column, now: &Column) -> bool {
    let (old, new) = (&stored.column_type, &now.column_type);
    let unlabelled = |it: &ColumnType| ColumnType {
        labels: Vec::new(),
        unsure_labels: Vec::new(),
        ..it.clone()
    };
    let is_unsure = |at| old.unsure_labels.contains(&at) || new.unsure_labels.contains(&at);
    (&stored.name, stored.nullable) == (&now.name, now.nullable)
        && unlabelled(old) == unlabelled(new)
        && old.labels.len() == new.labels.len()
        && (0..old.labels.len()).all(|at| old.labels[at] == new.labels[at] || is_unsure(at))
}

/// With no primary key, MariaDB may have chosen another of the unique ones.
fn is_same_key(stored: &Definition, now: &Definition) -> bool {
    let key = stored.key();
    let is_still_unique = now.indexes.iter().any(|index| {
        let columns = index.parts.iter().map(|part| now.position(part.column.as_ref()?));
        index.kind == IndexKind::Unique && columns.eq(key.iter().copied().map(Some))
    });
    key == now.key()
        || (is_still_unique && now.indexes.iter().all(|it| it.kind != IndexKind::Primary))
}
