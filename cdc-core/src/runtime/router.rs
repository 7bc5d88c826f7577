//! Takes batches in the source's terms, and gives the dispatcher what each sink gets of them.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use async_trait::async_trait;

use super::{
    dispatcher::Dispatcher,
    reload::Reloads,
    resume::Resume,
    routes::Routes,
    schema_tracker::{SchemaTracker, SchemaUpdate},
    shared::Shared,
};
use crate::{
    checkpoint::{Position, SinkSet, SnapshotProgress},
    error::Result,
    model::{Batch, Downstream, Event, TableName, TableSchema},
    snapshot::{Merge, whole_rows::without_partial_rows},
    transform::{Chain, PlanChange, PlannedTable, Trial, refuse_placeholders},
};

pub(super) struct Router<'a> {
    routes: &'a mut Routes,
    reloads: &'a Reloads,
    shared: &'a Shared,
    schemas: SchemaTracker<'a>,
    dispatcher: &'a mut Dispatcher,
    /// As of the last batch.
    snapshots: Arc<SnapshotProgress>,
    has_requested: bool,
}

impl<'a> Router<'a> {
    pub(super) fn new(
        routes: &'a mut Routes,
        (reloads, shared): (&'a Reloads, &'a Shared),
        schemas: SchemaTracker<'a>,
        dispatcher: &'a mut Dispatcher,
    ) -> Self {
        Self {
            routes,
            reloads,
            shared,
            schemas,
            dispatcher,
            snapshots: Arc::default(),
            has_requested: false,
        }
    }

    pub(super) fn dispatcher(&mut self) -> &mut Dispatcher {
        self.dispatcher
    }

    /// With a position, the batch ends there. `snapshots` holds at its end.
    pub(super) async fn pass(
        &mut self,
        batch: Batch,
        sinks: &SinkSet,
        position: Option<Position>,
        snapshots: Arc<SnapshotProgress>,
    ) -> Result<()> {
        if let Some(at) = &position {
            self.schemas.move_to(self.routes, at)?;
        }
        let batch = match self.reloads.cx.delivers_whole_rows {
            true => {
                let omits_defaults = self.reloads.reader().inserts_omit_defaults();
                without_partial_rows(batch, omits_defaults, |table| self.is_consumed(table))?
            }
            false => batch,
        };
        self.shared.tables().count(&batch);
        self.carry_holds_over(&batch).await?;
        let seen_by_merge = outdated(&batch).into_iter().map(|(id, _)| id).collect();
        self.routes.apply(batch, sinks, Some(self.dispatcher)).await?;
        if self.reloads.cx.takes_snapshots {
            self.request_outdated(&seen_by_merge).await?;
        }
        self.finish(position, snapshots).await
    }

    /// Saves a checkpoint, and with it the range of versions that this run gives out.
    pub(super) async fn checkpoint(
        &mut self,
        at: Position,
        snapshots: Arc<SnapshotProgress>,
    ) -> Result<()> {
        self.finish(Some(at.awaited()), snapshots).await
    }

    async fn finish(
        &mut self,
        position: Option<Position>,
        snapshots: Arc<SnapshotProgress>,
    ) -> Result<()> {
        self.snapshots = snapshots;
        self.dispatcher.finish(position, self.snapshots.clone(), self.schemas.current()).await
    }

    /// A hold goes by a name, so a held table that is renamed is read under its new one.
    async fn carry_holds_over(&mut self, batch: &Batch) -> Result<()> {
        let changes = batch.has_schema_change().then(|| batch.events()).into_iter().flatten();
        let mut held = HashMap::new();
        for event in changes {
            let Event::Schema(_, change) = event else { continue };
            let Some((old, new)) = change.before().zip(change.after()) else { continue };
            if old.has_name_of(new) {
                continue;
            }
            // Until then a sink may yet hold the table under its old name.
            self.dispatcher.settle().await?;
            let old = TableName::of(old);
            let sinks = held.remove(&old).unwrap_or_else(|| self.shared.holds.sinks_of(&old));
            held.insert(TableName::of(new), sinks);
        }
        for (table, sinks) in held.into_iter().filter(|(_, sinks)| !sinks.is_empty()) {
            self.reloads.requests.add_names(vec![table], SinkSet::only(sinks)).await?;
            self.has_requested = true;
        }
        Ok(())
    }

    /// For the schema changes by which a transform or a filter says that a sink's rows are out of date.
    async fn request_outdated(&mut self, seen_by_merge: &HashSet<String>) -> Result<()> {
        let mut wanted = Vec::new();
        for (sinks, batch) in self.dispatcher.held() {
            let tables = outdated(batch).into_iter().filter(|(id, _)| !seen_by_merge.contains(id));
            wanted.extend(tables.map(|(_, table)| (table.clone(), self.routes.names(sinks))));
        }
        self.has_requested |= !wanted.is_empty();
        self.dispatcher.lacks_requests |= !wanted.is_empty();
        for (table, sinks) in wanted {
            self.reloads.requests.add_tables(&[&table], sinks).await?;
        }
        Ok(())
    }

    /// Whether it has stored a request for a snapshot since the last call.
    pub(super) fn has_requested(&mut self) -> bool {
        std::mem::take(&mut self.has_requested)
    }

    /// Lets the transforms refuse schema changes that the sinks do not get.
    pub(super) async fn try_withheld(&mut self, batch: Batch) -> Result<()> {
        let views = self.reloads.views.current();
        if batch.tables().any(|table| views.hides(table)) {
            return Ok(());
        }
        self.routes.apply(batch, &SinkSet::All, None).await
    }

    /// With no transforms, no plan is made that would refuse a table with placeholders.
    pub(super) fn require_whole<'t>(
        &self,
        tables: impl Iterator<Item = &'t TableSchema>,
    ) -> Result<()> {
        if !self.routes.is_plain() {
            return Ok(());
        }
        let views = self.reloads.views.current();
        tables
            .filter(|table| !views.hides(table))
            .try_for_each(|table| refuse_placeholders(table, table))
    }

    /// Empty if all are. A plan that fails is reported when the schemas are next recorded.
    pub(super) fn needed_columns(&self, table: &Arc<TableSchema>) -> Vec<bool> {
        let (mut needed, views) =
            (vec![false; table.columns().len()], self.reloads.views.current());
        table.key().iter().for_each(|column| needed[*column] = true);
        for (_, planner) in self.routes.planners(&views) {
            let Ok(mut plan) = planner.plan(vec![table.clone()]) else { return Vec::new() };
            let by_branch = plan.tables().iter().flat_map(PlannedTable::needed_columns);
            needed.iter_mut().zip(by_branch).for_each(|(all, one)| *all |= one);
        }
        needed
    }

    /// Whether a transform needs its logged changes, for which no read can stand.
    fn is_consumed(&self, table: &Arc<TableSchema>) -> bool {
        let views = self.reloads.views.current();
        let mut plans =
            self.routes.planners(&views).flat_map(|(_, it)| it.plan(vec![table.clone()]));
        plans.any(|plan| !plan.consumed.is_empty())
    }

    /// The wanted tables that at least one of these sinks gets, by the source's names.
    pub(super) fn tables_for(
        &self,
        sinks: &SinkSet,
        at: &Position,
        is_wanted: impl Fn(&TableSchema) -> bool,
    ) -> Result<Vec<TableName>> {
        let (mut tables, views) = (self.reloads.reader().tables(at)?, self.reloads.views.current());
        tables.retain(|table| is_wanted(table));
        let mut names: Vec<_> = tables.iter().map(|table| TableName::of(table)).collect();
        let mut wanted = HashSet::new();
        for (branch, planner) in self.routes.planners(&views) {
            match (self.routes.among(branch, sinks).is_empty(), planner.may_leave_tables_out()) {
                (true, _) => {}
                (false, false) => return Ok(names),
                (false, true) => wanted.extend(planner.plan(tables.clone())?.source_names()),
            }
        }
        names.retain(|name| wanted.contains(name));
        Ok(names)
    }

    /// For each sink that gets this table: its index, and the table as the source and it have it.
    pub(super) fn deliveries_of(
        &self,
        table: &TableName,
        at: &Position,
    ) -> Result<Vec<(usize, [Arc<TableSchema>; 2])>> {
        let (mut tables, views) = (self.reloads.reader().tables(at)?, self.reloads.views.current());
        tables.retain(|it| table.is(it));
        let mut found = Vec::new();
        for (branch, planner) in self.routes.planners(&views) {
            if let Some((source, delivered)) = planner.deliverable(tables.clone())?.find(table) {
                found.extend(
                    branch.sinks.iter().map(|sink| (*sink, [source.clone(), delivered.clone()])),
                );
            }
        }
        Ok(found)
    }

    /// Call it before the first checkpoint, and [`update`](Self::update) after it.
    pub(super) fn start(&mut self, resume: &Resume, at: &Position) -> Result<Option<SchemaUpdate>> {
        self.schemas.start(self.routes, resume, at)
    }

    pub(super) fn refuse_newly_unmatched(&self, at: &Position) -> Result<()> {
        self.schemas.refuse_newly_unmatched(self.routes, at)
    }

    /// For views that have been opened again.
    pub(super) fn replan(&mut self, at: &Position) -> Result<SchemaUpdate> {
        self.schemas.replan(self.routes, at)
    }

    /// The old transforms stay if it fails.
    pub(super) fn replace_transforms(
        &mut self,
        transforms: Chain,
        trial: &Trial,
        at: &Position,
    ) -> Result<SchemaUpdate> {
        let old = self.routes.replace(transforms, trial, &self.reloads.views.current())?;
        self.replan(at).inspect_err(|_| self.routes.pipeline = old)
    }

    /// Its schema changes are already in the sinks' terms, so they go past the transforms.
    pub(super) async fn update(
        &mut self,
        update: SchemaUpdate,
        at: Position,
        merge: &mut Merge,
    ) -> Result<()> {
        let Some(changes) = self.schemas.commit(update, &at) else { return Ok(()) };
        for (sinks, PlanChange { batch, stale }) in changes {
            merge.outdate(stale, &self.routes.names(&sinks));
            if !batch.is_empty() {
                self.dispatcher.push(sinks, batch).await?;
            }
        }
        self.finish(Some(at), merge.progress().clone()).await
    }
}

/// Takes the parts of a batch that has grown too large to keep.
pub(super) struct PartSender<'a, 'b> {
    pub(super) router: &'a mut Router<'b>,
    pub(super) sinks: &'a SinkSet,
}

#[async_trait]
impl Downstream for PartSender<'_, '_> {
    async fn send(&mut self, batch: Batch) -> Result<()> {
        let snapshots = self.router.snapshots.clone();
        self.router.pass(batch, self.sinks, None, snapshots).await
    }
}

/// The tables whose rows its schema changes do not account for, as they are at its end. Each has the
/// id of the event that says so.
fn outdated(batch: &Batch) -> Vec<(String, &Arc<TableSchema>)> {
    let mut tables = BTreeMap::new();
    for event in batch.has_schema_change().then(|| batch.events()).into_iter().flatten() {
        let Event::Schema(meta, change) = event else { continue };
        let earlier = change.before().and_then(|table| tables.remove(table.full_name()));
        let id =
            change.needs_snapshot().then(|| meta.id().to_string()).or(earlier.map(|(id, _)| id));
        tables.extend(id.zip(change.after()).map(|(id, table)| (table.full_name(), (id, table))));
    }
    tables.into_values().collect()
}
