//! The events that start and end transactions.

use cdc_core::Result;

use super::{Event, kind};
use crate::{
    gtid::{Domains, GtidId, GtidSet, Gtids, Origin, Series, Writer},
    wire::{Reader, malformed, utf8},
};

/// What starts a transaction.
pub(crate) struct Gtid {
    /// `None` for an anonymous transaction.
    pub(crate) id: Option<GtidId>,
    /// Unix microseconds, on the server where it first ran.
    pub(crate) committed_at: i64,
    /// These two stand in for the BEGIN or XA START that MariaDB leaves out.
    pub(crate) begins: bool,
    pub(crate) starts_xa: bool,
}

impl Gtid {
    /// `None` for any other kind of event.
    #[inline]
    pub(crate) fn of(event: &Event<'_>) -> Result<Option<Self>> {
        const STANDALONE: u8 = 1;
        const PREPARED_XA: u8 = 64;
        let mut body = Reader::new(event.body);
        let (series, number, micros, flags) = match event.kind {
            kind::GTID | kind::ANONYMOUS_GTID => plain(body)?,
            kind::TAGGED_GTID => tagged(body)?,
            kind::MARIADB_GTID => {
                let (number, domain) = (body.u64()?, body.u32()?);
                (
                    Series::MariaDb(Writer { domain, server: event.server_id }),
                    number,
                    0,
                    Some(body.u8()?),
                )
            }
            _ => return Ok(None),
        };
        if number > i64::MAX as u64 || micros >= 1 << 56 {
            return Err(malformed("a GTID's number or time is out of range"));
        }
        Ok(Some(Self {
            id: (event.kind != kind::ANONYMOUS_GTID).then_some((series, number)),
            committed_at: if micros == 0 {
                i64::from(event.timestamp) * 1_000_000
            } else {
                micros as i64
            },
            begins: flags.is_some_and(|flags| flags & STANDALONE == 0),
            starts_xa: flags.is_some_and(|flags| flags & PREPARED_XA != 0),
        }))
    }
}

/// The series, the number, the time or 0, and MariaDB's flags.
type Fields = (Series, u64, u64, Option<u8>);

#[inline]
fn plain(mut body: Reader<'_>) -> Result<Fields> {
    const ORIGINAL_FOLLOWS: u64 = 1 << 55;
    const LOGICAL_CLOCK_BYTES: usize = 17;
    let (_flags, origin, number) = (body.u8()?, Origin::untagged(body.array()?), body.u64()?);
    // Servers before 8.0 end after the logical clock.
    let mut micros = body.take(LOGICAL_CLOCK_BYTES).and_then(|_| body.little(7)).unwrap_or(0);
    if micros & ORIGINAL_FOLLOWS != 0 {
        micros = body.little(7)?;
    }
    Ok((Series::MySql(origin), number, micros, None))
}

/// Numbered fields, in order, of which some may be left out.
fn tagged(mut body: Reader<'_>) -> Result<Fields> {
    const FLAGS: u64 = 0;
    const UUID: u64 = 1;
    const NUMBER: u64 = 2;
    const TAG: u64 = 3;
    const LAST_COMMITTED: u64 = 4;
    const SEQUENCE_NUMBER: u64 = 5;
    const COMMIT_TIME: u64 = 6;
    const ORIGINAL_COMMIT_TIME: u64 = 7;
    let (_format, _size, _last_required_field) = (body.u8()?, body.varying()?, body.varying()?);
    let (mut server, mut tag, mut number, mut micros) = ([0; 16], "", 0, 0);
    while !body.is_empty() {
        match body.varying()? {
            UUID => {
                server.iter_mut().try_for_each(|byte| body.varying().map(|it| *byte = it as u8))?
            }
            // Its lowest bit is a sign.
            NUMBER => number = body.varying()? >> 1,
            TAG => {
                tag = body.varying().and_then(|length| body.take(length as usize)).and_then(utf8)?
            }
            // When it committed here, and then where it first ran if that differs.
            COMMIT_TIME | ORIGINAL_COMMIT_TIME => micros = body.varying()?,
            FLAGS | LAST_COMMITTED | SEQUENCE_NUMBER => drop(body.varying()?),
            _ => break,
        }
    }
    Ok((Series::MySql(Origin::new(server, tag)?), number, micros, None))
}

/// What precedes a file, if this is the event at its top that says so.
pub(crate) fn earlier_gtids(event: &Event<'_>) -> Result<Option<Gtids>> {
    let mut body = Reader::new(event.body);
    Ok(match event.kind {
        kind::PREVIOUS_GTIDS => Some(Gtids::MySql(GtidSet::decode(event.body)?)),
        kind::MARIADB_GTID_LIST => {
            let mut domains = Domains::default();
            // The top bits are flags. A domain's latest id comes last.
            for _ in 0..body.u32()? & 0x0fff_ffff {
                domains.insert(Writer { domain: body.u32()?, server: body.u32()? }, body.u64()?);
            }
            Some(Gtids::MariaDb(domains))
        }
        _ => None,
    })
}

/// An XA transaction's name, as the server writes it in a statement.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Xid(pub(crate) String);

pub(crate) struct Prepare {
    /// It is `XA COMMIT … ONE PHASE`, and nothing follows.
    pub(crate) commits: bool,
    pub(crate) xid: Xid,
}

impl Prepare {
    pub(crate) fn parse(event: &Event<'_>) -> Result<Self> {
        let mut body = Reader::new(event.body);
        let (commits, format, lengths) = (body.u8()? != 0, body.u32()?, [body.u32()?, body.u32()?]);
        let [global, branch] = lengths.map(|length| body.take(length as usize).map(hex::encode));
        Ok(Self { commits, xid: Xid(format!("X'{}',X'{}',{format}", global?, branch?)) })
    }
}
