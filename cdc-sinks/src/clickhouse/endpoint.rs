//! The URL of a server.

use cdc_core::{Error, Result};

use crate::http::{Address, decoded};

#[derive(Clone)]
pub(super) struct Endpoint {
    /// Its URL has no path, and ClickHouse's settings as its only parameters.
    pub(super) address: Address,
    pub(super) database: Option<String>,
}

impl Endpoint {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let mut address = Address::parse(text, "a ClickHouse", 8123)?;
        let given = address.url.clone();
        let path = given.path().trim_matches('/');
        if path.contains('/') {
            return Err(Error::fatal("the URL's path can only be the name of a database"));
        }
        let mut database = decoded(path)?;
        address.url.set_path("/");
        address.url.set_query(None);
        for (name, value) in given.query_pairs() {
            match &*name {
                "database" => database = value.into(),
                _ => drop(address.url.query_pairs_mut().append_pair(&name, &value)),
            }
        }
        if address.user.is_empty() {
            address.user = "default".into();
        }
        Ok(Self { address, database: Some(database).filter(|name| !name.is_empty()) })
    }
}
