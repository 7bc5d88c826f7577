//! From a connection to a running stream.

use std::{convert::Infallible, sync::PoisonError};

use cdc_core::{Error, Result, SourceContext};
use regex::RegexSet;
use tokio::{sync::Mutex, task::AbortHandle};

use crate::{
    check,
    client::{Connection, SessionKind, Target, code, error_code, into_transient, not_the_primary},
    cursor::{Cursor, FORMAT, Lsn},
    decoder::{Decoder, UNANNOUNCED},
    follow::Follower,
    names::{Names, Origin},
    publication,
    replication::ReplicationStream,
    schema::{Catalog, CurrentTables, Tracker},
    selection::{Selection, UnloggedPolicy},
    server::{self, Server},
    slot::{self, Slot, TimelineHistory},
    survey::Survey,
    tables::Tables,
    values::InvalidText,
    watch::Watcher,
};

pub(crate) struct SourceRun<'a> {
    pub(crate) cx: &'a SourceContext,
    pub(crate) server: Server,
    pub(crate) names: &'a Names,
    pub(crate) selection: Selection,
    pub(crate) tables: &'a Tables,
    pub(crate) invalid_text: InvalidText,
    /// The prefixes of the logical messages to deliver.
    pub(crate) messages: RegexSet,
}

/// During a failover, the primary's address can lead to a standby for a while.
pub(crate) fn require_same_role(server: &Server, saved: Option<&Cursor>) -> Result<()> {
    let was_on_primary = saved.is_some_and(|cursor| !cursor.is_on_standby);
    match server.is_standby && was_on_primary && server.options.target == Target::Any {
        true => Err(not_the_primary()),
        false => Ok(()),
    }
}

/// Whether this is how Postgres 14 fails when it still treats a detached table as a partition.
fn is_stale_partition_error(error: &Error) -> bool {
    error_code(error) == Some(code::TYPE_MISMATCH) || error.to_string().contains(UNANNOUNCED)
}

impl SourceRun<'_> {
    pub(crate) async fn start(&self, mut connection: Connection) -> Result<()> {
        let Self { cx, server, names, selection, tables, .. } = self;
        let options = &server.options;
        let saved = self.saved_cursor()?;
        require_same_role(server, saved.as_ref())?;
        let is_first = saved.is_none();
        let survey = Survey::read(&mut connection, &names.publications, &selection.filter).await?;
        check::require(
            &check::setup(&mut connection, options, names, selection, &survey, is_first).await?,
        )?;
        if cx.may_evict() {
            slot::evict(&mut connection, &names.slot).await?;
        }
        let mut replication = server.connect(SessionKind::Replication).await?;
        publication::claim(&mut replication, names, options.read_timeout).await?;
        let history = TimelineHistory::read(&mut replication, saved.as_ref()).await?;
        // A restored copy has the same system id, so the address counts too.
        cx.identify(&format!("Postgres at {} (system {})", options.place(), history.system));

        tables.read_from(server, &names.publications, &self.invalid_text);
        let mut watcher = Watcher::new(cx, names, selection, tables);
        let (cursor, catalog, observed) = match saved.zip(cx.resume_from()) {
            Some((mut cursor, position)) => {
                history.check_continuity(&cursor)?;
                let catalog = self.resume(&mut connection, &mut cursor, position.schemas()).await?;
                (cursor, catalog, watcher.resume(&mut connection, survey).await?)
            }
            None => {
                let (lsn, catalog) =
                    self.begin(&mut connection, &mut replication, &mut watcher).await?;
                let cursor = Cursor::at(history.system.clone(), 0, String::new(), lsn);
                (Cursor { is_on_standby: server.is_standby, ..cursor }, catalog, Vec::new())
            }
        };
        let cursor = Cursor { timeline: history.timeline, slot: names.slot.clone(), ..cursor };
        let finish = match cx.until_caught_up() {
            true => Some(server::head(&mut connection).await?),
            false => None,
        };

        let stream = self.open_stream(replication, &mut connection, &cursor).await?;
        let abort_handle = std::sync::Mutex::new(stream.abort_handle());
        let outcome = async {
            watcher.measure(&mut connection).await?;
            let connection = Mutex::new(connection);
            let surveyed = watcher.versions.subscribe();
            let tracker = Tracker::new(
                catalog,
                &connection,
                &names.publications,
                selection,
                cx.warnings(),
                surveyed,
                observed,
            );
            let mut decoder =
                Decoder::new(cursor, options.database.clone(), self.invalid_text.clone());
            decoder.can_reread = selection.unlogged == UnloggedPolicy::Poll;
            decoder.messages = self.messages.clone();
            let follower = Follower::new(cx, decoder, tracker, tables);
            tokio::select! {
                biased;
                Err(error) = watcher.run(server, &connection) => Err(error),
                Err(error) = self.follow(follower, (stream, &abort_handle), &connection, finish) => Err(error),
            }
        };
        outcome
            .await
            .inspect_err(|_| abort_handle.lock().unwrap_or_else(PoisonError::into_inner).abort())
    }

    async fn open_stream(
        &self,
        replication: Connection,
        other: &mut Connection,
        cursor: &Cursor,
    ) -> Result<ReplicationStream> {
        let Self { cx, server, names, .. } = self;
        let stream = ReplicationStream::open(
            replication,
            cursor,
            &names.publications,
            !self.messages.is_empty(),
            cx.durable(),
            server.options.read_timeout,
        )
        .await?;
        // Only now can nothing else move the slot.
        let proof = async {
            slot::check_continuity(Slot::read(other, &names.slot).await?.as_ref(), names, cursor)
        };
        proof.await.inspect_err(|_| stream.abort_handle().abort())?;
        Ok(stream)
    }

    /// Follows the log, and reconnects when the follower asks. `abort_handle` always aborts the current
    /// stream.
    async fn follow(
        &self,
        mut follower: Follower<'_>,
        (mut stream, abort_handle): (ReplicationStream, &std::sync::Mutex<AbortHandle>),
        shared: &Mutex<Connection>,
        mut finish: Option<Lsn>,
    ) -> Result<Infallible> {
        let Self { server, names, .. } = self;
        follower.start().await?;
        loop {
            let old = stream.abort_handle();
            let opened_at = follower.cursor().lsn;
            match follower.run(stream, &mut finish).await {
                Err(error)
                    if follower.cursor().lsn > opened_at && is_stale_partition_error(&error) =>
                {
                    return Err(into_transient(error));
                }
                Err(error) => return Err(error),
                Ok(()) => old.abort(),
            }
            if matches!(names.slot_origin, Origin::Temporary(_)) {
                return Err(Error::fatal(
                    "a table with rows was attached or detached, which Postgres 14 notices only on a new connection",
                )
                .with_hint("start again, or give the pipeline an offset store, with which it reconnects"));
            }
            let mut connection = shared.lock().await;
            slot::until_free(&mut connection, &names.slot, server.options.read_timeout).await?;
            let mut replication = server.connect(SessionKind::Replication).await?;
            publication::claim(&mut replication, names, server.options.read_timeout).await?;
            stream = self.open_stream(replication, &mut connection, follower.cursor()).await?;
            *abort_handle.lock().unwrap_or_else(PoisonError::into_inner) = stream.abort_handle();
        }
    }

    fn saved_cursor(&self) -> Result<Option<Cursor>> {
        let saved = self.cx.resume_from().map(|saved| FORMAT.read(saved.cursor())).transpose()?;
        if saved.is_none() && !self.cx.is_first_run() && self.names.slot_origin == Origin::Given {
            return Err(Error::fatal(format!(
                "slot {} has lost its place, and is not this pipeline's to replace",
                self.names.slot
            ))
            .with_hint(
                "create it again and run `cdc remove`, after which every table is re-snapshotted",
            ));
        }
        Ok(saved)
    }

    async fn resume(
        &self,
        connection: &mut Connection,
        cursor: &mut Cursor,
        schemas: &str,
    ) -> Result<Catalog> {
        let Self { names, selection: Selection { filter, patterns, .. }, .. } = self;
        let slot = Slot::read(connection, &names.slot).await?;
        slot::check_continuity(slot.as_ref(), names, cursor)?;
        cursor
            .due
            .take_if(|(oid, new)| new.as_ref().is_some_and(|new| !new.table.is_in(filter, *oid)));

        let mut catalog = Catalog::from_stored(schemas, filter)?;
        let age = slot.map_or(0, |slot| slot.age);
        catalog
            .set_filter(patterns, server::next_xid(connection).await?.saturating_add_signed(-age));
        let due =
            cursor.due.iter_mut().filter_map(|(oid, new)| Some((*oid, &mut new.as_mut()?.table)));
        CurrentTables::upgrade(connection, catalog.tables_mut().chain(due), &names.publications)
            .await?;
        Ok(catalog)
    }

    /// Creates what a first start needs, and returns where the log starts.
    async fn begin(
        &self,
        connection: &mut Connection,
        replication: &mut Connection,
        watcher: &mut Watcher<'_>,
    ) -> Result<(Lsn, Catalog)> {
        let names = self.names;
        let existing =
            Slot::read(connection, &names.slot).await?.as_ref().map(Slot::usable).transpose()?;
        if names.publication_origin != Origin::Given {
            publication::drop_when_closed(replication, &self.server, names).await?;
            publication::create(connection, names).await?;
        }
        let since = server::next_xid(connection).await?;
        watcher.begin(connection).await?;
        let versions = watcher.versions.borrow().clone();
        // An existing slot has a backlog, which today's definitions may not describe.
        let delivered =
            versions.iter().filter(|(_, version)| version.is_delivered && existing.is_none());
        let oids: Vec<_> = delivered.map(|(oid, _)| *oid).collect();
        // It is read before the slot is created, so that DDL in between is a change and not a surprise.
        let current = CurrentTables::load(connection, &oids, &names.publications).await?;
        let lsn = match existing {
            Some(lsn) => lsn,
            None => slot::create(replication, connection, names).await?,
        };
        let mut catalog = current.into_catalog(connection, &versions).await?;
        catalog.set_filter(&self.selection.patterns, since);
        Ok((lsn, catalog))
    }
}
