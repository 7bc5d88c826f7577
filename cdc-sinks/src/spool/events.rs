//! The stored form of batches. They come back with the same ids and versions.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex, PoisonError},
};

use cdc_core::{
    Batch, BatchBuilder, DateTime, Event, Meta, Op, Result, Row, SchemaChange, SchemaStep,
    TableSchema, Transaction,
    model::{ForeignKey, ForeignKeyAction, Part, Place},
};
use serde::{Deserialize, Serialize};

use super::{
    disk::damaged,
    records::{FORMAT, Record, put, take},
    values::{Cell, Table, unknown, with_values},
};

const OPS: [Op; 4] = [Op::Read, Op::Insert, Op::Update, Op::Delete];

#[derive(Serialize, Deserialize)]
enum Item<'a> {
    Begin { id: &'a str, committed_at: i64, details: Vec<(&'a str, Cell<'a>)> },
    Commit,
    Restart,
    About(At, Happening<'a>),
    CommitOfPart(Part),
}

#[derive(Serialize, Deserialize)]
struct At {
    table: usize,
    sequence: u64,
    offset: u64,
    row: u32,
    version: u64,
}

#[derive(Serialize, Deserialize)]
enum Happening<'a> {
    /// Its cells follow it.
    Change {
        op: usize,
        label: Option<&'a str>,
        cells: usize,
    },
    Truncate,
    Schema {
        before: Option<usize>,
        after: Option<usize>,
        steps: Vec<Step<'a>>,
        statement: Option<&'a str>,
        has_unlogged_rows: bool,
    },
    Statement(&'a str),
    SnapshotStart,
    SnapshotEnd(u64),
    /// Its cells follow it.
    Cascade {
        key: Option<Key>,
        cells: usize,
    },
    Message {
        topic: &'a str,
        key: Option<&'a [u8]>,
        payload: Option<&'a [u8]>,
        headers: Vec<(&'a str, &'a [u8])>,
    },
}

#[derive(Serialize, Deserialize)]
struct Key {
    parent: usize,
    columns: Vec<(usize, usize)>,
    on_delete: Option<ForeignKeyAction>,
    on_update: Option<ForeignKeyAction>,
}

#[derive(Serialize, Deserialize)]
enum Step<'a> {
    Add(&'a str),
    Drop(&'a str),
    Rename(&'a str, &'a str),
    Alter(&'a str),
}

/// Writes the records of one file.
#[derive(Default)]
pub(super) struct Encoder {
    /// By address, which no other table can take while this holds it.
    tables: HashMap<usize, (usize, Arc<TableSchema>)>,
    has_begun: bool,
}

impl Encoder {
    pub(super) fn begin(&mut self, out: &mut Vec<u8>) -> Result<()> {
        match std::mem::replace(&mut self.has_begun, true) {
            true => Ok(()),
            false => Record::Format(FORMAT).append(&[], out),
        }
    }

    pub(super) fn encode(&mut self, batch: &Batch, out: &mut Vec<u8>) -> Result<()> {
        self.begin(out)?;
        // They take less room than in memory.
        let (mut items, mut current) = (Vec::with_capacity(batch.memory_bytes()), None);
        for event in batch.events() {
            let transaction = match event {
                Event::Commit(transaction) => Some(transaction),
                _ => event.meta().map(|meta| meta.transaction()),
            };
            if let Some(transaction) = transaction.filter(|it| current != Some(it.id())) {
                put(&begin(transaction)?, &mut items)?;
            }
            current = event.meta().map(|meta| meta.transaction().id());
            let item = match (event, event.meta()) {
                (_, Some(meta)) => Item::About(self.at(meta, out)?, self.happening(event, out)?),
                (Event::Commit(it), _) if it.part() == Part::Whole => Item::Commit,
                (Event::Commit(it), _) => Item::CommitOfPart(it.part()),
                (Event::Restart, _) => Item::Restart,
                _ => return Err(unknown("an event")),
            };
            put(&item, &mut items)?;
            for row in images(event) {
                row.values().try_for_each(|value| put(&Cell::of(value)?, &mut items))?;
            }
        }
        Record::Events.append(&items, out)
    }

    fn number(&mut self, table: &Arc<TableSchema>, out: &mut Vec<u8>) -> Result<usize> {
        let (address, next) = (Arc::as_ptr(table).addr(), self.tables.len());
        if let Some((number, _)) = self.tables.get(&address) {
            return Ok(*number);
        }
        Record::Table(Table::of(table).map_err(|it| it.context(table.full_name()))?)
            .append(&[], out)?;
        self.tables.insert(address, (next, table.clone()));
        Ok(next)
    }

    fn at(&mut self, meta: Meta<'_>, out: &mut Vec<u8>) -> Result<At> {
        let (table, place, version) =
            (self.number(meta.schema(), out)?, meta.place(), meta.version());
        Ok(At {
            table,
            sequence: place.sequence(),
            offset: place.offset(),
            row: place.row(),
            version,
        })
    }

    fn key(&mut self, key: &ForeignKey, out: &mut Vec<u8>) -> Result<Key> {
        let ForeignKey { parent, columns, on_delete, on_update } = key.clone();
        Ok(Key { parent: self.number(&parent, out)?, columns, on_delete, on_update })
    }

    fn happening<'a>(&mut self, event: Event<'a>, out: &mut Vec<u8>) -> Result<Happening<'a>> {
        let cells = images(event).map(|row| row.values().len()).sum();
        Ok(match event {
            Event::Change(change) => Happening::Change {
                op: OPS
                    .iter()
                    .position(|op| *op == change.op())
                    .ok_or_else(|| unknown("a change"))?,
                label: change.label(),
                cells,
            },
            Event::Cascade(_, cascade) => Happening::Cascade {
                key: cascade.key().map(|key| self.key(key, out)).transpose()?,
                cells,
            },
            Event::Truncate(_) => Happening::Truncate,
            Event::Schema(_, change) => Happening::Schema {
                before: change.before().map(|table| self.number(table, out)).transpose()?,
                after: change.after().map(|table| self.number(table, out)).transpose()?,
                steps: change.steps().iter().map(Step::of).collect::<Result<_>>()?,
                statement: change.statement(),
                has_unlogged_rows: change.has_unlogged_rows(),
            },
            Event::Statement(_, text) => Happening::Statement(text),
            Event::Message(_, it) => Happening::Message {
                topic: it.topic(),
                key: it.key(),
                payload: it.payload(),
                headers: it.headers().collect(),
            },
            Event::SnapshotStart(_) => Happening::SnapshotStart,
            Event::SnapshotEnd(_, since) => Happening::SnapshotEnd(since),
            _ => return Err(unknown("an event")),
        })
    }
}

fn images(event: Event<'_>) -> impl Iterator<Item = Row<'_>> {
    let images = match event {
        Event::Change(change) => [change.before(), change.after()],
        Event::Cascade(_, cascade) => [cascade.before(), cascade.after()],
        _ => [None; 2],
    };
    images.into_iter().flatten()
}

fn begin(transaction: Transaction<'_>) -> Result<Item<'_>> {
    let details = transaction.details().map(|(name, value)| Ok((name, Cell::of(value)?)));
    Ok(Item::Begin {
        id: transaction.id(),
        committed_at: transaction.committed_at().unix_micros().ok_or_else(|| unknown("a time"))?,
        details: details.collect::<Result<_>>()?,
    })
}

impl<'a> Step<'a> {
    fn of(step: &'a SchemaStep) -> Result<Self> {
        Ok(match step {
            SchemaStep::AddColumn(name) => Self::Add(name),
            SchemaStep::DropColumn(name) => Self::Drop(name),
            SchemaStep::RenameColumn(old, new) => Self::Rename(old, new),
            SchemaStep::AlterColumn(name) => Self::Alter(name),
            _ => return Err(unknown("a schema change")),
        })
    }

    fn restore(self) -> SchemaStep {
        match self {
            Self::Add(name) => SchemaStep::AddColumn(name.into()),
            Self::Drop(name) => SchemaStep::DropColumn(name.into()),
            Self::Rename(old, new) => SchemaStep::RenameColumn(old.into(), new.into()),
            Self::Alter(name) => SchemaStep::AlterColumn(name.into()),
        }
    }
}

/// Reads the records of one file.
#[derive(Default)]
pub(super) struct Decoder {
    tables: Vec<Arc<TableSchema>>,
    /// It sizes each batch's buffers by the last.
    builder: BatchBuilder,
}

impl Decoder {
    pub(super) fn learn(&mut self, table: Table<'_>) -> Result<()> {
        table.schema().map(|table| self.tables.push(table))
    }

    pub(super) fn decode(&mut self, mut items: &[u8]) -> Result<Batch> {
        let mut builder = std::mem::take(&mut self.builder);
        while !items.is_empty() {
            match take(&mut items)? {
                Item::Begin { id, committed_at, details } => {
                    let (names, cells): (Vec<_>, Vec<_>) =
                        details.iter().map(|(name, it)| (intern(name), it)).unzip();
                    let at = DateTime::from_unix_micros(committed_at);
                    with_values(&cells, |values| {
                        builder.begin(id, at, names.into_iter().zip(values.iter().copied()))
                    })??;
                }
                Item::Commit => builder.commit()?,
                Item::CommitOfPart(part) => builder.commit_part(part)?,
                Item::Restart => builder.copy(Event::Restart)?,
                Item::About(at, happening) => self.add(&at, happening, &mut items, &mut builder)?,
            }
        }
        self.builder = builder;
        Ok(self.builder.finish())
    }

    fn table(&self, number: usize) -> Result<&Arc<TableSchema>> {
        self.tables.get(number).ok_or_else(|| damaged("an event has no table"))
    }

    fn add(
        &self,
        at: &At,
        happening: Happening<'_>,
        items: &mut &[u8],
        builder: &mut BatchBuilder,
    ) -> Result<()> {
        let table = self.table(at.table)?;
        let place =
            Place::new(at.sequence).in_record(at.offset, at.row).with_version(at.version)?;
        match happening {
            Happening::Change { op, label, cells } => {
                let op = *OPS.get(op).ok_or_else(|| damaged("a change has no operation"))?;
                builder.change(table, op, place, |row| {
                    (0..cells).try_for_each(|_| take::<Cell<'_>>(items).map(|cell| cell.push(row)))
                })?;
                label.map_or(Ok(()), |label| builder.label(label))
            }
            Happening::Schema { before, after, steps, statement, has_unlogged_rows } => {
                let change = match (before, after) {
                    (None, _) => SchemaChange::create(table.clone()),
                    (_, None) => SchemaChange::drop(table.clone()),
                    (Some(before), _) => {
                        let steps = steps.into_iter().map(Step::restore).collect();
                        SchemaChange::alter(self.table(before)?.clone(), table.clone(), steps)
                    }
                };
                let change = statement.into_iter().fold(change, SchemaChange::with_statement);
                builder.schema_change(change.with_unlogged_rows(has_unlogged_rows), place)
            }
            Happening::Cascade { key: None, .. } => builder.inexact_cascade(table, place),
            Happening::Cascade {
                key: Some(Key { parent, columns, on_delete, on_update }),
                cells,
            } => {
                let parent = self.table(parent)?.clone();
                let key = Arc::new(ForeignKey { parent, columns, on_delete, on_update });
                builder.cascade(table, &key, place, |row| {
                    (0..cells).try_for_each(|_| take::<Cell<'_>>(items).map(|cell| cell.push(row)))
                })
            }
            Happening::Truncate => builder.truncate(table, place),
            Happening::Statement(text) => builder.statement(table, text, place),
            Happening::Message { topic, key, payload, headers } => {
                builder.message(table, place, topic, key, payload, headers)
            }
            Happening::SnapshotStart => builder.snapshot_start(table, place),
            Happening::SnapshotEnd(since) => builder.snapshot_end(table, since, place),
        }
    }
}

/// The names of a transaction's details are constants in some source, so there are few of them.
fn intern(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    names.get(name).copied().unwrap_or_else(|| {
        let kept = &*String::from(name).leak();
        names.insert(kept);
        kept
    })
}
