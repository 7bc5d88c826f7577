//! Mirrors heal themselves, go on serving, and let one table wait without the others.

use cdc_core::{Status, TableState};
use cdc_testkit::{
    ClickHouse, Gate, Mirror, MySql, OpenSearch, Postgres, Server, eventually, from_each_source,
    text, users,
};
use serde_json::{Value, json};

use super::stores::{STORES, Store};

const TABLES: &str = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2); \
    CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1)";

fn status(source: &Mirror) -> Status {
    source.project.call(async |config| config.pipeline()?.status().await)
}

fn states(source: &Mirror) -> Vec<TableState> {
    status(source).tables().iter().map(|table| table.state()).collect()
}

/// Gives none while the mirror is missing.
async fn count(store: Store, source: &Mirror, table: &str) -> Option<u64> {
    let name = format!("{}.{table}", source.name);
    match store {
        Store::ClickHouse => {
            let count =
                ClickHouse::shared().try_query(&format!("SELECT count() FROM {name} FINAL")).await;
            String::from_utf8(count.ok()?).unwrap().trim().parse().ok()
        }
        Store::Search => Some(OpenSearch::shared().documents(&name).await?.len() as u64),
    }
}

fn with_and_without_spool() -> impl Iterator<Item = (Store, &'static str)> {
    STORES.map(|it| (it, "")).into_iter().chain([(Store::ClickHouse, "spool = { path = 'spool' }")])
}

#[tokio::test(flavor = "multi_thread")]
async fn lost_mirrors_come_back_at_start_though_nothing_changes() {
    for (store, spool) in with_and_without_spool() {
        let source = store.mirror(MySql::shared(), &format!("lost{}", spool.len()), TABLES).await;
        store.configure(&source, "", spool);
        source.catch_up();
        match store {
            Store::ClickHouse => drop(source.query("DROP DATABASE $db").await),
            Store::Search => drop(
                OpenSearch::shared().ask(&format!("DELETE /{}.t", source.name), Value::Null).await,
            ),
        }
        assert!(source.catch_up().contains("_mirror_healed"));
        assert!(!source.catch_up().contains("snapshot"));
        store.configure(&source, "", "");
        source.assert_verified();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_older_state_folder_leaves_every_table_right() {
    for (store, spool) in with_and_without_spool() {
        let setup = format!("{TABLES}; CREATE TABLE bag (n int); INSERT INTO bag VALUES (1)");
        let mut source =
            store.mirror(MySql::shared(), &format!("restored{}", spool.len()), &setup).await;
        store.configure(&source, "", spool);
        source.catch_up();
        source.project.back_up_state(None);
        // Each run takes its versions some seconds further ahead of the clock.
        for _ in 0..5 {
            source.each(&["UPDATE t SET n = n + 1", "INSERT INTO bag VALUES (1)"]).await;
            source.project.request_snapshot("*.bag");
            source.catch_up();
        }
        source.project.restore_state();
        source.each(&["UPDATE t SET n = 0 WHERE id = 1", "DELETE FROM t WHERE id = 2"]).await;
        if !spool.is_empty() {
            // A run saves checkpoints of its own, and ends before the store has answered.
            let mut gate = Gate::to(ClickHouse::shared()).await;
            source.configure_for(gate.url(), spool);
            let saved = || status(&source).checkpoint().cloned();
            let before = saved();
            let (_running, _unanswered) = (source.spawn(), gate.next().await);
            let has_moved = async || saved() != before;
            eventually("it has saved a checkpoint", has_moved).await;
            store.configure(&source, "", spool);
        }
        let output = source.project.try_catch_up();
        assert!(output.status.success() && text(&output.stderr).contains("_mirror_healed"));
        store.configure(&source, "", "");
        source.assert_verified();
        assert_eq!(count(store, &source, "bag").await, Some(6));
    }
}

async fn a_reader_sees_every_row_throughout_a_rebuild(server: &impl Server) {
    for store in STORES {
        let setup = format!(
            "{}; CREATE TABLE t (id int PRIMARY KEY, n int, day date NOT NULL DEFAULT '2099-01-01'); \
             INSERT INTO t (id, n) SELECT n, n FROM numbers WHERE n < 300; DROP TABLE numbers",
            users::numbers()
        );
        let mut source = store.mirror(server, "serving", &setup).await;
        let (name, search) = (source.name.clone(), OpenSearch::shared());
        source.catch_up();
        let rows = count(store, &source, "t").await;
        let changes = match store {
            Store::ClickHouse => {
                let additions = "ADD INDEX by_n n TYPE minmax, ADD COLUMN twice Nullable(Int64) MATERIALIZED n * 2, \
                    MODIFY COLUMN n CODEC(ZSTD(3)), MODIFY TTL toDate(day) + INTERVAL 1 DAY";
                source.query(&format!("ALTER TABLE $db.t {additions}")).await;
                let wider = source
                    .either("ALTER TABLE t MODIFY id bigint", "ALTER TABLE t ALTER id TYPE bigint");
                [wider, "ALTER TABLE t ADD is_deleted int"]
            }
            Store::Search => {
                search.ask(&format!("PUT /{name}.t/_alias/{name}_alias"), Value::Null).await;
                search
                    .ask(&format!("PUT /{name}.t/_settings"), json!({"max_result_window": 77_777}))
                    .await;
                [
                    source.either("ALTER TABLE t MODIFY n text", "ALTER TABLE t ALTER n TYPE text"),
                    source.either(
                        "ALTER TABLE t MODIFY n int",
                        "ALTER TABLE t ALTER n TYPE int USING n::int",
                    ),
                ]
            }
        };
        store.configure(&source, "snapshot_rows_per_second = 300", "");
        for (turn, change) in changes.into_iter().enumerate() {
            source.each(&[change, "UPDATE t SET day = day + INTERVAL '1' DAY"]).await;
            let catch_up = || source.project.spawn(&mut source.project.catch_up_command());
            let mut pipeline = catch_up();
            source.project.logs("_table_rebuilt").await;
            if turn == 0 {
                drop(pipeline);
                pipeline = catch_up();
            }
            let exit = loop {
                // A query fails if the old table is deleted under it. The next one must not.
                let seen = match count(store, &source, "t").await {
                    None => count(store, &source, "t").await,
                    seen => seen,
                };
                assert_eq!(seen, rows, "{change}");
                if let Some(exit) = pipeline.exited() {
                    break exit;
                }
            };
            assert!(exit.success(), "{}", source.project.folder.read("log"));
            source.assert_verified();
        }
        match store {
            Store::ClickHouse => {
                assert_eq!(source.query("SHOW TABLES FROM $db").await, ["t"]);
                let definition = source.query("SHOW CREATE $db.t").await.concat();
                for kept in [
                    "`id` Int64",
                    "INDEX by_n",
                    "MATERIALIZED n * 2",
                    "CODEC(ZSTD(3))",
                    "TTL toDate(day)",
                ] {
                    assert!(definition.contains(kept), "{kept}: {definition}");
                }
            }
            Store::Search => {
                let all = search.ask(&format!("GET /{name}*"), Value::Null).await;
                let [index] = all.as_object().unwrap().values().collect::<Vec<_>>()[..] else {
                    panic!("{all}")
                };
                assert_eq!(
                    index["aliases"],
                    json!({format!("{name}.t"): {}, format!("{name}_alias"): {}})
                );
                assert_eq!(index["settings"]["index"]["max_result_window"], "77777");
            }
        }
    }
}

from_each_source!(a_reader_sees_every_row_throughout_a_rebuild);

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_is_refused_waits_alone_and_is_read_once_the_cause_is_gone() {
    for store in STORES {
        let mut source = store.mirror(Postgres::shared(), "paused", TABLES).await;
        let name = source.name.clone();
        let refuse = async |refuses: bool| match store {
            Store::ClickHouse => {
                let clause = if refuses {
                    "ADD CONSTRAINT small CHECK id < 3"
                } else {
                    "DROP CONSTRAINT small"
                };
                ClickHouse::shared().lines(&format!("ALTER TABLE {name}.t {clause}")).await;
            }
            Store::Search => {
                let request = format!("PUT /{name}.t/_settings");
                OpenSearch::shared().ask(&request, json!({"blocks.write": refuses})).await;
            }
        };
        source.catch_up();
        refuse(true).await;
        source
            .each(&[
                "INSERT INTO t VALUES (3, 3); DELETE FROM t WHERE id = 1; INSERT INTO u VALUES (2)",
            ])
            .await;
        // The second run has no change of it, and must remember.
        for _ in 0..2 {
            source.stops_with(&format!("error: {name}.t is paused in sink "));
        }
        assert_eq!(count(store, &source, "u").await, Some(2));
        assert_eq!(states(&source), [TableState::Paused, TableState::Live]);
        let found =
            source.project.call(async |config| config.pipeline()?.verify(["*.t"], drop).await);
        assert!(!found.is_ok() && found.skipped()[0].contains("it is paused in sink"), "{found:?}");

        let _pipeline = source.spawn();
        source.each(&["INSERT INTO u VALUES (3)"]).await;
        eventually("the other table goes on", async || count(store, &source, "u").await == Some(3))
            .await;
        refuse(false).await;
        eventually("it is live", async || states(&source) == [TableState::Live; 2]).await;
        assert_eq!(store.ids(&name).await, ["2", "3"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_transform_drops_and_what_is_deleted_cannot_be_read() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, secret text, note text); CREATE TABLE bag (note text); \
        INSERT INTO t VALUES (1, 'hunter2', 'a'), (2, 'hunter2', 'private'); INSERT INTO bag VALUES ('private')";
    let mut source = Mirror::of(MySql::shared(), "forgotten", setup).await;
    source.configure("keep_dropped = true");
    source.catch_up();
    source.each(&["DELETE FROM t WHERE id = 2", "DELETE FROM bag"]).await;
    source.catch_up();
    for table in ["t", "bag"] {
        let notes =
            source.query(&format!("SELECT DISTINCT note FROM $db.{table} WHERE is_deleted")).await;
        assert_eq!(notes, ["\\N"]);
    }

    // The rebuild keeps the old table.
    source.each(&["ALTER TABLE t MODIFY id bigint"]).await;
    source.catch_up();
    let secrets = "SELECT table FROM system.columns WHERE database = '$db' AND name LIKE 'secret%' ORDER BY 1";
    assert_eq!(source.query(secrets).await, ["t", "t_dropped_1"]);
    source.configure("keep_dropped = true\n[[transforms]]\ntype = 'drop_columns'\ntables = '$db.t'\ncolumns = ['secret']");
    source.catch_up();
    assert_eq!(source.query(secrets).await, [""; 0]);
}

async fn keys_that_the_source_holds_equal_leave_one_row(server: &impl Server) {
    for store in STORES {
        let mut source = store.mirror(server, "spelt", "SELECT 1").await;
        let exact = source.either("varchar(9) COLLATE utf8mb4_general_ci", "numeric");
        let (old, new) = (source.either("'a'", "1.0"), source.either("'A '", "1.00"));
        let cases = [
            ("exact", exact, old, new),
            ("zero", "double precision", "0", source.either("-0e0", "'-0'")),
        ];
        source.catch_up();
        for (table, kind, old, new) in cases {
            source
                .each(&[
                    &format!("CREATE TABLE {table} (id {kind} PRIMARY KEY)"),
                    &format!("INSERT INTO {table} VALUES ({old})"),
                ])
                .await;
            source.catch_up();
            source.each(&[&format!("UPDATE {table} SET id = {new}")]).await;
            source.catch_up();
            assert_eq!(count(store, &source, table).await, Some(1), "{table}");
            source.assert_verified();
            source.each(&[&format!("DELETE FROM {table} WHERE id = {old}")]).await;
            source.catch_up();
            assert_eq!(count(store, &source, table).await, Some(0), "{table}");
        }
    }
}

from_each_source!(keys_that_the_source_holds_equal_leave_one_row);
