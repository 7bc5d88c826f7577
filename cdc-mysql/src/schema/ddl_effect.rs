//! Works out what a DDL statement does to each table that it names.

use cdc_core::model::RemovedRows;

use super::{Catalog, TableName, alter::Alteration, catalog::Entry, definition::Definition};
use crate::{
    server::Settings,
    sql::{Clause, Creation, StatementEffect, Unreadable},
    values::Encodings,
};

/// What one DDL statement does to one table.
pub(super) struct DdlEffect {
    /// Its name before the statement, unless it is new.
    pub(super) from: Option<TableName>,
    /// Its new names in order, each with its index in a `RENAME TABLE`. Empty if it is dropped.
    pub(super) names: Vec<(usize, TableName)>,
    pub(super) entry: Entry,
    /// Why the statement leaves its definition unknown.
    pub(super) problem: Option<Unreadable>,
    /// The table after `CREATE TABLE … LIKE`, if that one's definition is unknown.
    pub(super) like: Option<TableName>,
    pub(super) has_unlogged_rows: bool,
    pub(super) removed_rows: Option<RemovedRows>,
}

impl DdlEffect {
    pub(super) fn new(from: Option<&TableName>, to: Option<&TableName>, entry: Entry) -> Self {
        Self {
            from: from.cloned(),
            names: to.map(|name| (0, name.clone())).into_iter().collect(),
            entry,
            problem: None,
            like: None,
            has_unlogged_rows: false,
            removed_rows: None,
        }
    }

    fn dropped(name: &TableName) -> Self {
        Self::new(Some(name), None, Entry::Unknown(None))
    }

    pub(super) fn to(&self) -> Option<&TableName> {
        self.names.last().map(|(_, name)| name)
    }

    pub(super) fn fail(&mut self, problem: Unreadable, catalog: &Catalog) {
        let last = self.from.as_ref().and_then(|name| catalog.get(name)?.latest());
        (self.entry, self.problem) = (Entry::Unknown(last.cloned()), Some(problem));
    }
}

pub(super) struct DdlAnalyzer<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) is_captured: &'a (dyn Fn(&TableName) -> bool + Sync),
    pub(super) has_implicit_timestamps: bool,
    pub(super) settings: &'a Settings,
    pub(super) encodings: &'a Encodings,
}

impl DdlAnalyzer<'_> {
    pub(super) fn of(&self, effect: &StatementEffect) -> Vec<DdlEffect> {
        match effect {
            StatementEffect::Create { name, if_missing, creation } => {
                self.create(name, *if_missing, creation)
            }
            StatementEffect::Alter { name, clauses } => self.alter(name, clauses),
            StatementEffect::Rename(pairs) => self.rename(pairs),
            StatementEffect::Drop(names) => names.iter().map(DdlEffect::dropped).collect(),
            // MariaDB's `OR REPLACE` drops a database too.
            StatementEffect::DropDatabase(name)
            | StatementEffect::CreateDatabase { name, if_missing: false, .. } => {
                self.catalog.names_in(name).map(|name| DdlEffect::dropped(&name)).collect()
            }
            _ => Vec::new(),
        }
    }

    fn unchanged(&self, name: &TableName) -> DdlEffect {
        let entry = self.catalog.get(name).cloned().unwrap_or(Entry::Unknown(None));
        DdlEffect::new(Some(name), Some(name), entry)
    }

    fn apply(
        &self,
        ddl_effect: &mut DdlEffect,
        old: &Definition,
        clauses: &[Clause],
        name: &TableName,
    ) {
        let alteration = Alteration {
            clauses,
            database_charset: self.catalog.databases.get(&name.database).and_then(Option::as_deref),
            has_implicit_timestamps: self.has_implicit_timestamps,
            settings: self.settings,
            encodings: self.encodings,
        };
        match alteration.apply(old) {
            Ok(new) => ddl_effect.entry = Entry::Known(new),
            Err(problem) => ddl_effect.fail(problem, self.catalog),
        }
    }

    fn create(
        &self,
        name: &TableName,
        if_missing: bool,
        creation: &Result<Creation, Unreadable>,
    ) -> Vec<DdlEffect> {
        let existing = self.catalog.get(name);
        // MySQL logs `IF NOT EXISTS` also where it did nothing.
        if if_missing && (existing.is_some() || !(self.is_captured)(name)) {
            return Vec::new();
        }
        let mut ddl_effect = DdlEffect::new(None, Some(name), Entry::Unknown(None));
        match creation {
            Ok(Creation::Sequence) => ddl_effect.entry = Entry::Sequence,
            Ok(Creation::Like(like)) => match self.catalog.get(like) {
                None | Some(Entry::Unknown(_)) => ddl_effect.like = Some(like.clone()),
                Some(entry) => ddl_effect.entry = entry.clone(),
            },
            Ok(Creation::Clauses(clauses)) => {
                let charset = self.catalog.databases.get(&name.database).cloned().flatten();
                self.apply(
                    &mut ddl_effect,
                    &Definition { charset, ..Definition::default() },
                    clauses,
                    name,
                );
            }
            Err(problem) => ddl_effect.fail(problem.clone(), self.catalog),
        }
        if let Entry::Known(definition) = &mut ddl_effect.entry {
            definition.forget_lineage();
        }
        existing
            .and_then(Entry::latest)
            .map(|_| DdlEffect::dropped(name))
            .into_iter()
            .chain([ddl_effect])
            .collect()
    }

    fn alter(&self, name: &TableName, clauses: &Result<Vec<Clause>, Unreadable>) -> Vec<DdlEffect> {
        let (mut ddl_effect, mut others) = (self.unchanged(name), Vec::new());
        let old = self.catalog.get(name).and_then(Entry::known);
        match (clauses, old) {
            (Ok(clauses), Some(old)) => self.apply(&mut ddl_effect, old, clauses, name),
            (Ok(_), None) => {}
            (Err(problem), _) => ddl_effect.fail(problem.clone(), self.catalog),
        }
        if let (Ok([Clause::Partition(clause), Clause::MoveRows]), Some(old)) =
            (clauses.as_deref(), old)
        {
            ddl_effect.removed_rows = old.rows_removed_by(clause);
        }
        for clause in clauses.iter().flatten() {
            let other = match clause {
                Clause::RenameTable(new_name) => {
                    ddl_effect.names = vec![(0, new_name.clone())];
                    continue;
                }
                Clause::MoveRows => None,
                Clause::Exchange(other) => Some(self.unchanged(other)),
                Clause::SplitOff(other) => {
                    Some(DdlEffect::new(None, Some(other), ddl_effect.entry.clone()))
                }
                Clause::Absorb(other) => Some(DdlEffect::dropped(other)),
                _ => continue,
            };
            ddl_effect.has_unlogged_rows = true;
            others.extend(other.map(|other| DdlEffect { has_unlogged_rows: true, ..other }));
        }
        others.insert(0, ddl_effect);
        others
    }

    fn rename(&self, pairs: &[(TableName, TableName)]) -> Vec<DdlEffect> {
        let mut ddl_effects: Vec<DdlEffect> = Vec::new();
        for (step, (old, new)) in pairs.iter().enumerate() {
            let name = (step, new.clone());
            match ddl_effects.iter_mut().find(|ddl_effect| ddl_effect.to() == Some(old)) {
                Some(ddl_effect) => ddl_effect.names.push(name),
                None => ddl_effects.push(DdlEffect { names: vec![name], ..self.unchanged(old) }),
            }
        }
        ddl_effects
    }
}
