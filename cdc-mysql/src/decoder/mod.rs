//! Turns events into batches, and knows where transactions end. It does no I/O: what needs the
//! server is handed back as a [`Step`].

mod identity;
mod statements;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use cdc_core::{BatchBuilder, DateTime, Error, Place, Result, Value};

use self::identity::{Identity, table_tag};
use crate::{
    binlog::{Event, Gtid, Query, Rows, TableMap, kind},
    cursor::Cursor,
    gtid::Origin,
    values::{Plan, Scratch},
    wire::{Reader, malformed},
};

/// The server gives a table a new id whenever it reopens it, so old ones pile up.
const MAX_REMEMBERED_TABLES: usize = 10_000;
const MARIADB_STANDALONE: u8 = 1;

pub(crate) const SKIP_IT: &str = "exclude the table and run until caught up to get past it; the \
                                  table's changes until then are not delivered";

pub(crate) enum Step<'a> {
    Done,
    /// Answer with [`Decoder::map_table`].
    NewTable(TableMap<'a>),
    /// Answer with [`Decoder::statement`].
    Statement(Query<'a>),
    /// Answer with [`Decoder::enter_file`].
    NewFile,
}

pub(crate) struct Decoder {
    /// The end of the last whole transaction.
    pub(crate) cursor: Cursor,
    pub(crate) builder: BatchBuilder,
    transaction: Option<Transaction>,
    tables: BTreeMap<u64, MappedTable>,
    identity: Identity,
    file_created: u32,
    scratch: Scratch,
}

struct Transaction {
    gtid: Option<(Origin, u64)>,
    offset: u64,
    server_id: u32,
    committed_at: i64,
    thread: Option<u32>,
    /// It has a BEGIN and lasts until its commit. Otherwise it is one statement.
    explicit: bool,
    xa: bool,
    /// It has begun in the builder, which waits for its first captured event.
    captured: bool,
}

struct MappedTable {
    /// The whole event. While it is the same, so is the plan.
    map: Vec<u8>,
    tag: u32,
    plan: Option<Plan>,
}

impl Decoder {
    pub(crate) fn new(cursor: Cursor, scratch: Scratch) -> Self {
        let (builder, tables, identity) = Default::default();
        Self { cursor, builder, transaction: None, tables, identity, file_created: 0, scratch }
    }

    pub(crate) fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    pub(crate) fn is_single_statement(&self) -> bool {
        self.transaction
            .as_ref()
            .is_some_and(|transaction| !transaction.explicit && !transaction.captured)
    }

    #[inline]
    pub(crate) fn event<'a>(&mut self, event: &Event<'a>) -> Result<Step<'a>> {
        match event.kind {
            kind::TABLE_MAP => {
                let known = self.tables.get(&Reader::new(event.body).little(6)?);
                if known.is_none_or(|known| known.map != event.body) {
                    return TableMap::parse(event.body).map(Step::NewTable);
                }
            }
            kind::WRITE_ROWS_V1..=kind::DELETE_ROWS_V1
            | kind::WRITE_ROWS..=kind::DELETE_ROWS
            | kind::PARTIAL_UPDATE_ROWS => self.rows(event)?,
            kind::GTID | kind::ANONYMOUS_GTID => self.begin(event, Gtid::parse(event)?)?,
            kind::MARIADB_GTID => {
                self.begin(event, Gtid { id: None, committed_at: None })?;
                current(&mut self.transaction)?.explicit =
                    event.body.get(12).is_some_and(|flags| flags & MARIADB_STANDALONE == 0);
            }
            kind::QUERY | kind::EXECUTE_LOAD_QUERY => {
                let query = Query::parse(event)?;
                if query.text != b"BEGIN" {
                    return Ok(Step::Statement(query));
                }
                let transaction = current(&mut self.transaction)?;
                (transaction.explicit, transaction.thread) = (true, Some(query.thread));
            }
            kind::XID | kind::XA_PREPARE => self.commit(event)?,
            kind::FORMAT_DESCRIPTION => return Ok(Step::NewFile),
            _ => self.other(event)?,
        }
        Ok(Step::Done)
    }

    /// With no plan, the table is not captured.
    pub(crate) fn map_table(&mut self, event: &Event<'_>, map: &TableMap<'_>, plan: Option<Plan>) {
        self.tables.insert(
            map.id,
            MappedTable { map: event.body.to_vec(), tag: table_tag(&map.name), plan },
        );
    }

    pub(crate) fn enter_file(&mut self, description: &Event<'_>) -> Result<()> {
        if self.in_transaction() {
            return Err(malformed("a file ends inside a transaction"));
        }
        self.file_created = description.timestamp;
        self.identity.enter_file(&self.cursor.server, &description.end.file, self.file_created);
        self.move_past(description);
        Ok(())
    }

    fn other(&mut self, event: &Event<'_>) -> Result<()> {
        let stop = |why: &str, hint: &str| Err(Error::fatal(why).with_hint(hint));
        match event.kind {
            // The cursor waits for the next file's description, which has its creation time.
            kind::ROTATE | kind::HEARTBEAT | kind::HEARTBEAT_V2 => return Ok(()),

            // Bookkeeping, or the context of a statement that is judged when it comes.
            kind::STOP
            | kind::PREVIOUS_GTIDS
            | kind::ROWS_QUERY
            | kind::TRANSACTION_CONTEXT
            | kind::VIEW_CHANGE => {}
            kind::INTVAR
            | kind::RAND
            | kind::USER_VAR
            | kind::BEGIN_LOAD_QUERY
            | kind::APPEND_BLOCK
            | kind::DELETE_FILE => {}
            kind::MARIADB_ANNOTATE_ROWS | kind::MARIADB_CHECKPOINT | kind::MARIADB_GTID_LIST => {}
            kind::INCIDENT => {
                return stop(
                    "the server logged an incident: some changes are missing from its log",
                    crate::continuity::START_OVER,
                );
            }
            kind::TRANSACTION_PAYLOAD => {
                return stop(
                    "compressed transactions are not supported",
                    "turn binlog_transaction_compression off in every session",
                );
            }
            kind::TAGGED_GTID => {
                return stop("tagged GTIDs are not supported", "set no tag in gtid_next");
            }
            _ if event.ignorable => {}
            other => {
                return Err(Error::fatal(format!(
                    "binlog events of type {other} are not supported"
                )));
            }
        }
        if !self.in_transaction() {
            self.move_past(event);
        }
        Ok(())
    }

    fn begin(&mut self, event: &Event<'_>, gtid: Gtid) -> Result<()> {
        if self.in_transaction() {
            return Err(malformed("a transaction starts inside another"));
        }
        self.transaction = Some(Transaction {
            gtid: gtid.id,
            offset: event.offset,
            server_id: event.server_id,
            committed_at: gtid.committed_at.unwrap_or(i64::from(event.timestamp) * 1_000_000),
            thread: None,
            explicit: false,
            xa: false,
            captured: false,
        });
        Ok(())
    }

    fn commit(&mut self, event: &Event<'_>) -> Result<()> {
        let transaction = current(&mut self.transaction)?;
        if transaction.captured {
            self.builder.commit()?;
        }
        match (transaction.gtid, &mut self.cursor.gtids) {
            (Some((origin, number)), Some(gtids)) => gtids.insert(origin, number..number + 1),
            // A set could not say that this transaction is behind it.
            _ => self.cursor.gtids = None,
        }
        self.transaction = None;
        self.move_past(event);
        if self.tables.len() > MAX_REMEMBERED_TABLES {
            self.tables.clear();
        }
        Ok(())
    }

    /// A dump by GTID starts at the top of a file, which can be behind the cursor.
    fn move_past(&mut self, event: &Event<'_>) {
        if *event.end > self.cursor.at {
            self.cursor.at.file.clone_from(&event.end.file);
            (self.cursor.at.offset, self.cursor.file_created) =
                (event.end.offset, self.file_created);
        }
    }

    #[inline]
    fn rows(&mut self, event: &Event<'_>) -> Result<()> {
        let Rows { table_id, op, width, present, mut images } = Rows::parse(event)?;
        // A statement can end with an empty event, for no table.
        if images.is_empty() {
            return Ok(());
        }
        let table =
            self.tables.get(&table_id).ok_or_else(|| malformed("rows have no table map"))?;
        let Some(plan) = &table.plan else { return Ok(()) };
        let transaction = current(&mut self.transaction)?;
        let unsupported = |what: &str| {
            Err(Error::fatal(format!(
                "{} is changed by {what}, which is not supported",
                plan.schema.full_name()
            ))
            .with_hint(SKIP_IT))
        };
        if event.kind == kind::PARTIAL_UPDATE_ROWS {
            return unsupported("a session with binlog_row_value_options=PARTIAL_JSON");
        }
        if transaction.xa {
            return unsupported("an XA transaction");
        }
        if width != plan.schema.columns().len() {
            return Err(malformed("rows have more or fewer columns than their table map"));
        }

        transaction.capture(event, &mut self.identity, &mut self.builder)?;
        let sequence = self.identity.sequence(table.tag);
        for index in 0.. {
            let unread = images.rest().len();
            self.builder.change(
                &plan.schema,
                op,
                Place::new(*sequence).in_record(event.offset, index),
                |row| {
                    [Some(present.0), present.1].into_iter().flatten().try_for_each(|present| {
                        plan.read_image(present, &mut images, &mut self.scratch, row)
                    })
                },
            )?;
            *sequence = sequence.wrapping_add(1);
            match images.rest().len() {
                0 => break,
                left if left == unread => return Err(malformed("a row has no columns")),
                _ => {}
            }
        }
        Ok(())
    }
}

fn current(transaction: &mut Option<Transaction>) -> Result<&mut Transaction> {
    transaction.as_mut().ok_or_else(|| malformed("an event is outside any transaction"))
}

impl Transaction {
    #[inline]
    fn capture(
        &mut self,
        event: &Event<'_>,
        identity: &mut Identity,
        builder: &mut BatchBuilder,
    ) -> Result<()> {
        if std::mem::replace(&mut self.captured, true) {
            return Ok(());
        }
        identity.enter_transaction(self.gtid, self.offset);
        let details = [
            ("connector", Value::Text("mysql")),
            ("server_id", Value::UInt(self.server_id.into())),
            ("gtid", self.gtid.map_or(Value::Null, |_| Value::Text(&identity.gtid))),
            ("file", Value::Text(&event.end.file)),
            ("thread", self.thread.map_or(Value::Null, |thread| Value::UInt(thread.into()))),
        ];
        builder.begin(&identity.transaction, DateTime::from_unix_micros(self.committed_at), details)
    }
}
