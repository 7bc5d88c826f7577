//! The tables that online schema change tools work in.
//!
//! A shadow holds a copy of another table's rows, under a name that no transform covers. So
//! wildcards leave it out, and its swap reaches the sinks as a change of the table that it replaces.

use super::definition::{Definition, Lineage, is_same_name};

/// Of LHM, Facebook's OSC, openark, Vitess and Spirit.
const PREFIXES: [&str; 7] = ["lhmn_", "lhma_", "__osc_", "__oak_", "__arc_", "_vt_", "_spirit_"];
/// Of gh-ost, pt-online-schema-change, Spirit and Vitess, which put `_` or `~` in front.
const SUFFIXES: [&str; 8] = ["_gho", "_ghc", "_ghk", "_del", "_new", "_old", "_chkpnt", "_vrepl"];
/// A tool cuts a longer name off, suffix and all.
const LONGEST_NAME: usize = 64;

pub(crate) fn is_shadow(table: &str) -> bool {
    let has_suffix = table.strip_prefix(['_', '~']).is_some_and(|rest| {
        SUFFIXES.iter().any(|suffix| without_timestamp(rest).ends_with(suffix))
            || table.chars().count() == LONGEST_NAME
    });
    has_suffix || PREFIXES.iter().any(|prefix| table.starts_with(prefix)) || is_of_dms(table)
}

fn without_timestamp(name: &str) -> &str {
    let stem = name.trim_end_matches(|it: char| it.is_ascii_digit() || it == '_');
    if name.len() - stem.len() > "yyyymmdd".len() { stem } else { name }
}

/// Alibaba's DMS writes `tp_123_ogt_orders`.
fn is_of_dms(table: &str) -> bool {
    let parts: Vec<_> = table.strip_prefix("tp_").iter().flat_map(|it| it.splitn(3, '_')).collect();
    matches!(parts[..], [job, "ogt" | "ogl" | "del", _] if job.parse::<u64>().is_ok())
}

impl Definition {
    /// A definition that does not come from the log's DDL has no lineage. A column that is new is
    /// then taken for a lost one of a like type, so that it cannot escape a mask.
    pub(super) fn infer_renames(&mut self, replaced: &Self) {
        let is_gone = |name: &str| {
            !self.columns.iter().filter_map(|it| it.former_name()).any(|it| is_same_name(it, name))
        };
        let mut gone: Vec<_> =
            replaced.columns.iter().filter(|it| !it.is_placeholder && is_gone(&it.name)).collect();
        for column in &mut self.columns {
            let is_new =
                column.lineage == Lineage::Same && replaced.position(&column.name).is_none();
            let kind = column.column_type.kind;
            let alike = gone.iter().position(|it| {
                let was = it.column_type.kind;
                was == kind
                    || (was.is_string() && kind.is_string())
                    || (was.is_number() && kind.is_number())
            });
            if let Some(at) = alike.filter(|_| is_new && !column.is_placeholder) {
                column.lineage = Lineage::Was(gone.remove(at).name.clone());
            }
        }
    }

    /// With the columns that it was created with, under their names then, if any was renamed.
    pub(super) fn before_renames(&self) -> Option<Self> {
        let mut before = self.clone();
        for part in before.indexes.iter_mut().flat_map(|index| &mut index.parts) {
            let column = part.column.as_ref().and_then(|name| self.position(name));
            part.column = column.and_then(|at| self.columns[at].former_name()).map(String::from);
        }
        before.columns.retain(|column| column.lineage != Lineage::Added);
        let mut is_renamed = false;
        for column in &mut before.columns {
            if let Lineage::Was(name) = std::mem::take(&mut column.lineage) {
                is_renamed |= name != column.name;
                column.name = name;
            }
        }
        is_renamed.then_some(before)
    }
}
