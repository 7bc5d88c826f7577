//! The view's columns, and where the query's answer has their values.

use std::{ops::Range, sync::Arc};

use cdc_core::{Column, DataType, Error, Result, TableSchema, source::Dialect};

use super::{
    JoinView,
    fragment::Fragment,
    query::{Field, Query},
    values::is_alike,
};

pub(super) struct Layout {
    pub(super) schema: Arc<TableSchema>,
    /// One for each of its columns.
    pub(super) parts: Vec<Part>,
    /// The query's outputs. An answer has them first.
    pub(super) outputs: Vec<Column>,
    /// The outputs that have the first table's key, in that key's order.
    pub(super) key: Vec<usize>,
}

pub(super) struct Part {
    pub(super) outputs: Vec<usize>,
    /// Those of them that can have several values.
    pub(super) varying: Vec<usize>,
    pub(super) is_nest: bool,
    /// Where an answer has the identities of the joins that give it several values.
    pub(super) branches: Vec<Range<usize>>,
}

impl Layout {
    /// `described` are the columns of an answer.
    pub(super) fn new(view: &JoinView, query: &Query, described: &[Column]) -> Result<Self> {
        let output = |((name, fragment), described): (&(String, Fragment<Field>), &Column)| {
            // A table says more of a column, such as the labels of an enum.
            let own = fragment.as_column().map(|field| query.column(*field));
            let best = own
                .filter(|it| is_alike(it.data_type(), described.data_type()))
                .unwrap_or(described);
            Column::new(name, best.data_type().clone(), best.source_type())
        };
        let outputs: Vec<_> = query.outputs.iter().zip(described).map(output).collect();
        refuse_twins(&outputs)?;
        refuse_computed_bits(query, &outputs)?;
        let find = |names: &[String]| {
            names.iter().map(|name| find(&outputs, name)).collect::<Result<Vec<_>>>()
        };
        let given_key = find(&view.key).map_err(|error| error.context("its key"))?;
        let key = key(query, &given_key)?;
        let mut nests = Vec::new();
        for (name, members) in &view.nests {
            let members =
                find(members).map_err(|error| error.context(format_args!("the nest {name}")))?;
            let is_taken =
                |(turn, it): (usize, &usize)| key.contains(it) || members[..turn].contains(it);
            if members.is_empty() || members.iter().enumerate().any(is_taken) {
                return Err(Error::fatal(format!(
                    "the nest {name} is empty, repeats a column or has the key"
                ))
                .with_hint("to have the key there too, select it again under another name"));
            }
            nests.push((name, members));
        }

        let (mut columns, mut parts) = (Vec::new(), Vec::new());
        for (index, output) in outputs.iter().enumerate() {
            for (name, members) in nests.iter().filter(|(_, members)| members[0] == index) {
                columns.push(nest(name, members.iter().map(|member| &outputs[*member])));
                parts.push(Part::new(query, members.clone(), true));
            }
            if nests.iter().all(|(_, members)| !members.contains(&index)) {
                let part = Part::new(query, vec![index], false);
                let column =
                    if part.branches.is_empty() { output.clone() } else { array_of(output) };
                columns.push(column.with_nullable(!key.contains(&index)));
                parts.push(part);
            }
        }
        refuse_twins(&columns)?;
        let place = |output: &usize| parts.iter().position(|part| part.outputs == [*output]);
        let own_key = given_key.iter().filter_map(place).collect();
        let schema = TableSchema::new(&view.namespace, &view.name, columns, own_key)?;
        Ok(Self { schema, parts, outputs, key })
    }
}

impl Part {
    fn new(query: &Query, outputs: Vec<usize>, is_nest: bool) -> Self {
        let identity = |join: usize| {
            let earlier: usize = query.joins[..join].iter().map(|it| it.identity.len()).sum();
            let start = query.outputs.len() + earlier;
            start..start + query.joins[join].identity.len()
        };
        let branches = |outputs: &[usize]| -> Vec<_> {
            let fields = outputs.iter().flat_map(|index| &query.outputs[*index].1.holes);
            let all = query.leading_to(fields.map(|field| field.join)).into_iter().map(identity);
            all.filter(|range| !range.is_empty()).collect()
        };
        let varying = outputs.iter().copied().filter(|it| !branches(&[*it]).is_empty()).collect();
        Self { branches: branches(&outputs), varying, outputs, is_nest }
    }
}

/// Its source type tells a sink that it is not JSON of any shape, and what it has.
fn nest<'a>(name: &str, members: impl Iterator<Item = &'a Column>) -> Column {
    let types: serde_json::Value =
        members.map(|it| (it.name(), it.data_type().to_string())).collect();
    Column::new(name, DataType::Json, format!("nested {types}"))
}

/// An array's type covers arrays of arrays.
fn array_of(column: &Column) -> Column {
    let data_type = match column.data_type().clone() {
        array @ DataType::Array(_) => array,
        element => DataType::Array(element.into()),
    };
    Column::new(column.name(), data_type, format!("{}[]", column.source_type()))
}

fn refuse_twins(columns: &[Column]) -> Result<()> {
    let is_twin = |(index, column): &(usize, &Column)| {
        columns[..*index].iter().any(|it| it.name() == column.name())
    };
    match columns.iter().enumerate().find(is_twin) {
        Some((_, twin)) => Err(Error::fatal(format!("it has two columns called {}", twin.name()))
            .with_hint("give one another name, with AS")),
        None => Ok(()),
    }
}

/// The server sends some of them as their digits, and says that they are bits.
fn refuse_computed_bits(query: &Query, outputs: &[Column]) -> Result<()> {
    let computed =
        outputs.iter().zip(&query.outputs).filter(|(_, (_, it))| it.as_column().is_none());
    let mut bits =
        computed.map(|(it, _)| it).filter(|it| matches!(it.data_type(), DataType::Bits(_)));
    match bits.next().filter(|_| query.dialect == Dialect::MySql) {
        Some(column) => {
            Err(Error::fatal(format!("{} is an expression of the type BIT", column.name()))
                .with_hint("add + 0 to make it a number"))
        }
        None => Ok(()),
    }
}

/// Postgres puts a name that is not quoted in lower case.
fn find(outputs: &[Column], name: &str) -> Result<usize> {
    let names = || outputs.iter().map(Column::name);
    let found = names()
        .position(|it| it == name)
        .or_else(|| names().position(|it| it.eq_ignore_ascii_case(name)));
    found.ok_or_else(|| {
        Error::fatal(format!("the query selects no {name}"))
            .with_hint(format!("it selects {}", names().collect::<Vec<_>>().join(", ")))
    })
}

/// Only that key is sure to be unique, and to be in the log when a row is deleted.
fn key(query: &Query, given: &[usize]) -> Result<Vec<usize>> {
    let first = &query.joins[0].table;
    let has = |column: &usize| {
        let field = Field { join: 0, column: *column };
        given.iter().copied().find(|index| query.outputs[*index].1.as_column() == Some(&field))
    };
    let found: Option<Vec<_>> = first.key().iter().map(has).collect();
    found.filter(|key| key.len() == given.len() && !key.is_empty()).ok_or_else(|| {
        let names: Vec<_> = first.key().iter().map(|it| first.columns()[*it].name()).collect();
        let key = if names.is_empty() { "it has none".into() } else { names.join(", ") };
        Error::fatal(format!("its key must be that of its first table, {} ({key}), with no expression around it", first.full_name()))
            .with_hint("start the FROM with the table that has one row for each of the view's, and select its key. \
                 On Postgres that is its replica identity")
    })
}
