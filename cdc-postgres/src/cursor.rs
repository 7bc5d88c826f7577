//! The stored place in the write-ahead log.

use std::{fmt, str::FromStr};

use cdc_core::{
    Error, Position, Result,
    source::{CursorFormat, LogEnd},
};
use cdc_net::malformed;
use serde::{Deserialize, Serialize};

use crate::schema::Redefinition;

/// The format of the cursor and of the schemas stored beside it.
pub(crate) const FORMAT: CursorFormat = CursorFormat { source: "Postgres", version: 2 };

/// A byte's offset in the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Lsn(pub(crate) u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        let lsn = text.split_once('/').and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
        lsn.map(Self).ok_or_else(|| malformed("an LSN was expected"))
    }
}

impl LogEnd for Lsn {
    fn is_reached(&self, position: &Position) -> Result<bool> {
        Ok(FORMAT.read::<Cursor>(position.cursor())?.lsn >= *self)
    }

    fn bytes_after(&self, position: &Position) -> Option<u64> {
        Some(self.0.saturating_sub(FORMAT.read::<Cursor>(position.cursor()).ok()?.lsn.0))
    }
}

impl TryFrom<String> for Lsn {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Lsn> for String {
    fn from(lsn: Lsn) -> Self {
        lsn.to_string()
    }
}

/// One change's place. The rows of a COPY share their record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ChangePlace {
    /// Where its transaction's commit record starts.
    pub(crate) commit: Lsn,
    pub(crate) record: Lsn,
    pub(crate) row: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cursor {
    /// The identifier that a cluster shares only with its physical copies.
    pub(crate) system: String,
    pub(crate) timeline: u32,
    pub(crate) slot: String,
    /// The slot was made on a standby.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_on_standby: bool,
    /// Every transaction whose commit record starts before this has been sent.
    pub(crate) lsn: Lsn,
    /// The end of the latest commit record that the server sent.
    pub(crate) last_commit: Option<Lsn>,
    /// Where a schema change split the next transaction. What precedes it has been sent too.
    pub(crate) split_at: Option<ChangePlace>,
    /// What precedes that had events.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_sent_part: bool,
    /// The schema change that comes next. A sink may have applied it, and a replay could not work
    /// it out again from a catalog that has moved on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) due: Option<Redefinition>,
}

impl Cursor {
    pub(crate) fn at(system: String, timeline: u32, slot: String, lsn: Lsn) -> Self {
        Self {
            system,
            timeline,
            slot,
            is_on_standby: false,
            lsn,
            last_commit: None,
            split_at: None,
            has_sent_part: false,
            due: None,
        }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in slot {}", self.lsn, self.slot)
    }
}
