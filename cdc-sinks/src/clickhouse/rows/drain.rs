//! Sends a buffer. The client waits for every earlier one of its table.

use std::collections::HashMap;

use cdc_core::Result;

use super::{Buffer, Shape, keyed::Draft, shape::write_end, versions::delete_before};
use crate::clickhouse::{
    client::Client,
    sql::{given, identifier, list},
};

/// Small changes of large rows can come to any size, so they are sent as they are filled.
const MOST_FILLED_BYTES: usize = 8 << 20;

pub(crate) async fn drain(buffer: Buffer, client: Client) -> Result<()> {
    let shape = buffer.shape.clone();
    let outcome = send(buffer, &shape, &client).await;
    outcome.map_err(|error| error.context(shape.schema.full_name()))
}

async fn send(buffer: Buffer, shape: &Shape, client: &Client) -> Result<()> {
    let Buffer { rows, unfinished, removals, truncated_at, swept_at, .. } = buffer;
    let writer = shape.writer(client);
    if let Some(version) = truncated_at {
        delete_before(version, &shape.target, &shape.layout, client).await?;
    }
    // Before the tombstones, since a row that has moved is filled from its old key.
    let filled = finish(unfinished.drafts.into_values(), shape, client).await?;
    if shape.placing.is_empty() {
        insert(vec![rows, filled], shape, &writer).await?;
    } else {
        // An insert commits a part at a time, and a replay cannot fill a row from its tombstone.
        insert(vec![filled], shape, &writer).await?;
        insert(vec![rows], shape, &writer).await?;
    }
    if let Some(version) = swept_at {
        delete_before(version, &shape.target, &shape.layout, client).await?;
    }
    displace(unfinished.displaced, shape, &writer).await?;
    // Under the lock, so that the receipts of an insert that is still running are seen.
    insert(vec![removals.resolve(shape, &writer).await?], shape, &writer).await
}

async fn insert(mut rows: Vec<Vec<u8>>, shape: &Shape, client: &Client) -> Result<()> {
    if rows.iter().all(Vec::is_empty) {
        return Ok(());
    }
    let (statement, header) = &shape.insert;
    rows.insert(0, header.clone());
    client.insert(statement, rows).await
}

/// Returns the rows that the drafts become, less any that it has sent.
async fn finish(
    drafts: impl Iterator<Item = Draft>,
    shape: &Shape,
    client: &Client,
) -> Result<Vec<u8>> {
    let write = |draft: &Draft, stored: &[Option<&[u8]>], out: &mut Vec<u8>| {
        let cells = draft.cells.iter().zip(stored);
        shape.write_cells(cells.map(|(own, stored)| own.as_deref().or(*stored)), out);
        write_end(draft.version, false, out);
    };
    let (width, key) = (shape.fields.len(), shape.schema.key());
    let (mut rows, nothing) = (Vec::new(), vec![None; width]);
    let mut by_base = HashMap::<_, Vec<_>>::new();
    for draft in drafts {
        match draft.cells.contains(&None) {
            true => by_base.entry(draft.base.clone()).or_default().push(draft),
            false => write(&draft, &nothing, &mut rows),
        }
    }
    if by_base.is_empty() {
        return Ok(rows);
    }

    let is_needed = |index: &usize| {
        key.contains(index) || by_base.values().flatten().any(|it| it.cells[*index].is_none())
    };
    let needed: Vec<_> = (0..width).filter(is_needed).collect();
    let (names, has_key) = (shape.names(needed.iter().copied()), shape.has_key(by_base.keys()));
    let sql = format!("SELECT {names} FROM {} FINAL WHERE {has_key}", shape.target);
    let mut answer = client.stream(&sql).await?;
    loop {
        let complete = |rest: &mut &[u8]| {
            let mut stored = vec![None; width];
            for index in &needed {
                stored[*index] = Some(shape.fields[*index].data_type.take(rest)?);
            }
            let base: Vec<_> = key.iter().filter_map(|at| stored[*at]).flatten().copied().collect();
            let drafts = by_base.remove(&base).unwrap_or_default();
            drafts.iter().for_each(|draft| write(draft, &stored, &mut rows));
            Some(())
        };
        if !answer.next_row(complete).await? {
            break;
        }
        if rows.len() > MOST_FILLED_BYTES {
            insert(vec![std::mem::take(&mut rows)], shape, &shape.writer(client)).await?;
        }
    }
    for _ in by_base.values().flatten() {
        shape.policy.warnings.raise(
            "clickhouse_row_unknown",
            format_args!(
                "an update of {} gave part of a row that the mirror lacks, and only a snapshot can \
                 bring it",
                shape.schema.full_name()
            ),
        );
    }
    Ok(rows)
}

/// Deletes each key from every place in which it is older than its change. It comes after the new
/// rows, so that a crash in between leaves a row twice and never not at all.
async fn displace(displaced: HashMap<Vec<u8>, u64>, shape: &Shape, client: &Client) -> Result<()> {
    if displaced.is_empty() {
        return Ok(());
    }
    let (key, Shape { target, layout, .. }) = (shape.schema.key(), shape);
    let indexes = || key.iter().chain(&shape.placing).copied();
    let (version, is_deleted) = (identifier(&layout.version), identifier(&layout.is_deleted));
    // Under aliases, no column can be taken for one of the other side's.
    let alias = |turn| format!("`cdc {turn}`");
    let aliased =
        indexes().enumerate().map(|(turn, at)| format!("{} AS {}", shape.names([at]), alias(turn)));
    let place = list((0..indexes().count()).map(alias));
    let same_key: Vec<_> =
        (0..key.len()).map(|turn| format!("{} = c{turn}", alias(turn))).collect();
    let types = key.iter().map(|index| shape.fields[*index].data_type.to_string());
    let bounds =
        displaced.iter().flat_map(|(key, bound)| key.iter().copied().chain(bound.to_le_bytes()));
    let sql = format!(
        "INSERT INTO {target} ({}, {version}, {is_deleted}) SELECT {place}, max(`cdc v`) + 1, 1 \
         FROM (SELECT {}, {version} AS `cdc v`, {is_deleted} AS `cdc d` FROM {target} WHERE {}) AS stored \
         JOIN {} AS bounds ON {} GROUP BY {place} \
         HAVING max(`cdc v`) < any(c{}) AND argMax(`cdc d`, `cdc v`) = 0",
        shape.names(indexes()),
        list(aliased),
        shape.has_key(displaced.keys()),
        given(types.chain(["UInt64".into()]), &bounds.collect::<Vec<_>>()),
        same_key.join(" AND "),
        key.len(),
    );
    client.execute(&sql).await
}
