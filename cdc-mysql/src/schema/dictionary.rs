//! Asks the server for what the log leaves out.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use cdc_core::{Error, Result, TableFilter};

use super::{Catalog, TableName, definition::Definition, load};
use crate::{
    binlog::{Dump, Query, Start, TableMap, kind},
    client::{Connection, Options},
    cursor::FilePosition,
    server::{Head, Settings},
    statement::{Effect, Statement},
    values::{Charset, Charsets, Plan},
};

const NOT_FOLLOWED: &str = "changes to a table's columns are not followed. Exclude the table, run \
                            until caught up, and include it again; its changes until then are not \
                            delivered";

pub(crate) struct Dictionary {
    options: Options,
    lowercases_names: bool,
    /// Each collation's character set, and the most bytes that one of its characters takes.
    collations: HashMap<u16, (String, usize)>,
    charsets: Charsets,
    /// How far the log has been read ahead, and where in that stretch each table was last redefined.
    read_until: FilePosition,
    redefined: BTreeMap<TableName, FilePosition>,
    dropped_databases: BTreeMap<String, FilePosition>,
}

impl Dictionary {
    pub(crate) async fn new(
        connection: &mut Connection,
        options: &Options,
        settings: &Settings,
    ) -> Result<Self> {
        let sql = "SELECT id, character_set_name, maxlen FROM information_schema.collations JOIN \
                   information_schema.character_sets USING (character_set_name)";
        let mut collations = HashMap::new();
        for row in connection.query(sql).await? {
            if let (Some(id), Some(longest)) = (row.number(0)?, row.number(2)?) {
                collations.insert(id, (row.text(1)?.into(), longest));
            }
        }
        Ok(Self {
            options: options.clone(),
            lowercases_names: settings.lowercases_names(),
            collations,
            charsets: Charsets::default(),
            read_until: FilePosition::default(),
            redefined: BTreeMap::new(),
            dropped_databases: BTreeMap::new(),
        })
    }

    /// Makes the catalog match the filter, so that a table's rows can be decoded even if it is
    /// altered before they are read.
    pub(crate) async fn fill(
        &mut self,
        connection: &mut Connection,
        catalog: &mut Catalog,
        filter: &TableFilter,
        visible: Vec<TableName>,
        at: &FilePosition,
    ) -> Result<()> {
        let captured = |name: &TableName| filter.matches(&name.database, &name.table);
        for name in catalog.names().filter(|name| !captured(name)).cloned().collect::<Vec<_>>() {
            catalog.remove(&name);
        }

        for pattern in filter.included() {
            if !visible.iter().any(|name| pattern.matches(&name.database, &name.table)) {
                tracing::warn!("{pattern} matches no table that this account can see");
            }
        }
        // With no file yet there is nowhere to read ahead from. The tables are found by their rows.
        if !at.file.is_empty() {
            let missing: Vec<_> = visible
                .into_iter()
                .filter(|name| captured(name) && catalog.get(name).is_none())
                .collect();
            for (name, definition) in self.definitions_at(connection, missing, at).await? {
                catalog.insert(name, definition);
            }
        }
        Ok(())
    }

    /// The plan for the rows that follow a table map, which ends `at`.
    pub(crate) async fn plan(
        &mut self,
        catalog: &mut Catalog,
        map: &TableMap<'_>,
        at: &FilePosition,
    ) -> Result<Plan> {
        let (name, logged) = (&map.name, map.columns().map_err(|error| error.context(&map.name))?);
        let stop = |why: &str| {
            Error::fatal(format!("cannot decode {name} at {at}: {why}")).with_hint(NOT_FOLLOWED)
        };
        let check = |dictionary: &Self, definition: &Definition| {
            let charset_of = |id| dictionary.collations.get(&id).map(|(charset, _)| &**charset);
            definition
                .difference(&logged, charset_of)?
                .map_or(Ok(()), |difference| Err(stop(&difference)))
        };

        let stored = catalog.get(name).cloned();
        stored.iter().try_for_each(|stored| check(self, stored))?;
        let definition = match stored {
            Some(stored) if !stored.in_doubt => stored,
            stored => {
                let mut connection = Connection::open(&self.options).await?;
                let found =
                    self.definitions_at(&mut connection, vec![name.clone()], at).await?.pop();
                connection.close().await;
                let (_, current) = found.ok_or_else(|| {
                    stop("it has been redefined or dropped since, so its schema here is unknown")
                })?;
                check(self, &current)?;
                if stored.is_some_and(|stored| !stored.has_same_names_and_key(&current)) {
                    return Err(stop("its column names or its key differ from the stored schema"));
                }
                catalog.insert(name.clone(), current.clone());
                current
            }
        };

        let mut columns = Vec::new();
        for column in &definition.columns {
            let charset = match &column.charset {
                Some(name) => Some(self.charset(name).await?),
                None => None,
            };
            columns.push((column.storage()?, charset, column.labels.clone()));
        }
        Ok(Plan::new(definition.schema(name)?, columns))
    }

    pub(crate) async fn statement(&mut self, query: &Query<'_>) -> Result<Statement> {
        let (sql_mode, collation) = query.session()?;
        let name = collation.and_then(|id| self.collations.get(&id)).map(|(name, _)| name.clone());
        let charset = match name.filter(|name| name != "binary" && !query.text.is_ascii()) {
            Some(name) => self.charset(&name).await?,
            None => Arc::new(Charset::Utf8),
        };
        // A binary literal need not be text, and only the names matter.
        let mut replaced = String::new();
        let text = charset.decode(query.text, &mut replaced).map(String::from).unwrap_or(replaced);
        Ok(Statement::parse(
            text,
            &String::from_utf8_lossy(query.database),
            sql_mode,
            self.lowercases_names,
        ))
    }

    /// The definitions of those tables that nothing has redefined since `at`.
    async fn definitions_at(
        &mut self,
        connection: &mut Connection,
        names: Vec<TableName>,
        at: &FilePosition,
    ) -> Result<Vec<(TableName, Definition)>> {
        let mut found = Vec::new();
        for name in names {
            found.extend(
                load::definition(connection, &name).await?.map(|definition| (name, definition)),
            );
        }
        if !found.is_empty() {
            self.read_ahead(at, Head::read(connection).await?.at).await?;
        }
        found.retain(|(name, _)| {
            self.redefined.get(name).max(self.dropped_databases.get(&name.database)) <= Some(at)
        });
        Ok(found)
    }

    async fn read_ahead(&mut self, from: &FilePosition, head: FilePosition) -> Result<()> {
        self.redefined.retain(|_, at| *at > *from);
        let mut at = from.max(&self.read_until).clone();
        if at < head {
            let mut dump = Dump::open(&self.options, Start::At(&at), None).await?;
            while at < head {
                let event = dump.next().await?;
                at.clone_from(event.end);
                let query =
                    (event.kind == kind::QUERY).then(|| Query::parse(&event)).transpose()?;
                let Some(query) = query.filter(|query| query.text != b"BEGIN") else { continue };
                match self.statement(&query).await?.effect {
                    Effect::Redefine(names) | Effect::Drop(names) => {
                        self.redefined.extend(names.into_iter().map(|name| (name, at.clone())))
                    }
                    Effect::DropDatabase(name) => {
                        drop(self.dropped_databases.insert(name, at.clone()))
                    }
                    _ => {}
                }
            }
        }
        self.read_until = at;
        Ok(())
    }

    async fn charset(&mut self, name: &str) -> Result<Arc<Charset>> {
        if let Some(charset) = self.charsets.get(name) {
            return Ok(charset);
        }
        let longest = self
            .collations
            .values()
            .find(|(charset, _)| charset == name)
            .map(|(_, longest)| *longest);
        let longest = longest
            .ok_or_else(|| Error::fatal(format!("the server has no character set {name}")))?;
        let mut connection = Connection::open(&self.options).await?;
        let charset = self.charsets.load(&mut connection, name, longest).await?;
        connection.close().await;
        Ok(charset)
    }
}
