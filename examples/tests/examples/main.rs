//! The examples do what they say, on a real server.

mod applications;
mod handler;
mod sqlite;
mod sqlite_mirror;

use std::{
    io::{BufRead, Read, Write},
    net::TcpStream,
    process::{Command, Stdio},
};

use cdc_testkit::{ClickHouse, Kafka, MySql, Process, RabbitMq, Scratch, Server, eventually};

#[tokio::test]
async fn tail_prints_changes() {
    let mut session = MySql::shared().database("example_tail").await;
    let url = format!("{}/example_tail", MySql::shared().url());
    let mut tail =
        Process::spawn(Command::new(env!("CARGO_BIN_EXE_tail")).arg(url).stdout(Stdio::piped()));
    let mut lines = tail.stdout().lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "waiting for changes");
    session.execute("CREATE TABLE t (id int); INSERT INTO t VALUES (7)").await;
    assert_eq!(lines.next().unwrap(), r#"insert example_tail.t Some({"id": Int(7)})"#);
}

#[tokio::test]
async fn own_sink_logs_a_deletion_that_happened_while_it_was_stopped() {
    let (mut session, scratch) = (MySql::shared().database("example_sink").await, Scratch::new());
    session.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (7)").await;
    let mut command = Command::new(env!("CARGO_BIN_EXE_own_sink"));
    command
        .arg(format!("{}/example_sink", MySql::shared().url()))
        .current_dir(scratch.path())
        .stdout(scratch.log("out"));

    let first = Process::spawn(&mut command);
    eventually("it is ready", async || scratch.read("out").contains("logging deletions")).await;
    drop(first);
    session.execute("DELETE FROM t").await;
    let _second = Process::spawn(&mut command);
    eventually("it logs the key", async || {
        scratch.read("deletions.log").ends_with(" example_sink.t {\"id\":7}\n")
    })
    .await;
}

#[tokio::test]
async fn mirror_copies_old_and_new_rows_to_clickhouse() {
    let (mut session, clickhouse) =
        (MySql::shared().database("example_mirror").await, ClickHouse::start());
    session.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (7)").await;
    let mut command = Command::new(env!("CARGO_BIN_EXE_mirror"));
    let mut mirror =
        Process::spawn(command.args([&MySql::shared().url_of("example_mirror"), clickhouse.url()]));
    clickhouse.until("SELECT 1 FROM example_mirror.t FINAL WHERE id = 7").await;
    session.execute("UPDATE t SET id = 8").await;
    clickhouse.until("SELECT 1 FROM example_mirror.t FINAL HAVING groupArray(id) = [8]").await;
    mirror.signal("INT");
    assert!(mirror.wait().await.success());
}

#[tokio::test(flavor = "multi_thread")]
async fn consumer_applies_what_a_capture_wrote_to_kafka() {
    let (mysql, kafka, clickhouse) = (MySql::shared(), Kafka::shared(), ClickHouse::start());
    let mut session = mysql.database("example_consumer").await;
    session.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (7)").await;
    let capture = cdc_core::Pipeline::builder("capture")
        .source(cdc_mysql::MySqlSource::new(&mysql.url_of("example_consumer")).unwrap())
        .exactly_once_sink(cdc_sinks::KafkaSink::new(&kafka.url()).unwrap());
    capture.until_caught_up().spawn().join().await.unwrap();

    let mut command = Command::new(env!("CARGO_BIN_EXE_consumer"));
    let mut consumer =
        Process::spawn(command.args([&kafka.url(), "example_consumer.*", clickhouse.url()]));
    clickhouse.until("SELECT 1 FROM example_consumer.t FINAL WHERE id = 7").await;
    consumer.signal("INT");
    assert!(consumer.wait().await.success());
}

#[tokio::test(flavor = "multi_thread")]
async fn stock_alert_alerts_twice_and_takes_other_columns() {
    let (mut session, scratch) = (MySql::shared().database("example_stock").await, Scratch::new());
    let table = "CREATE TABLE sku (id int PRIMARY KEY, name text, stock int, price int)";
    session.each(&[table, "INSERT INTO sku VALUES (7, 'pot', 35, 9)"]).await;
    let broker = RabbitMq::shared();
    let mut command = Command::new("sh");
    command
        .args(["-c", r#"exec "$0" "$1" "$2" < typed"#, env!("CARGO_BIN_EXE_stock_alert")])
        .args([MySql::shared().url_of("example_stock"), broker.url()])
        .current_dir(scratch.path())
        .stdout(scratch.log("out"));
    scratch.write("typed", "id price\nid stock price\n");
    let mut process = Process::spawn(&mut command);
    eventually("it reloads", async || scratch.read("out").contains("now delivering")).await;
    assert!(scratch.read("out").contains("the old columns stay: the rule \"low\" reads stock"));
    for stock in [31, 29, 20, 40, 10] {
        session.execute(&format!("UPDATE sku SET stock = {stock}")).await;
    }
    eventually("it alerts", async || broker.depth("alerts").await >= Some(2)).await;
    process.signal("INT");
    assert!(process.wait().await.success());
    let alerts = broker.drain("alerts").await;
    let is_of = |index: usize, stock| {
        let after = format!(r#""after":{{"id":7,"stock":{stock},"price":9}}"#);
        str::from_utf8(&alerts[index].data).unwrap().contains(&after)
    };
    assert!(alerts.len() == 2 && is_of(0, 29) && is_of(1, 10));
}

#[tokio::test(flavor = "multi_thread")]
async fn cache_follows_the_table_and_finishes_a_request_before_it_stops() {
    let mut session = MySql::shared().database("example_cache").await;
    session.execute("CREATE TABLE sku (id int PRIMARY KEY, name text); INSERT INTO sku VALUES (7, 'pot'), (8, 'cup')").await;
    let mut command = Command::new(env!("CARGO_BIN_EXE_cache"));
    command.args([&MySql::shared().url_of("example_cache"), "127.0.0.1:0"]).stdout(Stdio::piped());
    let mut service = Process::spawn(&mut command);
    let greeting = service.stdout().lines().next().unwrap().unwrap();
    let address = greeting.rsplit(' ').next().unwrap();
    let ask = |id: u8| {
        let mut socket = TcpStream::connect(address).unwrap();
        write!(socket, "GET /sku/{id} HTTP/1.0\r\n\r\n").unwrap();
        socket
    };
    let answer = |mut socket: TcpStream| {
        let mut text = String::new();
        socket.read_to_string(&mut text).map(|_| text).unwrap()
    };
    assert!(answer(ask(7)).ends_with("pot"));
    // What is not logged shows that the cache is used.
    session
        .execute(
            "SET sql_log_bin = 0; UPDATE sku SET name = 'unseen' WHERE id = 7; SET sql_log_bin = 1",
        )
        .await;
    assert!(answer(ask(7)).ends_with("pot"));
    session.execute("UPDATE sku SET name = 'jug' WHERE id = 7").await;
    eventually("it has the new name", async || answer(ask(7)).ends_with("jug")).await;
    session.execute("DELETE FROM sku WHERE id = 7").await;
    eventually("it is gone", async || answer(ask(7)).contains("404 Not Found")).await;

    session.execute("LOCK TABLES sku WRITE").await;
    let waiting = ask(8);
    let is_held = "db = 'example_cache' AND state LIKE 'Waiting for table%'";
    MySql::shared()
        .session()
        .await
        .until(&format!("SELECT 1 FROM information_schema.processlist WHERE {is_held}"))
        .await;
    service.signal("INT");
    eventually("it stops listening", async || TcpStream::connect(address).is_err()).await;
    session.execute("UNLOCK TABLES").await;
    assert!(answer(waiting).ends_with("cup") && service.wait().await.success());
}

#[tokio::test(flavor = "multi_thread")]
async fn search_finds_users_by_name_and_role() {
    let (mysql, search, scratch) =
        (MySql::shared(), cdc_testkit::OpenSearch::start(), Scratch::new());
    let mut session = mysql.database("example_search").await;
    let tables = "CREATE TABLE users (id int PRIMARY KEY, name text); CREATE TABLE roles LIKE users;
        CREATE TABLE user_role (user_id int, role_id int); INSERT INTO user_role VALUES (1, 5), (1, 6), (2, 5);
        INSERT INTO users VALUES (1, 'Ann Lee'), (2, 'Bob Lee'); INSERT INTO roles VALUES (5, 'editor'), (6, 'admin')";
    session.execute(tables).await;
    let mut command = Command::new(env!("CARGO_BIN_EXE_search"));
    let mut process = Process::spawn(command.current_dir(scratch.path()).args([
        mysql.url(),
        "example_search",
        &search.url(),
    ]));
    let admins = serde_json::json!({"bool": {"must": [{"match": {"name": "lee"}}, {"term": {"roles": "admin"}}]}});
    for (statement, expected) in
        [("DO 0", "1"), ("UPDATE user_role SET user_id = 2 WHERE role_id = 6", "2")]
    {
        session.execute(statement).await;
        let is_found = async || {
            search
                .search("people", admins.clone())
                .await
                .is_some_and(|all| all.keys().eq([expected]))
        };
        cdc_testkit::eventually(statement, is_found).await;
    }
    process.signal("INT");
    assert!(process.wait().await.success());
}

#[tokio::test]
async fn warehouse_prints_the_merge_of_what_it_has_loaded() {
    let (mysql, spark, scratch) = (MySql::shared(), cdc_testkit::Spark::start(), Scratch::new());
    let mut session = mysql.database("example_lake").await;
    let mut command = Command::new(env!("CARGO_BIN_EXE_warehouse"));
    command.arg(mysql.url_of("example_lake")).arg(scratch.path());
    for (statements, expected) in [
        ("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)", ["1", "2"]),
        ("UPDATE t SET id = 3 WHERE id = 1", ["2", "3"]),
    ] {
        session.execute(statements).await;
        spark.run(&cdc_testkit::run(&mut command)).await;
        assert_eq!(spark.lines("SELECT id FROM example_lake.t ORDER BY id").await, expected);
    }
}
