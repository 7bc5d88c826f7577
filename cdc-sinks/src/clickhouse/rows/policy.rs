//! What is done about a value that does not fit its column.

use std::fmt;

use cdc_core::{Error, Result, TableSchema, Value, Warnings};

use crate::clickhouse::{
    UnfitValues,
    values::{Fit, Type},
};

/// A column of a mirror.
pub(crate) struct Field {
    pub(crate) name: String,
    pub(crate) data_type: Type,
}

pub(crate) struct UnfitPolicy {
    unfit_values: UnfitValues,
    pub(super) warnings: Warnings,
}

impl UnfitPolicy {
    pub(crate) fn new(unfit_values: UnfitValues, warnings: Warnings) -> Self {
        Self { unfit_values, warnings }
    }

    #[inline]
    pub(super) fn write(&self, field: &Field, value: Value<'_>, out: &mut Vec<u8>) -> Fit {
        field.data_type.write(value, self.unfit_values == UnfitValues::Null, out)
    }

    /// Counts or refuses a value that was not written exactly. `row` says where it is.
    #[cold]
    pub(super) fn judge(
        &self,
        fit: Fit,
        (table, index): (&TableSchema, usize),
        Field { data_type, .. }: &Field,
        value: Value<'_>,
        row: fmt::Arguments<'_>,
    ) -> Result<()> {
        let (name, column) = (table.full_name(), table.columns()[index].name());
        let problem = fmt::from_fn(|f| {
            let (value, row) = (value.to_string(), row.to_string());
            write!(f, "{name}, column {column}, {row:.200}: {data_type} cannot hold {value:.200}")
        });
        let as_text = "give the column the type String in the overrides, which holds any value";
        let hint = match fit {
            Fit::Exact => return Ok(()),
            Fit::NullArray => {
                let message = format_args!("{problem}, so it is an empty array");
                self.warnings.raise("clickhouse_null_array", message);
                return Ok(());
            }
            Fit::WrongKind => as_text.into(),
            Fit::Replaced if table.key().contains(&index) => as_text.into(),
            Fit::Replaced if self.unfit_values == UnfitValues::Stop => {
                format!("set unfit_values to \"null\" or \"nearest\", or {as_text}")
            }
            Fit::Replaced => {
                let message = format_args!("{problem}, so it is replaced");
                self.warnings.raise("clickhouse_unfit_value", message);
                return Ok(());
            }
        };
        Err(Error::fatal(problem.to_string()).with_hint(hint))
    }

    /// Gives none for a value that does not fit.
    pub(crate) fn exact_as_sql(&self, field: &Field, value: Value<'_>) -> Option<String> {
        let mut bytes = Vec::new();
        let is_exact = matches!(self.write(field, value, &mut bytes), Fit::Exact);
        is_exact.then(|| field.data_type.take_as_sql(&mut &bytes[..]))?
    }

    pub(crate) fn default_as_sql(
        &self,
        table: &TableSchema,
        index: usize,
        field: &Field,
    ) -> Result<Option<String>> {
        let Some(value) = table.columns()[index].default_value() else { return Ok(None) };
        let mut bytes = Vec::new();
        let fit = self.write(field, value, &mut bytes);
        self.judge(fit, (table, index), field, value, format_args!("as its default"))?;
        Ok(field.data_type.take_as_sql(&mut &bytes[..]))
    }
}
