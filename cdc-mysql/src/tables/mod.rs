//! Reads existing rows, for snapshots.
//!
//! A chunk is one SELECT in no transaction, so the table's lock is taken before its view is. In a
//! transaction that began earlier, a table that was swapped in would read as empty.

mod reading;
mod select;
mod session;
mod visibility;

use std::sync::{Arc, Mutex, PoisonError};

use cdc_core::{
    AdminContext, Error, Inventory, Position, Result, Row, TableReader, TableSchema, TableSession,
    async_trait,
};
use cdc_wire::Parsed;

use self::session::Session;
use crate::{
    client::Options,
    cursor::FORMAT,
    hosts,
    schema::{Catalog, inventory},
};

pub(crate) struct Tables {
    /// With every host.
    given: Options,
    /// Of the server whose log is being followed.
    options: Mutex<Option<Options>>,
    catalog: Parsed<Catalog>,
    /// Those included and those excluded.
    patterns: [Vec<String>; 2],
    replaces_invalid_text: bool,
}

impl Tables {
    pub(crate) fn new(
        given: Options,
        patterns: [Vec<String>; 2],
        replaces_invalid_text: bool,
    ) -> Self {
        let (options, catalog) = Default::default();
        Self { given, options, catalog, patterns, replaces_invalid_text }
    }

    pub(crate) fn read_from(&self, options: &Options) {
        *self.options.lock().unwrap_or_else(PoisonError::into_inner) = Some(options.clone());
    }

    fn options(&self) -> Result<Options> {
        let options = self.options.lock().unwrap_or_else(PoisonError::into_inner).clone();
        options.ok_or_else(|| Error::fatal("the source is not running"))
    }

    fn catalog(&self, at: &Position) -> Result<Arc<Catalog>> {
        self.catalog.at(at, &FORMAT)
    }
}

#[async_trait]
impl TableReader for Tables {
    async fn inventory(&self, _cx: &AdminContext) -> Result<Inventory> {
        let all = (0..self.given.addresses.len()).map(|host| self.given.at(host));
        let mut errors = Vec::new();
        for options in self.options().ok().into_iter().chain(all) {
            match inventory(options.clone(), &self.patterns).await {
                Ok(inventory) => return Ok(inventory),
                Err(error) => errors.push(error.context(options.name())),
            }
        }
        Err(hosts::combined(errors.split_off(errors.len() - self.given.addresses.len())))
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
}
