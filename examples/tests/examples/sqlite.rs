use std::process::Command;

use cdc_conformance::{Contents, Destination};
use cdc_core::{Error, Result, async_trait};
use cdc_examples::sqlite::SqliteSink;
use cdc_testkit::{MySql, Process, Scratch, Server, eventually};
use rusqlite::Connection;

struct Database(Scratch);

impl Database {
    fn changes(&self) -> rusqlite::Result<Vec<(i64, Option<String>)>> {
        let sql = "SELECT coalesce(after, before) ->> 'id', after ->> 'note' FROM changes \
                   WHERE op IN ('insert', 'update', 'delete') ORDER BY rowid";
        Connection::open(self.0.join("changes.db"))?
            .prepare(sql)?
            .query_map([], |row| row.try_into())?
            .collect()
    }
}

#[async_trait]
impl Destination for Database {
    type Sink = SqliteSink;

    fn sink(&self) -> Result<SqliteSink> {
        SqliteSink::new(&self.0.join("changes.db"))
    }

    async fn contents(&self) -> Result<Contents> {
        self.changes().map(Contents::Changes).map_err(Error::fatal)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn it_conforms_as_a_sink_of_either_kind_and_as_a_store() {
    let database = || Database(Scratch::new());
    cdc_conformance::exactly_once_sink("exact", &database()).await.unwrap();
    cdc_conformance::sink("plain", &database()).await.unwrap();
    let shared = database();
    cdc_conformance::offset_store(|_| shared.sink()).await.unwrap();
}

#[tokio::test]
async fn each_change_is_there_once_after_kills() {
    let (mut session, database) =
        (MySql::shared().database("example_sqlite").await, Database(Scratch::new()));
    session.execute("CREATE TABLE t (id int PRIMARY KEY, note text)").await;
    let mut command = Command::new(env!("CARGO_BIN_EXE_to_sqlite"));
    command
        .arg(MySql::shared().url_of("example_sqlite"))
        .current_dir(database.0.path())
        .stdout(database.0.log("out"));
    for id in 0..5 {
        let _killed_at_the_end = Process::spawn(&mut command);
        eventually("it is ready", async || database.0.read("out").lines().count() > id).await;
        session.execute(&format!("INSERT INTO t VALUES ({id}, 'n')")).await;
    }
    let _last = Process::spawn(&mut command);
    eventually("all have come", async || database.changes().unwrap().len() >= 5).await;
    assert_eq!(
        database.changes().unwrap(),
        Vec::from_iter((0..5).map(|id| (id, Some("n".into()))))
    );
}
