//! The rows of one source table, in a mirror that may have other shards' too.

use crate::{
    clickhouse::{
        client::Client,
        sql::{identifier, literal, qualified},
        values::write_string,
    },
    mirror::{Origin, Prepared},
};

pub(super) struct Scope {
    /// The mirror's qualified name.
    pub(super) table: String,
    /// That a row is one of them.
    pub(super) condition: String,
    /// Their origin in RowBinary, if they have one.
    pub(super) origin: Vec<u8>,
    /// Its column with a comma after it, and its value likewise, to start the lists of an INSERT … SELECT.
    pub(super) copied: (String, String),
}

impl Scope {
    pub(super) fn of(mirror: &Prepared) -> Self {
        let (table, mut origin) = (qualified(&mirror.location), Vec::new());
        let Some(Origin { column, name }) = &mirror.origin else {
            return Self { table, condition: "true".into(), origin, copied: Default::default() };
        };
        write_string(name.as_bytes(), &mut origin);
        let (column, name) = (identifier(column), literal(name));
        let copied = (format!("{column}, "), format!("{name}, "));
        Self { table, condition: format!("{column} = {name}"), origin, copied }
    }

    /// Shards do not wait for each other.
    pub(super) fn locking(&self, client: &Client) -> Client {
        client.locking(format_args!("{}{}", self.copied.1, self.table))
    }
}
