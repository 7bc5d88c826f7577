//! An error or a warning that the server sent.

use cdc_core::Error;

/// SQLSTATEs.
pub(crate) mod code {
    pub(crate) const NOT_IN_STATE: &str = "55000";
    pub(crate) const IN_USE: &str = "55006";
    pub(crate) const UNDEFINED_OBJECT: &str = "42704";
    pub(crate) const LOCKED: &str = "55P03";
    pub(crate) const DEADLOCK: &str = "40P01";
    pub(crate) const TYPE_MISMATCH: &str = "42804";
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
    pub(super) const INVALID_PARAMETER: &str = "22023";
    pub(super) const NO_FILE: &str = "58P01";
    pub(super) const INTERNAL: &str = "XX000";
    pub(super) const CORRUPT: &str = "XX001";
}

/// SQLSTATE prefixes that are worth a retry: a broken connection, an idle transaction, a conflict,
/// a lack of resources, an object in use, and a shutdown. 53400, a configured limit, is not among
/// them.
const TRANSIENT_CODES: [&str; 11] =
    ["080", "25P03", "40", "530", "531", "532", "533", code::IN_USE, code::LOCKED, "57", "58030"];

/// Transient failures whose SQLSTATEs do not say so, by the server function that reports them.
/// Unlike a message, that is the same in every language.
const TRANSIENT_ROUTINES: [(&str, &str); 8] = [
    // The server is shutting down.
    (code::NOT_IN_STATE, "exec_replication_command"),
    (code::NOT_IN_STATE, "StandbySlotsHaveCaughtup"),
    (code::INVALID_PARAMETER, "StandbySlotsHaveCaughtup"),
    // Aurora and Neon can lose the scratch files of decoding, which a new session writes again.
    (code::INTERNAL, "ReorderBufferRestoreChanges"),
    (code::NO_FILE, "ReorderBufferRestoreChanges"),
    (code::INTERNAL, "SnapBuildSerialize"),
    (code::NO_FILE, "SnapBuildSerialize"),
    (code::INTERNAL, "NeonWALPageRead"),
];

/// Transient failures of Aurora and Neon, by part of the message, since they use XX000 for
/// permanent failures too.
const TRANSIENT_MESSAGES: [(&str, &str); 17] = [
    // Aurora's storage, and its failovers.
    (code::INTERNAL, "Internal error encountered during logical decoding"),
    (code::INTERNAL, "could not find record while sending logically-decoded data"),
    (code::INTERNAL, "reorderbuffer spill file"),
    (code::INTERNAL, "Stale file handle"),
    (code::INTERNAL, "requested WAL segment"),
    (code::INTERNAL, "pfree called with invalid pointer"),
    (code::INTERNAL, "unrecognized SI message ID"),
    (code::NO_FILE, "Unable to restore changes for xid"),
    (code::CORRUPT, ": read 0 of "),
    (code::NOT_IN_STATE, "cannot be used on RO (Read Only) node"),
    // Neon's storage, and its proxy.
    (code::INTERNAL, "[NEON_SMGR]"),
    (code::INTERNAL, "Couldn't connect to compute node"),
    (code::INTERNAL, "Control plane request failed"),
    (code::INTERNAL, "could not be authorized due to an internal error"),
    (code::INTERNAL, "Failed to acquire permit to connect"),
    (code::INTERNAL, "Too many connections"),
    (code::INTERNAL, "limit of concurrently active endpoints"),
];

/// One of those messages is permanent after all if it, or its hint, contains one of these.
const PERMANENT_CAUSES: [&str; 4] =
    ["logical_decoding_work_mem", "quota", "endpoint is disabled", "endpoint cannot be found"];

/// An error that Postgres reported. Get it with [`Error::downcast_ref`].
///
/// ```
/// fn is_permission_denied(error: &cdc_core::Error) -> bool {
///     error.downcast_ref::<cdc_postgres::ServerError>().is_some_and(|it| it.code() == "42501")
/// }
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message} (SQLSTATE {code})")]
pub struct ServerError {
    code: String,
    message: String,
    hint: String,
    /// The function in the server's source that reported it.
    pub(crate) routine: String,
}

impl ServerError {
    /// The five-character SQLSTATE, such as `42501`.
    pub fn code(&self) -> &str {
        &self.code
    }

    /// The server's message, followed by its detail if it gave one.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Takes the body of an ErrorResponse or a NoticeResponse.
    pub(crate) fn parse(body: &[u8]) -> Self {
        let fields = String::from_utf8_lossy(body);
        let field = |kind: char| fields.split('\0').find_map(|field| field.strip_prefix(kind));
        let text = |kind| field(kind).unwrap_or_default().to_string();
        Self {
            code: text('C'),
            message: with_detail(&text('M'), field('D')),
            hint: text('H'),
            routine: text('R'),
        }
    }

    pub(super) fn reported(error: &tokio_postgres::error::DbError) -> Self {
        Self {
            code: error.code().code().into(),
            message: with_detail(error.message(), error.detail()),
            hint: error.hint().unwrap_or_default().into(),
            routine: error.routine().unwrap_or_default().into(),
        }
    }

    /// Decides whether the pipeline should retry.
    pub(crate) fn classify(self) -> Error {
        let Self { code, message, hint, routine } = &self;
        if TRANSIENT_CODES.iter().any(|class| code.starts_with(class))
            || TRANSIENT_ROUTINES.contains(&(code, routine))
            || is_transient_message(code, message, hint)
        {
            return Error::transient(self);
        }
        // Only the server knows the fix for one of its own faults.
        match code == code::INTERNAL && !hint.is_empty() {
            true => Error::fatal(self.clone()).with_hint(hint),
            false => Error::fatal(self),
        }
    }
}

fn with_detail(message: &str, detail: Option<&str>) -> String {
    detail.map_or_else(|| message.into(), |detail| format!("{message}. {detail}"))
}

#[cold]
pub(crate) fn server_error(body: &[u8]) -> Error {
    ServerError::parse(body).classify()
}

/// Has the pipeline retry after `error`, and keeps its [`ServerError`] there to downcast.
pub(crate) fn into_transient(error: Error) -> Error {
    match error.downcast_ref::<ServerError>() {
        Some(cause) => Error::transient(cause.clone()),
        None => Error::transient(error),
    }
}

fn is_transient_message(code: &str, message: &str, hint: &str) -> bool {
    TRANSIENT_MESSAGES.iter().any(|(known, part)| *known == code && message.contains(part))
        && !PERMANENT_CAUSES.iter().any(|cause| message.contains(cause) || hint.contains(cause))
}

pub(crate) fn error_code(error: &Error) -> Option<&str> {
    Some(&error.downcast_ref::<ServerError>()?.code)
}
