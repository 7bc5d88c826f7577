//! Two transforms around the user's, which turn the stream into the ledger's entries.

use std::{io::Write, sync::Arc};

use async_trait::async_trait;
use tokio::sync::{Mutex, watch};

use super::{
    Book,
    entry::{Entry, Kind},
    tables::{ALTERED, Copy},
};
use crate::{
    Batch, Change, Error, Event, Op, Output, Result, Row, TableReader, Transform, Value,
    snapshot::Name,
};

/// The first sees each row's key as the source knows it, and the second what a sink would get.
pub(crate) fn recorders(
    book: Arc<Mutex<Book>>,
    reader: Arc<dyn TableReader>,
) -> [Box<dyn Transform>; 2] {
    let (latest, original) = watch::channel(Batch::default());
    [Box::new(Original(latest)), Box::new(Recorder { book, reader, original })]
}

struct Original(watch::Sender<Batch>);

#[async_trait]
impl Transform for Original {
    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()> {
        self.0.send_replace(batch.clone());
        out.send(batch).await
    }
}

struct Recorder {
    book: Arc<Mutex<Book>>,
    reader: Arc<dyn TableReader>,
    original: watch::Receiver<Batch>,
}

#[async_trait]
impl Transform for Recorder {
    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()> {
        if batch.has_schema_change() {
            return out.send(batch).await;
        }
        let original = self.original.borrow().clone();
        let book = &mut *self.book.lock().await;
        let (mut origins, mut scratch) = (original.changes().peekable(), Scratch::default());
        for event in batch.events() {
            match event {
                Event::Change(change) => {
                    // Transforms keep the ids of the rows that they pass on, and their order.
                    while origins.next_if(|it| it.meta().id() != change.meta().id()).is_some() {}
                    let key = || self.reader.key(origins.peek()?.key());
                    if let Err(error) = record(book, change, key, &mut scratch) {
                        book.spoil(change.meta().schema(), error.to_string());
                    }
                }
                Event::SnapshotStart(meta) => {
                    let source = original.tables().next().unwrap_or(meta.schema());
                    book.start(Name::of(source), meta.schema()).await;
                }
                Event::SnapshotEnd(meta, since) => {
                    book.tables
                        .get_mut(meta.table())
                        .into_iter()
                        .for_each(|it| it.keeps_extras = since == 0);
                }
                Event::Truncate(meta) => book.empty(meta.schema()),
                _ => {}
            }
        }
        book.pen.hand_in_if_full().await
    }
}

#[derive(Default)]
struct Scratch {
    bytes: Vec<u8>,
    name: Vec<u8>,
}

fn record(
    book: &mut Book,
    change: Change<'_>,
    source_key: impl FnOnce() -> Option<String>,
    Scratch { bytes, name }: &mut Scratch,
) -> Result<()> {
    let (Book { tables, digests, pen, is_late, .. }, schema) = (book, change.meta().schema());
    let Some(table) = tables.get(schema.full_name()) else { return Ok(()) };
    if !Arc::ptr_eq(&table.schema, schema) && table.schema != *schema {
        return Err(Error::fatal(ALTERED));
    }
    let has_key = !schema.key().is_empty();
    let old = match change.op() {
        Op::Delete if has_key => Some(change.key()),
        _ if has_key => change.old_key(),
        Op::Delete | Op::Update => Some(change.before().ok_or_else(not_whole)?),
        _ => None,
    };
    let (gone, put) = match (*is_late, change.op() == Op::Update && old.is_none()) {
        (false, false) => (Kind::Gone, Kind::Put),
        (false, true) => (Kind::Gone, Kind::Patched),
        (true, false) => (Kind::LateGone, Kind::LatePut),
        (true, true) => (Kind::LateGone, Kind::LatePatched),
    };
    name.clear();
    if let Some(after) = change.after() {
        write!(name, "{}", if has_key { change.key() } else { after }).map_err(Error::fatal)?;
    }
    let handle = has_key.then(source_key).flatten().unwrap_or_default();

    for Copy { number: copy, access, .. } in &table.copies {
        let mut write = |kind, key: Row<'_>, row: Option<Row<'_>>| {
            digests.clear();
            for (index, value) in row.iter().flat_map(Row::values).enumerate() {
                let value = match value {
                    Value::Absent if has_key => None,
                    Value::Absent => Some(left_out(change, index, kind == gone)?),
                    given => Some(given),
                };
                bytes.clear();
                value.map(|value| access.write_value(index, value, bytes)).transpose()?;
                digests.push(value.map(|_| &bytes[..]));
            }
            bytes.clear();
            has_key.then(|| access.write_id(key, bytes)).transpose()?;
            let key = digests.key(*copy, has_key.then_some(bytes));
            let (cells, handle) = (digests.cells(), handle.as_bytes());
            pen.write(Entry { key, copy: *copy, kind, version: 0, cells, name, handle });
            Ok::<_, Error>(())
        };
        old.map(|old| write(gone, old, (!has_key).then_some(old))).transpose()?;
        change.after().map(|after| write(put, change.key(), Some(after))).transpose()?;
    }
    Ok(())
}

/// A row with no key goes by all of its values.
fn left_out(change: Change<'_>, index: usize, is_old: bool) -> Result<Value<'_>> {
    let column = &change.meta().schema().columns()[index];
    let value = match change.before() {
        _ if is_old => None,
        Some(before) => before.at(index).filter(|it| *it != Value::Absent),
        None if column.has_unknown_default() => None,
        None => column.default_value().or(column.is_nullable().then_some(Value::Null)),
    };
    value.ok_or_else(not_whole)
}

fn not_whole() -> Error {
    Error::fatal("it has no key, and the log gave only part of a row")
}
