//! Sends a buffer. The client waits for every earlier one of its table.

use std::collections::HashMap;

use cdc_core::Result;

use super::{Buffer, RowEncoder, encoder::write_end, keyed::PartialRow, versions::delete_before};
use crate::clickhouse::{
    client::Client,
    sql::{given, identifier, list},
};

/// Small changes of large rows can come to any size, so they are sent as they are filled.
const MOST_FILLED_BYTES: usize = 8 << 20;

pub(crate) async fn drain(buffer: Buffer, client: Client) -> Result<()> {
    let encoder = buffer.encoder.clone();
    let outcome = send(buffer, &encoder, &client).await;
    outcome.map_err(|error| error.context(encoder.schema.full_name()))
}

async fn send(buffer: Buffer, encoder: &RowEncoder, client: &Client) -> Result<()> {
    let Buffer { rows, unfinished, removals, truncated_at, swept_at, .. } = buffer;
    let writer = encoder.writer(client);
    if let Some(version) = truncated_at {
        delete_before(version, &encoder.target, &encoder.layout, client).await?;
    }
    // Before the tombstones, since a row that has moved is filled from its old key.
    let filled = finish(unfinished.drafts.into_values(), encoder, client).await?;
    if encoder.placing.is_empty() {
        insert(vec![rows, filled], encoder, &writer).await?;
    } else {
        // An insert commits a part at a time, and a replay cannot fill a row from its tombstone.
        insert(vec![filled], encoder, &writer).await?;
        insert(vec![rows], encoder, &writer).await?;
    }
    if let Some(version) = swept_at {
        delete_before(version, &encoder.target, &encoder.layout, client).await?;
    }
    displace(unfinished.displaced, encoder, &writer).await?;
    // Under the lock, so that the receipts of an insert that is still running are seen.
    insert(vec![removals.resolve(encoder, &writer).await?], encoder, &writer).await
}

async fn insert(mut rows: Vec<Vec<u8>>, encoder: &RowEncoder, client: &Client) -> Result<()> {
    if rows.iter().all(Vec::is_empty) {
        return Ok(());
    }
    let (statement, header) = &encoder.insert;
    rows.insert(0, header.clone());
    client.insert(statement, rows).await
}

/// Completes the partial rows from the mirror, and returns those that it has not sent yet.
async fn finish(
    drafts: impl Iterator<Item = PartialRow>,
    encoder: &RowEncoder,
    client: &Client,
) -> Result<Vec<u8>> {
    let write = |draft: &PartialRow, stored: &[Option<&[u8]>], out: &mut Vec<u8>| {
        let cells = draft.cells.iter().zip(stored);
        encoder.write_cells(cells.map(|(own, stored)| own.as_deref().or(*stored)), out);
        write_end(draft.version, false, out);
    };
    let (width, key) = (encoder.fields.len(), encoder.schema.key());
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
    let (names, has_key) = (encoder.names(needed.iter().copied()), encoder.has_key(by_base.keys()));
    let sql = format!("SELECT {names} FROM {} FINAL WHERE {has_key}", encoder.target);
    let mut answer = client.stream(&sql).await?;
    loop {
        let complete = |rest: &mut &[u8]| {
            let mut stored = vec![None; width];
            for index in &needed {
                stored[*index] = Some(encoder.fields[*index].data_type.take(rest)?);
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
            insert(vec![std::mem::take(&mut rows)], encoder, &encoder.writer(client)).await?;
        }
    }
    for _ in by_base.values().flatten() {
        encoder.policy.warnings.raise(
            "clickhouse_row_unknown",
            format_args!(
                "an update of {} gave part of a row that the mirror lacks, and only a snapshot can \
                 bring it",
                encoder.schema.full_name()
            ),
        );
    }
    Ok(rows)
}

/// Deletes each key from every place in which it is older than its change. It comes after the new
/// rows, so that a crash in between leaves a row twice and never not at all.
async fn displace(
    displaced: HashMap<Vec<u8>, u64>,
    encoder: &RowEncoder,
    client: &Client,
) -> Result<()> {
    if displaced.is_empty() {
        return Ok(());
    }
    let (key, RowEncoder { target, layout, .. }) = (encoder.schema.key(), encoder);
    let indexes = || key.iter().chain(&encoder.placing).copied();
    let (version, is_deleted) = (identifier(&layout.version), identifier(&layout.is_deleted));
    // Under aliases, no column can be taken for one of the other side's.
    let alias = |turn| format!("`cdc {turn}`");
    let aliased = indexes()
        .enumerate()
        .map(|(turn, at)| format!("{} AS {}", encoder.names([at]), alias(turn)));
    let place = list((0..indexes().count()).map(alias));
    let same_key: Vec<_> =
        (0..key.len()).map(|turn| format!("{} = c{turn}", alias(turn))).collect();
    let types = key.iter().map(|index| encoder.fields[*index].data_type.to_string());
    let bounds =
        displaced.iter().flat_map(|(key, bound)| key.iter().copied().chain(bound.to_le_bytes()));
    let sql = format!(
        "INSERT INTO {target} ({}, {version}, {is_deleted}) SELECT {place}, max(`cdc v`) + 1, 1 \
         FROM (SELECT {}, {version} AS `cdc v`, {is_deleted} AS `cdc d` FROM {target} WHERE {}) AS stored \
         JOIN {} AS bounds ON {} GROUP BY {place} \
         HAVING max(`cdc v`) < any(c{}) AND argMax(`cdc d`, `cdc v`) = 0",
        encoder.names(indexes()),
        list(aliased),
        encoder.has_key(displaced.keys()),
        given(types.chain(["UInt64".into()]), &bounds.collect::<Vec<_>>()),
        same_key.join(" AND "),
        key.len(),
    );
    client.execute(&sql).await
}
