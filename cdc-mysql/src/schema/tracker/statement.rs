//! What a logged statement means for the catalog and for the stream.

use std::sync::Arc;

use cdc_core::{Error, ErrorKind, Result, TableSchema};

use super::{Notice, Revision, Tracker, WAY_FORWARD, captures, write::WrittenTables};
use crate::{
    binlog::{Query, SessionVariables},
    cursor::FilePosition,
    decoder::SKIP_IT,
    schema::{
        TableName,
        catalog::Entry,
        changes::schema_of,
        ddl_effect::{DdlAnalyzer, DdlEffect},
        evaluate::LiteralContext,
        logged_statement::{self, LoggedStatement},
        shadow::is_shadow,
    },
    sql::{StatementEffect, Unreadable, Write},
};

const SHOW_CODE: &str = "GRANT SELECT, TRIGGER, SHOW VIEW ON *.* to the account";

fn hidden_code(name: &TableName) -> Error {
    Error::fatal(format!(
        "a session whose binlog_format is not ROW logged a write as a statement, and triggers or \
         functions that the account cannot see may have changed {name}"
    ))
    .with_hint(format!(
        "{SHOW_CODE}; or turn snapshots on, and the table is read again unless the write is in an \
         XA transaction"
    ))
}

impl Tracker<'_> {
    /// `at` is the statement's end. An unlogged write is an error unless `can_be_read_again`.
    pub(crate) async fn revision(
        &mut self,
        query: &Query<'_>,
        is_in_transaction: bool,
        can_be_read_again: bool,
        at: &FilePosition,
    ) -> Result<Revision> {
        let LoggedStatement { text, session, mut effect } = logged_statement::read(
            query,
            is_in_transaction,
            &self.settings,
            &mut self.encodings,
            &mut self.client,
        )
        .await?;
        let (mut stale, mut is_filled) = (Vec::new(), false);
        if let StatementEffect::Write(write) = &effect {
            stale = self.unlogged_write(write, &session, can_be_read_again, at).await?;
            if let (true, [target]) = (write.creates, &write.targets[..]) {
                let creation = Err(Unreadable("the log has its SELECT and not its columns".into()));
                effect = StatementEffect::Create {
                    name: target.table.clone(),
                    if_missing: true,
                    creation,
                };
                is_filled = true;
            }
        }
        let ddl_effects = DdlAnalyzer {
            catalog: &self.catalog,
            is_captured: &|name| captures(&self.filter, name),
            has_implicit_timestamps: !self.settings.has_explicit_timestamps(&session),
            settings: &self.settings,
            encodings: &self.encodings,
        };
        let mut ddl_effects = ddl_effects.of(&effect);
        for ddl_effect in &mut ddl_effects {
            ddl_effect.has_unlogged_rows |= is_filled;
            self.evaluate(ddl_effect, &session).await?;
            self.resolve_unknown_definition(ddl_effect, at).await?;
        }
        let changes = self.changes(
            &mut ddl_effects,
            self.settings.dialect(session.sql_mode).is_strict(),
            at,
        )?;
        let mut notices: Vec<_> = changes
            .into_iter()
            .map(|change| Notice::Schema(change.with_statement(&text)))
            .collect();
        if notices.is_empty() {
            notices.extend(self.other_notice(&effect, text)?);
        }
        if !can_be_read_again {
            stale.extend(self.seeded(&ddl_effects)?);
        }
        let created = match &effect {
            StatementEffect::Create { name, if_missing, .. }
                if !(captures(&self.filter, name)
                    || *if_missing && self.catalog.get(name).is_some()) =>
            {
                Some(name.clone())
            }
            _ => None,
        };
        let redefined = effect.redefined().into_iter().cloned().collect();
        let mut revision =
            Revision { notices, ddl_effects, redefined, created, stale, ..Revision::default() };
        if effect.is_about_tables() {
            self.revise_foreign_keys(&mut revision, &effect, at).await?;
        }
        Ok(Revision { database: self.database_after(effect, &session), ..revision })
    }

    /// The tables that were filled outside the filter, and now enter it. Even with snapshots off
    /// their rows must be read, unless they are a tool's copy of the table that they replace.
    fn seeded(&self, ddl_effects: &[DdlEffect]) -> Result<Vec<Arc<TableSchema>>> {
        let seeded = ddl_effects.iter().filter_map(|ddl_effect| {
            let from =
                ddl_effect.from.as_ref().filter(|name| self.catalog.created.contains(name))?;
            let to = ddl_effect.to().filter(|name| captures(&self.filter, name))?;
            let is_copy = is_shadow(&from.table) && self.catalog.get(to).is_some();
            (!is_copy && !captures(&self.filter, from)).then_some((to, ddl_effect.entry.known()?))
        });
        seeded.map(|(name, definition)| definition.schema(name)).collect()
    }

    /// For a statement outside the stream, which leaves the catalog as it is.
    pub(crate) async fn redefined_by(&mut self, query: &Query<'_>) -> Result<Vec<TableName>> {
        let read = logged_statement::read(
            query,
            false,
            &self.settings,
            &mut self.encodings,
            &mut self.client,
        );
        Ok(read.await?.effect.redefined().into_iter().cloned().collect())
    }

    async fn evaluate(
        &mut self,
        ddl_effect: &mut DdlEffect,
        session: &SessionVariables,
    ) -> Result<()> {
        let Entry::Known(definition) = &mut ddl_effect.entry else { return Ok(()) };
        let [client, connection] = [session.client_collation, session.connection_collation]
            .map(|collation| self.encodings.text_charset(collation).to_string());
        let locale = LiteralContext {
            client_charset: &client,
            connection_charset: &connection,
            time_zone: session.time_zone.as_deref().unwrap_or("SYSTEM"),
        };
        let problem = match locale.evaluate(definition, &mut self.client, &mut self.encodings).await
        {
            Ok(true) => return Ok(()),
            Ok(false) => "one of its labels is not text".into(),
            Err(error) if error.kind() == ErrorKind::Fatal => error.to_string(),
            Err(error) => return Err(error),
        };
        ddl_effect.fail(Unreadable(problem), &self.catalog);
        Ok(())
    }

    /// Asks the server about a captured table whose definition the statement does not give.
    async fn resolve_unknown_definition(
        &mut self,
        ddl_effect: &mut DdlEffect,
        at: &FilePosition,
    ) -> Result<()> {
        let name = ddl_effect.to().filter(|name| captures(&self.filter, name)).cloned();
        let (Some(name), Entry::Unknown(_)) = (name, &ddl_effect.entry) else { return Ok(()) };
        let mut found = self.look_up(&name, at).await?;
        if let (None, Some(like)) = (&found, &ddl_effect.like) {
            found = match self.look_up(like, at).await {
                Err(error) if error.kind() == ErrorKind::Fatal => None,
                found => found?,
            };
        }
        if let Some(problem) = &ddl_effect.problem {
            let problem = format!("cannot follow a statement on {name}: {problem}");
            if found.is_none() && !self.settings.has_full_metadata() {
                return Err(Error::fatal(format!(
                    "{problem}; and the table has changed again since"
                ))
                .with_hint(WAY_FORWARD));
            }
            self.warnings.announce("mysql_ddl_unreadable", problem);
        }
        if let Some(mut entry) = found {
            if let (Entry::Known(now), Some(last)) = (&mut entry, ddl_effect.entry.latest()) {
                now.infer_renames(last);
            }
            (ddl_effect.entry, ddl_effect.removed_rows) = (entry, None);
            ddl_effect.has_unlogged_rows |= ddl_effect.from.is_some();
        }
        Ok(())
    }

    /// For a statement that changes no delivered schema.
    fn other_notice(&self, effect: &StatementEffect, text: String) -> Result<Option<Notice>> {
        let is_captured = |name: &&TableName| captures(&self.filter, name);
        let subject = match effect {
            StatementEffect::Truncate(name) if is_captured(&name) => {
                let schema = schema_of(name, self.catalog.get(name).and_then(Entry::latest))?;
                return Ok(Some(Notice::Truncate(schema)));
            }
            StatementEffect::Account => self.selection.account_statements.then(TableName::default),
            _ if !self.selection.ddl => None,
            StatementEffect::Create { name, .. }
            | StatementEffect::Alter { name, .. }
            | StatementEffect::Define(name) => Some(name).filter(is_captured).cloned(),
            StatementEffect::Drop(_) | StatementEffect::Rename(_) => {
                effect.redefined().into_iter().find(is_captured).cloned()
            }
            StatementEffect::CreateDatabase { name, .. }
            | StatementEffect::AlterDatabase { name, .. }
            | StatementEffect::DropDatabase(name) => {
                let database = TableName { database: name.clone(), table: String::new() };
                let has_tables = self.catalog.names_in(name).any(|name| is_captured(&&name));
                (has_tables || is_captured(&&database)).then_some(database)
            }
            StatementEffect::Truncate(_) | StatementEffect::Write(_) | StatementEffect::Nothing => {
                None
            }
        };
        subject.map(|name| Ok(Notice::Statement(schema_of(&name, None)?, text))).transpose()
    }

    /// Returns the tables to read again.
    async fn unlogged_write(
        &mut self,
        write: &Write,
        session: &SessionVariables,
        can_be_read_again: bool,
        at: &FilePosition,
    ) -> Result<Vec<Arc<TableSchema>>> {
        let WrittenTables { named, presumed } = self.written_by(write, session).await?;
        if !can_be_read_again {
            let created = write.targets.iter().map(|it| &it.table);
            let created = created.filter(|it| write.creates && captures(&self.filter, it));
            let Some(name) = named.iter().chain(created).next() else {
                let name = presumed.first().filter(|_| !self.selection.is_observer);
                return name.map_or(Ok(Vec::new()), |name| Err(hidden_code(name)));
            };
            return Err(Error::fatal(format!(
                "a session whose binlog_format is not ROW logged a write that names {name} as a \
                 statement"
            ))
            .with_hint(format!(
                "with snapshots on, the table is read again unless the write is in an XA \
                 transaction; or {SKIP_IT}"
            )));
        }
        let mut stale = Vec::new();
        for name in named.union(&presumed) {
            let Some(definition) = self.catalog.get(name).and_then(Entry::latest) else { continue };
            let (cause, or_grant) = match named.contains(name) {
                true => ("a write to it", String::new()),
                false => (
                    "the account cannot see the triggers and functions of a write that",
                    format!(", or {SHOW_CODE}"),
                ),
            };
            self.warnings.raise(
                "mysql_statement_write",
                format_args!(
                    "reading {name} again: {cause} was logged as a statement at {at}; set that \
                     session's binlog_format to ROW{or_grant}"
                ),
            );
            stale.push(definition.schema(name)?);
        }
        Ok(stale)
    }

    fn database_after(
        &self,
        effect: StatementEffect,
        session: &SessionVariables,
    ) -> Option<(String, Option<Option<String>>)> {
        let or_servers = |charset: Option<String>| {
            let servers =
                || self.encodings.of_collation(session.server_collation?).map(String::from);
            Some(charset.filter(|name| name != "default").or_else(servers))
        };
        match effect {
            StatementEffect::CreateDatabase { name, if_missing: true, .. }
                if self.catalog.databases.contains_key(&name) =>
            {
                None
            }
            StatementEffect::CreateDatabase { name, charset, .. }
            | StatementEffect::AlterDatabase { name, charset: charset @ Some(_) } => {
                Some((name, or_servers(charset)))
            }
            StatementEffect::DropDatabase(name) => Some((name, None)),
            _ => None,
        }
    }
}
