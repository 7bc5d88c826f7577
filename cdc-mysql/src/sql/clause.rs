//! The parts of CREATE TABLE and ALTER TABLE.

use super::{
    ColumnClause, DefaultClause, ForeignKeyClause, Parser, PartitionClause, Unreadable,
    parser::Parsed,
};
use crate::schema::{Index, IndexKind, Part, TableName};

/// MariaDB's `IF EXISTS` and `IF NOT EXISTS` make a clause `optional`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Clause {
    AddColumn {
        column: ColumnClause,
        optional: bool,
    },
    ChangeColumn {
        name: String,
        column: ColumnClause,
        optional: bool,
    },
    RenameColumn {
        name: String,
        new_name: String,
        optional: bool,
    },
    SetDefault {
        name: String,
        default: Option<DefaultClause>,
        optional: bool,
    },
    DropColumn {
        name: String,
        optional: bool,
    },
    /// Its name is empty if the server is to choose one.
    AddIndex {
        index: Index,
        optional: bool,
    },
    RenameIndex {
        name: String,
        new_name: String,
    },
    DropIndex {
        name: String,
        optional: bool,
    },
    /// It may be a check or a foreign key instead.
    DropConstraint(String),
    AddForeignKey(ForeignKeyClause),
    DropForeignKey {
        name: String,
        optional: bool,
    },
    Engine(String),
    DefaultCharset(String),
    Convert(String),
    RenameTable(TableName),
    Partition(PartitionClause),
    /// Rows come or go with nothing in the log.
    MoveRows,
    /// A partition's rows and this table's change places.
    Exchange(TableName),
    /// A partition becomes this table.
    SplitOff(TableName),
    /// This table becomes a partition.
    Absorb(TableName),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Placement {
    First,
    After(String),
}

/// The first words of clauses that change no column, key or row.
const HARMLESS: &str = "ALGORITHM|LOCK|FORCE|ENABLE|DISABLE|UPGRADE|ENGINE|COMMENT|AUTO_INCREMENT|\
    AUTOEXTEND_SIZE|AVG_ROW_LENGTH|CHECKSUM|TABLE_CHECKSUM|COMPRESSION|CONNECTION|DATA|INDEX|\
    DELAY_KEY_WRITE|ENCRYPTION|ENGINE_ATTRIBUTE|INSERT_METHOD|KEY_BLOCK_SIZE|MAX_ROWS|MIN_ROWS|\
    PACK_KEYS|PAGE_CHECKSUM|PASSWORD|ROW_FORMAT|SECONDARY_ENGINE|SECONDARY_ENGINE_ATTRIBUTE|\
    SECONDARY_LOAD|SECONDARY_UNLOAD|STATS_AUTO_RECALC|STATS_PERSISTENT|STATS_SAMPLE_PAGES|STORAGE|\
    TABLESPACE|TRANSACTIONAL|UNION|WITH|WITHOUT|PARTITION|REMOVE|\
    DEFAULT|CHARSET|CHAR|CHARACTER|COLLATE";

impl Clause {
    pub(crate) fn can_redefine(&self) -> bool {
        match self {
            Self::AddIndex { index, .. } => index.kind != IndexKind::Plain,
            Self::AddForeignKey(_) | Self::DropForeignKey { .. } | Self::Engine(_) => false,
            other => !matches!(other, Self::MoveRows | Self::Exchange(_) | Self::Partition(_)),
        }
    }

    /// Whether it can add a foreign key, or take one from the table's name.
    pub(crate) fn can_change_foreign_keys(&self) -> bool {
        match self {
            Self::AddColumn { column, .. } | Self::ChangeColumn { column, .. } => {
                column.references.is_some()
            }
            Self::AddForeignKey(_) | Self::DropForeignKey { .. } | Self::DropConstraint(_) => true,
            other => matches!(other, Self::RenameTable(_)),
        }
    }
}

impl Parser<'_> {
    /// What follows the name in CREATE TABLE.
    pub(super) fn table_body(&mut self) -> Parsed<Vec<Clause>> {
        let (mut clauses, start) = (Vec::new(), *self);
        self.expect("(")?;
        self.list(|it| it.element(false, &mut clauses))?;
        loop {
            self.options(&mut clauses)?;
            if !self.accept(",") {
                return self.finished(clauses, start);
            }
        }
    }

    /// What follows the name in ALTER TABLE.
    pub(super) fn alterations(&mut self) -> Parsed<Vec<Clause>> {
        let (mut clauses, start) = (Vec::new(), *self);
        while !self.is_at_end() {
            self.alteration(&mut clauses)?;
            self.options(&mut clauses)?;
            if !self.accept(",") {
                break;
            }
        }
        self.finished(clauses, start)
    }

    /// A new partitioning comes last, with no comma before it, so any clause may have skipped it.
    fn finished(&self, mut clauses: Vec<Clause>, start: Self) -> Parsed<Vec<Clause>> {
        clauses.extend(start.partitioning().map(PartitionClause::Define).map(Clause::Partition));
        if self.is_at_end() { Ok(clauses) } else { self.unreadable() }
    }

    /// Reads to the end of a clause.
    fn options(&mut self, clauses: &mut Vec<Clause>) -> Parsed<()> {
        let mut charset = None;
        while !self.is_at_item_end() {
            if self.sees("SYSTEM VERSIONING") || self.sees("AS|TABLE|VALUES|SEQUENCE") {
                return self.unreadable();
            } else if self.accept("PARTITION BY") {
                self.skip_to_end();
            } else if self.accept("ENGINE") {
                self.accept("=");
                clauses.extend(self.name().map(Clause::Engine));
            } else if !self.charset_option(&mut charset) {
                self.skip();
            }
        }
        clauses.extend(charset.map(Clause::DefaultCharset));
        Ok(())
    }

    fn alteration(&mut self, clauses: &mut Vec<Clause>) -> Parsed<()> {
        clauses.extend(self.partition_clause().map(Clause::Partition));
        if self.moved_rows(clauses)? {
            self.skip_to_end();
        } else if self.accept("ADD") {
            self.addition(clauses)?;
        } else if self.accept("DROP") {
            clauses.extend(self.removal()?);
        } else if self.accept("RENAME") {
            clauses.push(self.renaming()?);
        } else if self.accept("ALTER INDEX|KEY|CHECK|CONSTRAINT") {
            self.accept("IF EXISTS");
            self.skip();
        } else if self.accept("ALTER") {
            let (name, optional) = self.existing_column()?;
            if self.accept("SET DEFAULT") {
                let default = Some(self.default_clause());
                clauses.push(Clause::SetDefault { name, default, optional });
            } else if self.accept("DROP DEFAULT") {
                clauses.push(Clause::SetDefault { name, default: None, optional });
            } else {
                self.expect("SET VISIBLE|INVISIBLE")?;
            }
        } else if self.accept("CHANGE") {
            let (name, optional) = self.existing_column()?;
            clauses.push(Clause::ChangeColumn { name, column: self.column()?, optional });
        } else if self.accept("MODIFY") {
            self.accept("COLUMN");
            let (optional, column) = (self.accept("IF EXISTS"), self.column()?);
            clauses.push(Clause::ChangeColumn { name: column.name.clone(), column, optional });
        } else if self.accept("CONVERT TO") {
            let mut charset = None;
            while self.charset_option(&mut charset) {}
            clauses.push(charset.map_or_else(|| self.unreadable(), |it| Ok(Clause::Convert(it)))?);
        } else if !self.sees(HARMLESS) && !self.accept_setting() {
            return self.unreadable();
        }
        Ok(())
    }

    /// Takes the start of a clause that runs to the statement's end, if there is one.
    fn moved_rows(&mut self, clauses: &mut Vec<Clause>) -> Parsed<bool> {
        let other = |it: &mut Self| match it.skip_past("TABLE").then(|| it.table()).flatten() {
            Some(name) => Ok(name),
            None => it.unreadable(),
        };
        if self.accept("EXCHANGE PARTITION") {
            clauses.push(Clause::Exchange(other(self)?));
        } else if self.accept("CONVERT PARTITION") {
            clauses.push(Clause::SplitOff(other(self)?));
        } else if self.sees("CONVERT TABLE") {
            clauses.push(Clause::Absorb(other(self)?));
        } else if !self.reorganizes_lists()
            && !self.accept("DROP|TRUNCATE PARTITION")
            && !self.accept("DISCARD|IMPORT")
        {
            return Ok(self.accept("ORDER BY")
                || self.accept("ADD|COALESCE|REORGANIZE|REBUILD PARTITION")
                || self.accept("ANALYZE|CHECK|OPTIMIZE|REPAIR PARTITION"));
        }
        clauses.push(Clause::MoveRows);
        Ok(true)
    }

    fn existing_column(&mut self) -> Parsed<(String, bool)> {
        self.accept("COLUMN");
        let optional = self.accept("IF EXISTS");
        Ok((self.member_name()?, optional))
    }

    fn addition(&mut self, clauses: &mut Vec<Clause>) -> Parsed<()> {
        if self.sees("SYSTEM VERSIONING") {
            return self.unreadable();
        }
        let (is_column, optional) = (self.accept("COLUMN"), self.accept("IF NOT EXISTS"));
        if self.accept("(") {
            self.list(|it| it.element(optional, clauses)).map(drop)
        } else if is_column {
            self.column().map(|column| clauses.push(Clause::AddColumn { column, optional }))
        } else {
            self.element(optional, clauses)
        }
    }

    fn removal(&mut self) -> Parsed<Option<Clause>> {
        if self.accept("PRIMARY KEY") {
            return Ok(Some(Clause::DropIndex { name: Index::PRIMARY.into(), optional: true }));
        }
        if self.sees("SYSTEM VERSIONING") {
            return self.unreadable();
        }
        let is_foreign_key = self.accept("FOREIGN KEY");
        let is_other = ["CHECK", "PERIOD FOR", "PERIOD IF EXISTS FOR"]
            .iter()
            .any(|phrase| self.accept(phrase));
        let is_index = self.accept("INDEX|KEY");
        let is_constraint = self.accept("CONSTRAINT");
        let (name, optional) = self.existing_column()?;
        Ok(match () {
            () if is_foreign_key => Some(Clause::DropForeignKey { name, optional }),
            () if is_other => None,
            () if is_index => Some(Clause::DropIndex { name, optional }),
            () if is_constraint => Some(Clause::DropConstraint(name)),
            () => Some(Clause::DropColumn { name, optional }),
        })
    }

    fn renaming(&mut self) -> Parsed<Clause> {
        let is_index = self.accept("INDEX|KEY");
        if !is_index && !self.sees("COLUMN") {
            self.accept("TO|AS|=");
            return self
                .table()
                .map_or_else(|| self.unreadable(), |it| Ok(Clause::RenameTable(it)));
        }
        let (name, optional) = self.existing_column()?;
        self.expect("TO")?;
        let new_name = self.member_name()?;
        Ok(match is_index {
            true => Clause::RenameIndex { name, new_name },
            false => Clause::RenameColumn { name, new_name, optional },
        })
    }

    /// A column, an index or a constraint.
    fn element(&mut self, optional: bool, clauses: &mut Vec<Clause>) -> Parsed<()> {
        let (mut name, mut may_exist) = (None, false);
        if self.accept("CONSTRAINT") {
            may_exist = self.accept("IF NOT EXISTS");
            if !self.sees("PRIMARY|UNIQUE|FOREIGN|CHECK") {
                name = Some(self.member_name()?);
            }
        }
        if let Some(kind) = self.index_kind() {
            let optional = self.accept("IF NOT EXISTS");
            if !self.sees("(|USING") && !self.sees("TYPE BTREE|HASH|RTREE") {
                name = Some(self.member_name()?);
            }
            clauses.push(Clause::AddIndex { index: self.index(kind, name)?, optional });
        } else if self.sees("PERIOD FOR SYSTEM_TIME") {
            return self.unreadable();
        } else if self.sees("FOREIGN|CHECK") || self.sees("PERIOD FOR|IF") {
            if self.accept("FOREIGN KEY") {
                let mut added = self.foreign_key(name);
                added.optional |= may_exist;
                clauses.push(Clause::AddForeignKey(added));
            }
            while !self.is_at_item_end() {
                self.skip();
            }
        } else {
            clauses.push(Clause::AddColumn { column: self.column()?, optional });
        }
        Ok(())
    }

    pub(super) fn index_kind(&mut self) -> Option<IndexKind> {
        let kind = if self.accept("PRIMARY") {
            IndexKind::Primary
        } else if self.accept("UNIQUE") {
            IndexKind::Unique
        } else if self.accept("FULLTEXT|SPATIAL")
            || self.sees("INDEX|KEY")
            || self.accept("VECTOR INDEX|KEY")
        {
            IndexKind::Plain
        } else {
            return None;
        };
        self.accept("INDEX|KEY");
        Some(kind)
    }

    /// Its parts, and the options on both sides of them.
    pub(super) fn index(&mut self, kind: IndexKind, name: Option<String>) -> Parsed<Index> {
        let (mut parts, mut is_hash) = (Vec::new(), false);
        while !self.is_at_item_end() && !self.sees("PARTITION|REMOVE") {
            if self.accept("USING|TYPE HASH") {
                is_hash = self.dialect().is_mariadb && kind == IndexKind::Unique;
            } else if parts.is_empty() && self.accept("(") {
                parts = self.list(Self::part)?;
            } else {
                self.skip();
            }
        }
        if parts.is_empty() {
            return Err(Unreadable("an index has no columns".into()));
        }
        Ok(Index { name: name.unwrap_or_default(), kind, parts, is_hash })
    }

    fn part(&mut self) -> Parsed<Part> {
        let mut part = Part { column: self.name(), prefix: None };
        if part.column.is_some() && self.accept("(") {
            part.prefix = self.tokens.number().and_then(|digits| digits.parse().ok());
            self.expect(")")?;
        }
        while !self.is_at_item_end() {
            // A period is no column.
            part.column.take_if(|_| self.sees("WITHOUT OVERLAPS"));
            self.skip();
        }
        Ok(part)
    }
}
