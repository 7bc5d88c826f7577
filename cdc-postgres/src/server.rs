//! Facts about the server as a whole.

use std::time::{Duration, Instant};

use cdc_core::{Error, Result, retry::Backoff};
use cdc_net::malformed;
use serde::Deserialize;

use crate::{
    client::{Address, Connection, Options, SessionKind},
    cursor::Lsn,
};

/// For asking again about something that usually takes only a moment.
pub(crate) const QUICK_RETRY: Backoff =
    Backoff::new(Duration::from_millis(1), Duration::from_millis(250));

const STARTED_AT: &str = "SELECT pg_postmaster_start_time()";

/// SQL for an LSN that is past every visible commit. On a standby, a commit becomes visible just
/// before its record counts as replayed.
pub(crate) const WRITTEN_LSN: &str = "CASE WHEN pg_is_in_recovery() \
    THEN pg_last_wal_replay_lsn() + coalesce(pg_last_wal_receive_lsn() > pg_last_wal_replay_lsn(), false)::int \
    ELSE pg_current_wal_insert_lsn() END";

/// A server process, identified by its start time, since an address can lead to another server at
/// any moment.
#[derive(Clone)]
pub(crate) struct Server {
    pub(crate) options: Options,
    address: Address,
    started_at: String,
    pub(crate) is_standby: bool,
}

impl Server {
    pub(crate) async fn find(options: &Options) -> Result<(Self, Connection)> {
        let (mut connection, address) =
            Connection::find(options, options.target, SessionKind::Queries).await?;
        let started_at = connection.text(STARTED_AT).await?;
        let is_standby = connection.is_standby;
        Ok((Self { options: options.clone(), address, started_at, is_standby }, connection))
    }

    pub(crate) async fn connect(&self, session_kind: SessionKind) -> Result<Connection> {
        let mut connection = Connection::open(&self.options, &self.address, session_kind).await?;
        if connection.text(STARTED_AT).await? != self.started_at
            || connection.is_standby != self.is_standby
        {
            return Err(Error::transient(
                "the server has restarted or was promoted, or the address leads to another",
            ));
        }
        Ok(connection)
    }
}

/// Returns an LSN that the stream will reach, and that is past everything committed so far.
///
/// An asynchronous commit is visible before it is flushed, and only flushed log is sent. But the
/// end of the log may stay unflushed for long, if it is an open transaction's. Any commit is
/// flushed within three rounds of the WAL writer.
pub(crate) async fn head(connection: &mut Connection) -> Result<Lsn> {
    flushed_past(connection, None).await
}

/// Like [`head`], for the commits before `written`, or else before now.
pub(crate) async fn flushed_past(connection: &mut Connection, written: Option<Lsn>) -> Result<Lsn> {
    #[derive(Deserialize)]
    struct Log {
        written: Lsn,
        /// It is past `flushed` while a flush is under way, or stalled.
        flushing: Lsn,
        flushed: Lsn,
        round_millis: u32,
    }
    let sendable = |on_primary| {
        format!("CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE {on_primary} END")
    };
    let sql = format!(
        "SELECT {WRITTEN_LSN} AS written, {} AS flushed, {} AS flushing,
           (extract(epoch FROM current_setting('wal_writer_delay')::interval) * 1000)::int AS round_millis",
        sendable("pg_current_wal_flush_lsn()"),
        sendable("pg_current_wal_lsn()"),
    );
    let mut log: Log = connection.select_one(&sql).await?;
    let written = written.unwrap_or(log.written);
    let round = Duration::from_millis(log.round_millis.into());
    let started = Instant::now();
    while log.flushed < written && (started.elapsed() < 3 * round || log.flushed < log.flushing) {
        tokio::time::sleep(round / 20).await;
        log = connection.select_one(&sql).await?;
    }
    Ok(log.flushed)
}

/// The first transaction that no session has seen end.
pub(crate) async fn next_xid(connection: &mut Connection) -> Result<u64> {
    let xid = connection.text("SELECT pg_snapshot_xmax(pg_current_snapshot())").await?;
    xid.parse().map_err(|_| malformed("a transaction id was expected"))
}
