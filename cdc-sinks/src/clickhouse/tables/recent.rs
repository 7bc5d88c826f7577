//! Saves asking the server about a table that is not there, or that has only just been made. Such a
//! question costs it more than making the table, and a first run has three for each.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use cdc_core::Result;

use crate::{
    clickhouse::{client::Client, names::fitted, sql::literal},
    mirror::Location,
};

/// If someone else makes a table meanwhile, making ours fails, and the run starts again.
const LISTING_LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct RecentTables {
    /// By database.
    listings: HashMap<String, (Instant, HashSet<String>)>,
    /// A table that has been made since the last question.
    created: Option<Location>,
}

impl RecentTables {
    pub(crate) async fn may_exist(&mut self, client: &Client, location: &Location) -> Result<bool> {
        let Location { database, name } = fitted(location);
        self.created = None;
        if self.listings.get(&database).is_none_or(|(at, _)| at.elapsed() > LISTING_LIFETIME) {
            let sql =
                format!("SELECT name FROM system.tables WHERE database = {}", literal(&database));
            let names = client.rows::<(String,)>(&sql).await?.into_iter().map(|(name,)| name);
            self.listings.insert(database.clone(), (Instant::now(), names.collect()));
        }
        Ok(self.listings[&database].1.contains(&name))
    }

    /// With `is_plain`, it is known to be as its record says.
    pub(crate) fn add(&mut self, location: &Location, is_plain: bool) {
        let Location { database, name } = fitted(location);
        self.listings.entry(database).and_modify(|(_, names)| _ = names.insert(name));
        self.created = is_plain.then(|| location.clone());
    }

    pub(crate) fn forget_created(&mut self) {
        self.created = None;
    }

    pub(crate) fn take_created(&mut self, location: &Location) -> bool {
        self.created.take().as_ref() == Some(location)
    }
}
