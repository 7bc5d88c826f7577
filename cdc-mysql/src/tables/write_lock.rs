//! Holds up the writers of a table with no key, for as long as its read takes to begin.
//!
//! The server does not say exactly which commits a read saw, so such a table needs a moment in which
//! none of its own is under way. If waiting for one fails, a lock makes one.

use std::collections::HashMap;

use cdc_core::{Error, ErrorKind, Result, source::Chunk};

use super::select::Select;
use crate::{
    client::{Connection, QueryClient, code, error_code, identifier},
    cursor::FilePosition,
    server::{Head, Settings},
};

const ATTEMPTS_BEFORE_LOCKING: u32 = 10;
const MOST_ROW_LOCKINGS: u32 = 8;
/// Writers wait for all of a scan that locks rows.
const LONGEST_SCAN_SECONDS: u32 = 2;

#[derive(Default)]
pub(super) struct WriteLock {
    /// For each table, how often its rows were locked with no read coming of it.
    row_lockings: HashMap<String, u32>,
}

impl WriteLock {
    /// If it has locked the table, returns where the log ends. Call [`release`] on the same client.
    pub(super) async fn take_if_needed(
        &mut self,
        chunk: &Chunk,
        select: &Select<'_>,
        client: &mut QueryClient,
        settings: &Settings,
    ) -> Result<Option<FilePosition>> {
        let (table, idle) = (select.table(), client.options.timeout_seconds());
        // Also with no lock to take, since the high watermark must not wait for a login.
        let connection = client.connection().await?;
        if chunk.failed_attempts() < ATTEMPTS_BEFORE_LOCKING {
            self.row_lockings.remove(&table);
            return Ok(None);
        }
        if chunk.failed_attempts() == ATTEMPTS_BEFORE_LOCKING {
            let message = format!(
                "{table} has no key and is always being written to, so its writes are held up for \
                 a moment"
            );
            chunk.warnings().announce("mysql_snapshot_locks", message);
        }
        // The lock goes with the session, even if this process or its network is lost.
        connection.query(&format!("SET wait_timeout = {idle}")).await?;
        let is_locked = match connection.query(&format!("LOCK TABLES {table} READ")).await {
            Err(error) if error.kind() == ErrorKind::Fatal => {
                self.lock_rows(chunk, select, connection).await?
            }
            locked => locked.map(|_| true)?,
        };
        match is_locked {
            true => Ok(Some(Head::read(connection, settings).await?.at)),
            false => Ok(None),
        }
    }

    /// For an account without `LOCK TABLES`. In this isolation level a scan keeps its locks on every
    /// row and every gap.
    async fn lock_rows(
        &mut self,
        chunk: &Chunk,
        select: &Select<'_>,
        connection: &mut Connection,
    ) -> Result<bool> {
        let count = self.row_lockings.entry(select.table()).or_default();
        if *count >= MOST_ROW_LOCKINGS {
            let database = identifier(select.schema.namespace());
            return Err(Error::fatal(
                "it has no key and is always being written to, and locking its rows did not hold \
                 the writes up",
            )
            .with_hint(format!(
                "GRANT LOCK TABLES ON {database}.* to the account, or give the table a primary key"
            )));
        }
        connection.query(&time_limit(LONGEST_SCAN_SECONDS)).await?;
        connection.query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ").await?;
        connection.query("START TRANSACTION").await?;
        let failure = match connection.query(&select.waiting(chunk.scope())?).await {
            Err(error) if error.kind() == ErrorKind::Fatal || error_code(&error).is_none() => {
                return Err(error);
            }
            scanned => scanned.err(),
        };
        connection.query(&time_limit(0)).await?;
        // One long transaction passes by itself, and would keep `LOCK TABLES` waiting too.
        *count += u32::from(failure.as_ref().and_then(error_code) != Some(code::LOCK_TIMEOUT));
        if failure.is_some() {
            release(connection).await?;
        }
        Ok(failure.is_none())
    }
}

/// SQL that sets the time limit of statements. 0 means no limit.
fn time_limit(seconds: u32) -> String {
    format!(
        "SET /*!50708 max_execution_time = {seconds}000 */ /*M! max_statement_time = {seconds} */"
    )
}

pub(super) async fn release(connection: &mut Connection) -> Result<()> {
    connection.query("ROLLBACK").await?;
    connection.query("UNLOCK TABLES").await.map(drop)
}
