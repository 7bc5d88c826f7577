//! The stored form of every file of a spool.
//!
//! A record is its length and its CRC-32, each as four little-endian bytes, and then a [`Record`] in
//! postcard's encoding. So fields and variants, here and in those that it holds, keep their order
//! for ever. Each file starts with [`Record::Format`].

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
};

use cdc_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{
    disk::{damaged, failed, files},
    ledger::Progress,
    values::Table,
};

/// Format 2 adds cascades, messages and the parts of transactions.
pub(super) const FORMAT: u32 = 2;
const HEADER: usize = 8;

#[derive(Serialize, Deserialize)]
pub(super) enum Record<'a> {
    Format(u32),
    /// The file's later records refer to it by how many came before it.
    Table(#[serde(borrow)] Table<'a>),
    /// The events follow it, within the record.
    Events,
    /// All before it may be delivered. It has the count of changes so far, and the source's position.
    Mark(u64, &'a str),
    /// Why an event was set aside.
    Reason(&'a str),
    Progress(Progress),
}

/// A place in the stream of all that the spool has ever held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Tally {
    pub(super) bytes: u64,
    pub(super) changes: u64,
}

impl Tally {
    /// The file of the segment that starts here.
    pub(super) fn segment(self, folder: &Path) -> PathBuf {
        folder.join(format!("{:020}-{}.segment", self.bytes, self.changes))
    }

    /// Where each segment starts, in order.
    pub(super) fn of_segments(folder: &Path) -> Result<Vec<Self>> {
        let start = |path: PathBuf| {
            let (bytes, changes) = path.file_stem()?.to_str()?.split_once('-')?;
            Some(Self { bytes: bytes.parse().ok()?, changes: changes.parse().ok()? })
        };
        Ok(files(folder, &["segment"])?.into_iter().filter_map(start).collect())
    }
}

#[inline]
pub(super) fn put(value: &impl Serialize, out: &mut Vec<u8>) -> Result<()> {
    postcard::to_io(value, out).map(drop).map_err(Error::fatal)
}

#[inline]
pub(super) fn take<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T> {
    let value;
    (value, *bytes) = postcard::take_from_bytes(bytes).map_err(damaged)?;
    Ok(value)
}

impl<'a> Record<'a> {
    pub(super) fn append(&self, rest: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        out.extend([0; HEADER]);
        put(self, out)?;
        out.extend_from_slice(rest);
        let (header, body) = out[start..].split_at_mut(HEADER);
        let length =
            u32::try_from(body.len()).map_err(|_| Error::fatal("a batch is over 4 GiB"))?;
        header[..4].copy_from_slice(&length.to_le_bytes());
        header[4..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
        Ok(())
    }

    /// Returns it with the rest of its body. Fails for a later release's file.
    pub(super) fn parse(mut body: &'a [u8]) -> Result<(Self, &'a [u8])> {
        match take(&mut body)? {
            Self::Format(format) if !(1..=FORMAT).contains(&format) => Err(Error::fatal(format!(
                "it has format {format}, and this release reads {FORMAT}"
            ))
            .with_hint("run the release that wrote it, or a later one")),
            record => Ok((record, body)),
        }
    }
}

/// Reads the next record's body, and returns the record's size. There is none at the end of the
/// file, or where a record is torn or fails its check.
pub(super) fn read_body(mut file: impl Read, body: &mut Vec<u8>) -> Result<Option<u64>> {
    let mut header = [[0; 4]; 2];
    match file.read_exact(header.as_flattened_mut()) {
        Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        outcome => outcome.map_err(failed)?,
    }
    let [length, checksum] = header.map(u32::from_le_bytes);
    body.clear();
    // A damaged length must not size the buffer.
    body.reserve(length.min(1 << 20) as usize);
    file.take(length.into()).read_to_end(body).map_err(failed)?;
    // A run of zeros has the right checksum for an empty body.
    let is_sound = length > 0 && body.len() == length as usize && crc32fast::hash(body) == checksum;
    Ok(is_sound.then_some(HEADER as u64 + u64::from(length)))
}
