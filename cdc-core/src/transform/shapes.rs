//! The tables as the sinks know them. They are stored with the checkpoint, so new transforms reach
//! the sinks as the same schema change whether they come by a reload, a restart or a crash.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Plan, PlannedTable};
use crate::{
    Batch, Column, Error, Position, Result, SchemaChange, TableSchema,
    checkpoint::{Schemas, digest},
    snapshot::{Name, gap},
};

#[derive(Default)]
pub(crate) struct Shapes {
    record: Record,
    /// Unless the record is empty: its text with the source's schemas after it, and its length.
    stored: Option<(Arc<Schemas>, usize)>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Record {
    /// How often they have changed, which keeps the ids of like changes apart.
    revision: u64,
    /// By the source's name. A table that is not listed is delivered as it is.
    tables: Vec<(Name, Shape)>,
    doubts: Vec<String>,
    /// Those that are captured and not delivered, so that the sinks lack their rows.
    hidden: Vec<Name>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Shape {
    namespace: String,
    name: String,
    columns: Vec<Field>,
    key: Vec<usize>,
    recipe: Option<String>,
    masked: Vec<usize>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Field {
    name: String,
    origin: Option<usize>,
    data_type: String,
    source_type: String,
    is_nullable: bool,
}

/// What takes the sinks from one plan to another.
pub(crate) struct Reshaping {
    pub(crate) batch: Batch,
    pub(crate) shapes: Shapes,
    /// The source's tables whose rows, as delivered so far, are out of date.
    pub(crate) stale: Vec<Name>,
}

impl Shape {
    fn of(PlannedTable { schema, origins, recipe, masked, .. }: &PlannedTable) -> Self {
        let field = |(column, origin): (&Column, &Option<usize>)| Field {
            name: column.name().into(),
            origin: *origin,
            data_type: column.data_type().to_string(),
            source_type: column.source_type().into(),
            is_nullable: column.is_nullable(),
        };
        Self {
            namespace: schema.namespace().into(),
            name: schema.name().into(),
            columns: schema.columns().iter().zip(origins).map(field).collect(),
            key: schema.key().into(),
            recipe: (!recipe.is_empty()).then(|| digest(&recipe.join("\0"))),
            masked: masked.clone(),
        }
    }

    /// The source's columns that it delivers as they are.
    fn shown(&self) -> impl Iterator<Item = usize> {
        self.columns.iter().filter_map(|it| it.origin).filter(|it| !self.masked.contains(it))
    }

    fn untouched(table: &PlannedTable) -> Self {
        Self::of(&PlannedTable::new(table.source.clone()))
    }

    fn change_to(&self, table: &PlannedTable, new: &Self) -> Result<SchemaChange> {
        let origin = |index: usize| {
            let Field { name, origin, .. } = &new.columns[index];
            let is_same =
                |it: &Field| it.origin == *origin && (origin.is_some() || it.name == *name);
            self.columns.iter().position(is_same)
        };
        let column = |(index, field): (usize, &Field)| {
            let column = Column::new(&field.name, field.data_type.parse()?, &field.source_type)
                .with_nullable(field.is_nullable);
            // Defaults are not stored, and stay as they are while the values do.
            let heir = (0..new.columns.len()).find(|it| origin(*it) == Some(index));
            let heir = heir.filter(|it| new.columns[*it].data_type == field.data_type);
            Ok(match heir.and_then(|it| table.schema.columns()[it].default_value()) {
                Some(default) => column.with_default(default),
                None => column,
            })
        };
        let columns = self.columns.iter().enumerate().map(column).collect::<Result<_>>()?;
        let before = TableSchema::new(&self.namespace, &self.name, columns, self.key.clone())?;
        let is_stale = self.recipe != new.recipe
            || (0..new.columns.len()).any(|index| origin(index).is_none())
            || new.key.iter().map(|index| origin(*index)).ne(self.key.iter().copied().map(Some));
        Ok(SchemaChange::between(before, table.schema.clone(), origin).with_unlogged_rows(is_stale))
    }
}

impl Shapes {
    /// Takes what is stored, of which the first `length` bytes are the record.
    pub(crate) fn restore(stored: Arc<Schemas>, length: usize) -> Result<(Self, String)> {
        let damaged = || Error::fatal("the stored schemas are damaged");
        let (record, rest) = stored.text.split_at_checked(length).ok_or_else(damaged)?;
        let (record, rest) = (serde_json::from_str(record).map_err(|_| damaged())?, rest.into());
        Ok((Self { record, stored: Some((stored, length)) }, rest))
    }

    fn new(record: Record, at: &Position) -> Self {
        let stored = (record != Record::default()).then(|| {
            let text =
                serde_json::to_string(&record).expect("strings and integers serialize") + "\n";
            let length = text.len();
            (Schemas::new(text + at.schemas()), length)
        });
        Self { record, stored }
    }

    pub(crate) fn stored(&self) -> Option<(&Schemas, usize)> {
        self.stored.as_ref().map(|(schemas, length)| (&**schemas, *length))
    }

    pub(crate) fn has_doubt(&self, doubt: &str) -> bool {
        self.record.doubts.iter().any(|it| it == doubt)
    }

    pub(crate) fn doubts(&self) -> &[String] {
        &self.record.doubts
    }

    /// The source's name of each table that is delivered under another.
    pub(crate) fn source_names(&self) -> HashMap<Name, Name> {
        let names = self.record.tables.iter();
        let names = names.map(|(source, it)| (Name::new(&it.namespace, &it.name), source.clone()));
        names.filter(|(delivered, source)| delivered != source).collect()
    }

    /// The source's columns that these drop or mask, and the plan does not.
    pub(crate) fn revealed_by<'a>(&self, plan: &'a Plan) -> Vec<(&'a TableSchema, &'a str)> {
        let known: HashMap<_, _> = self.record.tables.iter().map(|(name, it)| (name, it)).collect();
        let mut revealed = Vec::new();
        for table @ PlannedTable { source, .. } in &plan.tables {
            let (Some(old), new) = (known.get(&Name::of(source)), Shape::of(table)) else {
                continue;
            };
            let columns = new.shown().filter(|index| old.shown().all(|it| it != *index));
            let columns = columns.map(|it| &source.columns()[it]).filter(|it| !it.is_placeholder());
            revealed.extend(columns.map(|column| (&**source, column.name())));
        }
        revealed
    }

    /// These at a later place. The tables in `settled` keep their shapes, and the rest follow the
    /// plan with no further word to the sinks.
    pub(crate) fn moved_to(&self, plan: &Plan, settled: &HashSet<Name>, at: &Position) -> Self {
        let kept = self.record.tables.iter().filter(|(name, _)| settled.contains(name)).cloned();
        let others = plan.tables.iter().filter(|it| !settled.contains(&Name::of(&it.source)));
        let tables = kept.chain(others.filter_map(entry)).collect();
        let (revision, hidden) = (self.record.revision, self.record.hidden.clone());
        Self::new(Record { revision, tables, doubts: plan.doubts.clone(), hidden }, at)
    }

    /// Those among the plan's tables that `is_new` are announced too.
    pub(crate) fn change_to(
        &self,
        plan: &Plan,
        is_new: impl Fn(&Name) -> bool,
        at: &Position,
    ) -> Result<Reshaping> {
        let known: HashMap<_, _> = self.record.tables.iter().map(|(name, it)| (name, it)).collect();
        let (mut changes, mut stale, mut essence) = (Vec::new(), Vec::new(), Vec::new());
        for table in &plan.tables {
            let (name, new) = (Name::of(&table.source), Shape::of(table));
            let old = known.get(&name).map_or_else(|| Shape::untouched(table), |it| (*it).clone());
            // The merge takes these for tables that the sinks have.
            let is_unveiled =
                self.record.hidden.contains(&name) || (table.is_view && !known.contains_key(&name));
            if is_new(&name) || is_unveiled {
                stale.extend(is_unveiled.then_some(name));
                essence.push((None, new));
                changes.push(SchemaChange::create(table.schema.clone()).with_unlogged_rows(true));
            } else if old != new {
                let change = old.change_to(table, &new)?;
                stale.extend(change.has_unlogged_rows().then_some(name));
                essence.push((Some(old), new));
                changes.push(change);
            }
        }
        let record = Record {
            revision: self.record.revision + u64::from(!changes.is_empty()),
            tables: plan.tables.iter().filter_map(entry).collect(),
            doubts: plan.doubts.clone(),
            hidden: plan.hidden.clone(),
        };
        let shapes = Self::new(record, at);
        // A replay must have the same id, since a sink goes by that to apply the steps only once.
        let essence =
            serde_json::to_string(&(self.record.revision, essence)).map_err(Error::fatal)?;
        let id = format!("reload-{}", digest(&essence));
        Ok(Reshaping { batch: gap::batch_of(&id, in_turn(changes)?)?, shapes, stale })
    }
}

fn entry(table: &PlannedTable) -> Option<(Name, Shape)> {
    let shape = Shape::of(table);
    (shape != Shape::untouched(table)).then(|| (Name::of(&table.source), shape))
}

/// A table takes a name only once the one that had it has moved on.
fn in_turn(mut changes: Vec<SchemaChange>) -> Result<Vec<SchemaChange>> {
    let mut ordered = Vec::new();
    while let Some(first) = changes.first() {
        let stuck = format!("{} would swap names with another table", first.table().full_name());
        let renamed = changes.iter().filter_map(|change| {
            change.before().map(|it| Name::of(it)).filter(|name| *name != Name::of(change.table()))
        });
        let (taken, count) = (renamed.collect::<HashSet<_>>(), changes.len());
        ordered.extend(changes.extract_if(.., |it| !taken.contains(&Name::of(it.table()))));
        if changes.len() == count {
            return Err(Error::fatal(stuck).with_hint("go through a third name, in two edits"));
        }
    }
    Ok(ordered)
}

impl PartialEq for Shapes {
    fn eq(&self, other: &Self) -> bool {
        self.stored().map(|(it, _)| &it.id) == other.stored().map(|(it, _)| &it.id)
    }
}

impl fmt::Debug for Shapes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.stored().map_or("none", |(it, _)| &it.id))
    }
}
