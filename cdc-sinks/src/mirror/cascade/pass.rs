//! One pass over a run of steps.

use std::collections::{BTreeMap, HashSet, VecDeque};

use cdc_core::{
    Batch, BatchBuilder, Change, DateTime, Error, Op, Result, Row, Value,
    model::{ForeignKeyAction, Place},
};

use super::{
    Columns, FoundRow, Link, Needs, Scalar, Search, Step, Stored, Values, Wanted,
    model::Model,
    own_columns,
    recent::{Effect, Effects},
};
use crate::mirror::{Cell, rows::fill, table::Table};

/// A foreign key's action on the rows with these values. With no new ones, they are deleted.
type Action = (Search, Values, Option<Values>);

struct Output<'a> {
    table: usize,
    /// Where there is none, it is the next of those that were made.
    change: Option<Change<'a>>,
    /// Those of a lower stage are durable first.
    stage: usize,
}

pub(in crate::mirror) struct Pass<'a, 'b> {
    models: BTreeMap<usize, Model<'b>>,
    stored: &'b Stored,
    /// What it has lacked. Unless that is nothing, its output is of no use.
    pub(in crate::mirror) wanted: Wanted,
    output: Vec<Output<'a>>,
    /// A replay has the same versions, and no snapshot mends it.
    is_shared: bool,
    made: BatchBuilder,
}

/// The outcome of a pass that lacked nothing.
pub(in crate::mirror) struct Resolved<'a> {
    output: Vec<Output<'a>>,
    made: Batch,
    /// By table, what to remember, whether that has gaps, and whether it must be read again.
    tables: Vec<(usize, Effects, bool, bool)>,
}

fn scalars(row: Row<'_>) -> Values {
    row.values().filter_map(Scalar::of).collect()
}

impl<'a, 'b> Pass<'a, 'b> {
    pub(in crate::mirror) fn run<W>(
        steps: &[Step<'a>],
        chains: &[Vec<Link<'a>>],
        tables: &'b [Table<W>],
        needs: &'b BTreeMap<usize, Needs>,
        stored: &'b Stored,
        is_shared: bool,
    ) -> Result<Self> {
        let model = |(index, needs): (&usize, &'b Needs)| {
            (*index, Model::new(&tables[*index].schema, &tables[*index].recent, needs))
        };
        let (models, made) = (needs.iter().map(model).collect(), BatchBuilder::new());
        let mut pass =
            Self { models, stored, wanted: Wanted::new(), output: Vec::new(), is_shared, made };
        pass.made.begin(super::MADE, DateTime::from_unix_micros(0), [])?;
        let mut cells = Vec::new();
        for step in steps {
            match *step {
                Step::Change(table, change) if pass.models.contains_key(&table) => {
                    fill(change, &mut cells);
                    pass.change(table, change, &cells)?;
                }
                Step::Change(table, change) => {
                    pass.output.push(Output { table, change: Some(change), stage: 0 })
                }
                Step::Cascade(table, meta, cascade, chain) => {
                    let Some((key, before)) = cascade.key().zip(cascade.before()) else { continue };
                    let columns = own_columns(key);
                    let pick = |row: Row<'_>| {
                        columns.iter().filter_map(|it| Scalar::of(row.at(*it)?)).collect()
                    };
                    let action =
                        ((table, columns.clone()), pick(before), cascade.after().map(pick));
                    pass.cascade(action, meta.version(), &chains[chain])?;
                }
            }
        }
        Ok(pass)
    }

    pub(in crate::mirror) fn finish(mut self) -> Resolved<'a> {
        let tables = self
            .models
            .into_iter()
            .map(|(index, it)| (index, it.effects, it.has_gaps, it.is_wrong));
        Resolved { output: self.output, made: self.made.finish(), tables: tables.collect() }
    }

    fn stored(&mut self, search: Search, values: &Values) -> &'b [FoundRow] {
        match self.stored.get(&search).and_then(|found| found.get(values)) {
            Some(rows) => rows,
            None => {
                self.wanted.entry(search).or_default().insert(values.clone());
                &[]
            }
        }
    }

    fn model(&mut self, table: usize) -> &mut Model<'b> {
        self.models.get_mut(&table).expect("every table that a cascade reaches has one")
    }

    fn change(&mut self, table: usize, change: Change<'a>, cells: &[Cell<'a>]) -> Result<()> {
        let old_key = scalars(change.old_key().unwrap_or(change.key()));
        let model = self.model(table);
        let value = |column: &usize| match cells.get(*column)? {
            Cell::Value(value) => Scalar::of(*value),
            Cell::Stored(_) => None,
        };
        let mut values: Vec<_> = model.tracked.iter().map(value).collect();
        let is_sought = !model.indexes.is_empty();
        if is_sought && change.op() == Op::Update && values.contains(&None) {
            let search = (table, model.schema.key().to_vec());
            let old = match model.rows.get(&old_key).cloned() {
                Some(touched) => touched,
                None => self.stored(search, &old_key).first().cloned(),
            };
            // A replay must not take a later row's values for its own.
            if self.is_shared
                && old.as_ref().is_some_and(|row| row.version >= change.meta().version())
            {
                self.output.push(Output { table, change: Some(change), stage: 0 });
                return Ok(());
            }
            let old = old.into_iter().flat_map(|row| row.values);
            values.iter_mut().zip(old).for_each(|(value, old)| _ = value.get_or_insert(old));
        }
        let model = self.model(table);
        if change.op() != Op::Read {
            model.assign(&values);
        }
        let mut values: Values = values.into_iter().map(|it| it.unwrap_or(Scalar::Null)).collect();
        let as_read = (change.op() == Op::Read).then(|| values.clone());
        if as_read.is_some() && !model.bring_up_to_date(&mut values) {
            return Ok(());
        }
        if is_sought {
            model.rows.insert(old_key, None);
            if change.op() != Op::Delete {
                model.put(FoundRow { values: values.clone(), version: change.meta().version() });
            }
        }
        match as_read.filter(|as_read| *as_read != values) {
            Some(_) => {
                self.make(table, change.meta().version(), None, Some((&values, change.after())))
            }
            None => {
                self.output.push(Output { table, change: Some(change), stage: 0 });
                Ok(())
            }
        }
    }

    fn cascade(&mut self, first: Action, version: u64, chain: &[Link<'_>]) -> Result<()> {
        let mut queue = VecDeque::from([(first, 0)]);
        while let Some((((table, columns), old, new), depth)) = queue.pop_front() {
            if old.contains(&Scalar::Null) || new.as_ref() == Some(&old) {
                continue;
            }
            for row in self.matching((table, columns.clone()), &old, version) {
                let next = self.act(table, &row, (&columns, new.as_ref()), version)?;
                if self.is_shared && next.is_none() && !chain.is_empty() {
                    self.output.last_mut().into_iter().for_each(|it| it.stage = usize::MAX - depth);
                }
                let model = self.model(table);
                for Link { child, key, referenced, .. } in
                    chain.iter().filter(|link| link.parent == table)
                {
                    let before = model.pick(&row.values, referenced);
                    let after = next.as_ref().map(|next| model.pick(next, referenced));
                    let action = if after.is_some() { key.on_update } else { key.on_delete };
                    let new = match action.filter(|_| after.as_ref() != Some(&before)) {
                        Some(ForeignKeyAction::Cascade) => after,
                        Some(ForeignKeyAction::SetNull) => Some(vec![Scalar::Null; before.len()]),
                        None => continue,
                    };
                    queue.push_back((((*child, own_columns(key)), before, new), depth + 1));
                }
            }
            // The writer of a topic has the table read again if a read can come late.
            if self.is_shared {
                continue;
            }
            let model = self.model(table);
            if let Some(new) = new.clone().filter(|new| model.effect(&columns, new).is_some()) {
                model.remember(&columns, new, Effect::Unknown);
            }
            let effect = new.map_or(Effect::Delete, Effect::Set);
            let is_first = model.effect(&columns, &old).is_none_or(|it| *it == effect);
            model.remember(&columns, old, if is_first { effect } else { Effect::Unknown });
        }
        Ok(())
    }

    /// The rows that have these values now.
    fn matching(&mut self, search: Search, values: &Values, version: u64) -> Vec<FoundRow> {
        let end = if self.is_shared { version } else { u64::MAX };
        let (stored, (table, columns)) = (self.stored(search.clone(), values), search);
        let model = self.model(table);
        let keys = model.indexes.get_mut(&columns).and_then(|index| index.remove(values));
        let keys: HashSet<_> = keys.into_iter().flatten().collect();
        let touched = keys.iter().filter_map(|key| model.rows.get(key)?.as_ref());
        let touched = touched.filter(|row| model.pick(&row.values, &columns) == *values);
        let is_untouched = |row: &&FoundRow| {
            row.version < end
                && !model.rows.contains_key(&model.pick(&row.values, model.schema.key()))
        };
        stored.iter().filter(is_untouched).chain(touched).cloned().collect()
    }

    /// Deletes the row, or gives it new values. Returns what it is now.
    fn act(
        &mut self,
        table: usize,
        row: &FoundRow,
        (columns, new): (&Columns, Option<&Values>),
        version: u64,
    ) -> Result<Option<Values>> {
        let model = self.model(table);
        let key = model.pick(&row.values, model.schema.key());
        model.rows.insert(key.clone(), None);
        let Some(new) = new else {
            return self.make(table, version, Some(&row.values), None).map(|()| None);
        };
        let mut next = row.values.clone();
        columns.iter().zip(new).for_each(|(column, new)| next[model.slot(*column)] = new.clone());
        // The row may be one that the source has lost, which a snapshot's end must still sweep.
        let stays = key == model.pick(&next, model.schema.key());
        let version = if stays { version.min(row.version.saturating_add(1)) } else { version };
        model.put(FoundRow { values: next.clone(), version });
        self.make(table, version, Some(&row.values), Some((&next, None))).map(|()| Some(next))
    }

    /// Adds a change. The columns that are not tracked are those of the row beside `after`, or absent.
    fn make(
        &mut self,
        table: usize,
        version: u64,
        before: Option<&Values>,
        after: Option<(&Values, Option<Row<'_>>)>,
    ) -> Result<()> {
        let Model { schema, tracked, .. } = &self.models[&table];
        let op = if after.is_some() { Op::Update } else { Op::Delete };
        self.output.push(Output { table, change: None, stage: 0 });
        self.made.change(schema, op, Place::new(0).with_version(version)?, |out| {
            for (values, rest) in before.map(|it| (it, None)).into_iter().chain(after) {
                for (index, column) in schema.columns().iter().enumerate() {
                    out.push(match tracked.binary_search(&index) {
                        Ok(slot) => values[slot].value(column.data_type()).ok_or_else(|| {
                            let problem = format!(
                                "its mirror has a {} that the source cannot",
                                column.name()
                            );
                            Error::fatal(problem).into_refusal()
                        })?,
                        Err(_) => rest.and_then(|row| row.at(index)).unwrap_or(Value::Absent),
                    });
                }
            }
            Ok(())
        })
    }
}

impl<'a> Resolved<'a> {
    /// For each stage, each table's changes in order.
    pub(in crate::mirror) fn stages(
        &self,
    ) -> impl Iterator<Item = BTreeMap<usize, Vec<Change<'_>>>> {
        let (mut made, mut stages) =
            (self.made.changes(), BTreeMap::<_, BTreeMap<_, Vec<_>>>::new());
        for Output { table, change, stage } in &self.output {
            let changes = stages.entry(*stage).or_default().entry(*table).or_default();
            changes.extend(change.or_else(|| made.next()));
        }
        stages.into_values()
    }

    /// Leaves each table its effects to remember. Returns those that must be read again.
    pub(in crate::mirror) fn remember<W>(&mut self, tables: &mut [Table<W>]) -> Vec<usize> {
        let mut wrong = Vec::new();
        for (index, effects, has_gaps, is_wrong) in std::mem::take(&mut self.tables) {
            tables[index].recent.has_gaps |= has_gaps;
            tables[index].recent.extend(effects);
            wrong.extend(is_wrong.then_some(index));
        }
        wrong
    }
}
