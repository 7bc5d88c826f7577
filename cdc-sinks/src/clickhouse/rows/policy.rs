//! What is done about a value that does not fit its column.

use std::fmt;

use cdc_core::{Error, Result, TableSchema, Value, Warnings};

use crate::clickhouse::{
    UnfitValues,
    values::{Fit, Type},
};

pub(crate) struct UnfitPolicy {
    unfit_values: UnfitValues,
    warnings: Warnings,
}

impl UnfitPolicy {
    pub(crate) fn new(unfit_values: UnfitValues, warnings: Warnings) -> Self {
        Self { unfit_values, warnings }
    }

    pub(crate) fn keeps(&self) -> bool {
        self.unfit_values == UnfitValues::Keep
    }

    pub(crate) fn replaces(&self) -> bool {
        !matches!(self.unfit_values, UnfitValues::Keep | UnfitValues::Stop)
    }

    #[inline]
    pub(crate) fn prefers_null(&self) -> bool {
        matches!(self.unfit_values, UnfitValues::Keep | UnfitValues::Null)
    }

    /// Counts or refuses a value that was not written exactly. `row` says where it is.
    #[cold]
    pub(crate) fn judge(
        &self,
        fit: Fit,
        (table, index): (&TableSchema, usize),
        data_type: &Type,
        value: Value<'_>,
        row: fmt::Arguments<'_>,
    ) -> Result<()> {
        let (name, column) = (table.full_name(), table.columns()[index].name());
        let problem = fmt::from_fn(|f| {
            let (value, row) = (value.to_string(), row.to_string());
            write!(f, "{name}, column {column}, {row:.200}: {data_type} cannot hold {value:.200}")
        });
        let as_text = "give the column the type String in the overrides, which holds any value";
        let error = |hint: &str| Error::fatal(problem.to_string()).with_hint(hint);
        let (warning, outcome) = match (fit, self.unfit_values) {
            (Fit::Exact, _) => return Ok(()),
            (Fit::NullArray, _) => ("clickhouse_null_array", "an empty array"),
            (Fit::Replaced, UnfitValues::Stop) if !table.key().contains(&index) => {
                return Err(error(&format!("set unfit_values to \"keep\", or {as_text}")));
            }
            (_, UnfitValues::Stop) => return Err(error(as_text)),
            _ if fit == Fit::WrongKind || table.key().contains(&index) => {
                return Err(error(as_text).into_refusal());
            }
            (_, UnfitValues::Keep) => ("clickhouse_unfit_value", "kept in a column beside it"),
            _ => ("clickhouse_unfit_value", "replaced"),
        };
        self.warnings.raise(warning, format_args!("{problem}, so it is {outcome}"));
        Ok(())
    }
}
