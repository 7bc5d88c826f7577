//! The messages of the replication stream, in version 1 of pgoutput's protocol.
//!
//! Later versions add transactions that are sent before their commit, which a reader would have to
//! spool to disk. Here the server does that.

use std::borrow::Cow;

use cdc_core::Result;
use cdc_net::malformed;

use crate::{cursor::Lsn, wire::Reader};

/// From 1970 to 2000, where the server's clock starts.
pub(crate) const EPOCH_MICROS: i64 = 946_684_800_000_000;

/// The bytes that say what follows.
pub(crate) mod tag {
    // Replication messages.
    pub(crate) const KEEPALIVE: u8 = b'k';
    pub(crate) const XLOG_DATA: u8 = b'w';
    // The pgoutput messages inside XLogData.
    pub(crate) const INSERT: u8 = b'I';
    pub(crate) const UPDATE: u8 = b'U';
    pub(crate) const DELETE: u8 = b'D';
    pub(crate) const BEGIN: u8 = b'B';
    pub(crate) const COMMIT: u8 = b'C';
    pub(crate) const ORIGIN: u8 = b'O';
    pub(crate) const RELATION: u8 = b'R';
    pub(crate) const TYPE: u8 = b'Y';
    pub(crate) const TRUNCATE: u8 = b'T';
    pub(crate) const MESSAGE: u8 = b'M';
    // Rows.
    pub(crate) const OLD_KEY: u8 = b'K';
    pub(crate) const OLD_ROW: u8 = b'O';
    pub(crate) const NEW_ROW: u8 = b'N';
    // Values.
    pub(crate) const TEXT: u8 = b't';
    pub(crate) const NULL: u8 = b'n';
    pub(crate) const UNCHANGED_TOAST: u8 = b'u';
}

/// A table's `relreplident`.
const FULL_IDENTITY: u8 = b'f';

pub(crate) enum Message<'a> {
    /// The server has read the log up to here.
    Progress(Lsn),
    Begin(Begin),
    Origin {
        name: Cow<'a, str>,
        lsn: Lsn,
    },
    Commit {
        end: Lsn,
    },
    Relation(Relation),
    /// It names a type, and says less than the catalog does.
    Type,
    Row {
        record: Lsn,
        table: u32,
        images: Images<'a>,
    },
    Truncate {
        record: Lsn,
        tables: Vec<u32>,
    },
    Logical(Logical<'a>),
}

/// What `pg_logical_emit_message` has written.
pub(crate) struct Logical<'a> {
    pub(crate) is_transactional: bool,
    /// Where its record ends.
    pub(crate) end: Lsn,
    pub(crate) prefix: Cow<'a, str>,
    pub(crate) content: &'a [u8],
    /// In Unix microseconds. The log has no time for it.
    pub(crate) sent_at: i64,
}

#[derive(Clone, Copy)]
pub(crate) struct Begin {
    pub(crate) commit: Lsn,
    /// In Unix microseconds.
    pub(crate) committed_at: i64,
    pub(crate) xid: u32,
    /// How long after the commit the server sent this.
    pub(crate) delay_micros: i64,
}

/// A table's shape for the rows that follow.
#[derive(Clone, Debug)]
pub(crate) struct Relation {
    pub(crate) oid: u32,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) has_full_identity: bool,
    pub(crate) columns: Vec<SentColumn>,
}

#[derive(Clone, Debug)]
pub(crate) struct SentColumn {
    pub(crate) name: String,
    pub(crate) type_id: TypeId,
    pub(crate) in_identity: bool,
}

/// A type's oid and its modifier.
pub(crate) type TypeId = (u32, i32);

#[derive(Clone, Copy)]
pub(crate) struct Images<'a> {
    pub(crate) old: Option<Tuple<'a>>,
    pub(crate) new: Option<Tuple<'a>>,
    pub(crate) is_update: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Tuple<'a> {
    pub(crate) width: usize,
    rest: Reader<'a>,
}

pub(crate) enum Datum<'a> {
    Null,
    /// It is stored out of line, and the update left it alone.
    Unchanged,
    Text(&'a str),
    /// Text that is not UTF-8.
    Invalid(&'a [u8]),
}

impl<'a> Message<'a> {
    /// Takes the body of a CopyData message.
    #[inline]
    pub(crate) fn parse(body: &'a [u8]) -> Result<Self> {
        let mut reader = Reader::new(body);
        let kind = reader.u8()?;
        let record = Lsn(reader.u64()?);
        match kind {
            tag::KEEPALIVE => return Ok(Self::Progress(record)),
            tag::XLOG_DATA => {}
            _ => return Err(malformed("a replication message is of an unknown kind")),
        }
        let _end = reader.u64()?;
        let sent_at = reader.u64()? as i64;
        Ok(match reader.u8()? {
            op @ (tag::INSERT | tag::UPDATE | tag::DELETE) => {
                Self::Row { record, table: reader.u32()?, images: Images::parse(op, reader)? }
            }
            tag::BEGIN => {
                let commit = Lsn(reader.u64()?);
                let at = reader.u64()? as i64;
                Self::Begin(Begin {
                    commit,
                    committed_at: at.saturating_add(EPOCH_MICROS),
                    xid: reader.u32()?,
                    delay_micros: sent_at.saturating_sub(at),
                })
            }
            tag::COMMIT => {
                let _flags = reader.u8()?;
                let _start = reader.u64()?;
                Self::Commit { end: Lsn(reader.u64()?) }
            }
            tag::ORIGIN => Self::Origin { lsn: Lsn(reader.u64()?), name: reader.text()? },
            tag::RELATION => Self::Relation(Relation::parse(reader)?),
            tag::TYPE => Self::Type,
            tag::TRUNCATE => {
                let count = reader.u32()?;
                let _options = reader.u8()?;
                let tables = (0..count).map(|_| reader.u32()).collect::<Result<_>>()?;
                Self::Truncate { record, tables }
            }
            tag::MESSAGE => Self::Logical(Logical {
                is_transactional: reader.u8()? & 1 == 1,
                end: Lsn(reader.u64()?),
                prefix: reader.text()?,
                content: reader.u32().and_then(|length| reader.take(length as usize))?,
                sent_at: sent_at.saturating_add(EPOCH_MICROS),
            }),
            _ => return Err(malformed("a pgoutput message is of an unknown kind")),
        })
    }
}

impl Relation {
    fn parse(mut reader: Reader<'_>) -> Result<Self> {
        let oid = reader.u32()?;
        let namespace = reader.text()?.into();
        let name = reader.text()?.into();
        let has_full_identity = reader.u8()? == FULL_IDENTITY;
        let count = reader.u16()?;
        let column = |_| {
            let in_identity = reader.u8()? & 1 == 1;
            let name = reader.text()?.into();
            Ok(SentColumn { name, type_id: (reader.u32()?, reader.u32()? as i32), in_identity })
        };
        let columns = (0..count).map(column).collect::<Result<_>>()?;
        Ok(Self { oid, namespace, name, has_full_identity, columns })
    }
}

impl<'a> Images<'a> {
    #[inline]
    fn parse(op: u8, mut reader: Reader<'a>) -> Result<Self> {
        let marker = reader.u8()?;
        let first = Tuple::parse(reader)?;
        let (old, new) = match (op, marker) {
            (tag::INSERT | tag::UPDATE, tag::NEW_ROW) => (None, Some(first)),
            (tag::DELETE, tag::OLD_KEY | tag::OLD_ROW) => (Some(first), None),
            (tag::UPDATE, tag::OLD_KEY | tag::OLD_ROW) => {
                let mut skipped = first;
                (0..first.width).try_for_each(|_| skipped.next().map(drop))?;
                if skipped.rest.u8()? != tag::NEW_ROW {
                    return Err(malformed("an update has no new row"));
                }
                (Some(first), Some(Tuple::parse(skipped.rest)?))
            }
            _ => return Err(malformed("a change has the wrong kind of row")),
        };
        Ok(Self { old, new, is_update: op == tag::UPDATE })
    }
}

impl<'a> Tuple<'a> {
    #[inline]
    fn parse(mut rest: Reader<'a>) -> Result<Self> {
        Ok(Self { width: rest.u16()?.into(), rest })
    }

    #[inline(always)]
    pub(crate) fn next(&mut self) -> Result<Datum<'a>> {
        match self.rest.u8()? {
            tag::TEXT => {
                let length = self.rest.u32()?;
                Ok(Datum::of(self.rest.take(length as usize)?))
            }
            tag::NULL => Ok(Datum::Null),
            tag::UNCHANGED_TOAST => Ok(Datum::Unchanged),
            _ => Err(malformed("a value is of an unknown kind")),
        }
    }

    /// The same values, taken from these places. `order` has one for each.
    #[cold]
    pub(crate) fn reordered<'b>(
        mut self,
        order: &[usize],
        out: &'b mut Vec<u8>,
    ) -> Result<Tuple<'b>> {
        let mut values = Vec::new();
        for _ in order {
            let start = self.rest.rest();
            self.next()?;
            values.push(&start[..start.len() - self.rest.rest().len()]);
        }
        out.extend(order.iter().flat_map(|place| values[*place]));
        Ok(Tuple { width: self.width, rest: Reader::new(out) })
    }
}

impl<'a> Datum<'a> {
    #[inline(always)]
    pub(crate) fn of(text: &'a [u8]) -> Self {
        simdutf8::basic::from_utf8(text).map_or(Self::Invalid(text), Self::Text)
    }
}

/// When the server sent a message that has data, by its own clock.
#[inline]
pub(crate) fn sent_at(body: &[u8]) -> Option<i64> {
    let after_positions = body.strip_prefix(&[tag::XLOG_DATA])?.get(16..)?;
    after_positions.first_chunk().copied().map(i64::from_be_bytes)
}
