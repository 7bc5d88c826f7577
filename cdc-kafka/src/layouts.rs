//! Detects, from rows alone, the schema changes that a mirror cannot follow.
//!
//! Debezium's topics of rows have no DDL, so a change of a table shows only as rows of another
//! layout. Comparing each row with the one before would not do: partitions are read at different
//! speeds and producers repeat messages, so an old layout can follow a new one, and would pass for
//! a dropped column. So the first row of each layout is kept, and two layouts are put in order by
//! when their rows were committed.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use cdc_core::{Change, Column, DataType, Result, TableSchema, Value, source::CursorFormat};
use serde::{Deserialize, Serialize};

use crate::cursor::Partition;

const FORMAT: CursorFormat = CursorFormat { source: "Kafka", version: 1 };
/// MySQL can give a row the time at which its statement began to wait for the ALTER.
const CLOCK_MARGIN_MICROS: i64 = 60_000_000;
/// Beyond this, a decoder is making a new schema for each message.
const MOST_CACHED: usize = 100_000;

/// Where and when a row was written.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct RowPosition {
    pub(crate) offset: i64,
    pub(crate) micros: i64,
    /// `None` for a message from another tool.
    pub(crate) version: Option<u64>,
}

impl RowPosition {
    /// False if the order is unknown.
    fn precedes(self, other: Self, shares_partition: bool) -> bool {
        match self.version.zip(other.version) {
            Some((own, other)) => own < other,
            None if shares_partition => self.offset < other.offset && self.micros < other.micros,
            None => self.micros.saturating_add(CLOCK_MARGIN_MICROS) < other.micros,
        }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct LayoutColumn {
    name: String,
    #[serde(rename = "type")]
    data_type: String,
    /// Whether the message says what value older rows have in this column.
    has_initial_value: bool,
}

/// The columns and the key that a row has.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct RowLayout {
    columns: Vec<LayoutColumn>,
    key: BTreeSet<String>,
}

/// The first row of a layout in a partition. It has no layout if its format has DDL.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct FirstRow {
    #[serde(rename = "shape")]
    layout: Option<RowLayout>,
    at: RowPosition,
}

/// The layouts of one table that one partition has had. It is stored.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct History {
    pub(crate) table: String,
    pub(crate) partition: Partition,
    #[serde(rename = "sightings")]
    first_rows: Vec<FirstRow>,
}

/// Which of a row's columns make its layout.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LayoutColumns {
    None,
    OfSchema,
    /// The schema is the user's, and does not change with the table.
    Sent,
}

pub(crate) enum LayoutProblem {
    Incompatible(String),
    /// It has rows in this other topic.
    Moved(Arc<str>),
}

/// Another layout or topic of the same table, which may be incompatible with a row's.
struct Conflict {
    partition: Partition,
    at: RowPosition,
    /// Why a mirror cannot go from that layout to the row's, and from the row's to that.
    if_earlier: Option<String>,
    if_later: Option<String>,
}

/// The cache is keyed by a schema's address, so it keeps the schema alive.
type CachedConflicts = (Arc<TableSchema>, Vec<Conflict>);

#[derive(Default)]
pub(crate) struct LayoutTracker {
    tables: BTreeMap<String, BTreeMap<Partition, Vec<FirstRow>>>,
    unsaved: BTreeSet<(String, Partition)>,
    /// By the partition, the schema's address and the columns that the row lacks.
    conflicts: HashMap<(Partition, usize, Option<Vec<usize>>), CachedConflicts>,
}

impl LayoutTracker {
    /// Takes what [`text`](Self::text) gave.
    pub(crate) fn read(text: &str) -> Result<Self> {
        let mut layouts = Self::default();
        if !text.is_empty() {
            layouts.merge(FORMAT.read::<Vec<History>>(text)?);
        }
        Ok(layouts)
    }

    pub(crate) fn text(&self) -> Result<String> {
        let each = self.tables.iter().flat_map(|(table, partitions)| {
            partitions.keys().map(|partition| self.history(table, partition))
        });
        match self.tables.is_empty() {
            true => Ok(String::new()),
            false => FORMAT.write(&each.collect::<Vec<_>>()),
        }
    }

    fn history(&self, table: &str, partition: &Partition) -> History {
        let first_rows = self.tables.get(table).and_then(|it| it.get(partition));
        let first_rows = first_rows.cloned().unwrap_or_default();
        History { table: table.into(), partition: partition.clone(), first_rows }
    }

    /// Replaces the history of each table and partition, unless that has unsaved changes.
    pub(crate) fn merge(&mut self, histories: Vec<History>) {
        self.conflicts.clear();
        for History { table, partition, first_rows } in histories {
            if !self.unsaved.contains(&(table.clone(), partition.clone())) {
                self.tables.entry(table).or_default().insert(partition, first_rows);
            }
        }
    }

    pub(crate) fn unsaved(&self) -> Vec<History> {
        self.unsaved.iter().map(|(table, partition)| self.history(table, partition)).collect()
    }

    pub(crate) fn mark_saved(&mut self) {
        self.unsaved.clear();
    }

    pub(crate) fn partitions(&self) -> BTreeSet<Partition> {
        self.tables.values().flat_map(BTreeMap::keys).cloned().collect()
    }

    pub(crate) fn forget(&mut self, is_reset: impl Fn(&Partition) -> bool) {
        self.conflicts.clear();
        for (table, partitions) in &mut self.tables {
            for (partition, first_rows) in partitions.iter_mut().filter(|(it, _)| is_reset(it)) {
                if !std::mem::take(first_rows).is_empty() {
                    self.unsaved.insert((table.clone(), partition.clone()));
                }
            }
        }
    }

    /// Notes the row's layout, unless there is a problem. `catch_up` is called before a layout that
    /// is new to the partition is checked, to load what other members have seen.
    pub(crate) fn check(
        &mut self,
        change: Change<'_>,
        columns: LayoutColumns,
        (partition, at): (&Partition, RowPosition),
        catch_up: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Option<LayoutProblem>> {
        let schema = change.meta().schema();
        let values = change.after().into_iter().flat_map(|row| row.values()).enumerate();
        let absent = values.filter(|(_, value)| matches!(value, Value::Absent));
        let absent = match columns {
            LayoutColumns::None => None,
            LayoutColumns::OfSchema => Some(Vec::new()),
            LayoutColumns::Sent => Some(absent.map(|(index, _)| index).collect()),
        };
        let key = (partition.clone(), Arc::as_ptr(schema) as usize, absent);
        if let Some((_, conflicts)) = self.conflicts.get(&key) {
            return Ok(conflicts.iter().find_map(|conflict| conflict.check(partition, at)));
        }

        let table = schema.full_name();
        let layout = key.2.as_ref().map(|absent| RowLayout::of(schema, absent));
        let is_new = |layouts: &Self| {
            let mut own = layouts.tables.get(table).and_then(|it| it.get(partition)).into_iter();
            !own.any(|first_rows| first_rows.iter().any(|it| it.layout == layout))
        };
        if is_new(self) {
            catch_up(self)?;
        }
        let conflicts = self.conflicts_of(table, partition, layout.as_ref());
        if let Some(problem) = conflicts.iter().find_map(|conflict| conflict.check(partition, at)) {
            return Ok(Some(problem));
        }
        if is_new(self) {
            let partitions = self.tables.entry(table.into()).or_default();
            partitions.entry(partition.clone()).or_default().push(FirstRow { layout, at });
            self.unsaved.insert((table.into(), partition.clone()));
            self.conflicts.retain(|_, (other, _)| !other.has_name_of(schema));
        }
        if self.conflicts.len() >= MOST_CACHED {
            self.conflicts.clear();
        }
        self.conflicts.insert(key, (schema.clone(), conflicts));
        Ok(None)
    }

    fn conflicts_of(
        &self,
        table: &str,
        own: &Partition,
        layout: Option<&RowLayout>,
    ) -> Vec<Conflict> {
        let partitions = self.tables.get(table).into_iter().flatten();
        let all: Vec<_> = partitions
            .flat_map(|(partition, first_rows)| first_rows.iter().map(move |it| (partition, it)))
            .collect();
        // A column is often added as nullable, then filled, and then made required.
        let fields = all.iter().flat_map(|(_, it)| &it.layout).flat_map(|it| &it.columns);
        let explained: BTreeSet<_> =
            fields.filter(|it| it.has_initial_value).map(|it| &*it.name).collect();
        let conflict = |(partition, first_row): &(&Partition, &FirstRow)| {
            let both = first_row.layout.as_ref().zip(layout);
            let if_earlier =
                both.and_then(|(other, own)| other.incompatibility_with(own, &explained));
            let if_later =
                both.and_then(|(other, own)| own.incompatibility_with(other, &explained));
            let matters = if_earlier.is_some() || if_later.is_some() || partition.0 != own.0;
            let (partition, at) = ((*partition).clone(), first_row.at);
            matters.then_some(Conflict { partition, at, if_earlier, if_later })
        };
        all.iter().filter_map(conflict).collect()
    }
}

impl Conflict {
    fn check(&self, partition: &Partition, row: RowPosition) -> Option<LayoutProblem> {
        // The versions of this library's sink are above any that come from an offset.
        let is_outranked = self.at.version.is_none() || self.at.micros < row.micros;
        if self.partition.0 != partition.0 && row.version.is_none() && is_outranked {
            return Some(LayoutProblem::Moved(self.partition.0.clone()));
        }
        let shares_partition = self.partition == *partition;
        let incompatibility = if row.precedes(self.at, shares_partition) {
            self.if_later.as_ref()
        } else if self.at.precedes(row, shares_partition) {
            self.if_earlier.as_ref()
        } else {
            self.if_later.as_ref().and(self.if_earlier.as_ref())
        };
        incompatibility.cloned().map(LayoutProblem::Incompatible)
    }
}

impl RowLayout {
    fn of(table: &TableSchema, absent: &[usize]) -> Self {
        let sent = table.columns().iter().enumerate().filter(|(at, _)| !absent.contains(at));
        let field = |(_, column): (usize, &Column)| LayoutColumn {
            name: column.name().into(),
            data_type: column.data_type().to_string(),
            has_initial_value: match column.default_value() {
                Some(default) => !stands_for_expression(default),
                None => column.is_nullable(),
            },
        };
        let key = table.key().iter().map(|index| table.columns()[*index].name().into());
        Self { columns: sent.map(field).collect(), key: key.collect() }
    }

    fn field(&self, name: &str) -> Option<&LayoutColumn> {
        self.columns.iter().find(|field| field.name == name)
    }

    /// Why rows of this layout cannot be made into those of a later one.
    fn incompatibility_with(&self, later: &Self, explained: &BTreeSet<&str>) -> Option<String> {
        if let Some(gone) = self.columns.iter().find(|it| later.field(&it.name).is_none()) {
            return Some(format!("its column {} was dropped or renamed", gone.name));
        }
        if self.key != later.key {
            return Some("it has another key".into());
        }
        later.columns.iter().find_map(|LayoutColumn { name, data_type, has_initial_value }| {
            match self.field(name) {
                Some(old) => may_round(&old.data_type, data_type).then(|| {
                    format!(
                        "its column {name} became {data_type}, which may have rounded its values"
                    )
                }),
                None if *has_initial_value || explained.contains(&**name) => None,
                None => Some(format!(
                    "nothing says what its existing rows have in the new column {name}"
                )),
            }
        })
    }
}

/// Debezium reports a default such as `now()` or `gen_random_uuid()` as the zero of its type.
fn stands_for_expression(default: Value<'_>) -> bool {
    match default {
        Value::Date(date) => date.unix_days() == Some(0),
        Value::DateTime(at) | Value::Timestamp(at) => at.unix_micros() == Some(0),
        Value::Text(text) => text == "00000000-0000-0000-0000-000000000000",
        _ => false,
    }
}

fn may_round(old: &str, new: &str) -> bool {
    use DataType::*;
    let (Ok(old), Ok(new)) = (old.parse::<DataType>(), new.parse::<DataType>()) else {
        return false;
    };
    match (&old, &new) {
        _ if old == new => false,
        (Decimal(Some((_, old))), Decimal(Some((_, new)))) => new < old,
        (Int(_) | UInt(_), Decimal(_)) | (Decimal(_), Decimal(None)) | (Float32, Float64) => false,
        (Time(old), Time(new)) | (DateTime(old), DateTime(new)) => new < old,
        (Timestamp(old), Timestamp(new)) => new < old,
        (Decimal(_) | Float32 | Float64, Int(_) | UInt(_)) => true,
        (_, Decimal(_) | Float32 | Float64 | Date | Time(_) | DateTime(_) | Timestamp(_)) => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use cdc_core::{BatchBuilder, DateTime, Op, model::Place};

    use super::*;

    /// Each row is its partition, its second of commit and its columns, in which `!` is NOT NULL and
    /// `=` a default at the epoch. Returns the index of the first that is refused.
    fn refused(rows: &[(i32, i64, &str)]) -> Option<usize> {
        let column = |text: &str| {
            let (name, kind) = text.trim_end_matches(['!', '=']).split_once(':').unwrap();
            let column = Column::new(name, kind.parse().unwrap(), kind);
            match column.with_nullable(!text.ends_with('!')) {
                column if text.ends_with('=') => {
                    column.with_default(Value::DateTime(DateTime::from_unix_micros(0)))
                }
                column => column,
            }
        };
        let mut stored = String::new();
        rows.iter().zip(0..).position(|((number, second, columns), offset)| {
            let columns: Vec<_> = columns.split(' ').map(column).collect();
            let table = TableSchema::new("db", "t", columns, Vec::new()).unwrap();
            let mut builder = BatchBuilder::new();
            builder.begin("0", DateTime::from_unix_micros(0), []).unwrap();
            let nulls = |row: &mut cdc_core::RowWriter<'_>| {
                table.columns().iter().for_each(|_| row.push(Value::Null));
                Ok(())
            };
            builder.change(&table, Op::Insert, Place::new(0), nulls).unwrap();
            let batch = builder.finish();
            let at = RowPosition { offset, micros: second * 1_000_000, version: None };
            let (mut layouts, partition) =
                (LayoutTracker::read(&stored).unwrap(), ("t".into(), *number));
            let change = batch.changes().next().unwrap();
            let problem =
                layouts.check(change, LayoutColumns::OfSchema, (&partition, at), |_| Ok(()));
            stored = layouts.text().unwrap();
            problem.unwrap().is_some()
        })
    }

    #[test]
    fn layouts_are_compared_in_the_order_of_their_commits() {
        let (old, new) = ("a:i32", "a:i32 b:i32");
        let followed: [&[_]; 6] = [
            &[(0, 100, new), (1, 1, old), (1, 101, new)],
            // The producer repeats a message.
            &[(0, 1, old), (0, 2, new), (0, 1, old)],
            // A statement waited for the ALTER.
            &[(0, 5, new), (1, 7, old)],
            &[(0, 1, old), (0, 2, new), (0, 3, "a:i32 b:i32!")],
            &[(0, 1, "a:decimal(6,2)"), (0, 2, "a:decimal(8,3)")],
            &[(0, 1, "a:i32"), (0, 2, "a:i64")],
        ];
        let stopped: [&[_]; 7] = [
            &[(0, 1, new), (0, 2, old)],
            &[(0, 1, new), (1, 100, old)],
            &[(0, 100, old), (1, 1, new)],
            &[(0, 1, old), (1, 1, "b:i32")],
            &[(0, 1, old), (1, 1, "a:i32 b:i32!")],
            &[(0, 1, old), (0, 2, "a:i32 b:datetime(3)=")],
            &[(0, 1, "a:decimal(6,2)"), (0, 2, "a:decimal(6,1)")],
        ];
        followed.iter().for_each(|rows| assert_eq!(refused(rows), None, "{rows:?}"));
        stopped.iter().for_each(|rows| assert_eq!(refused(rows), Some(1), "{rows:?}"));
    }

    #[test]
    fn the_stored_form_stays_the_same() {
        let stored = concat!(
            r#"{"source":"Kafka","format":1,"value":[{"table":"db.t","partition":["t",0],"#,
            r#""sightings":[{"shape":{"columns":[{"name":"a","type":"i32","has_initial_value":false}],"#,
            r#""key":["a"]},"at":{"offset":3,"micros":5,"version":7}}]}]}"#,
        );
        assert_eq!(LayoutTracker::read(stored).unwrap().text().unwrap(), stored);
    }
}
