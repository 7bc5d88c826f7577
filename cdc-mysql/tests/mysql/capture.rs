use cdc_mysql::MySqlSource;
use cdc_testkit::{Capture, MySql, Server, Session, Version, eventually};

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

/// How many events of the whole log have this text in their type or their description.
pub(crate) async fn logged(session: &mut Session, text: &str) -> usize {
    let mut count = 0;
    for file in session.texts("SHOW BINARY LOGS").await {
        let events = session.rows(&format!("SHOW BINLOG EVENTS IN '{file}'")).await;
        let has_text = |field: &Vec<u8>| String::from_utf8_lossy(field).contains(text);
        count += events.iter().filter(|event| event.iter().flatten().any(has_text)).count();
    }
    count
}

/// The newest file, and its size.
pub(crate) async fn head(session: &mut Session) -> (String, u64) {
    let newest = session.rows("SHOW BINARY LOGS").await.pop().unwrap();
    let [file, size] = [0, 1].map(|at| String::from_utf8(newest[at].clone().unwrap()).unwrap());
    (file, size.parse().unwrap())
}

pub(crate) async fn executed_gtids(session: &mut Session, version: Version) -> String {
    let name = if version == Version::MariaDb { "gtid_binlog_pos" } else { "gtid_executed" };
    session.text(&format!("SELECT @@GLOBAL.{name}")).await.replace('\n', "")
}

/// Leaves one new file.
pub(crate) async fn purge(session: &mut Session) {
    // A file that a reader still has open is skipped, and a reader's end is not instant.
    session.execute("FLUSH BINARY LOGS").await;
    let (newest, _) = head(session).await;
    let readers = "SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'";
    eventually("the old files are purged", async || {
        for id in session.texts(readers).await {
            let _may_be_gone = session.try_execute(format!("KILL {id}")).await;
        }
        session.execute(&format!("PURGE BINARY LOGS TO '{newest}'")).await;
        session.texts("SHOW BINARY LOGS").await.len() == 1
    })
    .await;
}

/// As lines, the inserts of these numbers into `t`.
pub(crate) fn inserts(ids: impl IntoIterator<Item = i32>) -> Vec<String> {
    ids.into_iter().map(|id| format!("insert t [Int({id})]")).collect()
}
