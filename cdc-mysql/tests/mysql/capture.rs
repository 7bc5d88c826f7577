use cdc_mysql::MySqlSource;
use cdc_testkit::{Capture, MySql, Server, Session};

/// Makes a database, runs `setup` in it, and then starts to capture it.
pub(crate) async fn capture_of(
    server: &MySql,
    database: &str,
    setup: &str,
) -> (Capture<MySqlSource>, Session) {
    let mut session = server.database(database).await;
    session.execute(setup).await;
    (Capture::start(source(server.url(), database)).await, session)
}

pub(crate) fn source(url: &str, database: &str) -> MySqlSource {
    MySqlSource::new(url).unwrap().tables([format!("{database}.*")])
}
