//! The ClickHouse sink and offset store, from both sources.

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

mod connection;
mod crashes;
mod ddl;
pub(crate) mod mirror;
pub(crate) mod mix;
mod offsets;
mod oracle;
mod overrides;
mod rows;
mod values;
