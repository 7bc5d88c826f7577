//! The types that only MariaDB has.

use std::{
    borrow::Cow,
    fmt::Write,
    net::{Ipv4Addr, Ipv6Addr},
};

use cdc_core::{Error, Result};

use crate::{binlog::inflate, schema::Kind, wire::Reader};

/// A COMPRESSED column's value. One that was not worth compressing follows a zero byte.
pub(super) fn inflated(stored: &[u8]) -> Result<Cow<'_, [u8]>> {
    if let [] | [0, ..] = stored {
        return Ok(stored.get(1..).unwrap_or_default().into());
    }
    let mut bytes = Vec::new();
    inflate(stored, &mut bytes).map(|()| bytes.into())
}

/// A UUID or an address, as the server prints it.
pub(super) fn text<'a>(kind: Kind, bytes: &[u8], out: &'a mut String) -> Result<&'a str> {
    let mut bytes = Reader::new(bytes);
    out.clear();
    let written = match kind {
        Kind::Inet4 => write!(out, "{}", Ipv4Addr::from(bytes.array::<4>()?)),
        Kind::Inet6 => inet6(bytes.array::<16>()?.into(), out),
        _ => {
            let [a, b, c, d, e] = [4, 2, 2, 2, 6].map(|width| bytes.big(width));
            write!(out, "{:08x}-{:04x}-{:04x}-{:04x}-{:012x}", a?, b?, c?, d?, e?)
        }
    };
    written.map_err(Error::fatal).map(|()| &**out)
}

/// Unlike the standard, it shortens even one group of zeros, and shows `::1.2.3.4`.
fn inet6(address: Ipv6Addr, out: &mut String) -> std::fmt::Result {
    let groups = address.segments();
    let zeros_from = |start: usize| groups[start..].iter().take_while(|group| **group == 0).count();
    let start = (0..8).rev().max_by_key(|start| zeros_from(*start)).unwrap_or(0);
    let joined =
        |groups: &[u16]| groups.iter().map(|it| format!("{it:x}")).collect::<Vec<_>>().join(":");
    match (start, zeros_from(start), address.to_ipv4()) {
        (0, 6, Some(short)) => write!(out, "::{short}"),
        (0, 5, Some(short)) => write!(out, "::ffff:{short}"),
        (_, 0, _) => write!(out, "{}", joined(&groups)),
        (_, count, _) => {
            write!(out, "{}::{}", joined(&groups[..start]), joined(&groups[start + count..]))
        }
    }
}
