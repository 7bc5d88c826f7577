//! Applies the clauses of ALTER TABLE as the server does. CREATE TABLE alters an empty table.
//!
//! The clauses do not run one after the other. Those that drop or change something all use its old
//! name, so that two columns can swap names, and a new default character set holds for all of them.

use std::collections::HashSet;

use super::{
    ColumnType, Index, IndexKind, Kind, Part,
    definition::{Column, ColumnDefault, Definition, Lineage, is_same_name},
};
use crate::{
    server::Settings,
    sql::{Clause, ColumnClause, DefaultClause, Literal, Placement, Unreadable},
    values::Encodings,
};

type Applied<T> = Result<T, Unreadable>;

pub(super) struct Alteration<'a> {
    pub(super) clauses: &'a [Clause],
    pub(super) database_charset: Option<&'a str>,
    /// With `explicit_defaults_for_timestamp` off, a TIMESTAMP is NOT NULL and has a default.
    pub(super) has_implicit_timestamps: bool,
    pub(super) settings: &'a Settings,
    pub(super) encodings: &'a Encodings,
}

/// A column of the table being built, with the name that it had before the statement.
struct ColumnSlot {
    old_name: Option<String>,
    column: Column,
}

fn lacks<T>(what: &str, name: &str) -> Applied<T> {
    Err(Unreadable(format!("the stored schema has no {what} {name}")))
}

fn by_old_name(slots: &[ColumnSlot], name: &str) -> Option<usize> {
    slots.iter().position(|slot| slot.old_name.as_ref().is_some_and(|old| is_same_name(old, name)))
}

fn by_name(slots: &[ColumnSlot], name: &str) -> Option<usize> {
    slots.iter().position(|slot| is_same_name(&slot.column.name, name))
}

impl Alteration<'_> {
    pub(super) fn apply(&self, old: &Definition) -> Applied<Definition> {
        if !old.has_placeholders() {
            return self.altered(old);
        }
        let clauses = &old.described_clauses(self.clauses)?;
        let mut new = Alteration { clauses, ..*self }.altered(old)?;
        new.mark_denied_index_parts();
        Ok(new)
    }

    fn altered(&self, old: &Definition) -> Applied<Definition> {
        let (mut charset, mut conversion) = (None, None);
        for clause in self.clauses {
            match clause {
                Clause::DefaultCharset(name) => charset = Some(self.resolved(name)),
                Clause::Convert(name) => conversion = Some(self.resolved(name)),
                _ => {}
            }
        }
        let charset = charset.filter(|_| conversion.is_none() || self.settings.is_mariadb());
        let charset = charset.or(conversion).unwrap_or(old.charset.as_deref());
        let conversion = conversion.map(known_charset).transpose()?;

        let mut slots = self.kept_columns(old, conversion)?;
        let mut inline_indexes = Vec::new();
        // A default can be for a column that a later clause adds.
        let mut ordered: Vec<_> = self.clauses.iter().enumerate().collect();
        ordered.sort_by_key(|(_, clause)| matches!(clause, Clause::SetDefault { .. }));
        // Every changed column has its new name before any is placed after another.
        for places in [false, true] {
            for &(number, clause) in &ordered {
                if self.define(clause, places, old, &mut slots, charset, conversion)? {
                    inline_indexes.push(number);
                }
            }
        }
        let mut names = HashSet::new();
        if let Some(ColumnSlot { column, .. }) =
            slots.iter().find(|it| !names.insert(&it.column.name))
        {
            return Err(Unreadable(format!("the stored schema has a column {} too", column.name)));
        }
        self.keep_generated_key_first(old, &mut slots)?;
        let mut indexes = self.kept_indexes(old, &slots)?;
        self.add_indexes(&mut indexes, &inline_indexes, &slots);

        let columns = slots.into_iter().map(|slot| slot.column).collect();
        let (charset, partitions) = (charset.map(String::from), old.partitions.after(self.clauses));
        let mut new = Definition { columns, indexes, charset, partitions };
        self.finish(&mut new);
        Ok(new)
    }

    fn resolved<'a>(&'a self, charset: &'a str) -> Option<&'a str> {
        if charset == "default" { self.database_charset } else { Some(charset) }
    }

    fn kept_columns(&self, old: &Definition, conversion: Option<&str>) -> Applied<Vec<ColumnSlot>> {
        let slot = |column: &Column| ColumnSlot {
            old_name: Some(column.name.clone()),
            column: column.clone(),
        };
        let mut slots: Vec<_> = old.columns.iter().map(slot).collect();
        for clause in self.clauses {
            if let Clause::DropColumn { name, optional } = clause {
                match by_old_name(&slots, name) {
                    Some(at) => drop(slots.remove(at)),
                    None if *optional => {}
                    None => return lacks("column", name),
                }
            }
        }
        let texts = slots.iter_mut().filter(|slot| slot.column.column_type.charset.is_some());
        for (ColumnSlot { column, .. }, charset) in
            texts.filter_map(|slot| Some((slot, conversion?)))
        {
            // Servers differ in what becomes of these.
            if charset == "binary" || !column.column_type.labels.iter().all(|it| it.is_ascii()) {
                return Err(Unreadable(format!("it converts column {} to {charset}", column.name)));
            }
            column.column_type.convert(charset, self.encodings);
            if let ColumnDefault::Constant(text) = &column.fill {
                column.fill = ColumnDefault::Written(Literal::Known(text.clone()));
            }
        }
        Ok(slots)
    }

    /// Applies a clause about a column, and returns whether it has placed one.
    fn define(
        &self,
        clause: &Clause,
        places: bool,
        old: &Definition,
        slots: &mut Vec<ColumnSlot>,
        charset: Option<&str>,
        conversion: Option<&str>,
    ) -> Applied<bool> {
        let (name, optional) = match clause {
            Clause::AddColumn { column, optional } if places => {
                let exists = old.position(&column.name).or(by_name(slots, &column.name)).is_some();
                if *optional && exists {
                    // MariaDB leaves out the column, and may still add its key.
                    let problem =
                        || Unreadable(format!("it may add a key on column {}", column.name));
                    return column.index.map_or(Ok(false), |_| Err(problem()));
                }
                let built =
                    Column { lineage: Lineage::Added, ..self.column(column, charset, conversion)? };
                slots.push(ColumnSlot { old_name: None, column: built });
                return place(slots, slots.len() - 1, column);
            }
            Clause::ChangeColumn { name, optional, .. }
            | Clause::RenameColumn { name, optional, .. }
            | Clause::SetDefault { name, optional, .. } => (name, *optional),
            _ => return Ok(false),
        };
        // A column that this statement adds can be changed by it too.
        let (at, is_due) = match by_old_name(slots, name) {
            Some(at) => (at, !places),
            None if !places || (optional && old.position(name).is_none()) => return Ok(false),
            None => (by_name(slots, name).map_or_else(|| lacks("column", name), Ok)?, true),
        };
        let current = &mut slots[at].column;
        let lineage =
            current.former_name().map_or(Lineage::Added, |name| Lineage::Was(name.into()));
        match clause {
            Clause::ChangeColumn { column, .. } => {
                // MySQL 8 sizes it by the old column, and others by the new.
                if conversion.is_some()
                    && matches!(column.declared.kind, Kind::Blob(_))
                    && self.settings.is_mysql_8_or_later()
                {
                    return Err(Unreadable(format!("it both changes and converts column {name}")));
                }
                if is_due {
                    *current = Column { lineage, ..self.column(column, charset, conversion)? };
                }
                if places {
                    return place(slots, at, column);
                }
            }
            Clause::RenameColumn { new_name, .. } if is_due => {
                (current.name, current.lineage) = (new_name.clone(), lineage);
            }
            Clause::SetDefault { default, .. }
                if is_due
                    && !matches!(
                        current.fill,
                        ColumnDefault::AutoIncrement | ColumnDefault::Generated
                    ) =>
            {
                current.fill = fill(default.as_ref());
            }
            _ => {}
        }
        Ok(false)
    }

    fn column(
        &self,
        clause: &ColumnClause,
        charset: Option<&str>,
        conversion: Option<&str>,
    ) -> Applied<Column> {
        let declared = &clause.declared;
        let charset = match declared.charset.as_deref().or(charset) {
            _ if !declared.kind.is_string() => None,
            Some("binary") => None,
            charset => Some(known_charset(conversion.or(charset))?),
        };
        let is_implicit = self.has_implicit_timestamps
            && declared.kind == Kind::Timestamp
            && !clause.is_generated;
        let nullable = clause.nullable.unwrap_or(!is_implicit);
        let fill = match &clause.default {
            _ if clause.is_generated => ColumnDefault::Generated,
            _ if clause.is_auto_increment => ColumnDefault::AutoIncrement,
            None if (is_implicit || self.settings.is_mariadb())
                && !nullable
                && clause.has_on_update =>
            {
                ColumnDefault::Written(Literal::number(0))
            }
            default => fill(default.as_ref()),
        };
        let column_type = ColumnType::new(declared, charset, self.encodings);
        let written_labels = declared.labels.clone();
        Ok(Column {
            fill,
            written_labels,
            ..Column::new(clause.name.clone(), column_type, nullable)
        })
    }

    /// MySQL does so for the key that `sql_generate_invisible_primary_key` adds. Where a column
    /// only looks like that one, the next table map shows the mistake.
    fn keep_generated_key_first(&self, old: &Definition, slots: &mut [ColumnSlot]) -> Applied<()> {
        let is_generated = |column: &Column| {
            column.fill == ColumnDefault::AutoIncrement
                && column.column_type.to_string() == "bigint unsigned"
        };
        let at = by_old_name(slots, "my_row_id")
            .filter(|at| is_generated(&slots[*at].column) && old.position("my_row_id") == Some(0));
        let Some(at @ 1..) = at.filter(|_| self.settings.is_mysql_8_or_later() && old.key() == [0])
        else {
            return Ok(());
        };
        let (first, key) = (&slots[0].column, &slots[at].column);
        if (&first.column_type, first.nullable) == (&key.column_type, false) {
            return Err(Unreadable("the server may have kept my_row_id first".into()));
        }
        slots[..=at].rotate_right(1);
        Ok(())
    }

    fn kept_indexes(&self, old: &Definition, slots: &[ColumnSlot]) -> Applied<Vec<Index>> {
        let mut kept: Vec<_> =
            old.indexes.iter().map(|index| (&index.name, index.clone())).collect();
        for clause in self.clauses {
            let find = |name: &str| kept.iter().position(|(old, _)| is_same_name(old, name));
            // An index that a foreign key made is not tracked, and can have shifted the numbers
            // that the server gives unnamed ones.
            let matters = || {
                old.indexes.iter().all(|index| index.kind != IndexKind::Primary)
                    && old.indexes.iter().any(|index| index.kind == IndexKind::Unique)
            };
            match clause {
                Clause::DropIndex { name, optional } => match find(name) {
                    Some(at) => drop(kept.remove(at)),
                    None if !optional && matters() => return lacks("index", name),
                    None => {}
                },
                Clause::DropConstraint(name) => {
                    kept.retain(|(old, it)| {
                        it.kind == IndexKind::Plain || !is_same_name(old, name)
                    });
                }
                Clause::RenameIndex { name, new_name } => {
                    find(name).into_iter().for_each(|at| kept[at].1.name.clone_from(new_name));
                }
                _ => {}
            }
        }
        let mut indexes: Vec<_> = kept.into_iter().map(|(_, index)| index).collect();
        for index in &mut indexes {
            index.parts.retain_mut(|Part { column, prefix }| {
                let Some(name) = column else { return true };
                // One that is dropped and added again stays in the index.
                let added = || by_name(slots, name).filter(|at| slots[*at].old_name.is_none());
                let Some(at) = by_old_name(slots, name).or_else(added) else { return false };
                let now = &slots[at].column;
                name.clone_from(&now.name);
                prefix.take_if(|prefix| match now.column_type.kind {
                    Kind::Char | Kind::VarChar => *prefix >= now.column_type.length,
                    other => !matches!(other, Kind::Blob(_)),
                });
                true
            });
        }
        indexes.retain(|index| !index.parts.is_empty());
        Ok(indexes)
    }

    fn add_indexes(&self, indexes: &mut Vec<Index>, placed: &[usize], slots: &[ColumnSlot]) {
        for (number, clause) in self.clauses.iter().enumerate() {
            let (mut index, optional) = match clause {
                Clause::AddIndex { index, optional } => (index.clone(), *optional),
                Clause::AddColumn { column, .. } | Clause::ChangeColumn { column, .. } => {
                    let Some(kind) = column.index.filter(|_| placed.contains(&number)) else {
                        continue;
                    };
                    let parts = vec![Part { column: Some(column.name.clone()), prefix: None }];
                    (Index { name: String::new(), kind, parts, is_hash: false }, false)
                }
                _ => continue,
            };
            let is_taken = |name: &str| indexes.iter().any(|index| is_same_name(&index.name, name));
            if index.kind == IndexKind::Primary {
                index.name = Index::PRIMARY.into();
            } else if index.name.is_empty() {
                let first = index.parts[0].column.as_ref().and_then(|name| by_name(slots, name));
                let stem = first.map_or("functional_index", |at| &slots[at].column.name);
                index.name = stem.into();
                for number in 2.. {
                    if optional
                        || !(is_taken(&index.name) || is_same_name(&index.name, Index::PRIMARY))
                    {
                        break;
                    }
                    index.name = format!("{stem}_{number}");
                }
            }
            if !is_taken(&index.name) {
                indexes.push(index);
            }
        }
    }

    /// Whether the statement defines this column, and gives it no default.
    fn leaves_default_open(&self, name: &str) -> bool {
        self.clauses.iter().any(|clause| match clause {
            Clause::AddColumn { column, .. } | Clause::ChangeColumn { column, .. } => {
                column.name == name && column.default.is_none()
            }
            _ => false,
        })
    }

    fn finish(&self, new: &mut Definition) {
        let primary = new.indexes.iter().filter(|index| index.kind == IndexKind::Primary);
        let parts = primary.flat_map(|index| &index.parts);
        let key: Vec<_> = parts.filter_map(|part| new.position(part.column.as_ref()?)).collect();
        key.iter().for_each(|at| new.columns[*at].nullable = false);

        let columns = new.columns.iter_mut().enumerate();
        let timestamps = columns.filter(|(_, it)| {
            it.column_type.kind == Kind::Timestamp && self.has_implicit_timestamps
        });
        for (number, (at, column)) in timestamps.enumerate().filter(|(_, (_, it))| !it.nullable) {
            let is_open = self.leaves_default_open(&column.name);
            let gets_zero = self.settings.is_mariadb() || !key.contains(&at);
            match column.fill {
                ColumnDefault::Implicit if number == 0 => column.fill = ColumnDefault::Expression,
                ColumnDefault::Implicit if is_open && gets_zero => {
                    column.fill = ColumnDefault::Written(Literal::number(0))
                }
                ColumnDefault::Written(_) if is_open && !gets_zero => {
                    column.fill = ColumnDefault::Implicit
                }
                _ => {}
            }
        }
        new.sort_indexes();
    }
}

fn place(slots: &mut Vec<ColumnSlot>, at: usize, clause: &ColumnClause) -> Applied<bool> {
    let slot = slots.remove(at);
    let to = match &clause.placement {
        None => at,
        Some(Placement::First) => 0,
        Some(Placement::After(name)) => {
            by_name(slots, name).map_or_else(|| lacks("column", name), Ok)? + 1
        }
    };
    slots.insert(to, slot);
    Ok(true)
}

fn known_charset(charset: Option<&str>) -> Applied<&str> {
    charset.ok_or_else(|| Unreadable("the default character set at that time is unknown".into()))
}

pub(super) fn fill(default: Option<&DefaultClause>) -> ColumnDefault {
    match default {
        None | Some(DefaultClause::Null) => ColumnDefault::Implicit,
        Some(DefaultClause::Literal(literal)) => ColumnDefault::Written(literal.clone()),
        Some(DefaultClause::Expression) => ColumnDefault::Expression,
    }
}
