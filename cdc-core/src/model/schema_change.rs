use std::sync::Arc;

use super::{removed_rows::RemovedRows, schema::TableSchema};

/// A table was created, altered, renamed or dropped.
#[derive(Clone, Debug, PartialEq)]
pub struct SchemaChange {
    before: Option<Arc<TableSchema>>,
    after: Option<Arc<TableSchema>>,
    steps: Vec<SchemaStep>,
    statement: Option<String>,
    has_unlogged_rows: bool,
    removed_rows: Option<RemovedRows>,
}

/// One step from a table's old columns to its new ones. Details are in the two schemas.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum SchemaStep {
    /// The column of this name was added. Existing rows hold its default, or else NULL.
    AddColumn(String),
    /// The column of this name was dropped.
    DropColumn(String),
    /// The column of the first name now has the second.
    RenameColumn(String, String),
    /// The column of this name has a new type, nullability or default.
    AlterColumn(String),
}

impl SchemaChange {
    /// A new table.
    pub fn create(table: Arc<TableSchema>) -> Self {
        Self {
            before: None,
            after: Some(table),
            steps: Vec::new(),
            statement: None,
            has_unlogged_rows: false,
            removed_rows: None,
        }
    }

    /// A table with a new name, key or columns.
    pub fn alter(
        before: Arc<TableSchema>,
        after: Arc<TableSchema>,
        steps: Vec<SchemaStep>,
    ) -> Self {
        Self {
            before: Some(before),
            after: Some(after),
            steps,
            statement: None,
            has_unlogged_rows: false,
            removed_rows: None,
        }
    }

    /// A table that is gone.
    pub fn drop(table: Arc<TableSchema>) -> Self {
        Self {
            before: Some(table),
            after: None,
            steps: Vec::new(),
            statement: None,
            has_unlogged_rows: false,
            removed_rows: None,
        }
    }

    /// Adds the statement that made the change.
    #[must_use]
    pub fn with_statement(self, statement: impl Into<String>) -> Self {
        Self { statement: Some(statement.into()), ..self }
    }

    /// Sets [`has_unlogged_rows`](Self::has_unlogged_rows).
    #[must_use]
    pub fn with_unlogged_rows(self, has_unlogged_rows: bool) -> Self {
        Self { has_unlogged_rows, removed_rows: None, ..self }
    }

    /// Sets [`removed_rows`](Self::removed_rows), if it has unlogged rows and changes nothing else.
    #[must_use]
    pub fn with_removed_rows(self, removed_rows: Option<RemovedRows>) -> Self {
        let is_alone = self.has_unlogged_rows && self.steps.is_empty() && self.before == self.after;
        Self { removed_rows: removed_rows.filter(|_| is_alone), ..self }
    }

    /// The old schema, unless the table is new.
    pub fn before(&self) -> Option<&Arc<TableSchema>> {
        self.before.as_ref()
    }

    /// The new schema, unless the table is gone.
    pub fn after(&self) -> Option<&Arc<TableSchema>> {
        self.after.as_ref()
    }

    /// The steps from the old columns to the new, in order.
    pub fn steps(&self) -> &[SchemaStep] {
        &self.steps
    }

    /// The statement, where the log has it.
    pub fn statement(&self) -> Option<&str> {
        self.statement.as_deref()
    }

    /// Whether the source knows that rows may have come, gone or changed in ways that neither the
    /// steps nor the log describe, as when a partition is dropped. A copy then needs reloading.
    pub fn has_unlogged_rows(&self) -> bool {
        self.has_unlogged_rows
    }

    /// Which those rows are, if they have only gone. The table is then not read again, so a copy must
    /// delete them. A sink gets this only if it is a [mirror](crate::Sink::is_mirror), or if
    /// [no such read is wanted](crate::PipelineBuilder::reread_after_partitions).
    pub fn removed_rows(&self) -> Option<&RemovedRows> {
        self.removed_rows.as_ref()
    }

    /// Whether a copy must be read again, since it does not say which its unlogged rows are.
    pub fn needs_snapshot(&self) -> bool {
        self.has_unlogged_rows && self.removed_rows.is_none()
    }

    /// The change as a reader of only some tables sees it. A table that is renamed from or to one
    /// of the others is dropped or created.
    pub fn restricted_to(&self, is_seen: impl Fn(&TableSchema) -> bool) -> Option<Self> {
        if self.before.iter().chain(&self.after).all(|table| is_seen(table)) {
            return Some(self.clone());
        }
        let seen = |table: &Option<Arc<TableSchema>>| table.clone().filter(|it| is_seen(it));
        let created = seen(&self.after).map(|table| Self::create(table).with_unlogged_rows(true));
        seen(&self.before).map(Self::drop).or(created)
    }

    /// The new schema, or else the old one.
    pub fn table(&self) -> &Arc<TableSchema> {
        self.after().or(self.before()).expect("every constructor sets a schema")
    }
}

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
