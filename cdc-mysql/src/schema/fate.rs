//! What one statement does to each table that it names.

use super::{Catalog, TableName, alter::Alteration, catalog::Entry, definition::Definition};
use crate::{
    server::Settings,
    sql::{Clause, Creation, Effect, Unreadable},
    values::Encodings,
};

pub(super) struct Fate {
    /// Its name before the statement, unless it is new.
    pub(super) from: Option<TableName>,
    /// Each name that it takes, with that step's place in the statement. With none it is dropped.
    pub(super) names: Vec<(usize, TableName)>,
    pub(super) entry: Entry,
    /// Why the statement leaves its definition unknown.
    pub(super) problem: Option<Unreadable>,
    /// It takes its definition from this table, of which nothing is known.
    pub(super) model: Option<TableName>,
    pub(super) has_unlogged_rows: bool,
}

impl Fate {
    pub(super) fn new(from: Option<&TableName>, to: Option<&TableName>, entry: Entry) -> Self {
        Self {
            from: from.cloned(),
            names: to.map(|name| (0, name.clone())).into_iter().collect(),
            entry,
            problem: None,
            model: None,
            has_unlogged_rows: false,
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

pub(super) struct Fates<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) is_captured: &'a (dyn Fn(&TableName) -> bool + Sync),
    pub(super) has_implicit_timestamps: bool,
    pub(super) settings: &'a Settings,
    pub(super) encodings: &'a Encodings,
}

impl Fates<'_> {
    pub(super) fn of(&self, effect: &Effect) -> Vec<Fate> {
        match effect {
            Effect::Create { name, if_missing, creation } => {
                self.create(name, *if_missing, creation)
            }
            Effect::Alter { name, clauses } => self.alter(name, clauses),
            Effect::Rename(pairs) => self.rename(pairs),
            Effect::Drop(names) => names.iter().map(Fate::dropped).collect(),
            // MariaDB's `OR REPLACE` drops a database too.
            Effect::DropDatabase(name) | Effect::CreateDatabase { name, if_missing: false, .. } => {
                self.catalog.names_in(name).map(|name| Fate::dropped(&name)).collect()
            }
            _ => Vec::new(),
        }
    }

    fn unchanged(&self, name: &TableName) -> Fate {
        let entry = self.catalog.get(name).cloned().unwrap_or(Entry::Unknown(None));
        Fate::new(Some(name), Some(name), entry)
    }

    fn apply(&self, fate: &mut Fate, old: &Definition, clauses: &[Clause], name: &TableName) {
        let alteration = Alteration {
            clauses,
            database_charset: self.catalog.databases.get(&name.database).and_then(Option::as_deref),
            has_implicit_timestamps: self.has_implicit_timestamps,
            settings: self.settings,
            encodings: self.encodings,
        };
        match alteration.apply(old) {
            Ok(new) => fate.entry = Entry::Known(new),
            Err(problem) => fate.fail(problem, self.catalog),
        }
    }

    fn create(
        &self,
        name: &TableName,
        if_missing: bool,
        creation: &Result<Creation, Unreadable>,
    ) -> Vec<Fate> {
        let existing = self.catalog.get(name);
        // MySQL logs `IF NOT EXISTS` also where it did nothing.
        if if_missing && (existing.is_some() || !(self.is_captured)(name)) {
            return Vec::new();
        }
        let mut fate = Fate::new(None, Some(name), Entry::Unknown(None));
        match creation {
            Ok(Creation::Sequence) => fate.entry = Entry::Sequence,
            Ok(Creation::Like(model)) => match self.catalog.get(model) {
                None | Some(Entry::Unknown(_)) => fate.model = Some(model.clone()),
                Some(entry) => fate.entry = entry.clone(),
            },
            Ok(Creation::Clauses(clauses)) => {
                let charset = self.catalog.databases.get(&name.database).cloned().flatten();
                self.apply(
                    &mut fate,
                    &Definition { charset, ..Definition::default() },
                    clauses,
                    name,
                );
            }
            Err(problem) => fate.fail(problem.clone(), self.catalog),
        }
        if let Entry::Known(definition) = &mut fate.entry {
            definition.forget_lineage();
        }
        existing
            .and_then(Entry::latest)
            .map(|_| Fate::dropped(name))
            .into_iter()
            .chain([fate])
            .collect()
    }

    fn alter(&self, name: &TableName, clauses: &Result<Vec<Clause>, Unreadable>) -> Vec<Fate> {
        let (mut fate, mut others) = (self.unchanged(name), Vec::new());
        let old = self.catalog.get(name).and_then(Entry::known);
        match (clauses, old) {
            (Ok(clauses), Some(old)) => self.apply(&mut fate, old, clauses, name),
            (Ok(_), None) => {}
            (Err(problem), _) => fate.fail(problem.clone(), self.catalog),
        }
        for clause in clauses.iter().flatten() {
            let other = match clause {
                Clause::RenameTable(new_name) => {
                    fate.names = vec![(0, new_name.clone())];
                    continue;
                }
                Clause::MoveRows => None,
                Clause::Exchange(other) => Some(self.unchanged(other)),
                Clause::SplitOff(other) => Some(Fate::new(None, Some(other), fate.entry.clone())),
                Clause::Absorb(other) => Some(Fate::dropped(other)),
                _ => continue,
            };
            fate.has_unlogged_rows = true;
            others.extend(other.map(|other| Fate { has_unlogged_rows: true, ..other }));
        }
        others.insert(0, fate);
        others
    }

    fn rename(&self, pairs: &[(TableName, TableName)]) -> Vec<Fate> {
        let mut fates: Vec<Fate> = Vec::new();
        for (step, (old, new)) in pairs.iter().enumerate() {
            let name = (step, new.clone());
            match fates.iter_mut().find(|fate| fate.to() == Some(old)) {
                Some(fate) => fate.names.push(name),
                None => fates.push(Fate { names: vec![name], ..self.unchanged(old) }),
            }
        }
        fates
    }
}
