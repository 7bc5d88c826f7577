//! Changes of a table with no key, in which equal rows must stay apart.
//!
//! Each row goes by the id of the change that made it, so a replay writes the same row again. A
//! delete takes any one row with the old values. It must not take a second on a replay, so it leaves
//! a receipt in the same part: a deleted row under its own id. And the replayed insert must not
//! bring the row back, so a tombstone outranks every version.

use std::collections::{HashMap, HashSet};

use cdc_core::{Change, Error, Op, Result};

use super::{
    Buffer, RowEncoder,
    encoder::{fill, write_end},
    keyed::OVERHEAD,
};
use crate::clickhouse::{
    client::Client,
    sql::{given, identifier},
    values::{take_string, write_string},
};

/// Added to the version of a tombstone.
pub(super) const FINAL: u64 = 1 << 63;

#[derive(Default)]
pub(super) struct Removals {
    /// By the old row's values.
    by_values: HashMap<Vec<u8>, Vec<Receipt>>,
    pub(super) bytes: usize,
}

struct Receipt {
    id: String,
    version: u64,
}

fn write_own(id: &[u8], version: u64, is_deleted: bool, out: &mut Vec<u8>) {
    write_string(id, out);
    write_end(version, is_deleted, out);
}

fn strings<'a>(items: impl Iterator<Item = &'a [u8]>) -> String {
    let mut rows = Vec::new();
    items.for_each(|item| write_string(item, &mut rows));
    given(["String".into()], &rows)
}

impl Buffer {
    pub(super) fn push_keyless(&mut self, change: Change<'_>) -> Result<()> {
        let (encoder, meta) = (&*self.encoder, change.meta());
        if let Op::Update | Op::Delete = change.op() {
            let old = encoder.old_cells(change)?;
            if old.contains(&None) {
                let table = meta.table();
                return Err(Error::fatal(format!("{table} has no key, and no whole old row"))
                    .with_hint("give it a key, or have the source log every column"));
            }
            let values: Vec<_> = old.iter().flatten().flatten().copied().collect();
            // The id alone is that of an update's new row.
            let receipt = Receipt { id: format!("{}-", meta.id()), version: meta.version() };
            self.removals.bytes += values.len() + receipt.id.len() + 3 * OVERHEAD;
            self.removals.by_values.entry(values).or_default().push(receipt);
            if change.op() == Op::Delete {
                return Ok(());
            }
            let mut new = encoder.new_cells(change)?;
            fill(&mut new, old.into_iter());
            encoder.write_cells(new.iter().map(Option::as_deref), &mut self.rows);
        } else {
            encoder.write_after(change, &mut self.rows)?;
        }
        write_own(meta.id().to_string().as_bytes(), meta.version(), false, &mut self.rows);
        Ok(())
    }
}

impl Removals {
    /// The tombstones and receipts to insert. The buffer's rows must be in the mirror.
    pub(super) async fn resolve(
        mut self,
        encoder: &RowEncoder,
        client: &Client,
    ) -> Result<Vec<u8>> {
        let (Some(id), false) = (&encoder.layout.id, self.by_values.is_empty()) else {
            return Ok(Vec::new());
        };
        let (target, id) = (&encoder.target, identifier(id));
        let ids = strings(self.by_values.values().flatten().map(|receipt| receipt.id.as_bytes()));
        let done = format!("SELECT {id} FROM {target} WHERE {id} IN {ids}");
        let mut done: HashSet<_> =
            client.rows::<(String,)>(&done).await?.into_iter().map(|it| it.0).collect();
        // From Kafka, a delete and its repeat can be in one buffer.
        self.by_values.retain(|_, receipts| {
            receipts.retain(|receipt| done.insert(receipt.id.clone()));
            !receipts.is_empty()
        });
        let Some(most) = self.by_values.values().map(Vec::len).max() else { return Ok(Vec::new()) };

        // As bytes, NULL equals NULL and NaN equals NaN.
        let values = match encoder.fields.len() {
            0 => "materialize('')".into(),
            count => format!("formatRowNoNewline('RowBinary', {})", encoder.names(0..count)),
        };
        let wanted = strings(self.by_values.keys().map(|values| &values[..]));
        // The newest, since a sweep may be about to remove an older copy of the same row.
        let version = identifier(&encoder.layout.version);
        let sql = format!(
            "SELECT {values}, {id} FROM {target} FINAL WHERE {values} IN {wanted} \
             ORDER BY {version} DESC LIMIT {most} BY {values}"
        );
        let (mut answer, mut rows) = (client.stream(&sql).await?, Vec::new());
        let mut remove = |rest: &mut &[u8]| {
            let (values, victim) = (take_string(rest)?, take_string(rest)?);
            if let Some(receipt) = self.by_values.get_mut(values).and_then(Vec::pop) {
                rows.extend_from_slice(values);
                write_own(victim, FINAL + receipt.version, true, &mut rows);
                rows.extend_from_slice(values);
                write_own(receipt.id.as_bytes(), receipt.version, true, &mut rows);
            }
            Some(())
        };
        while answer.next_row(&mut remove).await? {}

        // The mirror never had these rows, and a replay must not take later ones in their place.
        for (values, receipts) in &self.by_values {
            for receipt in receipts {
                rows.extend_from_slice(values);
                write_own(receipt.id.as_bytes(), receipt.version, true, &mut rows);
            }
        }
        Ok(rows)
    }
}
