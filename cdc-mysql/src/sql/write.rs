//! Which tables a statement writes, where a session has logged it in place of its rows.

use std::collections::BTreeSet;

use super::{Parser, tokens::Token};
use crate::schema::TableName;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Write {
    /// Empty if the statement is of an unknown kind.
    pub(crate) targets: Vec<Target>,
    /// It creates its target, as `CREATE TABLE … SELECT` does.
    pub(crate) creates: bool,
    /// Every name in the statement, table or not.
    pub(crate) mentioned: BTreeSet<TableName>,
    /// Those that a parenthesis follows, as one follows a function's.
    pub(crate) called: BTreeSet<TableName>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Target {
    pub(crate) table: TableName,
    /// The table is written only if it has this column.
    pub(crate) column: Option<String>,
}

impl From<TableName> for Target {
    fn from(table: TableName) -> Self {
        Self { table, column: None }
    }
}

/// A table in a join.
struct Joined {
    table: TableName,
    /// The word after it, which may be a keyword instead.
    alias: Option<String>,
}

/// The tables that go by this name, or all of them if none does.
fn resolve(name: &str, joined: &[Joined]) -> Vec<Target> {
    let is_name = |other: &String| other.to_lowercase() == name.to_lowercase();
    let by_alias: Vec<_> = joined.iter().filter(|it| it.alias.iter().any(is_name)).collect();
    let by_name = joined.iter().filter(|it| is_name(&it.table.table)).collect();
    let found = [by_alias, by_name, joined.iter().collect()].into_iter().find(|it| !it.is_empty());
    found.into_iter().flatten().map(|it| it.table.clone().into()).collect()
}

impl Parser<'_> {
    /// The whole statement, or the body of a trigger, a routine or a view.
    pub(crate) fn write(mut self) -> Write {
        let mut write =
            Write { targets: { self }.targets().unwrap_or_default(), ..Write::default() };
        while let Some(token) = { self.tokens }.next() {
            let name = match token {
                Token::Word(_) | Token::Name(_) => self.table(),
                Token::Text(_) | Token::Symbol(_) => self.tokens.next().and(None),
            };
            write.called.extend(name.clone().filter(|_| self.sees("(")));
            write.mentioned.extend(name);
        }
        write
    }

    fn targets(&mut self) -> Option<Vec<Target>> {
        if self.accept("WITH") {
            while !self.sees("UPDATE|DELETE") && !self.is_at_end() {
                self.skip();
            }
        }
        if self.accept("INSERT|REPLACE") || (self.accept("LOAD") && self.skip_past("TABLE")) {
            while self.accept("LOW_PRIORITY|HIGH_PRIORITY|DELAYED|IGNORE|INTO") {}
            Some(vec![self.table()?.into()])
        } else if self.accept("UPDATE") {
            while self.accept("LOW_PRIORITY|IGNORE") {}
            self.updated()
        } else if self.accept("DELETE") {
            while self.accept("LOW_PRIORITY|QUICK|IGNORE|HISTORY") {}
            self.deleted()
        } else {
            None
        }
    }

    fn updated(&mut self) -> Option<Vec<Target>> {
        let (joined, mut targets) = (self.joined_until("SET"), Vec::new());
        if let [only] = &joined[..] {
            return Some(vec![only.table.clone().into()]);
        }
        loop {
            let mut path = vec![self.name()?];
            while self.accept(".") {
                path.push(self.name()?);
            }
            match &path[..] {
                [.., table, _] => targets.extend(resolve(table, &joined)),
                _ => {
                    targets.extend(joined.iter().map(|it| Target {
                        table: it.table.clone(),
                        column: path.first().cloned(),
                    }))
                }
            }
            if !self.skip_past(",") {
                return Some(targets);
            }
        }
    }

    fn deleted(&mut self) -> Option<Vec<Target>> {
        let starts_with_from = self.accept("FROM");
        let mut single = *self;
        let names = self.several(|it| {
            let mut name = it.name()?;
            while it.accept(".") && !it.accept("*") {
                name = it.name()?;
            }
            Some(name)
        })?;
        if !self.accept(if starts_with_from { "USING" } else { "FROM" }) {
            return Some(vec![single.table().filter(|_| starts_with_from)?.into()]);
        }
        let joined = self.joined_until("WHERE");
        Some(names.iter().flat_map(|name| resolve(name, &joined)).collect())
    }

    /// The tables of a join, less those in subqueries. It moves past `end`.
    fn joined_until(&mut self, end: &str) -> Vec<Joined> {
        let (mut joined, mut is_table_next) = (Vec::new(), true);
        while !self.accept(end) && !self.is_at_end() {
            if std::mem::take(&mut is_table_next) {
                while !self.sees("( SELECT|WITH") && self.accept("(") {}
                let Some(table) = self.table() else { continue };
                if self.accept("PARTITION") {
                    self.skip();
                }
                self.accept("AS");
                joined.push(Joined { table, alias: { *self }.name() });
            } else if self.accept(",|JOIN|STRAIGHT_JOIN") {
                is_table_next = true;
            } else {
                self.skip();
            }
        }
        joined
    }
}
