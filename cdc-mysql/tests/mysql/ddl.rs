//! The events that DDL gives, and what happens when it cannot be read.

use cdc_core::Event;
use cdc_testkit::{
    Capture, MySql, Server, Version,
    capture::{lines, next_lines},
};

use crate::capture::{capture_of, inserts, source};

const TABLE: &str = "CREATE TABLE t (id int)";
/// MariaDB takes it, and the parser does not.
const UNREADABLE: &str = "COMMENT '' SEQUENCE = 0";

async fn each_kind_of_change_arrives_in_order_and_alone(version: Version) {
    let (capture, mut session) = capture_of(MySql::shared_of(version), "life", "DO 0").await;
    let steps = [
        ("CREATE TABLE t (a int, b int)", "create t"),
        ("INSERT INTO t VALUES (1, 2)", "insert t [Int(1), Int(2)]"),
        (
            "ALTER TABLE t DROP a, CHANGE b a bigint, ADD b int DEFAULT 3",
            r#"alter t [DropColumn("a"), RenameColumn("b", "a"), AlterColumn("a"), AddColumn("b")]"#,
        ),
        ("DELETE FROM t", "delete t [Int(2), Int(3)]"),
        ("CREATE INDEX i ON t (a)", "life.t: CREATE INDEX i ON t (a)"),
        ("RENAME TABLE t TO u", "alter t to u []"),
        ("TRUNCATE u", "truncate u"),
        ("DROP TABLE u", "drop u"),
    ];
    session.each(&steps.map(|(statement, _)| statement)).await;
    let batches = capture.batches().await;
    let lines: Vec<_> = batches.iter().flat_map(lines).collect();
    assert_eq!(lines, steps.map(|(_, line)| line));

    let mut statements = Vec::new();
    for batch in &batches {
        for event in batch.events() {
            if let Event::Schema(_, change) = event {
                assert_eq!(batch.change_count(), 0);
                statements.extend(change.statement());
            }
        }
    }
    assert_eq!(statements[..3], [0, 2, 5].map(|step| steps[step].0));
}

crate::on_each_version!(each_kind_of_change_arrives_in_order_and_alone);

/// As gh-ost and pt-online-schema-change do it. The reader may first start at any point.
async fn a_shadow_table_is_followed_when_it_is_swapped_in(version: Version) {
    let server = MySql::shared_of(version);
    let steps = [
        "CREATE TABLE t (id int PRIMARY KEY, e enum('a','b')); INSERT INTO t VALUES (1, 'a')",
        "CREATE /* gh-ost */ TABLE `swap`.`_t_gho` LIKE `swap`.`t`",
        "ALTER /* gh-ost */ TABLE _t_gho MODIFY e enum('b','a'), ADD n int DEFAULT 7 FIRST",
        "INSERT IGNORE INTO _t_gho (id, e) SELECT * FROM t",
    ];
    for steps_before in 1..=steps.len() {
        let (mut session, (early, late)) =
            (server.database("swap").await, steps.split_at(steps_before));
        session.each(early).await;
        let capture = Capture::start(source(server.url(), "swap").tables(["swap.t"])).await;
        session.each(late).await;
        session
            .execute("RENAME /* gh-ost */ TABLE t TO _t_del, _t_gho TO t; DROP TABLE _t_del")
            .await;
        // No definition is left to be read from the server.
        session.execute("DELETE FROM t; DROP TABLE t").await;
        assert_eq!(
            capture.lines().await,
            [
                r#"alter t [AlterColumn("e"), AddColumn("n")] unlogged"#,
                r#"delete t [Int(7), Int(1), Text("a")]"#,
                "drop t"
            ]
        );
    }
}

crate::on_each_version!(a_shadow_table_is_followed_when_it_is_swapped_in);

async fn what_changes_rows_without_logging_them_says_so(version: Version) {
    let setup = "CREATE TABLE t (id int, d decimal(5,2)) PARTITION BY LIST (id) (PARTITION a \
                 VALUES IN (1), PARTITION b VALUES IN (2)); INSERT INTO t VALUES (1, 1.25), (2, \
                 1.25)";
    let (capture, mut session) = capture_of(MySql::shared_of(version), "rewritten", setup).await;
    let mut stream = capture.live().await;
    for (clause, expected) in [
        ("MODIFY d decimal(7,2)", r#"alter t [AlterColumn("d")]"#),
        ("MODIFY d decimal(7,1)", r#"alter t [AlterColumn("d")] unlogged"#),
        ("TRUNCATE PARTITION a", "alter t [] unlogged"),
        ("DROP PARTITION b", "alter t [] unlogged"),
    ] {
        session.execute(&format!("ALTER TABLE t {clause}")).await;
        assert_eq!(next_lines(&mut stream, 1).await, [expected]);
    }
    assert_eq!(stream.status().warnings().get("mysql_rows_rewritten"), Some(&3));
}

crate::on_each_version!(what_changes_rows_without_logging_them_says_so);

#[tokio::test]
async fn an_unreadable_statement_on_anything_else_is_passed_over() {
    let server = MySql::shared_of(Version::MariaDb);
    let (mut capture, mut session) = capture_of(server, "unread", TABLE).await;
    capture.source = capture.source.tables(["unread.t"]);
    session
        .each(&[
            &format!("CREATE TABLE u LIKE t; ALTER TABLE u {UNREADABLE}; INSERT INTO u VALUES (0)"),
            "ALTER TABLE u ADD SYSTEM VERSIONING; DROP TABLE u",
            "CREATE PROCEDURE p() BEGIN DELETE FROM t; DROP TABLE t; END",
            "SET sql_mode = 'ORACLE'",
            "CREATE PACKAGE k AS PROCEDURE t; END",
            "INSERT INTO t VALUES (1)",
        ])
        .await;
    assert_eq!(capture.lines().await, inserts([1]));
}

#[tokio::test]
async fn on_a_captured_table_the_server_is_asked_and_failing_that_it_stops() {
    let server = MySql::shared_of(Version::MariaDb);
    let (mut capture, mut session) = capture_of(server, "asked", TABLE).await;
    session
        .execute(&format!("ALTER TABLE t ADD a int, {UNREADABLE}; INSERT INTO t VALUES (1, 2)"))
        .await;
    let mut stream = capture.live().await;
    assert_eq!(
        next_lines(&mut stream, 2).await,
        [r#"alter t [AddColumn("a")] unlogged"#, "insert t [Int(1), Int(2)]"]
    );
    assert_eq!(stream.status().warnings().get("mysql_ddl_unreadable"), Some(&1));
    stream.close().await.unwrap();

    session.execute(&format!("ALTER TABLE t DROP a, {UNREADABLE}; ALTER TABLE t ADD b int")).await;
    for expected in ["cannot follow a statement on asked.t", "SEQUENCE", "Exclude the table"] {
        assert!(capture.stops_with(expected).await.is_empty());
    }
    capture.source = capture.source.exclude_tables(["asked.t"]);
    assert!(capture.lines().await.is_empty());
    capture.source = source(server.url(), "asked");
    session.execute("DELETE FROM t").await;
    assert_eq!(capture.lines().await, ["delete t [Int(1), Null]"]);
}

#[tokio::test]
async fn with_full_metadata_it_never_stops() {
    let server = MySql::start_of(Version::MariaDb, &["--binlog-row-metadata=FULL"]);
    let (capture, mut session) = capture_of(&server, "d", TABLE).await;
    session.execute(&format!("ALTER TABLE t ADD e enum('é') FIRST, {UNREADABLE}")).await;
    session.execute("INSERT INTO t VALUES (1, 2); DROP TABLE t").await;
    // The statement itself is passed on first, since its effect is not yet known.
    assert_eq!(
        capture.lines().await[1..],
        [r#"alter t [AddColumn("e")] unlogged"#, r#"insert t [Text("é"), Int(2)]"#, "drop t"]
    );
}

async fn a_label_that_the_log_hides_is_never_delivered_as_a_question_mark(version: Version) {
    let server = MySql::start_of(version, &[]);
    let setup = "SET NAMES utf8mb4; CREATE TABLE t (e enum('a', '😀')); INSERT INTO t VALUES (2)";
    let (capture, mut session) = capture_of(&server, "d", setup).await;
    session.execute("CREATE TABLE u AS SELECT * FROM t").await;
    assert_eq!(capture.lines().await, ["create u", r#"insert u [Text("😀")]"#]);
    session.execute("CREATE TABLE v AS SELECT * FROM t; DROP TABLE v").await;
    assert!(capture.stops_with("it may hide a label of column e").await.is_empty());
}

crate::on_each_version!(a_label_that_the_log_hides_is_never_delivered_as_a_question_mark);

async fn options_choose_the_statements_that_are_passed_on(version: Version) {
    let server = MySql::start_of(version, &[]);
    let (mut capture, mut session) = capture_of(&server, "d", TABLE).await;
    session
        .each(&[
            "CREATE USER u IDENTIFIED BY 'secret'",
            "GRANT SELECT ON d.t TO u",
            "SET PASSWORD FOR u = ''",
            "CREATE VIEW v AS SELECT 1",
            "CREATE DATABASE other",
            "ALTER TABLE t ADD a int",
            "INSERT INTO t VALUES (1, 2); TRUNCATE t",
        ])
        .await;
    let count = |lines: &[String], text| lines.iter().filter(|line| line.contains(text)).count();
    let usual = capture.source.clone();
    for (source, expected, total) in [
        (usual.clone(), [1, 1, 0, 0], 2),
        (usual.clone().ddl(false), [0; 4], 0),
        (usual.account_statements(true), [1; 4], 5),
    ] {
        capture.source = source;
        let lines: Vec<_> = capture.run(false).await.0.iter().flat_map(lines).collect();
        let (others, rows) = lines.split_at(lines.len() - 2);
        assert_eq!(rows, ["insert t [Int(1), Int(2)]", "truncate t"]);
        let found = ["d.v: CREATE", "alter t", "CREATE USER", "GRANT"].map(|it| count(others, it));
        assert_eq!((found, others.len()), (expected, total), "{others:#?}");
    }
}

crate::on_each_version!(options_choose_the_statements_that_are_passed_on);
