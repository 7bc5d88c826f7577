//! Keeps the catalog in step with the log, and asks the server for what the log leaves out.

mod cascades;
mod drift;
mod foreign_keys;
mod start;
mod statement;
mod table_map;
mod write;

use std::sync::Arc;

use cdc_core::{Result, SchemaChange, TableFilter, TableSchema, Warnings};

pub(crate) use self::drift::Prefetch;
use self::{drift::SuspectedDrift, foreign_keys::NewKeys};
use super::{
    Catalog, Partitions, Patterns, TableName, catalog::Entry, changes::SchemaChanges,
    ddl_effect::DdlEffect, filter_of, load::Loader, lookahead::Lookahead, steps::Comparison,
};
use crate::{
    binlog::Start, client::QueryClient, cursor::FilePosition, server::Settings, values::Encodings,
};

const WAY_FORWARD: &str = "Exclude the table, run until caught up, and include it again, which \
    re-snapshots it. With binlog_row_metadata=FULL, later rows never need this";

/// What the user wants delivered.
pub(crate) struct Selection {
    pub(crate) patterns: Patterns,
    pub(crate) ddl: bool,
    pub(crate) account_statements: bool,
    /// It only watches. The pipeline's owner is the one that reads tables again.
    pub(crate) is_observer: bool,
    pub(crate) has_mirror: bool,
}

pub(crate) struct Tracker<'a> {
    pub(crate) catalog: Catalog,

    pub(crate) client: QueryClient,
    pub(crate) settings: Settings,
    pub(crate) filter: TableFilter,
    pub(crate) selection: &'a Selection,
    warnings: &'a Warnings,
    encodings: Encodings,
    lookahead: Lookahead,
    suspects: Option<SuspectedDrift>,
    /// Or it has yet to look.
    pub(crate) has_unknown_partitions: bool,
    pub(crate) prefetch: Prefetch,
}

/// An event other than a row change.
pub(crate) enum Notice {
    Schema(SchemaChange),
    Truncate(Arc<TableSchema>),
    /// A foreign key that was not known may have changed its rows.
    MissedCascade(Arc<TableSchema>),
    Statement(Arc<TableSchema>, String),
}

/// A change to the catalog, which must wait until what precedes it has been sent.
#[derive(Default)]
pub(crate) struct Revision {
    notices: Vec<Notice>,
    ddl_effects: Vec<DdlEffect>,
    /// The names that may stand for other tables or columns afterwards.
    pub(crate) redefined: Vec<TableName>,
    /// A table that it creates outside the filter.
    created: Option<TableName>,
    /// The tables to read, since the stream lacks rows that have been written to them.
    pub(crate) stale: Vec<Arc<TableSchema>>,
    foreign_keys: Option<NewKeys>,
    /// A database, and its default character set unless it is dropped.
    database: Option<(String, Option<Option<String>>)>,
}

impl Notice {
    pub(crate) fn table(&self) -> &TableSchema {
        match self {
            Self::Schema(change) => change.table(),
            Self::Truncate(table) | Self::MissedCascade(table) | Self::Statement(table, _) => table,
        }
    }
}

impl Revision {
    pub(crate) fn has_schema_change(&self) -> bool {
        self.notices.iter().any(|notice| matches!(notice, Notice::Schema(_)))
    }

    pub(crate) fn changes_tables(&self) -> bool {
        !self.ddl_effects.is_empty()
    }

    pub(crate) fn changes_foreign_keys(&self) -> bool {
        self.foreign_keys.is_some()
    }
}

fn captures(filter: &TableFilter, name: &TableName) -> bool {
    filter.matches(&name.database, &name.table)
}

impl<'a> Tracker<'a> {
    pub(crate) async fn new(
        mut client: QueryClient,
        settings: Settings,
        selection: &'a Selection,
        warnings: &'a Warnings,
    ) -> Result<Self> {
        let filter = filter_of(&selection.patterns, settings.lowercases_names())?;
        let encodings = Encodings::read(client.connection().await?, &settings).await?;
        Ok(Self {
            catalog: Catalog::default(),
            client,
            settings,
            filter,
            selection,
            warnings,
            encodings,
            lookahead: Lookahead::default(),
            suspects: None,
            has_unknown_partitions: true,
            prefetch: Prefetch::default(),
        })
    }

    /// Returns the events to deliver.
    pub(crate) fn apply(&mut self, revision: Revision) -> Vec<Notice> {
        let Revision { notices, ddl_effects, created, foreign_keys, database, .. } = revision;
        if let Some(suspects) = &mut self.suspects {
            for name in ddl_effects
                .iter()
                .flat_map(|ddl_effect| ddl_effect.from.iter().chain(ddl_effect.to()))
            {
                suspects.tables.remove(name);
                self.has_unknown_partitions |= suspects.partitions.remove(name).is_some();
            }
        }
        let count = self.catalog.created.len();
        let moved = ddl_effects
            .iter()
            .filter(|it| it.from.iter().any(|it| self.catalog.created.remove(it)));
        let moved = moved.filter_map(DdlEffect::to).filter(|name| !captures(&self.filter, name));
        let created: Vec<_> = moved.cloned().chain(created).collect();
        self.catalog.has_changed |= !created.is_empty() || self.catalog.created.len() != count;
        self.catalog.created.extend(created);
        ddl_effects
            .iter()
            .flat_map(|ddl_effect| &ddl_effect.from)
            .for_each(|name| self.catalog.remove(name));
        for ddl_effect in ddl_effects {
            let Some(name) = ddl_effect.to().cloned() else { continue };
            match (ddl_effect.entry, captures(&self.filter, &name)) {
                (Entry::Known(mut definition), true) => {
                    definition.forget_lineage();
                    self.has_unknown_partitions |= definition.partitions == Partitions::Unknown;
                    self.catalog.insert(name, Entry::Known(definition));
                }
                (Entry::Unknown(_), false) => self.catalog.remove(&name),
                (entry, _) => self.catalog.insert(name, entry),
            }
        }
        if let Some(new) = foreign_keys {
            self.apply_foreign_keys(new);
        }
        if let Some((name, charset)) = database {
            self.catalog.has_changed = true;
            match charset {
                Some(charset) => self.catalog.databases.insert(name, charset),
                None => self.catalog.databases.remove(&name),
            };
        }
        notices
    }

    fn changes(
        &self,
        ddl_effects: &mut [DdlEffect],
        is_strict: bool,
        at: &FilePosition,
    ) -> Result<Vec<SchemaChange>> {
        let changes = SchemaChanges {
            catalog: &self.catalog,
            is_captured: &|name| captures(&self.filter, name),
            comparison: Comparison { is_strict, encodings: &self.encodings },
        };
        let changes = changes.of(ddl_effects)?;
        for table in
            changes.iter().filter(|it| it.has_unlogged_rows()).filter_map(SchemaChange::after)
        {
            self.warnings.announce(
                "mysql_rows_rewritten",
                format_args!(
                    "{} may have changed at {at} in ways that are not in the log",
                    table.full_name()
                ),
            );
        }
        Ok(changes)
    }

    fn loader(&mut self) -> Loader<'_> {
        Loader {
            client: &mut self.client,
            settings: &self.settings,
            encodings: &mut self.encodings,
        }
    }

    /// The server's definition, if no statement has changed it since `at`.
    async fn look_up(&mut self, name: &TableName, at: &FilePosition) -> Result<Option<Entry>> {
        if !self.lookahead.is_unchanged(name, at) {
            return Ok(None);
        }
        let Some(entry) = self.loader().entry(name).await? else { return Ok(None) };
        self.lookahead
            .read(Start::At(at), &mut self.client, &self.settings, &mut self.encodings)
            .await?;
        Ok(self.lookahead.is_unchanged(name, at).then_some(entry))
    }
}
