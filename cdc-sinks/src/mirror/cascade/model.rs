//! One table during a pass.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use cdc_core::TableSchema;

use super::{
    Columns, FoundRow, Link, Recent, Scalar, Step, Values, own_columns,
    recent::{Effect, Effects},
};
use crate::mirror::table::Table;

/// What a pass needs of a table's rows.
#[derive(Default)]
pub(in crate::mirror) struct Needs {
    /// The foreign keys by which they are sought.
    pub(in crate::mirror) searches: BTreeSet<Columns>,
    /// Those columns, the key, and what other tables reference.
    pub(in crate::mirror) tracked: BTreeSet<usize>,
}

impl Needs {
    /// For each table that a cascade can reach, or has reached lately.
    pub(in crate::mirror) fn of<W>(
        steps: &[Step<'_>],
        chains: &[Vec<Link<'_>>],
        tables: &[Table<W>],
    ) -> BTreeMap<usize, Self> {
        let mut all = BTreeMap::<_, Self>::new();
        for step in steps {
            match step {
                Step::Cascade(table, _, cascade, _) => all
                    .entry(*table)
                    .or_default()
                    .searches
                    .extend(cascade.key().map(|key| own_columns(key))),
                Step::Change(table, _) if tables[*table].recent.is_empty() => {}
                Step::Change(table, _) => _ = all.entry(*table).or_default(),
            }
        }
        for Link { parent, child, key, referenced, .. } in chains.iter().flatten() {
            all.entry(*child).or_default().searches.insert(own_columns(key));
            all.entry(*parent).or_default().tracked.extend(referenced);
        }
        for (index, Self { searches, tracked }) in &mut all {
            let Table { schema, recent, .. } = &tables[*index];
            tracked.extend(searches.iter().chain(recent.columns()).flatten().chain(schema.key()));
        }
        all
    }
}

/// What a pass knows of one table.
pub(super) struct Model<'a> {
    pub(super) schema: Arc<TableSchema>,
    recent: &'a Recent,
    /// The columns that it keeps of each row, in order.
    pub(super) tracked: Columns,
    /// By key, the rows that steps have touched. One that is gone has none.
    pub(super) rows: HashMap<Values, Option<FoundRow>>,
    /// For each foreign key that acts, the keys of the touched rows that have had each value.
    pub(super) indexes: HashMap<Columns, HashMap<Values, Vec<Values>>>,
    /// The foreign keys whose effects it remembers.
    watched: BTreeSet<Columns>,
    pub(super) effects: Effects,
    /// Some values may have come back unnoticed, as when an update gives only a part of them.
    pub(super) has_gaps: bool,
    /// A row that was read cannot be put right.
    pub(super) is_wrong: bool,
}

impl<'a> Model<'a> {
    pub(super) fn new(schema: &Arc<TableSchema>, recent: &'a Recent, needs: &Needs) -> Self {
        Self {
            schema: schema.clone(),
            recent,
            tracked: needs.tracked.iter().copied().collect(),
            rows: HashMap::new(),
            indexes: needs.searches.iter().map(|it| (it.clone(), HashMap::new())).collect(),
            watched: needs.searches.iter().chain(recent.columns()).cloned().collect(),
            effects: Effects::new(),
            has_gaps: recent.has_gaps,
            is_wrong: false,
        }
    }

    pub(super) fn pick(&self, row: &[Scalar], columns: &[usize]) -> Values {
        columns.iter().map(|column| row[self.slot(*column)].clone()).collect()
    }

    pub(super) fn slot(&self, column: usize) -> usize {
        self.tracked.partition_point(|it| *it < column)
    }

    pub(super) fn effect(&self, columns: &Columns, values: &Values) -> Option<&Effect> {
        let own = self.effects.get(columns).and_then(|it| it.get(values));
        own.or_else(|| self.recent.effect(columns, values))
    }

    pub(super) fn remember(&mut self, columns: &Columns, values: Values, effect: Effect) {
        self.effects.entry(columns.clone()).or_default().insert(values, effect);
    }

    pub(super) fn put(&mut self, row: FoundRow) {
        let key = self.pick(&row.values, self.schema.key());
        let mut indexes = std::mem::take(&mut self.indexes);
        for (columns, index) in &mut indexes {
            index.entry(self.pick(&row.values, columns)).or_default().push(key.clone());
        }
        self.indexes = indexes;
        self.rows.insert(key, Some(row));
    }

    /// Notes that a row has been given the values that are known here.
    pub(super) fn assign(&mut self, values: &[Option<Scalar>]) {
        for columns in self.watched.clone() {
            let given: Values =
                columns.iter().filter_map(|it| values[self.slot(*it)].clone()).collect();
            if given.len() < columns.len() {
                self.has_gaps |= !given.is_empty();
            } else if self.effect(&columns, &given).is_some() {
                self.remember(&columns, given, Effect::Unknown);
            }
        }
    }

    /// Applies the recent cascades to a row that was read. Returns false if it is not to be written.
    pub(super) fn bring_up_to_date(&mut self, row: &mut Values) -> bool {
        self.is_wrong |= self.has_gaps;
        let key = self.pick(row, self.schema.key());
        // Values that come back are unknown, so this ends.
        loop {
            let effect = |columns: &Columns| {
                Some((columns.clone(), self.effect(columns, &self.pick(row, columns))?.clone()))
            };
            match self.watched.iter().find_map(effect) {
                None if key == self.pick(row, self.schema.key()) => return true,
                Some((_, Effect::Delete)) => return false,
                Some((columns, Effect::Set(new))) => {
                    columns.iter().zip(new).for_each(|(column, new)| row[self.slot(*column)] = new)
                }
                // Under another key, it might undo that key's later changes.
                None | Some((_, Effect::Unknown)) => {
                    self.is_wrong = true;
                    return key == self.pick(row, self.schema.key());
                }
            }
        }
    }
}
