//! Works out what kind of statement the log holds, and which tables it is about.

mod tokens;

use std::iter::Peekable;

pub(crate) use self::tokens::{Token, Tokens};
use crate::schema::TableName;

const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;

pub(crate) struct Statement {
    pub(crate) text: String,
    pub(crate) effect: Effect,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Effect {
    Begin,
    Commit,
    Rollback,
    RollbackToSavepoint,
    XaStart,
    XaCommit,
    Truncate(TableName),
    /// These names may now stand for other definitions.
    Redefine(Vec<TableName>),
    Drop(Vec<TableName>),
    DropDatabase(String),
    /// Rows were written and not logged.
    Write {
        target: Option<TableName>,
        /// Every other name in the statement, table or not.
        mentioned: Vec<TableName>,
    },
    /// It is about accounts, routines, views, statistics and the like.
    Nothing,
}

impl Statement {
    pub(crate) fn parse(text: String, database: &str, sql_mode: u64, lowercase: bool) -> Self {
        let tokens = Tokens::new(&text, sql_mode & NO_BACKSLASH_ESCAPES == 0).peekable();
        let effect = Parser { tokens, database, lowercase }.effect();
        Self { text, effect }
    }
}

struct Parser<'a> {
    tokens: Peekable<Tokens<'a>>,
    database: &'a str,
    lowercase: bool,
}

impl Parser<'_> {
    fn effect(&mut self) -> Effect {
        let verb = match self.tokens.next() {
            Some(Token::Word(word)) => word.to_ascii_uppercase(),
            _ => return Effect::Nothing,
        };
        match &*verb {
            "BEGIN" => Effect::Begin,
            "COMMIT" => Effect::Commit,
            "ROLLBACK" if self.skip_past("TO") => Effect::RollbackToSavepoint,
            "ROLLBACK" => Effect::Rollback,
            "XA" if self.accept(&["START", "BEGIN"]) => Effect::XaStart,
            "XA" if self.accept(&["COMMIT"]) => Effect::XaCommit,
            "TRUNCATE" => {
                self.accept(&["TABLE"]);
                self.table().map_or(Effect::Nothing, Effect::Truncate)
            }
            "CREATE" => self.create(),
            "ALTER" => self.alter(),
            "RENAME" if self.accept(&["TABLE", "TABLES"]) => Effect::Redefine(self.table_list()),
            "DROP" => self.drop(),
            "INSERT" | "REPLACE" | "UPDATE" | "DELETE" => self.write(true),
            "LOAD" if self.skip_past("TABLE") => self.write(true),
            "WITH" | "SELECT" | "DO" | "CALL" => self.write(false),
            _ => Effect::Nothing,
        }
    }

    fn write(&mut self, has_target: bool) -> Effect {
        while self.accept(&[
            "LOW_PRIORITY",
            "HIGH_PRIORITY",
            "DELAYED",
            "QUICK",
            "IGNORE",
            "INTO",
            "FROM",
        ]) {}
        Effect::Write {
            target: has_target.then(|| self.table()).flatten(),
            mentioned: self.every_name(),
        }
    }

    fn create(&mut self) -> Effect {
        while self.accept(&["OR", "REPLACE"]) {}
        // `IF NOT EXISTS` never changes a table that exists, and only a unique index can be a key.
        let redefines = match self.accept(&["TABLE"]) {
            true => !self.accept(&["IF"]),
            false => self.accept(&["UNIQUE"]) && self.skip_past("ON"),
        };
        if redefines {
            Effect::Redefine(self.table().into_iter().collect())
        } else {
            Effect::Nothing
        }
    }

    fn alter(&mut self) -> Effect {
        while self.accept(&["ONLINE", "IGNORE"]) {}
        if !self.accept(&["TABLE"]) {
            return Effect::Nothing;
        }
        let (mut names, mut harmless): (Vec<_>, _) = (self.table().into_iter().collect(), true);
        while self.tokens.peek().is_some() {
            harmless &= self.accept(&[
                "DISABLE",
                "ENABLE",
                "ALGORITHM",
                "LOCK",
                "COMMENT",
                "AUTO_INCREMENT",
            ]) || (self.accept(&["ADD"])
                && self.accept(&["INDEX", "KEY", "FULLTEXT", "SPATIAL"]));
            if self.accept(&["RENAME"]) && !self.accept(&["COLUMN", "INDEX", "KEY"]) {
                self.accept(&["TO", "AS"]);
                self.tokens.next_if_eq(&Token::Symbol('='));
                names.extend(self.table());
            }
            self.skip_clause();
        }
        if harmless { Effect::Nothing } else { Effect::Redefine(names) }
    }

    /// Moves past the next comma that is not in parentheses.
    fn skip_clause(&mut self) {
        let mut depth = 0;
        self.tokens.any(|token| {
            depth +=
                i32::from(token == Token::Symbol('(')) - i32::from(token == Token::Symbol(')'));
            depth == 0 && token == Token::Symbol(',')
        });
    }

    fn drop(&mut self) -> Effect {
        if self.accept(&["TABLE", "TABLES"]) {
            Effect::Drop(self.table_list())
        } else if self.accept(&["DATABASE", "SCHEMA"]) {
            self.skip_condition();
            self.name().map_or(Effect::Nothing, Effect::DropDatabase)
        } else if self.accept(&["INDEX"]) && self.skip_past("ON") {
            Effect::Redefine(self.table().into_iter().collect())
        } else {
            Effect::Nothing
        }
    }

    /// Takes the next token if it is one of these keywords.
    fn accept(&mut self, keywords: &[&str]) -> bool {
        self.tokens.next_if(|token| keywords.iter().any(|keyword| token.is(keyword))).is_some()
    }

    fn skip_past(&mut self, keyword: &str) -> bool {
        self.tokens.any(|token| token.is(keyword))
    }

    fn skip_condition(&mut self) {
        while self.accept(&["IF", "NOT", "EXISTS"]) {}
    }

    fn name(&mut self) -> Option<String> {
        let name = match self.tokens.next()? {
            Token::Word(word) => word.into(),
            Token::Quoted(name) => name,
            Token::Symbol(_) => return None,
        };
        Some(if self.lowercase { name.to_lowercase() } else { name })
    }

    fn table(&mut self) -> Option<TableName> {
        self.skip_condition();
        let first = self.name()?;
        Some(match self.tokens.next_if_eq(&Token::Symbol('.')) {
            Some(_) => TableName { database: first, table: self.name()? },
            None => TableName { database: self.database.into(), table: first },
        })
    }

    fn table_list(&mut self) -> Vec<TableName> {
        let mut names: Vec<_> = self.table().into_iter().collect();
        while self.tokens.next_if_eq(&Token::Symbol(',')).is_some() || self.accept(&["TO"]) {
            names.extend(self.table());
        }
        names
    }

    fn every_name(&mut self) -> Vec<TableName> {
        let mut names = Vec::new();
        while self.tokens.peek().is_some() {
            names.extend(self.table());
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(names: &[&str]) -> Vec<TableName> {
        let split = names.iter().map(|name| name.split_once('/').unwrap());
        split
            .map(|(database, table)| TableName { database: database.into(), table: table.into() })
            .collect()
    }

    #[test]
    fn a_statement_names_the_tables_that_it_changes() {
        let cases = [
            ("/* a */ truncate -- b\n `a``b.c`", Effect::Truncate(names(&["db/a`b.c"]).remove(0))),
            ("TRUNCATE TABLE \"x\" . t#c", Effect::Truncate(names(&["x/t"]).remove(0))),
            ("create table 1t (a int references other (a))", Effect::Redefine(names(&["db/1t"]))),
            ("CREATE TABLE IF NOT EXISTS t (a int)", Effect::Nothing),
            ("/*!40000 ALTER TABLE `t` DISABLE KEYS */", Effect::Nothing),
            ("alter table t add index (a, b), comment = 'x', lock = none", Effect::Nothing),
            (
                "/*!40000 alter table t add key (a), add b int */",
                Effect::Redefine(names(&["db/t"])),
            ),
            ("alter table t rename column comment to b", Effect::Redefine(names(&["db/t"]))),
            ("truncate /*M! x */ t", Effect::Truncate(names(&["db/t"]).remove(0))),
            (
                "alter table t comment 'it\\'s rename x', rename column a to b, rename to o.u",
                Effect::Redefine(names(&["db/t", "o/u"])),
            ),
            (
                "RENAME TABLE a TO b, x.c TO 表",
                Effect::Redefine(names(&["db/a", "db/b", "x/c", "db/表"])),
            ),
            ("create unique index i on t (a)", Effect::Redefine(names(&["db/t"]))),
            ("create index i on t (a)", Effect::Nothing),
            (
                "DROP TABLE IF EXISTS `a`,`o`.`b` /* generated by server */",
                Effect::Drop(names(&["db/a", "o/b"])),
            ),
            ("DROP /*!40005 TEMPORARY */ TABLE IF EXISTS `a`", Effect::Nothing),
            ("drop schema if exists o", Effect::DropDatabase("o".into())),
            ("CREATE DEFINER=`u`@`%` PROCEDURE p() DROP TABLE t", Effect::Nothing),
            ("ROLLBACK TO `s`", Effect::RollbackToSavepoint),
            (
                "delete o.t from 'unclosed",
                Effect::Write {
                    target: names(&["o/t"]).pop(),
                    mentioned: names(&["db/from", "db/unclosed"]),
                },
            ),
        ];
        for (sql, effect) in cases {
            assert_eq!(Statement::parse(sql.into(), "db", 0, false).effect, effect, "{sql}");
        }
    }

    #[test]
    fn the_session_and_the_server_decide_about_backslashes_and_case() {
        let sql = r"ALTER TABLE T COMMENT 'c:\', RENAME U";
        let statement = Statement::parse(sql.into(), "db", NO_BACKSLASH_ESCAPES, true);
        assert_eq!(statement.effect, Effect::Redefine(names(&["db/t", "db/u"])));
    }
}
