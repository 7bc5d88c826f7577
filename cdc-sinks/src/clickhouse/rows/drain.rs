//! Sends a buffer. Every earlier one of its table has been sent.

use std::collections::HashMap;

use cdc_core::Result;

use super::{
    Buffer, Shape,
    keyed::{Draft, Unfinished},
    shape::write_end,
    versions::delete_before,
};
use crate::clickhouse::{client::Client, sql::identifier};

/// Small changes of large rows can come to any size, so they are sent as they are filled.
const MOST_FILLED_BYTES: usize = 8 << 20;

pub(crate) async fn drain(buffer: Buffer, client: Client) -> Result<()> {
    let shape = buffer.shape.clone();
    let outcome = send(buffer, &shape, &client).await;
    outcome.map_err(|error| error.context(shape.schema.full_name()))
}

async fn send(buffer: Buffer, shape: &Shape, client: &Client) -> Result<()> {
    let Buffer { rows, mut unfinished, removals, truncated_at, swept_at, .. } = buffer;
    // An insert that a killed process sent must not land after a truncate.
    let writer = client.locking(&shape.target);
    if let Some(version) = truncated_at {
        delete_before(version, &shape.target, &shape.layout, client).await?;
    }
    // Before the tombstones, since a row that has moved is filled from its old key.
    let filled = finish(unfinished.drafts.drain().map(|(_, draft)| draft), shape, client).await?;
    insert(vec![rows, filled], shape, &writer).await?;
    if let Some(version) = swept_at {
        delete_before(version, &shape.target, &shape.layout, client).await?;
    }
    displace(unfinished, shape, &writer).await?;
    insert(vec![removals.resolve(shape, client).await?], shape, &writer).await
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
            insert(vec![std::mem::take(&mut rows)], shape, &client.locking(&shape.target)).await?;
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

/// Deletes these keys from every place that the buffer did not write them to. It comes after the
/// new rows, so that a crash in between leaves a row twice and never not at all.
async fn displace(unfinished: Unfinished, shape: &Shape, client: &Client) -> Result<()> {
    let Unfinished { displaced, first_version: Some(first), .. } = unfinished else {
        return Ok(());
    };
    if displaced.is_empty() {
        return Ok(());
    }
    let place = shape.names(shape.schema.key().iter().chain(&shape.placing).copied());
    let (version, is_deleted) =
        (identifier(&shape.layout.version), identifier(&shape.layout.is_deleted));
    let (target, has_key) = (&shape.target, shape.has_key(displaced.iter()));
    let sql = format!(
        "INSERT INTO {target} ({place}, {version}, {is_deleted}) \
         SELECT {place}, max({version}) + 1, 1 FROM {target} WHERE {has_key} GROUP BY {place} \
         HAVING max({version}) < {first} AND argMax({is_deleted}, {version}) = 0"
    );
    client.execute(&sql).await
}
