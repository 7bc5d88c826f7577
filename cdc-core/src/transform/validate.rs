//! Tries transforms against the server, before they are used.

use std::{collections::HashMap, sync::Arc};

use super::{
    plan::{Plan, PlannedTable},
    planner::Planner,
};
use crate::{
    check::AdminContext,
    checkpoint::Checkpoint,
    error::{Error, Result},
    model::{TableName, TableSchema},
    source::{Inventory, TableReader},
    view::OpenedViews,
};

/// What they are tried against.
pub(crate) struct Trial {
    /// The server's tables now, with the views.
    inventory: Inventory,
    /// The checkpoint, with the tables at its position.
    saved: Option<(Checkpoint, Vec<Arc<TableSchema>>)>,
    takes_snapshots: bool,
    delivers_whole_rows: bool,
}

impl Trial {
    pub(crate) async fn load(
        reader: &dyn TableReader,
        views: &OpenedViews,
        saved: Option<&Checkpoint>,
        cx: &AdminContext,
    ) -> Result<Self> {
        let mut inventory = reader.inventory(cx).await?;
        views.present(&mut inventory);
        let known = saved.map(|saved| reader.tables(&saved.position)).transpose()?;
        Ok(Self {
            inventory,
            saved: saved.cloned().zip(known),
            takes_snapshots: cx.takes_snapshots,
            delivers_whole_rows: cx.delivers_whole_rows,
        })
    }

    /// Fails unless the transforms suit the server as it is now, and otherwise returns their plan.
    ///
    /// A name may be one that the log has yet to reach or to leave behind, so it need only fit the
    /// server or the checkpoint. And what was accepted before never keeps a pipeline from restarting.
    pub(crate) fn validate(&self, planner: Planner<'_>) -> Result<Plan> {
        let today = planner.deliverable(self.inventory.tables.clone())?;
        today.tables.iter().try_for_each(|table| self.validate_table(table))?;
        for name in &today.consumed {
            if let Some(reason) = self.inventory.unreliable.get(name) {
                return Err(reason
                    .clone()
                    .context(format_args!("a transform needs all changes of {name}")));
            }
        }
        let mut unmatched = today.unmatched.clone();
        if let Some((saved, known)) = &self.saved {
            // The pipeline is about to do this, when it is too late to refuse a source.
            let (delivered, next) =
                (saved.delivered.of(planner.sink()), planner.plan(known.clone())?);
            delivered.change_to(&next, |_| false)?;
            self.refuse_reveals(delivered.revealed_by(&next))?;
            today.refuse_copies(known, planner)?;
            let all = self.inventory.tables.iter().chain(known);
            let all: HashMap<_, _> =
                all.map(|table| (TableName::of(table), table.clone())).collect();
            // A table that has been renamed is there twice, which is no mistake of the transforms.
            if let Ok(earlier) = planner.plan(all.into_values().collect()) {
                unmatched.retain(|problem| earlier.unmatched.contains(problem));
            }
            unmatched.retain(|problem| !delivered.unmatched.contains(problem));
        }
        match unmatched.is_empty() {
            true => Ok(today),
            false => Err(Error::fatal(unmatched.join("; ")).with_hint(
                "check the spelling and the case, which tables it is for, and what the transforms \
                 before it leave; in a list, a name with a * need not match yet",
            )),
        }
    }

    fn validate_table(&self, table: &PlannedTable) -> Result<()> {
        let PlannedTable { source, schema, reader_of_old_values, .. } = table;
        let (name, needed) = (TableName::of(source), table.needed_columns());
        let mut denied = self.inventory.denied_columns.get(&name).into_iter().flatten();
        if let Some((_, denial)) = denied.find(|(column, _)| needed.get(*column) == Some(&true)) {
            return Err(denial.clone());
        }
        if self.delivers_whole_rows && table.skips_reads {
            return Err(Error::fatal(format!(
                "whole rows of {name} come as reads, which a transform skips"
            ))
            .with_hint("turn snapshots off instead"));
        }
        // A snapshot by key delivers a row beside its changes, and only the key shows that it is one.
        if (self.takes_snapshots || self.delivers_whole_rows)
            && schema.key().is_empty()
            && !source.key().is_empty()
        {
            return Err(Error::fatal(format!(
                "a snapshot of {name} without its key could repeat rows"
            ))
            .with_hint("keep or hash the key, or turn snapshots off"));
        }
        match reader_of_old_values.as_ref().zip(self.inventory.without_old_values.get(&name)) {
            Some((reader, lack)) => {
                Err(lack.clone().context(format_args!("{reader} needs the old values of {name}")))
            }
            None => Ok(()),
        }
    }

    /// Settings that fit the server can still uncover, in a backlog, a column that has since been
    /// renamed or dropped.
    fn refuse_reveals(&self, revealed: Vec<(&TableSchema, &str)>) -> Result<()> {
        let today: HashMap<_, _> =
            self.inventory.tables.iter().map(|it| (TableName::of(it), it)).collect();
        let is_gone = |(table, column): &(&TableSchema, &str)| {
            let table = today.get(&TableName::of(table));
            table.is_none_or(|it| it.columns().iter().all(|it| it.name() != *column))
        };
        match revealed.into_iter().find(is_gone).filter(|_| !today.is_empty()) {
            Some((table, column)) => Err(Error::fatal(format!(
                "{}.{column} is hidden, and would be delivered from the log that is yet to be read",
                table.full_name()
            ))
            .with_hint("keep its old name in the transform until the pipeline has caught up")),
            None => Ok(()),
        }
    }
}
