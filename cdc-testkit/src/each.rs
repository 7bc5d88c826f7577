//! Macros that make a test for each source or version.

/// Makes a test for each source of a function that takes a server. A long one can name the source
/// that it `usually` runs on, and leave the other to `cargo test-all`.
#[macro_export]
macro_rules! from_each_source {
    ($test:ident) => {
        $crate::from_each_source!(@ $test [] []);
    };
    ($test:ident, usually mysql) => {
        $crate::from_each_source!(@ $test [] [#[ignore = "`cargo test-all` runs it"]]);
    };
    ($test:ident, usually postgres) => {
        $crate::from_each_source!(@ $test [#[ignore = "`cargo test-all` runs it"]] []);
    };
    (@ $test:ident [$(#[$mysql:meta])?] [$(#[$postgres:meta])?]) => {
        mod $test {
            #[tokio::test(flavor = "multi_thread")]
            $(#[$mysql])?
            async fn mysql() {
                super::$test($crate::MySql::shared()).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            $(#[$postgres])?
            async fn postgres() {
                super::$test($crate::Postgres::shared()).await;
            }
        }
    };
}

/// Makes a module of tests from a function that takes a version.
#[macro_export]
macro_rules! on_each_version {
    ($test:ident) => {
        $crate::on_each_version!($test: V5_7, V8_0, V8_4, V9, MariaDb);
    };
    ($test:ident: $($version:ident),*) => {
        #[allow(non_snake_case, reason = "each test is named after its version")]
        mod $test {
            $($crate::on_each_version!(@ $test $version);)*
        }
    };
    (@ $test:ident V8_4) => { $crate::on_each_version!(@ $test V8_4:); };
    (@ $test:ident MariaDb) => { $crate::on_each_version!(@ $test MariaDb:); };
    (@ $test:ident $version:ident) => {
        $crate::on_each_version!(@ $test $version: #[ignore = "`cargo test-all` runs it"]);
    };
    (@ $test:ident $version:ident: $(#[$attribute:meta])*) => {
        #[tokio::test(flavor = "multi_thread")]
        $(#[$attribute])*
        async fn $version() {
            super::$test($crate::Version::$version).await;
        }
    };
}

/// The same for a function that takes a major version of Postgres.
#[macro_export]
macro_rules! on_each_postgres {
    ($test:ident) => {
        mod $test {
            #[tokio::test(flavor = "multi_thread")]
            async fn newest() {
                super::$test($crate::Postgres::NEWEST).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "`cargo test-all` runs it"]
            async fn oldest() {
                super::$test($crate::Postgres::OLDEST).await;
            }
        }
    };
}
