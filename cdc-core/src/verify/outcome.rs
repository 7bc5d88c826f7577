use std::fmt;

/// How a mirror's row is wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum DifferenceKind {
    /// Only the source has it.
    Missing,
    /// Only the mirror has it, or the mirror has it once too often.
    Extra,
    /// Both have its key, with other values.
    Different,
}

impl fmt::Display for DifferenceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Missing => "missing",
            Self::Extra => "extra",
            Self::Different => "different",
        })
    }
}

/// A row in which a mirror is wrong. Its names are those that the sink was given.
#[derive(Clone, Debug)]
pub struct Difference {
    pub(super) kind: DifferenceKind,
    pub(super) sink: usize,
    pub(super) sink_name: String,
    pub(super) table: String,
    pub(super) row: String,
    pub(super) columns: Vec<String>,
}

impl Difference {
    /// How it is wrong.
    pub fn kind(&self) -> DifferenceKind {
        self.kind
    }

    /// Whose mirror it is. Sinks count from 1, in their order, less an exactly-once one.
    pub fn sink(&self) -> usize {
        self.sink
    }

    /// That sink's [name](crate::Route::name).
    pub fn sink_name(&self) -> &str {
        &self.sink_name
    }

    /// The table's full name.
    pub fn table(&self) -> &str {
        &self.table
    }

    /// Its key for people, as in `id=7`, or its values if the table has no key.
    pub fn row(&self) -> &str {
        &self.row
    }

    /// Those whose values are [different](DifferenceKind::Different).
    pub fn columns(&self) -> &[String] {
        &self.columns
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<9} {} {} in sink {}", self.kind, self.table, self.row, self.sink_name)?;
        match self.columns.is_empty() {
            true => Ok(()),
            false => write!(f, ": {}", self.columns.join(", ")),
        }
    }
}

/// The outcome of [`PipelineBuilder::verify`](crate::PipelineBuilder::verify).
#[derive(Clone, Debug, Default)]
pub struct Verification {
    pub(super) rows: u64,
    pub(super) rows_in_flux: u64,
    pub(super) differences: u64,
    pub(super) skipped: Vec<String>,
    pub(super) is_pipeline_behind: bool,
}

impl Verification {
    /// Whether every table was compared, and no row was wrong.
    pub fn is_ok(&self) -> bool {
        self.differences == 0 && self.skipped.is_empty()
    }

    /// How many of the source's rows were compared, once for each mirror.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// How many others changed while the mirrors were read, and so were compared at most in part.
    pub fn rows_in_flux(&self) -> u64 {
        self.rows_in_flux
    }

    /// How many rows were wrong.
    pub fn differences(&self) -> u64 {
        self.differences
    }

    /// A line for each table that could not be compared, with the reason.
    pub fn skipped(&self) -> &[String] {
        &self.skipped
    }

    /// Whether the pipeline is not running, and has log or requests left. What it has yet to deliver
    /// is then among the differences, and nothing has been repaired.
    pub fn is_pipeline_behind(&self) -> bool {
        self.is_pipeline_behind
    }
}
