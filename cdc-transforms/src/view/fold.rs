//! Makes the rows that an answer has for one key into one row.

use std::cmp::Ordering;

use cdc_core::{Error, Result, Row, RowWriter, Value};
use cdc_formats::Native;

use super::{
    layout::{Layout, Part},
    values::{fits, order, order_all},
};

pub(super) fn cells<'a>(
    row: Row<'a>,
    indexes: impl IntoIterator<Item = usize>,
) -> impl Iterator<Item = Value<'a>> {
    indexes.into_iter().map(move |index| row.at(index).unwrap_or(Value::Absent))
}

impl Part {
    fn values<'a>(&self, row: Row<'a>) -> impl Iterator<Item = Value<'a>> {
        cells(row, self.outputs.iter().copied())
    }

    fn order(&self, left: &Row<'_>, right: &Row<'_>) -> Ordering {
        let identity = |row| cells(row, self.branches.iter().cloned().flatten());
        order_all(identity(*left), identity(*right))
    }

    /// A left join that finds nothing gives a row of NULLs, which stands for no element.
    fn is_in(&self, row: Row<'_>) -> bool {
        let is_there = |value| value != Value::Null;
        self.branches.iter().all(|branch| cells(row, branch.clone()).any(is_there))
            || cells(row, self.varying.iter().copied()).any(is_there)
    }
}

impl Layout {
    pub(super) fn write(&self, rows: &mut [Row<'_>], out: &mut RowWriter<'_>) -> Result<()> {
        for part in &self.parts {
            // Other branches multiply the rows, so an element is in several.
            rows.sort_by(|left, right| part.order(left, right));
            let groups = || rows.chunk_by(|left, right| part.order(left, right).is_eq());
            groups().try_for_each(|group| self.check(part, group))?;
            let elements = groups().map(|group| group[0]).filter(|row| part.is_in(*row));
            let values = elements.clone().flat_map(|row| part.values(row));
            match (part.is_nest, part.branches.is_empty()) {
                (true, is_one) => out.push(Value::Json(&self.objects(part, elements, is_one)?)),
                (false, true) => values.for_each(|value| out.push(value)),
                (false, false) => out.array(1, |out| values.for_each(|value| out.push(value))),
            }
        }
        Ok(())
    }

    fn check(&self, part: &Part, group: &[Row<'_>]) -> Result<()> {
        for (index, value) in part.outputs.iter().zip(part.values(group[0])) {
            let column = &self.outputs[*index];
            if !fits(value, column.data_type()) {
                let (name, kind) = (column.name(), column.source_type());
                return Err(Error::fatal(format!("{name} is no longer of the type {kind}")));
            }
            if group[1..].iter().flat_map(|row| row.at(*index)).any(|it| order(it, value).is_ne()) {
                return Err(Error::fatal(format!(
                    "{} has several values where the tables' unique keys allowed only one",
                    column.name()
                ))
                .with_hint("join columns of one type, and call no function that returns rows"));
            }
        }
        Ok(())
    }

    fn objects<'a>(
        &self,
        part: &Part,
        rows: impl Iterator<Item = Row<'a>>,
        is_one: bool,
    ) -> Result<String> {
        let mut objects = Vec::new();
        for row in rows {
            objects.extend((!objects.is_empty()).then_some(b','));
            for (turn, (index, value)) in part.outputs.iter().zip(part.values(row)).enumerate() {
                objects.push(if turn == 0 { b'{' } else { b',' });
                Native::write_value(Value::Text(self.outputs[*index].name()), &mut objects)?;
                objects.push(b':');
                Native::write_value(value, &mut objects)?;
            }
            objects.push(b'}');
        }
        let objects = String::from_utf8(objects).map_err(Error::fatal)?;
        Ok(if is_one { objects } else { format!("[{objects}]") })
    }
}
