use std::fmt;

use cdc_core::{Batch, Column, Error, Output, Plan, Result, TableSchema, Transform, async_trait};

use super::{
    Mask,
    names::{Names, camel_case},
    reshaper::{Edit, Mapping, Reshaper},
};
use crate::scope::Scope;

/// Keeps, drops, renames or masks columns, in rows and in schema changes.
///
/// In a list of columns, `*` stands for any text, and case matters. DDL that would take a dropped
/// or masked column out of the list, by renaming it or its table, stops the pipeline. So does a
/// new table that looks like a copy of that one, unless [`keep`](Self::keep) is for it by name.
///
/// ```
/// use cdc_transforms::{Columns, Mask};
///
/// let secrets = Columns::drop(["password_hash", "*_token"]).tables(["shop.users"]);
/// let pseudonyms = Columns::mask(["email"], Mask::hash("a secret"));
/// ```
#[must_use]
pub struct Columns(Reshaper<ColumnEdit>);

struct ColumnEdit {
    action: Action,
    may_drop_key: bool,
}

enum Action {
    Keep(Names),
    Drop(Names),
    Mask(Names, Mask),
    Rename(Vec<(String, String)>),
    CamelCase,
}

impl Columns {
    /// Keeps only these, in the table's own order. They must include the key.
    pub fn keep(columns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self::new(Action::Keep(Names::new(columns)))
    }

    /// Drops these. They must not include any of the key.
    pub fn drop(columns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self::new(Action::Drop(Names::new(columns)))
    }

    /// Replaces the values of these. Only a [hash](Mask::hash) can mask a column of the key.
    pub fn mask(columns: impl IntoIterator<Item = impl AsRef<str>>, mask: Mask) -> Self {
        Self::new(Action::Mask(Names::new(columns), mask))
    }

    /// Takes each old name with the new one.
    pub fn rename(names: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        Self::new(Action::Rename(
            names.into_iter().map(|(old, new)| (old.into(), new.into())).collect(),
        ))
    }

    /// Turns `user_id` and `USER_ID` into `userId`.
    pub fn camel_case() -> Self {
        Self::new(Action::CamelCase)
    }

    /// Limits it to the tables that match one of these [patterns](cdc_core::TablePattern).
    pub fn tables(mut self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.0.scope = Scope::of(patterns);
        self
    }

    /// Lets it drop or mask a column of the key. The table then has no key, needs old values, and
    /// cannot have snapshots.
    pub fn drop_key(mut self, is_allowed: bool) -> Self {
        self.0.edit.may_drop_key = is_allowed;
        self
    }

    fn new(action: Action) -> Self {
        Self(Reshaper::new(ColumnEdit { action, may_drop_key: false }))
    }
}

impl ColumnEdit {
    /// A placeholder has no name to match, so each name that the table seems to lack drops one.
    fn placeholders_to_drop(&self, table: &TableSchema) -> Result<usize> {
        let Action::Drop(names) = &self.action else { return Ok(0) };
        if names.has_wildcard() {
            return Ok(usize::MAX);
        }
        let is_absent = |name: &&&str| table.columns().iter().all(|it| it.name() != **name);
        Ok(names.exact()?.iter().filter(is_absent).count())
    }
}

impl Edit for ColumnEdit {
    fn mapping(&self, table: &TableSchema) -> Result<Mapping> {
        let (mut columns, mut picks) = (Vec::new(), Vec::new());
        let mut placeholders_to_drop = self.placeholders_to_drop(table)?;
        for (index, column) in table.columns().iter().enumerate() {
            let name = column.name();
            let (column, is_masked) = match &self.action {
                Action::Drop(_) if column.is_placeholder() && placeholders_to_drop > 0 => {
                    placeholders_to_drop -= 1;
                    continue;
                }
                Action::Mask(..) if column.is_placeholder() => (column.clone(), false),
                Action::Keep(names) if !names.has(name)? => continue,
                Action::Drop(names) if names.has(name)? => continue,
                Action::Mask(names, mask) if names.has(name)? => (mask.column(column)?, true),
                Action::Rename(names) => {
                    let new =
                        names.iter().find(|(old, _)| old == name).map_or(name, |(_, new)| new);
                    (column.clone().with_name(new), false)
                }
                Action::CamelCase => (column.clone().with_name(camel_case(name)), false),
                _ => (column.clone(), false),
            };
            columns.push(column);
            picks.push((index, is_masked));
        }
        let is_lossless = self.mask().is_some_and(Mask::keeps_values_apart);
        let place = |origin: &usize| {
            let place = picks
                .iter()
                .position(|(index, is_masked)| index == origin && (is_lossless || !is_masked));
            place.ok_or_else(|| {
                Error::fatal(format!(
                    "{} is in the key, and would be lost",
                    table.columns()[*origin].name()
                ))
                .with_hint("keep it, or set drop_key to deliver the table with no key")
            })
        };
        let key = table.key().iter().map(place).collect::<Result<Vec<_>>>();
        let key = if self.may_drop_key { key.unwrap_or_default() } else { key? };
        if columns.is_empty() && !table.columns().is_empty() {
            return Err(Error::fatal("no column would be left")
                .with_hint("say which tables the list is for"));
        }
        let schema = TableSchema::new(table.namespace(), table.name(), columns, key)?;
        Ok(Mapping { schema, picks, is_explicit: matches!(self.action, Action::Keep(_)) })
    }

    fn mask(&self) -> Option<&Mask> {
        if let Action::Mask(_, mask) = &self.action { Some(mask) } else { None }
    }
}

#[async_trait]
impl Transform for Columns {
    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let mut unmatched = match &self.0.edit.action {
            Action::Keep(names) | Action::Drop(names) | Action::Mask(names, _) => names.exact()?,
            Action::Rename(names) if names.iter().any(|(_, new)| new.is_empty()) => {
                return Err(Error::fatal("a column's new name is empty"));
            }
            Action::Rename(names) => names.iter().map(|(old, _)| &**old).collect(),
            Action::CamelCase => Vec::new(),
        };
        let tables = self.0.scope.tables(plan)?;
        let has_tables = !tables.is_empty();
        let mut or_denied = "";
        for table in tables {
            let columns = table.schema().columns();
            unmatched.retain(|name| columns.iter().all(|it| it.name() != *name));
            if columns.iter().any(Column::is_placeholder) {
                match self.0.edit.action {
                    Action::Drop(_) => unmatched.clear(),
                    _ => or_denied = ", or the account may not read it",
                }
            }
            if matches!(self.0.edit.action, Action::Keep(_)) && self.0.scope.names(table.schema()) {
                table.approve_columns();
            }
            self.0.plan(table)?;
        }
        for name in unmatched.into_iter().filter(|_| has_tables) {
            plan.report_unmatched(format!(
                "there is no column {name} in {}{or_denied}",
                self.0.scope.describe()
            ));
        }
        Ok(())
    }

    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()> {
        out.send(self.0.apply(batch)?).await
    }
}

impl fmt::Debug for Columns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Columns").field("tables", &self.0.scope.describe()).finish_non_exhaustive()
    }
}
