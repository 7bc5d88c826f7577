//! Which transactions a read sees. A commit is in the log before it shows, so the log's position
//! says only what a read cannot have seen.

use std::{collections::BTreeMap, pin::pin, sync::Arc, time::Duration};

use cdc_core::{ErrorKind, Position, Result, Transaction, Value, source::Watermarks};
use tokio::{sync::Mutex, time::timeout};

use crate::{
    client::{Connection, Line, Row},
    cursor::{Cursor, FORMAT, FilePosition},
    gtid::Gtids,
    server::{Head, Settings},
};

/// How often to look before the log is let go on without a snapshot's read.
pub(super) const LOOKS: u64 = 50;
/// A view cannot do without. And to start afresh is to wait for later commits too.
const LOOKS_FOR_A_VIEW: u64 = 500;

const LONGEST_TURN: Duration = Duration::from_secs(2);

async fn pause_after(look: u64) {
    tokio::time::sleep(Duration::from_millis(1 + look / LOOKS)).await;
}

/// Everything before it shows.
pub(super) enum Low {
    Executed(Gtids),
    At(FilePosition),
    /// What precedes it shows only to a read that has waited for its rows' writers.
    Logged(FilePosition),
}

pub(super) struct Seen {
    low: Option<Low>,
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

impl Low {
    /// One that is past the cursor, unless a commit is slow to show.
    pub(super) async fn past(
        cursor: &Cursor,
        line: &mut Line,
        settings: &Settings,
        sees_commits: bool,
        looks: u64,
    ) -> Result<Option<Self>> {
        let (server, connection) = (line.options.name(), line.open().await?);
        let (mut logged, mut committing) = (None, None);
        for look in 0..looks {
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
                    if let Some(shown) =
                        mariadb_shown(connection, &server).await?.filter(|it| it >= logged)
                    {
                        return Ok(Some(Self::At(shown)));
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
            pause_after(look).await;
        }
        Ok(None)
    }
}

/// Whether all that is in the log shows.
pub(super) enum Shown {
    Yes,
    NotYet,
    /// The server does not say.
    ToLockingReads,
}

/// For changes inside a transaction, which no cursor covers yet. A GTID is owned from before its
/// transaction is logged until it shows.
pub(super) async fn all_logged(
    cursor: Cursor,
    line: &mut Line,
    settings: &Settings,
    sees_commits: bool,
) -> Result<Shown> {
    if settings.is_mariadb() || !settings.has_gtids() {
        let cursor = Cursor { gtids: None, ..cursor };
        return Ok(
            match Low::past(&cursor, line, settings, sees_commits, LOOKS_FOR_A_VIEW).await? {
                None => Shown::NotYet,
                Some(Low::Logged(_)) => Shown::ToLockingReads,
                Some(_) => Shown::Yes,
            },
        );
    }
    let connection = line.open().await?;
    let mut earlier = owned_gtids(connection).await?;
    for look in 0..LOOKS_FOR_A_VIEW {
        if earlier.is_empty() {
            return Ok(Shown::Yes);
        }
        pause_after(look).await;
        let now = owned_gtids(connection).await?;
        earlier.retain(|gtid| now.contains(gtid));
    }
    Ok(Shown::NotYet)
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
async fn mariadb_shown(connection: &mut Connection, server: &str) -> Result<Option<FilePosition>> {
    static TURNS: Mutex<BTreeMap<String, Arc<Mutex<()>>>> = Mutex::const_new(BTreeMap::new());
    let turns = TURNS.lock().await.entry(server.into()).or_default().clone();
    let turn = turns.lock().await;
    let mut asking = pin!(snapshot_position(connection));
    if let Ok(answer) = timeout(LONGEST_TURN, &mut asking).await {
        return answer;
    }
    // A connection that hangs must not hold up the others. Its answer is no longer to be trusted.
    drop(turn);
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

impl Seen {
    /// Call it once the read has its view.
    pub(super) async fn now(
        low: Option<Low>,
        connection: &mut Connection,
        settings: &Settings,
    ) -> Result<Self> {
        let is_settled = settings.is_mariadb()
            || (settings.has_gtids()
                && connection.text("SELECT @@GLOBAL.gtid_owned").await?.is_empty());
        Ok(Self { low, is_settled, high: Head::read(connection, settings).await? })
    }
}

impl Watermarks for Seen {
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
            (Low::At(low), _) => (start < *low).then_some(true),
            (Low::Executed(executed), Value::Text(gtid)) => {
                executed.contains_all(&Gtids::parse(gtid, false).ok()?).then_some(true)
            }
            _ => None,
        }
    }
}
