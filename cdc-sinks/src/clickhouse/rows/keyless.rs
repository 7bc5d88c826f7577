//! The rows of a table with no key, in which equal rows must stay apart.
//!
//! Each row goes by the id of the change that made it, so a replay writes the same row again. A
//! delete takes any one row with the old values. It must not take a second on a replay, so it leaves
//! a receipt in the same part: a deleted row under its own id. And the replayed insert must not
//! bring the row back, so a tombstone outranks every version.
//!
//! A row is found by an index of its hash. One that a schema change has given other bytes is not, so
//! whatever is left is then sought by a scan.

use std::collections::{HashMap, HashSet};

use cdc_core::Result;

use super::{Buffer, RowEncoder, buffer::OVERHEAD};
use crate::{
    clickhouse::{
        client::Client,
        sql::{given, identifier},
        tables::HASH,
        values::{take_string, write_string},
    },
    mirror::{Delete, Upsert},
};

/// Added to the version of a tombstone.
pub(super) const FINAL: u64 = 1 << 63;

#[derive(Clone, Default)]
pub(super) struct Removals {
    /// By the old row's values.
    by_values: HashMap<Vec<u8>, Vec<Receipt>>,
    /// The ids of the rows that have been chosen.
    victims: HashSet<Vec<u8>>,
    pub(super) bytes: usize,
}

#[derive(Clone)]
struct Receipt {
    id: String,
    version: u64,
}

fn strings<'a>(items: impl Iterator<Item = &'a [u8]>) -> String {
    let mut rows = Vec::new();
    items.for_each(|item| write_string(item, &mut rows));
    given(["String".into()], &rows)
}

fn numbers(items: impl Iterator<Item = u32>) -> String {
    given(["UInt32".into()], &items.flat_map(u32::to_le_bytes).collect::<Vec<_>>())
}

impl RowEncoder {
    /// `values` are a whole row's, here and below.
    fn hash(&self, values: &[u8]) -> Option<u32> {
        let (mut rest, fields) = (values, self.fields.iter().take(self.hashed_fields?));
        fields.for_each(|field| _ = field.take(&mut rest));
        Some(crc32fast::hash(&values[..values.len() - rest.len()]))
    }

    fn write_deleted(&self, mut values: &[u8], id: &[u8], version: u64, out: &mut Vec<u8>) {
        for field in &self.fields {
            match field.take(&mut values).filter(|_| field.is_in_tombstone) {
                Some(value) => out.extend_from_slice(value),
                None => field.write_blank(out),
            }
        }
        out.extend(self.hashed_fields.iter().flat_map(|_| 0u32.to_le_bytes()));
        write_string(id, out);
        self.write_end(version, true, out);
    }
}

impl Buffer {
    pub(super) fn insert_keyless(&mut self, row: &Upsert<'_>) -> Result<bool> {
        let (Self { encoder, rows, .. }, meta) = (self, row.meta);
        let start = rows.len();
        let fits = encoder.write_row(row, rows)?;
        if fits {
            let hash = encoder.hash(&rows[start..]);
            rows.extend(hash.into_iter().flat_map(u32::to_le_bytes));
            write_string(meta.id().to_string().as_bytes(), rows);
            encoder.write_end(meta.version(), false, rows);
        }
        Ok(fits)
    }
}

impl Removals {
    pub(super) fn add(&mut self, encoder: &RowEncoder, Delete { meta, before, .. }: &Delete<'_>) {
        let mut values = Vec::new();
        for (index, value) in before.iter().flat_map(|row| row.values()).enumerate() {
            encoder.write_old(index, value, &mut values);
        }
        // The id alone is that of an update's new row.
        let receipt = Receipt { id: format!("{}-", meta.id()), version: meta.version() };
        self.bytes += values.len() + receipt.id.len() + 3 * OVERHEAD;
        self.by_values.entry(values).or_default().push(receipt);
    }

    /// The tombstones and receipts to insert. The buffer's rows must be in the mirror.
    pub(super) async fn resolve(
        mut self,
        encoder: &RowEncoder,
        client: &Client,
    ) -> Result<Vec<u8>> {
        let (Some(id), false) = (&encoder.layout.id, self.by_values.is_empty()) else {
            return Ok(Vec::new());
        };
        let (target, own, id) = (&encoder.scope.table, &encoder.scope.condition, identifier(id));
        let ids = strings(self.by_values.values().flatten().map(|receipt| receipt.id.as_bytes()));
        let done = format!("SELECT {id} FROM {target} WHERE {own} AND {id} IN {ids}");
        let mut done: HashSet<_> =
            client.rows::<(String,)>(&done).await?.into_iter().map(|it| it.0).collect();
        // From Kafka, a delete and its repeat can be in one buffer.
        self.by_values.retain(|_, receipts| {
            receipts.retain(|receipt| done.insert(receipt.id.clone()));
            !receipts.is_empty()
        });
        let mut rows = Vec::new();
        if encoder.hashed_fields.is_some() {
            let hashes = numbers(self.by_values.keys().filter_map(|values| encoder.hash(values)));
            let indexed = format!(
                "{own} AND {id} IN (SELECT {id} FROM {target} WHERE {own} AND {HASH} IN {hashes})"
            );
            self.take_victims(encoder, client, (&id, &indexed), &mut rows).await?;
        }
        self.take_victims(encoder, client, (&id, own), &mut rows).await?;
        // A row from before its side column has nothing there.
        let mut has_other_form = false;
        for (values, receipts) in std::mem::take(&mut self.by_values) {
            let plain = without_sides(encoder, &values);
            has_other_form |= plain != values;
            self.by_values.entry(plain).or_default().extend(receipts);
        }
        if has_other_form {
            self.take_victims(encoder, client, (&id, own), &mut rows).await?;
        }

        // The mirror never had these rows, and a replay must not take later ones in their place.
        for (values, receipts) in &self.by_values {
            for receipt in receipts {
                encoder.write_deleted(values, receipt.id.as_bytes(), receipt.version, &mut rows);
            }
        }
        Ok(rows)
    }

    /// Appends a tombstone and a receipt for each row that it finds `among` some, and keeps the other removals.
    async fn take_victims(
        &mut self,
        encoder: &RowEncoder,
        client: &Client,
        (id, among): (&str, &str),
        rows: &mut Vec<u8>,
    ) -> Result<()> {
        let target = &encoder.scope.table;
        let Some(most) = self.by_values.values().map(Vec::len).max() else { return Ok(()) };

        let most = most + self.victims.len();

        // As bytes, NULL equals NULL and NaN equals NaN.
        let values = match encoder.fields.len() {
            0 => "materialize('')".into(),
            count => format!("formatRow('RowBinary', {})", encoder.names(0..count)),
        };
        let wanted = numbers(self.by_values.keys().map(|values| crc32fast::hash(values)));
        // The newest, since a sweep may be about to remove an older copy of the same row.
        let version = identifier(&encoder.layout.version);
        let sql = format!(
            "SELECT {values}, {id} FROM {target} FINAL WHERE {among} AND CRC32({values}) IN {wanted} \
             ORDER BY {version} DESC LIMIT {most} BY {values}"
        );
        let mut answer = client.stream(&sql).await?;
        let mut remove = |rest: &mut &[u8]| {
            let (values, victim) = (take_string(rest)?, take_string(rest)?);
            let receipts =
                self.by_values.get_mut(values).filter(|_| !self.victims.contains(victim));
            if let Some(receipt) = receipts.and_then(Vec::pop) {
                self.victims.insert(victim.into());
                encoder.write_deleted(values, victim, FINAL + receipt.version, rows);
                encoder.write_deleted(values, receipt.id.as_bytes(), receipt.version, rows);
            }
            Some(())
        };
        while answer.next_row(&mut remove).await? {}

        self.by_values.retain(|_, receipts| !receipts.is_empty());
        Ok(())
    }
}

fn without_sides(encoder: &RowEncoder, mut values: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    for field in &encoder.fields {
        field
            .take(&mut values)
            .into_iter()
            .for_each(|cell| field.write_without_side(cell, &mut plain));
    }
    plain
}
