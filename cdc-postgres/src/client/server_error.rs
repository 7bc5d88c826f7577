//! An error or a warning that the server sent.

use std::{error::Error as _, fmt};

use cdc_core::Error;

/// SQLSTATEs.
pub(crate) mod code {
    pub(crate) const NOT_IN_STATE: &str = "55000";
    pub(crate) const IN_USE: &str = "55006";
    pub(crate) const UNDEFINED_OBJECT: &str = "42704";
    pub(crate) const LOCKED: &str = "55P03";
    pub(crate) const DEADLOCK: &str = "40P01";
    pub(crate) const NO_TABLE: &str = "42P01";
    pub(crate) const NO_SCHEMA: &str = "3F000";
    pub(crate) const INVALID_TEXT: &str = "22P02";
    pub(crate) const NOT_UNIQUE: &str = "23505";
    pub(crate) const TABLE_EXISTS: &str = "42P07";
    pub(crate) const SCHEMA_EXISTS: &str = "42P06";
    pub(crate) const OBJECT_EXISTS: &str = "42710";
    pub(crate) const READ_ONLY: &str = "25006";
    pub(crate) const DENIED: &str = "42501";
    /// As when `pg_hba.conf` has no line for the connection.
    pub(crate) const NOT_AUTHORIZED: &str = "28000";
    pub(crate) const WRONG_PASSWORD: &str = "28P01";
}

/// A broken connection, an idle transaction, a conflict, a shortage, something busy, and a shutdown.
const PASSING: [&str; 8] = ["080", "25P03", "40", "53", code::IN_USE, code::LOCKED, "57", "58030"];

#[derive(Debug)]
struct ServerError {
    code: String,
    message: String,
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (SQLSTATE {})", self.message, self.code)
    }
}

impl std::error::Error for ServerError {}

#[cold]
pub(crate) fn server_error(body: &[u8]) -> Error {
    let fields = String::from_utf8_lossy(body);
    let field = |kind: char| fields.split('\0').find_map(|field| field.strip_prefix(kind));
    let code = field('C').unwrap_or_default();
    let message = [field('M'), field('D')].into_iter().flatten().collect::<Vec<_>>().join(". ");
    let cause = ServerError { code: code.into(), message };
    match PASSING.iter().any(|class| code.starts_with(class)) {
        true => Error::transient(cause),
        false => Error::fatal(cause),
    }
}

pub(crate) fn error_code(error: &Error) -> Option<&str> {
    Some(&error.source()?.downcast_ref::<ServerError>()?.code)
}
