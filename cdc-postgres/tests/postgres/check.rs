use cdc_core::Pipeline;
use cdc_postgres::PostgresSource;
use cdc_testkit::{
    Capture, Postgres, Server, Session,
    capture::{assert_fatal, assert_found, check},
    eventually, soon,
};

use crate::{capture::source, mirrored::Mirrored};

#[tokio::test]
async fn every_problem_is_reported_at_once_and_its_statement_fixes_it() {
    let settings = ["wal_level = minimal", "max_wal_senders = 0", "max_replication_slots = 0"];
    let mut server = Postgres::start(Postgres::usual(), &settings);
    let mut session = server.database("shop").await;
    session
        .execute(
            r#"CREATE ROLE "o'k" LOGIN; GRANT ALL ON SCHEMA shop TO "o'k"; CREATE TABLE "Foreign" (n int PRIMARY KEY);
               SET ROLE "o'k"; CREATE TABLE keyless (n int); CREATE UNLOGGED TABLE scratch (n int PRIMARY KEY)"#,
        )
        .await;
    let source = PostgresSource::new(&format!("postgres://o'k@{}/shop", server.address())).unwrap();
    let findings = check(source.clone()).await.unwrap();
    assert_found(
        &findings,
        &[
            "error: wal_level is minimal",
            "error: max_wal_senders is 0",
            "error: all 0 of max_replication_slots",
            "error: role \"o'k\" lacks REPLICATION",
            "error: role \"o'k\" cannot create publications",
            "error: only the owner of shop.\"Foreign\"",
            "warning: shop.scratch is not in the log",
            "warning: shop.keyless has no replica identity",
        ],
    );
    let refusal = Pipeline::builder("test").source(source.clone()).stream().await.err().unwrap();
    assert_fatal(refusal, "ALTER SYSTEM SET wal_level = logical");

    let mut session = Session::to(&server.url_of("shop")).await;
    for finding in findings {
        session.execute(finding.fix().split(';').next().unwrap()).await;
    }
    assert_eq!(
        session.text("SELECT pg_has_role('o''k', 'postgres', 'MEMBER')::text").await,
        "false"
    );
    server.restart(true).await;
    assert_found(&check(source.clone()).await.unwrap(), &[]);
    Capture::start(source).await;
}

#[tokio::test]
async fn a_given_slot_and_publication_are_checked_against_the_filter() {
    let server = Postgres::shared();
    let mut session = server.database("checked").await;
    session
        .execute(
            "CREATE TABLE absent (n int PRIMARY KEY); CREATE TABLE t (n int PRIMARY KEY) PARTITION BY LIST (n); \
             CREATE TABLE p PARTITION OF t DEFAULT; CREATE PUBLICATION narrow FOR TABLE t WITH (publish = 'insert')",
        )
        .await;
    let source = source(server, "checked");
    assert_fatal(
        check(source.clone().slot("checked")).await.unwrap_err(),
        "needs an existing publication",
    );
    assert_found(
        &check(source.clone().tables(["checked.p"])).await.unwrap(),
        &["warning: checked.p matches no table"],
    );
    let cases: [(_, &[&str]); 2] = [
        (
            "missing",
            &[
                "error: slot checked does not exist",
                "error: publication \"missing\" does not exist",
            ],
        ),
        (
            "narrow",
            &[
                "error: publication \"narrow\" sends partitions",
                "warning: checked.absent is not in",
                "error: publication \"narrow\" leaves out",
            ],
        ),
    ];
    for (publication, expected) in cases {
        let source = source.clone().slot("checked").publication(publication);
        let findings = check(source.clone()).await.unwrap();
        assert_found(&findings, expected);
        for finding in findings.iter().rev() {
            session.execute(finding.fix().split(';').next().unwrap()).await;
        }
        assert_found(&check(source).await.unwrap(), &[]);
    }
}

#[tokio::test]
async fn it_refuses_to_count_as_a_synchronous_standby() {
    let server =
        Postgres::start(Postgres::usual(), &["synchronous_standby_names = 'ANY 1 (a, *)'"]);
    let source = PostgresSource::new(server.url()).unwrap();
    assert_fatal(
        Pipeline::builder("test").source(source).stream().await.err().unwrap(),
        "commits could wait",
    );
}

#[tokio::test]
async fn a_log_that_a_slot_can_keep_without_limit_is_reported_with_its_statement() {
    let server = Postgres::start(Postgres::usual(), &["max_slot_wal_keep_size = -1"]);
    let mut session = server.database("unlimited").await;
    session.execute("CREATE TABLE t (n int PRIMARY KEY)").await;
    let capture = Capture::unstarted(source(&server, "unlimited"));
    let findings = capture.builder().check().await.unwrap();
    assert_found(&findings, &["warning: max_slot_wal_keep_size is unlimited"]);
    session.each(&findings[0].fix().split(';').take(2).collect::<Vec<_>>()).await;
    session.until("SELECT WHERE current_setting('max_slot_wal_keep_size') <> '-1'").await;
    assert_found(&capture.builder().check().await.unwrap(), &[]);
}

#[tokio::test]
async fn a_publication_that_can_crash_postgres_14_is_named_and_our_own_cannot() {
    let server = Postgres::start(Postgres::OLDEST, &[]);
    let setup = "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p PARTITION OF t DEFAULT; \
        CREATE PUBLICATION theirs FOR ALL TABLES WITH (publish_via_partition_root = true)";
    let mut mirrored = Mirrored::new(&server, "shop", setup).await;
    let findings = check(source(&server, "shop").publication("theirs")).await.unwrap();
    assert_found(&findings, &["warning: publication \"theirs\" is of all tables"]);
    let history = [
        "INSERT INTO t VALUES (1)",
        "ALTER TABLE t DETACH PARTITION p",
        "DROP TABLE t",
        "INSERT INTO p VALUES (2)",
    ];
    mirrored.reads_after(&history).await;
}

#[tokio::test]
async fn a_pipeline_gets_past_a_crash_of_postgres_14_or_else_stops() {
    let server = Postgres::start(Postgres::OLDEST, &[]);
    let table = "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p PARTITION OF t DEFAULT";
    let mut session = server.database("shop").await;
    session.execute(table).await;
    session
        .execute(
            "CREATE PUBLICATION theirs FOR ALL TABLES WITH (publish_via_partition_root = true)",
        )
        .await;
    let theirs = source(&server, "shop").publication("theirs");
    let mut mirrored = Mirrored::unstarted("shop", theirs, session);
    mirrored.reads_after(&["INSERT INTO t VALUES (0)"]).await;

    // A row from before the detach is checkpointed, so one crash is all.
    let mut stream = mirrored.capture.live().await;
    mirrored.session.execute("INSERT INTO t VALUES (1)").await;
    mirrored.converge(&mut stream).await;
    let history = "ALTER TABLE t DETACH PARTITION p; DROP TABLE t; INSERT INTO p VALUES (2)";
    mirrored.session = after_crash(&server, &mut mirrored.session, history).await;
    mirrored.converge(&mut stream).await;

    // Here every connection has to decode one.
    mirrored.session.execute(&format!("DROP TABLE p; {table}")).await;
    mirrored.converge(&mut stream).await;
    let history = format!("INSERT INTO t VALUES (1); {history}");
    after_crash(&server, &mut mirrored.session, &history).await;
    let error = loop {
        match soon(stream.try_next()).await {
            Ok(batch) => stream.commit(&batch.unwrap()),
            Err(error) => break error,
        }
    };
    assert_fatal(error, "the server crashed 2 times while it decoded publication \"theirs\"");
}

/// Runs a transaction whose decoding crashes the server, and returns a session on the recovered one.
async fn after_crash(server: &Postgres, session: &mut Session, transaction: &str) -> Session {
    // The crash can come before the answer.
    let _ = session.try_execute(transaction).await;
    eventually("it crashes", async || session.try_execute("SELECT").await.is_err()).await;
    let url = server.url_of("shop");
    eventually("it recovers", async || Session::open(&url).await.is_ok()).await;
    let mut session = Session::to(&url).await;
    session.execute("SET search_path = shop").await;
    session
}
