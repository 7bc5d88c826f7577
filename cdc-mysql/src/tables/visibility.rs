//! Which transactions are visible to a read.
//!
//! The server logs a commit before it makes it visible. So the end of the log is a high watermark,
//! since nothing after it is visible, but it is no low watermark. For that, this module polls until
//! the commits that were in progress have become visible.

use std::{collections::BTreeMap, pin::pin, sync::Arc, time::Duration};

use cdc_core::{ErrorKind, Position, Result, Transaction, Value, source::Watermarks};
use tokio::{sync::Mutex, time::timeout};

use crate::{
    client::{Connection, QueryClient, Row},
    cursor::{Cursor, FORMAT, FilePosition},
    gtid::Gtids,
    server::{Head, Settings},
};

/// How many times a snapshot's read polls for a low watermark before it lets the stream go on.
pub(super) const MAX_POLLS: u64 = 50;
/// A view polls for longer: it cannot go on, and a new attempt would wait for later commits too.
const MAX_POLLS_FOR_VIEW: u64 = 500;

const MAX_LOCK_HOLD: Duration = Duration::from_secs(2);

async fn pause_after(poll: u64) {
    tokio::time::sleep(Duration::from_millis(1 + poll / MAX_POLLS)).await;
}

/// Every earlier commit is visible to the read.
pub(super) enum LowWatermark {
    Executed(Gtids),
    At(FilePosition),
    /// Earlier commits are visible only to a read that has waited for the locks on its rows.
    Logged(FilePosition),
}

/// The bounds on which transactions one read has seen.
pub(super) struct ReadWatermarks {
    low: Option<LowWatermark>,
    pub(super) high: Head,
    /// No transaction was between the log and `gtid_executed`.
    is_settled: bool,
}

/// Whether the account can watch transactions commit. It can if it sees one of its own.
pub(super) async fn sees_commits(connection: &mut Connection) -> Result<bool> {
    connection.query("START TRANSACTION READ ONLY").await?;
    let sql = "SELECT 1 FROM performance_schema.events_transactions_current WHERE state = 'ACTIVE'";
    let own = match connection.query(sql).await {
        Err(error) if error.kind() == ErrorKind::Fatal => Vec::new(),
        own => own?,
    };
    connection.query("COMMIT").await.map(|_| !own.is_empty())
}

impl LowWatermark {
    /// A low watermark at or after the cursor. `None` if a commit is slow to become visible.
    pub(super) async fn past(
        cursor: &Cursor,
        client: &mut QueryClient,
        settings: &Settings,
        sees_commits: bool,
        max_polls: u64,
    ) -> Result<Option<Self>> {
        let (server, connection) = (client.options.name(), client.connection().await?);
        let (mut logged, mut committing) = (None, None);
        for poll in 0..max_polls {
            if let (Some(sent @ Gtids::MySql(_)), None) = (&cursor.gtids, &cursor.split) {
                let executed = connection.text("SELECT @@GLOBAL.gtid_executed").await?;
                let executed = Gtids::parse(&executed, false)?;
                if executed.contains_all(sent) {
                    return Ok(Some(Self::Executed(executed)));
                }
            } else {
                let logged: &FilePosition = match &mut logged {
                    Some(logged) => logged,
                    none => {
                        let logged = Head::read(connection, settings).await?.at;
                        if may_commit_xa(cursor, connection).await? {
                            return Ok(Some(Self::Logged(logged)));
                        }
                        none.insert(logged)
                    }
                };
                if settings.is_mariadb() {
                    if let Some(visible) = mariadb_visible_position(connection, &server)
                        .await?
                        .filter(|it| it >= logged)
                    {
                        return Ok(Some(Self::At(visible)));
                    }
                } else if !sees_commits {
                    return Ok(Some(Self::Logged(logged.clone())));
                } else {
                    let now = mysql_committing(connection).await?;
                    let earlier: &mut Vec<_> = committing.get_or_insert_with(|| now.clone());
                    earlier.retain(|transaction| now.contains(transaction));
                    if earlier.is_empty() {
                        return Ok(Some(Self::At(logged.clone())));
                    }
                }
            }
            pause_after(poll).await;
        }
        Ok(None)
    }
}

/// Whether every logged commit is visible.
pub(super) enum Visibility {
    Visible,
    NotYetVisible,
    /// The server cannot tell, so the caller must wait for the row locks.
    NeedsLockingRead,
}

/// For changes inside a transaction, which no cursor covers yet. A GTID is owned from before its
/// transaction is logged until it is visible.
pub(super) async fn all_logged(
    cursor: Cursor,
    client: &mut QueryClient,
    settings: &Settings,
    sees_commits: bool,
) -> Result<Visibility> {
    if settings.is_mariadb() || !settings.has_gtids() {
        let cursor = Cursor { gtids: None, ..cursor };
        return Ok(
            match LowWatermark::past(&cursor, client, settings, sees_commits, MAX_POLLS_FOR_VIEW)
                .await?
            {
                None => Visibility::NotYetVisible,
                Some(LowWatermark::Logged(_)) => Visibility::NeedsLockingRead,
                Some(_) => Visibility::Visible,
            },
        );
    }
    let connection = client.connection().await?;
    let mut earlier = owned_gtids(connection).await?;
    for poll in 0..MAX_POLLS_FOR_VIEW {
        if earlier.is_empty() {
            return Ok(Visibility::Visible);
        }
        pause_after(poll).await;
        let now = owned_gtids(connection).await?;
        earlier.retain(|gtid| now.contains(gtid));
    }
    Ok(Visibility::NotYetVisible)
}

/// The server writes `uuid:number#thread:number#thread,uuid:…`. A thread's next GTID has another
/// number, so those two tell one from the rest.
async fn owned_gtids(connection: &mut Connection) -> Result<Vec<String>> {
    let owned = connection.text("SELECT @@GLOBAL.gtid_owned").await?;
    Ok(owned.split([':', ',']).filter(|part| part.contains('#')).map(String::from).collect())
}

/// Only GTIDs show when an XA COMMIT has taken effect. Until then it is listed as prepared.
async fn may_commit_xa(cursor: &Cursor, connection: &mut Connection) -> Result<bool> {
    match connection.query("XA RECOVER").await {
        Err(error) if error.kind() == ErrorKind::Fatal => Ok(cursor.has_xa),
        prepared => Ok(!prepared?.is_empty()),
    }
}

/// A transaction is given its GTID, or its lack of one, as it is logged.
/// One that was prepared can stay listed as active, long after it has ended.
async fn mysql_committing(connection: &mut Connection) -> Result<Vec<String>> {
    let sql = "SELECT CONCAT(thread_id, '-', event_id) FROM \
               performance_schema.events_transactions_current WHERE state = 'ACTIVE' AND gtid <> \
               'AUTOMATIC' AND NOT COALESCE(xa_state IN ('PREPARED', 'COMMITTED'), FALSE)";
    connection.query(sql).await?.iter().map(|row| row.text(0).map(String::from)).collect()
}

/// Sessions that ask at once can get each other's answer, or half of it.
async fn mariadb_visible_position(
    connection: &mut Connection,
    server: &str,
) -> Result<Option<FilePosition>> {
    static LOCKS: Mutex<BTreeMap<String, Arc<Mutex<()>>>> = Mutex::const_new(BTreeMap::new());
    let lock = LOCKS.lock().await.entry(server.into()).or_default().clone();
    let guard = lock.lock().await;
    let mut asking = pin!(snapshot_position(connection));
    if let Ok(answer) = timeout(MAX_LOCK_HOLD, &mut asking).await {
        return answer;
    }
    // A connection that hangs must not hold up the others. Its answer is no longer to be trusted.
    drop(guard);
    asking.await.map(|_| None)
}

async fn snapshot_position(connection: &mut Connection) -> Result<Option<FilePosition>> {
    let mut answers = Vec::new();
    for _ in 0..2 {
        let rows = connection.query("SHOW STATUS LIKE 'binlog_snapshot_%'").await?;
        let named = |end: &'static str| {
            rows.iter().find(move |row: &&Row| row.text(0).is_ok_and(|name| name.ends_with(end)))
        };
        let Some((file, offset)) = named("file").zip(named("position")) else { return Ok(None) };
        let offset = offset.number(1)?.unwrap_or_default();
        answers.push(FilePosition { file: file.text(1)?.into(), offset });
    }
    Ok((answers[0].file == answers[1].file).then(|| answers.into_iter().min()).flatten())
}

impl ReadWatermarks {
    /// Call it after the read has started, so that the high watermark is later than its read view.
    pub(super) async fn now(
        low: Option<LowWatermark>,
        connection: &mut Connection,
        settings: &Settings,
    ) -> Result<Self> {
        let is_settled = settings.is_mariadb()
            || (settings.has_gtids()
                && connection.text("SELECT @@GLOBAL.gtid_owned").await?.is_empty());
        Ok(Self { low, is_settled, high: Head::read(connection, settings).await? })
    }
}

impl Watermarks for ReadWatermarks {
    fn is_passed(&self, position: &Position) -> Result<bool> {
        // A stream by GTID may skip the end of the log, or start with a commit before its offset.
        let cursor: Cursor = FORMAT.read(position.cursor())?;
        Ok(self.high.is_reached(&cursor) && (self.is_settled || cursor.at >= self.high.at))
    }

    fn saw(&self, transaction: Transaction<'_>) -> Option<bool> {
        let detail = |name| Some(transaction.details().find(|(other, _)| *other == name)?.1);
        let (Value::Text(file), Value::UInt(offset)) = (detail("file")?, detail("offset")?) else {
            return None;
        };
        let start = FilePosition { file: file.into(), offset };
        match (self.low.as_ref()?, detail("gtid")?) {
            _ if start >= self.high.at => Some(false),
            (LowWatermark::At(low), _) => (start < *low).then_some(true),
            (LowWatermark::Executed(executed), Value::Text(gtid)) => {
                executed.contains_all(&Gtids::parse(gtid, false).ok()?).then_some(true)
            }
            _ => None,
        }
    }
}
