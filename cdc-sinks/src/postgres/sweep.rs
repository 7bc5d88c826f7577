//! Deletes the rows that a snapshot has not brought, from a table that has no versions.
//!
//! While a table that had rows is read again it is *tracked*: each write leaves a digest of its id and its
//! version in `cdc_mirror_rows`. The sweep keeps as many rows of each id as have been written since the
//! snapshot began. A table that was empty at that point needs none of this.

use cdc_core::Result;
use cdc_postgres::sql::{Session, classify};

use super::{
    link::{execute, exists},
    merge::run,
    records::RECORDS,
    rows::{Action, Write},
    shape::{Field, Shape, Slot, cells, list, matching, value_of},
};

pub(super) const WRITTEN: &str = "cdc.cdc_mirror_rows";

/// SQL for the digest of the table's row `t`, and of the given row `s`. Not every type has an `=`.
fn digests(shape: &Shape) -> [String; 2] {
    let mut slots = shape.id_slots();
    slots.retain(|it| !shape.key.is_empty() || !it.column.is_generated);
    slots.sort_by_key(Slot::name);
    [list(&slots, |it| format!("t.{}", it.name())), list(&slots, Slot::given)]
        .map(|values| format!("sha256(textsend(ROW({values})::text))"))
}

/// SQL that deletes from a table by a query of each digest's `count`: so many, or with `keeps` all others.
/// Only the rows that pass `filter` are looked at.
fn delete_counted(
    (table, filter): (&str, &str),
    (digest, order): (&str, &str),
    counts: &str,
    keeps: bool,
) -> String {
    let (join, comparison) = if keeps { ("LEFT JOIN", ">") } else { ("JOIN", "<=") };
    format!(
        "DELETE FROM {table} WHERE (tableoid, ctid) IN (SELECT part, place FROM ( \
           SELECT t.tableoid AS part, t.ctid AS place, c.count, row_number() OVER (PARTITION BY c.id {order}) \
           FROM (SELECT tableoid, ctid, * FROM {table} t WHERE {filter} OFFSET 0) t \
           {join} ({counts}) c (id, count) ON c.id = {digest}) numbered \
         WHERE row_number {comparison} coalesce(count, 0))"
    )
}

fn counts_of(digest: &str, rows: &str) -> String {
    format!("SELECT {digest}, count(*) FROM {rows} GROUP BY 1")
}

/// SQL that deletes one row of a table with no key for each of the given ones.
pub(super) fn delete_equal(shape: &Shape, rows: &str, gone: &[&Write<'_>]) -> String {
    // A digest is slow and has no index, so columns that need none narrow the search first.
    let mut has_null = vec![false; shape.fields.len()];
    for Write { id, .. } in gone {
        has_null.iter_mut().zip(cells(id)).for_each(|(has, cell)| *has |= value_of(cell).is_none());
    }
    let mut slots = shape.id_slots();
    let narrows = |(it, has_null): (&Field, &bool)| {
        (!has_null && it.data_type.has_equality()).then_some(it.own.name.clone())
    };
    let names: Vec<_> = shape.fields.iter().zip(&has_null).filter_map(narrows).collect();
    slots.retain(|it| !it.column.is_generated && names.contains(&it.column.name));
    let filter = match slots.is_empty() {
        true => "true".into(),
        false => format!("EXISTS (SELECT FROM {rows} WHERE {})", matching(&slots)),
    };
    let [stored, given] = digests(shape);
    delete_counted((&shape.name, &filter), (&stored, ""), &counts_of(&given, rows), false)
}

/// For a tracked table. A deletion takes the newest of equal rows.
pub(super) async fn note(session: &Session, shape: &Shape, writes: &[Write<'_>]) -> Result<()> {
    let (oid, slots, [_, given]) = (shape.oid, shape.id_slots(), digests(shape));
    let ids = |are_gone| {
        let own = writes.iter().filter(|it| (it.action == Action::Delete) == are_gone);
        own.map(|it| (it.version, it.id)).collect()
    };
    if shape.key.is_empty() {
        let own = format!("mirror = {oid}::regclass");
        let forget = |rows: &str| {
            delete_counted(
                (WRITTEN, &own),
                ("t.id", "ORDER BY version DESC"),
                &counts_of(&given, rows),
                false,
            )
        };
        run(session, forget, &slots, ids(true)).await?;
    }
    let insert =
        |rows: &str| format!("INSERT INTO {WRITTEN} SELECT {oid}, {given}, number FROM {rows}");
    run(session, insert, &slots, ids(false)).await.map(drop)
}

/// SQL that is true if the row `t` of a tracked table has not been written since the latest snapshot began.
pub(super) fn is_unconfirmed(shape: &Shape) -> String {
    let ([stored, _], oid) = (digests(shape), shape.oid);
    format!(
        "NOT EXISTS (SELECT FROM {WRITTEN} w JOIN {RECORDS} r USING (mirror) \
         WHERE mirror = {oid}::regclass AND w.version >= r.read_since AND w.id = {stored})"
    )
}

/// SQL that ends the tracking of a table. With a version, none of its rows is older than that.
pub(super) fn untrack(oid: u32, oldest: Option<u64>) -> String {
    let oldest = oldest.map_or(0, |it| it.min(i64::MAX as u64));
    format!(
        "DELETE FROM {WRITTEN} WHERE mirror = {oid}::regclass; \
         UPDATE {RECORDS} SET tracked_since = NULL, oldest = greatest(oldest, {oldest}) WHERE mirror = {oid}::regclass"
    )
}

/// SQL that tracks a table, unless it is tracked already.
pub(super) fn track(oid: u32, since: u64) -> String {
    format!(
        "UPDATE {RECORDS} SET tracked_since = least(tracked_since, {since}), read_since = {since} \
         WHERE mirror = {oid}::regclass"
    )
}

/// At a snapshot's start. Returns whether the table is tracked.
pub(super) async fn prepare(
    session: &Session,
    (oid, name): (u32, &str),
    version: u64,
) -> Result<bool> {
    let has_rows = exists(session, &format!("SELECT FROM {name}")).await?;
    let sql = if has_rows { track(oid, version) } else { untrack(oid, Some(version)) };
    execute(session, &sql).await.map(|()| has_rows)
}

/// Returns false, and does nothing, if the table has not been tracked for so long.
pub(super) async fn sweep(session: &Session, shape: &Shape, since: u64) -> Result<bool> {
    let oid = shape.oid;
    let sql = format!(
        "SELECT oldest >= {since}, coalesce(tracked_since <= {since}, false) FROM {RECORDS} WHERE mirror = {oid}::regclass"
    );
    let row = session.query_typed_one(&sql, &[]).await.map_err(classify)?;
    let [is_clean, is_tracked] = [0, 1].map(|index| row.try_get(index).is_ok_and(|it| it));
    if !is_clean && is_tracked {
        let recent = format!("{WRITTEN} WHERE mirror = {oid}::regclass AND version >= {since}");
        let [stored, _] = digests(shape);
        // With no statistics the server could compare each row with each, so it must hash.
        let delete =
            delete_counted((&shape.name, "true"), (&stored, ""), &counts_of("id", &recent), true);
        execute(
            session,
            &format!("SET LOCAL enable_nestloop = off; {delete}; SET LOCAL enable_nestloop = on"),
        )
        .await?;
    }
    if is_clean || is_tracked {
        execute(session, &untrack(oid, Some(since))).await?;
    }
    Ok(is_clean || is_tracked)
}
