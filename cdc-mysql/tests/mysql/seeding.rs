//! With snapshots off, the rows that a migration puts in a new table are still changes.

use cdc_testkit::{MySql, TableCopy, Version};

use crate::capture::capture_of;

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
