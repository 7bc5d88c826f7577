//! Which rows each partition holds, so that dropping or truncating one can name them.
//!
//! Where that is not known, the table is read again instead.

use cdc_core::{Date, ErrorKind, Result, model::RemovedRows};
use serde::{Deserialize, Serialize};

use super::{
    Kind,
    definition::{Definition, is_same_name},
};
use crate::{
    client::{QueryClient, literal},
    sql::{Clause, PartitionClause},
};

const MICROS_PER_SECOND: i64 = 1_000_000;
const SECONDS_PER_DAY: i64 = 86_400;
/// `TO_DAYS('1970-01-01')`.
const EPOCH_DAY: i64 = 719_528;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Partitions {
    /// Or none that the definition's origin showed.
    #[default]
    None,
    /// The server has yet to be asked.
    Unknown,
    /// By hash, by several columns or by another expression.
    Other,
    Bounded {
        column: String,
        scale: Option<Scale>,
        /// Otherwise they are ranges, in their order.
        is_list: bool,
        list: Vec<Partition>,
    },
}

/// A function of the column, whose values the limits are.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Scale {
    Year,
    ToDays,
    ToSeconds,
    UnixTimestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Partition {
    pub(crate) name: String,
    /// The end of its range, or the values of its list.
    pub(crate) limits: Vec<Limit>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Limit {
    /// With no [`Scale`], a date or a time is counted as in [`RemovedRows`].
    Number(i64),
    Max,
    Null,
    /// A date or a function of one, kept until the server has evaluated it.
    Written(Option<Scale>, String),
    Unknown,
}

fn position(list: &[Partition], name: &str) -> Option<usize> {
    list.iter().position(|it| is_same_name(&it.name, name))
}

impl Partitions {
    pub(super) fn after(&self, clauses: &[Clause]) -> Self {
        clauses.iter().fold(self.clone(), |all, clause| all.apply(clause).unwrap_or(Self::Unknown))
    }

    /// Whether the server's show that these have been changed, and not just that they were not known.
    pub(super) fn are_outdated_by(&self, now: &Self) -> bool {
        let Self::Bounded { list, .. } = self else { return false };
        let Self::Bounded { list: actual, .. } = now else { return *now == Self::None };
        let is_same = |(old, new): (&Partition, &Partition)| {
            let is_unknown = |it: &Partition| it.limits.contains(&Limit::Unknown);
            let has_all = |one: &Partition, other: &Partition| {
                one.limits.iter().all(|it| other.limits.contains(it))
            };
            is_same_name(&old.name, &new.name)
                && (is_unknown(old) || is_unknown(new) || has_all(old, new) && has_all(new, old))
        };
        list.len() != actual.len() || !list.iter().zip(actual).all(is_same)
    }

    /// Gives none if the clause does not fit what is known.
    fn apply(mut self, clause: &Clause) -> Option<Self> {
        match (&mut self, clause) {
            (_, Clause::Partition(PartitionClause::Define(new))) => return Some(new.clone()),
            (Self::None, Clause::Partition(_)) => return None,
            (Self::Bounded { list, .. }, Clause::Partition(clause)) => {
                let (old, new) = match clause {
                    PartitionClause::Add(new) => (&[][..], &new[..]),
                    PartitionClause::Reorganize(old, new) => (&old[..], &new[..]),
                    PartitionClause::Drop(old) => (&old[..], &[][..]),
                    _ => Default::default(),
                };
                let mut at = list.len();
                for name in old {
                    let place = position(list, name)?;
                    list.remove(place);
                    at = at.min(place);
                }
                new.iter().all(|it| position(list, &it.name).is_none()).then_some(())?;
                list.splice(at..at, new.iter().cloned());
            }
            (
                Self::Bounded { column, .. },
                Clause::ChangeColumn { name, .. } | Clause::RenameColumn { name, .. },
            ) if is_same_name(column, name) => return None,
            _ => {}
        }
        Some(self)
    }
}

impl Definition {
    /// The rows that a statement with just this clause takes out of the table.
    pub(super) fn rows_removed_by(&self, clause: &PartitionClause) -> Option<RemovedRows> {
        let (PartitionClause::Drop(names) | PartitionClause::Truncate(names)) = clause else {
            return None;
        };
        let Partitions::Bounded { column, scale, is_list, list } = &self.partitions else {
            return None;
        };
        let column = &self.columns[self.position(column)?];
        let count = |number| first_count(*scale, column.column_type.kind, number);
        let end = |partition: &Partition| match partition.limits[..] {
            [Limit::Number(number)] => count(number).map(Some),
            [Limit::Max] => Some(None),
            _ => None,
        };
        let mut rows =
            RemovedRows { column: column.name.clone(), ranges: Vec::new(), nulls: false };
        for name in names {
            let at = position(list, name)?;
            if !is_list {
                let start = at.checked_sub(1).map_or(Some(None), |before| end(&list[before]))?;
                rows.ranges.push((start, end(&list[at])?));
                rows.nulls |= at == 0;
                continue;
            }
            for limit in &list[at].limits {
                match *limit {
                    Limit::Number(it) => {
                        rows.ranges.push((Some(count(it)?), Some(count(it.checked_add(1)?)?)))
                    }
                    Limit::Null => rows.nulls = true,
                    _ => return None,
                }
            }
        }
        Some(rows)
    }

    /// Has the server turn the limits into numbers, as it did in a session with this zone.
    pub(super) async fn evaluate_partitions(
        &mut self,
        client: &mut QueryClient,
        time_zone: &str,
    ) -> Result<()> {
        let Partitions::Bounded { column, .. } = &self.partitions else { return Ok(()) };
        let kind = self.position(column).map(|at| self.columns[at].column_type.kind);
        let Partitions::Bounded { list, .. } = &mut self.partitions else { return Ok(()) };
        let mut written = Vec::new();
        for limit in list.iter_mut().flat_map(|it| &mut it.limits) {
            let Limit::Written(function, text) = &*limit else { continue };
            let at = format!("CAST({} AS DATETIME(6))", literal(text));
            let sql = match (function, kind) {
                (Some(Scale::Year), _) => format!("YEAR({at})"),
                (Some(Scale::ToDays), _) => format!("TO_DAYS({at})"),
                (Some(Scale::ToSeconds), _) => format!("TO_SECONDS({at})"),
                (Some(Scale::UnixTimestamp), _) => {
                    let in_utc = format!("CONVERT_TZ({at}, {}, '+00:00')", literal(time_zone));
                    format!("TIMESTAMPDIFF(SECOND, '1970-01-01', {in_utc})")
                }
                (None, Some(Kind::Date)) => format!("DATEDIFF({at}, '1970-01-01')"),
                // A fraction is rounded to the column's digits, or on MariaDB cut off.
                (None, Some(Kind::DateTime)) if !text.contains('.') => {
                    format!("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {at})")
                }
                _ => "NULL".into(),
            };
            *limit = Limit::Unknown;
            written.push((sql, limit));
        }
        for chunk in written.chunks_mut(super::evaluate::EXPRESSIONS_AT_ONCE) {
            let sql = chunk.iter().map(|(sql, _)| &**sql).collect::<Vec<_>>().join(",");
            let rows = match client.connection().await?.query(&format!("SELECT {sql}")).await {
                Err(error) if error.kind() == ErrorKind::Fatal => continue,
                rows => rows?,
            };
            for (index, (_, limit)) in chunk.iter_mut().enumerate() {
                let number = rows.first().and_then(|row| row.number(index).ok()?);
                **limit = number.map_or(Limit::Unknown, Limit::Number);
            }
        }
        Ok(())
    }
}

/// The least of a column's values whose function is at least this number.
fn first_count(scale: Option<Scale>, kind: Kind, number: i64) -> Option<i64> {
    let seconds = match (scale, kind) {
        (None, Kind::Integer(_) | Kind::Date | Kind::DateTime) => return Some(number),
        (Some(Scale::UnixTimestamp), Kind::Timestamp) => number,
        (Some(scale), Kind::Date | Kind::DateTime) => {
            let epoch = EPOCH_DAY * SECONDS_PER_DAY;
            let seconds = match scale {
                Scale::Year => {
                    Date::new(number.try_into().ok()?, 1, 1).unix_days()? * SECONDS_PER_DAY
                }
                Scale::ToDays => number.checked_mul(SECONDS_PER_DAY)?.checked_sub(epoch)?,
                Scale::ToSeconds => number.checked_sub(epoch)?,
                Scale::UnixTimestamp => return None,
            };
            // The server's year 0 has no leap day.
            Some(seconds).filter(|it| !(1 - epoch..366 * SECONDS_PER_DAY - epoch).contains(it))?
        }
        _ => return None,
    };
    match kind {
        Kind::Date => Some(seconds.checked_add(SECONDS_PER_DAY - 1)?.div_euclid(SECONDS_PER_DAY)),
        _ => seconds.checked_mul(MICROS_PER_SECOND),
    }
}
