//! Keeps the foreign keys of the captured tables and of their ancestors in step with the log.
//!
//! What the log's DDL does not give is read from the server, and holds at the reader's place only if
//! no statement has changed it since. Otherwise it is a guess until the reader has passed the last
//! such statement. A cascade may be missed meanwhile, so each table that it could have reached then
//! gets an inexact one.

use std::{collections::BTreeSet, sync::Arc};

use cdc_core::{ErrorKind, Result, TableSchema, model::ForeignKeyAction};

use super::{Revision, Tracker, captures};
use crate::{
    binlog::Start,
    client::{Row, code, error_code, literal},
    cursor::{Cursor, FilePosition},
    schema::{
        ForeignKey, TableName,
        catalog::Entry,
        changes::schema_of,
        ddl_effect::DdlEffect,
        foreign_keys::{Certainty, ForeignKeys, TableKeys},
        load::is_select_denied,
    },
    sql::{Parser, StatementEffect},
};

type Names = BTreeSet<TableName>;

/// The foreign keys after a statement.
pub(super) struct NewKeys {
    keys: ForeignKeys,
    /// Ancestors that are not captured. Their definitions say where a row has the referenced values.
    definitions: Vec<(TableName, Entry)>,
}

/// The tables that there are after a statement.
struct Tables {
    captured: Names,
    defined: Names,
}

impl Tracker<'_> {
    /// At the start: reads those that are not stored, or that the account could not see.
    pub(crate) async fn load_foreign_keys(&mut self, cursor: &Cursor) -> Result<()> {
        let mut keys = self.catalog.foreign_keys.clone();
        let doubted = keys.in_doubt();
        let hidden = keys.tables.values_mut().filter(|it| it.certainty == Certainty::Hidden);
        hidden.for_each(|table| table.certainty = Certainty::Unsure);
        let (tables, at) = (self.tables_after(&Revision::default()), FilePosition::default());
        let new = self.completed(keys, doubted, &tables, cursor.start(), &at).await?;
        self.lookahead = Default::default();
        self.apply(Revision { foreign_keys: new, ..Revision::default() });
        Ok(())
    }

    /// Adds to a revision what becomes of the keys. `at` is its end.
    pub(super) async fn revise_foreign_keys(
        &mut self,
        revision: &mut Revision,
        effect: &StatementEffect,
        at: &FilePosition,
    ) -> Result<()> {
        let mut keys = self.catalog.foreign_keys.clone();
        let mut doubted = keys.in_doubt();
        let effects = &revision.ddl_effects;
        let moved = effects.iter().filter(|it| it.from.iter().any(|it| doubted.contains(it)));
        let moved: Vec<_> = moved.filter_map(|it| it.to().cloned()).collect();
        doubted.retain(|name| effects.iter().all(|it| it.to() != Some(name)));
        doubted.extend(moved);

        keys.follow(effect, revision.changes_tables(), &self.settings);
        let stays = |it: &DdlEffect| {
            let before = it.from.as_ref().and_then(|name| self.catalog.get(name)?.known());
            it.from.as_ref() == it.to() && before.and(it.entry.known()).is_some()
        };
        // Most DDL alters only columns, and should not cost a look at every table.
        let is_in_place = revision.changes_tables() && effects.iter().all(stays);
        if is_in_place && doubted.is_empty() && keys == self.catalog.foreign_keys {
            return Ok(());
        }
        let tables = self.tables_after(revision);
        revision.foreign_keys = self.completed(keys, doubted, &tables, Start::At(at), at).await?;
        Ok(())
    }

    pub(super) fn apply_foreign_keys(&mut self, NewKeys { keys, definitions }: NewKeys) {
        (self.catalog.foreign_keys, self.catalog.has_changed) = (keys, true);
        definitions.into_iter().for_each(|(name, entry)| self.catalog.insert(name, entry));
    }

    pub(crate) fn has_missed_cascades(&self) -> bool {
        !self.catalog.foreign_keys.missed.is_empty()
    }

    /// The tables that must get an inexact cascade now.
    pub(crate) fn take_missed_cascades(&mut self) -> Result<Vec<Arc<TableSchema>>> {
        self.catalog.has_changed = true;
        let missed = std::mem::take(&mut self.catalog.foreign_keys.missed);
        let missed = missed.iter().filter(|name| captures(&self.filter, name));
        missed.filter_map(|name| Some(schema_of(name, self.catalog.get(name)?.latest()))).collect()
    }

    fn tables_after(&self, Revision { ddl_effects, .. }: &Revision) -> Tables {
        let gone: BTreeSet<_> = ddl_effects.iter().flat_map(|it| &it.from).collect();
        let kept = self.catalog.names().filter(|name| !gone.contains(name));
        let kept = kept.filter_map(|name| self.catalog.get(&name).map(|entry| (name, entry)));
        let made = ddl_effects.iter().filter_map(|it| Some((it.to()?.clone(), &it.entry)));
        let mut tables = Tables { captured: Names::new(), defined: Names::new() };
        for (name, entry) in kept.chain(made).filter(|(_, entry)| **entry != Entry::Sequence) {
            tables.defined.extend(entry.known().map(|_| name.clone()));
            tables.captured.extend(captures(&self.filter, &name).then_some(name));
        }
        tables
    }

    /// Asks the server for what is missing or unsure. `doubted` were in doubt before. It gives
    /// nothing if all is as stored.
    async fn completed(
        &mut self,
        mut keys: ForeignKeys,
        doubted: Names,
        tables: &Tables,
        from: Start<'_>,
        at: &FilePosition,
    ) -> Result<Option<NewKeys>> {
        let (mut visited, mut read, mut definitions) = (Names::new(), Vec::new(), Vec::new());
        loop {
            let wanted = &keys.with_ancestors(tables.captured.clone()) - &visited;
            if wanted.is_empty() {
                break;
            }
            for name in &wanted {
                let old = keys.tables.get(name);
                if old.is_none_or(|old| old.certainty == Certainty::Unsure) {
                    keys.tables.insert(name.clone(), self.read_keys(name, old).await?);
                    read.push(name.clone());
                }
                let is_shown = keys.tables[name].certainty != Certainty::Hidden;
                if is_shown && !tables.defined.contains(name) && !captures(&self.filter, name) {
                    match self.loader().entry(name).await {
                        Err(error) if error.kind() == ErrorKind::Fatal => {}
                        entry => definitions.extend(entry?.map(|entry| (name.clone(), entry))),
                    }
                }
            }
            visited.extend(wanted);
        }
        // The others are read if they come to matter, and nothing is missed until then.
        keys.tables.retain(|name, it| it.certainty != Certainty::Unsure || visited.contains(name));
        if !(read.is_empty() && definitions.is_empty()) {
            self.lookahead
                .read(from, &mut self.client, &self.settings, &mut self.encodings)
                .await?;
        }
        definitions.retain(|(name, _)| self.lookahead.is_unchanged(name, at));
        for name in read {
            let table = keys.tables.get_mut(&name).filter(|it| it.certainty == Certainty::Sure);
            if let Some(table) = table.filter(|it| !self.lookahead.has_keys(&name, &it.keys, at)) {
                table.certainty = Certainty::Unsure;
            }
        }
        let settled = &doubted - &keys.in_doubt();
        keys.missed.extend(&settled & &tables.captured);
        let is_news = keys != self.catalog.foreign_keys || !definitions.is_empty();
        Ok(is_news.then_some(NewKeys { keys, definitions }))
    }

    /// An account with only `SELECT` may not see them in `information_schema`.
    async fn read_keys(&mut self, name: &TableName, old: Option<&TableKeys>) -> Result<TableKeys> {
        let sql = format!("SHOW CREATE TABLE {}", name.quoted());
        let rows = match self.client.connection().await?.query(&sql).await {
            Err(error) if is_select_denied(&error) => return self.hidden_keys(name, old).await,
            Err(error) => match error_code(&error) {
                Some(code::NO_SUCH_TABLE | code::NO_SUCH_DATABASE) => Vec::new(),
                _ => return Err(error.context(name)),
            },
            Ok(rows) => rows,
        };
        let text = rows.first().and_then(|row| row.bytes(1)).unwrap_or_default();
        let text = String::from_utf8_lossy(text);
        let clauses = Parser::new(&text, "", self.settings.dialect(0)).shown_foreign_keys();
        let mut table = TableKeys { may_ignore_keys: true, ..TableKeys::default() };
        table.alter(name, &clauses, &self.settings);
        Ok(TableKeys { certainty: Certainty::Sure, ..table })
    }

    /// With grants on some columns, MySQL still lists the keys, though not all of their columns.
    async fn hidden_keys(
        &mut self,
        name: &TableName,
        old: Option<&TableKeys>,
    ) -> Result<TableKeys> {
        let sql = format!(
            "SELECT constraint_name, unique_constraint_schema, referenced_table_name, delete_rule, \
             update_rule FROM information_schema.referential_constraints \
             WHERE constraint_schema = {} AND table_name = {}",
            literal(&name.database),
            literal(&name.table)
        );
        let rows = self.client.connection().await?.query(&sql).await?;
        let action = |rule: &str| match rule {
            "CASCADE" => Some(ForeignKeyAction::Cascade),
            "SET NULL" => Some(ForeignKeyAction::SetNull),
            _ => None,
        };
        let key = |row: &Row| {
            let [database, table] = [row.text(1)?, row.text(2)?].map(|it| self.settings.folded(it));
            Ok(ForeignKey {
                name: row.text(0)?.into(),
                parent: TableName { database, table },
                on_delete: action(row.text(3)?),
                on_update: action(row.text(4)?),
                ..ForeignKey::default()
            })
        };
        let mut table = old.cloned().unwrap_or_default();
        table.may_have_any_parent =
            rows.is_empty() && (self.settings.is_mariadb() || !captures(&self.filter, name));
        if !table.may_have_any_parent {
            table.keys = rows.iter().map(key).collect::<Result<_>>()?;
        } else {
            self.warnings.announce(
                "mysql_foreign_keys_hidden",
                format_args!(
                    "the account cannot see whether {name} has a foreign key that changes its rows \
                     unlogged, so this pipeline's mirrors are read again after any update or delete on the server; \
                     GRANT REFERENCES ON {} to the account",
                    name.quoted()
                ),
            );
        }
        Ok(TableKeys { certainty: Certainty::Hidden, ..table })
    }
}
