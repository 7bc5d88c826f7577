//! Sessions. The catalog and the offset store are queried through tokio-postgres, and the rest are [`raw`].

mod code_page;
mod dial;
mod driver;
mod login;
mod messages;
mod options;
mod raw;
mod server_error;

use std::time::Duration;

use cdc_core::{Error, ErrorKind, Result};
use cdc_net::{malformed, within};
use serde::de::DeserializeOwned;

use self::code_page::CodePage;
pub use self::server_error::ServerError;
pub(crate) use self::{
    driver::{Driver, classify},
    messages::{MessageReader, MessageWriter},
    options::{Address, Options, Target},
    raw::{RawSession, data, row},
    server_error::{code, error_code, into_transient, server_error},
};
use crate::wire::frontend;

const OLDEST_VERSION: u32 = 14;

/// No default of the server or the role may change how values are written, what a query means or
/// how long a session lasts. `lc_monetary` stays, since it says what stored money means.
const SETTINGS: &str = "SET DateStyle = ISO; SET IntervalStyle = iso_8601; SET TimeZone = UTC; \
    SET bytea_output = hex; SET extra_float_digits = 3; SET search_path = ''; \
    SET standard_conforming_strings = on; SET quote_all_identifiers = off; SET jit = off; \
    SET client_min_messages = warning; SET default_transaction_isolation = 'read committed'; \
    SET statement_timeout = 0; SET idle_session_timeout = 0; \
    SET client_connection_check_interval = 0";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SessionKind {
    Queries,
    /// For queries too, and [`raw`](Connection::raw).
    Rows,
    Replication,
}

pub(crate) struct Connection {
    link: Link,
    /// The major version.
    pub(crate) version: u32,
    pub(crate) is_standby: bool,
    prepared: Vec<&'static str>,
}

enum Link {
    Driver(Driver),
    Raw(RawSession),
}

pub(crate) type Row = Vec<Option<String>>;

/// Converts a duration to the value of a Postgres timeout setting.
pub(crate) fn millis(duration: Duration) -> i32 {
    duration.as_millis().try_into().unwrap_or(i32::MAX)
}

impl Connection {
    /// Tries each address in turn.
    pub(crate) async fn find(
        options: &Options,
        target: Target,
        session_kind: SessionKind,
    ) -> Result<(Self, Address)> {
        let mut failure = Error::fatal("the URL has no host");
        let mut second_best = None;
        for address in &options.addresses {
            let connection = match Self::open(options, address, session_kind).await {
                Ok(connection) => connection,
                Err(error) if error.kind() == cdc_core::ErrorKind::Transient => {
                    failure = error;
                    continue;
                }
                Err(error) => return Err(error),
            };
            match (target, connection.is_standby) {
                (Target::Primary, true) => failure = not_the_primary(),
                (Target::Standby, false) => {
                    failure = Error::transient("the server is not a standby")
                        .with_hint("name a standby, or take target_session_attrs out of the URL");
                }
                (Target::PreferStandby, false) => second_best = Some((connection, address.clone())),
                _ => return Ok((connection, address.clone())),
            }
        }
        second_best.ok_or(failure)
    }

    pub(crate) async fn open(
        options: &Options,
        address: &Address,
        session_kind: SessionKind,
    ) -> Result<Self> {
        let timeout = options.connect_timeout.unwrap_or(options.read_timeout);
        let mut connection = within(timeout, login::log_in(options, address, session_kind)).await?;
        if connection.version < OLDEST_VERSION {
            return Err(Error::fatal(format!(
                "this is Postgres {}, and capture needs {OLDEST_VERSION} or later",
                connection.version
            )));
        }
        let millis = millis(options.read_timeout).max(4);
        let limits = match session_kind {
            SessionKind::Queries | SessionKind::Rows => format!(
                "SET synchronous_commit = local; SET lock_timeout = {}",
                (millis / 4).min(2000)
            ),
            // A WAL sender that is busy skipping rows sends a keepalive at half of this timeout.
            // One that has lost its client releases the slot by the time that the client
            // reconnects.
            SessionKind::Replication => {
                format!("SET lock_timeout = 0; SET wal_sender_timeout = {millis}")
            }
        };
        let encoding =
            connection.text(&format!("{SETTINGS}; {limits}; SHOW server_encoding")).await?;
        let code_page = CodePage::of(&encoding);
        // Such a database cannot convert all of its text to UTF-8, and its error would not name the
        // table. So it sends its bytes unconverted.
        if code_page.is_some() || encoding == "SQL_ASCII" {
            connection.query("SET client_encoding = SQL_ASCII").await?;
            connection.raw()?.incoming.code_page = code_page;
        } else if session_kind == SessionKind::Queries {
            let Self { version, is_standby, .. } = connection;
            let RawSession { incoming, outgoing, .. } = connection.into_raw()?;
            let driver =
                Driver::take_over(messages::unsplit(incoming, outgoing), options.read_timeout)
                    .await?;
            connection =
                Self { link: Link::Driver(driver), version, is_standby, prepared: Vec::new() };
        }
        Ok(connection)
    }

    /// Runs statements as one transaction, and returns all of their rows.
    pub(crate) async fn query(&mut self, sql: &str) -> Result<Vec<Row>> {
        refuse_zero_byte(sql)?;
        match &mut self.link {
            Link::Driver(driver) => driver.query(sql).await,
            Link::Raw(session) => session.query(sql).await,
        }
    }

    /// It fails for a session of [queries](SessionKind::Queries).
    pub(crate) fn raw(&mut self) -> Result<&mut RawSession> {
        if let Link::Raw(session) = &mut self.link { Ok(session) } else { Err(not_raw()) }
    }

    pub(crate) fn into_raw(self) -> Result<RawSession> {
        if let Link::Raw(session) = self.link { Ok(session) } else { Err(not_raw()) }
    }

    /// A database whose text is in a code page has none.
    pub(crate) fn into_driver(self) -> Option<Driver> {
        if let Link::Driver(driver) = self.link { Some(driver) } else { None }
    }

    /// Whether a query returns rows. It is `None` if the server refuses it or a table is locked.
    pub(crate) async fn has_rows(&mut self, sql: &str) -> Result<Option<bool>> {
        match self.query(sql).await {
            Ok(rows) => Ok(Some(!rows.is_empty())),
            Err(error)
                if error.kind() == ErrorKind::Fatal || error_code(&error) == Some(code::LOCKED) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// A SELECT's rows, by column name.
    pub(crate) async fn select<T: DeserializeOwned>(&mut self, sql: &str) -> Result<Vec<T>> {
        parsed(&self.query(&as_json(sql)).await?)
    }

    /// Like [`select`](Self::select), for a catalog lookup that takes longer to plan than to run.
    pub(crate) async fn select_prepared<T: DeserializeOwned>(
        &mut self,
        (name, parameters): (&'static str, &str),
        sql: &str,
        arguments: &[String],
    ) -> Result<Vec<T>> {
        self.prepare(name, parameters, || sql.into()).await?;
        parsed(&self.query(&execute_by_index(name, arguments)).await?)
    }

    /// Prepares a SELECT that returns its rows as JSON, unless this connection has done so before.
    pub(crate) async fn prepare(
        &mut self,
        name: &'static str,
        parameters: &str,
        sql: impl FnOnce() -> String,
    ) -> Result<()> {
        if !self.prepared.contains(&name) {
            self.query(&format!("PREPARE {name} ({parameters}) AS {}", as_json(&sql()))).await?;
            self.prepared.push(name);
        }
        Ok(())
    }

    pub(crate) async fn select_one<T: DeserializeOwned>(&mut self, sql: &str) -> Result<T> {
        self.select(sql).await?.pop().ok_or_else(|| malformed("a row was expected"))
    }

    /// It only keeps a complaint out of the server's log.
    pub(crate) async fn close(self) {
        match self.link {
            Link::Driver(driver) => driver.close().await,
            Link::Raw(mut session) => _ = session.outgoing.send(frontend::TERMINATE, &[]).await,
        }
    }

    /// The first field of the first row.
    pub(crate) async fn text(&mut self, sql: &str) -> Result<String> {
        Ok(field(&self.query(sql).await?.into_iter().next().unwrap_or_default(), 0)?.into())
    }
}

fn not_raw() -> Error {
    Error::fatal("this session is only for queries")
}

fn refuse_zero_byte(sql: &str) -> Result<()> {
    match sql.contains('\0') {
        true => {
            Err(Error::fatal("a name or a value has a zero byte, which Postgres does not allow"))
        }
        false => Ok(()),
    }
}

pub(crate) fn not_the_primary() -> Error {
    Error::transient("the server is a standby")
        .with_hint("name the primary, or list both: postgres://user@one,other/database")
}

fn as_json(select: &str) -> String {
    format!("SELECT row_to_json(answer) FROM ({select}) answer")
}

/// SQL that runs a prepared catalog lookup. Its one plan must use indexes, or each table would cost
/// a scan of a catalog that grows with the number of tables.
pub(crate) fn execute_by_index(name: &str, arguments: &[String]) -> String {
    format!(
        "SET LOCAL plan_cache_mode = force_generic_plan; SET LOCAL enable_seqscan = off; \
         SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; EXECUTE {name}({})",
        arguments.join(", ")
    )
}

fn parsed<T: DeserializeOwned>(rows: &[Row]) -> Result<Vec<T>> {
    rows.iter().map(from_json).collect()
}

/// Parses a row whose only field is JSON.
pub(crate) fn from_json<T: DeserializeOwned>(row: &Row) -> Result<T> {
    serde_json::from_str(field(row, 0)?).map_err(|cause| malformed(&cause.to_string()))
}

pub(crate) fn field(row: &Row, index: usize) -> Result<&str> {
    row.get(index).and_then(Option::as_deref).ok_or_else(|| malformed("a value was expected"))
}

/// NULL becomes the empty text.
pub(crate) fn texts(rows: Vec<Row>) -> Vec<Vec<String>> {
    rows.into_iter().map(|row| row.into_iter().map(Option::unwrap_or_default).collect()).collect()
}

/// Quotes a name.
pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Quotes a text. It relies on the session's `standard_conforming_strings`.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// As in `ARRAY[1,2]::oid[]`.
pub(crate) fn array<T: ToString>(items: impl IntoIterator<Item = T>, of: &str) -> String {
    let items: Vec<_> = items.into_iter().map(|item| literal(&item.to_string())).collect();
    format!("ARRAY[{}]::{of}[]", items.join(","))
}
