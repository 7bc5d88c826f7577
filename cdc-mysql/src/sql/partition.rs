//! The clauses about partitions, as far as they tell which rows each one holds.

use super::{Literal, Parser};
use crate::schema::{Limit, Partition, Partitions, Scale};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum PartitionClause {
    Define(Partitions),
    Add(Vec<Partition>),
    /// Those of these names become the others.
    Reorganize(Vec<String>, Vec<Partition>),
    Drop(Vec<String>),
    Truncate(Vec<String>),
}

impl Parser<'_> {
    /// Reads ahead for the partitioning that the rest of a statement gives its table, if it does.
    pub(crate) fn partitioning(mut self) -> Option<Partitions> {
        if self.skip_past("PARTITION BY") {
            return Some(self.ranges_or_lists().unwrap_or(Partitions::Other));
        }
        self.skip_past("REMOVE PARTITIONING").then_some(Partitions::None)
    }

    /// The server drops the rows that none of the new lists takes.
    pub(super) fn reorganizes_lists(mut self) -> bool {
        self.accept("REORGANIZE PARTITION")
            && self.skip_past("INTO (")
            && !self.skip_past("VALUES LESS")
            && self.skip_past("VALUES IN")
    }

    /// Reads ahead, for a clause that changes the list of partitions or empties some.
    pub(super) fn partition_clause(mut self) -> Option<PartitionClause> {
        let unknown = PartitionClause::Define(Partitions::Unknown);
        let clause = if self.accept("ADD PARTITION") {
            self.partitions().map(PartitionClause::Add)
        } else if self.accept("REORGANIZE PARTITION") {
            let old = self.several(Self::name).filter(|_| self.accept("INTO"));
            old.zip(self.partitions()).map(|(old, new)| PartitionClause::Reorganize(old, new))
        } else if self.accept("DROP PARTITION") {
            self.accept("IF EXISTS");
            self.several(Self::name).map(PartitionClause::Drop)
        } else if self.accept("TRUNCATE PARTITION") {
            // No partition has the empty name.
            let is_all = self.accept("ALL");
            Some(PartitionClause::Truncate(
                self.several(Self::name).filter(|_| !is_all).unwrap_or(vec![String::new()]),
            ))
        } else {
            return self.accept("CONVERT PARTITION|TABLE").then_some(unknown);
        };
        Some(clause.unwrap_or(unknown))
    }

    fn ranges_or_lists(&mut self) -> Option<Partitions> {
        let is_list = self.sees("LIST");
        self.accept("RANGE|LIST").then_some(())?;
        self.accept("COLUMNS|FIELDS");
        self.accept("(").then_some(())?;
        let is_floored = self.accept("FLOOR (");
        let scale = self.attempt(Self::function);
        let column = self.name()?;
        let depth = 1 + usize::from(is_floored) + usize::from(scale.is_some());
        (0..depth).all(|_| self.accept(")")).then_some(())?;
        while !self.sees("( PARTITION") {
            (!self.is_at_end()).then(|| self.skip())?;
        }
        Some(Partitions::Bounded { column, scale, is_list, list: self.partitions()? })
    }

    /// Takes its opening parenthesis too.
    fn function(&mut self) -> Option<Scale> {
        let functions = [
            ("YEAR (", Scale::Year),
            ("TO_DAYS (", Scale::ToDays),
            ("TO_SECONDS (", Scale::ToSeconds),
            ("UNIX_TIMESTAMP (", Scale::UnixTimestamp),
        ];
        functions.into_iter().find(|(phrase, _)| self.accept(phrase)).map(|(_, scale)| scale)
    }

    fn partitions(&mut self) -> Option<Vec<Partition>> {
        self.accept("(").then_some(())?;
        self.several(Self::partition).filter(|_| self.accept(")"))
    }

    fn partition(&mut self) -> Option<Partition> {
        self.accept("PARTITION").then_some(())?;
        let name = self.name()?;
        let limits = self.attempt(Self::limits).unwrap_or(vec![Limit::Unknown]);
        while !self.is_at_item_end() {
            self.skip();
        }
        Some(Partition { name, limits })
    }

    fn limits(&mut self) -> Option<Vec<Limit>> {
        if self.accept("VALUES LESS THAN MAXVALUE") {
            return Some(vec![Limit::Max]);
        }
        (self.accept("VALUES LESS THAN (") || self.accept("VALUES IN (")).then_some(())?;
        self.several(Self::limit).filter(|_| self.accept(")"))
    }

    fn limit(&mut self) -> Option<Limit> {
        if self.accept("MAXVALUE") {
            return Some(Limit::Max);
        }
        if self.accept("NULL") {
            return Some(Limit::Null);
        }
        let function = self.attempt(Self::function);
        match (self.literal()?, function) {
            (Literal::Bare { sql, introducer: None }, None) => sql.parse().ok().map(Limit::Number),
            (Literal::Text { text, .. }, _) if function.is_none() || self.accept(")") => {
                Some(Limit::Written(function, text))
            }
            _ => None,
        }
    }
}
