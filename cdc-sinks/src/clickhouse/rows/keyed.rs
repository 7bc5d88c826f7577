//! The rows of a table that has a key.
//!
//! A row's `_version` is twice its change's version, plus one. That leaves a number just below for
//! the tombstone in its old place, which must lose if the two places turn out to be one.

use std::{collections::HashMap, sync::atomic::Ordering::Relaxed};

use cdc_core::{Op, Result, Row, Value};

use super::{Buffer, RowEncoder, buffer::OVERHEAD};
use crate::{
    clickhouse::{
        client::Client,
        sql::{given, identifier, list},
    },
    mirror::{Cell, Delete, Upsert},
};

pub(super) fn tombstone_version(version: u64) -> u64 {
    2 * version
}

/// The keys whose rows from before a `_version` are to be deleted, wherever they are.
#[derive(Clone, Default)]
pub(super) struct Displaced {
    keys: HashMap<Vec<u8>, u64>,
    pub(super) bytes: usize,
}

impl Buffer {
    #[inline]
    pub(super) fn upsert_keyed(&mut self, row: &Upsert<'_>) -> Result<bool> {
        let version = tombstone_version(row.meta.version());
        if !self.encoder.write_row(row, &mut self.rows)? {
            return Ok(false);
        }
        self.encoder.write_end(version + 1, false, &mut self.rows);
        if !self.encoder.placing.is_empty() {
            self.leave_old_place(row, version)?;
        }
        Ok(true)
    }

    fn leave_old_place(&mut self, row: &Upsert<'_>, version: u64) -> Result<()> {
        let encoder = &*self.encoder;
        // What was looked up, or left blank, may not be what the source has.
        let is_given =
            |index: &usize| matches!(row.cells[*index], Cell::Value(it) if it != Value::Absent);
        encoder.may_be_misplaced.fetch_or(!encoder.placing.iter().all(is_given), Relaxed);
        match (row.op, encoder.known_place(row.before)) {
            (Op::Insert, _) => {}
            (Op::Read, _) if !encoder.may_be_misplaced.load(Relaxed) && !encoder.is_shared => {}
            (_, Some(before)) => {
                let is_same = |index: &usize| matches!(row.cells[*index], Cell::Value(new) if Some(new) == before.at(*index));
                if !encoder.placing.iter().all(is_same) {
                    encoder.write_tombstone(row.key, Some(before), &mut self.rows)?;
                    encoder.write_end(version, true, &mut self.rows);
                }
            }
            (_, None) => self.displaced.add(encoder, row.key, version)?,
        }
        Ok(())
    }

    #[inline]
    pub(super) fn delete_keyed(&mut self, row: &Delete<'_>) -> Result<()> {
        let (encoder, version) = (&*self.encoder, tombstone_version(row.meta.version()));
        // An insert commits a partition at a time, and a replay cannot fill a row that has moved
        // from the tombstone of its old key. A search comes after the insert.
        let may_come_first = row.before.is_none() && encoder.layout.partition_by.is_some();
        let is_placed =
            encoder.placing.is_empty() || row.before.is_some_and(|it| encoder.is_placed(it));
        // A search does not find the row if another partition lags, so that needs both.
        if is_placed && (!may_come_first || encoder.is_shared) {
            encoder.write_tombstone(row.key, row.before, &mut self.rows)?;
            encoder.write_end(version, true, &mut self.rows);
        }
        if !is_placed || may_come_first || (encoder.is_shared && !encoder.placing.is_empty()) {
            self.displaced.add(encoder, row.key, version)?;
        }
        Ok(())
    }
}

impl RowEncoder {
    fn is_placed(&self, row: Row<'_>) -> bool {
        self.placing.iter().all(|index| row.at(*index).is_some_and(|it| it != Value::Absent))
    }

    /// The old row, if it says where the mirror has it. One that moved from another partition's key
    /// may have been filled in too early or late.
    fn known_place<'a>(&self, before: Option<Row<'a>>) -> Option<Row<'a>> {
        before.filter(|row| self.is_placed(*row) && !self.is_shared)
    }
}

impl Displaced {
    fn add(&mut self, encoder: &RowEncoder, key: Row<'_>, version: u64) -> Result<()> {
        let mut id = Vec::new();
        encoder.write_key(key, &mut id)?;
        self.bytes += id.len() + OVERHEAD;
        let bound = self.keys.entry(id).or_default();
        *bound = version.max(*bound);
        Ok(())
    }

    /// Deletes each key from every place in which it is older than its change. It comes after the new
    /// rows, so that a crash in between leaves a row twice and never not at all.
    pub(super) async fn send(self, encoder: &RowEncoder, client: &Client) -> Result<()> {
        if self.keys.is_empty() {
            return Ok(());
        }
        let (key, RowEncoder { scope, layout, .. }) = (encoder.schema.key(), encoder);
        let (target, (origin_column, origin)) = (&scope.table, &scope.copied);
        let indexes = || key.iter().chain(&encoder.placing).copied();
        let (version, is_deleted) = (identifier(&layout.version), identifier(&layout.is_deleted));
        let name = |index: usize| identifier(&encoder.fields[index].name);
        // Under aliases, no column can be taken for one of the other side's.
        let alias = |turn| format!("`cdc {turn}`");
        let aliased =
            indexes().enumerate().map(|(turn, at)| format!("{} AS {}", name(at), alias(turn)));
        let place = list((0..indexes().count()).map(alias));
        let same_key: Vec<_> =
            (0..key.len()).map(|turn| format!("{} = c{turn}", alias(turn))).collect();
        let types = key.iter().map(|index| encoder.fields[*index].data_type.to_string());
        let bounds = self
            .keys
            .iter()
            .flat_map(|(key, bound)| key.iter().copied().chain(bound.to_le_bytes()));
        let sql = format!(
            "INSERT INTO {target} ({origin_column}{}, {version}, {is_deleted}) SELECT {origin}{place}, max(`cdc v`) + 1, 1 \
         FROM (SELECT {}, {version} AS `cdc v`, {is_deleted} AS `cdc d` FROM {target} WHERE {}) AS stored \
         JOIN {} AS bounds ON {} GROUP BY {place} \
         HAVING max(`cdc v`) < any(c{}) AND argMax(`cdc d`, `cdc v`) = 0",
            list(indexes().map(name)),
            list(aliased),
            encoder.has_key(self.keys.keys().map(Vec::as_slice)),
            given(types.chain(["UInt64".into()]), &bounds.collect::<Vec<_>>()),
            same_key.join(" AND "),
            key.len(),
        );
        client.execute(&sql).await
    }
}
