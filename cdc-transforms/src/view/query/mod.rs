//! The SELECT in terms of the server's tables, and the SQL that is made from it.

mod links;
mod names;
mod sql;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use cdc_core::{Column, TableSchema, source::Dialect};

pub(super) use self::sql::{literal, sql_name};
use super::{fragment::Fragment, parse::Term};

/// A column of one of the joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Field {
    pub(super) join: usize,
    pub(super) column: usize,
}

pub(super) struct Query {
    pub(super) dialect: Dialect,
    /// The first has no ON, and has the view's key.
    pub(super) joins: Vec<Join>,
    pub(super) outputs: Vec<(String, Fragment<Field>)>,
    filter: Option<Fragment<Field>>,
    /// For each text column that it uses, its own and the one that its ON compares it in.
    collations: BTreeMap<Field, [String; 2]>,
}

pub(super) struct Join {
    pub(super) table: Arc<TableSchema>,
    pub(super) alias: String,
    is_left: bool,
    on: Vec<Term<Field>>,
    /// The terms that compare it with an earlier table. Without the rest, a lookup only finds more.
    links: Vec<Term<Field>>,
    /// Its own columns in those, in order.
    pub(super) linked: Vec<usize>,
    /// If it can have several rows for one of the tables before it, the columns that tell them
    /// apart. They are selected after the outputs.
    pub(super) identity: Vec<usize>,
}

impl Query {
    pub(super) fn column(&self, Field { join, column }: Field) -> &Column {
        &self.joins[join].table.columns()[column]
    }

    /// It changes when the rows would.
    pub(super) fn fingerprint(&self) -> String {
        format!("{} {:?}", self.rows("TRUE"), Vec::from_iter(self.collations.values()))
    }

    /// The columns of one join on which the view depends.
    pub(super) fn used(&self, join: usize) -> BTreeSet<usize> {
        let fragments = self.outputs.iter().map(|(_, it)| it).chain(&self.filter);
        let terms = self.joins.iter().flat_map(|it| &it.on).flat_map(Term::holes);
        let fields = fragments.flat_map(|it| &it.holes).chain(terms).filter(|it| it.join == join);
        fields.map(|it| it.column).chain(self.joins[join].table.key().iter().copied()).collect()
    }

    /// These joins, and those that their ONs need.
    pub(super) fn leading_to(&self, joins: impl Iterator<Item = usize>) -> BTreeSet<usize> {
        let mut needed: BTreeSet<_> = joins.collect();
        for (index, join) in self.joins.iter().enumerate().rev() {
            if needed.contains(&index) {
                needed.extend(join.on.iter().flat_map(Term::holes).map(|field| field.join));
            }
        }
        needed
    }

    /// Whether a join's ON has this equality.
    pub(super) fn equates(&self, own: Field, other: Field) -> bool {
        self.joins[own.join].equals(own).any(|it| it.as_column() == Some(&other))
    }

    /// Takes the sets of columns that are unique in each join's table.
    pub(super) fn find_branches(&mut self, unique: &[Vec<Vec<usize>>]) {
        for (index, unique) in unique.iter().enumerate().skip(1) {
            let (join, used) = (&self.joins[index], self.used(index));
            let is_fixed = |column: &usize| self.is_fixed(Field { join: index, column: *column });
            if !unique.iter().any(|columns| columns.iter().all(is_fixed)) {
                let key = join.table.key();
                self.joins[index].identity =
                    if key.is_empty() { Vec::from_iter(used) } else { key.into() };
            }
        }
    }
}

impl Join {
    /// What its ON says that one of its columns is, in terms of earlier tables.
    fn equals(&self, own: Field) -> impl Iterator<Item = &Fragment<Field>> {
        self.on.iter().filter_map(move |term| term.other_side(own))
    }
}

impl Term<Field> {
    fn other_side(&self, own: Field) -> Option<&Fragment<Field>> {
        let Self::Equal([left, right]) = self else { return None };
        let sides = [(left, right), (right, left)].into_iter();
        let mut others = sides.filter(|(side, _)| side.as_column() == Some(&own)).map(|(_, it)| it);
        others.find(|other| other.holes.iter().all(|field| field.join != own.join))
    }
}
