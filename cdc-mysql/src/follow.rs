//! Feeds the decoder from the dump, and decides when to send a batch.

use cdc_core::{Batch, Position, Result, SourceContext};

use crate::{
    binlog::{Dump, Event, Query, Start, TableMap, kind},
    continuity,
    cursor::FORMAT,
    decoder::{Decoder, Held, Step},
    prepared,
    schema::{Revision, Tracker},
    server::Head,
};

pub(crate) struct Follower<'a> {
    cx: &'a SourceContext,
    tracker: Tracker<'a>,
    decoder: Decoder,
    /// The last position that was sent.
    position: Option<Position>,
    /// Part of the transaction under way has been sent.
    sent_part: bool,
}

impl<'a> Follower<'a> {
    pub(crate) fn new(cx: &'a SourceContext, tracker: Tracker<'a>, decoder: Decoder) -> Self {
        Self { cx, tracker, decoder, position: cx.resume_from().cloned(), sent_part: false }
    }

    pub(crate) async fn run(mut self, mut dump: Dump, finish: Option<Head>) -> Result<()> {
        self.advance().await?;
        let outcome = self.follow(&mut dump, finish).await;
        // Whole transactions are delivered even if the next one cannot be.
        if !(self.sent_part && self.decoder.in_transaction()) {
            self.decoder.builder.rollback();
            self.advance().await?;
        }
        outcome
    }

    async fn follow(&mut self, dump: &mut Dump, finish: Option<Head>) -> Result<()> {
        let batch_bytes = self.cx.batch_bytes();
        // Other servers log the rows of a transaction that is rolled back, if it used a temporary table.
        let logs_rollbacks = !self.tracker.settings.is_mysql_8_or_later();
        loop {
            // A batch ends with a transaction where it can, so that a checkpoint can follow it.
            let between_transactions = !self.decoder.in_transaction();
            if between_transactions {
                if finish.as_ref().is_some_and(|head| head.is_reached(&self.decoder.cursor)) {
                    return Ok(());
                }
                if self.sent_part || self.decoder.builder.bytes() >= batch_bytes / 2 {
                    self.advance().await?;
                }
            } else if self.decoder.builder.bytes() >= batch_bytes
                && !(logs_rollbacks && self.decoder.await_outcome()?)
            {
                self.send_part().await?;
            }

            let Some(event) = dump.buffered()? else {
                let arrived = dump.packets().try_receive()?;
                // With nothing captured, the position should move even while the log is busy.
                if between_transactions && (!arrived || self.decoder.builder.bytes() == 0) {
                    self.advance().await?;
                }
                if !arrived {
                    self.tracker.line.close().await;
                    dump.packets().receive().await?;
                }
                continue;
            };
            let outcome = match self.decoder.event(&event) {
                Ok(Step::Done) => continue,
                Ok(step) => self.consult(&event, step).await,
                Err(error) => Err(error),
            };
            outcome.map_err(|error| error.context(format_args!("at {}", event.end)))?;
        }
    }

    async fn consult(&mut self, event: &Event<'_>, step: Step<'_>) -> Result<()> {
        match step {
            Step::Done => Ok(()),
            Step::NewFile => {
                let cursor = &self.decoder.cursor;
                if !cursor.at.file.is_empty() && cursor.at.file != event.end.file {
                    continuity::confirm_file(
                        &mut self.tracker.line,
                        &self.tracker.settings,
                        cursor,
                    )
                    .await?;
                }
                self.decoder.enter_file(event)
            }
            Step::NewTable(map) => self.map_table(event, &map).await,
            Step::Statement(query) => self.statement(event, &query).await,
            Step::Release(held) => self.release(event, &held).await,
            Step::Unprepared(xid) => {
                let held =
                    prepared::find(&mut self.tracker.line, &xid, event, &mut self.decoder.prepared)
                        .await?;
                self.release(event, &held).await
            }
        }
    }

    async fn map_table(&mut self, event: &Event<'_>, map: &TableMap<'_>) -> Result<()> {
        let name = self.tracker.name_of(map);
        self.decoder.reach_table(&name)?;
        let Some(layout) = self.tracker.layout(map).await? else {
            return self.decoder.map_table(event, map.id, None);
        };
        if let Some(revision) = self.tracker.correction(&name, &layout, event.end).await? {
            if revision.has_schema_change() {
                self.decoder.split_rows(Some(&name))?;
            }
            self.revise(event, revision, false).await?;
        }
        let plan = self.tracker.plan(&name, &layout).await?;
        self.decoder.map_table(event, map.id, plan)
    }

    async fn statement(&mut self, event: &Event<'_>, query: &Query<'_>) -> Result<()> {
        let is_explicit = self.decoder.is_explicit();
        let revision = self.tracker.revision(query, is_explicit, event.end).await?;
        if revision.changes_tables() {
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
        self.decoder.notify(event, self.tracker.apply(revision))?;
        if commits {
            self.decoder.commit(event)?;
        } else if is_barrier {
            self.decoder.split_notices()?;
        }
        if is_barrier { self.advance().await } else { Ok(()) }
    }

    /// Delivers held rows as part of the transaction that `commit` ends.
    async fn release(&mut self, commit: &Event<'_>, held: &Held) -> Result<()> {
        if let Some(copies) = &held.copies {
            for copy in copies.iter().filter(|copy| held.keeps(copy.number)) {
                self.deliver(&Event {
                    kind: copy.kind,
                    offset: copy.offset,
                    body: &copy.body,
                    ..*commit
                })
                .await?;
            }
        } else {
            let (mut dump, mut number) =
                (Dump::open(&self.tracker.line.options, Start::At(&held.start), None).await?, 0);
            while number < held.end() {
                let event = dump.next().await?;
                let is_rows = kind::is_rows(event.kind);
                if (is_rows || event.kind == kind::TABLE_MAP) && held.keeps(number) {
                    self.deliver(&Event { end: commit.end, ..event }).await?;
                }
                number += u64::from(is_rows);
            }
        }
        self.decoder.commit(commit)
    }

    async fn deliver(&mut self, event: &Event<'_>) -> Result<()> {
        if self.decoder.builder.bytes() >= self.cx.batch_bytes() {
            self.send_part().await?;
        }
        match self.decoder.event(event)? {
            Step::NewTable(map) => self.map_table(event, &map).await,
            _ => Ok(()),
        }
    }

    async fn send_part(&mut self) -> Result<()> {
        let Some(part) = self.decoder.take_part()? else { return Ok(()) };
        self.sent_part = true;
        self.cx.send(part).await
    }

    /// Sends what has been built, which must end at the decoder's cursor.
    async fn advance(&mut self) -> Result<()> {
        let (cursor, summary) =
            (FORMAT.write(&self.decoder.cursor)?, self.decoder.cursor.to_string());
        let position = match (self.tracker.catalog.take_changed()?, &self.position) {
            (None, Some(last)) => last.moved_to(&cursor, &summary),
            (schemas, _) => Position::new(&cursor, &summary, schemas.unwrap_or_default()),
        };
        let batch = match self.decoder.builder.bytes() {
            0 => Batch::default(),
            _ => self.decoder.builder.finish(),
        };
        (self.position, self.sent_part) = (Some(position.clone()), false);
        self.cx.advance(batch, position).await
    }
}
