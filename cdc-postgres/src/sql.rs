//! Sessions for a sink that writes to Postgres, and commits its checkpoints with its rows.

use std::{fmt, ops::Deref, sync::Arc};

use cdc_core::{Checkpoint, Error, Result, StoreContext, async_trait, offsets::sql::SqlConnection};

pub use crate::client::{identifier, literal};
use crate::{
    PostgresOffsetStore,
    client::{self, Connection, Driver, SessionKind, Target},
};

/// A [`tokio_postgres::Client`] of the primary. It has an empty `search_path`, and writes values as the
/// source reads them. Dropping the last clone closes it.
#[derive(Clone)]
pub struct Session(Arc<Driver>);

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").finish_non_exhaustive()
    }
}

impl Deref for Session {
    type Target = tokio_postgres::Client;

    fn deref(&self) -> &Self::Target {
        &self.0.client
    }
}

/// Decides whether the pipeline should retry. What the server reported is a [`ServerError`](crate::ServerError).
pub fn classify(error: tokio_postgres::Error) -> Error {
    client::classify(error)
}

impl PostgresOffsetStore {
    /// The hosts and the database.
    pub fn address(&self) -> String {
        self.1.place()
    }

    /// Opens a session in the store's database, whose encoding must be UTF-8.
    pub async fn session(&self) -> Result<Session> {
        let (mut connection, _) =
            Connection::find(&self.1, Target::Primary, SessionKind::Queries).await?;
        let encoding = connection.text("SHOW server_encoding").await?;
        let driver = connection.into_driver().filter(|_| encoding == "UTF8").ok_or_else(|| {
            Error::fatal(format!(
                "the database's encoding is {encoding}, which cannot hold all text"
            ))
            .with_hint("use one that is made with ENCODING 'UTF8'")
        })?;
        Ok(Session(driver.into()))
    }

    /// Saves a checkpoint in the session's open transaction, and commits that. It fails unless a lease
    /// from this store or from a clone still holds.
    pub async fn commit(&self, cx: &StoreContext, session: Session, at: &Checkpoint) -> Result<()> {
        // A process that froze from here on would keep its successor from the checkpoint's row.
        session.0.query("SET LOCAL idle_in_transaction_session_timeout = '5s'").await?;
        self.0.commit(cx, session, at).await
    }
}

impl Session {
    /// Whether it is in the database of the source that has this [id](cdc_core::SinkContext::source_id),
    /// or in a physical copy of that.
    pub async fn is_in_source(&self, source_id: &str) -> Result<bool> {
        let sql = "SELECT format('/%s (system %s)', current_database(), system_identifier) \
                   FROM pg_control_system()";
        let rows = self.0.query(sql).await?;
        Ok(rows.iter().flatten().flatten().any(|end| source_id.ends_with(end)))
    }
}

#[async_trait]
impl SqlConnection for Session {
    async fn query(&mut self, sql: &str) -> Result<Option<Vec<Vec<String>>>> {
        Ok(Some(client::texts(self.0.query(sql).await?)))
    }
}
