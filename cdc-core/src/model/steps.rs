//! Works out the steps of a schema change.

use std::sync::Arc;

use super::{SchemaChange, SchemaStep, TableSchema};

impl SchemaStep {
    /// Takes each column's name with the one that it should have, and gives the renames in an order in
    /// which no two columns ever share a name. A swap goes through a spare one. The wanted names
    /// must all differ, or some columns do not get theirs.
    pub fn renames<'a>(names: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<Self> {
        let mut names: Vec<_> = names.map(|(name, wanted)| (name.to_string(), wanted)).collect();
        let mut steps = Vec::new();
        // No column needs more than a spare name and then its own.
        for _ in 0..2 * names.len() {
            let Some(first) = names.iter().position(|(name, wanted)| name != wanted) else { break };
            let is_free = |wanted: &str| names.iter().all(|(name, _)| name != wanted);
            let (index, next) = match names.iter().position(|(_, wanted)| is_free(wanted)) {
                Some(index) => (index, names[index].1.to_string()),
                None => {
                    let mut spare = names[first].0.clone();
                    while names.iter().any(|(name, wanted)| *name == spare || *wanted == spare) {
                        spare.push('~');
                    }
                    (first, spare)
                }
            };
            steps.push(Self::RenameColumn(
                std::mem::replace(&mut names[index].0, next.clone()),
                next,
            ));
        }
        steps
    }
}

impl SchemaChange {
    /// An [`alter`](Self::alter) with its steps. `origin` takes the index of a column of `after`,
    /// and gives that of the column of `before` that it was.
    pub fn between(
        before: Arc<TableSchema>,
        after: Arc<TableSchema>,
        origin: impl Fn(usize) -> Option<usize>,
    ) -> Self {
        let mut unclaimed: Vec<_> = before.columns().iter().map(Some).collect();
        let columns = after.columns().iter().enumerate();
        let pairs: Vec<_> = columns
            .map(|(index, new)| (origin(index).and_then(|it| unclaimed.get_mut(it)?.take()), new))
            .collect();
        let dropped = unclaimed.into_iter().flatten();
        let mut steps: Vec<_> =
            dropped.map(|it| SchemaStep::DropColumn(it.name().into())).collect();
        let names = pairs.iter().filter_map(|(old, new)| Some((old.as_ref()?.name(), new.name())));
        steps.extend(SchemaStep::renames(names));
        steps.extend(pairs.iter().filter_map(|(old, new)| {
            match old {
                None => Some(SchemaStep::AddColumn(new.name().into())),
                Some(old) => ((*old).clone().with_name(new.name()) != **new)
                    .then(|| SchemaStep::AlterColumn(new.name().into())),
            }
        }));
        Self::alter(before, after, steps)
    }
}
