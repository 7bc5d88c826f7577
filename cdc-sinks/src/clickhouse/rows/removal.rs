//! The condition that finds the rows of a partition that has left the source.

use cdc_core::model::RemovedRows;

use super::RowEncoder;
use crate::clickhouse::sql::identifier;

impl RowEncoder {
    /// There is none unless the column holds the source's values, in their order.
    pub(crate) fn condition_of(&self, rows: &RemovedRows) -> Option<String> {
        let index = self.schema.columns().iter().position(|it| it.name() == rows.column)?;
        let (field, source) = (&self.fields[index], self.schema.columns()[index].data_type());
        let (name, is_keyless) = (identifier(&field.name), self.schema.key().is_empty());
        // Only outside a key can another value stand for one that did not fit.
        if is_keyless && self.policy.replaces() {
            return None;
        }
        let mut terms = vec![if rows.nulls { format!("{name} IS NULL") } else { "false".into() }];
        for (from, to) in &rows.ranges {
            let mut limits = vec![format!("{name} IS NOT NULL")];
            for (operator, limit) in [(">=", from), ("<", to)] {
                let Some(limit) = limit else { continue };
                limits.push(field.data_type.comparison(&name, operator, source, *limit)?);
            }
            terms.push(limits.join(" AND "));
        }
        // Such a tombstone lacks its row's values, so that row may be outside the ranges.
        let is_row = match is_keyless {
            true => format!(" AND {} = 0", identifier(&self.layout.is_deleted)),
            false => String::new(),
        };
        Some(format!("({}){is_row}", terms.join(" OR ")))
    }
}
