//! Finds the columns that the SELECT names.

use std::{collections::BTreeSet, sync::Arc};

use cdc_core::{Error, Result, TableSchema, source::Dialect};

use super::{Field, Join, Query};
use crate::view::{
    fragment::{Fragment, Path},
    parse::{Item, ParsedSelect, Table, Term},
};

/// The tables that an expression can name.
struct NameScope<'a> {
    dialect: Dialect,
    written: &'a [Table],
    tables: &'a [Arc<TableSchema>],
}

impl NameScope<'_> {
    fn is(&self, name: &str, other: &str) -> bool {
        name == other
            || (self.dialect == Dialect::MySql && name.to_lowercase() == other.to_lowercase())
    }

    fn first(&self, count: usize) -> Self {
        Self {
            dialect: self.dialect,
            written: &self.written[..count],
            tables: &self.tables[..count],
        }
    }

    fn join(&self, path: &[String]) -> Result<usize> {
        let (namespace, alias) = (path.len().checked_sub(2).map(|it| &path[it]), path.last());
        let all = || self.written.iter().zip(self.tables);
        let exact = all().position(|(it, _)| Some(&it.alias) == alias);
        let found = exact.or_else(|| {
            all().position(|(it, _)| alias.is_some_and(|alias| self.is(&it.alias, alias)))
        });
        let found =
            found.filter(|at| namespace.is_none_or(|it| self.is(it, self.tables[*at].namespace())));
        found.ok_or_else(|| {
            Error::fatal(format!("no table is called {} there", path.join(".")))
                .with_hint("use a table's alias if it has one, and in an ON only tables that are joined by then")
        })
    }

    /// Without those that USING makes one with an earlier table's.
    fn fields(&self, only: Option<usize>) -> impl Iterator<Item = (&str, Field)> {
        let joins = (0..self.tables.len()).filter(move |join| only.is_none_or(|it| it == *join));
        joins.flat_map(move |join| {
            let columns = self.tables[join].columns().iter().enumerate();
            let fields = columns.map(move |(column, it)| (it.name(), Field { join, column }));
            let using = &self.written[join].using;
            fields.filter(move |(name, _)| {
                only.is_some() || !using.iter().any(|it| self.is(it, name))
            })
        })
    }

    fn field(&self, path: &Path) -> Result<Field> {
        let (wanted, table) =
            path.split_last().ok_or_else(|| Error::fatal("a column has no name"))?;
        let only = (!table.is_empty()).then(|| self.join(table)).transpose()?;
        let mut found = self.fields(only).filter(|(name, _)| self.is(name, wanted));
        match (found.next(), found.next()) {
            (Some((_, field)), None) => Ok(field),
            (Some(_), Some(_)) => {
                Err(Error::fatal(format!("several of its tables have a column {wanted}"))
                    .with_hint("put the table's alias before it"))
            }
            (None, _) => Err(Error::fatal(format!(
                "there is no column {} that is captured",
                path.join(".")
            ))
            .with_hint(
                "check its spelling, and edit the query if the column was renamed or dropped",
            )),
        }
    }

    fn bind(&self, fragment: &Fragment<Path>) -> Result<Fragment<Field>> {
        fragment.bind(|path| self.field(path))
    }

    fn last_join(&self) -> Result<Join> {
        let index = self.tables.len() - 1;
        let Table { alias, is_left, on, using, .. } = &self.written[index];
        let written = on.iter().map(|term| match term {
            Term::Equal([left, right]) => Ok(Term::Equal([self.bind(left)?, self.bind(right)?])),
            Term::Other(whole) => self.bind(whole).map(Term::Other),
        });
        let shared = using.iter().map(|name| {
            let own = self.field(&vec![alias.clone(), name.clone()])?;
            Ok(Term::Equal(
                [own, self.first(index).field(&vec![name.clone()])?].map(Fragment::column),
            ))
        });
        let on: Vec<_> = written.chain(shared).collect::<Result<_>>()?;
        let is_link = |term: &&Term<Field>| {
            term.holes().any(|it| it.join == index) && term.holes().any(|it| it.join < index)
        };
        let links: Vec<_> = on.iter().filter(is_link).cloned().collect();
        if index > 0 && links.is_empty() {
            return Err(Error::fatal(format!(
                "the ON of {alias} does not compare it with an earlier table"
            ))
            .with_hint("move that condition from WHERE to ON"));
        }
        let own = links.iter().flat_map(Term::holes).filter(|it| it.join == index);
        let linked = Vec::from_iter(own.map(|it| it.column).collect::<BTreeSet<_>>());
        let (table, alias) = (self.tables[index].clone(), alias.clone());
        Ok(Join { table, alias, is_left: *is_left, on, links, linked, identity: Vec::new() })
    }
}

impl Query {
    /// `tables` are the server's for those of `parsed`.
    pub(in crate::view) fn new(parsed: &ParsedSelect, tables: &[Arc<TableSchema>]) -> Result<Self> {
        let scope = NameScope { dialect: parsed.dialect, written: &parsed.tables, tables };
        let joins = (1..=tables.len()).map(|count| scope.first(count).last_join());
        let joins = joins.collect::<Result<_>>()?;
        let mut outputs = Vec::new();
        for item in &parsed.items {
            match item {
                Item::Named(name, fragment) => outputs.push((name.clone(), scope.bind(fragment)?)),
                Item::All(table) => {
                    let fields = scope.fields(table.as_ref().map(|it| scope.join(it)).transpose()?);
                    outputs
                        .extend(fields.map(|(name, field)| (name.into(), Fragment::column(field))));
                }
            }
        }
        let filter = parsed.filter.as_ref().map(|it| scope.bind(it)).transpose()?;
        Ok(Self { dialect: parsed.dialect, joins, outputs, filter, collations: Default::default() })
    }
}
