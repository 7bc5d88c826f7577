use std::fmt;

use cdc_core::{Batch, Change, Event, Op, Output, Plan, Result, Transform, async_trait};

use crate::{
    Transition,
    cache::Cache,
    expression::{Bound, Expression, Subject},
    images::{Images, Side, describe},
    scope::Scope,
};

/// Gives a [label](Change::label) to each change that meets a condition, for a sink to route by.
///
/// A change keeps its first label, so of several rules the earliest that holds prevails. One that
/// needs old values keeps the pipeline from starting unless the source sends them.
///
/// ```
/// use cdc_transforms::Rule;
///
/// let low = Rule::when("low", "fell_below('stock', 30)")?.tables(["shop.sku"]);
/// let same = Rule::on_update("low", |sku| sku.fell_below("stock", 30)).tables(["shop.sku"]);
/// # Ok::<(), cdc_core::Error>(())
/// ```
#[must_use]
pub struct Rule {
    label: String,
    test: RuleTest,
    scope: Scope,
    bound: Cache<Bound>,
}

type OnChange = dyn FnMut(Change<'_>) -> Result<bool> + Send;
type OnUpdate = dyn FnMut(Transition<'_>) -> Result<bool> + Send;

enum RuleTest {
    Expression(Expression),
    OnChange(Box<OnChange>),
    OnUpdate(Box<OnUpdate>),
}

impl Rule {
    /// Takes a condition in CEL, on `old.column`, `new.column`, `op` and `table`.
    ///
    /// `changed('column')`, `fell_below('column', threshold)` and `rose_to('column', threshold)`
    /// are as in [`Transition`], and hold only for updates. Numbers with a point are exact. A row
    /// that does not exist has NULL everywhere, and NULL is unknown, as in SQL, except to `==` and
    /// `!=`. A condition that reads old values never holds for a row of a snapshot.
    pub fn when(label: impl Into<String>, condition: &str) -> Result<Self> {
        Ok(Self::new(
            label.into(),
            RuleTest::Expression(Expression::parse(condition, Subject::Change)?),
        ))
    }

    /// Asks a closure about each update. It needs old values.
    pub fn on_update(
        label: impl Into<String>,
        test: impl FnMut(Transition<'_>) -> Result<bool> + Send + 'static,
    ) -> Self {
        Self::new(label.into(), RuleTest::OnUpdate(Box::new(test)))
    }

    /// Asks a closure about every change, with whatever the source sent of it.
    pub fn on_change(
        label: impl Into<String>,
        test: impl FnMut(Change<'_>) -> Result<bool> + Send + 'static,
    ) -> Self {
        Self::new(label.into(), RuleTest::OnChange(Box::new(test)))
    }

    /// Limits it to the tables that match one of these [patterns](cdc_core::TablePattern).
    pub fn tables(self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { scope: Scope::of(patterns), ..self }
    }

    fn new(label: String, test: RuleTest) -> Self {
        Self { label, test, scope: Scope::all(), bound: Cache::new() }
    }

    fn name(&self) -> String {
        format!("the rule {:?}", self.label)
    }

    #[inline]
    fn holds(&mut self, change: Change<'_>) -> Result<bool> {
        let expression = if let RuleTest::Expression(it) = &self.test { Some(it) } else { None };
        let table = change.meta().schema();
        let bound = self.bound.get(table, || Bound::new(table, &self.scope, expression))?;
        match (bound, &mut self.test, change.op()) {
            (Bound::Outside, ..) => Ok(false),
            _ if change.label().is_some() => Ok(false),
            (Bound::To(condition), _, Op::Read) if condition.is_transition => Ok(false),
            (Bound::To(condition), ..) => condition.holds(&Images::of(change), Side::New),
            (_, RuleTest::OnChange(test), _) => test(change),
            (_, RuleTest::OnUpdate(test), Op::Update) => test(Transition(Images::of(change))),
            _ => Ok(false),
        }
    }
}

#[async_trait]
impl Transform for Rule {
    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let name = self.name();
        match &self.test {
            RuleTest::Expression(expression) => {
                expression.plan((&self.scope, &name), plan, |table, condition| {
                    if condition.needs_old_row {
                        table.need_old_values(&name);
                    }
                })?
            }
            RuleTest::OnUpdate(_) => {
                self.scope.tables(plan)?.into_iter().for_each(|it| it.need_old_values(&name))
            }
            RuleTest::OnChange(_) => drop(self.scope.tables(plan)?),
        }
        Ok(())
    }

    async fn apply(&mut self, mut batch: Batch, out: &mut Output<'_>) -> Result<()> {
        let mut labelled = Vec::new();
        for (index, event) in batch.events().enumerate() {
            let Event::Change(change) = event else { continue };
            let holds = self.holds(change);
            if holds.map_err(|it| {
                it.context(format_args!("{}, on {}", self.name(), describe(change)))
            })? {
                labelled.push(index);
            }
        }
        labelled.into_iter().try_for_each(|index| batch.label(index, &self.label))?;
        out.send(batch).await
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rule")
            .field("label", &self.label)
            .field("tables", &self.scope.describe())
            .finish_non_exhaustive()
    }
}
