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
    schema::{Storage, Table},
    server,
};

/// How often to look, a millisecond apart, before the log is let go on without this read.
const LOOKS: usize = 50;

/// A `pg_snapshot`, in the 32 bits that the log has of a transaction's id.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct View {
    next: u32,
    running: Vec<u32>,
}

impl TryFrom<String> for View {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let numbers = text.split([':', ',']).filter(|it| !it.is_empty()).map(str::parse::<u64>);
        match numbers.map(|xid| xid.map(|xid| xid as u32)).collect::<Result<Vec<_>, _>>().as_deref()
        {
            Ok([_oldest, next, running @ ..]) => Ok(Self { next: *next, running: running.into() }),
            _ => Err(malformed("a snapshot was expected")),
        }
    }
}

impl View {
    pub(crate) async fn now(connection: &mut Connection) -> Result<Self> {
        connection.text("SELECT pg_current_snapshot()").await?.try_into()
    }

    pub(super) fn has_ended(&self, xid: u32) -> bool {
        (xid.wrapping_sub(self.next) as i32) < 0 && !self.running.contains(&xid)
    }
}

#[derive(Default)]
pub(super) struct Commits {
    /// Those that the stream has sent, until they are seen to show.
    pub(super) sent: Vec<u32>,
    /// By oid, those that were writing to a table when this run first read it as it is now stored.
    /// An earlier run may have sent them, or their rows may precede the slot or the publication.
    writers: HashMap<u32, (Storage, Vec<u32>)>,
    /// The latest view, and a place in the log that is past all that it shows.
    high: Option<(View, Lsn)>,
}

/// Returns a transaction that a read of this table must see, and would not see yet.
pub(super) async fn hidden(
    tables: &Tables,
    connection: &mut Connection,
    (oid, table): (u32, &Table),
) -> Result<Option<u32>> {
    let known = tables.run().commits.writers.get(&oid).filter(|it| it.0 == table.storage).cloned();
    let mut writers = match known {
        Some((_, writers)) => writers,
        None => writers(connection, oid, &table.storage).await?,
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
        [&mut writers, &mut sent].into_iter().for_each(|it| it.retain(|xid| !view.has_ended(*xid)));
    }
    let hidden = writers.first().or(sent.first()).copied();
    tables.run().commits.writers.insert(oid, (table.storage.clone(), writers));
    Ok(hidden)
}

/// A transaction keeps its locks until it shows.
async fn writers(connection: &mut Connection, oid: u32, storage: &Storage) -> Result<Vec<u32>> {
    let oids = array(storage.leaves().chain([oid]), "oid");
    let sql = format!(
        "WITH held AS (SELECT * FROM pg_locks WHERE granted)
         SELECT DISTINCT own.transactionid::text FROM held own JOIN held other USING (virtualtransaction)
         WHERE own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock' AND other.relation = ANY({oids})
           AND other.database = (SELECT oid FROM pg_database WHERE datname = current_database())
           AND other.mode NOT IN ('AccessShareLock', 'RowShareLock', 'ShareUpdateExclusiveLock')"
    );
    let xids = connection.query(&sql).await?.into_iter().flatten().flatten();
    xids.map(|xid| xid.parse().map_err(|_| malformed("a transaction id was expected"))).collect()
}

pub(super) struct Seen {
    view: View,
    high: Lsn,
}

impl Seen {
    pub(super) async fn of(
        view: View,
        written: Lsn,
        tables: &Tables,
        connection: &mut Connection,
    ) -> Result<Self> {
        // The wait for a flush can be long, and is not needed again until something commits.
        let known = tables.run().commits.high.clone().filter(|(other, _)| *other == view);
        let high = match known {
            Some((_, high)) => high,
            None => server::flushed_past(connection, Some(written)).await?.min(written),
        };
        tables.run().commits.high = Some((view.clone(), high));
        Ok(Self { view, high })
    }
}

impl Watermarks for Seen {
    fn is_passed(&self, position: &Position) -> Result<bool> {
        Ok(FORMAT.read::<Cursor>(position.cursor())?.lsn >= self.high)
    }

    fn saw(&self, transaction: Transaction<'_>) -> Option<bool> {
        xid_of(transaction).map(|xid| self.view.has_ended(xid))
    }
}

pub(super) fn xid_of(transaction: Transaction<'_>) -> Option<u32> {
    match transaction.details().find(|(name, _)| *name == "xid")? {
        (_, Value::UInt(xid)) => Some(xid as u32),
        _ => None,
    }
}
