//! Feeds the decoder from the link, and decides when to send a batch.

use cdc_core::{Batch, Position, Result, SourceContext};

use crate::{
    cursor::{FORMAT, Lsn},
    decoder::{Decoder, Step},
    link::{Link, unix_micros},
    schema::{Redefinition, Tracker},
    tables::Tables,
};

/// A transaction that is sent this long after its commit is part of a backlog.
const BEHIND_MICROS: i64 = 100_000;

pub(crate) struct Follower<'a> {
    cx: &'a SourceContext,
    decoder: Decoder,
    tracker: Tracker<'a>,
    tables: &'a Tables,
    /// The last position that was sent.
    position: Option<Position>,
    /// Part of the transaction under way has been sent.
    sent_part: bool,
}

impl<'a> Follower<'a> {
    pub(crate) fn new(
        cx: &'a SourceContext,
        decoder: Decoder,
        tracker: Tracker<'a>,
        tables: &'a Tables,
    ) -> Self {
        Self { cx, decoder, tracker, tables, position: cx.resume_from().cloned(), sent_part: false }
    }

    pub(crate) async fn run(mut self, mut link: Link, finish: Option<Lsn>) -> Result<()> {
        let due = self.decoder.cursor.due.take();
        self.revise(due.into_iter().collect()).await?;
        self.advance().await?;
        let outcome = self.follow(&mut link, finish).await;
        // Whole transactions are delivered even if the next one cannot be.
        if !(self.sent_part && self.decoder.transaction().is_some()) {
            self.decoder.builder.rollback();
            self.advance().await?;
        }
        outcome
    }

    async fn follow(&mut self, link: &mut Link, mut finish: Option<Lsn>) -> Result<()> {
        let batch_bytes = self.cx.batch_bytes();
        let mut is_behind = false;
        loop {
            // A batch ends with a transaction where it can, so that a checkpoint can follow it.
            let transaction = self.decoder.transaction().copied();
            if let Some(begin) = transaction {
                is_behind = self.sent_part || begin.delay_micros > BEHIND_MICROS;
                if self.decoder.builder.bytes() >= batch_bytes {
                    self.sent_part = true;
                    self.cx.send(self.decoder.builder.finish()).await?;
                }
            } else {
                if self.sent_part || self.decoder.builder.bytes() >= batch_bytes / 2 {
                    self.advance().await?;
                }
                while let Some(changes) = self.tracker.notice(&mut self.decoder).await? {
                    self.revise(changes).await?;
                }
                if finish
                    .take_if(|it| *it <= self.decoder.cursor.lsn && self.tracker.is_settled())
                    .is_some()
                {
                    self.advance().await?;
                    self.cx.caught_up().await?;
                }
            }

            if !link.advance()? {
                let arrived = link.poll(is_behind).await?;
                // With nothing captured, the position should move even while the log is busy.
                if transaction.is_none() && (!arrived || self.decoder.builder.bytes() == 0) {
                    self.advance().await?;
                }
                if !arrived {
                    tokio::select! {
                        received = link.wait() => received?,
                        () = self.tracker.surveyed() => {}
                    }
                }
                continue;
            }
            loop {
                match self.decoder.message(link.current())? {
                    Step::Done => break,
                    step => self.consult(step).await?,
                }
            }
        }
    }

    async fn consult(&mut self, step: Step) -> Result<()> {
        let (oid, changes) = match step {
            Step::Done => return Ok(()),
            Step::Describe(oid) => (oid, self.tracker.describe(oid, &self.decoder).await?),
            Step::Widen(oid, column, misfit) => {
                (oid, self.tracker.widen(oid, column, misfit).await?)
            }
        };
        self.revise(changes).await?;
        self.decoder.relations.plan(oid, self.tracker.catalog.get(oid))
    }

    /// Each change to the catalog gets a batch of its own, between two positions.
    async fn revise(&mut self, changes: Vec<Redefinition>) -> Result<()> {
        for (oid, new) in changes {
            if self.tracker.catalog.differs(oid, new.as_ref()) {
                // One that cannot be delivered must not be stored as due.
                new.iter().try_for_each(|new| new.table.schema().map(drop))?;
                self.decoder.split()?;
                self.decoder.cursor.due = Some((oid, new.clone()));
                self.advance().await?;
                self.decoder.cursor.due = None;
            }
            if let Some(revision) = self.tracker.catalog.define(oid, new)? {
                self.decoder.revise(revision, unix_micros())?;
                self.advance().await?;
            }
        }
        Ok(())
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
        self.tables.note_sent(&mut self.decoder.xids);
        self.cx.advance(batch, position).await
    }
}
