//! A mirror behind transforms equals the query that does the same at the source.

use cdc_testkit::{
    ClickHouse, Gate, JSONL, Mirror, MySql, Server, from_each_source,
    shop::{configure, shop},
};
use fastrand::Rng;

const USERS: &str = "CREATE TABLE users (user_id int PRIMARY KEY, full_name text, level int, secret text, phone text)";

fn mirror(shop: &Mirror, transforms: &[&str]) {
    let transforms: String =
        transforms.iter().map(|it| format!("[[transforms]]\n{it}\n")).collect();
    configure(
        shop,
        &format!(
            "{transforms}[[sinks]]\ntype = 'clickhouse'\nurl = '{}'",
            ClickHouse::shared().url()
        ),
    );
}

async fn write(shop: &mut Mirror, random: &mut Rng) {
    let mut sql = String::new();
    for _ in 0..60 {
        let (id, other, level) = (random.u8(..30), random.u8(..30), random.u8(..10));
        let clear = format!("DELETE FROM users WHERE user_id = {other};");
        sql += &match random.u8(..8) {
            0..3 => format!(
                "{clear} INSERT INTO users (user_id, full_name, level, secret, phone) VALUES ({other}, 'n{id}', {level}, 's', '555');"
            ),
            3 | 4 => format!(
                "UPDATE users SET level = NULLIF({level}, 9) WHERE user_id BETWEEN {id} AND {id} + 3;"
            ),
            5 => format!(
                "{clear} UPDATE users SET user_id = {other}, level = {level} WHERE user_id = {id};"
            ),
            6 => format!("UPDATE users SET secret = 's{id}';"),
            _ => clear,
        };
    }
    shop.each(&[&sql]).await;
}

/// Returns the log.
async fn assert_mirrors(shop: &mut Mirror, table: &str, source: &str, filter: &str) -> String {
    let log = shop.catch_up();
    let columns = "* EXCEPT (_version, is_deleted)";
    let mut ours = shop.query(&format!("SELECT {columns} FROM $db.{table} FINAL FORMAT TSV")).await;
    let rows = shop.session.rows(&format!("SELECT {source} FROM users WHERE {filter}")).await;
    let cell = |cell: &Option<Vec<u8>>| {
        cell.as_deref().map_or("\\N", |it| str::from_utf8(it).unwrap()).to_string()
    };
    let mut theirs: Vec<_> =
        rows.iter().map(|row| row.iter().map(cell).collect::<Vec<_>>().join("\t")).collect();
    ours.sort();
    theirs.sort();
    assert!(ours == theirs && ours.len() > 1, "{ours:?}\n{theirs:?}\n{log}");
    log
}

from_each_source!(every_kind_keeps_a_mirror_exact_also_when_it_is_edited_while_stopped);
async fn every_kind_keeps_a_mirror_exact_also_when_it_is_edited_while_stopped(
    server: &impl Server,
) {
    let (mut shop, random) = (shop(server, "shaped", USERS).await, &mut Rng::with_seed(1));
    let mut transforms = vec![
        "type = 'filter_rows'\nwhere = 'row.level >= 4'",
        "type = 'drop_columns'\ncolumns = ['secret']",
        "type = 'mask_columns'\ncolumns = ['phone']",
        "type = 'skip_unchanged'",
        "type = 'rename_columns'\nnames = { level = 'user_rank' }",
        "type = 'camel_case'",
        "type = 'rename_tables'\nto = '{database}.people'",
    ];
    mirror(&shop, &transforms);
    for _ in ["a snapshot", "the log"] {
        write(&mut shop, random).await;
        assert_mirrors(&mut shop, "people", "user_id, full_name, level, '***'", "level >= 4").await;
    }
    assert!(
        shop.columns("people").await.starts_with(
            "userId Int32, fullName Nullable(String), userRank Nullable(Int32), phone"
        )
    );

    shop.each(&["ALTER TABLE users ADD home_town varchar(9) DEFAULT 'Rome'"]).await;
    write(&mut shop, random).await;
    let log = assert_mirrors(
        &mut shop,
        "people",
        "user_id, full_name, level, '***', home_town",
        "level >= 4",
    )
    .await;
    assert!(!log.contains("snapshot"), "{log}");

    // Names alone need no rows.
    transforms[1] = "type = 'drop_columns'\ncolumns = ['secret', 'home_*']";
    transforms[4] =
        "type = 'rename_columns'\nnames = { level = 'full_name', full_name = 'user_rank' }";
    transforms[6] = "type = 'rename_tables'\nto = '{database}.folk'";
    mirror(&shop, &transforms);
    let log =
        assert_mirrors(&mut shop, "folk", "user_id, full_name, level, '***'", "level >= 4").await;
    assert!(!log.contains("snapshot"), "{log}");
    assert!(
        shop.columns("folk")
            .await
            .starts_with("userId Int32, userRank Nullable(String), fullName Nullable(Int32)")
    );

    transforms[0] = "type = 'filter_rows'\nwhere = 'row.level < 6'";
    mirror(&shop, &transforms);
    assert_mirrors(&mut shop, "folk", "user_id, full_name, level, '***'", "level < 6").await;
    transforms[2] = "type = 'mask_columns'\ncolumns = ['phone']\ntext = 'x'";
    mirror(&shop, &transforms);
    assert_mirrors(&mut shop, "folk", "user_id, full_name, level, 'x'", "level < 6").await;

    // The sink asks for the table under the name that it knows.
    shop.query("DROP TABLE $db.folk").await;
    write(&mut shop, random).await;
    assert_mirrors(&mut shop, "folk", "user_id, full_name, level, 'x'", "level < 6").await;

    mirror(&shop, &[]);
    shop.check().await;
}

from_each_source!(a_column_that_is_renamed_into_the_list_is_read);
async fn a_column_that_is_renamed_into_the_list_is_read(server: &impl Server) {
    let mut shop = shop(server, "swapped", USERS).await;
    mirror(&shop, &["type = 'keep_columns'\ncolumns = ['user_id', 'phone']"]);
    write(&mut shop, &mut Rng::with_seed(2)).await;
    shop.catch_up();
    shop.each(&[
        "ALTER TABLE users DROP phone",
        "ALTER TABLE users RENAME COLUMN full_name TO phone",
    ])
    .await;
    assert_mirrors(&mut shop, "users", "user_id, phone", "true").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_archive_keeps_deleted_rows_when_its_table_is_read_again() {
    let mut shop = shop(MySql::shared(), "archive", USERS).await;
    let archive = "type = 'skip_operations'\noperations = ['delete', 'truncate']";
    mirror(&shop, &[archive]);
    shop.each(&["INSERT INTO users (user_id, phone) VALUES (1, '1'), (2, '2'), (3, '3')"]).await;
    shop.catch_up();
    shop.each(&[
        "DELETE FROM users WHERE user_id = 1",
        "TRUNCATE users",
        "INSERT INTO users (user_id, phone) VALUES (3, '3')",
    ])
    .await;
    shop.catch_up();
    mirror(&shop, &[archive, "type = 'mask_columns'\ncolumns = 'phone'"]);
    shop.catch_up();
    assert_eq!(
        shop.query("SELECT phone FROM $db.users FINAL ORDER BY user_id").await,
        ["1", "2", "***"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_column_that_was_renamed_while_the_log_was_lost_is_not_revealed() {
    let mut shop = shop(cdc_testkit::Postgres::shared(), "gap", USERS).await;
    let hiding = |column| {
        format!(
            "snapshot = 'when_needed'\n[[transforms]]\ntype = 'drop_columns'\ncolumns = {column}\n{JSONL}"
        )
    };
    configure(&shop, &hiding("'secret'"));
    shop.each(&["INSERT INTO users (user_id, secret) VALUES (1, 'hunter2')"]).await;
    shop.catch_up();
    shop.session.until("SELECT 1 FROM pg_replication_slots WHERE slot_name = 'cdc_gap_postgres' AND NOT active").await;
    shop.each(&[
        "SELECT pg_drop_replication_slot('cdc_$db')",
        "ALTER TABLE users RENAME secret TO word",
    ])
    .await;
    shop.stops_with("the tables changed while the log was lost: there is no column secret");
    configure(&shop, &hiding("['secret', 'word']"));
    shop.project.catch_up();
    let lines = shop.project.folder.read("changes.jsonl");
    assert!(lines.matches("\"read\"").count() == 2 && !lines.contains("hunter2"), "{lines}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mirror_behind_a_spool_survives_a_replayed_snapshot_and_gets_one_that_it_asks_for() {
    let mut shop = shop(MySql::shared(), "behind", USERS).await;
    write(&mut shop, &mut Rng::with_seed(3)).await;
    let mut gate = Gate::to(ClickHouse::shared()).await;
    shop.configure_for(gate.url(), "spool.path = 'spool'");
    let process = shop.spawn();
    loop {
        match gate.next().await {
            held if held.statement.starts_with("INSERT") => break held.run_unanswered().await,
            held => held.pass(),
        }
    }
    drop(process);
    shop.configure("spool.path = 'spool'");
    shop.check().await;

    // ClickHouse cannot rename a key.
    shop.each(&["ALTER TABLE users RENAME COLUMN user_id TO id"]).await;
    shop.check().await;
    shop.configure("spool = { path = 'spool', set_aside = true }");
    shop.stops_with("its sink keeps a mirror");
}
