//! Rewrites the cascades and the removed rows that a transform passes on, by its plan.
//!
//! A cascade has values of its table and of its parent. Since no transform has to rewrite them,
//! none can reveal one that it hides, not even one that knows nothing of cascades.

use std::{collections::HashMap, sync::Arc};

use super::{
    Transform,
    plan::{Plan, PlannedTable},
};
use crate::{
    error::Result,
    model::{
        Batch, BatchBuilder, Cascade, Event, ForeignKey, Meta, RemovedRows, TableSchema, Value,
    },
};

/// A source of messages can make new schemas without end.
const MOST_SCHEMAS: usize = 1 << 12;

/// The plans of the tables that cascades have named, by address, which is unique while the schema is
/// held. A table that the transform refuses has none.
#[derive(Default)]
pub(super) struct CascadePlans {
    plans: HashMap<usize, (Arc<TableSchema>, Option<PlannedTable>)>,
    /// Those of the latest batch, in the output's terms.
    removals: Vec<(Arc<TableSchema>, RemovedRows)>,
}

impl CascadePlans {
    /// Call it before the transform gets the batch.
    pub(super) fn learn(&mut self, batch: &Batch, transform: &dyn Transform) {
        if self.plans.len() > MOST_SCHEMAS {
            self.plans.clear();
        }
        let plan = |table: &Arc<TableSchema>| {
            let mut plan = Plan::of(vec![PlannedTable::new(table.clone())]);
            transform.plan(&mut plan).ok().and_then(|()| plan.tables.pop())
        };
        for (meta, cascade) in batch.cascades() {
            for table in [meta.schema()].into_iter().chain(cascade.key().map(|key| &key.parent)) {
                let address = Arc::as_ptr(table).addr();
                self.plans.entry(address).or_insert_with(|| (table.clone(), plan(table)));
            }
        }
        let removal = |(meta, removed): (Meta<'_>, _)| plan(meta.schema())?.removal(removed);
        self.removals = batch.removals().filter_map(removal).collect();
    }

    fn of(&self, table: &Arc<TableSchema>) -> Option<&PlannedTable> {
        self.plans.get(&Arc::as_ptr(table).addr())?.1.as_ref()
    }

    /// Takes the transform's output.
    pub(super) fn rewrite(&self, mut batch: Batch) -> Result<Batch> {
        batch.set_removed_rows(|table| {
            self.removals.iter().find(|(it, _)| it.has_name_of(table)).map(|(_, it)| it.clone())
        });
        let is_untouched = |table| self.of(table).is_some_and(PlannedTable::is_untouched);
        if batch.cascades().all(|(meta, cascade)| {
            is_untouched(meta.schema()) && cascade.key().is_none_or(|key| is_untouched(&key.parent))
        }) {
            return Ok(batch);
        }
        let mut builder = BatchBuilder::new();
        for event in batch.events() {
            match event {
                Event::Cascade(meta, cascade) => self.add(meta, cascade, &mut builder)?,
                other => builder.copy(other)?,
            }
        }
        Ok(builder.finish())
    }

    fn add(&self, meta: Meta<'_>, cascade: Cascade<'_>, builder: &mut BatchBuilder) -> Result<()> {
        builder.join(meta.transaction())?;
        let Some(child) = self.of(meta.schema()) else {
            return builder.inexact_cascade(meta.schema(), meta.place());
        };
        let Some(key) = self.key(child, cascade) else {
            return builder.inexact_cascade(&child.schema, meta.place());
        };
        builder.cascade(&child.schema, &Arc::new(key), meta.place(), |row| {
            for image in cascade.before().into_iter().chain(cascade.after()) {
                for origin in &child.origins {
                    row.push(origin.and_then(|origin| image.at(origin)).unwrap_or(Value::Absent));
                }
            }
            Ok(())
        })?;
        builder.keep_order_of(cascade);
        Ok(())
    }

    /// The key in the output's terms, if a copy of the output can follow it.
    fn key(&self, child: &PlannedTable, cascade: Cascade<'_>) -> Option<ForeignKey> {
        let key = cascade.key().filter(|_| !child.rewrites_rows())?;
        let parent = self.of(&key.parent)?;
        let places = |(own, referenced): &(usize, usize)| {
            child.only_place_of(*own).zip(parent.only_place_of(*referenced))
        };
        let columns = key.columns.iter().map(places).collect::<Option<_>>()?;
        Some(ForeignKey { parent: parent.schema.clone(), columns, ..**key })
    }
}

impl PlannedTable {
    fn is_untouched(&self) -> bool {
        self.recipe.is_empty() && Arc::ptr_eq(&self.source, &self.schema)
    }

    /// The same rows in the output's terms, if their column is delivered as it is.
    fn removal(&self, removed: &RemovedRows) -> Option<(Arc<TableSchema>, RemovedRows)> {
        let column = self.source.columns().iter().position(|it| it.name() == removed.column)?;
        let place = self.only_place_of(column).filter(|_| !self.rewrites_rows())?;
        let column = self.schema.columns()[place].name().into();
        Some((self.schema.clone(), RemovedRows { column, ..removed.clone() }))
    }

    /// Each mask has one recipe, so any further one chooses rows or alters values.
    fn rewrites_rows(&self) -> bool {
        self.recipe.len() > self.masked.len()
    }

    /// Where the source's column is delivered, if that is once and as it is.
    fn only_place_of(&self, column: usize) -> Option<usize> {
        let mut places = (0..self.origins.len()).filter(|at| self.origins[*at] == Some(column));
        places.next().filter(|_| places.next().is_none() && !self.masked.contains(&column))
    }
}
