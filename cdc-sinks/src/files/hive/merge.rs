//! The queries over records. Their results depend only on which records there are, and not on their
//! order or on repeats, so merging some of them twice does no harm.

use super::dialect::{Dialect, string, strings};
use crate::files::{
    catalog::{Field, Lineage, Table},
    fields, names,
    record::{CUTS, OWN_COLUMNS, ROWS},
};

/// The fields that a record leaves as they were. Only an update has a row before it to go by.
const UNCHANGED: &str =
    "CASE WHEN `_cdc_op` = 'update' THEN coalesce(`_cdc_absent`, '') ELSE '' END";

pub(super) struct Merge<'a> {
    pub(super) dialect: Dialect,
    pub(super) table: &'a Table,
}

fn coalesce(mut values: Vec<String>) -> Option<String> {
    if values.len() > 1 { Some(format!("coalesce({})", values.join(", "))) } else { values.pop() }
}

impl Merge<'_> {
    fn fields<'a>(&'a self, column: &'a Lineage) -> impl Iterator<Item = (usize, &'a Field)> {
        column.fields.iter().map(|index| (*index, &self.table.fields[*index]))
    }

    /// A column's value in a record, from whichever field has it.
    fn value(&self, (column, current): (&Lineage, &Field)) -> String {
        let pieces =
            self.fields(column).filter_map(|(index, Field { name, data_type, initial, .. })| {
                let mut value = self.dialect.decode(format!("`{name}`"), data_type);
                if let Some(initial) = initial {
                    let initial = self.dialect.literal(initial, data_type);
                    let is_absent = format!("find_in_set({}, `_cdc_absent`) > 0", string(name));
                    let is_older = format!("`_cdc_fields` <= {index} OR {is_absent}");
                    value = format!("CASE WHEN {is_older} THEN {initial} ELSE {value} END");
                }
                self.dialect.convert(value, data_type, &current.data_type)
            });
        coalesce(pieces.collect()).unwrap_or_default()
    }

    /// What tells one row from another. Two keys that are both NULL here differ in `_cdc_unfit`.
    fn key(&self) -> Vec<String> {
        let mut parts = Vec::new();
        for column in self.table.columns().into_iter().filter(|it| self.table.is_in_key(it.0)) {
            let unfit = self.fields(column.0).filter(|it| fields::can_be_unfit(&it.1.data_type));
            let unfit =
                unfit.map(|(_, it)| format!("get_json_object(`_cdc_unfit`, '$.{}')", it.name));
            parts.push(self.value(column));
            parts.extend(coalesce(unfit.collect()));
        }
        parts
    }

    /// A FROM and a WHERE for the records that no truncate, drop or snapshot has voided.
    fn uncut(&self, records: &str) -> String {
        let (cuts, width) = (strings(CUTS), self.table.fields.len());
        let message = self.dialect.pick("", ", 'the table has changed since this SQL was written'");
        format!(
            "FROM {records} `_cdc_record` CROSS JOIN (
    SELECT max(CASE WHEN `_cdc_op` IN ({cuts}) THEN `_cdc_version` ELSE 0 END) AS `_cdc_cut`
    FROM {records}
    HAVING assert_true(coalesce(max(`_cdc_fields`), 0) <= {width}{message}) IS NULL
  ) `_cdc_log`
  WHERE `_cdc_version` >= `_cdc_cut`"
        )
    }

    /// Of one version, as in an update of a key that only the engine takes for the same, the new row
    /// is the later.
    fn is_row() -> String {
        format!("`_cdc_op` IN ({})", strings(ROWS))
    }

    /// Writes to `target` those records that can still matter, from `sources`, each of which is a
    /// table and perhaps a WHERE. Of a key, that is the latest with each set of unchanged fields.
    pub(super) fn compact(&self, sources: &[String], target: &str) -> String {
        let own = OWN_COLUMNS.map(|(name, _)| name);
        let columns = own.into_iter().chain(self.table.fields.iter().map(|it| &*it.name));
        let columns = columns.map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
        let selects = sources.iter().map(|source| format!("  SELECT {columns}\n  FROM {source}"));
        let records = selects.collect::<Vec<_>>().join("\n  UNION ALL\n");
        let alike = match self.key().join(", ") {
            key if key.is_empty() => "`_cdc_id`, `_cdc_op`".into(),
            key => format!("{key}, {UNCHANGED}, `_cdc_op` IN ({})", strings(CUTS)),
        };
        let (is_row, uncut) = (Self::is_row(), self.uncut("`records`"));
        format!(
            "WITH `records` AS (
{records}
)
INSERT OVERWRITE TABLE {target}
SELECT {columns}
FROM (
  SELECT `_cdc_record`.*, row_number() OVER (
    PARTITION BY {alike}
    ORDER BY `_cdc_version` DESC, {is_row} DESC
  ) AS `_cdc_rank`
  {uncut}
) `ranked`
WHERE `_cdc_rank` = 1"
        )
    }

    /// The rows that the table has after these records.
    pub(super) fn current(&self, records: &str) -> String {
        let mut names: Vec<String> = Vec::new();
        for (column, _) in self.table.columns() {
            let is_taken = |wanted: &str| names.iter().any(|it| it.to_lowercase() == wanted);
            names.push(names::unique(names::of_column(&column.name), is_taken));
        }
        let names: Vec<_> = names.iter().map(|name| format!("`{name}`")).collect();
        let values = self.table.columns().into_iter().zip(&names);
        let values: String = values
            .map(|(column, name)| format!("{} AS {name},\n    ", self.value(column)))
            .collect();
        let (is_row, cuts) = (Self::is_row(), strings(CUTS));
        let changes = format!("{} AND `_cdc_op` NOT IN ({cuts})", self.uncut(records));
        let values = format!("{values}{is_row} AS `_cdc_is_row`");
        match &self.key()[..] {
            [] => Self::by_count(&names, &values, &changes),
            key => self.by_key(key, &names, &values, &changes),
        }
    }

    /// Each column is from the key's latest record that has it, and none from before a delete.
    fn by_key(&self, key: &[String], names: &[String], values: &str, changes: &str) -> String {
        let order = "'v', `_cdc_version`, 'r', `_cdc_is_row`";
        let columns = self.table.columns().into_iter().zip(names).map(|((column, _), name)| {
            let is_sent = |(_, it): (_, &Field)| {
                format!("find_in_set({}, `_cdc_unchanged`) = 0", string(&it.name))
            };
            let is_sent = self.fields(column).map(is_sent).collect::<Vec<_>>().join(" AND ");
            let value =
                format!("named_struct({order}, 'x', CASE WHEN `_cdc_is_row` THEN {name} END)");
            format!("  max(CASE WHEN {is_sent} THEN {value} END).x AS {name}")
        });
        let columns = columns.collect::<Vec<_>>().join(",\n");
        let parts = (1..=key.len()).map(|number| format!("`_cdc_key_{number}`"));
        let named =
            key.iter().zip(parts.clone()).map(|(it, name)| format!(",\n    {it} AS {name}"));
        let (key, groups) = (named.collect::<String>(), parts.collect::<Vec<_>>().join(", "));
        format!(
            "SELECT
{columns}
FROM (
  SELECT
    {values},
    `_cdc_version`,
    {UNCHANGED} AS `_cdc_unchanged`{key}
  {changes}
) `changes`
GROUP BY {groups}
HAVING max(named_struct({order})).r"
        )
    }

    /// With no key, there are as many of a row as have come, less as many as have gone.
    fn by_count(names: &[String], values: &str, changes: &str) -> String {
        let names = names.join(", ");
        format!(
            "SELECT {names}
FROM (
  SELECT {names},
    row_number() OVER (PARTITION BY {names} ORDER BY `_cdc_is_row` DESC) AS `_cdc_rank`,
    sum(CASE WHEN `_cdc_is_row` THEN 1 ELSE -1 END) OVER (PARTITION BY {names}) AS `_cdc_count`
  FROM (
  SELECT
    {values},
    row_number() OVER (PARTITION BY `_cdc_id`, `_cdc_op` ORDER BY `_cdc_version` DESC) AS `_cdc_copy`
  {changes}
  ) `changes`
  WHERE `_cdc_copy` = 1
) `counted`
WHERE `_cdc_rank` <= `_cdc_count`"
        )
    }
}
