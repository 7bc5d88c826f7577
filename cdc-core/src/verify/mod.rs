//! Compares mirrors with the source while both change.
//!
//! Two reads of a row never happen at the same moment, and reading again until they agree cannot
//! tell a wrong row from a busy one. So a second pipeline follows the log beside the owner, with the
//! same views and transforms, and writes nothing:
//!
//! 1. It takes a snapshot, and applies the log to that. So it knows every row at one place.
//! 2. From there on, a change only says that its row is *in flux*.
//! 3. It waits until the owner's checkpoint has passed that place, and reads the mirrors.
//! 4. It follows the log past whatever the mirrors can have held.
//!
//! A row that is not in flux was the same throughout the mirrors' read, so any difference is real.
//!
//! A mirror's order is not the source's, and a masked key cannot be looked up there. So both sides
//! are reduced to digests, which meet in a [ledger](ledger) on disk.

mod entry;
mod ledger;
mod mirror;
mod owner;
mod recorder;
mod repairs;
mod run;
mod tables;
mod tally;

use std::fmt;

pub use self::mirror::{Mirror, MirrorTable, Scan};
pub(crate) use self::{
    owner::Owner,
    recorder::recorders,
    run::{Verifier, Watched},
    tables::Book,
};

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
    kind: DifferenceKind,
    sink: usize,
    table: String,
    row: String,
    columns: Vec<String>,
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
        write!(f, "{:<9} {} {} in sink {}", self.kind, self.table, self.row, self.sink)?;
        match self.columns.is_empty() {
            true => Ok(()),
            false => write!(f, ": {}", self.columns.join(", ")),
        }
    }
}

/// The outcome of [`PipelineBuilder::verify`](crate::PipelineBuilder::verify).
#[derive(Clone, Debug, Default)]
pub struct Verification {
    rows: u64,
    rows_in_flux: u64,
    differences: u64,
    skipped: Vec<String>,
    is_pipeline_behind: bool,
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
