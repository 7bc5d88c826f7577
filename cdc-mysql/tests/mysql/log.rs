//! What is captured from the log, and what stops the pipeline.

use cdc_core::{Batch, Event, Value};
use cdc_mysql::MySqlSource;
use cdc_testkit::{Capture, MySql, Server, Version, capture::lines};

use crate::capture::capture_of;

const TABLES: &str = "CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE u (id int)";

#[tokio::test]
async fn transactions_arrive_in_commit_order_with_their_time_and_origin() {
    let server = MySql::shared();
    let (capture, mut first) = capture_of(server, "ordered", TABLES).await;
    let mut second = server.session().await;
    let now = "SELECT CAST(UNIX_TIMESTAMP(NOW(6)) * 1000000 AS signed)";
    first
        .execute(
            "BEGIN; INSERT INTO t VALUES (1, 1); SAVEPOINT s; INSERT INTO t VALUES (9, 9); \
             ROLLBACK TO s; UPDATE t SET id = 4",
        )
        .await;
    second
        .execute("INSERT INTO ordered.u VALUES (2); BEGIN; DELETE FROM ordered.u; ROLLBACK")
        .await;
    let earliest: i64 = first.text(now).await.parse().unwrap();
    first.execute("COMMIT").await;
    let latest: i64 = first.text(now).await.parse().unwrap();

    let batches = capture.batches().await;
    assert_eq!(
        batches.iter().flat_map(lines).collect::<Vec<_>>(),
        [
            "insert u [Int(2)]",
            "insert t [Int(1), Int(1)]",
            "update t [Int(1), Int(1)] [Int(4), Int(1)]"
        ]
    );
    let commits: Vec<_> = batches
        .iter()
        .flat_map(Batch::events)
        .filter_map(|event| if let Event::Commit(commit) = event { Some(commit) } else { None })
        .collect();
    assert_eq!(commits.len(), 2);
    assert!((earliest..=latest).contains(&commits[1].committed_at().unix_micros().unwrap()));
    let thread = Value::UInt(first.text("SELECT CONNECTION_ID()").await.parse().unwrap());
    assert!(commits[1].details().any(|detail| detail == ("thread", thread)));
}

#[tokio::test]
async fn ids_are_distinct_and_depend_on_neither_the_run_nor_the_filter() {
    let with_gtids = MySql::start(MySql::GTID);
    for server in [MySql::shared(), &with_gtids] {
        let (mut capture, mut session) = capture_of(server, "ids", TABLES).await;
        session
            .execute(
                "BEGIN; INSERT INTO u VALUES (1), (1); INSERT INTO t VALUES (1, 1); DELETE FROM \
                 u; DELETE FROM t; COMMIT; INSERT INTO t VALUES (1, 1)",
            )
            .await;
        let ids = async |capture: &Capture<cdc_mysql::MySqlSource>| {
            let (batches, outcome) = capture.run(false).await;
            outcome.unwrap();
            batches
                .iter()
                .flat_map(|batch| batch.changes())
                .map(|change| (change.meta().id().to_string(), change.table().to_string()))
                .collect::<Vec<_>>()
        };
        let mut all = ids(&capture).await;
        assert_eq!(all.iter().map(|(id, _)| id).collect::<std::collections::HashSet<_>>().len(), 7);
        assert!(all.iter().all(|(id, _)| id.len() <= 64));
        assert_eq!(ids(&capture).await, all);

        capture.source = capture.source.exclude_tables(["ids.u"]);
        all.retain(|(_, table)| table == "ids.t");
        assert_eq!(ids(&capture).await, all);
    }
}

#[tokio::test]
async fn tables_are_chosen_by_glob_by_regex_or_by_the_url() {
    let server = MySql::shared();
    let names = ["orders_1", "orders_22", "orders_x", "tmp_a", "we.ird`'\\"];
    let quoted = names.map(|name| format!("`{}`", name.replace('`', "``")));
    let mut session = server.database("chosen-db").await;
    session
        .execute(&quoted.each_ref().map(|name| format!("CREATE TABLE {name} (id int);")).concat())
        .await;

    let source = MySqlSource::new(server.url()).unwrap();
    let cases = [
        (source.clone().tables([r"/chosen-db\.orders_\d+/", "chosen-db.we*"]), vec![0, 1, 4]),
        (source.tables(["chosen-*.*"]).exclude_tables(["*.tmp_?", "/.*_[0-9]{2}/"]), vec![0, 2, 4]),
        (MySqlSource::new(&format!("{}/chosen-db", server.url())).unwrap(), vec![0, 1, 2, 3, 4]),
    ];
    for (source, expected) in cases {
        let capture = Capture::start(source).await;
        session
            .execute(
                &quoted.each_ref().map(|name| format!("INSERT INTO {name} VALUES (1);")).concat(),
            )
            .await;
        assert_eq!(
            capture.lines().await,
            expected
                .iter()
                .map(|index| format!("insert {} [Int(1)]", names[*index]))
                .collect::<Vec<_>>()
        );
    }
}

#[tokio::test]
async fn truncates_and_drops_are_delivered_however_they_are_spelled() {
    let (capture, mut session) =
        capture_of(MySql::shared(), "emptied", &format!("{TABLES}; CREATE TABLE `é` (id int)"))
            .await;
    session.execute("/* why */ TRUNCATE TABLE `emptied`.t; SET NAMES latin1").await;
    session.try_execute(b"truncate \xe9").await.unwrap();
    session
        .execute(
            "DROP TABLE u; CREATE TEMPORARY TABLE t (id int); DROP TABLE t; INSERT INTO t VALUES \
             (1, 1); DROP DATABASE emptied",
        )
        .await;
    assert_eq!(
        capture.lines().await,
        ["truncate t", "truncate é", "drop u", "insert t [Int(1), Int(1)]", "drop t", "drop é"]
    );
}

#[tokio::test]
async fn other_engines_and_logging_options_make_no_difference() {
    let server = MySql::start(&["--binlog-rows-query-log-events=ON", "--binlog-checksum=NONE"]);
    let setup = "CREATE TABLE m (id int) ENGINE = MyISAM; CREATE TABLE p (id int) PARTITION BY \
                 HASH (id) PARTITIONS 2";
    let capture = Capture::start(MySqlSource::new(server.url()).unwrap().ddl(false)).await;
    let mut session = server.database("options").await;
    session
        .execute(&format!(
            "{setup}; INSERT INTO m VALUES (1); INSERT INTO p VALUES (2); UPDATE p SET id = 3"
        ))
        .await;
    session
        .execute(
            "SET GLOBAL binlog_checksum = 'CRC32'; CREATE USER someone; INSERT INTO \
             mysql.time_zone VALUES (1, 'N'); ANALYZE TABLE p; DELETE FROM m",
        )
        .await;
    assert_eq!(
        capture.lines().await,
        [
            "insert m [Int(1)]",
            "insert p [Int(2)]",
            "update p [Int(2)] [Int(3)]",
            "delete m [Int(1)]"
        ]
    );
}

async fn a_write_that_is_logged_as_a_statement_stops_it_if_the_table_is_captured(version: Version) {
    let server = MySql::start_of(version, &[]);
    server.database("beside").await.execute(TABLES).await;
    let writes = [
        "UPDATE t SET id = 2",
        "/* why */ INSERT IGNORE INTO `stops`.`t` VALUES (2, 2)",
        "DELETE a FROM beside.u AS b JOIN t AS a",
        "USE beside; REPLACE stops.t SET id = 3",
    ];
    for write in writes {
        let (mut capture, mut session) = capture_of(&server, "stops", TABLES).await;
        let harmless = "INSERT INTO beside.u VALUES (@v + RAND())";
        session.execute(&format!("SET binlog_format = 'STATEMENT', @v = 1; {harmless}")).await;
        server.session().await.execute("INSERT INTO stops.t VALUES (1, 1)").await;
        session.execute(write).await;
        let delivered = capture.stops_with("names stops.t as a statement").await;
        assert_eq!(delivered, ["insert t [Int(1), Int(1)]"]);

        // The way forward that the hint gives.
        capture.source = capture.source.exclude_tables(["stops.t"]);
        server.session().await.execute("INSERT INTO stops.u VALUES (1)").await;
        assert_eq!(capture.lines().await, ["insert u [Int(1)]"]);
    }
}

crate::on_each_version!(a_write_that_is_logged_as_a_statement_stops_it_if_the_table_is_captured);
