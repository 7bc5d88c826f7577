//! Between the merge and the transforms: takes out the hidden tables, and puts in the views' rows.

use std::sync::Arc;

use super::reload::Reloads;
use crate::{
    checkpoint::{Position, SinkSet},
    error::{ErrorKind, Result},
    model::{Batch, BatchBuilder, Change, Downstream, Event, Op, TableName, TableSchema},
    snapshot::Merge,
    source::LogBatch,
    view::{OpenedView, OpenedViews, View, ViewOutput, ViewQueries},
    warnings::Warnings,
};

pub(super) struct ViewStage<'a> {
    each: &'a mut [Box<dyn View>],
    reloads: &'a Reloads,
    opened: Arc<OpenedViews>,
    queries: ViewQueries,
    /// An input has changed since they were opened.
    is_stale: bool,
    /// Those that could not follow the last batch, and so are to be read again.
    lost: Vec<TableName>,
    /// Something of the transaction under way has been passed on.
    is_in_transaction: bool,
}

/// The tables that an event is about.
fn subjects<'a>(event: Event<'a>) -> impl Iterator<Item = &'a Arc<TableSchema>> + Clone {
    let before = if let Event::Schema(_, change) = event { change.before() } else { None };
    before.into_iter().chain(event.meta().map(|meta| meta.schema()))
}

impl<'a> ViewStage<'a> {
    pub(super) fn new(
        each: &'a mut [Box<dyn View>],
        reloads: &'a Reloads,
        batch_bytes: usize,
        warnings: Warnings,
    ) -> Self {
        Self {
            each,
            reloads,
            opened: Arc::default(),
            queries: ViewQueries::new(reloads.reader(), batch_bytes, warnings),
            is_stale: false,
            lost: Vec::new(),
            is_in_transaction: false,
        }
    }

    pub(super) async fn open(&mut self) -> Result<()> {
        let Reloads { views, cx, .. } = self.reloads;
        views.open(self.each, self.reloads.reader(), cx).await?;
        (self.opened, self.is_stale) = (views.current(), false);
        Ok(())
    }

    pub(super) fn is_stale(&self) -> bool {
        self.is_stale
    }

    pub(super) fn take_lost(&mut self) -> Vec<TableName> {
        std::mem::take(&mut self.lost)
    }

    pub(super) async fn close(&mut self) {
        self.queries.close().await;
    }

    /// Call it before the merge gets the batch, so that the snapshots which it calls for are saved
    /// with its position.
    pub(super) fn preview(
        &mut self,
        LogBatch { batch, rereads, .. }: &LogBatch,
        merge: &mut Merge,
    ) {
        for (view, opened_view) in self.each.iter_mut().zip(&self.opened.views) {
            if rereads.iter().any(|(table, _)| opened_view.inputs.iter().any(|it| table.is(it))) {
                merge.schedule_snapshot(TableName::of(&opened_view.schema));
            }
            if !batch.has_schema_change() && !batch.tables().any(|it| opened_view.has_input(it)) {
                continue;
            }
            let name = TableName::of(&opened_view.schema);
            for event in
                batch.events().filter(|it| subjects(*it).any(|it| opened_view.has_input(it)))
            {
                let is_outdated = view.is_outdated_by(event);
                self.is_stale |= matches!(event, Event::Schema(..) | Event::Statement(..));
                let Event::Schema(_, change) = event else {
                    if is_outdated {
                        merge.schedule_snapshot(name.clone());
                    }
                    continue;
                };
                merge.redefine(name.clone(), is_outdated);
                if change.before().is_some_and(|it| self.opened.hides(it)) {
                    let shown = change.after().filter(|it| !self.opened.hides(it));
                    merge.outdate(
                        shown.map(|it| TableName::of(it)).into_iter().collect(),
                        &SinkSet::All,
                    );
                }
            }
        }
    }

    /// `at` has the batch's schemas. Returns the end of what the batch becomes, and sends the rest.
    pub(super) async fn pass(
        &mut self,
        batch: Batch,
        at: &Position,
        downstream: &mut dyn Downstream,
    ) -> Result<Batch> {
        let opened = self.opened.clone();
        let is_concerned = |table: &TableSchema| {
            opened.views.iter().any(|view| view.has_input(table) || view.is(table))
        };
        let Some(last) = batch.events().next_back().filter(|_| !opened.views.is_empty()) else {
            return Ok(batch);
        };
        if !batch.has_schema_change() && !batch.tables().any(is_concerned) {
            self.is_in_transaction = !matches!(last, Event::Commit(_));
            return Ok(batch);
        }

        // The views' rows go in the last transaction, whose end must wait for them.
        let (transaction, count) = match (last, last.meta()) {
            (Event::Commit(transaction), _) => (Some(transaction), batch.events().len() - 1),
            (_, meta) => (meta.map(|meta| meta.transaction()), batch.events().len()),
        };
        let mut builder = BatchBuilder::new();
        batch.events().take(count).try_for_each(|event| self.copy(event, &mut builder))?;
        for (view, opened_view) in self.each.iter_mut().zip(&opened.views) {
            let changes: Vec<_> = batch.changes().filter(|it| bears_on(opened_view, *it)).collect();
            let Some(transaction) = transaction.filter(|_| !changes.is_empty()) else { continue };
            let is_snapshot = changes[0].op() == Op::Read;
            let mut out = ViewOutput {
                schema: &opened_view.schema,
                transaction,
                at,
                unseen: if is_snapshot { &[] } else { &changes },
                queries: &mut self.queries,
                builder: &mut builder,
                has_rows: &mut self.is_in_transaction,
                downstream,
                is_refused: false,
            };
            let Err(error) = view.apply(&changes, &mut out).await else { continue };
            let error = error.context(format_args!("view {}", opened_view.schema.full_name()));
            if is_snapshot || out.is_refused || error.kind() != ErrorKind::Fatal {
                return Err(error);
            }
            // The server may refuse a value that is only in the log by now, and would on every replay.
            self.queries
                .warnings
                .raise("view_read_again", format_args!("{error}, so all of it is read again"));
            self.lost.push(TableName::of(&opened_view.schema));
        }
        batch.events().skip(count).try_for_each(|event| self.copy(event, &mut builder))?;
        Ok(builder.finish())
    }

    fn copy(&mut self, event: Event<'_>, builder: &mut BatchBuilder) -> Result<()> {
        let Some(meta) = event.meta() else {
            let is_wanted = std::mem::take(&mut self.is_in_transaction);
            return if is_wanted { builder.copy(event) } else { Ok(()) };
        };
        let (opened, table, place) = (&*self.opened, meta.schema(), meta.place());
        let earlier = builder.events().len();
        builder.join(meta.transaction())?;
        match (event, opened.named(table)) {
            (Event::SnapshotStart(_), Some(view)) => builder.snapshot_start(&view.schema, place)?,
            (Event::SnapshotEnd(_, since), Some(view)) => {
                builder.snapshot_end(&view.schema, since, place)?
            }
            (Event::Change(_), Some(_)) => {}
            (Event::Schema(_, change), _) => {
                let change = change.restricted_to(|table| !opened.hides(table));
                change.map_or(Ok(()), |change| builder.schema_change(change, place))?;
            }
            _ if opened.hides(table) => {}
            _ => builder.copy(event)?,
        }
        if let Event::Truncate(_) = event {
            for view in opened.views.iter().filter(|view| view.starts_with(table)) {
                builder.truncate(&view.schema, self.queries.next_place())?;
            }
        }
        self.is_in_transaction |= builder.events().len() > earlier;
        Ok(())
    }

    pub(super) fn count_from(&mut self, version: u64) {
        self.queries.sequence = version;
    }
}

fn bears_on(view: &OpenedView, change: Change<'_>) -> bool {
    let table = change.meta().schema();
    if change.op() == Op::Read { view.is(table) } else { view.has_input(table) }
}
