//! Which version of a row is left, and with what values.

use cdc_testkit::{ClickHouse, Mirror, MySql, Postgres, Server, Session, from_each_source};

async fn the_last_commit_wins(server: &impl Server) {
    let setup =
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0), (2, 0), (4, 0)";
    let mut mirror = Mirror::of(server, "order", setup).await;
    mirror.check().await;
    let burst: String =
        (1..500).rev().map(|n| format!("UPDATE t SET n = {n} WHERE id = 1;")).collect();
    mirror.follows(&[&burst, "UPDATE t SET id = 9 WHERE id = 4"]).await;
    mirror
        .follows(&[
            "UPDATE t SET id = 4 WHERE id = 9",
            "DELETE FROM t WHERE id = 1",
            "INSERT INTO t VALUES (1, 5)",
        ])
        .await;

    let mut early = Session::to(&server.url_of(&mirror.name)).await;
    early.execute("BEGIN; INSERT INTO t VALUES (3, 0)").await;
    mirror.each(&["UPDATE t SET n = 1 WHERE id = 2"]).await;
    early.execute("UPDATE t SET n = 2 WHERE id = 2; COMMIT").await;
    mirror.follows(&[]).await;
}

from_each_source!(the_last_commit_wins);

async fn equal_rows_with_no_key_stay_apart(server: &impl Server) {
    let setup =
        "CREATE TABLE bag (a int, b text); INSERT INTO bag VALUES (1, 'x'), (1, 'x'), (NULL, NULL)";
    let mut mirror = Mirror::of(server, "keyless", setup).await;
    mirror.each(&[mirror.either("DO 0", "ALTER TABLE bag REPLICA IDENTITY FULL")]).await;
    mirror.check().await;
    let one = mirror.either("a = 1 LIMIT 1", "ctid = (SELECT ctid FROM bag WHERE a = 1 LIMIT 1)");
    let (update, delete) =
        (format!("UPDATE bag SET a = 2 WHERE {one}"), format!("DELETE FROM bag WHERE {one}"));
    mirror
        .follows(&["INSERT INTO bag SELECT * FROM bag", "INSERT INTO bag SELECT * FROM bag"])
        .await;

    let state = mirror.project.folder.join("state");
    let copy = |from: &str, to: &str| {
        let _ = std::fs::remove_dir_all(state.with_file_name(to));
        cdc_testkit::run(
            std::process::Command::new("cp")
                .arg("-R")
                .args([from, to].map(|it| state.with_file_name(it))),
        );
    };
    copy("state", "earlier");
    mirror
        .follows(&[
            &delete,
            &update,
            "INSERT INTO bag VALUES (1, 'x')",
            &delete,
            "DELETE FROM bag WHERE a IS NULL",
        ])
        .await;
    mirror.query("OPTIMIZE TABLE $db.bag FINAL").await;
    // A Postgres slot cannot go back. The crash tests replay it.
    if mirror.either("replays", "") == "replays" {
        copy("earlier", "state");
    }
    mirror.check().await;
    mirror.follows(&["TRUNCATE bag", "INSERT INTO bag VALUES (1, 'x'), (1, 'x')", &delete]).await;
    mirror.project.request_snapshot("*");
    assert!(mirror.check().await.contains("snapshot"));
}

from_each_source!(equal_rows_with_no_key_stay_apart);

#[tokio::test(flavor = "multi_thread")]
async fn a_row_with_no_key_is_deleted_whatever_its_last_byte() {
    let rows: Vec<_> = (0..=255).map(|byte| format!("(x'{byte:02x}')")).collect();
    let setup = format!("CREATE TABLE bag (b blob); INSERT INTO bag VALUES {}", rows.join(", "));
    let mut mirror = Mirror::of(MySql::shared(), "last_byte", &setup).await;
    mirror.check().await;
    mirror.follows(&["DELETE FROM bag WHERE b <> 'a'"]).await;
}

async fn unsent_values_come_from_one_lookup(server: &impl Server) {
    let setup = "CREATE TABLE t (id int, part varchar(9), n int, big text, PRIMARY KEY (part, id))";
    let mut mirror = Mirror::of(server, "absent", setup).await;
    let partial = mirror
        .either("SET binlog_row_image = MINIMAL", "ALTER TABLE t ALTER big SET STORAGE EXTERNAL");
    let insert = |ids: std::ops::Range<u32>| {
        let rows: Vec<_> =
            ids.map(|id| format!("({id}, 'o''k', 0, REPEAT('{id}é', 3000))")).collect();
        format!("INSERT INTO t VALUES {}", rows.join(", "))
    };
    mirror.each(&[partial, &insert(0..200)]).await;
    mirror.check().await;

    let mut gate = cdc_testkit::Gate::to(ClickHouse::shared()).await;
    mirror.configure_for(gate.url(), "flush_interval = '1h'");
    let (in_buffer, in_mirror) =
        ("UPDATE t SET n = n + 1 WHERE id >= 200", "UPDATE t SET n = n + 1");
    for statements in [[&insert(200..300), in_buffer], [in_mirror, in_mirror]] {
        mirror.each(&statements).await;
        let mut process = mirror.project.spawn(&mut mirror.project.catch_up_command());
        let mut lookups = 0;
        loop {
            tokio::select! {
                held = gate.next() => {
                    lookups += u32::from(held.statement.contains(" FINAL "));
                    held.pass();
                }
                status = process.wait() => break assert!(status.success()),
            }
        }
        assert_eq!((lookups, mirror.difference(ClickHouse::shared()).await), (1, None));
    }

    mirror.configure("");
    mirror
        .each(&[
            "UPDATE t SET id = 1000 WHERE id = 1",
            "UPDATE t SET id = 1 WHERE id = 2",
            "UPDATE t SET id = 2, n = NULL WHERE id = 1000",
            "UPDATE t SET big = NULL WHERE id = 3",
            "UPDATE t SET n = 7 WHERE id = 3",
        ])
        .await;
    mirror.check().await;
}

from_each_source!(unsent_values_come_from_one_lookup);

#[tokio::test(flavor = "multi_thread")]
async fn a_lookup_waits_for_the_insert_of_the_buffer_before() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, n int, big longtext)";
    let mut mirror = Mirror::of(MySql::shared(), "overlap", setup).await;
    mirror.check().await;
    mirror.query("ALTER TABLE $db.t ADD CONSTRAINT slow CHECK sleep(2) = 0").await;
    let rows: Vec<_> = (0..34).map(|id| format!("({id}, 0, REPEAT('x', 1 << 20))")).collect();
    let insert = format!("INSERT INTO t VALUES {}", rows.join(", "));
    let update = "UPDATE t SET n = 1 WHERE id = 0";
    mirror.follows(&["SET binlog_row_image = MINIMAL", "BEGIN", &insert, update, "COMMIT"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn part_of_an_unknown_row_is_not_made_up() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, n int, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL; \
        INSERT INTO t VALUES (1, 0, REPEAT('x', 9000))";
    let mut mirror = Mirror::of(Postgres::shared(), "unknown", setup).await;
    mirror.check().await;
    mirror.query("TRUNCATE $db.t").await;
    mirror.each(&["UPDATE t SET n = 1"]).await;
    assert!(mirror.catch_up().contains("clickhouse_row_unknown"));
    assert_eq!(mirror.query("SELECT count() FROM $db.t").await, ["0"]);
}

async fn a_snapshot_sweeps_away_what_the_source_lacks(server: &impl Server) {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2)";
    let mut mirror = Mirror::of(server, "sweep", setup).await;
    mirror.check().await;
    mirror.query("INSERT INTO $db.t SELECT id + 1, 0, _version + 1, 0 FROM $db.t").await;
    assert!(mirror.difference(ClickHouse::shared()).await.is_some());
    mirror.project.request_snapshot("*");
    mirror.check().await;

    // A row from a later leader outlives a truncate, and no snapshot goes under it.
    mirror.query("INSERT INTO $db.t VALUES (7, 7, 18446744073709551615, 0)").await;
    mirror
        .each(&["INSERT INTO t VALUES (3, 3)", "TRUNCATE t", "INSERT INTO t VALUES (4, 4)"])
        .await;
    mirror.catch_up();
    assert_eq!(mirror.query("SELECT id FROM $db.t FINAL ORDER BY id").await, ["4", "7"]);
    mirror.project.request_snapshot("*");
    let _pipeline = mirror.spawn();
    mirror.project.logs("has rows of later versions").await;
}

from_each_source!(a_snapshot_sweeps_away_what_the_source_lacks);

async fn names_stay_text(server: &impl Server) {
    let (table, key, other) =
        (r#""it's `a` ""b"" \ c/d.e {table}""#, r#""k`'); --\""#, r#""a.b é?""#);
    let setup = format!(
        "CREATE TABLE {table} ({key} varchar(9) PRIMARY KEY, {other} int, _version text, is_deleted text, \"a.c\" int); \
         INSERT INTO {table} VALUES ('a''`', 1, 'v', 'd', 3), ('b', 2, NULL, '', 4)"
    );
    let mut mirror = Mirror::of(server, "names", &setup).await;
    mirror.check().await;
    let renamed = r#""x`; DROP""#;
    mirror
        .follows(&[
            &format!("UPDATE {table} SET {key} = 'c' WHERE {other} = 1"),
            &format!("ALTER TABLE {table} RENAME COLUMN {other} TO {renamed}"),
            &format!("ALTER TABLE {table} ADD {other} text"),
            &format!("DELETE FROM {table} WHERE {renamed} = 2"),
        ])
        .await;
    mirror.each(&[&format!("ALTER TABLE {table} RENAME COLUMN {key} TO id")]).await;
    assert!(mirror.check().await.contains("a snapshot was requested"));
    mirror.follows(&[&format!("ALTER TABLE {table} RENAME TO {renamed}")]).await;
}

from_each_source!(names_stay_text);

#[tokio::test(flavor = "multi_thread")]
async fn a_trickle_makes_one_part_for_each_flush_and_those_merge() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY)";
    let mut mirror = Mirror::of(MySql::shared(), "trickle", setup).await;
    mirror.check().await;
    let inserts = "SELECT max(max_block_number) FROM system.parts WHERE database = '$db'";
    let commits = |ids: std::ops::Range<u32>| ids.map(|id| format!("INSERT INTO t VALUES ({id});"));
    mirror.configure("flush_interval = '1h'");
    mirror.follows(&[&commits(0..2000).collect::<String>()]).await;
    assert_eq!(mirror.query(inserts).await, ["1"]);

    // Five times the inserts that the table would take if nothing merged, with no pause between.
    mirror.query("ALTER TABLE $db.t MODIFY SETTING parts_to_throw_insert = 30").await;
    mirror.configure("flush_interval = '0s'");
    let _pipeline = mirror.spawn();
    for (id, commit) in (2000..).zip(commits(2000..2150)) {
        mirror.each(&[&commit]).await;
        ClickHouse::shared().until(&format!("SELECT 1 FROM trickle_mysql.t WHERE id = {id}")).await;
    }
    assert_eq!(mirror.query(inserts).await, ["151"]);
    assert!(!mirror.project.folder.read("log").contains("retrying"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_with_no_key_is_found_with_no_scan_also_after_a_column_is_added() {
    let setup = "CREATE TABLE bag (n int, note text); ALTER TABLE bag REPLICA IDENTITY FULL;
        INSERT INTO bag SELECT n, 'note' FROM generate_series(1, 100000) n";
    let mut mirror = Mirror::of(Postgres::shared(), "unscanned", setup).await;
    mirror.catch_up();
    mirror.configure_for(&format!("{}/?max_rows_to_read=50000", ClickHouse::shared().url()), "");
    mirror
        .each(&["ALTER TABLE bag ADD more int DEFAULT 5", "UPDATE bag SET n = 0 WHERE n = 7"])
        .await;
    mirror.catch_up();
    assert_eq!(mirror.query("SELECT n FROM $db.bag FINAL WHERE n IN (0, 7)").await, ["0"]);
}
