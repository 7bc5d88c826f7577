//! Reads existing rows, for snapshots.

mod literal;
mod select;
mod session;
mod shape;
mod visibility;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cdc_core::{Error, Position, Result, Row, TableFilter, TableReader, TableSchema, TableSession};
use cdc_wire::Parsed;

pub(crate) use self::visibility::View;
use self::{session::Session, visibility::Commits};
use crate::{cursor::FORMAT, schema::Catalog, server::Server};

#[derive(Default)]
pub(crate) struct Tables {
    run: Mutex<Run>,
    catalog: Parsed<Catalog>,
    filter: Option<TableFilter>,
}

/// What the stream tells the readers.
#[derive(Default)]
struct Run {
    /// The one whose log is being followed, and the publications that are read there.
    server: Option<(Server, Vec<String>)>,
    commits: Commits,
}

impl Tables {
    pub(crate) fn new(filter: Option<TableFilter>) -> Self {
        Self { filter, ..Self::default() }
    }

    fn run(&self) -> MutexGuard<'_, Run> {
        self.run.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn server(&self) -> Result<(Server, Vec<String>)> {
        self.run().server.clone().ok_or_else(|| Error::fatal("the source is not running"))
    }

    pub(crate) fn read_from(&self, server: &Server, publications: &[String]) {
        *self.run() = Run { server: Some((server.clone(), publications.into())), ..Run::default() };
    }

    /// Call it before any of these transactions is sent.
    pub(crate) fn note_sent(&self, xids: &mut Vec<u32>) {
        self.run().commits.sent.append(xids);
    }

    pub(crate) fn forget_shown(&self, view: &View) {
        self.run().commits.sent.retain(|xid| !view.has_ended(*xid));
    }
}

impl TableReader for Tables {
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
}
