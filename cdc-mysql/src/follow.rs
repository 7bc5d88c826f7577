//! Feeds the decoder from the dump, and decides when to send a batch.

use cdc_core::{Batch, Position, Result, SourceContext, TableFilter};

use crate::{
    binlog::{Dump, Event},
    client::Options,
    continuity,
    cursor::{Cursor, FORMAT, FilePosition},
    decoder::{Decoder, Step},
    gtid::GtidSet,
    schema::{Catalog, Dictionary},
};

/// What had been committed when the source connected.
pub(crate) enum Finish {
    At(FilePosition),
    Including(GtidSet),
}

impl Finish {
    fn is_reached(&self, cursor: &Cursor) -> bool {
        match self {
            Self::At(head) => cursor.at >= *head,
            Self::Including(executed) => {
                cursor.gtids.as_ref().is_some_and(|gtids| gtids.contains_all(executed))
            }
        }
    }
}

pub(crate) struct Follower<'a> {
    pub(crate) cx: &'a SourceContext,
    pub(crate) options: &'a Options,
    pub(crate) filter: &'a TableFilter,
    pub(crate) dictionary: Dictionary,
    pub(crate) catalog: Catalog,
    pub(crate) decoder: Decoder,
    /// The last position that was sent.
    pub(crate) position: Option<Position>,
    /// Part of the transaction under way has been sent.
    pub(crate) sent_part: bool,
}

impl Follower<'_> {
    pub(crate) async fn run(mut self, mut dump: Dump, finish: Option<Finish>) -> Result<()> {
        // The server has accepted the request once it answers, with the name of the file.
        dump.next().await?;
        self.advance().await?;
        let outcome = self.follow(&mut dump, finish).await;
        // Whole transactions are delivered even if the next one cannot be.
        if !(self.sent_part && self.decoder.in_transaction()) {
            self.decoder.builder.rollback();
            self.advance().await?;
        }
        outcome
    }

    async fn follow(&mut self, dump: &mut Dump, finish: Option<Finish>) -> Result<()> {
        let batch_bytes = self.cx.batch_bytes();
        loop {
            // A batch ends with a transaction where it can, so that a checkpoint can follow it.
            let between_transactions = !self.decoder.in_transaction();
            if between_transactions {
                if finish.as_ref().is_some_and(|finish| finish.is_reached(&self.decoder.cursor)) {
                    return Ok(());
                }
                if self.sent_part || self.decoder.builder.bytes() >= batch_bytes / 2 {
                    self.advance().await?;
                }
            } else if self.decoder.builder.bytes() >= batch_bytes {
                self.sent_part = true;
                self.cx.send(self.decoder.builder.finish()).await?;
            }

            let Some(event) = dump.buffered()? else {
                let arrived = dump.packets().try_receive()?;
                // With nothing captured, the position should move even while the log is busy.
                if between_transactions && (!arrived || self.decoder.builder.bytes() == 0) {
                    self.advance().await?;
                }
                if !arrived {
                    dump.packets().receive().await?;
                }
                continue;
            };
            match self.decoder.event(&event) {
                Ok(Step::Done) => {}
                Ok(step) => self.consult(&event, step).await?,
                Err(error) => return Err(error.context(format_args!("at {}", event.end))),
            }
        }
    }

    async fn consult(&mut self, event: &Event<'_>, step: Step<'_>) -> Result<()> {
        match step {
            Step::Done => {}
            Step::NewFile => {
                let cursor = &self.decoder.cursor;
                if !cursor.at.file.is_empty() && cursor.at.file != event.end.file {
                    continuity::confirm_file(self.options, cursor).await?;
                }
                self.decoder.enter_file(event)?;
            }
            Step::NewTable(map) => {
                let plan = match self.filter.matches(&map.name.database, &map.name.table) {
                    true => Some(self.dictionary.plan(&mut self.catalog, &map, event.end).await?),
                    false => None,
                };
                self.decoder.map_table(event, &map, plan);
            }
            Step::Statement(query) => {
                let statement = self.dictionary.statement(&query).await?;
                // A schema change needs a batch of its own, between two positions.
                let alone = self.decoder.is_single_statement();
                if alone {
                    self.advance().await?;
                }
                let applied = self.decoder.statement(
                    event,
                    statement,
                    &mut self.catalog,
                    self.filter,
                    self.cx.warnings(),
                );
                applied.map_err(|error| error.context(format_args!("at {}", event.end)))?;
                if alone && !self.decoder.in_transaction() {
                    self.advance().await?;
                }
            }
        }
        Ok(())
    }

    /// Sends what has been built, which must end at the decoder's cursor.
    async fn advance(&mut self) -> Result<()> {
        let (cursor, summary) =
            (FORMAT.write(&self.decoder.cursor)?, self.decoder.cursor.to_string());
        let position = match (&self.position, self.catalog.take_changed()) {
            (Some(last), false) => last.moved_to(&cursor, &summary),
            _ => Position::new(&cursor, &summary, self.catalog.to_stored()?),
        };
        let batch = if self.decoder.builder.bytes() == 0 {
            Batch::default()
        } else {
            self.decoder.builder.finish()
        };
        (self.position, self.sent_part) = (Some(position.clone()), false);
        self.cx.advance(batch, position).await
    }
}
