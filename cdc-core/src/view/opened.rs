//! What the views turned out to be when they were last opened.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::AtomicBool},
};

use crate::{
    error::Error,
    model::{TableName, TableSchema},
    source::Inventory,
};

#[derive(Default)]
pub(crate) struct OpenedViews {
    pub(crate) views: Vec<OpenedView>,
    /// The inputs that are not delivered.
    pub(crate) hidden: HashSet<TableName>,
}

pub(crate) struct OpenedView {
    pub(crate) schema: Arc<TableSchema>,
    pub(crate) recipe: String,
    pub(crate) inputs: Vec<Arc<TableSchema>>,
    /// All that was written to the inputs before this run is known to be visible.
    pub(super) is_settled: AtomicBool,
}

impl OpenedView {
    pub(super) fn new(
        schema: Arc<TableSchema>,
        recipe: String,
        inputs: Vec<Arc<TableSchema>>,
    ) -> Self {
        Self { schema, recipe, inputs, is_settled: AtomicBool::new(false) }
    }

    pub(crate) fn has_input(&self, table: &TableSchema) -> bool {
        self.inputs.iter().any(|input| input.has_name_of(table))
    }

    pub(crate) fn starts_with(&self, table: &TableSchema) -> bool {
        self.inputs.first().is_some_and(|input| input.has_name_of(table))
    }

    pub(crate) fn is(&self, table: &TableSchema) -> bool {
        self.schema.has_name_of(table)
    }
}

impl OpenedViews {
    pub(crate) fn named(&self, table: &TableSchema) -> Option<&OpenedView> {
        self.views.iter().find(|view| view.is(table))
    }

    pub(crate) fn hides(&self, table: &TableSchema) -> bool {
        self.hidden.iter().any(|name| name.is(table))
    }

    /// Makes the captured tables into those that are delivered.
    pub(crate) fn present(&self, inventory: &mut Inventory) {
        inventory.tables.retain(|table| !inventory.hidden.contains(&TableName::of(table)));
        for view in &self.views {
            let lack = Error::fatal("a view has none").with_hint("choose its rows in its WHERE");
            inventory.add(view.schema.clone(), Err(lack));
        }
    }
}
