//! Which transactions a read sees. A commit is in the log before it shows, for as long as a
//! synchronous standby takes, and commits need not show in the order of the log.

use std::collections::HashMap;

use cdc_core::{Position, Result, Transaction, Value, source::Watermarks};

use super::Tables;
use crate::{
    client::Connection,
    cursor::{Cursor, FORMAT, Lsn},
    schema::{Fingerprint, Table},
    server,
    transactions::{Open, View, precedes},
};

#[derive(Default)]
pub(super) struct Commits {
    /// Those that the stream has sent, until they are seen to show.
    pub(super) sent: Vec<u32>,
    /// By oid, those that were writing to a table when this run first read it as it is now stored.
    /// An earlier run may have sent them, or their rows may precede the slot or the publication.
    writers: HashMap<u32, (Fingerprint, Open)>,
    /// The latest view, and a place in the log that is past all that it shows.
    high: Option<(View, Lsn)>,
}

/// Returns a transaction that a read of this table must see, and would not see yet.
pub(super) async fn hidden(
    tables: &Tables,
    connection: &mut Connection,
    (oid, table): (u32, &Table),
) -> Result<Option<u32>> {
    let fingerprint = table.baseline.as_ref().map(|it| it.fingerprint.clone()).unwrap_or_default();
    let known = tables.run().commits.writers.get(&oid).filter(|it| it.0 == fingerprint).cloned();
    let mut writers = match known {
        Some((_, writers)) => writers,
        None => Open::writing_to(connection, oid, &fingerprint).await?,
    };
    let mut sent = Open(tables.run().commits.sent.clone());
    let mut hidden = None;
    for open in [&mut writers, &mut sent] {
        open.outwait(connection).await?.inspect(|view| tables.forget_shown(view));
        hidden = hidden.or(open.0.first().copied());
    }
    tables.run().commits.writers.insert(oid, (fingerprint, writers));
    Ok(hidden)
}

pub(super) struct Seen {
    view: View,
    /// On a standby, how far the log had been replayed before the view was taken.
    low: Option<Lsn>,
    high: Lsn,
}

impl Seen {
    pub(super) async fn of(
        view: View,
        (low, written): (Option<Lsn>, Lsn),
        tables: &Tables,
        connection: &mut Connection,
    ) -> Result<Self> {
        // The wait for a flush can be long, and is not needed again until something commits.
        let known =
            tables.run().commits.high.clone().filter(|(other, _)| *other == view && low.is_none());
        let high = match known {
            Some((_, high)) => high,
            None => server::flushed_past(connection, Some(written)).await?.min(written),
        };
        tables.run().commits.high = Some((view.clone(), high));
        Ok(Self { view, low, high })
    }
}

impl Watermarks for Seen {
    fn is_passed(&self, position: &Position) -> Result<bool> {
        Ok(FORMAT.read::<Cursor>(position.cursor())?.lsn >= self.high)
    }

    fn saw(&self, transaction: Transaction<'_>) -> Option<bool> {
        let xid = xid_of(transaction)?;
        let Some(low) = self.low else { return Some(self.view.has_ended(xid)) };
        let commit = Lsn(detail(transaction, "commit_lsn")?);
        if commit < low || precedes(xid, self.view.oldest) {
            return Some(true);
        }
        (commit >= self.high || !precedes(xid, self.view.next)).then_some(false)
    }
}

pub(super) fn xid_of(transaction: Transaction<'_>) -> Option<u32> {
    detail(transaction, "xid").map(|xid| xid as u32)
}

fn detail(transaction: Transaction<'_>, wanted: &str) -> Option<u64> {
    match transaction.details().find(|(name, _)| *name == wanted)? {
        (_, Value::UInt(number)) => Some(number),
        _ => None,
    }
}
