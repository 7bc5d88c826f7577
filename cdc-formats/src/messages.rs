//! What an encoder writes into, and a sink reads.

use std::{
    ops::Range,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use cdc_core::{Batch, Change, Event, Result};

use crate::{Encoder, native};

const MOST_ROWS_IN_A_MESSAGE: usize = 1000;
/// Rows that come to more get a message each, so that only a large row makes a large message.
const MOST_JOINED_BYTES: usize = 256 << 10;
/// A buffer that one large row has grown is not kept.
const KEPT_BYTES: usize = 4 << 20;

/// The messages of one batch. An [`Encoder`] adds to them, and a sink reads them.
#[derive(Default)]
pub struct Messages {
    bytes: Vec<u8>,
    entries: Vec<Entry>,
    headers: Vec<(&'static str, Range<usize>)>,
    /// Only the values are wanted, as lines.
    is_lines: bool,
    event: usize,
    /// When the batch began to be encoded, since 1970.
    pub(crate) now: Duration,
}

#[derive(Default)]
struct Entry {
    event: usize,
    key: Option<Range<usize>>,
    value: Option<Range<usize>>,
    topic: Option<Range<usize>>,
    headers: Range<usize>,
    is_of_old_row: bool,
    is_for_every_partition: bool,
    needs_earlier_rows: bool,
}

impl std::fmt::Debug for Messages {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Messages")
            .field("messages", &self.entries.len())
            .field("bytes", &self.bytes.len())
            .finish_non_exhaustive()
    }
}

impl Messages {
    /// An empty list, for a sink to [`fill`](Self::fill).
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn lines(bytes: Vec<u8>) -> Self {
        Self { bytes, is_lines: true, ..Self::default() }
    }

    pub(crate) fn into_lines(self) -> Vec<u8> {
        self.bytes
    }

    /// Adds a message, whose value is what `write` appends.
    #[inline]
    pub fn push(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<Draft<'_>> {
        let value = self.append(write)?;
        if self.is_lines {
            self.bytes.push(b'\n');
        }
        Ok(self.start(Some(value)))
    }

    /// Adds a message with no value, by which a compacted topic forgets the old row's key.
    #[inline]
    pub fn tombstone(&mut self) -> Draft<'_> {
        self.start(None).of_old_row()
    }

    /// Replaces them with those of a batch. Two changes share a message only if `can_join` says so.
    pub fn fill(
        &mut self,
        encoder: &mut dyn Encoder,
        batch: &Batch,
        can_join: impl Fn(Change<'_>, Change<'_>) -> bool,
    ) -> Result<()> {
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BYTES);
        self.entries.clear();
        self.headers.clear();
        self.add(encoder, batch, can_join)
    }

    /// Each of them, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Message<'_>> {
        self.entries.iter().map(|entry| Message { all: self, entry })
    }

    pub(crate) fn add(
        &mut self,
        encoder: &mut dyn Encoder,
        batch: &Batch,
        can_join: impl Fn(Change<'_>, Change<'_>) -> bool,
    ) -> Result<()> {
        self.now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        self.event = 0;
        let mut rows: Vec<Change<'_>> = Vec::new();
        for event in batch.events() {
            if let (Some(last), Event::Change(change)) = (rows.last(), event)
                && rows.len() < MOST_ROWS_IN_A_MESSAGE
                && follows(*last, change)
                && can_join(*last, change)
            {
                rows.push(change);
                continue;
            }
            self.add_rows(encoder, &mut rows)?;
            match event {
                Event::Change(change) => rows.push(change),
                _ => self.add_event(encoder, event)?,
            }
        }
        self.add_rows(encoder, &mut rows)
    }

    #[inline]
    fn add_rows(&mut self, encoder: &mut dyn Encoder, rows: &mut Vec<Change<'_>>) -> Result<()> {
        let (bytes, entries, headers) = (self.bytes.len(), self.entries.len(), self.headers.len());
        if rows.len() > 1 && encoder.encode_rows(rows, self)? {
            if self.bytes.len() - bytes <= MOST_JOINED_BYTES {
                self.event += rows.drain(..).len();
            } else {
                self.bytes.truncate(bytes);
                self.entries.truncate(entries);
                self.headers.truncate(headers);
            }
        }
        rows.drain(..).try_for_each(|change| self.add_event(encoder, Event::Change(change)))
    }

    #[inline]
    fn add_event(&mut self, encoder: &mut dyn Encoder, event: Event<'_>) -> Result<()> {
        match event {
            Event::Message(meta, message) if self.is_lines => {
                self.push(|out| native::message(meta, message, out)).map(drop)?
            }
            // Its sink sends it as it is.
            Event::Message(..) => drop(self.start(None)),
            _ => encoder.encode(event, self)?,
        }
        self.event += 1;
        Ok(())
    }

    #[inline]
    fn append(&mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<Range<usize>> {
        let start = self.bytes.len();
        write(&mut self.bytes).inspect_err(|_| self.bytes.truncate(start))?;
        Ok(start..self.bytes.len())
    }

    #[inline]
    fn start(&mut self, value: Option<Range<usize>>) -> Draft<'_> {
        if self.is_lines {
            return Draft(None);
        }
        let headers = self.headers.len()..self.headers.len();
        self.entries.push(Entry { event: self.event, value, headers, ..Entry::default() });
        Draft(Some(self))
    }
}

/// A reader gives each further row of a message the next id and version, so these must have them.
#[inline]
fn follows(earlier: Change<'_>, later: Change<'_>) -> bool {
    let (old, new) = (earlier.meta(), later.meta());
    new.place().row().checked_sub(1) == Some(old.place().row())
        && new.place().offset() == old.place().offset()
        && new.place().sequence().wrapping_sub(1) == old.place().sequence()
        && new.version() == old.version() + 1
        && later.op() == earlier.op()
        && std::sync::Arc::ptr_eq(new.schema(), old.schema())
        && new.transaction().id() == old.transaction().id()
}

/// The message that was just added. For a sink that takes only values, its methods do nothing.
#[derive(Debug)]
pub struct Draft<'a>(Option<&'a mut Messages>);

impl Draft<'_> {
    /// Gives it the key that `write` appends.
    #[inline]
    pub fn key(mut self, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<Self> {
        let key = self.0.as_mut().map(|all| all.append(write)).transpose()?;
        Ok(self.change(|entry| entry.key = key))
    }

    /// Gives it a header, with the value that `write` appends.
    #[inline]
    pub fn header(
        mut self,
        name: &'static str,
        write: impl FnOnce(&mut Vec<u8>) -> Result<()>,
    ) -> Result<Self> {
        if let Some(all) = &mut self.0 {
            let value = all.append(write)?;
            all.headers.push((name, value));
        }
        Ok(self.change(|entry| entry.headers.end += 1))
    }

    /// Sends it to this topic, and not to its table's.
    pub fn topic(mut self, name: &str) -> Self {
        let topic = self.0.as_mut().map(|all| {
            all.bytes.extend(name.bytes());
            all.bytes.len() - name.len()..all.bytes.len()
        });
        self.change(|entry| entry.topic = topic)
    }

    /// Has it partitioned by the row as it was before the change.
    #[inline]
    pub fn of_old_row(self) -> Self {
        self.change(|entry| entry.is_of_old_row = true)
    }

    /// Has it copied to every partition, for an event about a whole table.
    pub fn for_every_partition(self) -> Self {
        self.change(|entry| entry.is_for_every_partition = true)
    }

    /// Has a mirror take it only after the earlier rows of every partition.
    pub fn after_earlier_rows(self) -> Self {
        self.change(|entry| entry.needs_earlier_rows = true)
    }

    #[inline]
    fn change(mut self, change: impl FnOnce(&mut Entry)) -> Self {
        if let Some(entry) = self.0.as_mut().and_then(|all| all.entries.last_mut()) {
            change(entry);
        }
        self
    }
}

/// One of [`Messages`], with what its [`Draft`] was given.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    all: &'a Messages,
    entry: &'a Entry,
}

impl std::fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Message")
            .field("event", &self.event())
            .field("key", &self.key().map(String::from_utf8_lossy))
            .field("value", &self.value().map(String::from_utf8_lossy))
            .finish_non_exhaustive()
    }
}

impl<'a> Message<'a> {
    /// The index, among the batch's events, of the one that it was made from, or of the first.
    pub fn event(&self) -> usize {
        self.entry.event
    }

    /// Its key.
    pub fn key(&self) -> Option<&'a [u8]> {
        self.part(&self.entry.key)
    }

    /// Its value, unless it is a tombstone.
    pub fn value(&self) -> Option<&'a [u8]> {
        self.part(&self.entry.value)
    }

    /// Each header's name and value.
    pub fn headers(&self) -> impl ExactSizeIterator<Item = (&'a str, &'a [u8])> + use<'a> {
        let all = self.all;
        let headers = all.headers[self.entry.headers.clone()].iter();
        headers.map(|(name, value)| (*name, &all.bytes[value.clone()]))
    }

    /// See [`Draft::topic`].
    pub fn topic(&self) -> Option<&'a str> {
        str::from_utf8(self.part(&self.entry.topic)?).ok()
    }

    /// See [`Draft::of_old_row`].
    pub fn is_of_old_row(&self) -> bool {
        self.entry.is_of_old_row
    }

    /// See [`Draft::for_every_partition`].
    pub fn is_for_every_partition(&self) -> bool {
        self.entry.is_for_every_partition
    }

    /// See [`Draft::after_earlier_rows`].
    pub fn needs_earlier_rows(&self) -> bool {
        self.entry.needs_earlier_rows
    }

    fn part(&self, range: &Option<Range<usize>>) -> Option<&'a [u8]> {
        range.clone().map(|range| &self.all.bytes[range])
    }
}
