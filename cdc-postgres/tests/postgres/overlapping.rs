//! DDL beside a running stream and other sessions' open transactions.

use cdc_testkit::{Postgres, Server, Session};

use crate::{capture::source, mirrored::Mirrored};

const PARTED: &str = "CREATE TABLE t (id int PRIMARY KEY, a int) PARTITION BY RANGE (id); \
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10); INSERT INTO t VALUES (1, 1)";

#[tokio::test]
async fn the_oldest_server_follows_a_table_that_was_written_before_it_is_attached_or_detached() {
    let server = Postgres::start(Postgres::OLDEST, &[]);
    let mut mirrored = Mirrored::new(&server, "relinked", PARTED).await;
    let mut stream = mirrored.capture.live().await;
    for statement in [
        "CREATE TABLE public.p (LIKE t INCLUDING ALL); INSERT INTO public.p VALUES (10); INSERT INTO t VALUES (2)",
        "ALTER TABLE t ATTACH PARTITION public.p DEFAULT",
        "INSERT INTO t VALUES (11); UPDATE t SET a = 9 WHERE id = 10",
        "ALTER TABLE t DETACH PARTITION public.p",
        "INSERT INTO public.p VALUES (12); INSERT INTO t VALUES (3)",
        "INSERT INTO public.p VALUES (13); INSERT INTO t VALUES (4)",
    ] {
        mirrored.session.execute(statement).await;
        mirrored.converge(&mut stream).await;
    }
    assert_eq!(stream.status().retries(), 0);
}

#[tokio::test]
async fn a_row_that_commits_in_its_types_old_form_is_healed() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let setup = "CREATE TYPE pair AS (a int, b int); CREATE TABLE t (id int PRIMARY KEY, p pair); \
        CREATE TABLE marker (id int PRIMARY KEY)";
    let mut mirrored = Mirrored::new(&server, "late_form", setup).await;
    let mut writer = Session::to(&server.url_of("late_form")).await;
    writer.execute("BEGIN; INSERT INTO t VALUES (1, '(1,1)')").await;
    mirrored
        .session
        .execute("ALTER TYPE pair ADD ATTRIBUTE c int; ALTER TABLE marker ADD seen int")
        .await;

    // The one table's change is delivered, and the other's waits.
    let mut stream = mirrored.capture.live().await;
    let lines = cdc_testkit::capture::lines;
    let mut delivered = Vec::new();
    while delivered.is_empty() {
        let batch = cdc_testkit::soon(stream.try_next()).await.unwrap().unwrap();
        mirrored.copy.apply(&batch);
        stream.commit(&batch);
        delivered = lines(&batch);
    }
    assert_eq!(delivered, [r#"alter marker [AddColumn("seen")]"#]);
    writer.execute("COMMIT").await;
    mirrored.converge(&mut stream).await;
}

#[tokio::test]
async fn a_partition_whose_detachment_was_interrupted_is_a_table_of_its_own() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let mut mirrored = Mirrored::new(&server, "pending", PARTED).await;
    let mut reader = Session::to(&server.url_of("pending")).await;
    reader.execute("BEGIN; SELECT FROM t").await;
    mirrored.session.execute("SET lock_timeout = 50").await;
    mirrored
        .session
        .try_execute("ALTER TABLE t DETACH PARTITION low CONCURRENTLY")
        .await
        .unwrap_err();
    reader.execute("COMMIT").await;
    assert_eq!(mirrored.reads_after(&[]).await, 1);
    assert_eq!(mirrored.reads_after(&["UPDATE low SET a = 2"]).await, 0);
    assert_eq!(mirrored.reads_after(&["ALTER TABLE t DETACH PARTITION low FINALIZE"]).await, 0);
}

#[tokio::test]
async fn a_partition_whose_rows_came_only_by_a_read_takes_them_with_it() {
    let server = Postgres::shared();
    let mut session = server.database("read_only").await;
    let setup = "CREATE TABLE high PARTITION OF t DEFAULT; CREATE PUBLICATION theirs FOR TABLE t WITH (publish_via_partition_root)";
    session.each(&[PARTED, setup]).await;
    let mut mirrored = Mirrored::unstarted(
        "read_only",
        source(server, "read_only").publication("theirs"),
        session,
    );
    mirrored.catch_up().await;
    let unseen = [
        "ALTER PUBLICATION theirs DROP TABLE t",
        "INSERT INTO t VALUES (10)",
        "ALTER PUBLICATION theirs ADD TABLE t",
    ];
    assert_eq!(mirrored.reads_after(&unseen).await, 2);
    assert_eq!(mirrored.reads_after(&["DROP TABLE high"]).await, 1);
}

#[tokio::test]
async fn catching_up_reads_a_table_whose_counts_a_session_in_a_transaction_may_hold() {
    let server = Postgres::start(Postgres::NEWEST, &[]);
    let mut mirrored =
        Mirrored::new(&server, "unreported", "CREATE TABLE t (n int); INSERT INTO t VALUES (1)")
            .await;
    let mut writer = Session::to(&server.url_of("unreported")).await;
    writer.execute("BEGIN; UPDATE t SET n = 2; COMMIT; BEGIN").await;
    assert_eq!(mirrored.reads_after(&[]).await, 1);
}

#[tokio::test]
async fn a_new_partition_that_an_older_transaction_changes_while_it_is_detached_is_healed() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let mut mirrored = Mirrored::new(&server, "reattached", PARTED).await;
    mirrored.session.execute("CREATE TABLE high PARTITION OF t DEFAULT").await;
    let mut older = Session::to(&server.url_of("reattached")).await;
    older.execute("BEGIN; SELECT pg_current_xact_id()").await;
    mirrored.session.execute("INSERT INTO t VALUES (10), (11)").await;
    older.execute("ALTER TABLE t DETACH PARTITION high; DELETE FROM high WHERE id = 10").await;
    older.execute("ALTER TABLE t ATTACH PARTITION high DEFAULT; COMMIT").await;
    assert_eq!(mirrored.reads_after(&[]).await, 2);
}

#[tokio::test]
async fn a_new_partition_that_an_idle_transaction_attaches_again_is_healed() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let mut mirrored = Mirrored::new(&server, "idled", PARTED).await;
    let mut older = Session::to(&server.url_of("idled")).await;
    older.execute("BEGIN; SELECT pg_current_xact_id()").await;
    let unseen = [
        "CREATE TABLE high PARTITION OF t DEFAULT",
        "INSERT INTO t VALUES (10), (11)",
        "ALTER TABLE t DETACH PARTITION high; DELETE FROM high WHERE id = 10",
    ];
    mirrored.session.each(&unseen).await;
    older.execute("ALTER TABLE t ATTACH PARTITION high DEFAULT; COMMIT").await;
    assert_eq!(mirrored.reads_after(&[]).await, 2);
}

#[tokio::test]
async fn a_table_that_comes_and_goes_between_two_surveys_is_dropped() {
    let server = Postgres::shared();
    let mut session = server.database("fleeting").await;
    session
        .execute("CREATE PUBLICATION theirs FOR ALL TABLES WITH (publish_via_partition_root)")
        .await;
    let mut mirrored =
        Mirrored::unstarted("fleeting", source(server, "fleeting").publication("theirs"), session);
    mirrored.catch_up().await;
    let mut stream = mirrored.capture.live().await;
    mirrored.session.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)").await;
    // It is read only once it has a baseline.
    while mirrored.copy.reads == 0 {
        let batch = cdc_testkit::soon(stream.try_next()).await.unwrap().unwrap();
        mirrored.copy.apply(&batch);
        stream.commit(&batch);
    }
    mirrored.session.execute("DROP TABLE t").await;
    mirrored.converge(&mut stream).await;
}
