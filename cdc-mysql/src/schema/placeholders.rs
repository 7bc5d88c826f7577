//! Tables of which the account may read only some columns.
//!
//! The log has every column, but the server describes only the granted ones, with their positions.
//! A placeholder stands in each gap, and its values are skipped by the table map's types. Only a
//! table map shows how many columns follow the last granted one, so those placeholders come and go.

use super::{
    ColumnType, Index, IndexKind, Kind,
    definition::{Column, Definition, is_same_name},
};
use crate::sql::{Clause, Placement, Unreadable};

impl Definition {
    pub(super) fn has_placeholders(&self) -> bool {
        self.columns.iter().any(|column| column.is_placeholder)
    }

    /// The number of columns up to the last that is no placeholder.
    fn described_width(&self) -> usize {
        self.columns.iter().rposition(|column| !column.is_placeholder).map_or(0, |last| last + 1)
    }

    /// Adds placeholders until it has `width` columns.
    pub(super) fn pad(&mut self, width: usize) {
        let mut number = self.columns.len();
        while self.columns.len() < width {
            number += 1;
            let name = format!("(column {number})");
            if self.position(&name).is_none() {
                let column = Column::new(name, ColumnType::of(Kind::Blob(4)), true);
                self.columns.push(Column { is_placeholder: true, ..column });
            }
        }
    }

    /// With more or fewer trailing placeholders, for a table map of this width.
    pub(super) fn resized(&self, width: usize) -> Self {
        let mut resized = self.clone();
        resized.columns.truncate(width.max(self.described_width()));
        resized.pad(width);
        resized
    }

    /// A column of the primary key that the account may not read.
    pub(super) fn denied_key_column(&self) -> Option<&str> {
        let primary = self.indexes.iter().filter(|index| index.kind == IndexKind::Primary);
        let mut names =
            primary.flat_map(|index| &index.parts).filter_map(|it| it.column.as_deref());
        names.find(|name| self.position(name).is_none())
    }

    /// Makes such parts expressions, so that an ALTER does not take them for dropped columns.
    pub(super) fn mark_denied_index_parts(&mut self) {
        let mut indexes: Vec<Index> = std::mem::take(&mut self.indexes);
        for part in indexes.iter_mut().flat_map(|index| &mut index.parts) {
            part.column.take_if(|name| self.position(name).is_none());
        }
        self.indexes = indexes;
    }

    /// The clauses of an ALTER, less those that neither change nor move a described column.
    pub(super) fn described_clauses(&self, clauses: &[Clause]) -> Result<Vec<Clause>, Unreadable> {
        let has_gaps = self.columns[..self.described_width()].iter().any(|it| it.is_placeholder);
        let is_denied = |name: &str| self.position(name).is_none();
        let is_trailing = |placement: &Option<Placement>| match placement {
            None => true,
            Some(Placement::After(name)) => is_denied(name) && !has_gaps && !defines(clauses, name),
            Some(Placement::First) => false,
        };
        let unplaced = |name: &str| {
            Err(Unreadable(format!(
                "the account may not read column {name}, so its position is unknown"
            )))
        };
        let mut described = Vec::new();
        for clause in clauses {
            match clause {
                Clause::AddColumn { column, .. } if is_trailing(&column.placement) => {}
                Clause::AddColumn { column, optional: true } if is_denied(&column.name) => {
                    return unplaced(&column.name);
                }
                Clause::DropColumn { name, .. } if is_denied(name) && has_gaps => {
                    return unplaced(name);
                }
                Clause::ChangeColumn { name, column, .. }
                    if is_denied(name) && !is_trailing(&column.placement) =>
                {
                    return unplaced(name);
                }
                Clause::DropColumn { name, .. }
                | Clause::ChangeColumn { name, .. }
                | Clause::RenameColumn { name, .. }
                | Clause::SetDefault { name, .. }
                    if is_denied(name) => {}
                _ => described.push(clause.clone()),
            }
        }
        Ok(described)
    }
}

/// Whether a clause gives a column this name.
fn defines(clauses: &[Clause], name: &str) -> bool {
    clauses.iter().any(|clause| match clause {
        Clause::AddColumn { column, .. } | Clause::ChangeColumn { column, .. } => {
            is_same_name(&column.name, name)
        }
        Clause::RenameColumn { new_name, .. } => is_same_name(new_name, name),
        _ => false,
    })
}
