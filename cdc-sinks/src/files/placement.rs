//! Where the columns of a schema go, and what a schema that no event has announced says of its table.

use std::sync::Arc;

use cdc_core::{Meta, SinkContext, TableSchema};

use super::catalog::{Catalog, FieldIndexes, Moment, Table};

pub(super) struct Placement {
    /// It keeps the address, by which this is found, from being used again.
    _schema: Arc<TableSchema>,
    pub(super) table: usize,
    /// The field of each column.
    pub(super) slots: Vec<usize>,
    /// How many of the table's fields its records have.
    pub(super) width: usize,
    /// The fields of the table's other columns, with commas between them.
    pub(super) absent: String,
    /// The table's generation, in which all this holds.
    pub(super) generation: u64,
    /// Whether the table has taken its types and its key.
    pub(super) is_latest: bool,
}

pub(super) fn moment(meta: Meta<'_>) -> Moment {
    (meta.transaction().committed_at().unix_micros().unwrap_or_default(), meta.version())
}

/// A message may have only some columns, or be older than one from another partition. So it can add
/// columns to its table, and take none away. Nor does it narrow a type.
fn widened(table: &Table, own: &FieldIndexes, is_latest: bool) -> FieldIndexes {
    let current = table.shape();
    let is_news = is_latest && !table.holds(&current, own);
    let (first, second) = match is_news && table.lacking(&current, own).is_empty() {
        true => (own, &current),
        false => (&current, own),
    };
    let fields = [&first.fields[..], &table.lacking(second, first)].concat();
    FieldIndexes { fields, key: first.key.clone() }
}

impl Placement {
    /// Brings the table's columns in line with the schema. Also returns why its older records no
    /// longer add up to it, if they do not.
    pub(super) fn new(
        (catalog, index): (&mut Catalog, usize),
        schema: &Arc<TableSchema>,
        (at, is_announced): (Moment, bool),
        cx: &SinkContext,
    ) -> (Self, Option<String>) {
        let Catalog { tables, layout, is_changed, .. } = catalog;
        let (table, is_whole) = (&mut tables[index], is_announced || cx.can_snapshot());
        let (known, had_rows) = (table.fields.len(), table.has_rows());
        let slots = table.place(schema, is_whole, layout);
        let (old, own) = (table.shape(), table.shape_of(schema, &slots));
        let is_latest = is_whole || old.fields.is_empty() || at >= table.shaped_at;
        let new = if is_whole { own.clone() } else { widened(table, &own, is_latest) };
        let absent = table.lacking(&new, &own).into_iter().map(|it| &*table.fields[it].name);
        let absent = absent.collect::<Vec<_>>().join(",");

        *is_changed |= table.fields.len() > known || new != old;
        table.shaped_at = table.shaped_at.max(at);
        // It may be a rename, or a column whose old rows have a default that nothing reports.
        // A source of messages stops at those itself.
        let is_unexplained = !is_announced && is_whole && !table.lacking(&new, &old).is_empty();
        let reason = (new != old).then(|| table.reshape(new)).flatten();
        let reason = reason.or(is_unexplained.then(|| "it has a new column".into()));
        let placement = Self {
            _schema: schema.clone(),
            table: index,
            width: slots.iter().max().map_or(0, |last| last + 1),
            slots,
            absent,
            generation: table.generation,
            is_latest,
        };
        (placement, reason.filter(|_| had_rows))
    }
}
