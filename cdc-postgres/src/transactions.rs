//! Which transactions have ended, in the 32 bits that the log has of their ids.

use std::time::Duration;

use cdc_core::{Error, Result};
use cdc_net::malformed;
use serde::Deserialize;

use crate::{
    client::{Connection, array},
    schema::Fingerprint,
};

/// How many times to poll, a millisecond apart, before going on with other work.
const POLLS: usize = 50;

/// Compares transaction ids, which wrap around.
pub(crate) fn precedes(xid: u32, other: u32) -> bool {
    (xid.wrapping_sub(other) as i32) < 0
}

/// A `pg_snapshot`: which transactions were visible at one moment.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct PgSnapshot {
    pub(crate) xmin: u32,
    pub(crate) xmax: u32,
    /// The transactions in progress. A standby lists none.
    running: Vec<u32>,
}

impl TryFrom<String> for PgSnapshot {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let numbers = text.split([':', ',']).filter(|it| !it.is_empty()).map(str::parse::<u64>);
        match numbers.map(|xid| xid.map(|xid| xid as u32)).collect::<Result<Vec<_>, _>>().as_deref()
        {
            Ok([xmin, xmax, running @ ..]) => {
                Ok(Self { xmin: *xmin, xmax: *xmax, running: running.into() })
            }
            _ => Err(malformed("a snapshot was expected")),
        }
    }
}

impl PgSnapshot {
    pub(crate) async fn now(connection: &mut Connection) -> Result<Self> {
        connection.text("SELECT pg_current_snapshot()").await?.try_into()
    }

    pub(crate) fn has_ended(&self, xid: u32) -> bool {
        precedes(xid, self.xmax) && !self.running.contains(&xid)
    }
}

/// Transactions that have not been seen to end.
#[derive(Clone)]
pub(crate) struct OpenTransactions(pub(crate) Vec<u32>);

impl OpenTransactions {
    /// Finds the transactions that are writing to a table, by their locks, which they hold until
    /// they are visible. A standby does not know those locks, so there the newest transaction
    /// stands for all.
    pub(crate) async fn writing_to(
        connection: &mut Connection,
        oid: u32,
        fingerprint: &Fingerprint,
    ) -> Result<Self> {
        const NEWEST: &str = "SELECT (next::text::int8 + age(next::xid) - 1) & 4294967295 AS xid \
            FROM pg_snapshot_xmax(pg_current_snapshot()) next";
        const WRITERS: &str = "SELECT unnest(array_agg(transactionid::text::int8) \
              FILTER (WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock')) AS xid \
            FROM pg_locks WHERE granted GROUP BY virtualtransaction \
            HAVING bool_or(relation = ANY($1) \
              AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
              AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'ShareUpdateExclusiveLock'))";
        #[derive(Deserialize)]
        struct Writer {
            xid: u32,
        }
        let sql = if connection.is_standby { NEWEST } else { WRITERS };
        let oids = array(fingerprint.leaves().chain([oid]), "oid");
        let writers = connection.select_prepared(("writers", "oid[]"), sql, &[oids]).await?;
        Ok(Self(writers.iter().map(|it: &Writer| it.xid).collect()))
    }

    /// Waits a moment, and removes the transactions that end. Returns the last snapshot that it
    /// took.
    pub(crate) async fn wait_briefly(
        &mut self,
        connection: &mut Connection,
    ) -> Result<Option<PgSnapshot>> {
        let mut last = None;
        for poll in 0..POLLS {
            if self.0.is_empty() {
                break;
            }
            if poll > 0 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            let snapshot = last.insert(PgSnapshot::now(connection).await?);
            self.0.retain(|xid| match connection.is_standby {
                true => !precedes(*xid, snapshot.xmin),
                false => !snapshot.has_ended(*xid),
            });
        }
        Ok(last)
    }
}
