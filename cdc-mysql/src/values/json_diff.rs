//! Applies the changes that `binlog_row_value_options=PARTIAL_JSON` logs in place of a document.

use std::borrow::Cow;

use cdc_core::{Error, Result};

use super::json::{Binary, MAX_DEPTH, Printer};
use crate::wire::{Reader, malformed, utf8};

const REPLACE: u8 = 0;
const INSERT: u8 = 1;
const REMOVE: u8 = 2;

/// Only the containers on the way to a change are opened.
enum Node<'a> {
    Closed(Binary<'a>),
    Open { is_object: bool, members: Members<'a> },
}

type Members<'a> = Vec<(Cow<'a, str>, Node<'a>)>;

enum PathStep {
    Key(String),
    Index(usize),
    FromLast(usize),
}

/// Replaces the contents of `out` with the text of the changed document.
pub(super) fn write(old: Option<&[u8]>, changes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let old = old.ok_or_else(|| {
        Error::fatal("the log has a change to part of the document, and not the document")
            .with_hint(format!(
                "use PARTIAL_JSON only with binlog_row_image=FULL, and {}",
                crate::decoder::SKIP_IT
            ))
    })?;
    let (mut root, mut reader) = (Node::Closed(Binary::of(old)), Reader::new(changes));
    // A document whose offsets overlap could otherwise open into far more than its size.
    let mut room = old.len() + changes.len();
    while !reader.is_empty() {
        let (operation, path) = (reader.u8()?, path(utf8(reader.packed_bytes()?)?));
        let value = match operation {
            REMOVE => None,
            REPLACE | INSERT => Some(Node::Closed(Binary::of(reader.packed_bytes()?))),
            _ => return Err(malformed("a change to JSON is of an unknown kind")),
        };
        let applied =
            path.and_then(|path| root.change(&path, operation == INSERT, value, &mut room));
        applied.ok_or_else(|| malformed("a change to JSON does not fit its document"))?;
    }
    root.print(&mut Printer::new(out, old.len() + changes.len()), 0)
}

impl<'a> Node<'a> {
    /// With no value, it removes.
    fn change(
        &mut self,
        path: &[PathStep],
        inserts: bool,
        value: Option<Self>,
        room: &mut usize,
    ) -> Option<()> {
        let Some((step, deeper)) = path.split_first() else {
            return value.map(|value| *self = value);
        };
        let is_object = match self {
            Self::Closed(binary) => binary.is_object(),
            Self::Open { is_object, .. } => Some(*is_object),
        };
        match (step, is_object) {
            (PathStep::Key(_), Some(true))
            | (PathStep::Index(_) | PathStep::FromLast(_), Some(false)) => {}
            // What is no array counts as an array of itself.
            (PathStep::Index(0) | PathStep::FromLast(0), _) => {
                return self.change(deeper, inserts, value, room);
            }
            _ => return None,
        }
        let members = self.open(room)?;
        let place = match step {
            // The server orders keys by length first.
            PathStep::Key(key) => {
                members.binary_search_by_key(&(key.len(), &**key), |(key, _)| (key.len(), key))
            }
            PathStep::Index(index) => {
                if *index < members.len() {
                    Ok(*index)
                } else {
                    Err(members.len())
                }
            }
            PathStep::FromLast(back) => members.len().checked_sub(back.saturating_add(1)).ok_or(0),
        };
        match (deeper, place, value, step) {
            ([], Ok(at), None, _) => drop(members.remove(at)),
            ([], Err(at), Some(value), PathStep::Key(key)) if inserts => {
                members.insert(at, (key.clone().into(), value))
            }
            ([], Ok(at) | Err(at), Some(value), PathStep::Index(_) | PathStep::FromLast(_))
                if inserts =>
            {
                members.insert(at, ("".into(), value));
            }
            (_, place, value, _) => members[place.ok()?].1.change(deeper, inserts, value, room)?,
        }
        Some(())
    }

    fn open(&mut self, room: &mut usize) -> Option<&mut Members<'a>> {
        if let Self::Closed(binary) = *self {
            let member = |(key, value): (&'a str, _)| (key.into(), Self::Closed(value));
            let members: Vec<_> =
                binary.members().ok()?.map(|it| it.ok().map(member)).collect::<Option<_>>()?;
            *room = room.checked_sub(
                members.iter().map(|(key, _): &(Cow<'_, str>, _)| key.len() + 1).sum(),
            )?;
            *self = Self::Open { is_object: binary.is_object()?, members };
        }
        if let Self::Open { members, .. } = self { Some(members) } else { None }
    }

    fn print(&self, printer: &mut Printer<'_>, depth: usize) -> Result<()> {
        match self {
            Self::Closed(binary) => printer.value(*binary, depth),
            Self::Open { is_object, members } => {
                let members = members.iter().map(|(key, node)| Ok((&**key, node)));
                printer
                    .container(*is_object, members, |printer, node| node.print(printer, depth + 1))
            }
        }
    }
}

/// As in `$.a."b c"[1][last-2]`.
fn path(text: &str) -> Option<Vec<PathStep>> {
    let (mut rest, mut steps) = (text.strip_prefix('$')?, Vec::new());
    while !rest.is_empty() && steps.len() <= MAX_DEPTH {
        let (step, after) = match rest.strip_prefix('.') {
            Some(quoted) if quoted.starts_with('"') => {
                let mut strings = serde_json::Deserializer::from_str(quoted).into_iter();
                (PathStep::Key(strings.next()?.ok()?), &quoted[strings.byte_offset()..])
            }
            Some(bare) => {
                let (key, after) = bare.split_at(bare.find(['.', '[']).unwrap_or(bare.len()));
                (PathStep::Key(key.into()), after)
            }
            None => match rest.strip_prefix('[')?.split_once(']')? {
                ("last", after) => (PathStep::FromLast(0), after),
                (index, after) => match index.strip_prefix("last-") {
                    Some(back) => (PathStep::FromLast(back.parse().ok()?), after),
                    None => (PathStep::Index(index.parse().ok()?), after),
                },
            },
        };
        steps.push(step);
        rest = after;
    }
    rest.is_empty().then_some(steps)
}
