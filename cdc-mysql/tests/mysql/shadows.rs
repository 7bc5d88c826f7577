//! Online schema changes, under a wildcard and with a mask.

use cdc_core::{Batch, Result};
use cdc_mysql::MySqlSource;
use cdc_testkit::{
    Capture, MySql, Server, Session, TableCopy, Version,
    capture::{assert_fatal, catch_up, lines},
    soon,
};
use cdc_transforms::{Columns, Mask};
use futures::TryStreamExt;

use crate::capture::source;

const UUID: &str = "6ace8bcef73211ea87e9f875a4d24e90";
const ONE_STEP: &str = "RENAME TABLE users TO `$old`, `$new` TO users";
const TWO_STEPS: &str = "ALTER TABLE users RENAME `$old`; ALTER TABLE `$new` RENAME users";

async fn users(version: Version, database: &str) -> (Capture<MySqlSource>, Session) {
    let server = MySql::shared_of(version);
    let mut session = server.database(database).await;
    let setup = "CREATE TABLE users (id int PRIMARY KEY, email varchar(30)); \
                 INSERT INTO users VALUES (1, 'secret 1'), (2, 'secret 2')";
    session.execute(setup).await;
    (Capture::with_snapshots("test", source(server.url(), database)), session)
}

/// Asserts that no plain value is delivered.
async fn masked(
    capture: &Capture<MySqlSource>,
    table: &str,
    columns: &[&str],
) -> Result<Vec<Batch>> {
    let mask = Columns::mask(columns, Mask::text("masked")).tables([table]);
    let (batches, outcome) = catch_up(capture.builder().transform(mask)).await;
    let leak = batches.iter().flat_map(lines).find(|line| line.contains("secret"));
    assert_eq!(leak, None);
    outcome.map(|()| batches)
}

async fn each_tools_swap_keeps_the_mask_and_the_copy(version: Version) {
    let (capture, mut session) = users(version, "shadows").await;
    let run = async || masked(&capture, "shadows.users", &["email"]).await.unwrap();
    let mut copy = TableCopy::default();
    copy.apply(&run().await);
    let vitess = ["vrp", "hld"].map(|hint| format!("_vt_{hint}_{UUID}_20260131090000_"));
    let (vrepl, cut_off) = (format!("_{UUID}_20260131090000_vrepl"), format!("_{:u<63}", ""));
    let tools = [
        ("_users_gho", "_users_del", ONE_STEP),
        ("_users_gho", "_users_20260131090000_del", TWO_STEPS),
        ("~users_1769850000_gho", "~users_1769850000_del", ONE_STEP),
        ("_users_new", "_users_old", ONE_STEP),
        ("__users_new", "__users_old", "DROP TABLE users; RENAME TABLE `$new` TO users"),
        (&cut_off, "_users_old_20260131_090000", ONE_STEP),
        ("lhmn_users", "lhma_2026_01_31_09_00_00_000_users", ONE_STEP),
        ("__osc_new_users", "__osc_old_users", TWO_STEPS),
        ("tp_123_ogt_users", "tp_123_del_users", ONE_STEP),
        (&vitess[0], &vitess[1], ONE_STEP),
        (&vrepl, &vitess[1], "RENAME TABLE users TO `$old`, `$new` TO users, `$old` TO `$new`"),
    ];
    for (id, (new, old, swap)) in (10..).zip(tools) {
        let copying = format!(
            "CREATE TABLE `{new}` LIKE users; ALTER TABLE `{new}` ADD c{id} int DEFAULT {id};
             INSERT INTO users (id, email) VALUES ({id}, 'secret {id}');
             INSERT INTO `{new}` (id, email) SELECT id, email FROM users"
        );
        session.execute(&copying).await;
        copy.apply(&run().await);
        session.execute(&swap.replace("$new", new).replace("$old", old)).await;
        session.execute("UPDATE users SET email = CONCAT(email, '!') WHERE id = 1").await;
        copy.apply(&run().await);
        assert_eq!(copy.tables(), ["users"], "{new}");
        let added: String = (10..=id).map(|id| format!(", c{id}")).collect();
        let expected = format!("(SELECT id, 'masked' AS email{added} FROM users) AS u");
        copy.assert_has(&mut session, "users", &expected).await;
        session.execute(&format!("DROP TABLE IF EXISTS `{old}`, `{new}`")).await;
    }
}
crate::on_each_version!(each_tools_swap_keeps_the_mask_and_the_copy: V5_7, V8_4, MariaDb);

#[tokio::test]
async fn a_masked_column_that_is_renamed_in_the_shadow_stays_hidden() {
    for (swap, is_started_first) in [(ONE_STEP, true), (TWO_STEPS, true), (ONE_STEP, false)] {
        let (capture, mut session) = users(Version::V8_4, "shadow_rename").await;
        let run = async |columns| masked(&capture, "shadow_rename.users", columns).await;
        if is_started_first {
            run(&["email"]).await.unwrap();
        }
        let copying = "CREATE TABLE _users_gho LIKE users; ALTER TABLE _users_gho CHANGE email \
                       contact text; INSERT INTO _users_gho SELECT * FROM users";
        session.execute(copying).await;
        run(&["email"]).await.unwrap();
        session.execute(&swap.replace("$new", "_users_gho").replace("$old", "_users_del")).await;
        assert_fatal(run(&["email"]).await.unwrap_err(), "a rename would deliver it");

        let mut copy = TableCopy::default();
        copy.apply(&run(&["email*", "contact*"]).await.unwrap());
        let expected = "(SELECT id, 'masked' AS contact FROM users) AS u";
        copy.assert_has(&mut session, "users", expected).await;
    }
}

#[tokio::test]
async fn a_name_like_a_shadows_is_captured_where_it_is_spelt_out() {
    let (mut capture, mut session) = users(Version::V8_4, "shadow_named").await;
    for table in ["_prices_old", "_migrations", "prices_new", "_new", "tp_x_del_y"] {
        session.execute(&format!("CREATE TABLE {table} AS SELECT 1 AS id")).await;
    }
    let mut copy = TableCopy::default();
    copy.apply(&capture.batches().await);
    assert_eq!(copy.tables(), ["_migrations", "_new", "prices_new", "tp_x_del_y", "users"]);
    capture.source = capture.source.tables(["shadow_named.*", "shadow_named._prices_old"]);
    assert_eq!(capture.lines().await, ["truncate _prices_old", "read _prices_old [Int(1)]"]);
}

#[tokio::test]
async fn a_copy_under_any_name_stops_it_until_the_mask_covers_that() {
    let copies = [
        "CREATE TABLE users_v2 LIKE users; INSERT INTO users_v2 SELECT * FROM users",
        "CREATE TABLE users_v2 AS SELECT * FROM users",
        "CREATE TABLE users_v2 (email text, ID bigint PRIMARY KEY); \
         INSERT INTO users_v2 SELECT email, id FROM users",
        "CREATE TABLE _users_gho AS SELECT * FROM users; RENAME TABLE _users_gho TO users_v2",
    ];
    for copying in copies {
        let (capture, mut session) = users(Version::V8_4, "copied").await;
        let run = async |table| masked(&capture, table, &["email"]).await;
        let mut copy = TableCopy::default();
        copy.apply(&run("copied.users").await.unwrap());

        let mask = Columns::mask(["email"], Mask::text("masked")).tables(["copied.users"]);
        let mut stream = soon(capture.builder().transform(mask).stream()).await.unwrap();
        session.execute(copying).await;
        let nothing_arrives = (&mut stream).try_for_each(async |batch| {
            assert_eq!(lines(&batch), [""; 0]);
            Ok(())
        });
        let expected = "copied.users.email is hidden, and a copy or a rename would deliver it as \
                        copied.users_v2.email";
        assert_fatal(soon(nothing_arrives).await.unwrap_err(), expected);
        drop(stream);

        // The log still has the copy when the server no longer does.
        session.execute("DROP TABLE users; RENAME TABLE users_v2 TO users").await;
        assert_fatal(run("copied.users").await.unwrap_err(), expected);
        copy.apply(&run("copied.users*").await.unwrap());
        let masked = |name: &&str| {
            if *name == "email" { "'masked' AS email".into() } else { name.to_string() }
        };
        let columns: Vec<_> = copy.columns("users").iter().map(masked).collect();
        let expected = format!("(SELECT {} FROM users) AS u", columns.join(", "));
        copy.assert_has(&mut session, "users", &expected).await;
    }
}

#[tokio::test]
async fn a_table_that_is_no_copy_is_delivered() {
    let (mut capture, mut session) = users(Version::V8_4, "unrelated").await;
    session.execute("CREATE TABLE twin LIKE users").await;
    masked(&capture, "unrelated.users", &["email"]).await.unwrap();
    let others = "CREATE TABLE letters (id int, email text, topic text); CREATE TABLE bounces \
                  (email text); INSERT INTO bounces VALUES ('open'); ALTER TABLE twin FORCE";
    session.execute(others).await;
    let batches = masked(&capture, "unrelated.users", &["email"]).await.unwrap();
    assert!(batches.iter().flat_map(lines).any(|it| it == r#"insert bounces [Text("open")]"#));

    // One that looks like a copy can be excluded, or kept by its name.
    session.execute("CREATE TABLE staff LIKE users; INSERT INTO staff VALUES (1, 'open')").await;
    let run = async |capture: &Capture<MySqlSource>, kept| {
        let mask = Columns::mask(["email"], Mask::null()).tables(["unrelated.users"]);
        let keep = Columns::keep(["*"]).tables([kept]);
        catch_up(capture.builder().transform(mask).transform(keep)).await
    };
    assert_fatal(run(&capture, "unrelated.*").await.1.unwrap_err(), "as unrelated.staff.email");
    let whole = capture.source.clone();
    capture.source = capture.source.exclude_tables(["unrelated.staff"]);
    run(&capture, "unrelated.*").await.1.unwrap();
    capture.source = whole;
    assert_fatal(run(&capture, "unrelated.*").await.1.unwrap_err(), "as unrelated.staff.email");
    let (batches, outcome) = run(&capture, "unrelated.staff").await;
    outcome.unwrap();
    assert!(batches.iter().flat_map(lines).any(|it| it == r#"read staff [Int(1), Text("open")]"#));
}

#[tokio::test]
async fn a_rename_reveals_nothing_without_schema_events_either() {
    for rename in [
        "RENAME TABLE users TO people",
        "ALTER TABLE users CHANGE email contact text",
        // Only the server knows the result of this one.
        "ALTER TABLE users CHANGE email contact text, CONVERT TO CHARACTER SET latin1",
    ] {
        let (mut capture, mut session) = users(Version::V8_4, "no_events").await;
        capture.source = capture.source.ddl(false);
        masked(&capture, "no_events.users", &["email"]).await.unwrap();
        let table = if rename.ends_with("people") { "people" } else { "users" };
        session.each(&[rename, &format!("INSERT INTO {table} VALUES (3, 'secret 3')")]).await;
        let error = masked(&capture, "no_events.users", &["email"]).await.unwrap_err();
        assert_fatal(error, "a rename would deliver it");
    }
}
