//! What the transforms say that they will do, and whether that suits the tables.

use std::{collections::HashMap, sync::Arc};

use super::Transform;
use crate::{
    AdminContext, Checkpoint, Column, Error, Inventory, Result, TableReader, TableSchema,
    snapshot::Name, view::Outlines,
};

/// The captured tables, as the transforms before this one leave them. See [`Transform::plan`].
///
/// It has no tables if the source cannot list them, as Kafka's cannot.
pub struct Plan {
    pub(super) tables: Vec<PlannedTable>,
    pub(crate) doubts: Vec<String>,
    /// Those that are captured only for a view, in order.
    pub(super) hidden: Vec<Name>,
}

/// One table of a [`Plan`].
pub struct PlannedTable {
    pub(super) source: Arc<TableSchema>,
    pub(super) schema: Arc<TableSchema>,
    /// For each column, the source's that it comes from.
    pub(super) origins: Vec<Option<usize>>,
    pub(super) recipe: Vec<String>,
    /// The source's columns whose values are not delivered as they are.
    pub(super) masked: Vec<usize>,
    /// The source's columns that a transform reads, whether or not they are delivered.
    read: Vec<usize>,
    reader_of_old_values: Option<String>,
    pub(super) is_view: bool,
    pub(super) is_approved: bool,
}

impl Plan {
    pub(crate) fn new(
        tables: Vec<Arc<TableSchema>>,
        views: &Outlines,
        transforms: &[Box<dyn Transform>],
    ) -> Result<Self> {
        let planned = |table: Arc<TableSchema>| match views.named(&table) {
            // Its columns move as its query is edited, so they can be matched only by name.
            Some(view) => PlannedTable {
                origins: vec![None; table.columns().len()],
                recipe: vec![view.recipe.clone()],
                is_view: true,
                ..PlannedTable::new(table)
            },
            None => PlannedTable::new(table),
        };
        let (tables, hidden) = (tables.into_iter().map(planned).collect(), views.hidden.iter());
        let mut plan = Self { tables, doubts: Vec::new(), hidden: hidden.cloned().collect() };
        plan.hidden.sort();
        for (number, transform) in (1..).zip(transforms) {
            transform
                .plan(&mut plan)
                .map_err(|it| it.context(format_args!("transform {number}")))?;
        }
        if plan.tables.is_empty() {
            plan.doubts.clear();
        }
        let mut names = HashMap::new();
        for PlannedTable { source, schema, .. } in &plan.tables {
            if let Some(other) = names.insert(Name::of(schema), source.full_name()) {
                return Err(Error::fatal(format!(
                    "{other} and {} would both be delivered as {}",
                    source.full_name(),
                    schema.full_name()
                ))
                .with_hint("keep their names apart, or a truncate of one would empty both"));
            }
        }
        Ok(plan)
    }

    /// Fails if it delivers a placeholder.
    pub(crate) fn deliverable(self) -> Result<Self> {
        self.tables.iter().try_for_each(|it| refuse_placeholders(&it.source, &it.schema))?;
        Ok(self)
    }

    /// A table by the source's name for it: as the source has it, and as it is delivered.
    pub(crate) fn find(&self, name: &Name) -> Option<(&Arc<TableSchema>, &Arc<TableSchema>)> {
        self.tables.iter().find(|it| name.is(&it.source)).map(|it| (&it.source, &it.schema))
    }

    /// The tables.
    pub fn tables(&mut self) -> &mut [PlannedTable] {
        &mut self.tables
    }

    /// Reports a likely mistake, such as the name of a column that no table has.
    ///
    /// It keeps new settings from being used. If DDL brings it about later, it is only a warning.
    pub fn doubt(&mut self, problem: impl Into<String>) {
        self.doubts.push(problem.into());
    }
}

impl PlannedTable {
    pub(super) fn new(source: Arc<TableSchema>) -> Self {
        Self {
            schema: source.clone(),
            origins: (0..source.columns().len()).map(Some).collect(),
            source,
            recipe: Vec::new(),
            masked: Vec::new(),
            read: Vec::new(),
            reader_of_old_values: None,
            is_view: false,
            is_approved: false,
        }
    }

    /// Its name, columns and key so far.
    pub fn schema(&self) -> &Arc<TableSchema> {
        &self.schema
    }

    /// Gives it another name, columns or key. `origin` takes the index of a new column, and gives
    /// that of the old one whose values it has.
    pub fn reshape(&mut self, schema: Arc<TableSchema>, origin: impl Fn(usize) -> Option<usize>) {
        let origins = (0..schema.columns().len()).map(|index| *self.origins.get(origin(index)?)?);
        (self.origins, self.schema) = (origins.collect(), schema);
    }

    /// Says that it chooses rows or alters values. When `recipe` is not what it was, the rows that
    /// the sinks have are out of date, and the table is read again. Only a digest is stored.
    pub fn rewrite_rows(&mut self, recipe: impl Into<String>) {
        self.recipe.push(recipe.into());
    }

    /// The same for the column at this index, whose values it hides.
    pub fn mask(&mut self, column: usize, recipe: &str) {
        let origin = self.origins.get(column).copied().flatten();
        self.masked.extend(origin);
        let own = self.schema.columns().get(column);
        let name =
            origin.map_or(own, |origin| self.source.columns().get(origin)).map_or("", Column::name);
        self.recipe.push(format!("{name} as {recipe}"));
    }

    /// Says that the user has chosen the columns of this very table. It is then not refused for
    /// looking like a copy of one whose columns are hidden.
    pub fn approve_columns(&mut self) {
        self.is_approved = true;
    }

    /// Says that it reads the column at this index. The source must then supply its values, even if
    /// a later transform drops it.
    pub fn read_column(&mut self, column: usize) {
        self.read.extend(self.origins.get(column).copied().flatten());
    }

    /// For each of the source's columns, whether it is in the key, delivered or read.
    pub(crate) fn needed_columns(&self) -> Vec<bool> {
        let mut needed = vec![false; self.source.columns().len()];
        let delivered = self.origins.iter().flatten();
        delivered.chain(&self.read).chain(self.source.key()).for_each(|at| needed[*at] = true);
        needed
    }

    /// Has the pipeline refuse to start unless the source sends whole old rows of this table.
    /// `reader` is who needs them, as in `the rule "low"`.
    pub fn need_old_values(&mut self, reader: impl Into<String>) {
        self.reader_of_old_values.get_or_insert(reader.into());
    }
}

/// Fails if the sinks would get a column that the account may not read.
pub(crate) fn refuse_placeholders(source: &TableSchema, delivered: &TableSchema) -> Result<()> {
    if !delivered.columns().iter().any(Column::is_placeholder) {
        return Ok(());
    }
    let name = source.full_name();
    Err(Error::fatal(format!("the account may not read some columns of {name}")).with_hint(
        format!(
            "GRANT SELECT ON {name} to the account, or leave each of them out with keep_columns or \
         drop_columns"
        ),
    ))
}

/// Having none needs trying too, if there were some.
pub(crate) fn needs_vetting(transforms: &[Box<dyn Transform>], saved: Option<&Checkpoint>) -> bool {
    !transforms.is_empty() || saved.is_some_and(|saved| saved.shapes.stored().is_some())
}

/// Fails unless the transforms suit the server as it is now.
///
/// A name may be one that the log has yet to reach or to leave behind, so it need only fit the
/// server or the checkpoint. And what was accepted before never keeps a pipeline from restarting.
pub(crate) fn vet(
    transforms: &[Box<dyn Transform>],
    mut inventory: Inventory,
    (reader, views): (&dyn TableReader, &Outlines),
    saved: Option<&Checkpoint>,
    cx: &AdminContext,
) -> Result<()> {
    views.present(&mut inventory);
    let today = Plan::new(inventory.tables.clone(), views, transforms)?.deliverable()?;
    let mut doubts = today.doubts.clone();
    for table @ PlannedTable { source, schema, reader_of_old_values, .. } in &today.tables {
        let mut denied = inventory.denied_columns.get(&Name::of(source)).into_iter().flatten();
        if let Some((_, denial)) =
            denied.find(|(column, _)| table.needed_columns().get(*column) == Some(&true))
        {
            return Err(denial.clone());
        }
        // A snapshot by key delivers a row beside its changes, and only the key shows that it is one.
        if cx.takes_snapshots && schema.key().is_empty() && !source.key().is_empty() {
            return Err(Error::fatal(format!(
                "a snapshot of {} without its key could repeat rows",
                source.full_name()
            ))
            .with_hint("keep or hash the key, or turn snapshots off"));
        }
        let lack = inventory.without_old_values.get(&Name::of(source));
        if let Some((reader, lack)) = reader_of_old_values.as_ref().zip(lack) {
            let need = format_args!("{reader} needs the old values of {}", source.full_name());
            return Err(lack.clone().context(need));
        }
    }
    if let Some(saved) = saved {
        // The pipeline is about to do this, when it is too late to refuse a source.
        let known = reader.tables(&saved.position)?;
        let next = Plan::new(known.clone(), views, transforms)?;
        saved.shapes.change_to(&next, |_| false, &saved.position)?;
        refuse_reveals(saved.shapes.revealed_by(&next), &inventory)?;
        today.refuse_copies(&known, views, transforms)?;
        let all = inventory.tables.into_iter().chain(known);
        let earlier: HashMap<_, _> = all.map(|table| (Name::of(&table), table)).collect();
        // A table that has been renamed is there twice, which is no mistake of the transforms.
        if let Ok(earlier) = Plan::new(earlier.into_values().collect(), views, transforms) {
            doubts.retain(|doubt| earlier.doubts.contains(doubt));
        }
        doubts.retain(|doubt| !saved.shapes.has_doubt(doubt));
    }
    match doubts.is_empty() {
        true => Ok(()),
        false => Err(Error::fatal(doubts.join("; ")).with_hint(
            "check the spelling and the case, which tables it is for, and what the transforms before \
             it leave; in a list, a name with a * need not match yet",
        )),
    }
}

/// Settings that fit the server can still uncover, in a backlog, a column that has since been
/// renamed or dropped.
fn refuse_reveals(revealed: Vec<(&TableSchema, &str)>, inventory: &Inventory) -> Result<()> {
    let today: HashMap<_, _> = inventory.tables.iter().map(|it| (Name::of(it), it)).collect();
    let is_gone = |(table, column): &(&TableSchema, &str)| {
        today
            .get(&Name::of(table))
            .is_none_or(|it| it.columns().iter().all(|it| it.name() != *column))
    };
    match revealed.into_iter().find(is_gone).filter(|_| !today.is_empty()) {
        Some((table, column)) => Err(Error::fatal(format!(
            "{}.{column} is hidden, and would be delivered from the log that is yet to be read",
            table.full_name()
        ))
        .with_hint("keep its old name in the transform until the pipeline has caught up")),
        None => Ok(()),
    }
}
