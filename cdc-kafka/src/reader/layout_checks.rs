//! Stops a mirror at a row whose [layout](crate::layouts) or topic it cannot follow.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use cdc_core::{Error, ErrorKind, Event, Op, Position, Result};

use super::Reader;
use crate::{
    cursor::Partition,
    decoding::Decoded,
    layouts::{LayoutColumns, LayoutProblem, LayoutTracker, RowPosition},
};

/// A topic with many tables would otherwise have the backup read for each.
const LOAD_INTERVAL: Duration = Duration::from_secs(1);

impl Reader {
    /// For the message that has just been decoded. `version` is its producer's.
    pub(super) fn check_layouts(
        &mut self,
        partition: &Partition,
        offset: i64,
        version: Option<u64>,
        decoded: &Decoded,
    ) -> Result<()> {
        if !self.decoding.stops_at_ddl {
            return Ok(());
        }
        for event in self.builder.events().rev().take(decoded.events) {
            let Event::Change(change) = event else { continue };
            let (table, meta) = (change.table(), change.meta());
            let given = self.decoding.schemas.get(table);
            let columns = match given.is_some_and(|given| Arc::ptr_eq(given, meta.schema())) {
                _ if !self.decoding.omits_ddl => LayoutColumns::None,
                false => LayoutColumns::OfSchema,
                // Other rows can lack values for other reasons.
                true if version.is_none() && matches!(change.op(), Op::Insert | Op::Read) => {
                    LayoutColumns::Sent
                }
                true => LayoutColumns::None,
            };
            let micros = meta.transaction().committed_at().unix_micros().unwrap_or_default();
            let catch_up = |layouts: &mut LayoutTracker| {
                if self.loaded_at.elapsed() >= LOAD_INTERVAL {
                    layouts.merge(self.backup.load(&self.group.observer)?);
                    self.loaded_at = Instant::now();
                }
                Ok(())
            };
            let place = (partition, RowPosition { offset, micros, version });
            let Some(problem) = self.layouts.check(change, columns, place, catch_up)? else {
                continue;
            };
            let topic = &partition.0;
            return Err(match problem {
                LayoutProblem::Incompatible(cause) => {
                    let problem = format!("a mirror cannot follow {table} in this format: {cause}");
                    self.needs_reload(problem, topic, "latest")
                }
                LayoutProblem::Moved(other) => Error::fatal(format!(
                    "{table} has rows in the topics {other} and {topic}, and another tool's \
                     versions are offsets, which do not compare between topics"
                ))
                .with_hint(
                    "drop its mirrors, read only the topic that is written now under a new group, \
                     and have the writer take a snapshot. For shards, give each topic a group and \
                     mirrors of its own",
                ),
            });
        }
        Ok(())
    }

    /// Loads the layouts that other members have backed up.
    pub(super) fn load_backup(&mut self) -> Result<()> {
        self.layouts.merge(self.backup.load(&self.group.observer)?);
        (self.loaded_at, self.with_layouts) = (Instant::now(), None);
        Ok(())
    }

    /// A user who resets a partition's offset is expected to have fixed the mirrors too.
    pub(super) fn forget_reset_layouts(&mut self) -> Result<()> {
        let count = |partition: &Partition| self.topics.get(&partition.0).map(|it| it.partitions);
        let mut known = self.layouts.partitions();
        known.retain(|it| count(it).is_some_and(|count| it.1 < count));
        let reset = self.group.reset_among(&known)?;
        // A topic that was created again can have fewer partitions.
        let is_gone = |it: &Partition| count(it).is_some_and(|count| count <= it.1);
        self.layouts.forget(|it| reset.contains_key(it) || is_gone(it));
        Ok(())
    }

    /// Call it before delivering rows. Returns a position that has the layouts as its schemas.
    pub(super) fn save_layouts(&mut self) -> Result<Position> {
        let unsaved = self.layouts.unsaved();
        if !unsaved.is_empty() {
            match self.backup.save_histories(&unsaved) {
                // The account may only read.
                Err(error) if error.kind() == ErrorKind::Fatal => {
                    tracing::debug!(group = self.settings.group, "{error}");
                }
                outcome => outcome?,
            }
            self.layouts.mark_saved();
            self.with_layouts = None;
        }
        let position = match self.with_layouts.take() {
            Some(position) => position,
            None if self.settings.has_offset_store => Position::new("", "", self.layouts.text()?),
            None => Position::new("", "", String::new()),
        };
        Ok(self.with_layouts.insert(position).clone())
    }
}
