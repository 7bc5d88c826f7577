//! What the user chooses.

use std::{collections::BTreeMap, time::Duration};

use cdc_core::{Error, Result, TablePattern, TableSchema, Warnings};

use super::{
    sql::expressions,
    values::{Type, Zone},
};
use crate::{mirror::Location, shared::fill};

/// What becomes of a value that its column in ClickHouse cannot hold, such as `0000-00-00`.
///
/// Each counts the warning `clickhouse_unfit_value`. One in a key is never replaced, since two rows
/// could become one: its table is paused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum UnfitValues {
    /// The column has NULL, or `[]`, and the value is kept as text in a column beside it, whose name
    /// starts with `_cdc_unfit_`.
    #[default]
    Keep,
    /// The pipeline stops, and names the row and the column.
    Stop,
    /// It is NULL. In a column that cannot be, it is as with `Nearest`.
    Null,
    /// It is the nearest value that the column can hold.
    Nearest,
}

/// Overrides for the tables that match a pattern. Columns go by their names at the source.
///
/// ```
/// # fn main() -> cdc_core::Result<()> {
/// let orders = cdc_sinks::ClickHouseTable::matching("shop.orders")?
///     .order_by(["customer_id"])
///     .partition_by("toYYYYMM(created_at)")
///     .column_type("status", "LowCardinality(String)")?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ClickHouseTable {
    pattern: TablePattern,
    overrides: Overrides,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Overrides {
    database: Option<String>,
    name: Option<String>,
    pub(super) origin_column: Option<String>,
    pub(super) order_by: Option<Vec<String>>,
    pub(super) partition_by: Option<String>,
    pub(super) engine: Option<String>,
    pub(super) column_names: BTreeMap<String, String>,
    pub(super) column_types: BTreeMap<String, String>,
}

impl ClickHouseTable {
    /// For the source's tables that match this [pattern](TablePattern).
    pub fn matching(pattern: &str) -> Result<Self> {
        Ok(Self { pattern: pattern.parse()?, overrides: Overrides::default() })
    }

    /// Sets their database. `{database}` and `{table}` stand for the source's names.
    pub fn database(mut self, template: &str) -> Result<Self> {
        self.overrides.database =
            Some(crate::shared::template(template, &["{database}", "{table}"])?);
        Ok(self)
    }

    /// Sets their name, with the same placeholders. No two tables can have one mirror, unless
    /// they have an [origin](Self::origin_column).
    pub fn name(mut self, template: &str) -> Result<Self> {
        self.overrides.name = Some(crate::shared::template(template, &["{database}", "{table}"])?);
        Ok(self)
    }

    /// Lets them share a mirror, also with other pipelines' tables. This column says whose each row is,
    /// as in `pipeline/shop_1.orders`, and joins the key.
    pub fn origin_column(mut self, name: &str) -> Result<Self> {
        self.overrides.origin_column = Some(crate::shared::column_name(name)?);
        Ok(self)
    }

    /// Sorts by these SQL expressions, and then by any column of the key that is not among them.
    pub fn order_by(mut self, sql: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let each = sql.into_iter().flat_map(|sql| expressions(sql.as_ref()));
        self.overrides.order_by = Some(each.collect());
        self
    }

    /// Partitions by this SQL expression.
    pub fn partition_by(mut self, expression: impl Into<String>) -> Self {
        self.overrides.partition_by = Some(expression.into());
        self
    }

    /// Sets the engine, which must be of the `ReplacingMergeTree` family. Give any arguments of its
    /// own, as in `ReplicatedReplacingMergeTree('/tables/{uuid}', '{replica}')`.
    pub fn engine(mut self, engine: &str) -> Result<Self> {
        let (name, arguments) = engine.trim().split_once('(').unwrap_or((engine.trim(), ")"));
        let name = name.trim();
        let arguments = arguments.strip_suffix(')').filter(|_| name.ends_with(FAMILY));
        let arguments = arguments.ok_or_else(|| {
            Error::fatal(format!("the engine must be a {FAMILY}, with nothing after its arguments"))
        })?;
        // The version and the flag are added under the names that each table has for them.
        let own = arguments.split(',').filter(|argument| {
            !matches!(argument.trim().trim_start_matches('_'), "" | "version" | "is_deleted")
        });
        let own: String = own.map(|argument| format!("{argument},")).collect();
        self.overrides.engine = Some(format!("{name}({own}"));
        Ok(self)
    }

    /// Gives a column another name.
    pub fn column_name(mut self, column: impl Into<String>, name: impl Into<String>) -> Self {
        self.overrides.column_names.insert(column.into(), name.into());
        self
    }

    /// Gives a column another type, which is made `Nullable` if the column is.
    pub fn column_type(mut self, column: impl Into<String>, name: &str) -> Result<Self> {
        Type::parse(name, &Zone::UTC)?;
        self.overrides.column_types.insert(column.into(), name.into());
        Ok(self)
    }
}

pub(super) const FAMILY: &str = "ReplacingMergeTree";

#[derive(Clone)]
pub(super) struct Options {
    pub(super) database: Option<String>,
    pub(super) zone: Zone,
    pub(super) unfit_values: UnfitValues,
    /// Unless it is chosen, it grows with the number of tables that have changed.
    pub(super) flush_interval: Option<Duration>,
    pub(super) cluster: Option<String>,
    pub(super) view_suffix: Option<String>,
    pub(super) tables: Vec<ClickHouseTable>,
}

impl Options {
    /// Describes the settings that decide which table a row goes to.
    pub(super) fn naming(&self) -> String {
        let mut naming = self.database.clone().unwrap_or_default();
        for ClickHouseTable { pattern, overrides } in &self.tables {
            if overrides.database.is_some() || overrides.name.is_some() {
                let database = overrides.database.as_deref().unwrap_or_default();
                let name = overrides.name.as_deref().unwrap_or_default();
                naming += &format!(", {pattern} to {database}.{name}");
            }
        }
        naming
    }

    pub(super) fn patterns(&self) -> Vec<TablePattern> {
        self.tables.iter().map(|it| it.pattern.clone()).collect()
    }

    /// Where several match, the later ones prevail.
    pub(super) fn overrides(&self, table: &TableSchema) -> Overrides {
        let matching =
            self.tables.iter().filter(|it| it.pattern.matches(table.namespace(), table.name()));
        matching.map(|it| it.overrides.clone()).fold(Overrides::default(), |earlier, later| {
            Overrides {
                database: later.database.or(earlier.database),
                name: later.name.or(earlier.name),
                origin_column: later.origin_column.or(earlier.origin_column),
                order_by: later.order_by.or(earlier.order_by),
                partition_by: later.partition_by.or(earlier.partition_by),
                engine: later.engine.or(earlier.engine),
                column_names: earlier.column_names.into_iter().chain(later.column_names).collect(),
                column_types: earlier.column_types.into_iter().chain(later.column_types).collect(),
            }
        })
    }

    /// It is no error, since the source may add or drop the column.
    pub(super) fn warn_of_unknown_columns(&self, table: &TableSchema, warnings: &Warnings) {
        let name = (Some(table.namespace()), Some(table.name()));
        let own = self.tables.iter().filter(|it| it.pattern.exact_parts() == name);
        let named = own.flat_map(|it| {
            it.overrides.column_names.keys().chain(it.overrides.column_types.keys())
        });
        for column in named.filter(|name| table.columns().iter().all(|it| it.name() != *name)) {
            warnings.announce(
                "clickhouse_override_unused",
                format_args!("the overrides name {column}, which {} lacks", table.full_name()),
            );
        }
    }

    pub(super) fn locate(&self, table: &TableSchema) -> Location {
        let Overrides { database, name, .. } = self.overrides(table);
        let fill = |template: String| {
            fill(&template, &[("{database}", table.namespace()), ("{table}", table.name())])
        };
        let database = database.map(fill).or_else(|| self.database.clone());
        Location {
            database: database.unwrap_or_else(|| table.namespace().into()),
            name: name.map_or_else(|| table.name().into(), fill),
        }
    }
}
