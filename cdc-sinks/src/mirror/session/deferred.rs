//! Holds back the changes of a table with partial rows or with cascades, so that one lookup serves many.

use cdc_core::{Batch, Change, Event, Op, Result};

use super::Session;
use crate::mirror::{
    Destination, StoredRows, Writer,
    cascade::{Link, MADE, Step},
    partial::Drafts,
    rows::{self, Outcome, fill},
    table::Table,
};

/// Of the batches that are held.
const HELD_BYTES: usize = 16 << 20;
/// Of the rows that one lookup gives. Small changes of large rows can come to any size.
const FOUND_BYTES: usize = 16 << 20;
const MOST_LOOKUPS: usize = 1 << 17;

#[derive(Default)]
pub(super) struct Deferred {
    /// Each with the places of its held events, and the indexes of their tables.
    batches: Vec<(Batch, Vec<(usize, usize)>)>,
    /// The last of them is the one that is being written.
    is_open: bool,
    bytes: usize,
    /// It must be written before any later change, which could hide a part of it from a replay.
    pub(super) has_chain: bool,
}

impl Deferred {
    pub(super) fn end_batch(&mut self) {
        self.is_open = false;
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= HELD_BYTES || self.has_chain
    }
}

impl<D: Destination> Session<D> {
    /// The table's later changes must wait behind this one.
    pub(super) fn defer(&mut self, index: usize, (batch, turn): (&Batch, usize)) {
        let Deferred { batches, is_open, bytes, .. } = &mut self.deferred;
        if !std::mem::replace(is_open, true) {
            batches.push((batch.clone(), Vec::new()));
            *bytes += batch.memory_bytes();
        }
        batches.last_mut().into_iter().for_each(|(_, held)| held.push((turn, index)));
        let Table { schema, buffer, .. } = &mut self.tables.all[index];
        buffer.iter_mut().for_each(|buffer| buffer.is_deferring = !schema.key().is_empty());
    }

    pub(super) async fn write_deferred(&mut self) -> Result<()> {
        let Deferred { batches, .. } = std::mem::take(&mut self.deferred);
        let (mut steps, mut chains) = (Vec::new(), Vec::<Vec<Link<'_>>>::new());
        for (batch, held) in &batches {
            // The chained keys of a change come after its other cascades. Kafka commits after each.
            let (mut held, mut is_in_chain) = (held.iter().peekable(), false);
            for (turn, event) in batch.events().enumerate() {
                is_in_chain &= matches!(event, Event::Cascade(..) | Event::Commit(_));
                match (held.next_if(|it| it.0 == turn), event) {
                    (Some((_, table)), Event::Change(change)) => {
                        steps.push(Step::Change(*table, change))
                    }
                    (Some((_, table)), Event::Cascade(meta, cascade)) => {
                        let is_open = std::mem::replace(&mut is_in_chain, true);
                        if !is_open || chains.last().is_none_or(|chain| !chain.is_empty()) {
                            chains.push(Vec::new());
                        }
                        steps.push(Step::Cascade(*table, meta, cascade, chains.len() - 1));
                    }
                    (None, Event::Cascade(meta, cascade)) => {
                        if let Some(chain) = chains.last_mut().filter(|_| is_in_chain) {
                            self.link(chain, meta, cascade);
                        }
                    }
                    _ => {}
                }
            }
        }
        self.write_steps(steps, chains).await
    }

    /// Writes one table's changes, none of which a cascade has yet to touch.
    pub(super) async fn complete(
        &mut self,
        index: usize,
        mut changes: &[Change<'_>],
    ) -> Result<()> {
        self.make_room(index, changes).await?;
        let (mut cells, mut has_partial) = (Vec::new(), false);
        for change in changes {
            match fill(*change, &mut cells) {
                Outcome::Blank(column) => self.warn_of_blank(change.meta(), column),
                outcome => has_partial |= outcome == Outcome::Partial,
            }
        }
        // A cascade can change a row twice with one version, and only the last must be written.
        let has_updates =
            changes.iter().any(|it| it.op() == Op::Update && it.meta().transaction().id() == MADE);
        while let Some(first) = changes.first() {
            changes = &changes[match &mut self.tables.all[index].buffer {
                Some(buffer) if !has_partial && !has_updates => {
                    let before = buffer.writer.bytes();
                    rows::write(&mut buffer.writer, *first, self.profile.keyless, &mut cells)?;
                    self.bytes = (self.bytes + buffer.writer.bytes()).saturating_sub(before);
                    1
                }
                _ => self.complete_some(index, changes).await?,
            }..];
            if self.bytes >= self.profile.buffer_bytes {
                self.send().await?;
            }
        }
        // While it defers, its buffer is empty at a lookup, which then costs no extra write.
        self.tables.all[index]
            .buffer
            .iter_mut()
            .for_each(|buffer| buffer.is_deferring = has_partial);
        Ok(())
    }

    /// Returns how many of the changes are done with.
    async fn complete_some(&mut self, index: usize, changes: &[Change<'_>]) -> Result<usize> {
        let Some(buffer) = &self.tables.all[index].buffer else { return Ok(changes.len()) };
        let (size, is_empty) = (buffer.lookup_size, buffer.is_empty());
        let drafts = Drafts::of(&buffer.writer, changes, size)?;
        let (ids, columns) = drafts.wanted();
        if !ids.is_empty() {
            if is_empty { self.sender.sent.clone().await } else { self.settle().await }?;
        }
        let table = &mut self.tables.all[index];
        let Some(buffer) = table.buffer.as_mut().filter(|_| !table.health.is_paused()) else {
            return Ok(changes.len());
        };
        let mut stored = StoredRows::new();
        if !ids.is_empty() {
            let most_bytes = if size > 1 { FOUND_BYTES } else { usize::MAX };
            let Some(found) = buffer.writer.look_up(&ids, &columns, most_bytes).await? else {
                buffer.lookup_size = (size.min(ids.len()) / 4).max(1);
                return Ok(0);
            };
            let bytes: usize = found.values().flatten().map(Vec::len).sum();
            let fitting = ids.len() * (FOUND_BYTES / 2) / bytes.max(1);
            (buffer.lookup_size, stored) = (fitting.clamp(1, MOST_LOOKUPS), found);
        }
        let before = buffer.writer.bytes();
        let unknown = drafts.write(&mut buffer.writer, (&stored, &columns))?;
        self.bytes = (self.bytes + buffer.writer.bytes()).saturating_sub(before);
        // A shadow is expected to lack rows.
        for _ in (0..unknown).filter(|_| buffer.ready.shadow_since().is_none()) {
            self.cx.warnings().raise(
                &format!("{}_row_unknown", self.profile.kind),
                format_args!(
                    "an update of {} gave part of a row that the mirror lacks, and only a snapshot \
                     can bring it",
                    table.schema.full_name()
                ),
            );
        }
        Ok(drafts.count)
    }
}
