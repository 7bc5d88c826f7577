//! A thin connection: text queries, and raw packets for the binlog.
//!
//! The general-purpose drivers copy every event, do not verify its checksum and have no read
//! deadline, which is most of what this connection is for.

mod codec;
mod handshake;
mod options;
mod packets;
mod public_key;
mod query_client;
mod server_error;
mod statement;
#[cfg(test)]
mod tests;

use std::str::FromStr;

use cdc_core::{Error, Result};
use mysql_common::constants::Command;

use self::codec::sql_command;
pub use self::server_error::ServerError;
pub(crate) use self::{
    codec::{header, serialize},
    options::Options,
    packets::Packets,
    query_client::QueryClient,
    server_error::{code, error_code, reclassify, server_error},
    statement::{ResultColumn, fields},
};
use crate::wire::{Reader, malformed, utf8};

/// A NULL in a text row.
const NULL: u8 = 0xfb;
/// A row can start like an EOF packet, but is then at least this long.
const MIN_ROW_LIKE_EOF: usize = 9;
/// The largest `net_write_timeout`. With the default, the server hangs up on a stalled sink.
pub(crate) const A_YEAR_IN_SECONDS: u64 = 31_536_000;

pub(crate) struct Connection(Packets);

pub(crate) struct Row(Vec<Option<Vec<u8>>>);

impl Connection {
    pub(crate) async fn open(options: &Options) -> Result<Self> {
        let mut connection = Self(handshake::connect(options).await?);
        // The server's defaults, or its `init_connect`, must not change what the queries mean.
        // And a query that this side gives up on must not go on waiting for a lock.
        let lock_wait = (options.read_timeout.as_secs() / 2).clamp(1, 3600);
        let settings = format!(
            "SET NAMES utf8mb4, sql_mode = 'NO_BACKSLASH_ESCAPES', autocommit = 1, time_zone = \
             '+00:00', sql_select_limit = 18446744073709551615, sql_big_selects = 1, \
             lock_wait_timeout = {lock_wait}"
        );
        connection.query(&settings).await?;
        if let Some(pinned) = &options.pinned_server {
            // MariaDB has no UUID, and skips a comment with this version.
            let sql = "SELECT /*!50700 @@GLOBAL.server_uuid, */ @@GLOBAL.server_id";
            if connection.text(sql).await? != **pinned {
                return Err(Error::transient("the address now leads to another server"));
            }
        }
        Ok(connection)
    }

    pub(crate) async fn query(&mut self, sql: &str) -> Result<Vec<Row>> {
        self.0.command(&sql_command(Command::COM_QUERY, sql)).await?;
        match self.0.next().await? {
            [header::OK, ..] => return Ok(Vec::new()),
            error @ [header::ERROR, ..] => return Err(server_error(error)),
            _column_count => {}
        }
        while let Some(_column) = self.list_item().await? {}
        let mut rows = Vec::new();
        while let Some(packet) = self.list_item().await? {
            rows.push(Row::parse(packet)?);
        }
        Ok(rows)
    }

    /// The first field of the first row.
    pub(crate) async fn text(&mut self, sql: &str) -> Result<String> {
        self.query(sql).await?.first().map_or(Ok(""), |row| row.text(0)).map(String::from)
    }

    #[inline]
    async fn list_item(&mut self) -> Result<Option<&[u8]>> {
        match self.0.next().await? {
            end @ [header::EOF, ..] if end.len() < MIN_ROW_LIKE_EOF => Ok(None),
            error @ [header::ERROR, ..] => Err(server_error(error)),
            item => Ok(Some(item)),
        }
    }

    /// Sends COM_QUIT, so that the server does not count an aborted connection.
    pub(crate) async fn close(mut self) {
        let _ = self.0.command(&[Command::COM_QUIT as u8]).await;
    }

    pub(crate) fn into_packets(self) -> Packets {
        self.0
    }
}

impl Row {
    fn parse(packet: &[u8]) -> Result<Self> {
        let (mut reader, mut fields) = (Reader::new(packet), Vec::new());
        while let Some(&first) = reader.rest().first() {
            fields.push(match first {
                NULL => reader.u8().map(|_| None)?,
                _ => Some(reader.packed_bytes()?.to_vec()),
            });
        }
        Ok(Self(fields))
    }

    pub(crate) fn bytes(&self, index: usize) -> Option<&[u8]> {
        self.0.get(index)?.as_deref()
    }

    /// NULL, and a column that this server does not have, are the empty text.
    pub(crate) fn text(&self, index: usize) -> Result<&str> {
        utf8(self.bytes(index).unwrap_or_default())
    }

    pub(crate) fn texts(&self) -> Result<Vec<String>> {
        (0..self.0.len()).map(|index| self.text(index).map(String::from)).collect()
    }

    pub(crate) fn number<T: FromStr>(&self, index: usize) -> Result<Option<T>> {
        let parse = |bytes| utf8(bytes)?.parse().map_err(|_| malformed("a number was expected"));
        self.bytes(index).map(parse).transpose()
    }
}

pub(crate) fn identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// Relies on the session's `NO_BACKSLASH_ESCAPES`.
pub(crate) fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}
