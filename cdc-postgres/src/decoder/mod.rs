//! Turns the stream's messages into events, with no I/O.

mod logical;
mod relations;
mod row;
#[cfg(test)]
mod tests;
mod written_keys;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use cdc_core::{
    BatchBuilder, DateTime, Error, Op, Result, TableSchema, Value,
    model::{Part, Place},
};
use cdc_net::malformed;
use regex::RegexSet;

pub(crate) use self::{
    relations::{PartitionEvent, UNANNOUNCED},
    written_keys::WrittenKeys,
};
use self::{
    relations::{RelationState, Relations},
    row::RowError,
};
use crate::{
    cursor::{ChangePlace, Cursor, Lsn},
    pgoutput::{Begin, Images, Message},
    schema::Revision,
    values::{InvalidText, Scratch, ValueMismatch},
};

pub(crate) struct Decoder {
    pub(crate) builder: BatchBuilder,
    pub(crate) cursor: Cursor,
    pub(crate) relations: Relations,
    /// The ids of the transactions that have begun since this was last emptied.
    pub(crate) xids: Vec<u32>,
    /// By oid, for the tables of which the stream has shown a partition before any scan did.
    pub(crate) written_keys: BTreeMap<u32, WrittenKeys>,
    /// The tables in which a change [may have missed its row](row::RowDecoder::may_miss_its_row).
    pub(crate) missed: BTreeSet<u32>,
    /// Set it to have a change that [identifies no row](row::RowDecoder::identifies_no_row) left out.
    pub(crate) can_reread: bool,
    /// The tables that have had such a change.
    pub(crate) skipped: BTreeSet<u32>,
    /// The prefixes of the logical messages to deliver.
    pub(crate) messages: RegexSet,
    /// What those are about.
    no_table: Arc<TableSchema>,
    database: String,
    open: Option<CurrentTransaction>,
    scratch: Scratch,
    invalid_text: InvalidText,
}

/// The transaction under way.
struct CurrentTransaction {
    begin: Begin,
    origin: Option<(String, Lsn)>,
    /// The place of the last message that was handled.
    last: ChangePlace,
    /// The place of the message that is waiting for its table's definition.
    waiting: ChangePlace,
    /// The builder has events of it, and no commit yet.
    has_events: bool,
}

/// The outcome of a message. Unless it is `Done`, the caller does what it asks and passes the
/// message again.
pub(crate) enum Step {
    Done,
    /// The table with this oid must be looked up in the catalog.
    Describe(u32),
    /// Its column at this index needs widening.
    Widen(u32, usize, ValueMismatch),
}

impl Decoder {
    pub(crate) fn new(cursor: Cursor, database: String, invalid_text: InvalidText) -> Self {
        Self {
            builder: BatchBuilder::new(),
            cursor,
            relations: Relations::default(),
            xids: Vec::new(),
            written_keys: BTreeMap::new(),
            missed: BTreeSet::new(),
            can_reread: false,
            skipped: BTreeSet::new(),
            messages: RegexSet::empty(),
            no_table: TableSchema::named("", ""),
            database,
            open: None,
            scratch: Scratch::default(),
            invalid_text,
        }
    }

    pub(crate) fn transaction(&self) -> Option<&Begin> {
        self.open.as_ref().map(|open| &open.begin)
    }

    #[inline]
    pub(crate) fn message(&mut self, body: &[u8]) -> Result<Step> {
        match (Message::parse(body)?, &mut self.open) {
            (Message::Row { record, table, images }, _) => return self.row(record, table, images),
            (Message::Truncate { record, tables }, _) => return self.truncate(record, &tables),
            (Message::Logical(message), _) => self.logical(&message)?,
            (Message::Progress(lsn), None) => self.cursor.lsn = self.cursor.lsn.max(lsn),
            (Message::Progress(_) | Message::Type, _) => {}
            (Message::Relation(relation), _) => self.relations.announce(relation),
            (Message::Begin(begin), None) => {
                self.xids.push(begin.xid);
                self.open = Some(CurrentTransaction {
                    begin,
                    origin: None,
                    last: ChangePlace::default(),
                    waiting: ChangePlace::default(),
                    has_events: false,
                });
            }
            (Message::Origin { name, lsn }, Some(open)) => open.origin = Some((name.into(), lsn)),
            (Message::Commit { end }, Some(_)) => {
                let is_rest = self.cursor.has_sent_part
                    && self.cursor.split_at.is_some_and(|split| split.commit < end);
                self.end_part(if is_rest { Part::Last } else { Part::Whole })?;
                self.cursor.has_sent_part &= !is_rest;
                self.open = None;
                (self.cursor.lsn, self.cursor.last_commit) = (end, Some(end));
                self.cursor.split_at.take_if(|split| split.commit < end);
            }
            _ => return Err(out_of_order()),
        }
        Ok(Step::Done)
    }

    /// Makes here a place to resume from. A transaction under way is committed in two parts.
    pub(crate) fn split(&mut self) -> Result<()> {
        if let Some(open) = &self.open {
            self.cursor.split_at = Some(open.waiting);
            self.cursor.has_sent_part |= open.has_events;
        }
        self.end_part(Part::Unfinished)
    }

    /// Adds a transaction of schema changes, just after a [`split`](Self::split).
    pub(crate) fn revise(&mut self, revision: Revision, noticed_at: i64) -> Result<()> {
        let at = self.transaction().map_or(noticed_at, |begin| begin.committed_at);
        let details =
            [("connector", Value::Text(CONNECTOR)), ("database", Value::Text(&self.database))];
        self.builder.begin(&revision.id, DateTime::from_unix_micros(at), details)?;
        for (sequence, change) in (0..).zip(revision.changes) {
            self.builder.schema_change(change, Place::new(sequence))?;
        }
        self.builder.commit()
    }

    fn end_part(&mut self, part: Part) -> Result<()> {
        match self.open.as_mut().is_some_and(|open| std::mem::take(&mut open.has_events)) {
            true => self.builder.commit_part(part),
            false => {
                self.builder.rollback();
                Ok(())
            }
        }
    }

    #[inline]
    fn row(&mut self, record: Lsn, table: u32, images: Images<'_>) -> Result<Step> {
        let open = self.open.as_mut().ok_or_else(out_of_order)?;
        self.relations.note_row(table, open.begin.xid);
        let place = open.next_place(record);
        if self.cursor.split_at.is_none_or(|split| split <= place) {
            match self.relations.state(table)? {
                RelationState::Announced => return Ok(Step::Describe(table)),
                RelationState::Skipped => {}
                RelationState::Captured(row_decoder)
                    if self.can_reread && row_decoder.identifies_no_row(images) =>
                {
                    self.skipped.insert(self.relations.relation(table)?.oid);
                }
                RelationState::Captured(row_decoder) => {
                    open.begin_events(&mut self.builder, &self.cursor, &self.database)?;
                    let op = match images.new {
                        Some(_) if images.is_update => Op::Update,
                        Some(_) => Op::Insert,
                        None => Op::Delete,
                    };
                    let mut mismatch = None;
                    let added = self.builder.change(
                        &row_decoder.schema,
                        op,
                        event_place(place, 0),
                        |row| {
                            row_decoder
                                .write(images, row, (&mut self.scratch, &self.invalid_text))
                                .map_err(|error| match error {
                                    RowError::Error(error) => error,
                                    RowError::ValueMismatch(column, why) => {
                                        mismatch = Some(Step::Widen(table, column, why));
                                        Error::fatal("the value does not fit its column")
                                    }
                                })
                        },
                    );
                    if let Err(error) = added {
                        let table = row_decoder.schema.full_name();
                        return mismatch
                            .ok_or_else(|| error.context(format_args!("{table} at {record}")));
                    }
                    open.has_events = true;
                    if row_decoder.may_miss_its_row(images) {
                        self.missed.insert(self.relations.relation(table)?.oid);
                    }
                    if let Some(keys) = self.written_keys.get_mut(&table)
                        && keys.apply(images).is_none()
                    {
                        self.written_keys.remove(&table);
                    }
                }
            }
        }
        open.last = place;
        Ok(Step::Done)
    }

    fn truncate(&mut self, record: Lsn, tables: &[u32]) -> Result<Step> {
        self.relations.note_truncate();
        let open = self.open.as_mut().ok_or_else(out_of_order)?;
        let place = open.next_place(record);
        if self.cursor.split_at.is_none_or(|split| split <= place) {
            for table in tables {
                if let RelationState::Announced = self.relations.state(*table)? {
                    return Ok(Step::Describe(*table));
                }
            }
            for (index, table) in (0..).zip(tables) {
                let RelationState::Captured(row_decoder) = self.relations.state(*table)? else {
                    continue;
                };
                let root = self.relations.relation(*table)?.oid;
                if root != *table {
                    self.relations
                        .partition_events
                        .push(PartitionEvent::TruncatedPartitionOf(root));
                    continue;
                }
                open.begin_events(&mut self.builder, &self.cursor, &self.database)?;
                self.builder.truncate(&row_decoder.schema, event_place(place, index))?;
                open.has_events = true;
            }
        }
        open.last = place;
        Ok(Step::Done)
    }
}

const CONNECTOR: &str = "postgresql";

impl CurrentTransaction {
    #[inline]
    fn next_place(&mut self, record: Lsn) -> ChangePlace {
        let row = if record == self.last.record { self.last.row.saturating_add(1) } else { 0 };
        self.waiting = ChangePlace { commit: self.begin.commit, record, row };
        self.waiting
    }

    /// Only at its first event, since most of a server's transactions may have none.
    #[inline]
    fn begin_events(
        &self,
        builder: &mut BatchBuilder,
        cursor: &Cursor,
        database: &str,
    ) -> Result<()> {
        if self.has_events {
            return Ok(());
        }
        let Begin { commit, committed_at, xid, .. } = self.begin;
        let lsn = |lsn: Option<Lsn>| lsn.map_or(Value::Null, |lsn| Value::UInt(lsn.0));
        let origin = self.origin.as_ref();
        let details = [
            ("connector", Value::Text(CONNECTOR)),
            ("database", Value::Text(database)),
            ("xid", Value::UInt(xid.into())),
            ("commit_lsn", Value::UInt(commit.0)),
            ("previous_commit_lsn", lsn(cursor.last_commit)),
            ("origin", origin.map_or(Value::Null, |(name, _)| Value::Text(name))),
            ("origin_lsn", lsn(origin.map(|(_, lsn)| *lsn))),
        ];
        builder.begin(
            &format!("{:x}-{xid:x}", commit.0),
            DateTime::from_unix_micros(committed_at),
            details,
        )
    }
}

/// `index` counts the tables of one truncate. A transaction spans far less than 2^44 bytes of log.
#[inline]
fn event_place(place: ChangePlace, index: u32) -> Place {
    let row = place.row.wrapping_add(index);
    Place::new(place.record.0 << 20 | u64::from(row)).in_record(place.record.0, row)
}

fn out_of_order() -> Error {
    malformed("a message is out of its place in a transaction")
}
