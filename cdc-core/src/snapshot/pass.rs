//! Where the rows of a table with no key belong in the stream.
//!
//! Such rows cannot be matched with their changes, so each change must be counted exactly once:
//! those that the read saw go before its rows, which replace them, and the others go after. If the
//! log has no such place, the table is read again. No logged change is ever held back for good.

use std::ops::Range;

use crate::{
    error::Result,
    model::{Batch, BatchBuilder, Event, TableName},
    source::Watermarks,
};

pub(super) enum Verdict {
    /// The batch says nothing about the place.
    Undecided,
    /// The rows go before the event with this index.
    Before(usize),
    NoPlace,
}

/// For rows that have yet to be delivered.
pub(super) fn place(
    batch: &Batch,
    starts_transaction: bool,
    table: &TableName,
    watermarks: &dyn Watermarks,
) -> Verdict {
    let mut start = starts_transaction.then_some(0);
    for (index, event) in batch.events().enumerate() {
        match event {
            Event::Commit(_) => start = Some(index + 1),
            Event::Truncate(meta) if table.is(meta.schema()) => return Verdict::NoPlace,
            Event::Change(change) if table.is(change.meta().schema()) => {
                match watermarks.saw(change.meta().transaction()) {
                    Some(true) => {}
                    Some(false) => return start.map_or(Verdict::NoPlace, Verdict::Before),
                    None => return Verdict::NoPlace,
                }
            }
            _ => {}
        }
    }
    Verdict::Undecided
}

/// For rows that have been delivered. Commits need not become visible in the order of the log.
pub(super) fn is_repeated_by(
    batch: &Batch,
    table: &TableName,
    watermarks: &dyn Watermarks,
) -> bool {
    let mut changes = batch.changes().map(|it| it.meta()).filter(|it| table.is(it.schema()));
    changes.any(|meta| watermarks.saw(meta.transaction()) != Some(false))
}

pub(super) fn slice(batch: &Batch, events: Range<usize>) -> Result<Batch> {
    let mut builder = BatchBuilder::new();
    batch.events().take(events.end).skip(events.start).try_for_each(|event| builder.copy(event))?;
    Ok(builder.finish())
}
