//! Reads the definitions of the tables that are new to the filter.

use std::collections::BTreeSet;

use cdc_core::Result;

use super::{Tracker, captures, filter_of};
use crate::{
    cursor::{Cursor, FilePosition},
    schema::{TableName, catalog::Entry, load, lookahead::Lookahead, shadow::is_shadow},
};

impl Tracker<'_> {
    /// Returns whether each definition is known to hold at the cursor.
    pub(crate) async fn load_new_tables(
        &mut self,
        visible: &[TableName],
        cursor: &Cursor,
    ) -> Result<bool> {
        for pattern in self.filter.included() {
            if !visible.iter().any(|name| pattern.matches(&name.database, &name.table)) {
                tracing::warn!("{pattern} matches no table that this account can see");
            }
        }
        for name in visible.iter().filter(|it| is_shadow(&it.table) && !captures(&self.filter, it))
        {
            if self.filter.included().iter().any(|it| it.matches(&name.database, &name.table)) {
                tracing::info!(
                    "{name} is left out, since online schema change tools use such names; to \
                     capture it, list it by its full name"
                );
            }
        }
        self.load_granted_columns(visible, cursor).await?;
        if self.catalog.patterns == self.selection.patterns {
            return Ok(true);
        }
        let (old, new) = (
            filter_of(&self.catalog.patterns, self.catalog.patterns_ignore_case)?,
            self.filter.clone(),
        );
        let is_new = |name: &TableName| captures(&new, name) && !captures(&old, name);
        let databases = load::databases(self.client.connection().await?, &self.settings).await?;
        let found = self.load(visible, is_new).await?;

        let mut later = Lookahead::default();
        later.read(cursor.start(), &mut self.client, &self.settings, &mut self.encodings).await?;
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

    /// Replaces the placeholders of columns that have been granted since their table was read.
    async fn load_granted_columns(&mut self, visible: &[TableName], cursor: &Cursor) -> Result<()> {
        let mut granted = Vec::new();
        for name in visible {
            let stored = self.catalog.get(name).and_then(Entry::known);
            let stored = stored.filter(|it| it.has_placeholders() && captures(&self.filter, name));
            let Some(stored) = stored.cloned() else { continue };
            let Some(Entry::Known(now)) = self.loader().entry(name).await? else { continue };
            if now
                .columns
                .iter()
                .any(|it| !it.is_placeholder && stored.position(&it.name).is_none())
            {
                granted.push((name, now));
            }
        }
        if granted.is_empty() {
            return Ok(());
        }
        let mut later = Lookahead::default();
        later.read(cursor.start(), &mut self.client, &self.settings, &mut self.encodings).await?;
        for (name, definition) in granted {
            if later.is_unchanged(name, &FilePosition::default()) {
                self.catalog.insert(name.clone(), Entry::Known(definition));
            }
        }
        Ok(())
    }

    /// Also the shadow tables beside them, in case an online schema change is under way.
    async fn load(
        &mut self,
        visible: &[TableName],
        is_new: impl Fn(&TableName) -> bool,
    ) -> Result<Vec<(TableName, Entry)>> {
        let databases: BTreeSet<_> =
            visible.iter().filter(|it| is_new(it)).map(|it| &it.database).collect();
        let may_be_shadow = |name: &TableName| {
            (name.table.starts_with('_') || is_shadow(&name.table))
                && databases.contains(&name.database)
                && self.catalog.get(name).is_none()
        };
        let mut names: Vec<_> =
            visible.iter().filter(|it| is_new(it) || may_be_shadow(it)).cloned().collect();
        names.sort();
        let mut found = Vec::new();
        for (entry, name) in self.loader().entries(&names).await?.into_iter().zip(names) {
            if entry.is_ok() || is_new(&name) {
                found.extend(entry?.map(|entry| (name, entry)));
            }
        }
        Ok(found)
    }
}
