//! With snapshots off, the rows that a migration puts in a new table are still changes.

use cdc_testkit::{Capture, MySql, Server, TableCopy, Version};

use crate::capture::{capture_of, source};

async fn a_new_tables_first_rows_come_with_snapshots_off(version: Version) {
    let setup = "CREATE TABLE existing (id int PRIMARY KEY); INSERT INTO existing VALUES (1), (2)";
    let server = MySql::shared_of(version);
    let (capture, mut session) = capture_of(server, "seeded", setup).await;
    session
        .execute(
            "CREATE TABLE inserted (id int PRIMARY KEY); INSERT INTO inserted VALUES (1), (2);
             CREATE TABLE copied LIKE existing; INSERT INTO copied SELECT * FROM existing;
             CREATE TABLE draft (id int PRIMARY KEY); INSERT INTO draft VALUES (3);
             RENAME TABLE draft TO renamed",
        )
        .await;
    let mut tables = vec!["copied", "inserted", "renamed"];
    // With GTIDs, 5.7 refuses this statement.
    if version != Version::V5_7 {
        session.execute("CREATE TABLE selected AS SELECT * FROM existing").await;
        tables.push("selected");
    }
    let mut copy = TableCopy::default();
    copy.apply(&capture.batches().await);
    assert_eq!((copy.tables(), copy.reads), (tables.clone(), 0));
    for table in tables {
        copy.assert_equals(&mut session, table).await;
    }
}
crate::on_each_version!(a_new_tables_first_rows_come_with_snapshots_off);

async fn so_do_those_of_a_table_that_is_filled_outside_the_filter(version: Version) {
    let server = MySql::shared_of(version);
    let mut session = server.database("staged").await;
    let setup = "CREATE TABLE archive (id int PRIMARY KEY); INSERT INTO archive VALUES (1);
                 CREATE TABLE live_copied LIKE archive; INSERT INTO live_copied VALUES (1)";
    session.execute(setup).await;
    let capture = Capture::start(source(server.url(), "staged").tables(["staged.live_*"])).await;
    session
        .execute(
            "CREATE TABLE first LIKE archive; INSERT INTO first VALUES (1), (2); RENAME TABLE first TO second;
             CREATE TABLE IF NOT EXISTS keyless (a int); INSERT INTO keyless VALUES (3), (3);
             CREATE TABLE _live_copied_gho LIKE live_copied; INSERT INTO _live_copied_gho VALUES (1)",
        )
        .await;
    assert_eq!(capture.lines().await, [""; 0]);
    session
        .execute(
            "RENAME TABLE second TO live_keyed, archive TO live_existing;
             ALTER TABLE keyless RENAME live_keyless; INSERT INTO live_keyless VALUES (4);
             RENAME TABLE live_copied TO _live_copied_del, _live_copied_gho TO live_copied",
        )
        .await;
    let mut copy = TableCopy::default();
    copy.apply(&capture.batches().await);
    copy.ends.sort();
    assert_eq!(copy.ends, ["live_keyed", "live_keyless"]);
    copy.assert_equals(&mut session, "live_keyed").await;
    copy.assert_equals(&mut session, "live_keyless").await;
}
crate::on_each_version!(so_do_those_of_a_table_that_is_filled_outside_the_filter);
