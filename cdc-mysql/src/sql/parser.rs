//! The steps that every part of the grammar is made of.

use std::fmt;

use super::{
    Dialect,
    tokens::{Token, Tokens},
};
use crate::schema::TableName;

/// Why a statement's effect on a table cannot be worked out.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Unreadable(pub(crate) String);

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub(super) type Parsed<T> = Result<T, Unreadable>;

/// A copy of it is a place to look ahead from.
#[derive(Clone, Copy)]
pub(crate) struct Parser<'a> {
    pub(super) tokens: Tokens<'a>,
    /// The session's default database.
    pub(super) database: &'a str,
}

impl<'a> Parser<'a> {
    pub(crate) fn new(sql: &'a str, database: &'a str, dialect: Dialect) -> Self {
        Self { tokens: Tokens::new(sql, dialect), database }
    }

    pub(super) fn dialect(&self) -> Dialect {
        self.tokens.dialect
    }

    pub(super) fn unreadable<T>(&self) -> Parsed<T> {
        let near: String = self.tokens.rest().trim_start().chars().take(40).collect();
        Err(Unreadable(format!("its syntax is unknown at {near:?}")))
    }

    /// Stays where it was unless `read` finds something.
    pub(super) fn attempt<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut ahead = *self;
        read(&mut ahead).inspect(|_| *self = ahead)
    }

    /// Takes these keywords or symbols, if they all come next. `A|B C` is `A C` or `B C`.
    pub(crate) fn accept(&mut self, phrase: &str) -> bool {
        let fits = |token, choice: &str| match token {
            Token::Word(word) => word.eq_ignore_ascii_case(choice),
            Token::Symbol(symbol) => choice.starts_with(symbol),
            Token::Name(_) | Token::Text(_) => false,
        };
        let taken = self.attempt(|ahead| {
            phrase.split(' ').try_for_each(|choices| {
                let token = ahead.tokens.next()?;
                choices.split('|').any(|choice| fits(token, choice)).then_some(())
            })
        });
        taken.is_some()
    }

    pub(super) fn expect(&mut self, phrase: &str) -> Parsed<()> {
        if self.accept(phrase) { Ok(()) } else { self.unreadable() }
    }

    pub(super) fn sees(&self, phrase: &str) -> bool {
        { *self }.accept(phrase)
    }

    pub(crate) fn is_at_end(&self) -> bool {
        { self.tokens }.next().is_none_or(|token| token == Token::Symbol(';'))
    }

    pub(super) fn is_at_item_end(&self) -> bool {
        self.is_at_end() || self.sees(",|)")
    }

    /// Skips one token, or all that is in a pair of parentheses.
    pub(super) fn skip(&mut self) {
        let mut depth = 0;
        self.tokens.any(|token| {
            depth += i64::from(token == Token::Symbol('('));
            depth -= i64::from(token == Token::Symbol(')'));
            depth <= 0
        });
    }

    pub(super) fn skip_parentheses(&mut self) {
        if self.sees("(") {
            self.skip();
        }
    }

    /// Moves past the next `phrase` that is not in parentheses, or else stays.
    pub(super) fn skip_past(&mut self, phrase: &str) -> bool {
        let found = self.attempt(|ahead| {
            while !ahead.accept(phrase) {
                (!ahead.is_at_end()).then(|| ahead.skip())?;
            }
            Some(())
        });
        found.is_some()
    }

    pub(super) fn skip_to_end(&mut self) {
        self.tokens.by_ref().count();
    }

    pub(crate) fn name(&mut self) -> Option<String> {
        self.attempt(|ahead| match ahead.tokens.next()? {
            Token::Word(word) => Some(word.into()),
            Token::Name(name) | Token::Text(name) => Some(name.unescaped()),
            Token::Symbol(_) => None,
        })
    }

    /// A column's or an index's. Older servers let the table's name stand before it.
    pub(super) fn member_name(&mut self) -> Parsed<String> {
        loop {
            let Some(name) = self.name() else { return self.unreadable() };
            if !self.accept(".") {
                return Ok(name);
            }
        }
    }

    pub(super) fn database_name(&mut self) -> Option<String> {
        let lowercases = self.dialect().lowercases_names;
        self.name().map(|name| if lowercases { name.to_lowercase() } else { name })
    }

    pub(super) fn table(&mut self) -> Option<TableName> {
        self.accept(".");
        let first = self.database_name()?;
        Some(match self.accept(".") {
            true => TableName { database: first, table: self.database_name()? },
            false => TableName { database: self.database.into(), table: first },
        })
    }

    /// One or more items, with commas between them, and the closing parenthesis.
    pub(super) fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.accept(",") {
            items.push(item(self)?);
        }
        self.expect(")").map(|()| items)
    }
}
