use std::ops::Deref;

use crate::{MySql, Server, Version};

/// A read-only MySQL server that follows another by GTID. Its binlog files have other names and
/// numbers than the primary's.
pub struct Replica {
    server: MySql,
    version: Version,
}

impl Replica {
    /// Starts a primary with GTIDs, and its replica with these further options.
    pub async fn with_primary(version: Version, options: &[&str]) -> (MySql, Self) {
        let primary = MySql::start_of(version, MySql::with_gtids(version));
        let own = ["--server-id=2", "--log-bin=copy", "--log-slave-updates", "--read-only"];
        let server =
            MySql::start_of(version, &[MySql::with_gtids(version), &own, options].concat());
        let replica = Self { server, version };
        let (host, port) = primary.address().split_once(':').unwrap();
        let by_gtid = match version {
            Version::MariaDb => "MASTER_USE_GTID = slave_pos",
            _ => "SOURCE_AUTO_POSITION = 1",
        };
        let follow = format!(
            "FLUSH LOCAL BINARY LOGS; FLUSH LOCAL BINARY LOGS; CHANGE REPLICATION SOURCE TO \
             SOURCE_HOST = '{host}', SOURCE_PORT = {port}, SOURCE_USER = 'root', {by_gtid}; START \
             REPLICA"
        );
        replica.control(&follow).await;
        (primary, replica)
    }

    /// Runs statements about replication, which are spelled as MySQL 8.4 has them.
    pub async fn control(&self, sql: &str) {
        let old = [("REPLICATION SOURCE", "MASTER"), ("SOURCE_", "MASTER_"), ("REPLICA", "SLAVE")];
        let sql = match self.version {
            Version::V5_7 | Version::MariaDb => {
                old.iter().fold(sql.to_string(), |sql, (new, old)| sql.replace(new, old))
            }
            _ => sql.into(),
        };
        self.session().await.execute(&sql).await;
    }

    /// Waits until it has applied all that the primary has now.
    pub async fn catch_up_with(&self, primary: &MySql) {
        let (executed, wait) = match self.version {
            Version::MariaDb => ("gtid_binlog_pos", "MASTER_GTID_WAIT"),
            _ => ("gtid_executed", "WAIT_FOR_EXECUTED_GTID_SET"),
        };
        let gtids = primary.session().await.text(&format!("SELECT @@GLOBAL.{executed}")).await;
        self.session()
            .await
            .until(&format!("SELECT 1 FROM DUAL WHERE {wait}('{gtids}', 1) = 0"))
            .await;
    }

    /// Makes it a primary.
    pub async fn promote(&self) {
        self.control("STOP REPLICA; RESET REPLICA ALL; SET GLOBAL read_only = OFF").await;
    }
}

impl Deref for Replica {
    type Target = MySql;

    fn deref(&self) -> &MySql {
        &self.server
    }
}
