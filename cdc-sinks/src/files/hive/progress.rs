//! How far incremental merges have come.
//!
//! A table has two slots under `_merged`, each with the records that still matter and with a mark:
//! the number of the last commit that they cover. A merge reads the slot with the higher mark and
//! writes the other, whose mark it clears first and sets last. So one that fails, or is never run,
//! leaves the next to start from the same place. Commits are the measure, and not partitions,
//! because a pipeline that is behind adds files to old partitions.

use std::collections::BTreeSet;

use cdc_core::{Error, Result};
use percent_encoding::percent_decode_str;

use super::{ddl::Ddl, dialect::strings, merge::Merge};
use crate::files::{
    catalog::Table,
    commit::{LatestCommit, commit_of},
    format::read_number,
    partition::UNNAMED,
    storage::Folder,
};

const MERGED: &str = "_merged";

pub(super) struct Progress {
    /// The slot with the higher mark, if either has one.
    slot: Option<usize>,
    /// The WHERE for the partitions with later commits, if there are any.
    news: Option<String>,
    next_mark: u64,
    /// The slot to write has never had a mark.
    is_target_new: bool,
}

/// The folders of a slot's records and of its mark.
fn folders(table: &Table, slot: usize) -> [String; 2] {
    ["records", "mark"].map(|part| format!("{MERGED}/{}/{}_{part}", table.folder, ["a", "b"][slot]))
}

/// Hadoop's own files, and those of a job that is under way, are hidden.
fn is_visible(path: &&String) -> bool {
    !path.split('/').any(|part| part.starts_with(['_', '.']))
}

async fn mark(folder: &Folder, path: &str) -> Result<u64> {
    let mut mark = 0;
    for name in folder.list(path).await?.iter().filter(is_visible) {
        let path = format!("{path}/{name}");
        if let Some(file) = folder.get(&path).await?.filter(|file| !file.is_empty()) {
            let number = read_number(file).map_err(|error| error.context(&path))?;
            mark = mark.max(number.unwrap_or(0).unsigned_abs());
        }
    }
    Ok(mark)
}

impl Progress {
    pub(super) async fn read(
        folder: &Folder,
        latest: &LatestCommit,
        table: &Table,
    ) -> Result<Self> {
        let (mut slot, mut merged) = (None, 0);
        for index in 0..2 {
            let [records, path] = folders(table, index);
            let mark = mark(folder, &path).await?;
            let problem = match mark {
                _ if mark <= merged => continue,
                _ if mark > latest.number => "is ahead of the manifests",
                _ if !folder.list(&records).await?.iter().any(|it| is_visible(&it)) => {
                    "has no records"
                }
                _ => {
                    (slot, merged) = (Some(index), mark);
                    continue;
                }
            };
            return Err(Error::fatal(format!("{}/{path} {problem}", folder.name()))
                .with_hint("delete that table's folder under _merged, to merge its whole log"));
        }
        let files = folder.list(&table.folder).await?;
        let new = files.iter().filter(|path| commit_of(path).is_some_and(|it| it > merged));
        let values: BTreeSet<_> = (new.map(|path| path.split('/').next().unwrap_or_default()))
            .map(|top| percent_decode_str(top.split_once('=').unwrap_or_default().1))
            .map(|value| value.decode_utf8_lossy())
            .collect();
        let news = match latest.catalog.layout.partition_columns.first() {
            _ if values.is_empty() && (slot.is_some() || files.is_empty()) => None,
            Some(column) if slot.is_some() && !values.contains(UNNAMED) => {
                Some(format!(" WHERE `{column}` IN ({})", strings(values.iter().map(|it| &**it))))
            }
            _ => Some(String::new()),
        };
        let [_, target_mark] = folders(table, slot.map_or(0, |slot| 1 - slot));
        let is_target_new = folder.list(&target_mark).await?.is_empty();
        Ok(Self { slot, news, next_mark: latest.published(), is_target_new })
    }

    /// Adds the statements that merge the new records. Returns the table that then has the records.
    pub(super) fn advance(
        &self,
        ddl: &Ddl<'_>,
        merge: &Merge<'_>,
        (log, slots): (&str, &[String; 2]),
        script: &mut Vec<String>,
    ) -> String {
        let mut sources = Vec::new();
        if let Some(slot) = self.slot {
            script.extend(ddl.slot(&slots[slot], &folders(ddl.table, slot)[0]));
            sources.push(slots[slot].clone());
        }
        let Some(news) = &self.news else { return sources.pop().unwrap_or(log.into()) };
        sources.push(format!("{log}{news}"));
        let target = self.slot.map_or(0, |slot| 1 - slot);
        let [records, mark] = folders(ddl.table, target);
        let write = |folder: &str, number: u64| {
            let (folder, storage) = (ddl.location(folder), ddl.dialect.pick("STORED AS", "USING"));
            format!(
                "INSERT OVERWRITE DIRECTORY {folder} {storage} PARQUET SELECT {number}L AS `mark`"
            )
        };
        script.push(write(&mark, 0));
        if self.is_target_new {
            // Spark logs a stack trace for a table whose folder is missing.
            script.push(write(&records, 0));
        }
        script.extend(ddl.slot(&slots[target], &records));
        script.extend([merge.compact(&sources, &slots[target]), write(&mark, self.next_mark)]);
        slots[target].clone()
    }
}
