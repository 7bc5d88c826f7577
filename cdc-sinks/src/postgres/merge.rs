//! Applies a buffer in a few statements, whatever its size.

use std::{
    collections::{HashMap, hash_map::Entry},
    pin::pin,
};

use bytes::Bytes;
use cdc_core::Result;
use cdc_postgres::sql::{Session, classify, identifier};
use futures::{SinkExt, TryStreamExt};

use super::{
    definition::{Attribute, Definition},
    link::code,
    rows::{Action, Write},
    shape::{Shape, Slot, cells, list, matching},
    store::Store,
    sweep,
};

const COPY_CHUNK_BYTES: usize = 64 << 10;
/// Fewer rows are not worth a statement of their own.
const FEWEST_COPIED: usize = 100;

/// Each is slower than the one before, and gets past a violation of a unique index that the other meets.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    /// New rows are copied, since only a replay brings them twice.
    Copy,
    Upsert,
    /// Old rows go before any new one comes, so that they can trade the values of a unique column.
    Replace,
}

/// What has the same effect if its deletions come first.
pub(super) fn net<'a>(
    writes: impl ExactSizeIterator<Item = Write<'a>>,
    is_keyless: bool,
) -> Vec<Write<'a>> {
    let mut kept: Vec<Option<Write<'_>>> = Vec::with_capacity(writes.len());
    // By id, the latest write that a later one can take the place of. Each links to the one before.
    let (mut latest, mut earlier) = (HashMap::with_capacity(writes.len()), HashMap::new());
    for mut write in writes {
        match (latest.entry(write.id), is_keyless, write.action) {
            (Entry::Vacant(_), true, Action::Delete) => {}
            (Entry::Vacant(entry), ..) => _ = entry.insert(kept.len()),
            (Entry::Occupied(mut entry), true, Action::Delete) => {
                kept[*entry.get()] = None;
                match earlier.remove(entry.get()) {
                    Some(index) => entry.insert(index),
                    None => entry.remove(),
                };
                continue;
            }
            (Entry::Occupied(mut entry), true, _) => {
                earlier.insert(kept.len(), entry.insert(kept.len()));
            }
            (Entry::Occupied(mut entry), false, action) => {
                let index = entry.insert(kept.len());
                let replaced = kept[index].take();
                if action != Action::Delete {
                    let is_new = replaced.is_some_and(|it| it.action == Action::Insert);
                    write.action = if is_new { Action::Insert } else { Action::Upsert };
                }
            }
        }
        kept.push(Some(write));
    }
    kept.into_iter().flatten().collect()
}

pub(super) async fn apply(store: &Store, shape: &Shape, writes: &[Write<'_>]) -> Result<()> {
    let is_tracked = store.tracked.lock().await.contains(&shape.oid);
    let count = |action| writes.iter().filter(|it| it.action == action).count();
    let has_identity =
        |index: usize| shape.fields[index].own.is_identity && !shape.key.contains(&index);
    let mut method = match () {
        () if shape.key.is_empty() => Method::Copy,
        () if (0..shape.fields.len()).any(has_identity) => Method::Replace,
        () if count(Action::Insert) >= FEWEST_COPIED && !is_tracked => Method::Copy,
        () => Method::Upsert,
    };
    let deleted = loop {
        let work = |session| async move {
            let deleted = attempt(&session, shape, writes, (method, is_tracked)).await?;
            if is_tracked {
                sweep::note(&session, shape, writes).await?;
            }
            Ok(deleted)
        };
        method = match (store.link.write(work).await, method) {
            (Ok(deleted), _) => break deleted,
            (Err(error), _) if !matches!(code(&error), "23505" | "23P01") => return Err(error),
            (_, Method::Copy) if !shape.key.is_empty() => Method::Upsert,
            (_, Method::Upsert) => Method::Replace,
            (Err(error), _) => {
                return Err(error.with_hint("drop that index, which the source's rows do not obey"));
            }
        };
    };
    // Once the user has widened a column, a row that was written before is no longer found by its values.
    let may_be_left = shape.key.is_empty() && shape.fields.iter().any(|it| it.side.is_some());
    match &store.link.cx {
        Some(cx) if may_be_left && deleted < count(Action::Delete) as u64 => {
            cx.snapshot_soon(&shape.table).await
        }
        _ => Ok(()),
    }
}

/// Returns how many rows its deletions have found.
async fn attempt(
    session: &Session,
    shape: &Shape,
    writes: &[Write<'_>],
    (method, is_tracked): (Method, bool),
) -> Result<u64> {
    let Shape { name, key, .. } = shape;
    let is_copied =
        |it: &&Write<'_>| method == Method::Copy && (key.is_empty() || it.action == Action::Insert);
    let (gone, written): (Vec<_>, Vec<_>) =
        writes.iter().partition(|it| it.action == Action::Delete);
    let (copied, merged): (Vec<&Write<'_>>, Vec<_>) = written.into_iter().partition(is_copied);

    let ids = shape.id_slots();
    let delete = |rows: &str| match key.is_empty() {
        true => sweep::delete_equal(shape, rows, &gone),
        false => format!("DELETE FROM {name} t USING {rows} WHERE {}", matching(&ids)),
    };
    let deleted = run(session, delete, &ids, gone.iter().map(|it| (0, it.id)).collect()).await?;

    let (slots, rows) = (
        shape.slots_of(|it| !it.is_generated),
        Vec::from_iter(merged.iter().map(|it| (0, it.row))),
    );
    let settable = slots.iter().filter(|it| method != Method::Replace && !it.column.is_identity);
    let action = match list(settable, |it| format!("{0} = excluded.{0}", it.name())) {
        settings if settings.is_empty() => "NOTHING".into(),
        settings => format!("UPDATE SET {settings}"),
    };
    if method == Method::Replace {
        replace(session, shape, &rows, is_tracked).await?;
    }
    let upsert = |rows: &str| {
        let (names, values) = (list(&slots, Slot::name), list(&slots, Slot::given));
        format!(
            "INSERT INTO {name} ({names}) OVERRIDING SYSTEM VALUE SELECT {values} FROM {rows} \
             ON CONFLICT ({}) DO {action}",
            list(&ids, Slot::name)
        )
    };
    run(session, upsert, &slots, rows).await?;
    if !copied.is_empty() {
        copy(session, shape, &slots, &copied).await?;
    }
    Ok(deleted)
}

/// Writes those of these rows whose keys the table has.
async fn replace(
    session: &Session,
    shape: &Shape,
    rows: &[(u64, &str)],
    is_tracked: bool,
) -> Result<()> {
    let (name, all) = (&shape.name, shape.slots_of(|_| true));
    let Some(table) = Definition::of(session, name).await? else { return Ok(()) };
    table.check_triggers(name)?;
    let is_key =
        |column: &Attribute| shape.key.iter().any(|it| shape.fields[*it].own.name == column.name);
    let same_key = matching(&shape.slots_of(is_key));

    // A row that the snapshot has not brought yet may be stale, and would keep it from its end.
    for index in table.keys.iter().filter(|_| is_tracked) {
        let unique = shape.slots_of(|it| index.columns.contains(&it.name));
        let evict = |rows: &str| {
            let (same_values, is_stale) = (matching(&unique), sweep::is_unconfirmed(shape));
            format!(
                "DELETE FROM {name} t USING {rows} WHERE {same_values} AND {is_stale} \
                 AND NOT EXISTS (SELECT FROM {rows} WHERE {same_key})"
            )
        };
        if unique.len() == index.columns.len() {
            run(session, evict, &all, rows.into()).await?;
        }
    }

    let slots = shape.slots_of(|it| !it.is_generated);
    let (mut names, mut values) = (list(&slots, Slot::name), list(&slots, Slot::given));
    let is_users =
        |it: &&Attribute| !it.is_generated && all.iter().all(|slot| slot.column.name != it.name);
    for own in table.columns.iter().filter(is_users).map(|it| identifier(&it.name)) {
        names += &format!(", {own}");
        values += &format!(", t.{own}");
    }
    // The sort takes in every deleted row before it gives out one.
    let sql = |rows: &str| {
        format!(
            "WITH old AS (DELETE FROM {name} t USING {rows} WHERE {same_key} RETURNING {values}) \
             INSERT INTO {name} ({names}) OVERRIDING SYSTEM VALUE SELECT * FROM old ORDER BY random()"
        )
    };
    run(session, sql, &all, rows.into()).await.map(drop)
}

/// As [`Shape::given`], for a statement that is needless with no rows. Returns how many it has changed.
pub(super) async fn run(
    session: &Session,
    sql: impl FnOnce(&str) -> String,
    slots: &[Slot<'_>],
    rows: Vec<(u64, &str)>,
) -> Result<u64> {
    if rows.is_empty() {
        return Ok(0);
    }
    let mut answer = pin!(Shape::given(session, sql, slots, rows).await?);
    answer.try_next().await.map_err(classify)?;
    Ok(answer.rows_affected().unwrap_or(0))
}

async fn copy(
    session: &Session,
    shape: &Shape,
    slots: &[Slot<'_>],
    rows: &[&Write<'_>],
) -> Result<()> {
    let sql = format!("COPY {} ({}) FROM STDIN", shape.name, list(slots, Slot::name));
    let mut sink = pin!(session.copy_in::<_, Bytes>(&sql).await.map_err(classify)?);
    let (mut chunk, mut own) = (String::with_capacity(2 * COPY_CHUNK_BYTES), Vec::new());
    for Write { row, .. } in rows {
        own.clear();
        own.extend(cells(row));
        let is_plain =
            !row.bytes().fold(false, |any, it| any | matches!(it, b'\\' | b'\t' | b'\n' | b'\r'));
        for (index, slot) in slots.iter().enumerate() {
            chunk.extend((index > 0).then_some('\t'));
            match slot.value(&own) {
                None => chunk += r"\N",
                Some(text) if is_plain => chunk += text,
                Some(text) => {
                    chunk += &text
                        .replace('\\', r"\\")
                        .replace('\t', r"\t")
                        .replace('\n', r"\n")
                        .replace('\r', r"\r")
                }
            }
        }
        chunk.push('\n');
        if chunk.len() >= COPY_CHUNK_BYTES {
            let full = std::mem::replace(&mut chunk, String::with_capacity(2 * COPY_CHUNK_BYTES));
            sink.send(full.into()).await.map_err(classify)?;
        }
    }
    sink.send(chunk.into()).await.map_err(classify)?;
    sink.finish().await.map(drop).map_err(classify)
}
