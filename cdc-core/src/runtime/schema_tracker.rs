//! Keeps the record of how the sinks know their tables in step with the source and the transforms.

use std::{collections::HashSet, sync::Arc};

use super::{
    reload::Reloads,
    resume::Resume,
    routes::{Branch, Routes},
};
use crate::{
    checkpoint::{DeliveredSchemas, Position},
    error::{Error, Result},
    model::{TableName, TableSchema},
    transform::{Plan, PlanChange},
    warnings::Warnings,
};

pub(super) struct SchemaTracker<'a> {
    reloads: &'a Reloads,
    warnings: Warnings,
    current: Arc<DeliveredSchemas>,
    /// The id of the source's schemas from which that was made, and the tables in them.
    schemas_id: String,
    known_tables: Vec<Arc<TableSchema>>,
}

/// What takes the sinks from the record to the transforms as they are now.
pub(super) struct SchemaUpdate {
    /// For each branch, the indexes of its sinks and the changes that they need.
    pub(super) changes: Vec<(Vec<usize>, PlanChange)>,
    delivered: DeliveredSchemas,
}

impl<'a> SchemaTracker<'a> {
    pub(super) fn new(reloads: &'a Reloads, warnings: Warnings, resume: &Resume) -> Self {
        let current = resume.saved.as_ref().map(|it| it.delivered.clone()).unwrap_or_default();
        Self { reloads, warnings, current, schemas_id: String::new(), known_tables: Vec::new() }
    }

    pub(super) fn current(&self) -> Arc<DeliveredSchemas> {
        self.current.clone()
    }

    /// Sets the record for a run's first checkpoint. Returns the update that the sinks need after it.
    pub(super) fn start(
        &mut self,
        routes: &Routes,
        resume: &Resume,
        at: &Position,
    ) -> Result<Option<SchemaUpdate>> {
        let is_reload = self.reloads.has_unanswered() && resume.saved.is_some();
        if self.is_unused(routes) && self.reloads.views.is_empty() && !is_reload {
            return Ok(None);
        }
        let (reader, saved) = (self.reloads.reader(), resume.saved.as_ref());
        self.known_tables = reader.tables(saved.map_or(at, |saved| &saved.position))?;
        let known = self.known_tables.iter().filter(|_| saved.is_some());
        let (known, none): (HashSet<_>, _) =
            (known.map(|it| TableName::of(it)).collect(), HashSet::new());
        let plans = self.admit(routes, at)?;
        let moved = plans.iter().map(|(branch, sink, plan)| {
            let is_added = branch.sinks.iter().all(|sink| resume.added_sinks.contains(sink));
            (*sink, self.current.of(*sink).moved_to(plan, if is_added { &none } else { &known }))
        });
        self.adopt(DeliveredSchemas::new(moved, at), at);
        self.compare(&plans, |name| is_reload && !known.contains(name), at).map(Some)
    }

    /// Follows the source's schema changes, which the transforms pass on themselves.
    pub(super) fn move_to(&mut self, routes: &Routes, at: &Position) -> Result<()> {
        if self.is_unused(routes) || at.schemas_id() == self.schemas_id {
            return Ok(());
        }
        let (plans, none) = (self.admit(routes, at)?, HashSet::new());
        let moved = plans
            .iter()
            .map(|(_, sink, plan)| (*sink, self.current.of(*sink).moved_to(plan, &none)));
        self.adopt(DeliveredSchemas::new(moved, at), at);
        Ok(())
    }

    /// For other transforms or views.
    pub(super) fn replan(&mut self, routes: &Routes, at: &Position) -> Result<SchemaUpdate> {
        // They are not kept up while there are no transforms.
        self.known_tables = self.reloads.reader().tables(at)?;
        let plans = self.admit(routes, at)?;
        self.compare(&plans, |_| false, at)
    }

    /// Returns the changes to deliver, unless nothing differs.
    pub(super) fn commit(
        &mut self,
        update: SchemaUpdate,
        at: &Position,
    ) -> Option<Vec<(Vec<usize>, PlanChange)>> {
        let SchemaUpdate { changes, delivered } = update;
        if changes.iter().all(|(_, it)| it.batch.is_empty()) && delivered == *self.current {
            return None;
        }
        self.adopt(delivered, at);
        Some(changes)
    }

    /// Across a gap a rename looks like a new column, which a mask or a drop would let through.
    pub(super) fn refuse_newly_unmatched(&self, routes: &Routes, at: &Position) -> Result<()> {
        let (tables, views) = (self.reloads.reader().tables(at)?, self.reloads.views.current());
        for (_, planner) in routes.planners(&views) {
            let now = planner.deliverable(tables.clone())?.unmatched;
            let earlier = &self.current.of(planner.sink()).unmatched;
            // Settings that name something from after the gap were written with it in mind.
            let is_foreseen = earlier.iter().any(|it| !now.contains(it));
            if let Some(problem) = now.into_iter().find(|it| !is_foreseen && !earlier.contains(it))
            {
                return Err(Error::fatal(problem)
                    .context("the tables changed while the log was lost")
                    .with_hint("add the new name to the transform, or if there is none put a * after the old"));
            }
        }
        Ok(())
    }

    fn is_unused(&self, routes: &Routes) -> bool {
        routes.is_plain() && self.current.stored().is_none()
    }

    /// Plans each branch. Call it before anything of a new table is delivered.
    fn admit<'r>(&mut self, routes: &'r Routes, at: &Position) -> Result<Vec<BranchPlan<'r>>> {
        let (tables, views) = (self.reloads.reader().tables(at)?, self.reloads.views.current());
        let mut plans = Vec::new();
        for ((_, planner), (branch, sink)) in routes.planners(&views).zip(routes.branches()) {
            let plan = planner.deliverable(tables.clone())?;
            plan.refuse_copies(&self.known_tables, planner)?;
            plans.push((branch, sink, plan));
        }
        self.known_tables = tables;
        Ok(plans)
    }

    fn compare(
        &self,
        plans: &[BranchPlan<'_>],
        is_new: impl Fn(&TableName) -> bool,
        at: &Position,
    ) -> Result<SchemaUpdate> {
        let (mut changes, mut delivered) = (Vec::new(), Vec::new());
        for (branch, sink, plan) in plans {
            let (change, tables) = self.current.of(*sink).change_to(plan, &is_new)?;
            changes.push((branch.sinks.clone(), change));
            delivered.push((*sink, tables));
        }
        Ok(SchemaUpdate { changes, delivered: DeliveredSchemas::new(delivered, at) })
    }

    fn adopt(&mut self, delivered: DeliveredSchemas, at: &Position) {
        let mut reported: HashSet<_> = self.current.unmatched().collect();
        for problem in delivered.unmatched().filter(|it| reported.insert(it)) {
            self.warnings.announce("transform_unmatched", problem);
        }
        self.current = Arc::new(delivered);
        self.schemas_id = at.schemas_id().into();
        self.reloads.requests.set_delivered(self.current.clone());
    }
}

/// With the name under which the branch's tables are recorded, if it has one.
type BranchPlan<'a> = (&'a Branch, Option<&'a str>, Plan);
