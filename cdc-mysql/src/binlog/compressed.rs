//! Compressed events. Memory grows with what really inflates, and not with what a header claims.

use std::{io::Read, ops::Range};

use cdc_core::{Error, Result};
use flate2::bufread::{DeflateDecoder, ZlibDecoder};
use zstd::stream::raw::{Decoder, InBuffer, Operation, OutBuffer};

use super::{
    Event, Query, Rows,
    event::{HEADER, SIZE_AT, kind},
};
use crate::wire::{Reader, malformed};

/// The server's largest `max_allowed_packet`.
const LARGEST_EVENT: usize = 1 << 30;
const STEP: usize = 128 << 10;

fn damaged(cause: std::io::Error) -> Error {
    malformed(&format!("compressed data does not inflate: {cause}"))
}

/// Appends what MariaDB has compressed: a byte of flags, the length, and the data.
pub(crate) fn inflate(compressed: &[u8], out: &mut Vec<u8>) -> Result<()> {
    const HAS_NO_WRAPPER: u8 = 8;
    let mut reader = Reader::new(compressed);
    let flags = reader.u8()?;
    let length = reader.big((flags & 7).into())?;
    if flags >> 4 != 8 || length > LARGEST_EVENT as u64 {
        return Err(malformed("compressed data has an unknown method, or is over 1 GiB"));
    }
    let inflated = match flags & HAS_NO_WRAPPER {
        0 => ZlibDecoder::new(reader.rest()).take(length + 1).read_to_end(out),
        _ => DeflateDecoder::new(reader.rest()).take(length + 1).read_to_end(out),
    };
    match inflated.map_err(damaged)? as u64 == length {
        true => Ok(()),
        false => Err(malformed("compressed data is not of its stated length")),
    }
}

/// The plain form of an event that MariaDB has compressed, of which only the last part is.
pub(super) fn plain<'a>(event: Event<'a>, out: &'a mut Vec<u8>) -> Result<Event<'a>> {
    let (kind, compressed) = match event.kind - kind::MARIADB_COMPRESSED_QUERY {
        0 => (kind::QUERY, Query::parse(&event)?.text),
        // Each of the three is in one of two versions.
        nth => {
            let kind =
                if nth <= 3 { kind::WRITE_ROWS_V1 + nth - 1 } else { kind::WRITE_ROWS + nth - 4 };
            (kind, Rows::parse(&Event { kind, ..event })?.images.rest())
        }
    };
    out.clear();
    out.shrink_to(8 * STEP);
    out.extend(&event.body[..event.body.len() - compressed.len()]);
    inflate(compressed, out)?;
    Ok(Event { kind, body: out, ..event })
}

/// A transaction that MySQL has compressed into one event. It is inflated an event at a time.
#[derive(Default)]
pub(super) struct Payload {
    /// It is kept from one transaction to the next.
    decoder: Option<Decoder<'static>>,
    /// False where the server found that compressing did not help.
    is_compressed: bool,
    /// What is left of the event's body.
    unread: Range<usize>,
    /// How much it has yet to yield.
    expected: usize,
    inflated: Vec<u8>,
    /// Where the next event starts in `inflated`.
    start: usize,
}

impl Payload {
    pub(super) fn open(&mut self, body: &[u8]) -> Result<()> {
        const COMPRESSION_TYPE: usize = 2;
        const UNCOMPRESSED_SIZE: usize = 3;
        const ZSTD: usize = 0;
        const NONE: usize = 255;
        let (mut fields, mut method, mut size) = (Reader::new(body), None, None);
        while let field @ 1.. = fields.packed()? {
            let mut value = Reader::new(fields.packed_bytes()?);
            match field {
                COMPRESSION_TYPE => method = Some(value.packed()?),
                UNCOMPRESSED_SIZE => size = Some(value.packed()?),
                _ => {}
            }
        }
        (self.is_compressed, self.expected) = match (method, size) {
            (Some(ZSTD), Some(size @ 1..)) => (true, size),
            (Some(NONE), _) if !fields.is_empty() => (false, fields.rest().len()),
            _ => return Err(malformed("a transaction is compressed in an unknown way")),
        };
        (self.unread, self.start) = (body.len() - fields.rest().len()..body.len(), 0);
        self.inflated.clear();
        self.inflated.shrink_to(8 * STEP);
        match &mut self.decoder {
            Some(decoder) => decoder.reinit(),
            None => Decoder::new().map(|new| self.decoder = Some(new)),
        }
        .map_err(Error::fatal)
    }

    pub(super) fn is_done(&self) -> bool {
        self.expected == 0
    }

    /// The next event, header included. It has no checksum.
    pub(super) fn next(&mut self, body: &[u8]) -> Result<&[u8]> {
        self.fill(body, HEADER)?;
        let size = Reader::new(&self.inflated[self.start + SIZE_AT..]).u32()? as usize;
        if !(HEADER..=self.expected.min(LARGEST_EVENT)).contains(&size) {
            return Err(malformed("an event does not fit its compressed transaction"));
        }
        self.fill(body, size)?;
        (self.start, self.expected) = (self.start + size, self.expected - size);
        Ok(&self.inflated[self.start - size..self.start])
    }

    fn fill(&mut self, body: &[u8], wanted: usize) -> Result<()> {
        while self.inflated.len() - self.start < wanted {
            self.inflated.drain(..std::mem::take(&mut self.start));
            self.inflated.reserve(STEP);
            let (mut input, length) =
                (InBuffer::around(&body[self.unread.clone()]), self.inflated.len());
            match self.decoder.as_mut().filter(|_| self.is_compressed) {
                Some(decoder) => {
                    let mut output = OutBuffer::around_pos(&mut self.inflated, length);
                    decoder.run(&mut input, &mut output).map_err(damaged)?;
                }
                None => {
                    input.set_pos(input.src.len().min(STEP));
                    self.inflated.extend(&input.src[..input.pos()]);
                }
            }
            if input.pos() == 0 && self.inflated.len() == length {
                return Err(malformed("a compressed transaction ends too early"));
            }
            self.unread.start += input.pos();
        }
        Ok(())
    }
}
