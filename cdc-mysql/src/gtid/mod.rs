//! Global transaction ids, of which MySQL and MariaDB each have their own kind.

mod mariadb;
mod mysql;

use std::{fmt, str::FromStr};

use cdc_core::{Error, Result};
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    mariadb::{Domains, Writer},
    mysql::{GtidSet, Origin},
};

/// Who numbers a series of transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Series {
    MySql(Origin),
    MariaDb(Writer),
}

/// A transaction's id up to its number.
impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MySql(origin) => write!(f, "{origin}:"),
            Self::MariaDb(writer) => write!(f, "{writer}-"),
        }
    }
}

pub(crate) type GtidId = (Series, u64);

/// Every transaction before some place in a history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Gtids {
    MySql(#[serde(with = "as_text")] GtidSet),
    MariaDb(#[serde(with = "as_text")] Domains),
}

impl Gtids {
    pub(crate) fn parse(text: &str, is_mariadb: bool) -> Result<Self> {
        if is_mariadb { text.parse().map(Self::MariaDb) } else { text.parse().map(Self::MySql) }
    }

    /// Returns false for an id of the other kind.
    pub(crate) fn insert(&mut self, id: GtidId) -> bool {
        match (self, id) {
            (Self::MySql(set), (Series::MySql(origin), number)) => {
                set.insert(origin, number..number + 1)
            }
            (Self::MariaDb(domains), (Series::MariaDb(writer), number)) => {
                domains.insert(writer, number)
            }
            _ => return false,
        }
        true
    }

    pub(crate) fn contains_all(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::MySql(set), Self::MySql(other)) => set.contains_all(other),
            (Self::MariaDb(domains), Self::MariaDb(other)) => domains.contains_all(other),
            _ => false,
        }
    }
}

impl fmt::Display for Gtids {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MySql(set) => set.fmt(f),
            Self::MariaDb(domains) => domains.fmt(f),
        }
    }
}

fn entries(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|entry| !entry.is_empty())
}

fn unreadable(entry: &str, example: &str) -> Error {
    Error::fatal(format!("cannot read the GTIDs {entry:?}"))
        .with_hint(format!("write them as in {example}"))
}

mod as_text {
    use serde::{Deserializer, Serializer, de};

    use super::*;

    pub(super) fn serialize<S: Serializer>(
        value: &impl fmt::Display,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.collect_str(value)
    }

    pub(super) fn deserialize<'a, T: FromStr<Err = Error>, D: Deserializer<'a>>(
        from: D,
    ) -> Result<T, D::Error> {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }
}
