//! Checks each event's frame, keeps track of the position, and parses the small events.

use cdc_core::{Error, Op, Result};

use crate::{
    cursor::FilePosition,
    gtid::Origin,
    wire::{Reader, malformed, utf8},
};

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
}

const HEADER: usize = 19;
const CHECKSUM: usize = 4;
const FLAGS_AT: usize = 17;
const FILE_IN_USE: u8 = 0x01;
const IGNORABLE: u16 = 0x80;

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

pub(super) struct Framing {
    has_checksums: bool,
    hasher: crc32fast::Hasher,
    at: FilePosition,
}

impl Framing {
    /// Until a file says otherwise, events have the checksum that the session asked for.
    pub(super) fn new() -> Self {
        Self { has_checksums: true, hasher: crc32fast::Hasher::new(), at: FilePosition::default() }
    }

    #[inline]
    pub(super) fn read<'a>(&'a mut self, bytes: &'a [u8]) -> Result<Event<'a>> {
        let mut header = Reader::new(self.verified(bytes)?);
        let (timestamp, kind, server_id) = (header.u32()?, header.u8()?, header.u32()?);
        let (size, end, flags) = (header.u32()?, header.u32()?, header.u16()?);
        if size as usize != bytes.len() {
            return Err(self.damaged());
        }
        match kind {
            kind::ROTATE => {
                let mut body = header;
                self.at = FilePosition { offset: body.u64()?, file: utf8(body.rest())?.into() };
            }
            kind::HEARTBEAT | kind::HEARTBEAT_V2 => {}
            // The server makes some events up on the spot, and these have no position.
            _ if end == 0 => {}
            // The header has only the low 32 bits.
            _ => self.at.offset += u64::from(end.wrapping_sub(self.at.offset as u32)),
        }
        let (offset, ignorable) =
            (self.at.offset.saturating_sub(size.into()), flags & IGNORABLE != 0);
        Ok(Event {
            kind,
            timestamp,
            server_id,
            ignorable,
            body: header.rest(),
            offset,
            end: &self.at,
        })
    }

    /// The event without its checksum.
    #[inline]
    fn verified<'a>(&mut self, bytes: &'a [u8]) -> Result<&'a [u8]> {
        let mut hasher = self.hasher.clone();
        let split =
            bytes.split_last_chunk::<CHECKSUM>().filter(|(covered, _)| covered.len() >= HEADER);
        match split {
            // It ends with the file's algorithm, and its checksum is of the closed file's flags.
            Some((covered, _)) if covered[4] == kind::FORMAT_DESCRIPTION => {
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

/// What starts a transaction.
pub(crate) struct Gtid {
    /// `None` for an anonymous transaction.
    pub(crate) id: Option<(Origin, u64)>,
    /// Unix microseconds, on the server where it first ran.
    pub(crate) committed_at: Option<i64>,
}

impl Gtid {
    pub(crate) fn parse(event: &Event<'_>) -> Result<Self> {
        const ORIGINAL_FOLLOWS: u64 = 1 << 55;
        let mut body = Reader::new(event.body);
        let (_flags, origin, number) = (body.u8()?, Origin(body.array()?), body.u64()?);
        if number > i64::MAX as u64 {
            return Err(malformed("a GTID's number is out of range"));
        }
        // Servers before 8.0 end after the logical clock.
        let mut micros = body.take(17).and_then(|_| body.little(7)).unwrap_or(0);
        if micros & ORIGINAL_FOLLOWS != 0 {
            micros = body.little(7)?;
        }
        Ok(Self {
            id: (event.kind == kind::GTID).then_some((origin, number)),
            committed_at: (micros != 0).then_some(micros as i64),
        })
    }
}

/// A statement, in the character set of the client that sent it.
pub(crate) struct Query<'a> {
    pub(crate) thread: u32,
    pub(crate) database: &'a [u8],
    pub(crate) text: &'a [u8],
    variables: &'a [u8],
}

impl<'a> Query<'a> {
    #[inline]
    pub(crate) fn parse(event: &Event<'a>) -> Result<Self> {
        let mut body = Reader::new(event.body);
        let (thread, _seconds, database_length, _error) =
            (body.u32()?, body.u32()?, body.u8()?, body.u16()?);
        let variables_length = body.u16()?;
        if event.kind == kind::EXECUTE_LOAD_QUERY {
            let _file_to_load = body.take(13)?;
        }
        let variables = body.take(variables_length.into())?;
        let (database, _nul) = (body.take(database_length.into())?, body.u8()?);
        Ok(Self { thread, database, text: body.rest(), variables })
    }

    /// The session's `sql_mode`, and the id of a collation of its client character set.
    pub(crate) fn session(&self) -> Result<(u64, Option<u16>)> {
        let (mut variables, mut sql_mode) = (Reader::new(self.variables), 0);
        // The server writes these first, and what follows them cannot be skipped unread.
        loop {
            match variables.u8().ok() {
                Some(0 | 3) => drop(variables.take(4)?),
                Some(1) => sql_mode = variables.u64()?,
                Some(6) => drop(variables.counted(1)?),
                Some(4) => return Ok((sql_mode, Some(variables.u16()?))),
                _ => return Ok((sql_mode, None)),
            }
        }
    }
}

/// Changed rows of one table.
pub(crate) struct Rows<'a> {
    pub(crate) table_id: u64,
    pub(crate) op: Op,
    pub(crate) width: usize,
    /// Which columns are in each row's first image, and in an update's second.
    pub(crate) present: (&'a [u8], Option<&'a [u8]>),
    pub(crate) images: Reader<'a>,
}

impl<'a> Rows<'a> {
    #[inline]
    pub(crate) fn parse(event: &Event<'a>) -> Result<Self> {
        let op = match event.kind {
            kind::WRITE_ROWS | kind::WRITE_ROWS_V1 => Op::Insert,
            kind::DELETE_ROWS | kind::DELETE_ROWS_V1 => Op::Delete,
            _ => Op::Update,
        };
        let mut body = Reader::new(event.body);
        let (table_id, _flags) = (body.little(6)?, body.u16()?);
        if event.kind >= kind::WRITE_ROWS {
            let length_with_itself = usize::from(body.u16()?);
            let _partition_and_ndb_details = body.take(length_with_itself.saturating_sub(2))?;
        }
        let width = body.packed()?;
        let mut bitmap = || body.take(width.div_ceil(8));
        let present = (bitmap()?, (op == Op::Update).then(bitmap).transpose()?);
        Ok(Self { table_id, op, width, present, images: body })
    }
}
