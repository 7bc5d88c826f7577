//! Statements about all the rows on one side of a change.

use cdc_core::Result;

use super::{Scope, keyless::FINAL};
use crate::{
    clickhouse::{client::Client, sql::identifier, tables::Layout},
    mirror::Prepared,
};

pub(crate) struct Versions {
    client: Client,
    scope: Scope,
    /// The expression for the version of a row's change.
    version: String,
}

impl Versions {
    pub(crate) fn of(mirror: &Prepared, client: &Client) -> Result<Self> {
        let (layout, scope) = (Layout::of(&mirror.record)?, Scope::of(mirror));
        let column = identifier(&layout.version);
        let version = match layout.id {
            None => format!("intDiv({column}, 2)"),
            Some(_) => format!("bitAnd({column}, {})", FINAL - 1),
        };
        Ok(Self { client: scope.locking(client), scope, version })
    }

    /// Deletes what changes before `version` wrote, tombstones too.
    pub(crate) async fn delete_before(&self, version: u64) -> Result<()> {
        self.delete(&format!("{} < {version}", self.version)).await
    }

    /// The same, of the rows that meet a condition.
    pub(crate) async fn delete_where(&self, condition: &str, version: u64) -> Result<()> {
        self.delete(&format!("{condition} AND {} < {version}", self.version)).await
    }

    /// Deletes the rows to which a change of this version would lose.
    pub(crate) async fn delete_from(&self, version: u64) -> Result<()> {
        self.delete(&format!("{} >= {version}", self.version)).await
    }

    pub(crate) async fn highest_from(&self, version: u64) -> Result<Option<u64>> {
        let Scope { table, condition, .. } = &self.scope;
        let sql = format!("SELECT max({}) FROM {table} WHERE {condition}", self.version);
        let highest = self.client.rows::<(u64,)>(&sql).await?.pop();
        Ok(highest.map(|(highest,)| highest).filter(|highest| *highest >= version))
    }

    async fn delete(&self, condition: &str) -> Result<()> {
        let Self { client, scope: Scope { table: target, condition: own, .. }, .. } = self;
        let condition = format!("{own} AND {condition}");
        let sql = format!("SELECT 1 FROM {target} WHERE {condition} LIMIT 1");
        match client.rows::<(u8,)>(&sql).await?.is_empty() {
            true => Ok(()),
            false => {
                client.execute(&format!("ALTER TABLE {target} DELETE WHERE {condition}")).await
            }
        }
    }
}
