//! The steps from one definition of a table to the next.

use cdc_core::{Result, SchemaChange, SchemaStep};

use super::{
    Kind, TableName, constant,
    definition::{Column, ColumnDefault, Definition, Lineage},
};
use crate::values::Encodings;

type Table<'a> = (&'a TableName, &'a Definition);

pub(super) struct Comparison<'a> {
    pub(super) is_strict: bool,
    pub(super) encodings: &'a Encodings,
}

impl Comparison<'_> {
    /// None if nothing that a sink sees differs. An added column's default is what existing rows
    /// hold, so a second change follows where that is only the zero of its type.
    pub(super) fn changes(
        &self,
        (old_name, old): Table<'_>,
        (new_name, new): Table<'_>,
        mut has_unlogged_rows: bool,
    ) -> Result<Vec<SchemaChange>> {
        let (before, after) = (old.schema(old_name)?, new.schema(new_name)?);
        let origins: Vec<_> =
            new.columns.iter().map(|it| old.position(it.former_name()?)).collect();
        let kept = || origins.iter().enumerate().filter_map(|(at, origin)| Some(((*origin)?, at)));

        let dropped = (0..old.columns.len()).filter(|at| !origins.contains(&Some(*at)));
        let mut steps: Vec<_> =
            dropped.map(|at| SchemaStep::DropColumn(old.columns[at].name.clone())).collect();
        steps.extend(SchemaStep::renames(
            kept().map(|(was, at)| (&*old.columns[was].name, &*new.columns[at].name)),
        ));
        for (was, at) in kept() {
            let (was, now) = (&old.columns[was], &new.columns[at]);
            has_unlogged_rows |= !self.keeps_values(was, now);
            let has_constant = |column: &Column| matches!(column.fill, ColumnDefault::Constant(_));
            let has_new_default = was.fill != now.fill && (has_constant(was) || has_constant(now));
            if has_new_default
                || (&was.column_type, was.nullable) != (&now.column_type, now.nullable)
            {
                steps.push(SchemaStep::AlterColumn(now.name.clone()));
            }
        }

        let (mut filled, mut later_steps) = (new.clone(), Vec::new());
        for (column, _) in
            filled.columns.iter_mut().zip(&origins).filter(|(_, origin)| origin.is_none())
        {
            steps.push(SchemaStep::AddColumn(column.name.clone()));
            match (&column.fill, constant::zero(&column.column_type)) {
                (ColumnDefault::Constant(_), _) => {}
                (ColumnDefault::Implicit, _) if column.nullable => {}
                (ColumnDefault::Implicit, Some(zero)) => {
                    column.fill = ColumnDefault::Constant(zero);
                    later_steps.push(SchemaStep::AlterColumn(column.name.clone()));
                }
                _ => has_unlogged_rows = true,
            }
        }
        if steps.is_empty() && before == after && !has_unlogged_rows {
            return Ok(Vec::new());
        }
        let filled = filled.schema(new_name)?;
        let first = SchemaChange::alter(before, filled.clone(), steps)
            .with_unlogged_rows(has_unlogged_rows);
        let second =
            (!later_steps.is_empty()).then(|| SchemaChange::alter(filled, after, later_steps));
        Ok([first].into_iter().chain(second).collect())
    }

    fn keeps_values(&self, was: &Column, now: &Column) -> bool {
        let replaces_nulls = !self.is_strict || now.column_type.kind == Kind::Timestamp;
        let is_computed = match now.fill {
            // Its expression is not tracked.
            ColumnDefault::Generated => now.lineage != Lineage::Same,
            ColumnDefault::AutoIncrement => was.fill != now.fill,
            _ => false,
        };
        !(is_computed || (was.nullable && !now.nullable && replaces_nulls))
            && was.column_type.survives(&now.column_type, self.is_strict, self.encodings)
    }
}
