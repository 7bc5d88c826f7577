//! Checks each event's frame, and keeps track of the position.

use cdc_core::{Error, Result};

use crate::{
    cursor::FilePosition,
    wire::{Reader, utf8},
};

/// Event types. mysql_common's `EventType` lacks MariaDB's, and the second kind of heartbeat.
pub(crate) mod kind {
    pub(crate) const QUERY: u8 = 2;
    pub(crate) const STOP: u8 = 3;
    pub(crate) const ROTATE: u8 = 4;
    pub(crate) const INTVAR: u8 = 5;
    pub(crate) const APPEND_BLOCK: u8 = 9;
    pub(crate) const DELETE_FILE: u8 = 11;
    pub(crate) const RAND: u8 = 13;
    pub(crate) const USER_VAR: u8 = 14;
    pub(crate) const FORMAT_DESCRIPTION: u8 = 15;
    pub(crate) const XID: u8 = 16;
    pub(crate) const BEGIN_LOAD_QUERY: u8 = 17;
    pub(crate) const EXECUTE_LOAD_QUERY: u8 = 18;
    pub(crate) const TABLE_MAP: u8 = 19;
    pub(crate) const WRITE_ROWS_V1: u8 = 23;
    pub(crate) const DELETE_ROWS_V1: u8 = 25;
    pub(crate) const INCIDENT: u8 = 26;
    pub(crate) const HEARTBEAT: u8 = 27;
    pub(crate) const ROWS_QUERY: u8 = 29;
    pub(crate) const WRITE_ROWS: u8 = 30;
    pub(crate) const DELETE_ROWS: u8 = 32;
    pub(crate) const GTID: u8 = 33;
    pub(crate) const ANONYMOUS_GTID: u8 = 34;
    pub(crate) const PREVIOUS_GTIDS: u8 = 35;
    pub(crate) const TRANSACTION_CONTEXT: u8 = 36;
    pub(crate) const VIEW_CHANGE: u8 = 37;
    pub(crate) const XA_PREPARE: u8 = 38;
    pub(crate) const PARTIAL_UPDATE_ROWS: u8 = 39;
    pub(crate) const TRANSACTION_PAYLOAD: u8 = 40;
    pub(crate) const HEARTBEAT_V2: u8 = 41;
    pub(crate) const TAGGED_GTID: u8 = 42;
    pub(crate) const MARIADB_ANNOTATE_ROWS: u8 = 160;
    pub(crate) const MARIADB_CHECKPOINT: u8 = 161;
    pub(crate) const MARIADB_GTID: u8 = 162;
    pub(crate) const MARIADB_GTID_LIST: u8 = 163;
    pub(crate) const MARIADB_START_ENCRYPTION: u8 = 164;
    pub(crate) const MARIADB_COMPRESSED_QUERY: u8 = 165;
    pub(crate) const MARIADB_COMPRESSED_DELETE_ROWS: u8 = 171;

    #[inline]
    pub(crate) fn is_rows(kind: u8) -> bool {
        matches!(kind, WRITE_ROWS_V1..=DELETE_ROWS_V1 | WRITE_ROWS..=DELETE_ROWS | PARTIAL_UPDATE_ROWS)
    }
}

pub(super) const HEADER: usize = 19;
const CHECKSUM: usize = 4;
const KIND_AT: usize = 4;
pub(super) const SIZE_AT: usize = 9;
const FLAGS_AT: usize = 17;
const FILE_IN_USE: u8 = 0x01;
const ARTIFICIAL: u16 = 0x20;
const IGNORABLE: u16 = 0x80;

#[derive(Clone, Copy)]
pub(crate) struct Event<'a> {
    pub(crate) kind: u8,
    /// Unix seconds.
    pub(crate) timestamp: u32,
    pub(crate) server_id: u32,
    /// The server promises that a reader which does not know this kind may skip it.
    pub(crate) ignorable: bool,
    pub(crate) body: &'a [u8],
    /// The offset at which it starts.
    pub(crate) offset: u64,
    pub(crate) end: &'a FilePosition,
}

struct Header {
    timestamp: u32,
    kind: u8,
    server_id: u32,
    size: u32,
    end: u32,
    flags: u16,
}

impl Header {
    #[inline]
    fn read(bytes: &mut Reader<'_>) -> Result<Self> {
        let (timestamp, kind, server_id) = (bytes.u32()?, bytes.u8()?, bytes.u32()?);
        Ok(Self {
            timestamp,
            kind,
            server_id,
            size: bytes.u32()?,
            end: bytes.u32()?,
            flags: bytes.u16()?,
        })
    }
}

pub(super) struct Framing {
    has_checksums: bool,
    hasher: crc32fast::Hasher,
    at: FilePosition,
    /// Roughly where the next transaction starts. It supplies the offset's bits above the low 32.
    pub(super) floor: Option<FilePosition>,
}

impl Framing {
    /// Until a file says otherwise, events have the checksum that the session asked for.
    pub(super) fn new() -> Self {
        Self {
            has_checksums: true,
            hasher: crc32fast::Hasher::new(),
            at: FilePosition::default(),
            floor: None,
        }
    }

    #[inline]
    pub(super) fn read<'a>(&'a mut self, bytes: &'a [u8]) -> Result<Event<'a>> {
        let mut body = Reader::new(self.verified(bytes)?);
        let header = Header::read(&mut body)?;
        if header.size as usize != bytes.len() {
            return Err(self.damaged());
        }
        match header.kind {
            kind::ROTATE => {
                let mut body = body;
                self.at = FilePosition { offset: body.u64()?, file: utf8(body.rest())?.into() };
            }
            kind::HEARTBEAT | kind::HEARTBEAT_V2 => {}
            // Some events are generated for the dump and are in no file, so they have no position.
            kind::FORMAT_DESCRIPTION | kind::MARIADB_START_ENCRYPTION if header.end == 0 => {}
            _ if header.end == 0 && header.flags & ARTIFICIAL != 0 => {}
            // MariaDB 11.4 leaves it out inside a transaction.
            _ if header.end == 0 => self.forward(header.size.into()),
            // The header has only the low 32 bits.
            _ => self.forward(header.end.wrapping_sub(self.at.offset as u32).into()),
        }
        if self.floor.is_some() {
            self.rise_to_floor(header.kind);
        }
        Ok(self.event(&header, body.rest(), bytes.len()))
    }

    /// An event of a compressed transaction. It has the place of the event that holds it.
    pub(super) fn inner<'a>(&'a self, bytes: &'a [u8], outer_size: usize) -> Result<Event<'a>> {
        let mut body = Reader::new(bytes);
        let header = Header::read(&mut body)?;
        Ok(self.event(&header, body.rest(), outer_size))
    }

    #[inline]
    fn event<'a>(&'a self, header: &Header, body: &'a [u8], size: usize) -> Event<'a> {
        let Header { timestamp, kind, server_id, flags, .. } = *header;
        let offset = self.at.offset.saturating_sub(size as u64);
        Event {
            kind,
            timestamp,
            server_id,
            ignorable: flags & IGNORABLE != 0,
            body,
            offset,
            end: &self.at,
        }
    }

    #[inline]
    fn forward(&mut self, bytes: u64) {
        self.at.offset = self.at.offset.saturating_add(bytes);
    }

    #[cold]
    fn rise_to_floor(&mut self, kind: u8) {
        let starts_transaction =
            matches!(kind, kind::GTID | kind::TAGGED_GTID | kind::MARIADB_GTID);
        let floor = self.floor.take_if(|_| starts_transaction).filter(|it| it.file == self.at.file);
        let missing = floor.map_or(0, |floor| floor.offset.saturating_sub(self.at.offset));
        self.forward(missing.saturating_add(1 << 31) >> 32 << 32);
    }

    /// The event without its checksum.
    #[inline]
    fn verified<'a>(&mut self, bytes: &'a [u8]) -> Result<&'a [u8]> {
        let mut hasher = self.hasher.clone();
        let split =
            bytes.split_last_chunk::<CHECKSUM>().filter(|(covered, _)| covered.len() >= HEADER);
        match split {
            // It ends with the file's algorithm, and its checksum is of the closed file's flags.
            Some((covered, _)) if covered[KIND_AT] == kind::FORMAT_DESCRIPTION => {
                self.has_checksums = covered.last() != Some(&0);
                let mut closed = covered.to_vec();
                closed[FLAGS_AT] &= !FILE_IN_USE;
                hasher.update(&closed);
            }
            Some((covered, _)) if self.has_checksums => hasher.update(covered),
            _ => {}
        }
        match split {
            _ if !self.has_checksums => Ok(bytes),
            Some((covered, checksum)) if hasher.finalize() == u32::from_le_bytes(*checksum) => {
                Ok(covered)
            }
            _ => Err(self.damaged()),
        }
    }

    /// Transient, because reading it again helps if the network is at fault.
    #[cold]
    fn damaged(&self) -> Error {
        Error::transient(format!(
            "the binlog event after {} fails its checksum or length check",
            self.at
        ))
        .with_hint("if this repeats at the same place, the server's binlog file is damaged")
    }
}
