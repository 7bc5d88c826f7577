use std::fmt;

use cdc_core::{
    Batch, BatchBuilder, Cascade, Change, Event, Meta, Op, Output, Plan, Result, Row, SchemaChange,
    Transform, Value, async_trait, model::ForeignKeyAction,
};

use crate::{
    cache::Cache,
    expression::{Bound, Expression, Subject},
    images::{Images, Side, describe},
    scope::Scope,
};

const FILTER: &str = "a row filter";

/// Chooses the changes that are delivered.
///
/// ```
/// use cdc_core::Op;
/// use cdc_transforms::Rows;
///
/// let european = Rows::matching("row.region == 'eu'")?.tables(["shop.orders"]);
/// let archive = Rows::skip([Op::Delete]).and_truncates();
/// # Ok::<(), cdc_core::Error>(())
/// ```
#[must_use]
pub struct Rows {
    test: RowTest,
    skips_truncates: bool,
    scope: Scope,
    bound: Cache<Bound>,
    builder: BatchBuilder,
    /// Something of the transaction under way has been passed on, so its end must be too.
    needs_commit: bool,
}

type Predicate = dyn FnMut(Row<'_>) -> Result<bool> + Send;

enum RowTest {
    Expression(Expression),
    Closure(Box<Predicate>),
    Operations(Vec<Op>),
    Unchanged,
}

enum Decision {
    Keep,
    Skip,
    /// An update becomes this.
    Convert(Op),
    /// The end of a snapshot is passed on, but without telling a mirror to delete the rows that the
    /// snapshot lacked.
    EndWithoutSweep,
    /// A cascade would do what is skipped, or depends on one that would.
    MakeInexact,
}

impl Decision {
    fn of(is_kept: bool) -> Self {
        if is_kept { Self::Keep } else { Self::Skip }
    }
}

impl Rows {
    /// Delivers only the rows that meet a condition on `row.column`, written as for a
    /// [`Rule`](crate::Rule::when).
    ///
    /// An update that takes a row out of the filter becomes a delete, and one that brings it in
    /// an insert. So it needs old values, unless it reads only the key.
    pub fn matching(condition: &str) -> Result<Self> {
        Ok(Self::new(RowTest::Expression(Expression::parse(condition, Subject::Row)?)))
    }

    /// The same with a closure, which always gets whole rows. Nothing shows when a closure has
    /// been changed, so then ask for a [snapshot](cdc_core::Pipeline::snapshot).
    pub fn matching_with(test: impl FnMut(Row<'_>) -> Result<bool> + Send + 'static) -> Self {
        Self::new(RowTest::Closure(Box::new(test)))
    }

    /// Leaves out changes of these kinds. With [`Op::Read`] go a snapshot's start and end. Where
    /// deletes or truncates are left out, the end of a snapshot removes no row from a copy either.
    pub fn skip(operations: impl IntoIterator<Item = Op>) -> Self {
        Self::new(RowTest::Operations(operations.into_iter().collect()))
    }

    /// Leaves out truncates too.
    pub fn and_truncates(self) -> Self {
        Self { skips_truncates: true, ..self }
    }

    /// Leaves out the updates that change none of the columns that are left. It needs old values.
    pub fn skip_unchanged() -> Self {
        Self::new(RowTest::Unchanged)
    }

    /// Limits it to the tables that match one of these [patterns](cdc_core::TablePattern). The
    /// others pass whole.
    pub fn tables(self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { scope: Scope::of(patterns), ..self }
    }

    fn new(test: RowTest) -> Self {
        let (scope, bound, builder) = (Scope::all(), Cache::new(), BatchBuilder::new());
        Self { test, skips_truncates: false, scope, bound, builder, needs_commit: false }
    }

    fn skips(&self, op: Op) -> bool {
        matches!(&self.test, RowTest::Operations(skipped) if skipped.contains(&op))
    }

    fn decision(&mut self, event: Event<'_>) -> Result<Decision> {
        let is_skipped = match event {
            Event::Change(change) => {
                let decision = self.fate_of_row(change);
                return decision
                    .map_err(|it| it.context(format_args!("{FILTER}, on {}", describe(change))));
            }
            Event::Cascade(meta, cascade) => return self.fate_of_cascade(meta, cascade),
            Event::Commit(_) => !self.needs_commit,
            Event::Truncate(meta) => self.skips_truncates && self.scope.covers(meta.schema())?,
            Event::SnapshotStart(meta) | Event::SnapshotEnd(meta, _)
                if !self.scope.covers(meta.schema())? =>
            {
                false
            }
            // A copy would take the end of a snapshot with no rows to mean that the table is empty.
            Event::SnapshotStart(_) | Event::SnapshotEnd(..) if self.skips(Op::Read) => true,
            Event::SnapshotEnd(..) if self.skips(Op::Delete) || self.skips_truncates => {
                return Ok(Decision::EndWithoutSweep);
            }
            _ => false,
        };
        Ok(Decision::of(!is_skipped))
    }

    fn fate_of_cascade(&self, meta: Meta<'_>, cascade: Cascade<'_>) -> Result<Decision> {
        let may_skip = self.skips(Op::Delete) || self.skips(Op::Update);
        let Some(key) = cascade.key().filter(|_| may_skip) else { return Ok(Decision::Keep) };
        let is_covered = self.scope.covers(meta.schema())?;
        let only_deletes =
            key.on_delete == Some(ForeignKeyAction::Cascade) && key.on_update.is_none();
        Ok(match (cascade.before(), cascade.after()) {
            (_, Some(_)) => Decision::of(!(is_covered && self.skips(Op::Update))),
            (Some(_), None) => Decision::of(!(is_covered && self.skips(Op::Delete))),
            _ if is_covered && only_deletes && self.skips(Op::Delete) => Decision::Skip,
            _ if is_covered || self.scope.covers(&key.parent)? => Decision::MakeInexact,
            _ => Decision::Keep,
        })
    }

    #[inline]
    fn fate_of_row(&mut self, change: Change<'_>) -> Result<Decision> {
        let expression = if let RowTest::Expression(it) = &self.test { Some(it) } else { None };
        let table = change.meta().schema();
        let bound = self.bound.get(table, || Bound::new(table, &self.scope, expression))?;
        let images = Images::of(change);
        match (&self.test, bound) {
            (_, Bound::Outside) => return Ok(Decision::Keep),
            (RowTest::Operations(skipped), _) => {
                return Ok(Decision::of(!skipped.contains(&change.op())));
            }
            (RowTest::Unchanged, _) => return Ok(Decision::of(!is_unchanged(&images))),
            _ => {}
        }
        let mut is_in = |side| match (bound, &mut self.test) {
            (Bound::To(condition), _) => condition.holds(&images, side),
            (_, RowTest::Closure(test)) => ask(test, &images, side),
            _ => Ok(true),
        };
        let (was_in, is_in) = match change.op() {
            Op::Update => (is_in(Side::Old)?, is_in(Side::New)?),
            Op::Delete => is_in(Side::Old).map(|it| (it, it))?,
            _ => is_in(Side::New).map(|it| (it, it))?,
        };
        Ok(match (was_in, is_in) {
            (true, false) => Decision::Convert(Op::Delete),
            (false, true) => Decision::Convert(Op::Insert),
            _ => Decision::of(is_in),
        })
    }

    /// Whether a rename takes the table into or out of a row filter.
    fn changes_rows(&self, change: &SchemaChange) -> Result<bool> {
        // An archive keeps the rows of a partition that is gone, as it does at a snapshot's end. And
        // only reads would bring back the others that are removed with them.
        let keeps_rows = self.skips(Op::Delete) || self.skips_truncates || self.skips(Op::Read);
        if change.removed_rows().is_some() && keeps_rows {
            return self.scope.covers(change.table());
        }
        let (Some(before), Some(after), RowTest::Expression(_) | RowTest::Closure(_)) =
            (change.before(), change.after(), &self.test)
        else {
            return Ok(false);
        };
        Ok(self.scope.covers(before)? != self.scope.covers(after)?)
    }

    fn filter(&mut self, batch: Batch) -> Result<Batch> {
        // Nothing is copied until something differs.
        let mut is_copying = false;
        for (index, event) in batch.events().enumerate() {
            let decision = self.decision(event)?;
            let outdating = match event {
                Event::Schema(meta, change) if self.changes_rows(change)? => Some((meta, change)),
                _ => None,
            };
            if !matches!(decision, Decision::Skip) {
                self.needs_commit = event.meta().is_some();
            }
            if !is_copying && (outdating.is_some() || !matches!(decision, Decision::Keep)) {
                is_copying = true;
                batch.events().take(index).try_for_each(|earlier| self.builder.copy(earlier))?;
            }
            match (decision, event, outdating) {
                (.., Some((meta, change))) => {
                    self.builder.join(meta.transaction())?;
                    self.builder
                        .schema_change(change.clone().with_unlogged_rows(true), meta.place())?;
                }
                (Decision::Convert(op), Event::Change(change), _) => {
                    turn(&Images::of(change), op, &mut self.builder)?
                }
                (Decision::EndWithoutSweep, Event::SnapshotEnd(meta, _), _) => {
                    self.builder.join(meta.transaction())?;
                    self.builder.snapshot_end(meta.schema(), 0, meta.place())?;
                }
                (Decision::MakeInexact, Event::Cascade(meta, _), _) => {
                    self.builder.join(meta.transaction())?;
                    self.builder.inexact_cascade(meta.schema(), meta.place())?;
                }
                (Decision::Keep, ..) if is_copying => self.builder.copy(event)?,
                _ => {}
            }
        }
        Ok(if is_copying { self.builder.finish() } else { batch })
    }
}

/// Shows the closure one side of a change, which may have to be pieced together from both.
fn ask(test: &mut Predicate, images: &Images<'_>, side: Side) -> Result<bool> {
    let row = if side == Side::Old { images.change.before() } else { images.change.after() };
    if let Some(whole) = row.filter(|row| row.values().all(|it| !matches!(it, Value::Absent))) {
        return test(whole);
    }
    let mut columns = 0..images.change.meta().schema().columns().len();
    columns.try_for_each(|column| images.require(side, column).map(drop))?;
    let mut builder = BatchBuilder::new();
    turn(images, if side == Side::Old { Op::Delete } else { Op::Insert }, &mut builder)?;
    builder.finish().changes().find_map(|it| it.after().or(it.before())).map_or(Ok(false), test)
}

/// Adds the old or the new row of an update, as a delete or an insert.
fn turn(images: &Images<'_>, op: Op, builder: &mut BatchBuilder) -> Result<()> {
    let (meta, side) = (images.change.meta(), if op == Op::Delete { Side::Old } else { Side::New });
    builder.join(meta.transaction())?;
    builder.change(meta.schema(), op, meta.place(), |row| {
        (0..meta.schema().columns().len()).for_each(|column| row.push(images.get(side, column)));
        Ok(())
    })?;
    images.change.label().map_or(Ok(()), |label| builder.label(label))
}

/// An update whose old values are not known may have changed anything.
fn is_unchanged(images: &Images<'_>) -> bool {
    let is_same = |column| {
        images.leaves_alone(column)
            || is_identical(images.get(Side::Old, column), images.get(Side::New, column))
    };
    images.change.op() == Op::Update
        && (0..images.change.meta().schema().columns().len()).all(is_same)
}

/// To `==`, 0 is -0 and NaN is not itself.
fn is_identical(old: Value<'_>, new: Value<'_>) -> bool {
    match (old, new) {
        (Value::Float32(old), Value::Float32(new)) => old.to_bits() == new.to_bits(),
        (Value::Float64(old), Value::Float64(new)) => old.to_bits() == new.to_bits(),
        (Value::Array(old), Value::Array(new)) => {
            (old.lower_bound(), old.iter().len()) == (new.lower_bound(), new.iter().len())
                && old.iter().zip(new.iter()).all(|(old, new)| is_identical(old, new))
        }
        _ => old == new,
    }
}

#[async_trait]
impl Transform for Rows {
    fn plan(&self, plan: &mut Plan) -> Result<()> {
        for table in plan.tables().iter_mut().filter(|_| self.skips(Op::Read)) {
            if self.scope.covers(table.schema())? {
                table.skip_reads();
            }
        }
        if let RowTest::Expression(expression) = &self.test {
            return expression.plan((&self.scope, FILTER), plan, |table, condition| {
                table.rewrite_rows(format!("where {}", expression.text()));
                if condition.needs_old_row {
                    table.need_old_values(FILTER);
                }
            });
        }
        for table in self.scope.tables(plan)? {
            match self.test {
                RowTest::Closure(_) => {
                    table.rewrite_rows("where a closure holds");
                    (0..table.schema().columns().len()).for_each(|it| table.read_column(it));
                    table.need_old_values(FILTER);
                }
                RowTest::Unchanged => table.need_old_values("skipping unchanged rows"),
                _ => {}
            }
        }
        Ok(())
    }

    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()> {
        let batch = self.filter(batch).inspect_err(|_| self.builder = BatchBuilder::new())?;
        out.send(batch).await
    }
}

impl fmt::Debug for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows").field("tables", &self.scope.describe()).finish_non_exhaustive()
    }
}
