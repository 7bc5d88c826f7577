//! The executable, as a user runs it.

/// Makes a test for each source of a function that takes a server.
macro_rules! from_each_source {
    ($test:ident) => {
        mod $test {
            #[tokio::test(flavor = "multi_thread")]
            async fn mysql() {
                super::$test(cdc_testkit::MySql::shared()).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            async fn postgres() {
                super::$test(cdc_testkit::Postgres::shared()).await;
            }
        }
    };
}

mod campaign;
mod clickhouse;
mod commands;
mod compatibility;
mod config;
mod conformance;
mod crashes;
mod debezium;
mod elasticsearch;
mod events;
mod files;
mod kafka;
mod mysql;
mod operating;
mod packaging;
mod postgres;
mod project;
mod routes;
mod snapshots;
mod stalled_pass;
mod standby;
mod verify;
mod views;
