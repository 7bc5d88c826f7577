//! Reads existing rows, for snapshots and views.
//!
//! A chunk is one SELECT in no transaction, so the table's lock is taken before its view is. In a
//! transaction that began earlier, a table that was swapped in would read as empty.

mod chunk_reader;
mod log_end;
mod queries;
mod select;
mod session;
mod visibility;
mod write_lock;

use std::sync::{Arc, Mutex, PoisonError};

use cdc_core::{
    AdminContext, Error, Position, Result, Row, TableSchema, Warnings, async_trait,
    source::{Inventory, SchemaCache, SqlSession, TableReader, TableSession},
};

use self::{queries::ViewSession, session::SnapshotSession};
use crate::{
    client::Options,
    cursor::FORMAT,
    hosts,
    schema::{Catalog, Patterns, inventory},
};

pub(crate) struct Tables {
    /// The URL's options, with every host.
    given: Options,
    /// The server whose log is being followed, and its pipeline's warnings. `None` before a run.
    options: Mutex<Option<(Options, Warnings)>>,
    catalog: SchemaCache<Catalog>,
    patterns: Patterns,
    replaces_invalid_text: bool,
}

impl Tables {
    pub(crate) fn new(given: Options, patterns: Patterns, replaces_invalid_text: bool) -> Self {
        Self {
            given,
            options: Mutex::default(),
            catalog: SchemaCache::default(),
            patterns,
            replaces_invalid_text,
        }
    }

    pub(crate) fn read_from(&self, options: &Options, warnings: &Warnings) {
        let current_run = Some((options.clone(), warnings.clone()));
        *self.options.lock().unwrap_or_else(PoisonError::into_inner) = current_run;
    }

    fn current_run(&self) -> Option<(Options, Warnings)> {
        self.options.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn options(&self) -> Result<Options> {
        Ok(self.current_run().ok_or_else(|| Error::fatal("the source is not running"))?.0)
    }

    /// Where to count invalid text, if that is replaced.
    fn replacements(&self) -> Option<Warnings> {
        Some(self.current_run().filter(|_| self.replaces_invalid_text)?.1)
    }

    /// Asks each host until one answers, starting with the one whose log is being followed.
    async fn at_any_host<T, F>(&self, ask: impl Fn(Options) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let all = (0..self.given.addresses.len()).map(|host| self.given.at(host));
        let mut errors = Vec::new();
        for options in self.options().ok().into_iter().chain(all) {
            match ask(options.clone()).await {
                Ok(answer) => return Ok(answer),
                Err(error) => errors.push(error.context(options.name())),
            }
        }
        Err(hosts::combined(errors.split_off(errors.len() - self.given.addresses.len())))
    }

    fn catalog(&self, at: &Position) -> Result<Arc<Catalog>> {
        self.catalog.at(at, &FORMAT)
    }
}

#[async_trait]
impl TableReader for Tables {
    async fn inventory(&self, _cx: &AdminContext) -> Result<Inventory> {
        self.at_any_host(|options| inventory(options, &self.patterns)).await
    }

    fn tables(&self, at: &Position) -> Result<Vec<Arc<TableSchema>>> {
        self.catalog(at)?.captured(&self.patterns)
    }

    fn key(&self, key: Row<'_>) -> Option<String> {
        select::store(key.values().map(select::literal)).ok()
    }

    fn inserts_omit_defaults(&self) -> bool {
        true
    }

    fn session(self: Arc<Self>) -> Box<dyn TableSession> {
        Box::new(SnapshotSession::new(self))
    }

    fn sql_session(self: Arc<Self>, is_following: bool) -> Option<Box<dyn SqlSession>> {
        Some(Box::new(ViewSession::new(self, is_following)))
    }
}
