//! The folders below a table's.

use std::{fmt::Write, sync::Arc};

use cdc_core::{DateTime, Error, Event, Result};
use jiff::{Timestamp, fmt::strtime, tz::TimeZone};

use super::names;

const DEFAULT_TEMPLATE: &str = "pt_hour=%Y%m%d%H";
/// The limit of most file systems on one name.
const LONGEST_FOLDER: usize = 255;
/// What Hive calls the partition of an empty value.
pub(super) const UNNAMED: &str = "__HIVE_DEFAULT_PARTITION__";

type Choose = dyn Fn(Event<'_>) -> Result<Vec<String>> + Send + Sync;

#[derive(Clone)]
pub(super) struct Partitioner {
    pub(super) columns: Vec<String>,
    pub(super) zone: TimeZone,
    values: Values,
    /// The last answer, and for a time the second that it is of.
    latest: (Option<i64>, String),
}

#[derive(Clone)]
enum Values {
    Time(Vec<String>),
    Custom(Arc<Choose>),
}

impl Default for Partitioner {
    fn default() -> Self {
        let (column, pattern) = DEFAULT_TEMPLATE.split_once('=').unwrap_or_default();
        let values = Values::Time(vec![pattern.into()]);
        Self {
            columns: vec![column.into()],
            zone: TimeZone::UTC,
            values,
            latest: (None, "".into()),
        }
    }
}

impl Partitioner {
    pub(super) fn set_template(&mut self, template: &str) -> Result<()> {
        let levels = template.trim().trim_matches('/').split('/').map(|level| {
            let (column, pattern) = level.split_once('=').filter(|it| it.1.contains('%'))?;
            Some((column.trim().to_string(), pattern.trim().to_string()))
        });
        let hint = "use %Y, %m, %d, %H and %M, as in pt_hour=%Y%m%d%H or dt=%Y-%m-%d/hour=%H";
        let (columns, patterns): (Vec<_>, Vec<_>) = levels
            .collect::<Option<_>>()
            .ok_or_else(|| Error::fatal("each folder is COLUMN=PATTERN").with_hint(hint))?;
        self.set(columns, Values::Time(patterns))?;
        self.of_second(0).map_err(|error| error.with_hint(hint))
    }

    pub(super) fn set_custom(&mut self, columns: Vec<String>, choose: Arc<Choose>) -> Result<()> {
        self.set(columns, Values::Custom(choose))
    }

    fn set(&mut self, columns: Vec<String>, values: Values) -> Result<()> {
        for (index, column) in columns.iter().enumerate() {
            if names::of_table(column) != *column || columns[..index].contains(column) {
                return Err(Error::fatal(format!("{column:.100} cannot be a partition column"))
                    .with_hint(
                        "give each a name of its own, in lower-case letters, digits and _",
                    ));
            }
        }
        (self.columns, self.values) = (columns, values);
        Ok(())
    }

    /// As in `/pt_hour=2026013109`.
    #[inline]
    pub(super) fn folder(&mut self, event: Event<'_>, committed_at: DateTime) -> Result<&str> {
        match &self.values {
            Values::Time(_) => {
                let second = committed_at.unix_micros().unwrap_or(i64::MAX).div_euclid(1_000_000);
                if self.latest.0 != Some(second) {
                    self.of_second(second)?;
                    self.latest.0 = Some(second);
                }
            }
            Values::Custom(choose) => self.latest.1 = self.join(&choose(event)?)?,
        }
        Ok(&self.latest.1)
    }

    fn of_second(&mut self, second: i64) -> Result<()> {
        let Values::Time(patterns) = &self.values else { return Ok(()) };
        let instant = Timestamp::from_second(second);
        let time = instant.map_err(|it| Error::fatal(it).context("the commit time"))?;
        let time = time.to_zoned(self.zone.clone());
        let values = patterns.iter().map(|it| strtime::format(it, &time).map_err(Error::fatal));
        self.latest = (None, self.join(&values.collect::<Result<Vec<_>>>()?)?);
        Ok(())
    }

    fn join(&self, values: &[String]) -> Result<String> {
        if values.len() != self.columns.len() {
            let (values, columns) = (values.len(), self.columns.len());
            return Err(Error::fatal(format!(
                "the partitioner gave {values} values for its {columns} columns"
            )));
        }
        let mut path = String::new();
        for (column, value) in self.columns.iter().zip(values) {
            let start = path.len() + 1;
            let _ = write!(path, "/{column}={}", if value.is_empty() { UNNAMED } else { "" });
            for letter in value.chars() {
                // These are the ones that Hive escapes.
                match letter.is_ascii_control() || "\"#%'*/:=?\\{[]^".contains(letter) {
                    true => _ = write!(path, "%{:02X}", u32::from(letter)),
                    false => path.push(letter),
                }
            }
            if path.len() - start > LONGEST_FOLDER {
                return Err(Error::fatal(format!(
                    "the partition {column}={value:.100}… is over {LONGEST_FOLDER} bytes"
                )));
            }
        }
        Ok(path)
    }
}
