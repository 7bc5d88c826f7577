//! Reads existing rows, for snapshots and views.

mod literal;
mod queries;
mod rows;
mod select;
mod session;
mod shape;
mod visibility;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use cdc_core::{
    AdminContext, Error, Position, Result, Row, TableFilter, TableSchema, async_trait,
    source::{Inventory, SchemaCache, SqlSession, TableReader, TableSession},
};

use self::{queries::Queries, session::Session, visibility::Commits};
use crate::{
    check,
    client::Options,
    cursor::FORMAT,
    names::Names,
    poll::ReadTime,
    publication,
    schema::{Catalog, Today},
    server::Server,
    survey::Survey,
    transactions::View,
    values::InvalidText,
};

pub(crate) struct Tables {
    options: Options,
    /// The one that the user named.
    publication: Option<String>,
    run: Mutex<Run>,
    catalog: SchemaCache<Catalog>,
    filter: Option<TableFilter>,
    is_observer: bool,
}

/// What the stream tells the readers.
#[derive(Default)]
struct Run {
    /// The one whose log is being followed, and the publications that are read there.
    server: Option<(Server, Vec<String>)>,
    commits: Commits,
    invalid_text: InvalidText,
    polling: ReadTime,
}

impl Tables {
    pub(crate) fn new(
        options: Options,
        publication: Option<String>,
        filter: Option<TableFilter>,
        is_observer: bool,
    ) -> Self {
        let (run, catalog) = Default::default();
        Self { options, publication, run, catalog, filter, is_observer }
    }

    async fn survey(&self, filter: &TableFilter, names: &Names) -> Result<Inventory> {
        let (_, mut connection) = Server::find(&self.options).await?;
        let survey = Survey::read(&mut connection, &names.publications, filter).await?;
        let oids: Vec<_> = survey.captured().map(|family| family.root.oid).collect();
        let today = Today::load(&mut connection, &oids, &names.publications).await?;
        let catalog: HashMap<_, _> = today.tables().collect();
        let publications = publication::read(&mut connection, names).await?;
        let mut inventory = Inventory::default();
        for family in survey.captured() {
            let Some(table) = catalog.get(&family.root.oid) else { continue };
            let table = table.schema()?;
            if !filter.lists(table.namespace(), table.name()) {
                inventory.hide(&table);
            }
            if let Some(flaw) = check::view_flaw(family, names, &publications) {
                inventory.distrust(&table, flaw);
            }
            for (name, grant) in &family.root.denied_columns {
                let Some(column) = table.columns().iter().position(|it| it.name() == name) else {
                    continue;
                };
                let denial = Error::fatal(format!(
                    "a snapshot cannot read column {name} of {}",
                    family.root.sql_name
                ));
                inventory.deny_column(
                    &table,
                    column,
                    denial.with_hint(format!("{grant}; or leave the column out")),
                );
            }
            inventory.add(table, check::old_values(family));
        }
        Ok(inventory)
    }

    fn run(&self) -> MutexGuard<'_, Run> {
        self.run.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn server(&self) -> Result<(Server, Vec<String>)> {
        self.run().server.clone().ok_or_else(|| Error::fatal("the source is not running"))
    }

    pub(crate) fn read_from(
        &self,
        server: &Server,
        publications: &[String],
        invalid_text: &InvalidText,
    ) {
        let (server, invalid_text) =
            (Some((server.clone(), publications.into())), invalid_text.clone());
        *self.run() = Run { server, invalid_text, ..Run::default() };
    }

    /// Call it before any of these transactions is sent. A standby sends only what already shows.
    pub(crate) fn note_sent(&self, xids: &mut Vec<u32>) {
        let mut run = self.run();
        match run.server.as_ref().is_some_and(|(server, _)| server.is_standby) {
            true => xids.clear(),
            false => run.commits.sent.append(xids),
        }
    }

    /// A table that is polled has been under a snapshot for this long.
    pub(crate) fn note_delivery(&self, time: Duration) {
        self.run().polling.add_delivery(time);
    }

    /// Whether it is time for the tables that are [polled](crate::poll) to be read again.
    pub(crate) fn may_poll(&self, has_changes: bool) -> bool {
        let polling = &mut self.run().polling;
        let is_due = polling.has_rested();
        if is_due && has_changes {
            *polling = ReadTime::default();
        }
        is_due
    }

    pub(crate) fn forget_shown(&self, view: &View) {
        self.run().commits.sent.retain(|xid| !view.has_ended(*xid));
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
        let mut tables = self.catalog.at(at, &FORMAT)?.schemas()?;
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
        Box::new(Session::new(self))
    }

    fn sql_session(self: Arc<Self>, is_following: bool) -> Option<Box<dyn SqlSession>> {
        Some(Box::new(Queries::new(self, is_following)))
    }
}
