//! Feeds the decoder from the dump, and decides when to send a batch.

use std::time::{Duration, Instant};

use cdc_core::{
    Batch, Error, ErrorKind, Position, Result, SourceContext,
    source::{Batcher, Reread},
};

use crate::{
    binlog::{Dump, Event, Query, Start, TableMap, kind},
    check, continuity,
    cursor::FORMAT,
    decoder::{Decoder, PendingRows, SKIP_IT, Step},
    prepared,
    schema::{Notice, Revision, Tracker},
    server::Head,
};

/// A comparison of definitions is followed by a pause at least so many times as long as it took.
const COMPARISON_PAUSE: u32 = 100;

pub(crate) struct Follower<'a> {
    cx: &'a SourceContext,
    tracker: Tracker<'a>,
    decoder: Decoder,
    batcher: Batcher<'a>,
    /// The offset at which the stream was last idle, and when its file was last confirmed.
    idle: (u64, Instant),
    /// When the definitions were last compared with the server's, and how long until the next time.
    compared: (Instant, Duration),
}

impl<'a> Follower<'a> {
    pub(crate) fn new(cx: &'a SourceContext, tracker: Tracker<'a>, decoder: Decoder) -> Self {
        // A first run has just read them.
        let pause =
            cx.resume_from().map_or(tracker.client.options.read_timeout, |_| Duration::ZERO);
        Self {
            cx,
            compared: (Instant::now(), pause),
            tracker,
            decoder,
            batcher: Batcher::new(cx),
            idle: (0, Instant::now()),
        }
    }

    pub(crate) async fn run(mut self, mut dump: Dump, finish: Option<Head>) -> Result<()> {
        self.advance().await?;
        self.correct_definitions().await?;
        let outcome = self.follow(&mut dump, finish).await;
        // Whole transactions are delivered even if the next one cannot be.
        if !(self.batcher.has_sent_part() && self.decoder.in_transaction()) {
            self.decoder.builder.rollback();
            self.advance().await?;
        }
        outcome
    }

    async fn follow(&mut self, dump: &mut Dump, mut finish: Option<Head>) -> Result<()> {
        loop {
            let between_transactions = !self.decoder.in_transaction();
            if between_transactions {
                if self.tracker.has_missed_cascades() {
                    self.notify_missed_cascades().await?;
                }
                let is_finished =
                    finish.as_ref().is_some_and(|head| head.is_reached(&self.decoder.cursor));
                if is_finished || self.tracker.has_suspects() {
                    self.check_definitions().await?;
                }
                if is_finished && !self.tracker.has_suspects() {
                    finish = None;
                    self.advance().await?;
                    self.cx.caught_up().await?;
                }
                if self.batcher.is_due(&self.decoder.builder) {
                    self.advance().await?;
                }
            } else if self.batcher.is_full(&self.decoder.builder) && !self.await_outcome()? {
                self.send_part().await?;
            }

            let Some(event) = dump.buffered()? else {
                let arrived = dump.packets().try_receive()?;
                // With nothing captured, the position should move even while the log is busy.
                if between_transactions && (!arrived || self.decoder.builder.bytes() == 0) {
                    self.advance().await?;
                }
                if !arrived {
                    // A run that ends compares them once it has caught up.
                    if between_transactions && finish.is_none() {
                        self.check_definitions().await?;
                    }
                    self.confirm_file_if_idle().await?;
                    self.tracker.client.close().await;
                    dump.packets().receive().await?;
                }
                continue;
            };
            let outcome = match self.decoder.event(&event) {
                Ok(Step::Done) => continue,
                Ok(step) => self.handle_step(&event, step).await,
                Err(error) => Err(error),
            };
            outcome.map_err(|error| error.context(format_args!("at {}", event.end)))?;
        }
    }

    /// Looks for changes that are not in the log, if that is due. Call it between transactions.
    async fn check_definitions(&mut self) -> Result<()> {
        let is_due = self.compared.0.elapsed() >= self.compared.1;
        let has_work = is_due || self.tracker.has_unknown_partitions;
        if has_work && !self.tracker.has_suspects() && !self.tracker.selection.is_observer {
            let outcome = match is_due {
                true => self.compare_with_server().await,
                false => self.tracker.learn_partitions().await,
            };
            match outcome {
                // The binlog connection is unaffected, and this check runs again later.
                Err(error) if error.kind() == ErrorKind::Transient => {
                    self.tracker.has_unknown_partitions = false;
                    self.tracker.client.discard_connection()
                }
                outcome => outcome?,
            }
        }
        if self.tracker.confirm_suspects(&self.decoder.cursor) {
            self.advance().await?;
            self.correct_definitions().await?;
        }
        Ok(())
    }

    async fn compare_with_server(&mut self) -> Result<()> {
        let started = Instant::now();
        let checks = async {
            self.require_logged_replication().await?;
            self.tracker.compare_definitions().await
        };
        let (outcome, pause) = (checks.await, started.elapsed() * COMPARISON_PAUSE);
        self.compared = (Instant::now(), pause.max(self.tracker.client.options.read_timeout));
        outcome
    }

    /// A server can become a replica while it is being read.
    async fn require_logged_replication(&mut self) -> Result<()> {
        let Tracker { client, settings, .. } = &mut self.tracker;
        if check::unlogged_updates_setting(settings).is_none() {
            return Ok(());
        }
        match check::unlogged_replication(client.connection().await?, settings).await? {
            Some(it) if it.is_error() => Err(Error::fatal(it.problem().to_string())
                .with_hint(format!("{} Then run `cdc snapshot`", it.fix()))),
            _ => Ok(()),
        }
    }

    async fn correct_definitions(&mut self) -> Result<()> {
        let Some((id, changes)) = self.tracker.correct(&self.decoder.cursor)? else {
            return Ok(());
        };
        if changes.is_empty() {
            return Ok(());
        }
        self.decoder.forget_tables();
        self.decoder.notify_unlogged(&id, changes.into_iter().map(Notice::Schema))?;
        self.advance_past_schema_change().await
    }

    /// They follow the statement in a batch of their own, since its batch may be withheld.
    async fn notify_missed_cascades(&mut self) -> Result<()> {
        let id =
            format!("keys-{:08x}", crc32fast::hash(self.decoder.cursor.to_string().as_bytes()));
        let tables = self.tracker.take_missed_cascades()?;
        self.decoder.notify_unlogged(&id, tables.into_iter().map(Notice::MissedCascade))?;
        self.advance().await
    }

    async fn confirm_file_if_idle(&mut self) -> Result<()> {
        let (Tracker { client, settings, .. }, cursor) = (&mut self.tracker, &self.decoder.cursor);
        let (offset, since) = std::mem::replace(&mut self.idle, (cursor.at.offset, Instant::now()));
        if offset != cursor.at.offset || cursor.at.file.is_empty() {
            return Ok(());
        }
        if since.elapsed() < client.options.read_timeout {
            self.idle.1 = since;
            return Ok(());
        }
        match continuity::confirm_file(client, settings, cursor).await {
            // The binlog connection is unaffected, and this check runs again later.
            Err(error) if error.kind() == ErrorKind::Transient => Ok(()),
            outcome => outcome,
        }
    }

    /// Call it before sending part of a transaction. Returns whether that must wait for the commit.
    fn await_outcome(&mut self) -> Result<bool> {
        // Other servers log a transaction that is rolled back, if it used a temporary table.
        Ok(!self.tracker.settings.is_mysql_8_or_later() && self.decoder.await_outcome()?)
    }

    async fn handle_step(&mut self, event: &Event<'_>, step: Step<'_>) -> Result<()> {
        match step {
            Step::Done => Ok(()),
            Step::NewFile => {
                let cursor = &self.decoder.cursor;
                if !cursor.at.file.is_empty() && cursor.at.file != event.end.file {
                    continuity::confirm_file(
                        &mut self.tracker.client,
                        &self.tracker.settings,
                        cursor,
                    )
                    .await?;
                }
                self.decoder.enter_file(event)
            }
            Step::NewTable(map) => self.map_table(event, &map, false).await,
            Step::Statement(query) => self.statement(event, &query).await,
            Step::Release(pending) => self.release(event, &pending).await,
            Step::Unprepared(xid) => {
                let pending =
                    prepared::find(&mut self.tracker, &xid, event, &mut self.decoder.prepared)
                        .await?;
                self.release(event, &pending).await
            }
        }
    }

    async fn map_table(
        &mut self,
        event: &Event<'_>,
        map: &TableMap<'_>,
        has_committed: bool,
    ) -> Result<()> {
        let (name, layout) = (self.tracker.name_of(map), self.tracker.layout(map).await?);
        if !has_committed && layout.as_ref().is_some_and(|it| !self.tracker.agrees(&name, it)) {
            self.await_outcome()?;
        }
        if !self.decoder.is_holding() {
            self.decoder.reach_table(&name)?;
        } else if layout.is_some()
            || self.decoder.was_split_at(&name)
            || self.tracker.is_parent(&name)
        {
            return self.decoder.defer_table(event, map.id);
        }
        let Some(layout) = layout else {
            return self.decoder.map_table(event, map.id, None, self.tracker.cascades(map)?);
        };
        if let Some(revision) = self.tracker.correction(&name, &layout, event.end).await? {
            if revision.has_schema_change() {
                self.decoder.split_rows(Some(&name))?;
            }
            self.decoder.forget_cascades();
            self.revise(event, revision, false).await?;
        }
        let row_decoder = self.tracker.row_decoder(&name, &layout).await?;
        self.decoder.map_table(event, map.id, row_decoder, self.tracker.cascades(map)?)
    }

    async fn statement(&mut self, event: &Event<'_>, query: &Query<'_>) -> Result<()> {
        let is_explicit = self.decoder.is_explicit();
        // A read that follows the prepare of an XA transaction does not see its rows.
        let can_read_again = self.cx.takes_snapshots() && !self.decoder.is_xa();
        let revision = self.tracker.revision(query, is_explicit, can_read_again, event.end).await?;
        for pending in self.decoder.prepared.values_mut() {
            pending.redefined.extend(revision.redefined.iter().cloned());
        }
        if revision.changes_tables() || revision.changes_foreign_keys() {
            self.decoder.forget_tables();
        }
        if revision.has_schema_change() {
            self.decoder.split_rows(None)?;
        }
        self.revise(event, revision, !is_explicit).await
    }

    /// A schema change gets a batch of its own, between two positions.
    async fn revise(&mut self, event: &Event<'_>, revision: Revision, commits: bool) -> Result<()> {
        let is_barrier = revision.has_schema_change();
        if is_barrier {
            self.advance().await?;
        }
        for table in revision.stale.iter().filter(|_| !self.tracker.selection.is_observer) {
            self.cx.reread(table, Reread::Table);
        }
        self.decoder.notify(event, self.tracker.apply(revision))?;
        if commits {
            self.decoder.commit(event)?;
        } else if is_barrier {
            self.decoder.split_notices()?;
        }
        if is_barrier { self.advance_past_schema_change().await } else { Ok(()) }
    }

    async fn advance_past_schema_change(&mut self) -> Result<()> {
        let (batch, position) = self.take()?;
        match self.tracker.selection.ddl {
            true => self.cx.advance(batch, position).await,
            false => self.cx.advance_silently(batch, position).await,
        }
    }

    /// Delivers pending rows as part of the transaction that `commit` ends.
    async fn release(&mut self, commit: &Event<'_>, pending: &PendingRows) -> Result<()> {
        if let Some(copies) = &pending.copies {
            for copy in copies.iter().filter(|copy| pending.keeps(copy.number)) {
                self.deliver(
                    &Event { kind: copy.kind, offset: copy.offset, body: &copy.body, ..*commit },
                    pending,
                )
                .await?;
            }
        } else {
            let (mut dump, mut number) =
                (Dump::open(&self.tracker.client.options, Start::At(&pending.start)).await?, 0);
            while number < pending.end() {
                let event = dump.next().await?;
                let is_rows = kind::is_rows(event.kind);
                if (is_rows || event.kind == kind::TABLE_MAP) && pending.keeps(number) {
                    self.deliver(&Event { end: commit.end, ..event }, pending).await?;
                }
                number += u64::from(is_rows);
            }
        }
        self.decoder.commit(commit)
    }

    async fn deliver(&mut self, event: &Event<'_>, pending: &PendingRows) -> Result<()> {
        if event.kind == kind::TABLE_MAP && !pending.redefined.is_empty() {
            let name = self.tracker.name_of(&TableMap::parse(event.body)?);
            if pending.redefined.contains(&name)
                && self.tracker.filter.matches(&name.database, &name.table)
            {
                let problem = format!(
                    "{name} was redefined while an XA transaction that wrote to it was prepared"
                );
                return Err(Error::fatal(problem).with_hint(SKIP_IT));
            }
        }
        if self.batcher.is_full(&self.decoder.builder) {
            self.send_part().await?;
        }
        match self.decoder.event(event)? {
            Step::NewTable(map) => self.map_table(event, &map, true).await,
            _ => Ok(()),
        }
    }

    async fn send_part(&mut self) -> Result<()> {
        let part = self.decoder.take_part()?;
        self.batcher.send_part(part).await
    }

    /// Sends what has been built, which must end at the decoder's cursor.
    async fn advance(&mut self) -> Result<()> {
        let (batch, position) = self.take()?;
        self.cx.advance(batch, position).await
    }

    fn take(&mut self) -> Result<(Batch, Position)> {
        let (cursor, summary) =
            (FORMAT.write(&self.decoder.cursor)?, self.decoder.cursor.to_string());
        let schemas = self.tracker.catalog.take_changed()?;
        Ok(self.batcher.finish(&mut self.decoder.builder, &cursor, &summary, schemas))
    }
}
