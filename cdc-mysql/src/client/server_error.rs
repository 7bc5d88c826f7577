//! The server's errors, and which of them are worth a retry.

use cdc_core::Error;
use mysql_common::{constants::CapabilityFlags, packets::ErrPacket};

use super::codec::parse;
use crate::wire::malformed;

pub(crate) mod code {
    pub(crate) const DATABASE_DENIED: u16 = 1044;
    pub(crate) const LOGIN_DENIED: u16 = 1045;
    pub(crate) const NO_SUCH_DATABASE: u16 = 1049;
    pub(crate) const SYNTAX: u16 = 1064;
    pub(crate) const TABLE_DENIED: u16 = 1142;
    pub(crate) const COLUMN_DENIED: u16 = 1143;
    pub(crate) const NO_SUCH_TABLE: u16 = 1146;
    pub(crate) const LOCK_TIMEOUT: u16 = 1205;
    pub(crate) const DEADLOCK: u16 = 1213;
    pub(crate) const PRIVILEGE_DENIED: u16 = 1227;
    pub(crate) const BINLOG_UNREADABLE: u16 = 1236;
    pub(crate) const OPTION_PREVENTS: u16 = 1290;
    pub(crate) const TABLE_CHANGED: u16 = 1412;
    pub(crate) const REPREPARE: u16 = 1615;
    pub(crate) const READ_ONLY: u16 = 1836;
}

/// Errors that go away without a change to the pipeline, the account or the log.
const TRANSIENT: &[u16] = &[
    1037, 1038, 1041, // out of memory or resources
    1040, 1135, 1203, 1226, 1461, // too many connections, threads, queries or statements
    1043, 1129, // a broken handshake; the host is blocked after several
    1053, 3032, // shutting down; offline mode
    1047, // a Galera node has lost its cluster, or has yet to join it
    1021, 1637, // the disk is full; too many transactions
    1152, 1154, 1155, 1156, 1157, 1158, 1159, 1160, 1161, 1184, 4031, // network
    1205, 1213, // lock wait timeout, deadlock
    1317, 1927, 1969, 3024, 3169, // killed or interrupted
    2002, 2003, 2006, 2013, 9001, 9002, // a proxy lost the server
];

/// Aurora gives this number to what its patching, restarting and scaling interrupt, and tells those
/// from lasting errors only by its text.
const UNKNOWN: u16 = 1105;
const TRANSIENT_TEXTS: [&str; 3] = ["please retry", "zero downtime", "seamless scaling"];

fn is_transient(ServerError { code, message, .. }: &ServerError) -> bool {
    let message = message.to_lowercase();
    TRANSIENT.contains(code)
        || (*code == UNKNOWN && TRANSIENT_TEXTS.iter().any(|text| message.contains(text)))
}

/// An error that MySQL or MariaDB returned. Get it with [`Error::downcast_ref`].
///
/// ```
/// use cdc_mysql::ServerError;
///
/// fn is_access_denied(error: &cdc_core::Error) -> bool {
///     error.downcast_ref::<ServerError>().is_some_and(|cause| cause.code() == 1045)
/// }
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message} (error {code})")]
pub struct ServerError {
    code: u16,
    sql_state: Option<String>,
    message: String,
}

impl ServerError {
    /// The server's error number, such as 1045 for `ER_ACCESS_DENIED_ERROR`.
    pub fn code(&self) -> u16 {
        self.code
    }

    /// The SQLSTATE, such as `28000`. An error sent in place of the greeting has none.
    pub fn sql_state(&self) -> Option<&str> {
        self.sql_state.as_deref()
    }

    /// The server's own text.
    pub fn message(&self) -> &str {
        &self.message
    }
}

/// Reads an error packet.
pub(crate) fn server_error(packet: &[u8]) -> Error {
    // This flag makes mysql_common require a SQLSTATE, which not every error has.
    let mut flags = CapabilityFlags::empty();
    let has_sql_state = matches!(packet, [_, _, _, b'#', state @ ..] if state.len() >= 5);
    flags.set(CapabilityFlags::CLIENT_PROTOCOL_41, has_sql_state);
    let cause = match parse("an error packet", packet, flags) {
        Ok(ErrPacket::Error(sent)) => ServerError {
            code: sent.error_code(),
            sql_state: sent.sql_state_ref().map(|state| state.as_str().into_owned()),
            message: sent.message_str().into_owned(),
        },
        Ok(ErrPacket::Progress(_)) => return malformed("a progress report was not asked for"),
        Err(error) => return error,
    };
    match cause.code {
        _ if is_transient(&cause) => Error::transient(cause),
        code::LOGIN_DENIED => {
            Error::fatal(cause).with_hint("check the user and the password in the URL")
        }
        code::PRIVILEGE_DENIED => Error::fatal(cause)
            .with_hint("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* to the account"),
        _ => Error::fatal(cause),
    }
}

/// The server's error number, if the server is what failed.
pub(crate) fn error_code(error: &Error) -> Option<u16> {
    error.downcast_ref::<ServerError>().map(|cause| cause.code)
}

/// Gives an error another kind, such as [`Error::transient`], and keeps its [`ServerError`].
pub(crate) fn reclassify(error: Error, kind: impl FnOnce(ServerError) -> Error) -> Error {
    error.downcast_ref().cloned().map_or(error, kind)
}
