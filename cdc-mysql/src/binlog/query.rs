//! A logged statement, and the session that it ran in.

use cdc_core::Result;

use super::{Event, Xid, kind};
use crate::{
    sql::{Dialect, Parser},
    wire::{Reader, utf8},
};

/// The codes of a query event's status variables.
mod variable {
    pub(super) const FLAGS2: u8 = 0;
    pub(super) const SQL_MODE: u8 = 1;
    pub(super) const AUTO_INCREMENT: u8 = 3;
    pub(super) const CHARSET: u8 = 4;
    pub(super) const TIME_ZONE: u8 = 5;
    pub(super) const CATALOG: u8 = 6;
    pub(super) const LC_TIME_NAMES: u8 = 7;
    pub(super) const CHARSET_DATABASE: u8 = 8;
    pub(super) const TABLE_MAP_FOR_UPDATE: u8 = 9;
    pub(super) const MASTER_DATA_WRITTEN: u8 = 10;
    pub(super) const INVOKER: u8 = 11;
    pub(super) const UPDATED_DB_NAMES: u8 = 12;
    pub(super) const MICROSECONDS: u8 = 13;
    pub(super) const EXPLICIT_DEFAULTS_FOR_TIMESTAMP: u8 = 16;
    pub(super) const MARIADB_MICROSECONDS: u8 = 128;
    pub(super) const MARIADB_XID: u8 = 129;
    pub(super) const MARIADB_GTID_FLAGS3: u8 = 130;
    pub(super) const MARIADB_COLLATIONS: u8 = 131;
}

/// The text is in the character set of the client that sent it.
pub(crate) struct Query<'a> {
    pub(crate) thread: u32,
    pub(crate) has_failed: bool,
    pub(crate) database: &'a [u8],
    pub(crate) text: &'a [u8],
    variables: &'a [u8],
}

/// A statement about the transaction itself.
pub(crate) enum Control {
    Begin,
    Commit,
    Rollback,
    /// These have the name in lower case.
    Savepoint(Box<str>),
    RollbackTo(Box<str>),
    XaStart,
    XaEnd,
    XaCommit(Xid),
    XaRollback(Xid),
}

#[derive(Default)]
pub(crate) struct SessionVariables {
    pub(crate) sql_mode: u64,
    pub(crate) options: u32,
    pub(crate) client_collation: Option<u16>,
    pub(crate) connection_collation: Option<u16>,
    pub(crate) server_collation: Option<u16>,
    pub(crate) time_zone: Option<String>,
    pub(crate) explicit_timestamps: Option<bool>,
    /// The databases of the tables that it, its triggers and its functions used. Only MySQL logs them.
    pub(crate) databases: Option<Vec<String>>,
    /// MariaDB can log an ALTER when it starts, and again when it fails.
    pub(crate) is_provisional: bool,
}

impl<'a> Query<'a> {
    #[inline]
    pub(crate) fn parse(event: &Event<'a>) -> Result<Self> {
        let mut body = Reader::new(event.body);
        let (thread, _seconds, database_length, error) =
            (body.u32()?, body.u32()?, body.u8()?, body.u16()?);
        let variables_length = body.u16()?;
        if event.kind == kind::EXECUTE_LOAD_QUERY {
            let _file_to_load = body.take(13)?;
        }
        let variables = body.take(variables_length.into())?;
        let (database, _nul) = (body.take(database_length.into())?, body.u8()?);
        Ok(Self { thread, has_failed: error != 0, database, text: body.rest(), variables })
    }

    /// The server writes these itself, always in the same way.
    #[inline]
    pub(crate) fn control(&self) -> Option<Control> {
        let after =
            |prefix: &str| self.text.strip_prefix(prefix.as_bytes()).map(String::from_utf8_lossy);
        let savepoint = |prefix| {
            let dialect = Dialect { sql_mode: self.session().ok()?.sql_mode, ..Dialect::default() };
            let name = Parser::new(&after(prefix)?, "", dialect).name()?;
            Some(name.to_lowercase().into())
        };
        let xid = |prefix| after(prefix).map(|xid| Xid(xid.into()));
        match self.text {
            b"BEGIN" => Some(Control::Begin),
            b"COMMIT" => Some(Control::Commit),
            b"ROLLBACK" => Some(Control::Rollback),
            text if text.starts_with(b"XA START ") => Some(Control::XaStart),
            text if text.starts_with(b"XA END ") => Some(Control::XaEnd),
            _ => (savepoint("SAVEPOINT ").map(Control::Savepoint))
                .or_else(|| savepoint("ROLLBACK TO ").map(Control::RollbackTo))
                .or_else(|| xid("XA COMMIT ").map(Control::XaCommit))
                .or_else(|| xid("XA ROLLBACK ").map(Control::XaRollback)),
        }
    }

    pub(crate) fn session(&self) -> Result<SessionVariables> {
        const TOO_MANY_DATABASES: u8 = 254;
        const STARTS_OR_FAILS: u8 = 2 | 8;
        let (mut variables, mut session) =
            (Reader::new(self.variables), SessionVariables::default());
        loop {
            match variables.u8().ok() {
                Some(variable::FLAGS2) => session.options = variables.u32()?,
                Some(variable::SQL_MODE) => session.sql_mode = variables.u64()?,
                Some(variable::CHARSET) => {
                    session.client_collation = Some(variables.u16()?);
                    session.connection_collation = Some(variables.u16()?);
                    session.server_collation = Some(variables.u16()?);
                }
                Some(variable::TIME_ZONE) => {
                    session.time_zone = Some(utf8(variables.counted(1)?)?.into())
                }
                Some(variable::EXPLICIT_DEFAULTS_FOR_TIMESTAMP) => {
                    session.explicit_timestamps = Some(variables.u8()? != 0)
                }
                Some(variable::MARIADB_GTID_FLAGS3) => {
                    session.is_provisional = variables.u8()? & STARTS_OR_FAILS != 0;
                    return Ok(session);
                }
                Some(variable::LC_TIME_NAMES | variable::CHARSET_DATABASE) => {
                    _ = variables.take(2)?
                }
                Some(variable::MICROSECONDS | variable::MARIADB_MICROSECONDS) => {
                    _ = variables.take(3)?
                }
                Some(variable::AUTO_INCREMENT | variable::MASTER_DATA_WRITTEN) => {
                    _ = variables.take(4)?
                }
                Some(variable::TABLE_MAP_FOR_UPDATE | variable::MARIADB_XID) => {
                    _ = variables.take(8)?
                }
                Some(variable::CATALOG) => _ = variables.counted(1)?,
                Some(variable::INVOKER) => {
                    _ = variables.counted(1).and_then(|_user| variables.counted(1))?
                }
                Some(variable::UPDATED_DB_NAMES) => {
                    let count = Some(variables.u8()?).filter(|count| *count != TOO_MANY_DATABASES);
                    let mut name = || String::from_utf8_lossy(variables.until_nul()).into_owned();
                    session.databases = count.map(|count| (0..count).map(|_| name()).collect());
                }
                Some(variable::MARIADB_COLLATIONS) => {
                    let pairs = variables.u8()?;
                    variables.take(4 * usize::from(pairs))?;
                }
                // What follows an unknown one cannot be found, and the server puts new ones last.
                _ => return Ok(session),
            }
        }
    }
}
