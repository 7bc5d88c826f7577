//! Reads and writes mysql_common's packet types.

use cdc_core::Result;
use mysql_common::{
    constants::Command,
    io::ParseBuf,
    packets::{CommonOkPacket, OkPacketKind, OldEofPacket},
    proto::{MyDeserialize, MySerialize},
};

use crate::wire::malformed;

/// The first byte of a packet from the server.
pub(crate) mod header {
    use super::*;

    pub(crate) const OK: u8 = CommonOkPacket::HEADER;
    pub(crate) const EOF: u8 = OldEofPacket::HEADER;
    pub(crate) const ERROR: u8 = 0xff;
    pub(crate) const AUTH_MORE_DATA: u8 = 0x01;
    pub(crate) const AUTH_SWITCH: u8 = 0xfe;
}

/// Some of mysql_common's parsers panic on bad input. Add each new `T` to the tests of damaged
/// packets.
pub(super) fn parse<'a, T: MyDeserialize<'a>>(
    what: &str,
    packet: &'a [u8],
    context: T::Ctx,
) -> Result<T> {
    ParseBuf(packet).parse(context).map_err(|cause| malformed(&format!("{what}: {cause}")))
}

pub(crate) fn serialize(packet: &impl MySerialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.serialize(&mut bytes);
    bytes
}

/// A command whose only argument is SQL.
pub(super) fn sql_command(command: Command, sql: &str) -> Vec<u8> {
    [&[command as u8], sql.as_bytes()].concat()
}
