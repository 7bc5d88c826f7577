//! Stops a transform that would corrupt the stream.
//!
//! Snapshots, reloads and verification all go by a transform's plan, so its columns must be those
//! that it planned. And a sink that waits for a commit must get one.

use std::{collections::HashMap, sync::Arc};

use super::{
    Transform,
    plan::{Plan, PlannedTable},
};
use crate::{
    error::{Error, Result},
    model::{Batch, DataType, TableSchema},
};

/// A source of messages can make new schemas without end.
const MOST_SCHEMAS: usize = 1 << 14;

/// By its address, which stays unique while the schema is held.
type SchemaSet = HashMap<usize, Arc<TableSchema>>;

#[derive(Default)]
pub(super) struct Contract {
    label: String,
    inputs: SchemaSet,
    /// What it planned for those, by full name.
    planned: HashMap<String, Vec<Arc<TableSchema>>>,
    accepted: SchemaSet,
    input: Commits,
    output: Commits,
}

/// Follows a stream's transactions.
#[derive(Default)]
struct Commits {
    /// The id of the one that has had an event and no commit.
    open: Option<String>,
    /// One has been followed by another with no commit between them.
    has_gap: bool,
}

impl Commits {
    fn follow(&mut self, batch: &Batch) {
        let mut open = self.open.as_deref();
        for (id, is_commit) in batch.transactions() {
            self.has_gap |= open.zip(id).is_some_and(|(open, id)| open != id);
            open = id.filter(|_| !is_commit);
        }
        self.open = open.map(String::from);
    }
}

fn insert(set: &mut SchemaSet, table: &Arc<TableSchema>) -> bool {
    let address = Arc::as_ptr(table) as usize;
    !set.contains_key(&address) && set.insert(address, table.clone()).is_none()
}

fn has_same_columns(one: &TableSchema, other: &TableSchema) -> bool {
    fn columns(table: &TableSchema) -> impl Iterator<Item = (&str, &DataType)> {
        table.columns().iter().map(|column| (column.name(), column.data_type()))
    }
    one.key() == other.key() && columns(one).eq(columns(other))
}

impl Contract {
    pub(super) fn new(label: String) -> Self {
        Self { label, ..Self::default() }
    }

    pub(super) fn label(&self) -> &str {
        &self.label
    }

    /// Call it before the transform gets the batch.
    pub(super) fn begin(&mut self, batch: &Batch, transform: &dyn Transform) {
        if self.inputs.len() + self.accepted.len() > MOST_SCHEMAS {
            self.inputs.clear();
            self.planned.clear();
            self.accepted.clear();
        }
        for table in batch.schemas().filter(|table| insert(&mut self.inputs, table)) {
            let mut plan = Plan::of(vec![PlannedTable::new(table.clone())]);
            // An error is reported when the whole pipeline is planned, or by `apply`.
            if transform.plan(&mut plan).is_ok() {
                for PlannedTable { schema, .. } in plan.tables {
                    self.planned.entry(schema.full_name().into()).or_default().push(schema);
                }
            }
        }
        self.input.follow(batch);
    }

    pub(super) fn check(&mut self, output: &Batch) -> Result<()> {
        for table in output.schemas().filter(|table| insert(&mut self.accepted, table)) {
            // A statement's subject has no columns.
            let planned =
                self.planned.get(table.full_name()).filter(|_| !table.columns().is_empty());
            if planned.is_some_and(|all| !all.iter().any(|it| has_same_columns(it, table))) {
                let problem = format!(
                    "it gives {} columns or a key that its plan does not",
                    table.full_name()
                );
                return Err(Error::fatal(problem).context(&self.label).with_hint(
                    "implement Transform::plan, and give the table its new schema with PlannedTable::reshape",
                ));
            }
        }
        self.output.follow(output);
        self.require(!self.output.has_gap)
    }

    /// Call it when the transform has dealt with the batch.
    pub(super) fn end(&self) -> Result<()> {
        self.require(self.input.open.is_some() || self.output.open.is_none())
    }

    /// A source of messages may have no commits to pass on.
    fn require(&self, has_commits: bool) -> Result<()> {
        match has_commits || self.input.has_gap {
            true => Ok(()),
            false => Err(Error::fatal("it passes on a transaction's events, and not its commit")
                .context(&self.label)
                .with_hint(
                    "go through Batch::events, and copy the events that it does not change",
                )),
        }
    }
}
