//! Reads the server's catalog when the stream announces a table, and when a survey finds DDL.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use cdc_core::{Result, TableSchema, Warnings};
use cdc_net::malformed;
use tokio::sync::{Mutex, watch};

use super::{
    Catalog, Definition, ObservedTable, Table, TableChange, Types,
    definition::StreamPosition,
    probe,
    recent::RecentAnswers,
    scan::{CatalogScan, ScannedTable},
};
use crate::{
    client::Connection,
    decoder::{Decoder, PartitionEvent, WrittenKeys},
    pgoutput::Relation,
    poll::Writes,
    selection::Selection,
    server,
    transactions::OpenTransactions,
    values::{ColumnKind, ValueMismatch},
    watch::{TableVersion, TableVersions},
};

/// A table's oid and its new definition, or `None` if it was dropped.
pub(crate) type Redefinition = (u32, Option<TableChange>);

pub(crate) struct Tracker<'a> {
    pub(crate) catalog: Catalog,
    connection: &'a Mutex<Connection>,
    publications: &'a [String],
    selection: &'a Selection,
    warnings: &'a Warnings,
    surveyed: watch::Receiver<TableVersions>,
    /// Each table's version at its last applied scan, or `None` if it was gone.
    known: HashMap<u32, Option<TableVersion>>,
    needs_scan: bool,
    recent: RecentAnswers,
    /// Fingerprints from just before the stream began, which the first scan need not take again.
    observed: Vec<ObservedTable>,
    pending: Option<CatalogScan>,
    /// The open transactions that each table's scan waits for, and the table's digest when they
    /// were found.
    writers: HashMap<u32, (Option<u64>, OpenTransactions)>,
    /// Up to 14, the server decides once on each connection under which name a table's rows go, if
    /// at all. It keeps to that when the table is attached or detached.
    pub(crate) needs_reconnect: bool,
    /// The root and partition oids of the latest partition events.
    pub(crate) written_partitions: Vec<(u32, u32)>,
}

impl<'a> Tracker<'a> {
    pub(crate) fn new(
        catalog: Catalog,
        connection: &'a Mutex<Connection>,
        publications: &'a [String],
        selection: &'a Selection,
        warnings: &'a Warnings,
        surveyed: watch::Receiver<TableVersions>,
        observed: Vec<ObservedTable>,
    ) -> Self {
        Self {
            catalog,
            connection,
            publications,
            selection,
            warnings,
            surveyed,
            known: HashMap::new(),
            needs_scan: true,
            recent: RecentAnswers::new(),
            observed,
            pending: None,
            writers: HashMap::new(),
            needs_reconnect: false,
            written_partitions: Vec::new(),
        }
    }

    /// Notes in the baselines what the stream has shown of partitions.
    pub(crate) fn apply_partition_events(&mut self, decoder: &mut Decoder) {
        for hint in std::mem::take(&mut decoder.relations.partition_events) {
            let changed = match hint {
                PartitionEvent::RowOf { root, leaf, xid } => {
                    self.written_partitions.push((root, leaf));
                    if let Some(table) = self.catalog.get(root)
                        && table.baseline.as_ref().is_some_and(|it| it.lacks_partition(leaf))
                    {
                        let keys = decoder.written_keys.entry(root);
                        keys.or_insert_with(|| WrittenKeys::new(table)).partitions.push(leaf);
                    }
                    self.catalog.note_partition(root, leaf, xid, self.selection.misses_detachments)
                }
                PartitionEvent::TruncatedPartitionOf(root) => self.catalog.note_stale(root),
            };
            for oid in changed {
                let baseline = self.catalog.get(oid).and_then(|it| it.baseline.as_ref());
                // A known partition's first row is no reason to ask the server.
                match baseline.is_some_and(|it| it.streamed.is_empty() && !it.is_stale) {
                    true => self.discard_scan(oid),
                    false => self.schedule_scan(oid),
                }
            }
        }
    }

    /// Returns the tables to read again for a change that may have missed its row. With snapshots
    /// off, a schema event reports each instead.
    pub(crate) fn take_missed(&mut self, decoder: &mut Decoder) -> Result<Vec<Arc<TableSchema>>> {
        // A table that is polled is read again anyway, at a bounded share of the time.
        let needs_read = |oid: &u32| {
            self.catalog.get(*oid).is_some_and(|Table { namespace, name, baseline, .. }| {
                let writes = baseline.as_ref().and_then(|it| it.writes.as_ref());
                !writes.is_some_and(Writes::is_from_statistics)
                    && !self.selection.insert_only.matches(namespace, name)
            })
        };
        let skipped = std::mem::take(&mut decoder.skipped).into_iter();
        decoder.missed.extend(skipped.filter(needs_read));
        let missed = std::mem::take(&mut decoder.missed).into_iter();
        if self.selection.takes_snapshots {
            return missed.filter_map(|oid| self.catalog.get(oid)).map(Table::schema).collect();
        }
        for oid in missed {
            self.catalog.note_stale(oid);
            self.schedule_scan(oid);
        }
        Ok(Vec::new())
    }

    /// Handles a table that the current transaction has announced. Returns the oid of the table
    /// whose rows follow, unless they are skipped.
    pub(crate) async fn describe(
        &mut self,
        announced: u32,
        decoder: &mut Decoder,
    ) -> Result<(Option<u32>, Vec<Redefinition>)> {
        let xid = decoder.transaction().ok_or_else(|| malformed("a row has no transaction"))?.xid;
        if self.catalog.get(announced).is_none()
            && !self.is_delivered(announced, xid, decoder).await?
        {
            return Ok((None, Vec::new()));
        }
        let relation = decoder.relations.relation(announced)?;
        let oid = relation.oid;
        self.discard_scan(oid);
        if !self.selection.filter.matches(&relation.namespace, &relation.name) {
            if let Some(Table { namespace, name, .. }) = self.catalog.get(oid) {
                self.warnings.announce(
                    "postgres_rows_missed",
                    format_args!("{namespace}.{name} was renamed out of the filter, and is dropped until it is back"),
                );
                self.schedule_scan(oid);
            }
            return Ok((None, vec![(oid, None)]));
        }
        let (found, types) = self.definition(oid, xid, Some(relation)).await?;
        let mut new = TableChange::new(self.catalog.get(oid), relation, found.as_ref(), &types);
        if self.catalog.get(oid) != Some(&new.table) || new.is_rewritten {
            self.note_types(oid, &mut new).await?;
        }
        // A scan has read the fills of the partitions in the baseline.
        if let Some(leaf) = self.written_partition(oid)
            && !new.table.baseline.as_ref().is_some_and(|it| it.fingerprint.has_leaf(leaf))
            && found.is_some_and(|it| it.may_have_forgotten_fill(leaf))
        {
            decoder.relations.doubt_nulls(oid);
        }
        Ok((Some(oid), self.resolve_name_conflict(oid, new).await?))
    }

    /// For a table that is not captured yet. A partition that comes under its own name is made to
    /// stand for its root.
    async fn is_delivered(&mut self, oid: u32, xid: u32, decoder: &mut Decoder) -> Result<bool> {
        let filter = &self.selection.filter;
        let Relation { namespace, name, .. } = decoder.relations.relation(oid)?;
        if self.selection.owns_publications && !filter.matches(namespace, name) {
            return Ok(false);
        }
        let Some(root) = self.definition(oid, xid, None).await?.0.and_then(|it| it.root) else {
            return Ok(true);
        };
        let root = self.definition(root, xid, None).await?.0;
        let Some(root) = root.filter(|it| filter.matches(&it.namespace, &it.name)) else {
            return Ok(false);
        };
        let table = self.catalog.get(root.oid);
        decoder
            .relations
            .redirect(oid, table.map_or(root.relation(), |it| it.relation(root.oid)))?;
        // Until it was attached its rows were not the root's, and those that it brought are read.
        if table
            .and_then(|it| it.baseline.as_ref())
            .is_some_and(|it| !it.fingerprint.leaves.contains_key(&oid))
        {
            let probes = probe::load(&mut *self.connection.lock().await, &[oid], 0).await?;
            if !probes.get(&oid).is_some_and(|it| it.is_created_as_partition) {
                return Ok(false);
            }
        }
        decoder.relations.partition_events.push(PartitionEvent::RowOf {
            root: root.oid,
            leaf: oid,
            xid,
        });
        self.apply_partition_events(decoder);
        Ok(true)
    }

    /// The partition that holds the next row of this table, if the stream has just shown it.
    fn written_partition(&self, oid: u32) -> Option<u32> {
        self.written_partitions.last().filter(|(root, _)| *root == oid).map(|(_, leaf)| *leaf)
    }

    async fn definition(
        &mut self,
        oid: u32,
        xid: u32,
        relation: Option<&Relation>,
    ) -> Result<(Option<Definition>, Types)> {
        self.recent.until_visible(self.connection, xid).await?;
        let old = self.catalog.get(oid).into_iter().flat_map(Table::type_ids);
        let sent = relation.iter().flat_map(|it| &it.columns).map(|column| column.type_id);
        let last_field =
            self.catalog.get(oid).map(|it| it.fields.last().map_or(0, |field| field.number));
        let position = StreamPosition {
            xid,
            last_column: last_field.unwrap_or(i16::MAX),
            partition: self.written_partition(oid),
        };
        let also: Vec<_> = old.chain(sent).collect();
        let mut connection = self.connection.lock().await;
        let types = (&also[..], &mut self.recent.built_in_types);
        let (mut found, types) =
            Definition::load_at(&mut connection, &[oid], self.publications, Some(position), types)
                .await?;
        Ok((found.pop(), types))
    }

    /// For a table that the stream has changed. Rows follow that may be of types which its baseline
    /// lacks. And the change may have been undone since, which no survey would see as new.
    async fn note_types(&mut self, oid: u32, new: &mut TableChange) -> Result<()> {
        if let Some((old, baseline)) = self.catalog.get(oid).zip(new.table.baseline.as_mut()) {
            let mut connection = self.connection.lock().await;
            for now in ObservedTable::load(&mut connection, &[oid], self.publications).await? {
                baseline.note_types(&now, |number| old.field(number).is_some());
            }
        }
        self.schedule_scan(oid);
        Ok(())
    }

    /// Drops a table's pending scan, which may be older than what the stream has shown since.
    fn discard_scan(&mut self, oid: u32) {
        if let Some(pending) = &mut self.pending {
            pending.tables.retain(|it| it.oid != oid);
        }
    }

    fn schedule_scan(&mut self, oid: u32) {
        self.discard_scan(oid);
        self.known.remove(&oid);
        self.needs_scan = true;
    }

    /// Makes room for a value that its column does not allow.
    pub(crate) async fn widen(
        &mut self,
        oid: u32,
        column: usize,
        mismatch: ValueMismatch,
    ) -> Result<Redefinition> {
        let mut table =
            self.catalog.get(oid).cloned().ok_or_else(|| malformed("a table is unknown"))?;
        let field = &mut table.fields[column];
        // A new label has its own place among the others.
        let types =
            Types::load(&mut *self.connection.lock().await, [field.type_id].into_iter()).await?;
        let current = types.get(field.type_id).map(|found| &found.kind);
        let keeps_all =
            |kind: &&ColumnKind| field.kind.labels().iter().all(|it| kind.labels().contains(it));
        let mut new = match current.filter(keeps_all).filter(|kind| **kind != field.kind) {
            Some(kind) => {
                field.kind = kind.clone();
                TableChange::to(table)
            }
            None => TableChange::widen(table, column, mismatch),
        };
        self.note_types(oid, &mut new).await?;
        Ok((oid, Some(new)))
    }

    /// Waits for the next survey. It is cancel-safe.
    pub(crate) async fn surveyed(&mut self) {
        match self.surveyed.changed().await {
            Ok(()) => self.needs_scan = true,
            Err(_) => std::future::pending().await,
        }
    }

    /// Whether every change that the surveys found has been applied.
    pub(crate) fn is_settled(&self) -> bool {
        self.pending.is_none() && !self.needs_scan && self.writers.is_empty()
    }

    /// Returns the next scanned change that the stream has caught up with. Call it between
    /// transactions.
    pub(crate) async fn next_change(
        &mut self,
        decoder: &mut Decoder,
    ) -> Result<Option<Vec<Redefinition>>> {
        loop {
            let Some(pending) = &mut self.pending else {
                if !std::mem::take(&mut self.needs_scan)
                    && !self.surveyed.has_changed().unwrap_or(false)
                {
                    return Ok(None);
                }
                self.pending = self.scan_changed_tables().await?;
                continue;
            };
            if decoder.cursor.lsn < pending.head {
                return Ok(None);
            }
            let Some(ScannedTable { oid, version, new, needs_reconnect, suspects, .. }) =
                pending.tables.pop()
            else {
                // Scan again, for the tables that were discarded from this scan.
                (self.pending, self.needs_scan) = (None, true);
                continue;
            };
            self.known.insert(oid, version);
            decoder.relations.trust_nulls(oid);
            self.needs_reconnect |= needs_reconnect;
            let written = decoder.written_keys.remove(&oid);
            let Some(mut new) = new else {
                decoder.relations.invalidate(oid);
                return Ok(Some(vec![(oid, None)]));
            };
            if !suspects.is_empty() && !new.is_rewritten {
                new.is_rewritten = self.may_have_lost_rows(&new.table, &suspects, written).await?;
            }
            let is_decoded_alike = |old: &Table| {
                old.looks_like(&new.table) && old.unsure_nulls == new.table.unsure_nulls
            };
            if !self.catalog.get(oid).is_some_and(is_decoded_alike) {
                decoder.relations.replace_columns(new.table.relation(oid));
            }
            decoder.relations.invalidate_partitions(oid);
            return self.resolve_name_conflict(oid, new).await.map(Some);
        }
    }

    async fn may_have_lost_rows(
        &self,
        table: &Table,
        partitions: &[u32],
        written: Option<WrittenKeys>,
    ) -> Result<bool> {
        let covers = |written: &WrittenKeys| {
            written.fits(table) && partitions.iter().all(|it| written.partitions.contains(it))
        };
        let Some(written) = written.filter(covers) else { return Ok(true) };
        Ok(!written.all_exist(&mut *self.connection.lock().await, table).await?)
    }

    async fn scan_changed_tables(&mut self) -> Result<Option<CatalogScan>> {
        let mut observed: HashMap<_, _> = self.observed.drain(..).map(|it| (it.oid, it)).collect();
        if self.surveyed.has_changed().unwrap_or(true) {
            observed.clear();
        }
        let versions = self.surveyed.borrow_and_update().clone();
        let delivered =
            versions.iter().filter(|(_, version)| version.is_delivered).map(|(oid, _)| *oid);
        let all: BTreeSet<u32> = delivered.chain(self.catalog.oids()).collect();
        self.known.retain(|oid, _| all.contains(oid));
        let is_stale =
            |oid: &u32| self.known.get(oid).map(Option::as_ref) != Some(versions.get(oid));
        let stale: Vec<u32> = all.into_iter().filter(is_stale).collect();
        let mut writers = std::mem::take(&mut self.writers);
        if stale.is_empty() {
            return Ok(None);
        }
        let mut connection = self.connection.lock().await;
        // Fingerprints come first, so that DDL in between makes a difference to the next ones.
        let missing: Vec<_> =
            stale.iter().copied().filter(|it| !observed.contains_key(it)).collect();
        if !missing.is_empty() {
            let loaded = ObservedTable::load(&mut connection, &missing, self.publications).await?;
            observed.extend(loaded.into_iter().map(|it| (it.oid, it)));
        }
        let source = (self.publications, self.selection);
        let scanned = ScannedTable::load(
            &mut connection,
            &stale,
            &observed,
            &versions,
            &self.catalog,
            source,
        )
        .await?;
        let is_unchanged =
            |it: &ScannedTable| it.new.as_ref().map(|new| &new.table) == self.catalog.get(it.oid);
        let (same, mut tables): (Vec<_>, Vec<_>) = scanned.into_iter().partition(is_unchanged);
        self.known.extend(same.into_iter().map(|it| (it.oid, it.version)));
        for ScannedTable { oid, version, new, .. } in tables.iter().filter(|it| it.awaits_writers) {
            let Some(baseline) = new.as_ref().and_then(|it| it.table.baseline.as_ref()) else {
                continue;
            };
            let digest = version.as_ref().map(|it| it.digest);
            let mut open = match writers.remove(oid).filter(|(other, _)| *other == digest) {
                Some((_, open)) => open,
                None => {
                    OpenTransactions::writing_to(&mut connection, *oid, &baseline.fingerprint)
                        .await?
                }
            };
            open.wait_briefly(&mut connection).await?;
            if !open.0.is_empty() {
                self.writers.insert(*oid, (digest, open));
            }
        }
        tables.retain(|it| !self.writers.contains_key(&it.oid));
        if tables.is_empty() {
            return Ok(None);
        }
        tables.reverse();
        Ok(Some(CatalogScan { tables, head: server::head(&mut connection).await? }))
    }

    /// A table that takes another's name must wait until that one is dropped or renamed.
    async fn resolve_name_conflict(
        &mut self,
        oid: u32,
        new: TableChange,
    ) -> Result<Vec<Redefinition>> {
        if new.is_rewritten {
            let Table { namespace, name, .. } = &new.table;
            self.warnings.announce(
                "postgres_rows_rewritten",
                format_args!("{namespace}.{name} may have changed in ways that are not in the log"),
            );
        }
        let Some((other, old)) = self.catalog.name_conflict(oid, &new.table) else {
            return Ok(vec![(oid, Some(new))]);
        };
        let mut connection = self.connection.lock().await;
        let (found, _) =
            Definition::load(&mut connection, &[other], self.publications, &[]).await?;
        let found = found.into_iter().find(|it| it.is_in(self.selection));
        let moved = found.map(|Definition { namespace, name, .. }| {
            let mut moved = Table { namespace, name, ..old.clone() };
            // In a swap, its own next name is not free either.
            if moved.has_name_of(old) || self.catalog.name_conflict(other, &moved).is_some() {
                moved.use_temporary_name(other);
            }
            TableChange::to(moved)
        });
        self.schedule_scan(other);
        Ok(vec![(other, moved), (oid, Some(new))])
    }
}
