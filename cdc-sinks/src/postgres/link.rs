//! The sink's one session, in which everything between two flushes is a transaction.

use std::sync::Arc;

use cdc_core::{Checkpoint, Error, Result, SinkContext, StoreContext};
use cdc_postgres::{
    PostgresOffsetStore, ServerError,
    sql::{Session, classify, literal},
};
use tokio::sync::Mutex;

/// A checkpoint frees the source's log, so its commit must be durable. Row security would hide rows
/// silently. As a replica, a session fires no triggers and checks no foreign keys.
const SETTINGS: &str = "SET synchronous_commit = on; SET row_security = off; \
    SET idle_in_transaction_session_timeout = 0; \
    DO $$ BEGIN SET session_replication_role = replica; \
      EXCEPTION WHEN insufficient_privilege THEN NULL; END $$";

/// The classes of SQLSTATE that come of one table's definition, privileges or rows.
const REFUSALS: [&str; 11] = ["0A", "21", "22", "23", "27", "2B", "3F", "42", "54", "55000", "P0"];

pub(super) struct Link {
    pub(super) database: PostgresOffsetStore,
    /// There is none outside a run.
    pub(super) cx: Option<SinkContext>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    session: Option<Session>,
    is_in_transaction: bool,
}

pub(super) fn code(error: &Error) -> &str {
    error.downcast_ref().map_or("", ServerError::code)
}

pub(super) async fn execute(session: &Session, sql: &str) -> Result<()> {
    session.batch_execute(sql).await.map_err(classify)
}

/// Whether a query has a row.
pub(super) async fn exists(session: &Session, sql: &str) -> Result<bool> {
    let rows = session.query_typed(&format!("{sql} LIMIT 1"), &[]).await.map_err(classify)?;
    Ok(!rows.is_empty())
}

/// Each transaction of a sink has a lock by this number.
fn lock_key(cx: &SinkContext) -> String {
    format!("hashtextextended({}, 0)", literal(&format!("cdc/{}/{}", cx.pipeline(), cx.name())))
}

impl Link {
    pub(super) fn new(database: PostgresOffsetStore, cx: Option<SinkContext>) -> Arc<Self> {
        Arc::new(Self { database, cx, state: Mutex::default() })
    }

    pub(super) async fn connect(&self) -> Result<Session> {
        let at_server =
            |error: Error| error.context(format_args!("Postgres at {}", self.database.address()));
        let session = self.database.session().await.map_err(at_server)?;
        execute(&session, SETTINGS).await.map_err(at_server)?;
        Ok(session)
    }

    /// Ends the transaction of an owner that has frozen or lost its network, whose locks would stay.
    pub(super) async fn evict(&self) -> Result<()> {
        let Some(cx) = self.cx.as_ref().filter(|cx| cx.may_evict()) else { return Ok(()) };
        let sql = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) \
             AND objsubid = 1 AND (classid::int8 << 32) | objid::int8 = {}",
            lock_key(cx)
        );
        self.read(|session| async move { execute(&session, &sql).await }).await
    }

    /// Rolls back what has not been committed.
    pub(super) async fn close(&self) {
        self.state.lock().await.session = None;
    }

    /// It sees what has been written.
    pub(super) async fn read<T, F>(&self, work: impl FnOnce(Session) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.call(false, work).await
    }

    /// Does all of its work or none. A refusal leaves the rest of the transaction as it was.
    pub(super) async fn write<T, F>(&self, work: impl FnOnce(Session) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.call(true, work).await
    }

    async fn call<T, F>(&self, writes: bool, work: impl FnOnce(Session) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut state = self.state.lock().await;
        // After a failure or a cancelled call the session is gone, so that it cannot be committed.
        let session = match state.session.take() {
            Some(session) => session,
            None if state.is_in_transaction => return Err(lost()),
            None => self.connect().await?,
        };
        if writes && !std::mem::replace(&mut state.is_in_transaction, true) {
            let lock = |cx| format!("SELECT pg_advisory_xact_lock_shared({})", lock_key(cx));
            let lock = self.cx.as_ref().map(lock).unwrap_or_default();
            execute(&session, &format!("BEGIN; {lock}; SAVEPOINT call")).await?;
        }
        let outcome = work(session.clone()).await.map_err(|error| {
            match error.downcast_ref::<ServerError>() {
                Some(cause) if REFUSALS.iter().any(|class| cause.code().starts_with(class)) => {
                    error.into_refusal()
                }
                _ if code(&error) == "25006" => error.into_transient(),
                _ => error,
            }
        });
        let ending = match &outcome {
            Err(error) if !error.is_refusal() => return outcome,
            Err(_) => state.is_in_transaction.then_some("ROLLBACK TO call"),
            Ok(_) => writes.then_some("RELEASE call; SAVEPOINT call"),
        };
        if let Some(sql) = ending {
            execute(&session, sql).await?;
        }
        state.session = Some(session);
        outcome
    }

    pub(super) async fn commit(&self, at: &Checkpoint) -> Result<()> {
        let cx = self.cx.as_ref().ok_or_else(crate::shared::not_open)?;
        if cx.stores_checkpoint() && !self.state.lock().await.is_in_transaction {
            self.write(|_| async { Ok(()) }).await?;
        }
        let mut state = self.state.lock().await;
        if !state.is_in_transaction {
            return Ok(());
        }
        let session = state.session.take().ok_or_else(lost)?;
        match cx.stores_checkpoint() {
            true => {
                self.database.commit(&StoreContext::new(cx.pipeline()), session.clone(), at).await
            }
            false => execute(&session, "COMMIT").await,
        }?;
        *state = State { session: Some(session), is_in_transaction: false };
        Ok(())
    }
}

fn lost() -> Error {
    Error::transient("its transaction has been rolled back")
}
