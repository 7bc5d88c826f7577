use cdc_core::{Error, Result};

use super::event::{Event, Framing, kind};
use crate::{
    client::{Connection, Options, Packets, code, error_code, server_error},
    continuity::START_OVER,
    cursor::FilePosition,
    gtid::GtidSet,
    wire::malformed,
};

const COM_BINLOG_DUMP: u8 = 0x12;
const COM_BINLOG_DUMP_GTID: u8 = 0x1e;
const END_AT_HEAD: u16 = 1;
const THROUGH_GTID: u16 = 4;
/// The largest `net_write_timeout`. With the default, the server hangs up on a stalled sink.
const A_YEAR_IN_SECONDS: u32 = 31_536_000;

pub(crate) enum Start<'a> {
    At(&'a FilePosition),
    After(&'a GtidSet),
}

/// A connection on which the server sends its binlog.
pub(crate) struct Dump {
    packets: Packets,
    framing: Framing,
}

impl Dump {
    /// Follows the log for ever as the replica `server_id`. With none, it ends at the head.
    pub(crate) async fn open(
        options: &Options,
        start: Start<'_>,
        server_id: Option<u32>,
    ) -> Result<Self> {
        let mut connection = Connection::open(options).await?;
        let heartbeat = (options.read_timeout / 4).as_nanos().clamp(1_000_000, 60_000_000_000);
        let settings = format!(
            "SET @master_binlog_checksum = 'CRC32', @source_binlog_checksum = 'CRC32', \
             @master_heartbeat_period = {heartbeat}, @source_heartbeat_period = {heartbeat}, \
             @mariadb_slave_capability = 4, net_write_timeout = {A_YEAR_IN_SECONDS}"
        );
        connection.query(&settings).await?;

        let flags = if server_id.is_none() { END_AT_HEAD } else { 0 };
        let id = server_id.unwrap_or(0).to_le_bytes();
        let request = match start {
            Start::At(at) => {
                let too_far = |_| {
                    Error::fatal(format!(
                        "cannot read from {at}, which is over 4 GiB into its file"
                    ))
                };
                let offset = u32::try_from(at.offset).map_err(too_far)?.to_le_bytes();
                [&[COM_BINLOG_DUMP][..], &offset, &flags.to_le_bytes(), &id, at.file.as_bytes()]
                    .concat()
            }
            Start::After(gtids) => {
                let (flags, gtids) = ((flags | THROUGH_GTID).to_le_bytes(), gtids.encode());
                let (no_file, offset, length) =
                    ([0; 4], 4u64.to_le_bytes(), (gtids.len() as u32).to_le_bytes());
                [&[COM_BINLOG_DUMP_GTID][..], &flags, &id, &no_file, &offset, &length, &gtids]
                    .concat()
            }
        };
        let mut packets = connection.into_packets();
        packets.command(&request).await?;
        Ok(Self { packets, framing: Framing::new() })
    }

    /// The next event, if all of it has been received.
    #[inline]
    pub(crate) fn buffered(&mut self) -> Result<Option<Event<'_>>> {
        if !self.packets.advance()? {
            return Ok(None);
        }
        read(&mut self.framing, self.packets.current()).map(Some)
    }

    pub(crate) async fn next(&mut self) -> Result<Event<'_>> {
        read(&mut self.framing, self.packets.next().await?)
    }

    pub(crate) fn packets(&mut self) -> &mut Packets {
        &mut self.packets
    }
}

#[inline]
fn read<'a>(framing: &'a mut Framing, packet: &'a [u8]) -> Result<Event<'a>> {
    match packet {
        [0x00, event @ ..] => framing.read(event),
        // Also sent when the server shuts down, so it never proves that the head was reached.
        [0xfe, ..] => Err(Error::transient("the server ended the binlog stream")),
        [0xff, ..] => Err(explained(server_error(packet))),
        _ => Err(Error::transient("the binlog stream has a damaged packet")),
    }
}

fn explained(error: Error) -> Error {
    match error_code(&error) {
        Some(code::BINLOG_UNREADABLE)
            if error.to_string().contains("same server_uuid/server_id") =>
        {
            error.with_hint(
                "another reader has this source's server_id; give each its own, or leave it unset",
            )
        }
        Some(code::BINLOG_UNREADABLE) => error.with_hint(START_OVER),
        _ => error,
    }
}

/// When a binlog file was created, in Unix seconds. With no name, it is the oldest file.
pub(crate) async fn file_created(options: &Options, file: &str) -> Result<u32> {
    let mut dump = Dump::open(options, Start::At(&FilePosition::start_of(file)), None).await?;
    let _rotation = dump.next().await?;
    match dump.next().await? {
        event if event.kind == kind::FORMAT_DESCRIPTION => Ok(event.timestamp),
        _ => Err(malformed("a binlog file does not start with its format description")),
    }
}
