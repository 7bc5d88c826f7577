//! Consults the server's catalog, when the stream announces a table and when a survey shows DDL.

use std::collections::{BTreeSet, HashMap};

use cdc_core::{Result, Warnings};
use cdc_net::malformed;
use tokio::sync::{Mutex, watch};

use super::{
    Catalog, Definition, Evolution, Observed, Table, Types,
    definition::Reader,
    probe,
    sighting::{Sighted, Sighting},
};
use crate::{
    client::Connection,
    decoder::{Decoder, Hint},
    pgoutput::Relation,
    selection::Selection,
    server,
    transactions::Open,
    values::{Kind, Misfit},
    watch::{Stamp, Stamps},
};

/// A table's oid, with its next shape or with none if it is gone.
pub(crate) type Redefinition = (u32, Option<Evolution>);

pub(crate) struct Tracker<'a> {
    pub(crate) catalog: Catalog,
    connection: &'a Mutex<Connection>,
    publications: &'a [String],
    selection: &'a Selection,
    warnings: &'a Warnings,
    surveyed: watch::Receiver<Stamps>,
    /// Each table's stamp when it was last taken in, or none if it was gone.
    known: HashMap<u32, Option<Stamp>>,
    has_news: bool,
    pending: Option<Sighting>,
    /// The writers that each table's sighting waits for, with the digest at which they were found.
    writers: HashMap<u32, (Option<u64>, Open)>,
    /// Up to 14, the server decides once on each connection under which name a table's rows go, if
    /// at all. It keeps to that when the table is attached or detached.
    pub(crate) needs_new_link: bool,
    /// The roots and partitions of the latest hints of rows.
    pub(crate) written_partitions: Vec<(u32, u32)>,
}

impl<'a> Tracker<'a> {
    pub(crate) fn new(
        catalog: Catalog,
        connection: &'a Mutex<Connection>,
        publications: &'a [String],
        selection: &'a Selection,
        warnings: &'a Warnings,
        surveyed: watch::Receiver<Stamps>,
    ) -> Self {
        Self {
            catalog,
            connection,
            publications,
            selection,
            warnings,
            surveyed,
            known: HashMap::new(),
            has_news: true,
            pending: None,
            writers: HashMap::new(),
            needs_new_link: false,
            written_partitions: Vec::new(),
        }
    }

    /// Notes in the baselines what the stream has shown of partitions.
    pub(crate) fn take_hints(&mut self, decoder: &mut Decoder) {
        for hint in std::mem::take(&mut decoder.relations.hints) {
            let changed = match hint {
                Hint::RowOf { root, leaf, xid } => {
                    self.written_partitions.push((root, leaf));
                    self.catalog.note_partition(root, leaf, xid)
                }
                Hint::TruncatedPartitionOf(root) => self.catalog.note_stale(root),
            };
            for oid in changed {
                let baseline = self.catalog.get(oid).and_then(|it| it.baseline.as_ref());
                // A known partition's first row is no reason to ask the server.
                match baseline.is_some_and(|it| it.streamed.is_empty() && !it.is_stale) {
                    true => self.withdraw(oid),
                    false => self.look_again(oid),
                }
            }
        }
    }

    /// Takes in a table that the transaction under way has announced. Returns the oid of the table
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
        self.withdraw(oid);
        if !self.selection.filter.matches(&relation.namespace, &relation.name) {
            if let Some(Table { namespace, name, .. }) = self.catalog.get(oid) {
                self.warnings.announce(
                    "postgres_rows_missed",
                    format_args!("{namespace}.{name} was renamed out of the filter, and is dropped until it is back"),
                );
                self.look_again(oid);
            }
            return Ok((None, vec![(oid, None)]));
        }
        let (found, types) = self.definition(oid, xid, Some(relation)).await?;
        let mut new = Evolution::new(self.catalog.get(oid), relation, found.as_ref(), &types);
        if self.catalog.get(oid) != Some(&new.table) || new.is_rewritten {
            self.note_types(oid, &mut new).await?;
        }
        Ok((Some(oid), self.make_way(oid, new).await?))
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
            if !probes.get(&oid).is_some_and(|it| it.is_born_in_place) {
                return Ok(false);
            }
        }
        decoder.relations.hints.push(Hint::RowOf { root: root.oid, leaf: oid, xid });
        self.take_hints(decoder);
        Ok(true)
    }

    async fn definition(
        &self,
        oid: u32,
        xid: u32,
        relation: Option<&Relation>,
    ) -> Result<(Option<Definition>, Types)> {
        server::until_visible(self.connection, xid).await?;
        let old = self.catalog.get(oid).into_iter().flat_map(Table::type_ids);
        let sent = relation.iter().flat_map(|it| &it.columns).map(|column| column.type_id);
        let last_field =
            self.catalog.get(oid).map(|it| it.fields.last().map_or(0, |field| field.number));
        let reader = Reader { xid, last_column: last_field.unwrap_or(i16::MAX) };
        let also: Vec<_> = old.chain(sent).collect();
        let mut connection = self.connection.lock().await;
        let (mut found, types) =
            Definition::load(&mut connection, &[oid], self.publications, Some(reader), &also)
                .await?;
        Ok((found.pop(), types))
    }

    /// For a table that the stream has changed. Rows follow that may be of types which its baseline
    /// lacks. And the change may have been undone since, which no survey would see as new.
    async fn note_types(&mut self, oid: u32, new: &mut Evolution) -> Result<()> {
        if let Some((old, baseline)) = self.catalog.get(oid).zip(new.table.baseline.as_mut()) {
            let mut connection = self.connection.lock().await;
            for now in Observed::load(&mut connection, &[oid], self.publications).await? {
                baseline.note_types(&now, |number| old.field(number).is_some());
            }
        }
        self.look_again(oid);
        Ok(())
    }

    /// What was sighted may be older than what the stream shows now.
    fn withdraw(&mut self, oid: u32) {
        if let Some(pending) = &mut self.pending {
            pending.tables.retain(|it| it.oid != oid);
        }
    }

    fn look_again(&mut self, oid: u32) {
        self.withdraw(oid);
        self.known.remove(&oid);
        self.has_news = true;
    }

    /// Makes room for a value that its column does not allow.
    pub(crate) async fn widen(
        &mut self,
        oid: u32,
        column: usize,
        misfit: Misfit,
    ) -> Result<Redefinition> {
        let mut table =
            self.catalog.get(oid).cloned().ok_or_else(|| malformed("a table is unknown"))?;
        let field = &mut table.fields[column];
        // A new label has its own place among the others.
        let types =
            Types::load(&mut *self.connection.lock().await, [field.type_id].into_iter()).await?;
        let today = types.get(field.type_id).map(|found| &found.kind);
        let keeps_all =
            |kind: &&Kind| field.kind.labels().iter().all(|it| kind.labels().contains(it));
        let mut new = match today.filter(keeps_all).filter(|kind| **kind != field.kind) {
            Some(kind) => {
                field.kind = kind.clone();
                Evolution::to(table)
            }
            None => Evolution::widen(table, column, misfit),
        };
        self.note_types(oid, &mut new).await?;
        Ok((oid, Some(new)))
    }

    /// Waits for the next survey. It is cancel-safe.
    pub(crate) async fn surveyed(&mut self) {
        match self.surveyed.changed().await {
            Ok(()) => self.has_news = true,
            Err(_) => std::future::pending().await,
        }
    }

    /// Whether everything that the surveys have shown has been taken in.
    pub(crate) fn is_settled(&self) -> bool {
        self.pending.is_none() && !self.has_news && self.writers.is_empty()
    }

    /// Between transactions: the next table whose sighting the stream has caught up with.
    pub(crate) async fn notice(
        &mut self,
        decoder: &mut Decoder,
    ) -> Result<Option<Vec<Redefinition>>> {
        loop {
            let Some(pending) = &mut self.pending else {
                if !std::mem::take(&mut self.has_news)
                    && !self.surveyed.has_changed().unwrap_or(false)
                {
                    return Ok(None);
                }
                self.pending = self.look().await?;
                continue;
            };
            if decoder.cursor.lsn < pending.head {
                return Ok(None);
            }
            let Some(Sighted { oid, stamp, new, needs_new_link, .. }) = pending.tables.pop() else {
                // For the tables that were withdrawn from it.
                (self.pending, self.has_news) = (None, true);
                continue;
            };
            self.known.insert(oid, stamp);
            self.needs_new_link |= needs_new_link;
            let Some(new) = new else {
                decoder.relations.replan(oid);
                return Ok(Some(vec![(oid, None)]));
            };
            if self.catalog.get(oid).is_none_or(|old| !old.looks_like(&new.table)) {
                decoder.relations.reshape(new.table.relation(oid));
            }
            decoder.relations.replan_partitions(oid);
            return self.make_way(oid, new).await.map(Some);
        }
    }

    async fn look(&mut self) -> Result<Option<Sighting>> {
        let stamps = self.surveyed.borrow_and_update().clone();
        let delivered = stamps.iter().filter(|(_, stamp)| stamp.is_delivered).map(|(oid, _)| *oid);
        let all: BTreeSet<u32> = delivered.chain(self.catalog.oids()).collect();
        self.known.retain(|oid, _| all.contains(oid));
        let is_stale = |oid: &u32| self.known.get(oid).map(Option::as_ref) != Some(stamps.get(oid));
        let stale: Vec<u32> = all.into_iter().filter(is_stale).collect();
        let mut writers = std::mem::take(&mut self.writers);
        if stale.is_empty() {
            return Ok(None);
        }
        let mut connection = self.connection.lock().await;
        let source = (self.publications, self.selection);
        let sighted =
            Sighted::load(&mut connection, &stale, &stamps, &self.catalog, source).await?;
        let is_unchanged =
            |it: &Sighted| it.new.as_ref().map(|new| &new.table) == self.catalog.get(it.oid);
        let (same, mut tables): (Vec<_>, Vec<_>) = sighted.into_iter().partition(is_unchanged);
        self.known.extend(same.into_iter().map(|it| (it.oid, it.stamp)));
        for Sighted { oid, stamp, new, .. } in tables.iter().filter(|it| it.awaits_writers) {
            let Some(baseline) = new.as_ref().and_then(|it| it.table.baseline.as_ref()) else {
                continue;
            };
            let digest = stamp.as_ref().map(|it| it.digest);
            let mut open = match writers.remove(oid).filter(|(other, _)| *other == digest) {
                Some((_, open)) => open,
                None => Open::writing_to(&mut connection, *oid, &baseline.fingerprint).await?,
            };
            open.outwait(&mut connection).await?;
            if !open.0.is_empty() {
                self.writers.insert(*oid, (digest, open));
            }
        }
        tables.retain(|it| !self.writers.contains_key(&it.oid));
        if tables.is_empty() {
            return Ok(None);
        }
        tables.reverse();
        Ok(Some(Sighting { tables, head: server::head(&mut connection).await? }))
    }

    /// A table that takes another's name must wait until that one is dropped or renamed.
    async fn make_way(&mut self, oid: u32, new: Evolution) -> Result<Vec<Redefinition>> {
        if new.is_rewritten {
            let Table { namespace, name, .. } = &new.table;
            self.warnings.announce(
                "postgres_rows_rewritten",
                format_args!("{namespace}.{name} may have changed in ways that are not in the log"),
            );
        }
        let Some((other, old)) = self.catalog.namesake(oid, &new.table) else {
            return Ok(vec![(oid, Some(new))]);
        };
        let mut connection = self.connection.lock().await;
        let (found, _) =
            Definition::load(&mut connection, &[other], self.publications, None, &[]).await?;
        let found = found.into_iter().find(|it| it.is_in(self.selection));
        let moved = found.map(|Definition { namespace, name, .. }| {
            let mut moved = Table { namespace, name, ..old.clone() };
            // In a swap, its own next name is not free either.
            if moved.has_name_of(old) || self.catalog.namesake(other, &moved).is_some() {
                moved.set_aside(other);
            }
            Evolution::to(moved)
        });
        self.look_again(other);
        Ok(vec![(other, moved), (oid, Some(new))])
    }
}
