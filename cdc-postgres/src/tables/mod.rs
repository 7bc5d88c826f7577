//! Reads existing rows, for snapshots and views.

mod literal;
mod locked_table;
mod queries;
mod rows;
mod select;
mod session;
mod visibility;

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use cdc_core::{
    AdminContext, Error, Position, Result, Row, TableFilter, TableSchema, async_trait,
    source::{Inventory, SchemaCache, SqlSession, TableReader, TableSession},
};

use self::{queries::ViewSession, session::SnapshotSession, visibility::Commits};
use crate::{
    check,
    client::Options,
    cursor::FORMAT,
    names::Names,
    poll::ReadTime,
    schema::{Catalog, CurrentTables},
    server::Server,
    survey::Survey,
    transactions::PgSnapshot,
    values::InvalidText,
};

/// A schema change takes two positions, and the stream waits for the first of them to be saved.
const RECENT_SCHEMAS: usize = 4;

pub(crate) struct Tables {
    options: Options,
    /// The publication that the user named.
    publication: Option<String>,
    state: Mutex<StreamState>,
    catalog: SchemaCache<Catalog>,
    filter: Option<TableFilter>,
    is_observer: bool,
}

/// What the replication stream shares with the table readers.
#[derive(Default)]
struct StreamState {
    /// The server whose log is being followed, and the publications that are read there.
    server: Option<(Server, Vec<String>)>,
    commits: Commits,
    invalid_text: InvalidText,
    polling: ReadTime,
    /// By the id of their text, those of the latest positions, which the pipeline is about to ask for.
    schemas: VecDeque<(String, Vec<Arc<TableSchema>>)>,
}

impl Tables {
    pub(crate) fn new(
        options: Options,
        publication: Option<String>,
        filter: Option<TableFilter>,
        is_observer: bool,
    ) -> Self {
        Self {
            options,
            publication,
            state: Mutex::default(),
            catalog: SchemaCache::default(),
            filter,
            is_observer,
        }
    }

    /// Saves parsing every table's definition at each schema change.
    pub(crate) fn note_schemas(&self, at: &Position, tables: Vec<Arc<TableSchema>>) {
        let recent = &mut self.state().schemas;
        recent.push_front((at.schemas_id().into(), tables));
        recent.truncate(RECENT_SCHEMAS);
    }

    async fn survey(&self, filter: &TableFilter, names: &Names) -> Result<Inventory> {
        let (_, mut connection) = Server::find(&self.options).await?;
        let survey = Survey::read(&mut connection, &names.publications, filter).await?;
        let oids: Vec<_> = survey.captured().map(|tree| tree.root.oid).collect();
        let current = CurrentTables::load(&mut connection, &oids, &names.publications).await?;
        let catalog: HashMap<_, _> = current.tables().collect();
        let mut inventory = Inventory::default();
        for tree in survey.captured() {
            let Some(table) = catalog.get(&tree.root.oid) else { continue };
            let table = table.schema()?;
            if !filter.lists(table.namespace(), table.name()) {
                inventory.hide(&table);
            }
            if let Some(problem) = check::view_problem(tree, names) {
                inventory.distrust(&table, problem);
            }
            for (name, grant) in &tree.root.denied_columns {
                let Some(column) = table.columns().iter().position(|it| it.name() == name) else {
                    continue;
                };
                let denial = Error::fatal(format!(
                    "a snapshot cannot read column {name} of {}",
                    tree.root.sql_name
                ));
                inventory.deny_column(
                    &table,
                    column,
                    denial.with_hint(format!("{grant}; or leave the column out")),
                );
            }
            inventory.add(table, check::old_values(tree));
        }
        Ok(inventory)
    }

    fn state(&self) -> MutexGuard<'_, StreamState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn server(&self) -> Result<(Server, Vec<String>)> {
        self.state().server.clone().ok_or_else(|| Error::fatal("the source is not running"))
    }

    pub(crate) fn read_from(
        &self,
        server: &Server,
        publications: &[String],
        invalid_text: &InvalidText,
    ) {
        *self.state() = StreamState {
            server: Some((server.clone(), publications.into())),
            invalid_text: invalid_text.clone(),
            ..StreamState::default()
        };
    }

    /// Records transactions before they are sent, so that later reads wait until they are visible.
    /// A standby sends only what is already visible.
    pub(crate) fn note_sent(&self, xids: &mut Vec<u32>) {
        let mut state = self.state();
        match state.server.as_ref().is_some_and(|(server, _)| server.is_standby) {
            true => xids.clear(),
            false => state.commits.sent.append(xids),
        }
    }

    /// Adds to the time that snapshots of polled tables have taken.
    pub(crate) fn note_delivery(&self, time: Duration) {
        self.state().polling.add_delivery(time);
    }

    /// Whether it is time for the tables that are [polled](crate::poll) to be read again.
    pub(crate) fn may_poll(&self, has_changes: bool) -> bool {
        let polling = &mut self.state().polling;
        let is_due = polling.is_pause_over();
        if is_due && has_changes {
            *polling = ReadTime::default();
        }
        is_due
    }

    pub(crate) fn forget_visible(&self, snapshot: &PgSnapshot) {
        self.state().commits.sent.retain(|xid| !snapshot.has_ended(*xid));
    }
}

#[async_trait]
impl TableReader for Tables {
    async fn inventory(&self, cx: &AdminContext) -> Result<Inventory> {
        let Some(filter) = &self.filter else { return Ok(Inventory::default()) };
        let names = Names::new(
            cx.pipeline(),
            cx.is_ephemeral() && !self.is_observer,
            None,
            self.publication.as_deref(),
        )?;
        let place = format!("Postgres at {}", self.options.place());
        self.survey(filter, &names).await.map_err(|error| error.context(place))
    }

    fn tables(&self, at: &Position) -> Result<Vec<Arc<TableSchema>>> {
        let recent = self.state().schemas.iter().find(|(id, _)| id == at.schemas_id()).cloned();
        let mut tables = match recent {
            Some((_, tables)) => tables,
            None => self.catalog.at(at, &FORMAT)?.schemas()?,
        };
        tables.retain(|table| {
            self.filter.iter().all(|it| it.matches(table.namespace(), table.name()))
        });
        Ok(tables)
    }

    fn key(&self, key: Row<'_>) -> Option<String> {
        let texts = key.iter().map(|(column, value)| literal::text(column, value));
        FORMAT.write(&texts.collect::<Option<Vec<_>>>()?).ok()
    }

    fn session(self: Arc<Self>) -> Box<dyn TableSession> {
        Box::new(SnapshotSession::new(self))
    }

    fn sql_session(self: Arc<Self>, is_following: bool) -> Option<Box<dyn SqlSession>> {
        Some(Box::new(ViewSession::new(self, is_following)))
    }
}
