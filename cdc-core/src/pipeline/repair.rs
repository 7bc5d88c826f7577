//! The owner's side of a repair.
//!
//! Wrong rows are removed by their versions, so a newer write of one is safe whenever it comes. Then
//! their keys are read as in a snapshot. The request stays in the store until those are checkpointed.

use super::feed::Feed;
use crate::{
    Position, Result,
    snapshot::{Merge, Repair},
};

impl Feed<'_> {
    pub(super) fn has_repair_due(&self, merge: &Merge) -> bool {
        self.repairs.front().is_some_and(|(_, repair)| merge.has_room_for(repair))
    }

    /// Call it between transactions.
    pub(super) async fn repair(&mut self, merge: &mut Merge, at: Position) -> Result<()> {
        let Some((request, repair)) = self.repairs.pop_front() else { return Ok(()) };
        // Whoever spoilt a row may have raised its version too.
        self.dispatcher.skip_to_clock().await?;
        let table = repair.table.clone();
        match self.plan(self.transforms, &at)?.find(&table) {
            Some(_) if repair.key_shape.is_none() => merge.read_all(table),
            Some((source, delivered))
                if Repair::of_none(source, delivered).key_shape == repair.key_shape =>
            {
                for (sink, mirror) in self.mirrors.iter().enumerate() {
                    let own = repair.removals.iter().filter(|(owner, _)| *owner == sink);
                    let rows: Vec<_> = own.map(|(_, row)| row.clone()).collect();
                    let Some(mirror) = mirror.as_ref().filter(|_| !rows.is_empty()) else {
                        continue;
                    };
                    let removal = async {
                        match mirror.table(&self.reloads.cx, delivered).await? {
                            Some(copy) => copy.remove(&rows, self.dispatcher.next_version()).await,
                            None => Ok(()),
                        }
                    };
                    // A removal that is always refused must not hold up the log, in this run and every later one.
                    if let Err(error) = removal.await {
                        let problem = format_args!(
                            "wrong rows of {table} stay in sink {}: {error}",
                            sink + 1
                        );
                        self.shared.warnings.announce("repair_dropped", problem);
                    }
                }
                tracing::info!(pipeline = %self.shared.name, removed = repair.removals.len(), read = repair.keys.len(), "repairing rows of {table}");
                merge.read_keys(&table, repair.keys);
            }
            _ => self.shared.warnings.announce(
                "repair_dropped",
                format_args!("{table} is gone or has another key since it was verified"),
            ),
        }
        self.answer(merge, vec![request]);
        Ok(())
    }
}
