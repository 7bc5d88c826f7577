//! Between the merge and the transforms: takes out the hidden tables, and puts in the views' rows.

use std::sync::Arc;

use super::{dispatcher::Dispatcher, reload::Reloads, view_output::Querier};
use crate::{
    Batch, BatchBuilder, Change, ErrorKind, Event, Op, Position, Result, SchemaChange, TableSchema,
    Transform, View, ViewOutput, Warnings,
    snapshot::{Logged, Merge, Name},
    view::{Outline, Outlines},
};

pub(super) struct Stage<'a> {
    each: &'a mut [Box<dyn View>],
    reloads: &'a Reloads,
    pub(super) outlines: Arc<Outlines>,
    querier: Querier,
    /// An input has changed since they were opened.
    pub(super) is_stale: bool,
    /// Those that could not follow the last batch, and so are to be read again.
    pub(super) lost: Vec<Name>,
    /// Something of the transaction under way has been passed on.
    is_in_transaction: bool,
}

/// The tables that an event is about.
fn subjects<'a>(event: Event<'a>) -> impl Iterator<Item = &'a Arc<TableSchema>> + Clone {
    let before = if let Event::Schema(_, change) = event { change.before() } else { None };
    before.into_iter().chain(event.meta().map(|meta| meta.schema()))
}

impl<'a> Stage<'a> {
    pub(super) fn new(
        each: &'a mut [Box<dyn View>],
        reloads: &'a Reloads,
        batch_bytes: usize,
        warnings: Warnings,
    ) -> Self {
        Self {
            each,
            reloads,
            outlines: Arc::default(),
            querier: Querier::new(reloads.reader(), batch_bytes, warnings),
            is_stale: false,
            lost: Vec::new(),
            is_in_transaction: false,
        }
    }

    pub(super) async fn open(&mut self) -> Result<()> {
        let Reloads { views, cx, .. } = self.reloads;
        views.open(self.each, self.reloads.reader(), cx).await?;
        (self.outlines, self.is_stale) = (views.outlines(), false);
        Ok(())
    }

    pub(super) async fn close(&mut self) {
        self.querier.close().await;
    }

    /// Call it before the merge gets the batch, so that what is owed is saved with its position.
    pub(super) fn preview(&mut self, Logged { batch, rereads, .. }: &Logged, merge: &mut Merge) {
        for (view, outline) in self.each.iter_mut().zip(&self.outlines.views) {
            if rereads.iter().any(|(table, _)| outline.inputs.iter().any(|it| table.is(it))) {
                merge.owe(Name::of(&outline.schema));
            }
            if !batch.has_schema_change() && !batch.tables().any(|it| outline.has_input(it)) {
                continue;
            }
            let name = Name::of(&outline.schema);
            for event in batch.events().filter(|it| subjects(*it).any(|it| outline.has_input(it))) {
                let is_outdated = view.is_outdated_by(event);
                self.is_stale |= matches!(event, Event::Schema(..) | Event::Statement(..));
                let Event::Schema(_, change) = event else {
                    if is_outdated {
                        merge.owe(name.clone());
                    }
                    continue;
                };
                merge.redefine(name.clone(), is_outdated);
                if change.before().is_some_and(|it| self.outlines.hides(it)) {
                    let shown = change.after().filter(|it| !self.outlines.hides(it));
                    merge.outdate(shown.map(|it| Name::of(it)).into_iter().collect());
                }
            }
        }
    }

    /// `at` has the batch's schemas. Returns the end of what the batch becomes, and sends the rest.
    pub(super) async fn pass(
        &mut self,
        batch: Batch,
        at: &Position,
        dispatcher: &mut Dispatcher,
        transforms: &mut [Box<dyn Transform>],
    ) -> Result<Batch> {
        let outlines = self.outlines.clone();
        let is_concerned = |table: &TableSchema| {
            outlines.views.iter().any(|view| view.has_input(table) || view.is(table))
        };
        let Some(last) = batch.events().next_back().filter(|_| !outlines.views.is_empty()) else {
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
        for (view, outline) in self.each.iter_mut().zip(&outlines.views) {
            let changes: Vec<_> = batch.changes().filter(|it| bears_on(outline, *it)).collect();
            let Some(transaction) = transaction.filter(|_| !changes.is_empty()) else { continue };
            let is_snapshot = changes[0].op() == Op::Read;
            let mut out = ViewOutput {
                schema: &outline.schema,
                transaction,
                at,
                unseen: if is_snapshot { &[] } else { &changes },
                querier: &mut self.querier,
                builder: &mut builder,
                has_rows: &mut self.is_in_transaction,
                dispatcher,
                transforms,
                is_refused: false,
            };
            let Err(error) = view.apply(&changes, &mut out).await else { continue };
            let error = error.context(format_args!("view {}", outline.schema.full_name()));
            if is_snapshot || out.is_refused || error.kind() != ErrorKind::Fatal {
                return Err(error);
            }
            // The server may refuse a value that is only in the log by now, and would on every replay.
            self.querier
                .warnings
                .raise("view_read_again", format_args!("{error}, so all of it is read again"));
            self.lost.push(Name::of(&outline.schema));
        }
        batch.events().skip(count).try_for_each(|event| self.copy(event, &mut builder))?;
        Ok(builder.finish())
    }

    fn copy(&mut self, event: Event<'_>, builder: &mut BatchBuilder) -> Result<()> {
        let Some(meta) = event.meta() else {
            let is_wanted = std::mem::take(&mut self.is_in_transaction);
            return if is_wanted { builder.copy(event) } else { Ok(()) };
        };
        let (outlines, table, place) = (&*self.outlines, meta.schema(), meta.place());
        let earlier = builder.events().len();
        builder.join(meta.transaction())?;
        match (event, outlines.named(table)) {
            (Event::SnapshotStart(_), Some(view)) => builder.snapshot_start(&view.schema, place)?,
            (Event::SnapshotEnd(_, since), Some(view)) => {
                builder.snapshot_end(&view.schema, since, place)?
            }
            (Event::Change(_), Some(_)) => {}
            (Event::Schema(_, change), _) if subjects(event).any(|it| outlines.hides(it)) => {
                // It may have been renamed from or to a name that is delivered.
                let shown = |table: Option<&Arc<TableSchema>>| {
                    table.filter(|it| !outlines.hides(it)).cloned()
                };
                let dropped = shown(change.before()).map(SchemaChange::drop);
                let created = shown(change.after())
                    .map(|it| SchemaChange::create(it).with_unlogged_rows(true));
                dropped
                    .or(created)
                    .map_or(Ok(()), |change| builder.schema_change(change, place))?;
            }
            _ if outlines.hides(table) => {}
            _ => builder.copy(event)?,
        }
        if let Event::Truncate(_) = event {
            for view in outlines.views.iter().filter(|view| view.starts_with(table)) {
                builder.truncate(&view.schema, self.querier.next_place())?;
            }
        }
        self.is_in_transaction |= builder.events().len() > earlier;
        Ok(())
    }

    pub(super) fn count_from(&mut self, version: u64) {
        self.querier.sequence = version;
    }
}

fn bears_on(view: &Outline, change: Change<'_>) -> bool {
    let table = change.meta().schema();
    if change.op() == Op::Read { view.is(table) } else { view.has_input(table) }
}
