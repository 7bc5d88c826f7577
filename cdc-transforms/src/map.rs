//! Rewrites values with a closure.

use std::{fmt, sync::Arc};

use cdc_core::{
    Batch, BatchBuilder, Change, Column, DataType, Error, Event, Output, Plan, Result, Row,
    RowWriter, SchemaChange, TableSchema, Transform, Value, async_trait,
};

use crate::{cache::Cache, images::describe, scope::Scope};

/// Gives a column new values, of the type that it has.
///
/// ```
/// use cdc_core::Value;
/// use cdc_transforms::Map;
///
/// let tidy = Map::column("email", |row, email| {
///     email.set(Value::Text(&row.try_get::<&str>("email")?.to_lowercase()))
/// });
/// let tidy = tidy.tables(["shop.users"]);
/// ```
#[must_use]
pub struct Map {
    column: String,
    rewrite: Box<Rewrite>,
    scope: Scope,
    indexes: Cache<Option<usize>>,
    builder: BatchBuilder,
}

type Rewrite = dyn FnMut(Row<'_>, &mut NewValue<'_, '_>) -> Result<()> + Send;

/// Takes a column's new value, in a [`Map`]. With none, it keeps the old.
pub struct NewValue<'a, 'b> {
    out: &'a mut RowWriter<'b>,
    column: &'a Column,
    is_set: bool,
}

impl NewValue<'_, '_> {
    /// Fails unless the column can hold the value, or if it has been given one.
    pub fn set(&mut self, value: Value<'_>) -> Result<()> {
        let fits = if value == Value::Null {
            self.column.is_nullable()
        } else {
            holds(self.column.data_type(), value)
        };
        if !fits || std::mem::replace(&mut self.is_set, true) {
            let (name, kind) = (self.column.name(), self.column.data_type());
            return Err(Error::fatal(format!("{name} takes one value, of the type {kind}")));
        }
        self.out.push(value);
        Ok(())
    }
}

/// Sinks rely on a value being of its column's type.
fn holds(kind: &DataType, value: Value<'_>) -> bool {
    use DataType as T;
    match (kind, value) {
        (T::Int(bits), Value::Int(it)) => matches!(it >> (bits.clamp(&1, &64) - 1), 0 | -1),
        (T::UInt(bits) | T::Bits(bits), Value::UInt(it)) => u128::from(it) >> bits.min(&64) == 0,
        (T::Enum(labels), Value::Text(it)) => labels.iter().any(|label| label == it),
        (T::Decimal(_), Value::Decimal(it)) => {
            let digits = it.strip_prefix('-').unwrap_or(it).replacen('.', "", 1);
            !digits.is_empty() && digits.bytes().all(|it| it.is_ascii_digit())
        }
        (T::Json, Value::Json(it)) => serde_json::from_str::<serde::de::IgnoredAny>(it).is_ok(),
        (T::Array(element), Value::Array(it)) => {
            it.iter().all(|it| it == Value::Null || holds(element, it) || holds(kind, it))
        }
        (T::Bool, Value::Bool(_))
        | (T::Year, Value::Int(_))
        | (T::Float32, Value::Float32(_))
        | (T::Float64, Value::Float64(_))
        | (
            T::Text | T::Uuid | T::Set(_) | T::BitString | T::ZonedTime | T::Interval,
            Value::Text(_),
        )
        | (T::Bytes | T::Geometry | T::Point, Value::Bytes(_))
        | (T::Date, Value::Date(_))
        | (T::Time(_), Value::Time(_))
        | (T::DateTime(_), Value::DateTime(_))
        | (T::Timestamp(_), Value::Timestamp(_)) => true,
        _ => false,
    }
}

impl Map {
    /// `rewrite` gets each new row, and each whole old one. It must give the same answer for the same
    /// row. Nothing shows when it has been changed, so then ask for a [snapshot](cdc_core::Pipeline::snapshot).
    ///
    /// A new row can lack columns, unless the pipeline has [whole rows](cdc_core::PipelineBuilder::whole_rows).
    /// The column must not be in the key.
    pub fn column(
        name: impl Into<String>,
        rewrite: impl FnMut(Row<'_>, &mut NewValue<'_, '_>) -> Result<()> + Send + 'static,
    ) -> Self {
        let (scope, indexes, builder) = (Scope::all(), Cache::new(), BatchBuilder::new());
        Self { column: name.into(), rewrite: Box::new(rewrite), scope, indexes, builder }
    }

    /// Limits it to the tables that match one of these [patterns](cdc_core::TablePattern).
    pub fn tables(self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { scope: Scope::of(patterns), ..self }
    }

    /// The closure may read any column, so it could now give other values for the same rows.
    fn is_outdated_by(&self, change: &SchemaChange) -> Result<bool> {
        let Some((before, after)) = change.before().zip(change.after()) else { return Ok(false) };
        let [old, new] = [before, after].map(|it| index_in(it, &self.column, &self.scope));
        let (was_mapped, is_mapped) = (old?.is_some(), new?.is_some());
        Ok(was_mapped != is_mapped || (is_mapped && !change.steps().is_empty()))
    }

    fn add(&mut self, event: Event<'_>) -> Result<()> {
        let change = match event {
            Event::Change(change) => change,
            Event::Schema(meta, change) if self.is_outdated_by(change)? => {
                self.builder.join(meta.transaction())?;
                return self
                    .builder
                    .schema_change(change.clone().with_unlogged_rows(true), meta.place());
            }
            _ => return self.builder.copy(event),
        };
        let table = change.meta().schema();
        match *self.indexes.get(table, || index_in(table, &self.column, &self.scope))? {
            Some(index) => self
                .add_change(change, index)
                .map_err(|it| it.context(format_args!("a map, on {}", describe(change)))),
            None => self.builder.copy(event),
        }
    }

    fn add_change(&mut self, change: Change<'_>, index: usize) -> Result<()> {
        let (meta, Self { rewrite, builder, .. }) = (change.meta(), self);
        builder.join(meta.transaction())?;
        builder.change(meta.schema(), change.op(), meta.place(), |out| {
            let old = change.before().map(|row| (row, row.values().any(|it| it == Value::Absent)));
            for (row, is_left_out) in old.into_iter().chain(change.after().map(|row| (row, false)))
            {
                for (at, (column, value)) in row.iter().enumerate() {
                    let mut new = NewValue { out, column, is_set: false };
                    if at == index && !is_left_out {
                        rewrite(row, &mut new)?;
                    }
                    if !new.is_set {
                        out.push(if at == index && is_left_out { Value::Absent } else { value });
                    }
                }
            }
            Ok(())
        })?;
        change.label().map_or(Ok(()), |label| builder.label(label))
    }
}

fn index_in(table: &Arc<TableSchema>, column: &str, scope: &Scope) -> Result<Option<usize>> {
    let is_covered = scope.covers(table)?;
    match table.columns().iter().position(|it| it.name() == column).filter(|_| is_covered) {
        Some(index) if table.key().contains(&index) => Err(Error::fatal(format!(
            "{column} is in the key of {}, and cannot be mapped",
            table.full_name()
        ))),
        index => Ok(index),
    }
}

#[async_trait]
impl Transform for Map {
    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let mut is_matched = false;
        for table in self.scope.tables(plan)? {
            let Some(index) = index_in(table.schema(), &self.column, &self.scope)? else {
                continue;
            };
            (0..table.schema().columns().len()).for_each(|column| table.read_column(column));
            table.mask(index, "a closure");
            // A cascade could change what it would answer.
            table.rewrite_rows("a closure");
            is_matched = true;
        }
        if !is_matched {
            plan.report_unmatched(format!(
                "{} has no column {} to map",
                self.scope.describe(),
                self.column
            ));
        }
        Ok(())
    }

    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()> {
        let outcome = batch.events().try_for_each(|event| self.add(event));
        let mapped = self.builder.finish();
        outcome?;
        out.send(mapped).await
    }
}

impl fmt::Debug for Map {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Map").field("column", &self.column).finish_non_exhaustive()
    }
}

impl fmt::Debug for NewValue<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewValue").field("column", &self.column.name()).finish_non_exhaustive()
    }
}
