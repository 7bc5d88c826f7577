//! Reads the definitions of the tables that are new to the filter.

use std::collections::BTreeSet;

use cdc_core::{ErrorKind, Result};

use super::{Tracker, captures, filter_of};
use crate::{
    cursor::{Cursor, FilePosition},
    schema::{TableName, catalog::Entry, load, lookahead::Lookahead},
};

impl Tracker<'_> {
    /// Returns whether each definition is known to hold at the cursor.
    pub(crate) async fn admit_tables(
        &mut self,
        visible: &[TableName],
        cursor: &Cursor,
    ) -> Result<bool> {
        for pattern in self.filter.included() {
            if !visible.iter().any(|name| pattern.matches(&name.database, &name.table)) {
                tracing::warn!("{pattern} matches no table that this account can see");
            }
        }
        if self.catalog.patterns == self.selection.patterns {
            return Ok(true);
        }
        let (old, new) = (
            filter_of(&self.catalog.patterns, self.catalog.patterns_ignore_case)?,
            self.filter.clone(),
        );
        let is_new = |name: &TableName| captures(&new, name) && !captures(&old, name);
        let databases = load::databases(self.line.open().await?, &self.settings).await?;
        let found = self.load(visible, is_new).await?;

        let mut later = Lookahead::default();
        later.read(cursor.start(), &mut self.line, &self.settings, &mut self.encodings).await?;
        for (name, charset) in databases {
            let charset = charset.filter(|_| !later.altered_databases.contains(&name));
            self.catalog.databases.entry(name).or_insert(charset);
        }
        let mut doubtful: BTreeSet<_> = later.redefined().cloned().collect();
        for (name, entry) in found {
            match later.is_unchanged(&name, &FilePosition::default()) {
                true => self.catalog.insert(name, entry),
                false => drop(doubtful.insert(name)),
            }
        }
        doubtful.retain(is_new);
        for name in &doubtful {
            let mut entry = self.catalog.get(name).cloned().unwrap_or(Entry::Unknown(None));
            if let Entry::Known(followed) = &mut entry {
                followed.forget_lineage();
            }
            self.catalog.insert(name.clone(), entry);
        }
        self.catalog.patterns.clone_from(&self.selection.patterns);
        self.catalog.patterns_ignore_case = self.settings.lowercases_names();
        self.catalog.has_changed = true;
        Ok(doubtful.is_empty())
    }

    /// Also the shadow tables beside them, in case an online schema change is under way.
    async fn load(
        &mut self,
        visible: &[TableName],
        is_new: impl Fn(&TableName) -> bool,
    ) -> Result<Vec<(TableName, Entry)>> {
        let databases: BTreeSet<_> =
            visible.iter().filter(|it| is_new(it)).map(|it| &it.database).collect();
        let mut found = Vec::new();
        for name in visible {
            let is_shadow = name.table.starts_with('_')
                && databases.contains(&name.database)
                && self.catalog.get(name).is_none();
            if is_new(name) || is_shadow {
                match self.loader().entry(name).await {
                    Err(error) if !is_new(name) && error.kind() == ErrorKind::Fatal => {}
                    entry => found.extend(entry?.map(|entry| (name.clone(), entry))),
                }
            }
        }
        Ok(found)
    }
}
