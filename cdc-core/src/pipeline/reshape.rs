//! Keeps the stored shapes in step with the tables and with the transforms.

use std::{collections::HashSet, sync::Arc};

use super::{dispatcher::dry_run, feed::Feed, reload::Reload};
use crate::{
    Batch, Checkpoint, Error, Plan, Position, Result, TableSchema, Transform,
    snapshot::{Merge, Name},
    transform::{Reshaping, Shapes, refuse_placeholders},
};

impl Feed<'_> {
    pub(super) fn plan(&self, transforms: &[Box<dyn Transform>], at: &Position) -> Result<Plan> {
        Plan::new(self.reloads.reader().tables(at)?, &self.views.outlines, transforms)?
            .deliverable()
    }

    /// Empty if all are. A plan that fails is reported when the shapes are next made.
    pub(super) fn needed_columns(&self, table: &Arc<TableSchema>) -> Vec<bool> {
        let plan = Plan::new(vec![table.clone()], &self.views.outlines, self.transforms);
        plan.ok().and_then(|mut it| Some(it.tables().first()?.needed_columns())).unwrap_or_default()
    }

    /// With no transforms, no plan is made that would refuse a table with placeholders.
    pub(super) fn require_whole<'t>(
        &self,
        tables: impl Iterator<Item = &'t TableSchema>,
    ) -> Result<()> {
        if !self.transforms.is_empty() {
            return Ok(());
        }
        let mut delivered = tables.filter(|table| !self.views.outlines.hides(table));
        delivered.try_for_each(|table| refuse_placeholders(table, table))
    }

    /// Call it before anything of the plan's new tables is delivered.
    fn admit_tables(&mut self, plan: &Plan) -> Result<()> {
        plan.refuse_copies(&self.known_tables, &self.views.outlines, self.transforms)?;
        self.known_tables = plan.sources();
        Ok(())
    }

    fn adopt(&mut self, shapes: Shapes, at: &Position) -> Arc<Shapes> {
        for doubt in shapes.doubts().iter().filter(|it| !self.dispatcher.shapes.has_doubt(it)) {
            self.shared.warnings.announce("transform_unmatched", doubt);
        }
        self.reloads.requests.set_source_names(shapes.source_names());
        self.shaped_for = at.schemas_id().into();
        Arc::new(shapes)
    }

    /// Sets the shapes for a run's first checkpoint. Returns what the sinks are owed after it.
    pub(super) fn first_shapes(
        &mut self,
        saved: Option<&Checkpoint>,
        at: &Position,
    ) -> Result<Option<Reshaping>> {
        self.dispatcher.shapes = saved.map(|saved| saved.shapes.clone()).unwrap_or_default();
        let is_reload = self.reloads.has_unanswered() && saved.is_some();
        let is_plain = self.transforms.is_empty() && self.reloads.views.is_empty();
        if is_plain && self.dispatcher.shapes.stored().is_none() && !is_reload {
            return Ok(None);
        }
        let known = saved.map(|saved| self.reloads.reader().tables(&saved.position)).transpose()?;
        let plan = self.plan(self.transforms, at)?;
        self.known_tables = known.clone().unwrap_or_else(|| plan.sources());
        self.admit_tables(&plan)?;
        let known: HashSet<_> = known.iter().flatten().map(|table| Name::of(table)).collect();
        let shapes = self.dispatcher.shapes.moved_to(&plan, &known, at);
        self.dispatcher.shapes = self.adopt(shapes, at);
        let is_new = |name: &Name| is_reload && !known.contains(name);
        self.dispatcher.shapes.change_to(&plan, is_new, at).map(Some)
    }

    /// The shapes that hold once the transforms have passed on what leads to this position.
    pub(super) fn shapes_at(&mut self, at: Option<&Position>) -> Result<Arc<Shapes>> {
        let has_any = !self.transforms.is_empty() || self.dispatcher.shapes.stored().is_some();
        let Some(at) = at.filter(|at| has_any && at.schemas_id() != self.shaped_for) else {
            return Ok(self.dispatcher.shapes.clone());
        };
        let plan = self.plan(self.transforms, at)?;
        self.admit_tables(&plan)?;
        Ok(self.adopt(self.dispatcher.shapes.moved_to(&plan, &HashSet::new(), at), at))
    }

    /// Lets the transforms refuse schema changes that the sinks do not get.
    pub(super) async fn try_withheld(&mut self, batch: Batch) -> Result<()> {
        if batch.tables().any(|table| self.views.outlines.hides(table)) {
            return Ok(());
        }
        dry_run(batch, self.transforms).await
    }

    /// Across a gap a rename looks like a new column, which a mask or a drop would let through.
    pub(super) fn refuse_new_doubts(&self, at: &Position) -> Result<()> {
        let (Plan { doubts, .. }, earlier) =
            (self.plan(self.transforms, at)?, &self.dispatcher.shapes);
        // Settings that name something from after the gap were written with it in mind.
        let is_foreseen = earlier.doubts().iter().any(|doubt| !doubts.contains(doubt));
        match doubts.into_iter().find(|doubt| !is_foreseen && !earlier.has_doubt(doubt)) {
            Some(doubt) => Err(Error::fatal(doubt)
                .context("the tables changed while the log was lost")
                .with_hint(
                    "add the new name to the transform, or if there is none put a * after the old",
                )),
            None => Ok(()),
        }
    }

    /// The schema change is already in the sinks' terms, so it goes past the transforms.
    pub(super) async fn reshape(
        &mut self,
        Reshaping { batch, shapes, stale }: Reshaping,
        at: Position,
        merge: &mut Merge,
    ) -> Result<()> {
        if batch.is_empty() && shapes == *self.dispatcher.shapes {
            return Ok(());
        }
        merge.outdate(stale);
        self.shared.record_snapshots(merge.progress());
        let shapes = self.adopt(shapes, &at);
        self.dispatcher.pass(batch, Some(at), (merge.progress().clone(), shapes), &mut []).await
    }

    /// Call it between transactions.
    pub(super) async fn reopen_views(&mut self, merge: &mut Merge, at: Position) -> Result<()> {
        self.views.open().await?;
        let plan = self.plan(self.transforms, &at)?;
        let reshaping = self.dispatcher.shapes.change_to(&plan, |_| false, &at)?;
        self.reshape(reshaping, at, merge).await
    }

    /// Call it between transactions. Returns false if the attempt must end, for another source.
    pub(super) async fn take_reload(&mut self, merge: &mut Merge, at: Position) -> Result<bool> {
        let Some(Reload { transforms, answer, .. }) =
            self.reloads.take_if(|it| it.source.is_none())
        else {
            self.dispatcher.settle().await?;
            return Ok(false);
        };
        let plan = self.plan(&transforms, &at);
        if let Ok(plan) = &plan {
            // They are not kept up while there are no transforms.
            self.known_tables = plan.sources();
        }
        match plan.and_then(|plan| self.dispatcher.shapes.change_to(&plan, |_| false, &at)) {
            Ok(reshaping) => {
                *self.transforms = transforms;
                // If this attempt fails, the next finds the same difference.
                self.reloads.answer_later(answer);
                self.reshape(reshaping, at, merge).await?;
                self.reloads.answer_all();
            }
            Err(error) => drop(answer.send(Err(error))),
        }
        Ok(true)
    }
}
