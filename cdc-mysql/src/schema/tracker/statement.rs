//! What a logged statement means for the catalog and for the stream.

use std::sync::Arc;

use cdc_core::{Error, ErrorKind, Result, TableSchema};

use super::{Notice, Revision, Tracker, WAY_FORWARD, captures, write::Written};
use crate::{
    binlog::{Query, Session},
    cursor::FilePosition,
    decoder::SKIP_IT,
    schema::{
        TableName,
        catalog::Entry,
        changes::schema_of,
        evaluate::Locale,
        fate::{Fate, Fates},
        reading::{self, Statement},
        shadow::is_shadow,
    },
    sql::{Effect, Unreadable, Write},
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
    /// The statement ends `at`. Unless its tables `can_be_read_again`, an unlogged write is an error.
    pub(crate) async fn revision(
        &mut self,
        query: &Query<'_>,
        is_in_transaction: bool,
        can_be_read_again: bool,
        at: &FilePosition,
    ) -> Result<Revision> {
        let Statement { text, session, mut effect } = reading::read(
            query,
            is_in_transaction,
            &self.settings,
            &mut self.encodings,
            &mut self.line,
        )
        .await?;
        let (mut stale, mut is_filled) = (Vec::new(), false);
        if let Effect::Write(write) = &effect {
            stale = self.unlogged_write(write, &session, can_be_read_again, at).await?;
            if let (true, [target]) = (write.creates, &write.targets[..]) {
                let creation = Err(Unreadable("the log has its SELECT and not its columns".into()));
                effect = Effect::Create { name: target.table.clone(), if_missing: true, creation };
                is_filled = true;
            }
        }
        let fates = Fates {
            catalog: &self.catalog,
            is_captured: &|name| captures(&self.filter, name),
            has_implicit_timestamps: !self.settings.has_explicit_timestamps(&session),
            settings: &self.settings,
            encodings: &self.encodings,
        };
        let mut fates = fates.of(&effect);
        for fate in &mut fates {
            fate.has_unlogged_rows |= is_filled;
            self.evaluate(fate, &session).await?;
            self.clear_doubt(fate, at).await?;
        }
        let changes =
            self.changes(&mut fates, self.settings.dialect(session.sql_mode).is_strict(), at)?;
        let mut notices: Vec<_> = changes
            .into_iter()
            .map(|change| Notice::Schema(change.with_statement(&text)))
            .collect();
        if notices.is_empty() {
            notices.extend(self.other_notice(&effect, text)?);
        }
        if !can_be_read_again {
            stale.extend(self.seeded(&fates)?);
        }
        let created = match &effect {
            Effect::Create { name, if_missing, .. }
                if !(captures(&self.filter, name)
                    || *if_missing && self.catalog.get(name).is_some()) =>
            {
                Some(name.clone())
            }
            _ => None,
        };
        let redefined = effect.redefined().into_iter().cloned().collect();
        Ok(Revision {
            notices,
            fates,
            redefined,
            created,
            stale,
            database: self.database_after(effect, &session),
        })
    }

    /// The tables that were filled outside the filter, and now enter it. Even with snapshots off
    /// their rows are owed, unless they are a tool's copy of the table that they replace.
    fn seeded(&self, fates: &[Fate]) -> Result<Vec<Arc<TableSchema>>> {
        let seeded = fates.iter().filter_map(|fate| {
            let from = fate.from.as_ref().filter(|name| self.catalog.created.contains(name))?;
            let to = fate.to().filter(|name| captures(&self.filter, name))?;
            let is_copy = is_shadow(&from.table) && self.catalog.get(to).is_some();
            (!is_copy && !captures(&self.filter, from)).then_some((to, fate.entry.known()?))
        });
        seeded.map(|(name, definition)| definition.schema(name)).collect()
    }

    /// For a statement outside the stream, which leaves the catalog as it is.
    pub(crate) async fn redefined_by(&mut self, query: &Query<'_>) -> Result<Vec<TableName>> {
        let read = reading::read(query, false, &self.settings, &mut self.encodings, &mut self.line);
        Ok(read.await?.effect.redefined().into_iter().cloned().collect())
    }

    async fn evaluate(&mut self, fate: &mut Fate, session: &Session) -> Result<()> {
        let Entry::Known(definition) = &mut fate.entry else { return Ok(()) };
        let [client, connection] = [session.client_collation, session.connection_collation]
            .map(|collation| self.encodings.text_charset(collation).to_string());
        let locale = Locale {
            client_charset: &client,
            connection_charset: &connection,
            time_zone: session.time_zone.as_deref().unwrap_or("SYSTEM"),
        };
        let problem = match locale.evaluate(definition, &mut self.line, &mut self.encodings).await {
            Ok(true) => return Ok(()),
            Ok(false) => "one of its labels is not text".into(),
            Err(error) if error.kind() == ErrorKind::Fatal => error.to_string(),
            Err(error) => return Err(error),
        };
        fate.fail(Unreadable(problem), &self.catalog);
        Ok(())
    }

    /// Asks the server about a captured table whose definition the statement does not give.
    async fn clear_doubt(&mut self, fate: &mut Fate, at: &FilePosition) -> Result<()> {
        let name = fate.to().filter(|name| captures(&self.filter, name)).cloned();
        let (Some(name), Entry::Unknown(_)) = (name, &fate.entry) else { return Ok(()) };
        let mut found = self.look_up(&name, at).await?;
        if let (None, Some(model)) = (&found, &fate.model) {
            found = match self.look_up(model, at).await {
                Err(error) if error.kind() == ErrorKind::Fatal => None,
                found => found?,
            };
        }
        if let Some(problem) = &fate.problem {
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
            if let (Entry::Known(now), Some(last)) = (&mut entry, fate.entry.latest()) {
                now.infer_renames(last);
            }
            fate.entry = entry;
            fate.has_unlogged_rows |= fate.from.is_some();
        }
        Ok(())
    }

    /// For a statement that changes no delivered schema.
    fn other_notice(&self, effect: &Effect, text: String) -> Result<Option<Notice>> {
        let is_captured = |name: &&TableName| captures(&self.filter, name);
        let subject = match effect {
            Effect::Truncate(name) if is_captured(&name) => {
                let schema = schema_of(name, self.catalog.get(name).and_then(Entry::latest))?;
                return Ok(Some(Notice::Truncate(schema)));
            }
            Effect::Account => self.selection.account_statements.then(TableName::default),
            _ if !self.selection.ddl => None,
            Effect::Create { name, .. } | Effect::Alter { name, .. } | Effect::Define(name) => {
                Some(name).filter(is_captured).cloned()
            }
            Effect::Drop(_) | Effect::Rename(_) => {
                effect.redefined().into_iter().find(is_captured).cloned()
            }
            Effect::CreateDatabase { name, .. }
            | Effect::AlterDatabase { name, .. }
            | Effect::DropDatabase(name) => {
                let database = TableName { database: name.clone(), table: String::new() };
                let has_tables = self.catalog.names_in(name).any(|name| is_captured(&&name));
                (has_tables || is_captured(&&database)).then_some(database)
            }
            Effect::Truncate(_) | Effect::Write(_) | Effect::Nothing => None,
        };
        subject.map(|name| Ok(Notice::Statement(schema_of(&name, None)?, text))).transpose()
    }

    /// Returns the tables to read again.
    async fn unlogged_write(
        &mut self,
        write: &Write,
        session: &Session,
        can_be_read_again: bool,
        at: &FilePosition,
    ) -> Result<Vec<Arc<TableSchema>>> {
        let Written { named, presumed } = self.written_by(write, session).await?;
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
        effect: Effect,
        session: &Session,
    ) -> Option<(String, Option<Option<String>>)> {
        let or_servers = |charset: Option<String>| {
            let servers =
                || self.encodings.of_collation(session.server_collation?).map(String::from);
            Some(charset.filter(|name| name != "default").or_else(servers))
        };
        match effect {
            Effect::CreateDatabase { name, if_missing: true, .. }
                if self.catalog.databases.contains_key(&name) =>
            {
                None
            }
            Effect::CreateDatabase { name, charset, .. }
            | Effect::AlterDatabase { name, charset: charset @ Some(_) } => {
                Some((name, or_servers(charset)))
            }
            Effect::DropDatabase(name) => Some((name, None)),
            _ => None,
        }
    }
}
