//! All that stands between the source's tables and one sink.

use std::{collections::HashMap, sync::Arc};

use super::{
    Transform,
    chain::Chain,
    plan::{Plan, PlannedTable},
    sink_filter::SinkFilter,
};
use crate::{
    error::{Error, Result},
    model::{Batch, Column, Downstream, TableFilter, TableName, TableSchema},
    view::OpenedViews,
};

/// One sink's own filter and transforms, which come after the pipeline's.
pub(crate) struct RouteChain {
    sink: String,
    filter: Option<SinkFilter>,
    chain: Chain,
}

impl RouteChain {
    pub(crate) fn new(
        sink: &str,
        filter: Option<TableFilter>,
        transforms: Vec<Box<dyn Transform>>,
    ) -> Self {
        Self {
            sink: sink.into(),
            filter: filter.map(SinkFilter::new),
            chain: Chain::new(transforms, Some(sink)),
        }
    }

    pub(crate) fn sink(&self) -> &str {
        &self.sink
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.filter.is_none() && self.chain.is_empty()
    }

    pub(crate) async fn apply(&mut self, mut batch: Batch, end: &mut dyn Downstream) -> Result<()> {
        if let Some(filter) = &mut self.filter {
            batch = filter.apply(batch)?;
        }
        self.chain.apply(batch, end).await
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Planner<'a> {
    pub(crate) views: &'a OpenedViews,
    pub(crate) pipeline: &'a Chain,
    /// There is none for the sinks that share the pipeline's output.
    pub(crate) route: Option<&'a RouteChain>,
}

impl<'a> Planner<'a> {
    pub(crate) fn sink(&self) -> Option<&'a str> {
        self.route.map(RouteChain::sink)
    }

    pub(crate) fn may_leave_tables_out(&self) -> bool {
        !self.pipeline.is_empty() || self.route.is_some_and(|route| !route.is_empty())
    }

    pub(crate) fn plan(&self, tables: Vec<Arc<TableSchema>>) -> Result<Plan> {
        let planned = |table: Arc<TableSchema>| match self.views.named(&table) {
            Some(view) => PlannedTable::of_view(table, &view.recipe),
            None => PlannedTable::new(table),
        };
        let mut plan = Plan::of(tables.into_iter().map(planned).collect());
        plan.hidden = self.views.hidden.iter().cloned().collect();
        plan.hidden.sort();
        self.pipeline.plan(&mut plan)?;
        if let Some(RouteChain { sink, filter, chain }) = self.route {
            filter.iter().for_each(|filter| filter.plan(&mut plan, sink));
            let shared = plan.unmatched.len();
            chain.plan(&mut plan)?;
            for problem in plan.unmatched.iter_mut().skip(shared) {
                *problem = format!("sink {sink}: {problem}");
            }
        }
        if plan.tables.is_empty() && plan.excluded.is_empty() {
            plan.unmatched.clear();
        }
        refuse_shared_names(&plan).map(|()| plan)
    }

    /// The same, for tables that are about to be delivered.
    pub(crate) fn deliverable(&self, tables: Vec<Arc<TableSchema>>) -> Result<Plan> {
        let plan = self.plan(tables)?;
        plan.tables.iter().try_for_each(|it| refuse_placeholders(&it.source, &it.schema))?;
        Ok(plan)
    }
}

fn refuse_shared_names(plan: &Plan) -> Result<()> {
    let mut names = HashMap::new();
    for PlannedTable { source, schema, .. } in &plan.tables {
        if let Some(other) = names.insert(TableName::of(schema), source.full_name()) {
            return Err(Error::fatal(format!(
                "{other} and {} would both be delivered as {}",
                source.full_name(),
                schema.full_name()
            ))
            .with_hint("keep their names apart, or a truncate of one would empty both"));
        }
    }
    Ok(())
}

/// Fails if the sinks would get a column that the account may not read.
pub(crate) fn refuse_placeholders(source: &TableSchema, delivered: &TableSchema) -> Result<()> {
    if !delivered.columns().iter().any(Column::is_placeholder) {
        return Ok(());
    }
    let name = source.full_name();
    let fix = "or leave each of them out with keep_columns or drop_columns";
    Err(Error::fatal(format!("the account may not read some columns of {name}"))
        .with_hint(format!("GRANT SELECT ON {name} to the account, {fix}")))
}
