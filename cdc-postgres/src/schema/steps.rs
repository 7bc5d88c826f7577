//! The steps from one shape of a table to the next, in an order in which each can be applied.

use cdc_core::SchemaStep;

use super::{Field, Table};

pub(super) fn between(old: &Table, new: &Table) -> Vec<SchemaStep> {
    let dropped = old.fields.iter().filter(|field| new.field(field.number).is_none());
    let mut steps: Vec<_> =
        dropped.map(|field| SchemaStep::DropColumn(field.name.clone())).collect();

    let kept = || new.fields.iter().filter_map(|field| Some((old.field(field.number)?, field)));
    steps.extend(SchemaStep::renames(kept().map(|(old, new)| (&*old.name, &*new.name))));
    let altered =
        kept().filter(|(old, new)| **new != Field { name: new.name.clone(), ..(*old).clone() });
    steps.extend(altered.map(|(_, field)| SchemaStep::AlterColumn(field.name.clone())));

    let added = new.fields.iter().filter(|field| old.field(field.number).is_none());
    steps.extend(added.map(|field| SchemaStep::AddColumn(field.name.clone())));
    steps
}
