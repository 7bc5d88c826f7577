//! Rows that are in the log and may yet be undone: an XA transaction's, or those after a savepoint.
//!
//! They wait for the commit. A few are kept as copies. Of more than that only their place is kept,
//! and they are read from the server again, so memory does not grow with the transaction.

use std::{collections::BTreeSet, ops::Range};

use cdc_core::{Error, Result};

use crate::{
    binlog::{Event, kind},
    cursor::FilePosition,
    schema::TableName,
};

/// Row events that wait for their commit. They are numbered from the start of their transaction.
pub(crate) struct PendingRows {
    pub(crate) start: FilePosition,
    /// The numbers of the pending row events.
    numbers: Range<u64>,
    /// Each one's name, and the number of the row event that follows it.
    savepoints: Vec<(Box<str>, u64)>,
    /// The row events that `ROLLBACK TO` has undone, in order.
    undone: Vec<Range<u64>>,
    /// Copies of the events of captured tables. `None` once they have outgrown the buffer.
    pub(crate) copies: Option<Vec<BufferedEvent>>,
    pub(super) bytes: usize,
    /// The tables that DDL has changed since `XA PREPARE`. MySQL 5.7 allows that, since it releases
    /// metadata locks when the session ends.
    pub(crate) redefined: BTreeSet<TableName>,
}

pub(crate) struct BufferedEvent {
    pub(crate) number: u64,
    pub(crate) kind: u8,
    pub(crate) offset: u64,
    pub(crate) body: Vec<u8>,
}

impl PendingRows {
    pub(crate) fn new(start: FilePosition, first: u64) -> Self {
        Self {
            start,
            numbers: first..first,
            savepoints: Vec::new(),
            undone: Vec::new(),
            copies: Some(Vec::new()),
            bytes: 0,
            redefined: BTreeSet::new(),
        }
    }

    /// Takes a table map or a row event.
    pub(crate) fn add(&mut self, event: &Event<'_>, is_captured: bool, buffer_limit: usize) {
        if is_captured {
            self.bytes += size_of::<BufferedEvent>() + event.body.len();
            self.fit(buffer_limit);
        }
        if let Some(copies) = self.copies.as_mut().filter(|_| is_captured) {
            let Event { kind, offset, body, .. } = *event;
            copies.push(BufferedEvent {
                number: self.numbers.end,
                kind,
                offset,
                body: body.into(),
            });
        }
        self.numbers.end += u64::from(kind::is_rows(event.kind));
    }

    pub(super) fn fit(&mut self, buffer_limit: usize) {
        if self.bytes > buffer_limit || self.copies.is_none() {
            (self.copies, self.bytes) = (None, 0);
        }
    }

    pub(crate) fn set_savepoint(&mut self, name: Box<str>) {
        self.savepoints.pop_if(|(last, _)| *last == name);
        self.savepoints.push((name, self.numbers.end));
    }

    pub(crate) fn roll_back_to(&mut self, name: &str) -> Result<()> {
        let latest = self.savepoints.iter().rposition(|(set, _)| may_be_same(set, name));
        let Some(at) = latest.filter(|at| *self.savepoints[*at].0 == *name) else {
            return match self.copies.as_deref() {
                Some([]) => Ok(()),
                _ => Err(Error::fatal(format!(
                    "a transaction rolls back to {name:?}, and the log does not show which \
                     savepoint that is"
                ))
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

/// The server also ignores accents, which only letters in this range have.
fn may_be_same(left: &str, right: &str) -> bool {
    let fits = |(left, right): (char, char)| {
        left == right || [left, right].iter().any(|it| ('\u{c0}'..'\u{2000}').contains(it))
    };
    left.chars().zip(right.chars()).all(fits) && left.chars().count() == right.chars().count()
}
