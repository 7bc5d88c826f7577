//! Which transactions a read sees. A commit is in the log before it is visible, for as long as a
//! synchronous standby takes, and commits need not become visible in the order of the log.

use std::collections::HashMap;

use cdc_core::{Position, Result, Transaction, Value, source::Watermarks};

use super::Tables;
use crate::{
    client::Connection,
    cursor::{Cursor, FORMAT, Lsn},
    schema::{Fingerprint, Table},
    server,
    transactions::{OpenTransactions, PgSnapshot, precedes},
};

#[derive(Default)]
pub(super) struct Commits {
    /// The transactions that the stream has sent and that are not yet known to be visible.
    pub(super) sent: Vec<u32>,
    /// By table oid, the transactions that were writing to it when this run first read it with its
    /// current fingerprint. An earlier run may have sent them, or their rows may precede the slot
    /// or the publication.
    writers: HashMap<u32, (Fingerprint, OpenTransactions)>,
    /// The latest snapshot and its high watermark: an LSN past every commit that it sees.
    high: Option<(PgSnapshot, Lsn)>,
}

/// Returns a transaction that a read of this table must see, and would not see yet.
pub(super) async fn invisible_xid(
    tables: &Tables,
    connection: &mut Connection,
    (oid, table): (u32, &Table),
) -> Result<Option<u32>> {
    let fingerprint = table.baseline.as_ref().map(|it| it.fingerprint.clone()).unwrap_or_default();
    let known = tables.state().commits.writers.get(&oid).filter(|it| it.0 == fingerprint).cloned();
    let mut writers = match known {
        Some((_, writers)) => writers,
        None => OpenTransactions::writing_to(connection, oid, &fingerprint).await?,
    };
    let mut sent = OpenTransactions(tables.state().commits.sent.clone());
    let mut invisible_xid = None;
    for open in [&mut writers, &mut sent] {
        open.wait_briefly(connection).await?.inspect(|snapshot| tables.forget_visible(snapshot));
        invisible_xid = invisible_xid.or(open.0.first().copied());
    }
    tables.state().commits.writers.insert(oid, (fingerprint, writers));
    Ok(invisible_xid)
}

pub(super) struct ReadWatermarks {
    snapshot: PgSnapshot,
    /// Low watermark, on a standby: how far the log had been replayed before the snapshot was
    /// taken.
    low: Option<Lsn>,
    high: Lsn,
}

impl ReadWatermarks {
    pub(super) async fn of(
        snapshot: PgSnapshot,
        (low, written): (Option<Lsn>, Lsn),
        tables: &Tables,
        connection: &mut Connection,
    ) -> Result<Self> {
        // The wait for a flush can be long, and is not needed again until something commits.
        let known = tables
            .state()
            .commits
            .high
            .clone()
            .filter(|(other, _)| *other == snapshot && low.is_none());
        let high = match known {
            Some((_, high)) => high,
            None => server::flushed_past(connection, Some(written)).await?.min(written),
        };
        tables.state().commits.high = Some((snapshot.clone(), high));
        Ok(Self { snapshot, low, high })
    }
}

impl Watermarks for ReadWatermarks {
    fn is_passed(&self, position: &Position) -> Result<bool> {
        Ok(FORMAT.read::<Cursor>(position.cursor())?.lsn >= self.high)
    }

    fn saw(&self, transaction: Transaction<'_>) -> Option<bool> {
        let xid = xid_of(transaction)?;
        let Some(low) = self.low else { return Some(self.snapshot.has_ended(xid)) };
        let commit = Lsn(detail(transaction, "commit_lsn")?);
        if commit < low || precedes(xid, self.snapshot.xmin) {
            return Some(true);
        }
        (commit >= self.high || !precedes(xid, self.snapshot.xmax)).then_some(false)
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
