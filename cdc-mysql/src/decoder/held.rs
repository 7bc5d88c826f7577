//! Rows that are in the log and may yet be undone: an XA transaction's, or those after a savepoint.
//!
//! They wait for the commit. A few are kept as copies. Of more than that only their place is kept,
//! and they are read from the server again, so memory does not grow with the transaction.

use std::ops::Range;

use cdc_core::{Error, Result};

use crate::{
    binlog::{Event, kind},
    cursor::FilePosition,
};

/// Row events are numbered from the start of their transaction.
pub(crate) struct Held {
    pub(crate) start: FilePosition,
    /// The numbers of those that are held.
    numbers: Range<u64>,
    /// Each one's name, and the number of the row event that follows it.
    savepoints: Vec<(u64, u64)>,
    /// In order.
    undone: Vec<Range<u64>>,
    /// Of the events about captured tables.
    pub(crate) copies: Option<Vec<Copy>>,
    pub(super) bytes: usize,
}

pub(crate) struct Copy {
    pub(crate) number: u64,
    pub(crate) kind: u8,
    pub(crate) offset: u64,
    pub(crate) body: Vec<u8>,
}

impl Held {
    pub(crate) fn new(start: FilePosition, first: u64) -> Self {
        let (savepoints, undone) = Default::default();
        Self {
            start,
            numbers: first..first,
            savepoints,
            undone,
            copies: Some(Vec::new()),
            bytes: 0,
        }
    }

    /// Takes a table map or a row event.
    pub(crate) fn add(&mut self, event: &Event<'_>, is_captured: bool, room: usize) {
        if is_captured {
            self.bytes += size_of::<Copy>() + event.body.len();
            self.fit(room);
        }
        if let Some(copies) = self.copies.as_mut().filter(|_| is_captured) {
            let Event { kind, offset, body, .. } = *event;
            copies.push(Copy { number: self.numbers.end, kind, offset, body: body.into() });
        }
        self.numbers.end += u64::from(kind::is_rows(event.kind));
    }

    pub(super) fn fit(&mut self, room: usize) {
        if self.bytes > room || self.copies.is_none() {
            (self.copies, self.bytes) = (None, 0);
        }
    }

    pub(crate) fn set_savepoint(&mut self, name: u64) {
        self.savepoints.pop_if(|(last, _)| *last == name);
        self.savepoints.push((name, self.numbers.end));
    }

    pub(crate) fn roll_back_to(&mut self, name: u64) -> Result<()> {
        let Some(at) = self.savepoints.iter().rposition(|(set, _)| *set == name) else {
            return match self.copies.as_deref() {
                Some([]) => Ok(()),
                _ => Err(Error::fatal(
                    "a transaction rolls back to a savepoint that is not in the log",
                )
                .with_hint(super::SKIP_IT)),
            };
        };
        self.savepoints.truncate(at + 1);
        let first = self.savepoints[at].1;
        while self.undone.pop_if(|inner| inner.start >= first).is_some() {}
        self.undone.push(first..self.numbers.end);
        Ok(())
    }

    /// The number of row events in the transaction.
    pub(crate) fn end(&self) -> u64 {
        self.numbers.end
    }

    /// Whether to deliver this row event, or the table map before it.
    pub(crate) fn keeps(&self, number: u64) -> bool {
        let next = self.undone.get(self.undone.partition_point(|range| range.end <= number));
        self.numbers.contains(&number) && next.is_none_or(|range| number < range.start)
    }
}
