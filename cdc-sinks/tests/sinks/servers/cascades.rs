//! With default settings, a mirror has what MySQL's foreign keys do and do not log.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use cdc_testkit::{
    ClickHouse, JSONL, Mirror, MySql, Session, Version, eventually, on_each_version, soon,
};
use serde_json::json;

use super::stores::STORES;

const SHOP: &str = "
    CREATE TABLE users (id int PRIMARY KEY, code varchar(9) UNIQUE, boss int,
        FOREIGN KEY (boss) REFERENCES users (id) ON DELETE CASCADE);
    CREATE TABLE orders (id int, user int, PRIMARY KEY (user, id),
        FOREIGN KEY (user) REFERENCES users (id) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE items (id int PRIMARY KEY, user int, of_order int, FOREIGN KEY (user, of_order)
        REFERENCES orders (user, id) ON DELETE SET NULL ON UPDATE CASCADE);
    CREATE TABLE notes (code varchar(9),
        FOREIGN KEY (code) REFERENCES users (code) ON DELETE CASCADE ON UPDATE SET NULL);
    INSERT INTO users WITH RECURSIVE n (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 900)
        SELECT id, CONCAT('c', id), NULL FROM n;
    UPDATE users SET boss = id - 1 WHERE id IN (2, 3);
    INSERT INTO orders SELECT 1, id FROM users; INSERT INTO items SELECT id, id, 1 FROM users;
    INSERT INTO notes SELECT UPPER(code) FROM users";

async fn a_mirror_stays_equal(version: Version) {
    let mut mirror =
        Mirror::of(MySql::shared_of(version), &format!("keys_{version:?}"), SHOP).await;
    mirror.check().await;
    mirror.follows(&["UPDATE users SET boss = 8 WHERE id = 9"]).await;
    for statement in
        ["DELETE FROM users WHERE id = 1", "UPDATE users SET id = 0, code = 'x' WHERE id = 5"]
    {
        mirror.each(&[statement]).await;
        mirror.check().await;
    }
    mirror.assert_verified();
}
on_each_version!(a_mirror_stays_equal: V8_0, V8_4, MariaDb);

#[tokio::test(flavor = "multi_thread")]
async fn a_sink_of_messages_gets_the_events_and_no_rows_again() {
    let mut mirror = Mirror::of(MySql::shared(), "keys_told", SHOP).await;
    let spooled = JSONL.replace("changes", "spooled") + "spool = { path = 'spool' }\n";
    let narrow = JSONL.replace("changes", "narrow") + "include_tables = ['$db.items']\n";
    mirror.configure(&format!("spool = {{ path = 'mirrored' }}\n{JSONL}{spooled}{narrow}"));
    mirror.check().await;
    let earlier = mirror.project.changes().len();
    mirror.each(&["UPDATE users SET id = 0 WHERE id = 5"]).await;
    mirror.check().await;

    let told = mirror.project.changes().split_off(earlier);
    let fields = |it: &serde_json::Value| json!([it["op"], it["before"], it["after"]]);
    assert_eq!(
        told[1..].iter().map(fields).collect::<Vec<_>>(),
        [json!(["cascade", {"user": 5}, {"user": 0}]), json!(["cascade", null, null])]
    );
    let key = json!({
        "columns": ["user", "of_order"],
        "parent": format!("{}.orders", mirror.name),
        "parent_columns": ["user", "id"],
        "on_delete": "set_null",
        "on_update": "cascade",
    });
    assert_eq!(told[2]["foreign_key"], key);
    let read = |name| mirror.project.folder.read(name);
    assert!(read("changes.jsonl") == read("spooled.jsonl"));
    assert!(read("narrow.jsonl").lines().last().unwrap().contains(r#""foreign_key":null"#));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_files_sink_gets_the_table_again() {
    let mut source = Mirror::of(MySql::shared(), "keys_filed", SHOP).await;
    let sink = "[[sinks]]\ntype = 'files'\nurl = 'lake'";
    cdc_testkit::shop::configure(&source, sink);
    source.catch_up();
    source.each(&["DELETE FROM orders WHERE user = 7"]).await;
    let log = source.catch_up();
    assert!(log.contains(&format!("reading {}.items again for sink files", source.name)), "{log}");
    assert!(!source.catch_up().contains("items"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kill_after_the_checkpoint_has_passed_one_loses_nothing() {
    let mut mirror = Mirror::of(MySql::shared(), "keys_killed", SHOP).await;
    mirror.check().await;
    let config = mirror.project.folder.read("cdc.toml");
    let slow = config.replace("[source]", "[source]\nsnapshot_rows_per_second = 1");
    for first in [10, 20] {
        // The second cascade comes while the table is being read for the first.
        mirror.project.folder.write("cdc.toml", &slow);
        let mut process = mirror.spawn();
        for id in [first, first + 1] {
            mirror.each(&[&format!("DELETE FROM users WHERE id = {id}")]).await;
            let sql = format!("SELECT id FROM $db.users FINAL WHERE id = {id} AND is_deleted = 0");
            eventually("the delete has arrived", async || mirror.query(&sql).await.is_empty())
                .await;
        }
        process.signal("KILL");
        process.wait().await;
        mirror.project.folder.write("cdc.toml", &config);
        mirror.check().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_parent_keeps_no_run_from_ending() {
    let mut mirror = Mirror::of(MySql::shared(), "keys_busy", SHOP).await;
    let (is_done, url) = (Arc::new(AtomicBool::new(false)), mirror.source_url.clone());
    let is_stopped = is_done.clone();
    let writer = tokio::spawn(async move {
        let mut session = Session::to(&url).await;
        for turn in (0..).take_while(|_| !is_stopped.load(Ordering::Relaxed)) {
            let id = 10 + turn % 800;
            let sql =
                format!("UPDATE users SET id = -id WHERE id IN ({id}, -{id}); DO SLEEP(0.005)");
            session.execute(&sql).await;
        }
    });
    let mut process = mirror.project.spawn(&mut mirror.project.catch_up_command());
    assert!(soon(process.wait()).await.success(), "{}", mirror.project.folder.read("log"));

    let _running = mirror.spawn();
    mirror.project.logs("again for sink clickhouse").await;
    is_done.store(true, Ordering::Relaxed);
    writer.await.unwrap();
    mirror.converges(ClickHouse::shared()).await;
}

/// Every table has a key, and every foreign key is of integers.
fn numbered_shop() -> String {
    let statements = SHOP.split(';').filter(|it| !it.contains("notes"));
    statements.collect::<Vec<_>>().join(";")
}

#[tokio::test(flavor = "multi_thread")]
async fn chains_are_followed_in_commit_order_with_no_table_read_again() {
    for store in STORES {
        let mut source =
            store.mirror(MySql::shared_of(Version::V8_4), "chained", &numbered_shop()).await;
        source.catch_up();
        for (images, id) in [("FULL", 10), ("MINIMAL", 20)] {
            let statements = format!(
                "SET binlog_row_image = {images}; UPDATE users SET boss = {id} WHERE id = {id} + 1;
                 INSERT INTO orders VALUES (2, {id} + 1); UPDATE items SET of_order = 2 WHERE id = {id} + 1;
                 UPDATE items SET user = {id} + 2 WHERE id = {id};
                 DELETE FROM users WHERE id IN (1, {id}); INSERT INTO users (id) VALUES ({id});
                 INSERT INTO orders VALUES (1, {id}); INSERT INTO items VALUES (-{id}, {id}, 1);
                 SET binlog_row_image = FULL;
                 UPDATE users SET id = -id WHERE id = {id} + 2; UPDATE users SET id = {id} + 2 WHERE id = {id} + 3;
                 UPDATE items SET of_order = NULL WHERE id = {id} + 2"
            );
            source.each(&[&statements]).await;
            let log = source.catch_up();
            assert!(!log.contains("again") && !log.contains("snapshot"), "{images}: {log}");
            source.assert_verified();
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_that_are_read_while_their_parents_go_do_not_stay() {
    let setup = "CREATE TABLE parents (id int PRIMARY KEY); CREATE TABLE children (id int PRIMARY KEY, a int, b int,
            FOREIGN KEY (a) REFERENCES parents (id) ON DELETE CASCADE,
            FOREIGN KEY (b) REFERENCES parents (id) ON DELETE SET NULL);
        INSERT INTO parents WITH RECURSIVE n (id) AS (SELECT 0 UNION ALL SELECT id + 1 FROM n WHERE id < 999)
            SELECT id FROM n;
        INSERT INTO children SELECT p.id * 5 + q.id, (p.id * 7 + q.id) % 1000, (p.id * 13 + q.id) % 1000
            FROM parents p, parents q WHERE q.id < 5";
    for store in STORES {
        let mut source = store.mirror(MySql::shared_of(Version::V8_4), "raced", setup).await;
        store.configure(&source, "snapshot_rows_per_second = 3000", "");
        let mut pipeline = source.spawn();
        source.project.logs("following the log").await;
        for id in 0..600 {
            source.each(&[&format!("DELETE FROM parents WHERE id = {id}; DO SLEEP(0.003)")]).await;
        }
        source.project.logs("the snapshot is complete").await;
        pipeline.signal("TERM");
        assert!(pipeline.wait().await.success());
        let log = source.project.folder.read("log") + &source.catch_up();
        assert!(!log.contains("cascade_read_again"), "{log}");
        source.assert_verified();
    }
}

async fn keys_that_the_account_cannot_see_are_healed(version: Version) {
    let (server, name) = (MySql::shared_of(version), format!("blind_{version:?}").to_lowercase());
    let mut source = Mirror::of(server, &name, &numbered_shop()).await;
    let (user, database) = (format!("{name}@'127.0.0.1'"), source.name.clone());
    let grants = format!(
        "CREATE USER {user}; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}; GRANT SELECT ON items TO {user}"
    );
    source.each(&[&grants]).await;
    let config = source.project.folder.read("cdc.toml");
    let narrow = config
        .replace("://root", &format!("://{name}"))
        .replace(&format!("{database}*.*"), &format!("{database}.items"));
    source.project.folder.write("cdc.toml", narrow);
    assert!(source.catch_up().contains("mysql_foreign_keys_hidden"));
    source.each(&["DELETE FROM users WHERE id = 7"]).await;
    source.catch_up();
    assert_eq!(source.query("SELECT id FROM $db.items FINAL WHERE user IS NULL").await, ["7"]);
}
on_each_version!(keys_that_the_account_cannot_see_are_healed: V8_4, MariaDb);

/// The replay puts the row of `items` back, and no longer finds the order through which it went.
#[tokio::test(flavor = "multi_thread")]
async fn a_state_folder_from_the_middle_of_the_last_run_leaves_no_orphan() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1);
        CREATE TABLE orders (id int PRIMARY KEY, t int, FOREIGN KEY (t) REFERENCES t (id) ON DELETE CASCADE);
        CREATE TABLE items (id int PRIMARY KEY, o int, FOREIGN KEY (o) REFERENCES orders (id) ON DELETE CASCADE);
        INSERT INTO orders VALUES (1, 1)";
    for store in STORES {
        let mut source = store.mirror(MySql::shared_of(Version::V8_4), "rewound", setup).await;
        source.catch_up();
        let (name, mut pipeline) = (source.name.clone(), source.spawn());
        source.each(&["INSERT INTO t VALUES (2)"]).await;
        eventually("the run has saved", async || store.ids(&name).await == ["1", "2"]).await;
        source.project.back_up_state(Some(&mut pipeline));
        source.each(&["INSERT INTO items VALUES (1, 1)", "DELETE FROM t WHERE id = 1"]).await;
        eventually("the delete has arrived", async || store.ids(&name).await == ["2"]).await;
        pipeline.signal("TERM");
        assert!(pipeline.wait().await.success());

        source.project.restore_state();
        let log = source.catch_up();
        source.assert_verified();
        assert!(log.contains("tables to be read again: 2"), "{log}");
        assert!(!source.catch_up().contains("again"));
    }
}
