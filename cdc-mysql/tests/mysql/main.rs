//! The source against real servers, whose own answers are the oracle.

mod capture;
mod check;
mod column_grants;
mod connection;
mod continuity;
mod ddl;
mod every_type;
mod failover;
mod images;
mod keyless;
mod large_files;
mod log;
mod mirror;
mod printed;
mod schema;
mod seeding;
mod shadows;
mod snapshots;
mod starting;
mod statements;
mod transactions;
mod unlogged_ddl;
mod values;

/// Makes a module of tests from a function that takes a version.
macro_rules! on_each_version {
    ($test:ident) => {
        crate::on_each_version!($test: V5_7, V8_0, V8_4, V9, MariaDb);
    };
    ($test:ident: $($version:ident),*) => {
        #[allow(non_snake_case, reason = "each test is named after its version")]
        mod $test {
            $(crate::on_each_version!(@ $test $version);)*
        }
    };
    (@ $test:ident V8_4) => { crate::on_each_version!(@ $test V8_4:); };
    (@ $test:ident MariaDb) => { crate::on_each_version!(@ $test MariaDb:); };
    (@ $test:ident $version:ident) => {
        crate::on_each_version!(@ $test $version: #[ignore = "`cargo test-all` runs it"]);
    };
    (@ $test:ident $version:ident: $(#[$attribute:meta])*) => {
        #[tokio::test(flavor = "multi_thread")]
        $(#[$attribute])*
        async fn $version() {
            super::$test(cdc_testkit::Version::$version).await;
        }
    };
}
use on_each_version;
