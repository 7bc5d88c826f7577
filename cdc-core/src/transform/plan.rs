//! What the transforms say that they will do.

use std::sync::Arc;

use crate::model::{Column, TableName, TableSchema};

/// The captured tables, as the transforms before this one leave them. See [`Transform::plan`](crate::Transform::plan).
///
/// It has no tables if the source cannot list them, as Kafka's cannot.
#[derive(Debug)]
pub struct Plan {
    pub(super) tables: Vec<PlannedTable>,
    pub(crate) unmatched: Vec<String>,
    /// Those that are captured only for a view, in order.
    pub(super) hidden: Vec<TableName>,
    /// Those that the sink's own filter leaves out, and the consumed ones.
    pub(super) excluded: Vec<TableName>,
    pub(crate) consumed: Vec<TableName>,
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
    pub(super) reader_of_old_values: Option<String>,
    pub(super) skips_reads: bool,
    pub(super) is_view: bool,
    pub(super) is_approved: bool,
}

impl Plan {
    pub(super) fn of(tables: Vec<PlannedTable>) -> Self {
        Self {
            tables,
            unmatched: Vec::new(),
            hidden: Vec::new(),
            excluded: Vec::new(),
            consumed: Vec::new(),
        }
    }

    pub(crate) fn source_names(&self) -> impl Iterator<Item = TableName> {
        self.tables.iter().map(|table| TableName::of(&table.source))
    }

    /// A table by the source's name for it: as the source has it, and as it is delivered.
    pub(crate) fn find(&self, name: &TableName) -> Option<(&Arc<TableSchema>, &Arc<TableSchema>)> {
        self.tables.iter().find(|it| name.is(&it.source)).map(|it| (&it.source, &it.schema))
    }

    /// The tables.
    pub fn tables(&mut self) -> &mut [PlannedTable] {
        &mut self.tables
    }

    /// Says that it turns the logged changes of these tables into something else, and passes on
    /// nothing about them. They are not read for its sinks, so their log must be complete.
    pub fn consume(&mut self, is_consumed: impl Fn(&TableSchema) -> bool) {
        for table in self.tables.extract_if(.., |table| is_consumed(&table.schema)) {
            self.excluded.push(TableName::of(&table.source));
            self.consumed.push(TableName::of(&table.source));
        }
    }

    /// Reports a likely mistake, such as the name of a column that no table has.
    ///
    /// It keeps new settings from being used. If DDL brings it about later, it is only a warning.
    pub fn report_unmatched(&mut self, problem: impl Into<String>) {
        self.unmatched.push(problem.into());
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
            skips_reads: false,
            is_view: false,
            is_approved: false,
        }
    }

    /// Its columns move as its query is edited, so they can be matched only by name.
    pub(super) fn of_view(schema: Arc<TableSchema>, recipe: &str) -> Self {
        let origins = vec![None; schema.columns().len()];
        Self { origins, recipe: vec![recipe.into()], is_view: true, ..Self::new(schema) }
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

    /// Says that it leaves out the rows that are [read](crate::Op::Read), so none can stand for a change.
    pub fn skip_reads(&mut self) {
        self.skips_reads = true;
    }

    /// Has the pipeline refuse to start unless the source sends whole old rows of this table.
    /// `reader` is who needs them, as in `the rule "low"`.
    pub fn need_old_values(&mut self, reader: impl Into<String>) {
        self.reader_of_old_values.get_or_insert(reader.into());
    }
}

// A recipe may hold the key of a mask.
opaque_debug!(PlannedTable);
