//! Consults the server's catalog, when the stream announces a table and when a survey shows DDL
//! that no row has followed.

use std::collections::{BTreeSet, HashMap};

use cdc_core::{Result, TableFilter, Warnings};
use cdc_wire::malformed;
use tokio::sync::{Mutex, watch};

use super::{Catalog, Definition, Evolution, Table, Types};
use crate::{
    client::Connection,
    cursor::Lsn,
    decoder::Decoder,
    server,
    survey::Stamps,
    values::{Kind, Misfit},
};

/// A table's oid, with its next shape or with none if it is gone.
pub(crate) type Redefinition = (u32, Option<Evolution>);

pub(crate) struct Tracker<'a> {
    pub(crate) catalog: Catalog,
    connection: &'a Mutex<Connection>,
    publications: &'a [String],
    filter: &'a TableFilter,
    warnings: &'a Warnings,
    surveyed: watch::Receiver<Stamps>,
    /// Each table's stamp when its definition was last taken in.
    known: HashMap<u32, Option<String>>,
    has_news: bool,
    pending: Option<Sighting>,
}

/// Definitions that hold from `head` on, except where the stream announces the table before that.
struct Sighting {
    head: Lsn,
    /// With each one's stamp, and its definition unless it is gone.
    tables: Vec<(u32, Option<String>, Option<Definition>)>,
    types: Types,
}

impl<'a> Tracker<'a> {
    pub(crate) fn new(
        catalog: Catalog,
        connection: &'a Mutex<Connection>,
        publications: &'a [String],
        filter: &'a TableFilter,
        warnings: &'a Warnings,
        surveyed: watch::Receiver<Stamps>,
    ) -> Self {
        let (known, has_news, pending) = (HashMap::new(), true, None);
        Self {
            catalog,
            connection,
            publications,
            filter,
            warnings,
            surveyed,
            known,
            has_news,
            pending,
        }
    }

    /// Takes in a table that the transaction under way has announced.
    pub(crate) async fn describe(
        &mut self,
        oid: u32,
        decoder: &Decoder,
    ) -> Result<Vec<Redefinition>> {
        let relation = decoder.relations.relation(oid)?;
        if let Some(pending) = &mut self.pending {
            pending.tables.retain(|(other, ..)| *other != oid);
        }
        if !self.filter.matches(&relation.namespace, &relation.name) {
            if let Some(Table { namespace, name, .. }) = self.catalog.get(oid) {
                self.warnings.announce(
                    "postgres_rows_missed",
                    format_args!(
                        "{namespace}.{name} was renamed out of the filter, and has changed since"
                    ),
                );
            }
            self.doubt(oid, None);
            return Ok(vec![(oid, None)]);
        }
        let xid = decoder.transaction().map(|begin| begin.xid);
        if let Some(xid) = xid {
            server::until_visible(self.connection, xid).await?;
        }
        let mut connection = self.connection.lock().await;
        let (found, types) =
            Definition::load(&mut connection, &[oid], self.publications, xid, Some(relation))
                .await?;
        drop(connection);
        let new = Evolution::new(self.catalog.get(oid), relation, found.first(), &types);
        self.doubt(oid, Some(&new));
        self.make_way(oid, new).await
    }

    /// The stream can show a change that has been undone since, which no survey would see as new.
    fn doubt(&mut self, oid: u32, announced: Option<&Evolution>) {
        if self.catalog.differs(oid, announced) {
            self.known.remove(&oid);
            self.has_news = true;
        }
    }

    /// Makes room for a value that its column does not allow.
    pub(crate) async fn widen(
        &mut self,
        oid: u32,
        column: usize,
        misfit: Misfit,
    ) -> Result<Vec<Redefinition>> {
        let mut table =
            self.catalog.get(oid).cloned().ok_or_else(|| malformed("a table is unknown"))?;
        if let Misfit::Label(_) = misfit {
            // A new label has its own place among the others.
            let field = &mut table.fields[column];
            let types =
                Types::load(&mut *self.connection.lock().await, [field.type_id].into_iter())
                    .await?;
            let today = types.get(field.type_id).map(|found| &found.kind);
            let keeps_all =
                |kind: &&Kind| field.kind.labels().iter().all(|it| kind.labels().contains(it));
            if let Some(kind) = today.filter(keeps_all).filter(|kind| **kind != field.kind) {
                field.kind = kind.clone();
                return Ok(vec![(oid, Some(Evolution::to(table)))]);
            }
        }
        Ok(vec![(oid, Some(Evolution::widen(table, column, misfit)))])
    }

    /// Waits for a survey that shows something new. It is cancel-safe.
    pub(crate) async fn surveyed(&mut self) {
        match self.surveyed.changed().await {
            Ok(()) => self.has_news = true,
            Err(_) => std::future::pending().await,
        }
    }

    /// Whether everything that the surveys have shown has been taken in.
    pub(crate) fn is_settled(&self) -> bool {
        self.pending.is_none() && !self.has_news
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
            let Some((oid, stamp, found)) = pending.tables.pop() else {
                // For the tables that the stream took out of it.
                (self.pending, self.has_news) = (None, true);
                continue;
            };
            self.known.insert(oid, stamp);
            let Some(found) = found else { return Ok(Some(vec![(oid, None)])) };
            let relation = found.relation();
            let new =
                Evolution::new(self.catalog.get(oid), &relation, Some(&found), &pending.types);
            if self.catalog.differs(oid, Some(&new)) {
                decoder.relations.replace(relation);
            }
            return self.make_way(oid, new).await.map(Some);
        }
    }

    async fn look(&mut self) -> Result<Option<Sighting>> {
        let stamps = self.surveyed.borrow_and_update().clone();
        let all: BTreeSet<u32> = stamps.keys().copied().chain(self.catalog.oids()).collect();
        self.known.retain(|oid, _| all.contains(oid));
        let is_stale = |oid: &u32| self.known.get(oid).map(Option::as_ref) != Some(stamps.get(oid));
        let stale: Vec<u32> = all.into_iter().filter(is_stale).collect();
        if stale.is_empty() {
            return Ok(None);
        }
        let mut connection = self.connection.lock().await;
        let (found, types) =
            Definition::load(&mut connection, &stale, self.publications, None, None).await?;
        let captured = found.into_iter().filter(|it| self.filter.matches(&it.namespace, &it.name));
        let mut found: HashMap<_, _> = captured.map(|it| (it.oid, it)).collect();
        let is_unchanged = |oid: &u32| {
            let today = found
                .get(oid)
                .map(|it| Evolution::new(self.catalog.get(*oid), &it.relation(), Some(it), &types));
            today.as_ref().map(|new| &new.table) == self.catalog.get(*oid)
        };
        let (same, changed): (Vec<u32>, Vec<u32>) = stale.into_iter().partition(is_unchanged);
        self.known.extend(same.into_iter().map(|oid| (oid, stamps.get(&oid).cloned())));
        if changed.is_empty() {
            return Ok(None);
        }
        let tables = changed
            .into_iter()
            .rev()
            .map(|oid| (oid, stamps.get(&oid).cloned(), found.remove(&oid)));
        Ok(Some(Sighting {
            tables: tables.collect(),
            types,
            head: server::head(&mut connection).await?,
        }))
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
            Definition::load(&mut connection, &[other], self.publications, None, None).await?;
        let found = found.into_iter().find(|it| self.filter.matches(&it.namespace, &it.name));
        let moved = found.map(|Definition { namespace, name, .. }| {
            let mut moved = Table { namespace, name, ..old.clone() };
            // In a swap, its own next name is not free either.
            if moved.has_name_of(old) || self.catalog.namesake(other, &moved).is_some() {
                moved.set_aside(other);
            }
            Evolution::to(moved)
        });
        self.known.remove(&other);
        self.has_news = true;
        Ok(vec![(other, moved), (oid, Some(new))])
    }
}
