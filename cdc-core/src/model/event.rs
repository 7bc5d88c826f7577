use std::{fmt, sync::Arc};

use serde::Deserialize;

use super::{
    cascade::Cascade,
    contents::{Contents, Entry, Kind, StoredChange, StoredTransaction},
    message::Message,
    op::Op,
    part::Part,
    place::Place,
    row::Row,
    schema::TableSchema,
    schema_change::SchemaChange,
    time::DateTime,
    value::Value,
};
use crate::error::Result;

/// One thing that happened at the source.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A row changed.
    Change(Change<'a>),
    /// Every row of a table was deleted.
    Truncate(Meta<'a>),
    /// A foreign key may have changed rows of this table, and the log does not have them. It
    /// follows the change of the parent row, if that table is captured. A
    /// [mirror](crate::Sink::is_mirror) may ignore it, since the pipeline reads the table again.
    Cascade(Meta<'a>, Cascade<'a>),
    /// A table's schema changed. The pipeline checkpoints just before and just after this, so old
    /// rows never replay after it. The change itself can, so apply it idempotently.
    Schema(Meta<'a>, &'a SchemaChange),
    /// A statement that changes no row and no table's schema, such as `CREATE VIEW` or `GRANT`.
    /// What it is about stands as a table with no columns. That has an empty name for a whole
    /// namespace, and an empty namespace too for the whole server.
    Statement(Meta<'a>, &'a str),
    /// A message of the application's own. It is about a table with no columns, which has the name of
    /// its outbox, or else an empty one.
    Message(Meta<'a>, Message<'a>),
    /// A transaction ended, or a [part](Transaction::part) of one.
    Commit(Transaction<'a>),
    /// The reading of a table's existing rows began, or began again.
    SnapshotStart(Meta<'a>),
    /// Every row of a table has been delivered with this [version](Meta::version) or a higher one.
    /// A copy deletes its rows with a lower one, since the source no longer has them.
    SnapshotEnd(Meta<'a>, u64),
    /// The pipeline resumed from its checkpoint. What follows may repeat earlier events, and a
    /// transaction that was under way starts again. With
    /// [`WhenNeeded`](crate::SnapshotMode::WhenNeeded), it may follow a gap.
    Restart,
}

impl<'a> Event<'a> {
    /// Its table, id and version. A commit and a restart have none.
    #[inline]
    pub fn meta(&self) -> Option<Meta<'a>> {
        match *self {
            Self::Change(change) => Some(change.meta),
            Self::Truncate(meta)
            | Self::Cascade(meta, _)
            | Self::Schema(meta, _)
            | Self::Statement(meta, _)
            | Self::Message(meta, _)
            | Self::SnapshotStart(meta)
            | Self::SnapshotEnd(meta, _) => Some(meta),
            Self::Commit(_) | Self::Restart => None,
        }
    }
}

impl Contents {
    #[inline]
    pub(super) fn events(
        &self,
        first_version: u64,
    ) -> impl DoubleEndedIterator<Item = Event<'_>> + ExactSizeIterator {
        self.entries.iter().enumerate().map(move |(index, entry)| {
            let meta = Meta { contents: self, entry, version: first_version + index as u64 };
            match entry.kind {
                Kind::Change(stored) => Event::Change(Change { meta, stored }),
                Kind::Truncate => Event::Truncate(meta),
                Kind::Cascade(index) => {
                    let (table, stored) = (meta.schema(), &self.cascades[index as usize]);
                    Event::Cascade(meta, Cascade { contents: self, table, stored })
                }
                Kind::Schema(index) => Event::Schema(meta, &self.schema_changes[index as usize]),
                Kind::Statement(text) => Event::Statement(meta, self.heap.read_text(text)),
                Kind::Message(span) => Event::Message(
                    meta,
                    Message { heap: &self.heap, cells: &self.cells[span.range()] },
                ),
                Kind::Commit => Event::Commit(Transaction::at(self, entry.transaction)),
                Kind::SnapshotStart => Event::SnapshotStart(meta),
                Kind::SnapshotEnd(since) => Event::SnapshotEnd(meta, since),
                Kind::Restart => Event::Restart,
            }
        })
    }
}

/// A change to one row.
#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub(super) meta: Meta<'a>,
    pub(super) stored: StoredChange,
}

impl<'a> Change<'a> {
    /// What happened.
    #[inline]
    pub fn op(&self) -> Op {
        self.stored.op
    }

    /// The table's full name, as in `shop.sku`.
    #[inline]
    pub fn table(&self) -> &'a str {
        self.meta.table()
    }

    /// Its schema, id, version and transaction.
    #[inline]
    pub fn meta(&self) -> Meta<'a> {
        self.meta
    }

    /// The row before a delete, and before an update if the source sent it. If an update changed
    /// the key, this has at least the old key.
    #[inline]
    pub fn before(&self) -> Option<Row<'a>> {
        self.stored.has_before.then(|| self.image(0))
    }

    /// The row afterwards, unless it was deleted.
    #[inline]
    pub fn after(&self) -> Option<Row<'a>> {
        (self.op() != Op::Delete).then(|| self.image(self.stored.has_before.into()))
    }

    /// [`before`](Self::before), converted by [`Row::deserialize`].
    pub fn before_as<T: Deserialize<'a>>(&self) -> Result<Option<T>> {
        self.before().map(|row| row.deserialize()).transpose()
    }

    /// [`after`](Self::after), converted by [`Row::deserialize`].
    pub fn after_as<T: Deserialize<'a>>(&self) -> Result<Option<T>> {
        self.after().map(|row| row.deserialize()).transpose()
    }

    /// The key that the row has now, or had when it was deleted. It has no columns if the table
    /// has no key.
    #[inline]
    pub fn key(&self) -> Row<'a> {
        let oldest = self.image(0);
        self.after().unwrap_or(oldest).key(oldest)
    }

    /// The key that the row had before, if this is an update that changed it.
    #[inline]
    pub fn old_key(&self) -> Option<Row<'a>> {
        let before = self.before().filter(|_| self.op() == Op::Update)?;
        let old = before.key(self.image(1));
        let is_same = old.values().zip(self.key().values()).all(|(old, new)| old.is_spelt_as(new));
        (!is_same).then_some(old)
    }

    /// The label that a transform gave it, for routing.
    pub fn label(&self) -> Option<&'a str> {
        let contents = self.meta.contents;
        self.stored.label.map(|index| contents.heap.read_text(contents.labels[index as usize]))
    }

    #[inline]
    fn image(&self, index: usize) -> Row<'a> {
        let (contents, schema) = (self.meta.contents, self.meta.schema());
        let width = schema.columns().len();
        let start = self.stored.first_cell as usize + index * width;
        Row::new(schema, &contents.heap, &contents.cells[start..start + width])
    }
}

impl fmt::Debug for Change<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Change")
            .field("op", &self.op())
            .field("meta", &self.meta)
            .field("before", &self.before())
            .field("after", &self.after())
            .finish()
    }
}

/// What every event about a table has.
#[derive(Clone, Copy)]
pub struct Meta<'a> {
    pub(super) contents: &'a Contents,
    pub(super) entry: &'a Entry,
    pub(super) version: u64,
}

impl<'a> Meta<'a> {
    /// The table's full name, as in `shop.sku`.
    #[inline]
    pub fn table(&self) -> &'a str {
        self.schema().full_name()
    }

    /// The table's schema here. While it does not change, it is normally the same `Arc`. Where it
    /// comes from messages, it can change with no [`Event::Schema`].
    #[inline]
    pub fn schema(&self) -> &'a Arc<TableSchema> {
        &self.contents.tables[self.entry.table as usize]
    }

    /// Identifies the event by its place in the log, so a replay has the same id. Deduplicate by it.
    #[inline]
    pub fn id(&self) -> ChangeId<'a> {
        ChangeId { transaction: self.transaction().id(), sequence: self.entry.place.sequence() }
    }

    /// A number below 2^63 that grows in delivery order, also across restarts: a replay has a
    /// higher one. Keep the highest for each key. Versions are given out after the transforms.
    ///
    /// A source of messages [supplies its own](Place::with_version). A replay then has the same
    /// one, and events of different partitions come in no particular order.
    #[inline]
    pub fn version(&self) -> u64 {
        self.entry.place.next_version.map_or(self.version, |next| next.get() - 1)
    }

    /// The transaction that it is part of.
    #[inline]
    pub fn transaction(&self) -> Transaction<'a> {
        Transaction::at(self.contents, self.entry.transaction)
    }

    /// Where it is in its transaction and in the log.
    #[inline]
    pub fn place(&self) -> Place {
        self.entry.place
    }
}

impl fmt::Debug for Meta<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (id {}, version {})", self.table(), self.id(), self.version())
    }
}

/// An event's id. Its `Display` is at most 64 ASCII letters, digits and hyphens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChangeId<'a> {
    transaction: &'a str,
    sequence: u64,
}

impl fmt::Display for ChangeId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.transaction)?;
        write!(f, "-{:x}", self.sequence)
    }
}

/// A committed transaction.
#[derive(Clone, Copy)]
pub struct Transaction<'a> {
    contents: &'a Contents,
    stored: &'a StoredTransaction,
}

impl<'a> Transaction<'a> {
    pub(crate) const RELOAD_PREFIX: &'static str = "reload-";

    #[inline]
    pub(super) fn at(contents: &'a Contents, index: u32) -> Self {
        Self { contents, stored: &contents.transactions[index as usize] }
    }

    /// Identifies it, the same on every replay.
    #[inline]
    pub fn id(&self) -> &'a str {
        self.contents.heap.read_text(self.stored.id)
    }

    /// Whether the pipeline made it, to announce new transforms. The source has not changed.
    pub fn is_reload(&self) -> bool {
        self.id().starts_with(Self::RELOAD_PREFIX)
    }

    /// How much of it has ended. Only its commit can tell.
    pub fn part(&self) -> Part {
        self.stored.part
    }

    /// When it committed, in UTC by the source's clock.
    #[inline]
    pub fn committed_at(&self) -> DateTime {
        DateTime::from_unix_micros(self.stored.committed_at)
    }

    /// What else the source knows of it, such as `gtid`. Each source documents its names.
    pub fn details(&self) -> impl Iterator<Item = (&'static str, Value<'a>)> + use<'a> {
        let contents = self.contents;
        let details = contents.details[self.stored.details.range()].iter();
        details.map(|(name, cell)| (*name, contents.heap.read(cell)))
    }
}

impl fmt::Debug for Transaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}Z", self.id(), self.committed_at())
    }
}
