//! Reads logged statements: what they do to tables, and nothing else.
//!
//! The server has accepted each statement already, so nothing here checks syntax. What cannot
//! affect a column or a key is skipped. What might, and is not known, makes that one table's part
//! of the statement [`Unreadable`].

mod clause;
mod column;
mod column_type;
mod foreign_key;
mod literal;
mod parser;
mod partition;
mod statement;
#[cfg(test)]
mod tests;
mod tokens;
mod write;

pub(crate) use self::{
    clause::{Clause, Placement},
    column::{ColumnClause, DefaultClause},
    column_type::{DeclaredType, canonical_charset},
    foreign_key::ForeignKeyClause,
    literal::Literal,
    mode::NO_BACKSLASH_ESCAPES,
    parser::{Parser, Unreadable},
    partition::PartitionClause,
    statement::{Creation, StatementEffect},
    write::Write,
};

/// The settings that change what a statement means.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dialect {
    pub(crate) sql_mode: u64,
    pub(crate) is_mariadb: bool,
    pub(crate) lowercases_names: bool,
}

mod mode {
    use mysql_common::constants::SqlMode;

    pub(super) const REAL_AS_FLOAT: u64 = SqlMode::MODE_REAL_AS_FLOAT.bits();
    pub(super) const ANSI_QUOTES: u64 = SqlMode::MODE_ANSI_QUOTES.bits();
    pub(super) const ORACLE: u64 = SqlMode::MODE_ORACLE.bits();
    pub(super) const MAXDB: u64 = SqlMode::MODE_MAXDB.bits();
    pub(crate) const NO_BACKSLASH_ESCAPES: u64 = SqlMode::MODE_NO_BACKSLASH_ESCAPES.bits();
    pub(super) const STRICT: u64 =
        SqlMode::MODE_STRICT_TRANS_TABLES.union(SqlMode::MODE_STRICT_ALL_TABLES).bits();
}

impl Dialect {
    fn has(self, mode: u64) -> bool {
        self.sql_mode & mode != 0
    }

    /// Whether a change of type fails, rather than cut down a value that does not fit.
    pub(crate) fn is_strict(self) -> bool {
        self.has(mode::STRICT)
    }
}
