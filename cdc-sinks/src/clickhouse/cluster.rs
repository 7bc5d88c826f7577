//! Where a statement must go, so that every replica gets it.
//!
//! A Replicated database, which is also what ClickHouse Cloud has, passes its DDL on by itself. In any
//! other, only `ON CLUSTER` does. Either way, rows and columns follow only in a replicated table.

use cdc_core::{Error, Result};

use super::{
    destination::ClickHouse,
    names::fitted,
    sql::{identifier, literal, qualified},
};
use crate::mirror::Location;

/// How a database's DDL reaches the other replicas.
#[derive(Clone, Default)]
pub(super) struct Replication {
    /// What follows a table's name in DDL.
    pub(super) on_cluster: String,
    pub(super) has_replicas: bool,
}

/// Whether this engine, of a table or a database, has replicas.
pub(super) fn is_replicated(engine: &str) -> bool {
    engine.starts_with("Replicated") || engine.starts_with("Shared")
}

impl ClickHouse {
    /// Rows would be spread over the shards by whichever one a balancer chose.
    pub(super) async fn check_cluster(&self) -> Result<()> {
        let Some(name) = &self.options.cluster else { return Ok(()) };
        let sql = format!(
            "SELECT uniqExact(shard_num) FROM system.clusters WHERE cluster = {}",
            literal(name)
        );
        match self.client.rows::<(u64,)>(&sql).await?.pop().unwrap_or_default() {
            (1,) => Ok(()),
            (0,) => Err(Error::fatal(format!("the server knows no cluster {name}"))
                .with_hint("choose one of `SELECT DISTINCT cluster FROM system.clusters`")),
            (count,) => Err(Error::fatal(format!("the cluster {name} has {count} shards"))
                .with_hint("name a cluster that has the replicas of one shard")),
        }
    }

    /// Its rows would be on whichever replica a balancer chose.
    pub(super) async fn require_replicas(&self, location: &Location) -> Result<()> {
        let Replication { on_cluster, has_replicas } = self.replication(location).await?;
        if !has_replicas || is_replicated(&self.existing(location).await?.engine) {
            return Ok(());
        }
        let drop = format!("DROP TABLE IF EXISTS {}{on_cluster}", qualified(location));
        Err(Error::fatal(format!("{location} is not replicated, so only one replica has its rows"))
            .with_hint(format!("run {drop}, and it is made and read again"))
            .into_refusal())
    }

    /// Call it before a delete. An insert that an earlier session left running on another replica
    /// holds no lock here, and would bring rows back. The server ends it within the timeout.
    pub(super) async fn outwait_earlier_inserts(&self, location: &Location) -> Result<()> {
        if let Some(opened_at) = self.reopened_at
            && opened_at.elapsed() < self.client.timeout
            && is_replicated(&self.existing(location).await?.engine)
        {
            tracing::info!(
                "a delete from {location} waits for any insert of an earlier run to end"
            );
            tokio::time::sleep(self.client.timeout.saturating_sub(opened_at.elapsed())).await;
        }
        Ok(())
    }

    /// That of this place's database, which is created if it is missing.
    pub(super) async fn replication(&self, location: &Location) -> Result<Replication> {
        let name = fitted(location).database;
        let mut known = self.databases.lock().await;
        if let Some(replication) = known.get(&name) {
            return Ok(replication.clone());
        }
        let cluster = self.options.cluster.as_ref();
        let on_cluster =
            cluster.map(|it| format!(" ON CLUSTER {}", identifier(it))).unwrap_or_default();
        let replication =
            match is_replicated(&self.ddl().create_database(&name, &on_cluster).await?) {
                true => Replication { on_cluster: String::new(), has_replicas: true },
                false => Replication { on_cluster, has_replicas: cluster.is_some() },
            };
        known.insert(name, replication.clone());
        Ok(replication)
    }
}
