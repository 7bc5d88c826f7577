//! Reads existing rows, for snapshots and views.
//!
//! A chunk is one SELECT in no transaction, so the table's lock is taken before its view is. In a
//! transaction that began earlier, a table that was swapped in would read as empty.

mod log_end;
mod queries;
mod reading;
mod select;
mod session;
mod visibility;
mod write_lock;

use std::sync::{Arc, Mutex, PoisonError};

use cdc_core::{
    AdminContext, Error, Position, Result, Row, TableSchema, Warnings, async_trait,
    source::{Inventory, SchemaCache, SqlSession, TableReader, TableSession},
};

use self::{queries::Queries, session::Session};
use crate::{
    client::Options,
    cursor::FORMAT,
    hosts,
    schema::{Catalog, Patterns, inventory},
};

pub(crate) struct Tables {
    /// With every host.
    given: Options,
    /// Of the server whose log is being followed, and of its pipeline.
    options: Mutex<Option<(Options, Warnings)>>,
    catalog: SchemaCache<Catalog>,
    patterns: Patterns,
    replaces_invalid_text: bool,
}

impl Tables {
    pub(crate) fn new(given: Options, patterns: Patterns, replaces_invalid_text: bool) -> Self {
        let (options, catalog) = Default::default();
        Self { given, options, catalog, patterns, replaces_invalid_text }
    }

    pub(crate) fn read_from(&self, options: &Options, warnings: &Warnings) {
        let run = Some((options.clone(), warnings.clone()));
        *self.options.lock().unwrap_or_else(PoisonError::into_inner) = run;
    }

    fn run(&self) -> Option<(Options, Warnings)> {
        self.options.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn options(&self) -> Result<Options> {
        Ok(self.run().ok_or_else(|| Error::fatal("the source is not running"))?.0)
    }

    /// Where to count invalid text, if that is replaced.
    fn replacements(&self) -> Option<Warnings> {
        Some(self.run().filter(|_| self.replaces_invalid_text)?.1)
    }

    /// The one that is followed is tried first.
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
        Box::new(Session::new(self))
    }

    fn sql_session(self: Arc<Self>, is_following: bool) -> Option<Box<dyn SqlSession>> {
        Some(Box::new(Queries::new(self, is_following)))
    }
}
