//! MariaDB orders all transactions of a domain, so the last of each stands for those before it.

use std::{collections::BTreeMap, fmt, str::FromStr};

use cdc_core::{Error, Result};

use super::{entries, unreadable};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Writer {
    pub(crate) domain: u32,
    pub(crate) server: u32,
}

impl fmt::Display for Writer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.domain, self.server)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Domains(BTreeMap<u32, (Writer, u64)>);

impl Domains {
    pub(crate) fn insert(&mut self, writer: Writer, number: u64) {
        self.0.insert(writer.domain, (writer, number));
    }

    /// Two histories can reach the same numbers. The server tells those apart when asked for a dump.
    pub(super) fn contains_all(&self, other: &Self) -> bool {
        other
            .0
            .iter()
            .all(|(domain, (_, wanted))| self.0.get(domain).is_some_and(|(_, last)| last >= wanted))
    }
}

impl FromStr for Domains {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut domains = Self::default();
        for entry in entries(text) {
            let read = || {
                let [domain, server, number] =
                    entry.split('-').collect::<Vec<_>>().try_into().ok()?;
                Some((
                    Writer { domain: domain.parse().ok()?, server: server.parse().ok()? },
                    number.parse().ok()?,
                ))
            };
            let (writer, number) = read().ok_or_else(|| unreadable(entry, "0-1-57 for MariaDB"))?;
            domains.insert(writer, number);
        }
        Ok(domains)
    }
}

impl fmt::Display for Domains {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ids: Vec<_> =
            self.0.values().map(|(writer, number)| format!("{writer}-{number}")).collect();
        f.write_str(&ids.join(","))
    }
}
