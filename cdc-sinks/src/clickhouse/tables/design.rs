//! A mirror's engine, keys and columns.

use cdc_core::{Column, DataType, Error, Result, TableSchema, Value};
use serde::{Deserialize, Serialize};

use crate::{
    clickhouse::{
        UnfitValues,
        features::{Feature, Features},
        options::{FAMILY, Options},
        sql::{identifier, list},
        values::{Fit, Type, Zone},
    },
    mirror::{Design, MirrorColumn, Record},
};

/// In a table with no key, this column and its index find a row by its values.
pub(crate) const HASH: &str = "_cdc_hash";
/// In a replicated table, this column is an alias of the record.
pub(super) const RECORD: &str = "_cdc_record";
/// No column of the source can have one of these names.
const RESERVED: [&str; 5] = ["_row_exists", "_block_number", "_block_offset", HASH, RECORD];
/// For a `numeric` with no precision. The product of two still has 16 digits before its point.
const ANY_NUMBER: DataType = DataType::Decimal(Some((76, 30)));

/// What no ALTER can change. It is stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub(super) key: Vec<String>,
    pub(super) order_by: String,
    pub(crate) partition_by: Option<String>,
    pub(super) engine: String,
    /// Unless told otherwise, ClickHouse takes a column `a.b` for a part of a nested one.
    pub(crate) has_dotted_names: bool,
    /// What it does without, since a server that it has been on lacked that.
    #[serde(default, skip_serializing_if = "Features::is_empty")]
    pub(crate) lacks: Features,
    /// A `numeric` with no precision is a number, unless it is in the key. The first release made it text.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_numbers: bool,
    /// How many of the first columns its [hash](HASH) covers, so that adding one changes none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) hashed_columns: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) origin: Option<String>,
    /// The names of the mirror's own columns. Only a table with no key has an id.
    pub(crate) id: Option<String>,
    pub(crate) version: String,
    pub(crate) is_deleted: String,
}

impl Layout {
    pub(crate) fn of(record: &Record) -> Result<Self> {
        Self::deserialize(record.layout())
            .map_err(|cause| Error::fatal(cause).context("the table's record is damaged"))
    }

    /// The mirror's own columns, which follow the source's, each with its type.
    pub(crate) fn own_columns(&self) -> impl Iterator<Item = (&str, &str)> {
        let id = self.id.as_deref().map(|name| (name, "String"));
        let origin = self.origin.as_deref().map(|name| (name, "LowCardinality(String)"));
        id.into_iter()
            .chain(origin)
            .chain([(&*self.version, "UInt64"), (&*self.is_deleted, "UInt8")])
    }
}

/// As it was recorded. A person may since have given the column another.
pub(crate) fn type_of(column: &MirrorColumn) -> Result<Type> {
    Type::parse(&column.type_name, &Zone::UTC)
}

/// What the rows from before a column hold in it, unless the source reads them again.
pub(super) fn old_rows_value(table: &TableSchema, index: usize) -> Option<Value<'_>> {
    let column = &table.columns()[index];
    column.default_value().or(column.is_nullable().then_some(Value::Null))
}

fn default_type(column: &Column, is_number: bool, options: &Options) -> Type {
    fn bounded(data_type: &DataType) -> DataType {
        match data_type {
            DataType::Decimal(None) => ANY_NUMBER,
            DataType::Array(element) => DataType::Array(bounded(element).into()),
            other => other.clone(),
        }
    }
    let mut data_type =
        if is_number { bounded(column.data_type()) } else { column.data_type().clone() };
    // Postgres has one type for arrays of any dimensions, and only a column declares how many.
    // No array of other dimensions is near to one of those, so they would all be lost.
    let nests = matches!(options.unfit_values, UnfitValues::Keep | UnfitValues::Stop);
    let mut name = column.source_type();
    while nests && matches!(data_type, DataType::Array(_)) && name.ends_with("[][]") {
        (data_type, name) = (DataType::Array(data_type.into()), &name[..name.len() - 2]);
    }
    Type::of(&data_type, &options.zone)
}

/// `missing` is what the server lacks. It keeps to what was decided for the `old` layout.
pub(crate) fn design(
    table: &TableSchema,
    options: &Options,
    missing: &Features,
    old: Option<&Layout>,
) -> Result<Design> {
    let lacks = old.map_or_else(|| missing.clone(), |old| missing | &old.lacks);
    // Only a side column keeps the few that have too many digits.
    let has_numbers = old.map_or(options.unfit_values == UnfitValues::Keep, |old| old.has_numbers);
    let allows_dots = !lacks.contains(&Feature::DottedNames);
    let overrides = options.overrides(table);
    // Shards cannot have their mirror rebuilt, so it keeps the names of its own columns.
    let fixed = old.filter(|old| old.origin.is_some());
    let is_own = |name: &str| {
        fixed.is_some_and(|it| {
            [&it.version, &it.is_deleted].into_iter().chain(&it.id).any(|own| own == name)
        })
    };
    let mut columns: Vec<MirrorColumn> = Vec::new();
    for (index, column) in table.columns().iter().enumerate() {
        let is_key = table.key().contains(&index);
        let usual = default_type(column, has_numbers && !is_key, options);
        let data_type = match overrides.column_types.get(column.name()) {
            Some(chosen) => Type::parse(chosen, &options.zone)?,
            None if lacks.contains(&Feature::Time) => usual.with_time_as_text(),
            None => usual,
        };
        let data_type = data_type.without(&lacks).or_null(column.is_nullable() && !is_key);
        let name = overrides.column_names.get(column.name()).map_or(column.name(), |it| it);
        let name = match name {
            _ if RESERVED.contains(&name) || is_own(name) => format!("_{name}"),
            _ if !allows_dots => name.replace('.', "_"),
            _ => name.into(),
        };
        if columns.iter().any(|other| other.name == name) {
            return Err(
                Error::fatal(format!("two columns would have the name {name}")).into_refusal()
            );
        }
        let is_unfit = |value| data_type.write(value, true, &mut Vec::new()) != Fit::Exact;
        let has_unfit_default = options.unfit_values == UnfitValues::Keep
            && !is_key
            && old_rows_value(table, index).is_some_and(is_unfit);
        let column = MirrorColumn::new(column, name, data_type.to_string());
        columns.push(MirrorColumn { has_unfit_default, ..column });
    }
    let unused = |name: &str| {
        let mut name = name.to_string();
        while columns.iter().any(|column| column.name == name) {
            name.insert(0, '_');
        }
        name
    };
    let version = fixed.map_or_else(|| unused("_version"), |it| it.version.clone());
    let is_deleted = fixed.map_or_else(|| unused("is_deleted"), |it| it.is_deleted.clone());
    let id = fixed.and_then(|it| it.id.clone()).unwrap_or_else(|| unused("_id"));
    let id = table.key().is_empty().then_some(id);
    let key = table.key().iter().map(|index| columns[*index].name.clone());
    let key: Vec<_> =
        overrides.origin_column.clone().into_iter().chain(key).chain(id.clone()).collect();

    let mut order_by = overrides.order_by.unwrap_or_default();
    for name in &key {
        if !order_by.iter().any(|it| it == name || *it == identifier(name)) {
            order_by.push(identifier(name));
        }
    }
    let engine = overrides.engine.unwrap_or_else(|| format!("{FAMILY}("));
    let layout = Layout {
        key,
        order_by: list(order_by),
        partition_by: overrides.partition_by,
        engine: format!("{engine}{version}, {is_deleted})"),
        has_dotted_names: old.is_some_and(|old| old.has_dotted_names)
            || columns.iter().any(|column| column.name.contains('.')),
        lacks,
        has_numbers,
        hashed_columns: id.as_ref().and(match old.filter(|old| old.id.is_some()) {
            Some(old) => old.hashed_columns,
            None => Some(columns.len()),
        }),
        origin: overrides.origin_column,
        id,
        version,
        is_deleted,
    };
    Ok(Design { columns, layout: serde_json::to_value(layout).map_err(Error::fatal)? })
}

/// A column never narrows unless the user says so, since old versions of its rows may need the room.
pub(crate) fn convert(
    table: &TableSchema,
    options: &Options,
    column: &MirrorColumn,
    goal: &MirrorColumn,
) -> Result<Option<String>> {
    if column.type_name == goal.type_name {
        return Ok(Some(goal.type_name.clone()));
    }
    let chosen = options.overrides(table).column_types;
    let is_chosen = column.source.as_ref().is_some_and(|name| chosen.contains_key(name));
    let old = type_of(column)?;
    let new = type_of(goal)?.or_null(old.is_nullable);
    let widened = old.clone().or_null(new.is_nullable);
    Ok(match () {
        () if new.holds(&old) => Some(new.to_string()),
        () if widened.holds(&new) && !is_chosen => Some(widened.to_string()),
        () => None,
    })
}
