use std::collections::BTreeMap;

use cdc_core::sink_fn;
use cdc_postgres::PostgresSource;
use cdc_testkit::{Capture, Postgres, Server, Session, soon};

/// Makes a database, runs `setup` in it, and then starts to capture it. The pipeline has its name.
pub(crate) async fn capture_of(
    server: &Postgres,
    database: &str,
    setup: &str,
) -> (Capture<PostgresSource>, Session) {
    let mut session = server.database(database).await;
    session.execute(setup).await;
    // It takes no snapshots, and so gets only what the log has.
    let source = source(server, database).insert_only_tables(["*"]);
    (Capture::named(database, source).await, session)
}

pub(crate) fn source(server: &Postgres, database: &str) -> PostgresSource {
    PostgresSource::new(&server.url_of(database)).unwrap().tables([format!("{database}.*")])
}

pub(crate) async fn version(session: &mut Session) -> u32 {
    session.text("SELECT current_setting('server_version_num')::int / 10000").await.parse().unwrap()
}

/// Runs until it is caught up.
pub(crate) async fn warnings(capture: &Capture<PostgresSource>) -> BTreeMap<String, u64> {
    let pipeline = capture.builder().sink(sink_fn(|_| async { Ok(()) })).until_caught_up().spawn();
    soon(pipeline.join()).await.unwrap();
    pipeline.status().warnings().clone()
}
