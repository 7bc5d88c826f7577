//! Keeps each mirror in the shape of its source, and in the hands of its owner.

mod changes;
mod claim;
mod converge;
mod rebuild;
mod repeats;
mod shards;
mod startup;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use cdc_core::{Error, Meta, Result, SinkContext, TableSchema};

pub(super) use self::{claim::Occupancy, startup::Healed};
use self::{
    converge::{Cause, Goal},
    shards::Membership,
};
use super::{
    Destination, Found, Location, Prepared, Profile, Record, owner::Owner, places::place,
    record::Rebuild, sink::Settings,
};
use crate::shared::version_origin;

const RELOAD: &str =
    "drop the mirror, start again, and run `cdc snapshot` for the table where it is captured";

pub(super) struct Catalog<D> {
    store: D,
    profile: Profile,
    settings: Settings,
    cx: SinkContext,
    /// The tables whose snapshot this run has asked for or seen start, and has no rows of yet.
    awaited: HashSet<String>,
    /// Those that it has asked for and not seen start. A rename may overtake such a request.
    unstarted: HashSet<String>,
    /// The first version that this run has stored in a record.
    run: Option<u64>,
    memberships: HashMap<Location, Membership>,
    /// The shared mirrors in which a column has got another type, which their other tables' writers lack.
    pub(super) retyped: Vec<Location>,
}

/// A mirror that is ready for rows.
pub(super) struct Ready {
    pub(super) mirror: Prepared,
    /// It has no rows of lower versions than this.
    pub(super) oldest_version: u64,
}

impl<D: Destination> Catalog<D> {
    pub(super) fn new(store: D, settings: Settings, cx: SinkContext) -> Self {
        Self {
            profile: store.profile(),
            store,
            settings,
            cx,
            awaited: HashSet::new(),
            unstarted: HashSet::new(),
            run: None,
            memberships: HashMap::new(),
            retyped: Vec::new(),
        }
    }

    /// Whether other processes may write to the same mirrors. None of them can then have a table
    /// read again, so columns are matched by name.
    pub(super) fn is_shared(&self) -> bool {
        !self.cx.can_snapshot()
    }

    /// It can come before a schema change that replays, so its schema is not to be acted on.
    pub(super) async fn start_snapshot(&mut self, meta: Meta<'_>) -> Result<()> {
        self.unstarted.remove(meta.table());
        self.awaited.insert(meta.table().into());
        let Some(mirror) = self.written(meta.schema()).await? else { return Ok(()) };
        if !self.cx.repeats_versions() {
            self.outrank_record(&mirror.record, meta.version())?;
            self.outrank_rows(&mirror, meta.version()).await?;
        }
        self.store.expect_sweep(&mirror, meta.version()).await
    }

    /// Has a table read again, now and then.
    pub(super) async fn outdate(&mut self, table: &TableSchema) -> Result<()> {
        self.cx.snapshot_soon(table).await.map(|()| self.note_outdated(table))
    }

    /// For a table whose snapshot has been asked for.
    pub(super) fn note_outdated(&mut self, table: &TableSchema) {
        self.unstarted.insert(table.full_name().into());
    }

    /// Whether its mirror is known to be wrong, until a snapshot that has yet to start.
    pub(super) fn is_outdated(&self, table: &TableSchema) -> bool {
        self.unstarted.contains(table.full_name())
    }

    /// The mirror that takes the table's rows, as it is.
    pub(super) async fn written(&self, table: &Arc<TableSchema>) -> Result<Option<Prepared>> {
        if let Some(shard) = self.shard(&self.store, table)? {
            return self.written_shard(&shard).await;
        }
        let location = place(&self.store, table).await?;
        let found =
            self.find(&location).await?.filter(|found| self.occupancy(found).mirrors(table));
        Ok(match found.and_then(|found| found.record) {
            Some(record) if record.is_serving() => {
                let shadow = self.find_shadow(&location).await?.and_then(|found| found.record);
                shadow.map(|record| prepared(location.shadow(), table, record))
            }
            record => record.map(|record| prepared(location, table, record)),
        })
    }

    /// Makes or alters the mirror of a table whose rows have begun to come. `unfit` are the columns
    /// that need room for values that do not fit.
    pub(super) async fn prepare(&mut self, meta: Meta<'_>, unfit: &[usize]) -> Result<Ready> {
        let (table, version) = (meta.schema(), meta.version());
        let is_being_read = self.awaited.remove(table.full_name());
        if let Some(shard) = self.shard(&self.store.clone(), table)? {
            if version_origin(None, meta)?.is_some() {
                let problem = "another tool's messages cannot share a mirror";
                return Err(Error::fatal(problem).with_hint("remove `origin_column`"));
            }
            let mirror = self.join(&shard, version, unfit, (is_being_read, false)).await?;
            self.awaited.remove(table.full_name());
            return Ok(Ready { mirror, oldest_version: 0 });
        }
        let location = place(&self.store, table).await?;
        let found = self.claim(&location, table, version, false).await?;
        let stored = found.as_ref().and_then(|found| found.record.as_ref());
        if let Some(record) = stored.filter(|record| self.is_ahead(record, version)) {
            return self.accept_old_rows(&location).map(|()| Ready {
                mirror: prepared(location, table, record.clone()),
                oldest_version: 0,
            });
        }
        if stored.is_none() && !is_being_read && self.cx.takes_snapshots() {
            self.request(table).await?;
        }
        let origin = version_origin(stored.and_then(|record| record.origin.as_deref()), meta)?;
        let is_new = found.is_none() && !self.is_shared();
        let cause = Cause::Rows { origin, unfit };
        let mut mirror = self.converge(&Goal { table, version, cause }, &location, found).await?;
        // Rows come only after the schema change's checkpoint, so the request cannot be lost now.
        if std::mem::take(&mut mirror.record.owes_snapshot) {
            self.store.alter(&mirror, &[]).await?;
        }
        self.awaited.remove(table.full_name());
        Ok(Ready { mirror, oldest_version: if is_new { version } else { 0 } })
    }

    /// Whether a consumer group has started again, before a schema change that the mirror has had.
    fn is_ahead(&self, record: &Record, version: u64) -> bool {
        self.is_shared() && record.version > version
    }

    /// An old document only loses to the stored one. With columns, the old schema changes would be
    /// repeated on newer rows. A member that has only fallen out of its group gets over this by rejoining.
    fn accept_old_rows(&self, location: &Location) -> Result<()> {
        if self.profile.holds_documents {
            return Ok(());
        }
        Err(Error::transient(format!(
            "{location} has taken in a schema change that is later than these messages"
        ))
        .with_hint(
            "start the consumer group after that change, or drop the mirrors and read all again",
        ))
    }

    /// It comes before the DDL, so that nothing is dropped that the source cannot give again.
    async fn request(&mut self, table: &TableSchema) -> Result<()> {
        let location = self.store.locate(table)?;
        if self.is_shared() {
            let problem = format!("{location} needs its rows again, which this source cannot read");
            return Err(Error::fatal(problem).with_hint(RELOAD));
        }
        // The DDL may be refused again, and each snapshot would try it at once.
        match self.cx.is_paused(table) {
            true => self.cx.snapshot_soon(table).await?,
            false => self.cx.snapshot(table).await?,
        }
        self.awaited.insert(table.full_name().into());
        self.note_outdated(table);
        Ok(())
    }

    async fn find(&self, location: &Location) -> Result<Option<Found>> {
        let found = self.store.find(location).await?;
        let writer = Owner::of_sink(&self.cx);
        if let Some(record) = found.as_ref().and_then(|it| it.record.as_ref()) {
            let member = record.shards.as_ref().and_then(|it| it.member(&writer));
            member.map_or(&record.owner, |it| &it.owner).await_source(&writer)?;
        }
        Ok(found)
    }

    async fn save(&self, at: &Location, table: &Arc<TableSchema>, record: Record) -> Result<()> {
        self.store.alter(&prepared(at.clone(), table, record), &[]).await
    }

    fn occupancy<'a>(&self, found: &'a Found) -> Occupancy<'a> {
        Occupancy { found, writer: Owner::of_sink(&self.cx) }
    }
}

pub(super) fn prepared(location: Location, table: &Arc<TableSchema>, record: Record) -> Prepared {
    Prepared { location, table: table.clone(), record, change_version: None, origin: None }
}

impl Ready {
    /// The version since which it has had every change, if it is a shadow.
    pub(super) fn shadow_since(&self) -> Option<u64> {
        match self.mirror.record.rebuild {
            Some(Rebuild::Shadow { since }) => Some(since),
            _ => None,
        }
    }
}
