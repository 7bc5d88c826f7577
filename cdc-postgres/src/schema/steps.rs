//! The steps from one shape of a table to the next, in an order in which each can be applied.

use cdc_core::SchemaStep;

use super::{Field, Table};

pub(super) fn between(old: &Table, new: &Table) -> Vec<SchemaStep> {
    let dropped = old.fields.iter().filter(|field| new.field(field.number).is_none());
    let mut steps: Vec<_> =
        dropped.map(|field| SchemaStep::DropColumn(field.name.clone())).collect();

    let kept = || new.fields.iter().filter_map(|field| Some((old.field(field.number)?, field)));
    steps.extend(renames(kept().map(|(old, new)| (old.name.clone(), &*new.name)).collect()));
    let altered =
        kept().filter(|(old, new)| **new != Field { name: new.name.clone(), ..(*old).clone() });
    steps.extend(altered.map(|(_, field)| SchemaStep::AlterColumn(field.name.clone())));

    let added = new.fields.iter().filter(|field| old.field(field.number).is_none());
    steps.extend(added.map(|field| SchemaStep::AddColumn(field.name.clone())));
    steps
}

/// Takes each column's name with the one that it should have. A swap goes through a spare name.
fn renames(mut names: Vec<(String, &str)>) -> Vec<SchemaStep> {
    let mut steps = Vec::new();
    while let Some(first) = names.iter().position(|(name, wanted)| name != wanted) {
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
        steps.push(SchemaStep::RenameColumn(
            std::mem::replace(&mut names[index].0, next.clone()),
            next,
        ));
    }
    steps
}
