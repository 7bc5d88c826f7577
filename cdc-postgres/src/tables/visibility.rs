//! Which transactions a read sees. A commit is in the log before it shows, for as long as a
//! synchronous standby takes, and commits need not show in the order of the log.

use std::{collections::HashMap, time::Duration};

use cdc_core::{Error, Position, Result, Transaction, Value, Watermarks};
use cdc_wire::malformed;
use serde::Deserialize;

use super::Tables;
use crate::{
    client::{Connection, array},
    cursor::{Cursor, FORMAT, Lsn},
    schema::{Fingerprint, Table},
    server,
};

/// How often to look, a millisecond apart, before the log is let go on without this read.
const LOOKS: usize = 50;

/// A `pg_snapshot`, in the 32 bits that the log has of a transaction's id.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct View {
    oldest: u32,
    next: u32,
    /// A standby lists none.
    running: Vec<u32>,
}

impl TryFrom<String> for View {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let numbers = text.split([':', ',']).filter(|it| !it.is_empty()).map(str::parse::<u64>);
        match numbers.map(|xid| xid.map(|xid| xid as u32)).collect::<Result<Vec<_>, _>>().as_deref()
        {
            Ok([oldest, next, running @ ..]) => {
                Ok(Self { oldest: *oldest, next: *next, running: running.into() })
            }
            _ => Err(malformed("a snapshot was expected")),
        }
    }
}

impl View {
    pub(crate) async fn now(connection: &mut Connection) -> Result<Self> {
        connection.text("SELECT pg_current_snapshot()").await?.try_into()
    }

    pub(super) fn has_ended(&self, xid: u32) -> bool {
        precedes(xid, self.next) && !self.running.contains(&xid)
    }
}

fn precedes(xid: u32, other: u32) -> bool {
    (xid.wrapping_sub(other) as i32) < 0
}

#[derive(Default)]
pub(super) struct Commits {
    /// Those that the stream has sent, until they are seen to show.
    pub(super) sent: Vec<u32>,
    /// By oid, those that were writing to a table when this run first read it as it is now stored.
    /// An earlier run may have sent them, or their rows may precede the slot or the publication.
    writers: HashMap<u32, (Fingerprint, Vec<u32>)>,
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
        None => writers(connection, oid, &fingerprint).await?,
    };
    let mut sent = tables.run().commits.sent.clone();
    for look in 0..LOOKS {
        if writers.is_empty() && sent.is_empty() {
            break;
        }
        if look > 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let view = View::now(connection).await?;
        tables.forget_shown(&view);
        let is_running = |xid: &u32| match connection.is_standby {
            true => !precedes(*xid, view.oldest),
            false => !view.has_ended(*xid),
        };
        [&mut writers, &mut sent].into_iter().for_each(|it| it.retain(is_running));
    }
    let hidden = writers.first().or(sent.first()).copied();
    tables.run().commits.writers.insert(oid, (fingerprint, writers));
    Ok(hidden)
}

/// A transaction keeps its locks until it shows. A standby does not know them, so there the newest
/// transaction stands for all.
async fn writers(
    connection: &mut Connection,
    oid: u32,
    fingerprint: &Fingerprint,
) -> Result<Vec<u32>> {
    const NEWEST: &str = "SELECT (next::text::int8 + age(next::xid) - 1) & 4294967295 \
        FROM pg_snapshot_xmax(pg_current_snapshot()) next";
    let oids = array(fingerprint.leaves().chain([oid]), "oid");
    let sql = format!(
        "WITH held AS (SELECT * FROM pg_locks WHERE granted)
         SELECT DISTINCT own.transactionid::text FROM held own JOIN held other USING (virtualtransaction)
         WHERE own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock' AND other.relation = ANY({oids})
           AND other.database = (SELECT oid FROM pg_database WHERE datname = current_database())
           AND other.mode NOT IN ('AccessShareLock', 'RowShareLock', 'ShareUpdateExclusiveLock')"
    );
    let xids = connection
        .query(if connection.is_standby { NEWEST } else { &sql })
        .await?
        .into_iter()
        .flatten()
        .flatten();
    xids.map(|xid| xid.parse().map_err(|_| malformed("a transaction id was expected"))).collect()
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
