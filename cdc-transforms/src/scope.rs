//! The tables that a transform acts on.

use cdc_core::{Error, Plan, Result, TableFilter, TableSchema, transform::PlannedTable};

/// A mistake in the patterns is the error of the plan.
pub(crate) struct Scope(Result<TableFilter>);

impl Scope {
    pub(crate) fn all() -> Self {
        Self::of(["*"])
    }

    pub(crate) fn of(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let patterns: Vec<String> = patterns.into_iter().map(|it| it.as_ref().into()).collect();
        Self(match patterns.is_empty() {
            true => Err(Error::fatal("the list of tables is empty")),
            false => TableFilter::new(&patterns, &[]),
        })
    }

    fn filter(&self) -> Result<&TableFilter> {
        self.0.as_ref().map_err(Error::clone)
    }

    pub(crate) fn covers(&self, table: &TableSchema) -> Result<bool> {
        Ok(self.filter()?.matches(table.namespace(), table.name()))
    }

    /// Whether a pattern with no wildcard is for this table.
    pub(crate) fn names(&self, table: &TableSchema) -> bool {
        let mut patterns = self.0.iter().flat_map(TableFilter::included);
        patterns.any(|it| it.exact_parts() == (Some(table.namespace()), Some(table.name())))
    }

    /// Also reports each table or namespace that it names with no wildcard and that is not captured.
    pub(crate) fn tables<'a>(&self, plan: &'a mut Plan) -> Result<Vec<&'a mut PlannedTable>> {
        let filter = self.filter()?;
        for pattern in filter.included() {
            let (Some(namespace), name) = pattern.exact_parts() else { continue };
            let mut tables = plan.tables().iter().map(PlannedTable::schema);
            if !tables
                .any(|it| it.namespace() == namespace && name.is_none_or(|name| it.name() == name))
            {
                plan.report_unmatched(format!(
                    "a transform is for {pattern}, which is not captured"
                ));
            }
        }
        let is_covered =
            |it: &&mut PlannedTable| filter.matches(it.schema().namespace(), it.schema().name());
        Ok(plan.tables().iter_mut().filter(is_covered).collect())
    }

    pub(crate) fn describe(&self) -> String {
        let patterns = self.0.iter().flat_map(TableFilter::included);
        match patterns.map(ToString::to_string).collect::<Vec<_>>().join(", ") {
            all if all == "*" => "any table".into(),
            some => some,
        }
    }
}
