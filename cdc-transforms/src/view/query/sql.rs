//! The queries that keep a view. A key or a row is given as one literal for each column.

use cdc_core::{DataType, TableSchema, source::Dialect};

use super::{Field, Join, Query};
use crate::view::parse::Term;

fn quoted(name: &str, dialect: Dialect) -> String {
    let quote = if dialect == Dialect::MySql { "`" } else { "\"" };
    format!("{quote}{}{quote}", name.replace(quote, &quote.repeat(2)))
}

pub(in crate::view) fn literal(text: &str, dialect: Dialect) -> String {
    let text = if dialect == Dialect::MySql { text.replace('\\', r"\\") } else { text.into() };
    format!("'{}'", text.replace('\'', "''"))
}

pub(in crate::view) fn sql_name(table: &TableSchema, dialect: Dialect) -> String {
    [table.namespace(), table.name()].map(|it| quoted(it, dialect)).join(".")
}

fn list(items: impl IntoIterator<Item = String>, separator: &str) -> String {
    items.into_iter().collect::<Vec<_>>().join(separator)
}

fn is_among(expression: &str, rows: &[Vec<String>]) -> String {
    format!("{expression} IN ({})", rows.concat().join(", "))
}

impl Query {
    fn name(&self, field: Field) -> String {
        let names = [&*self.joins[field.join].alias, self.column(field).name()];
        names.map(|name| quoted(name, self.dialect)).join(".")
    }

    fn key(&self) -> impl Iterator<Item = Field> {
        self.joins[0].table.key().iter().map(|column| Field { join: 0, column: *column })
    }

    fn from(&self, joins: impl Iterator<Item = usize>) -> String {
        let each = joins.map(|index| {
            let Join { table, alias, is_left, on, .. } = &self.joins[index];
            let (name, alias) = (sql_name(table, self.dialect), quoted(alias, self.dialect));
            let on = list(on.iter().map(|term| term.render(|it| self.name(*it))), " AND ");
            match (index, is_left) {
                (0, _) => format!("FROM {name} {alias}"),
                (_, true) => format!("LEFT JOIN {name} {alias} ON {on}"),
                (_, false) => format!("JOIN {name} {alias} ON {on}"),
            }
        });
        list(each, " ")
    }

    /// The outputs and then each join's identity, where the view's WHERE and this both hold.
    pub(in crate::view) fn rows(&self, condition: &str) -> String {
        let outputs = self.outputs.iter().map(|(_, it)| it.render(|field| self.name(*field)));
        let identities = self.joins.iter().enumerate().flat_map(|(join, it)| {
            it.identity.iter().map(move |column| self.name(Field { join, column: *column }))
        });
        let filter =
            self.filter.as_ref().map_or("TRUE".into(), |it| it.render(|it| self.name(*it)));
        let (columns, from) =
            (list(outputs.chain(identities), ", "), self.from(0..self.joins.len()));
        format!("SELECT {columns} {from} WHERE ({filter}) AND ({condition})")
    }

    pub(in crate::view) fn has_key_among(&self, keys: &[Vec<String>]) -> String {
        let names: Vec<_> = self.key().map(|field| self.name(field)).collect();
        let is = |key: &Vec<String>| {
            list(names.iter().zip(key).map(|(name, it)| format!("{name} = {it}")), " AND ")
        };
        match &names[..] {
            [only] => is_among(only, keys),
            _ => list(keys.iter().map(is), " OR "),
        }
    }

    /// A SELECT's end, for the keys that these rows of a join belong to. Each row has the join's
    /// linked columns.
    pub(in crate::view) fn lookup(&self, join: usize, rows: &[Vec<String>]) -> String {
        let Join { links, linked, .. } = &self.joins[join];
        let meets = |row: &Vec<String>| {
            let fill = |field: &Field| match linked.binary_search(&field.column) {
                Ok(index) if field.join == join => format!("({})", row[index]),
                _ => self.name(*field),
            };
            list(links.iter().map(|term| term.render(fill)), " AND ")
        };
        let only = match (&links[..], &linked[..]) {
            // Postgres finds one type for all of an IN, by other rules than for `=`.
            ([term], [column]) => {
                let own = Field { join, column: *column };
                let is_padded = self.column(own).source_type().starts_with("character(");
                term.other_side(own).filter(|_| !is_padded)
            }
            _ => None,
        };
        let condition = match only {
            Some(other) => is_among(&format!("({})", other.render(|it| self.name(*it))), rows),
            None => list(rows.iter().map(meets), " OR "),
        };
        let earlier = links.iter().flat_map(Term::holes).map(|it| it.join).filter(|it| *it != join);
        let from = self.from(self.leading_to(earlier).into_iter());
        format!("{} {from} WHERE ({condition})", list(self.key().map(|it| self.name(it)), ", "))
    }

    /// Two values for each of the fields, as in `Query::collations`. On Postgres a collation that is not
    /// the default always wins.
    pub(super) fn collations_of(&self, fields: &[Field]) -> String {
        let each = fields.iter().map(|own| {
            let (name, Join { table, on, .. }) = (self.name(*own), &self.joins[own.join]);
            if self.dialect == Dialect::MySql {
                let others = on.iter().filter_map(|term| term.other_side(*own)).take(1);
                let others = others.map(|other| format!(", {}", other.render(|it| self.name(*it))));
                return format!("COLLATION({name}), COLLATION(CONCAT({name}{}))", list(others, ""));
            }
            let [table, column] = [&sql_name(table, self.dialect), self.column(*own).name()]
                .map(|it| literal(it, self.dialect));
            let sql = format!(
                "(SELECT attcollation::regcollation::text FROM pg_catalog.pg_attribute \
                 WHERE attrelid = {table}::regclass AND attname = {column})"
            );
            format!("{sql}, {sql}")
        });
        let empty = self.joins.iter().map(|Join { table, alias, .. }| {
            format!(
                "LEFT JOIN {} {} ON FALSE",
                sql_name(table, self.dialect),
                quoted(alias, self.dialect)
            )
        });
        format!(
            "SELECT {} FROM (SELECT 1) cdc_one_row {}",
            list(each.chain(["1".into()]), ", "),
            list(empty, " ")
        )
    }

    /// What precedes a lookup. For each page MySQL would sort all of the keys that are left, unless it
    /// is told to go through the first table.
    pub(in crate::view) fn select(&self, has_many_pages: bool) -> &str {
        match has_many_pages && self.dialect == Dialect::MySql {
            true => "SELECT DISTINCT STRAIGHT_JOIN",
            false => "SELECT DISTINCT",
        }
    }

    /// What follows a lookup, for its keys in order from the first or from after this one.
    pub(in crate::view) fn in_order(&self, after: Option<&[String]>) -> String {
        // MySQL sorts these by their numbers, and compares them by their labels.
        let sortable = |field: Field| match (self.dialect, self.column(field).data_type()) {
            (Dialect::MySql, DataType::Enum(_) | DataType::Set(_)) => {
                format!("CONCAT({})", self.name(field))
            }
            _ => self.name(field),
        };
        let names: Vec<_> = self.key().map(sortable).collect();
        let bounds = names.iter().zip(after.unwrap_or_default()).rev();
        let beyond = bounds.fold(None, |inner, (name, value)| match inner {
            Some(inner) => Some(format!("{name} >= {value} AND ({name} > {value} OR {inner})")),
            None => Some(format!("{name} > {value}")),
        });
        format!("AND {} ORDER BY {}", beyond.as_deref().unwrap_or("TRUE"), names.join(", "))
    }
}
