//! Row images that hold less than the whole row.

use cdc_core::{Batch, Value};
use cdc_testkit::{MySql, Server, Version};
use fastrand::Rng;
use serde_json::Value as Json;

use crate::capture::{capture_of, logged};

async fn what_an_image_leaves_out_is_absent(version: Version) {
    let setup = "CREATE TABLE t (a int, id int PRIMARY KEY, b int, body blob); INSERT INTO t \
                 VALUES (1, 2, 3, 'x'), (4, 5, 6, 'y')";
    let (capture, mut session) = capture_of(MySql::shared_of(version), "images", setup).await;
    for (image, id) in [("MINIMAL", 2), ("NOBLOB", 5)] {
        session.execute(&format!("SET binlog_row_image = '{image}'")).await;
        session.execute(&format!("UPDATE t SET b = NULL WHERE id = {id}")).await;
        session.execute(&format!("DELETE FROM t WHERE id = {id}")).await;
    }
    assert_eq!(
        capture.lines().await,
        [
            "update t [Absent, Int(2), Absent, Absent] [Absent, Absent, Null, Absent]",
            "delete t [Absent, Int(2), Absent, Absent]",
            "update t [Int(4), Int(5), Int(6), Absent] [Int(4), Int(5), Null, Absent]",
            "delete t [Int(4), Int(5), Null, Absent]",
        ]
    );
}

crate::on_each_version!(what_an_image_leaves_out_is_absent);

const PARTIAL: &str = "SET binlog_row_value_options = 'PARTIAL_JSON'";
const DOCUMENT: &str = r#"'{"a": [1, [2.5, "room for more", {}], "a text that leaves some room"],
    "é \\"k\\"": {"": null, "b": "another text with some room"}, "n": 18446744073709551615}'"#;
const PATHS: [&str; 12] = [
    "$.a",
    "$.a[0]",
    "$.a[1]",
    "$.a[last]",
    "$.a[1][1]",
    "$.a[1][2].z",
    "$.a[9]",
    "$.n",
    "$.n[0]",
    "$.m",
    r#"$."é \\"k\\"".b"#,
    r#"$."é \\"k\\""."""#,
];
const VALUES: [&str; 8] =
    ["7", "-1e-3", "1.50", "NULL", "'é\"'", "DATE '2024-02-29'", "JSON_ARRAY(1)", "JSON_OBJECT()"];

fn edit(column: &str, random: &mut Rng) -> String {
    (0..random.u8(..4)).fold(column.into(), |inner, _| {
        let path = random.choice(PATHS).unwrap();
        match ["JSON_SET", "JSON_SET", "JSON_REPLACE", "JSON_REMOVE"][random.usize(..4)] {
            "JSON_REMOVE" => format!("JSON_REMOVE({inner}, '{path}')"),
            function => {
                format!("{function}({inner}, '{path}', {})", random.choice(VALUES).unwrap())
            }
        }
    })
}

async fn partial_json_gives_whole_documents(version: Version) {
    let server = MySql::start_of(version, &[]);
    let setup = "CREATE TABLE t (a json, id int PRIMARY KEY, b json, c json, n int)";
    let (capture, mut session) = capture_of(&server, "d", setup).await;
    session.execute(&format!("INSERT INTO t (id, n) VALUES (1, 0), (2, 0); {PARTIAL}")).await;
    capture.batches().await;

    let (mut random, mut expected) = (Rng::with_seed(version as u64), Vec::new());
    for step in 0..400 {
        let [a, c] = ["a", "c"].map(|column| match step % 8 {
            0 => DOCUMENT.into(),
            _ => edit(column, &mut random),
        });
        let b = if random.bool() { "NULL" } else { "'[]'" };
        session.execute(&format!("UPDATE t SET a = {a}, b = {b}, c = {c}, n = n + 1")).await;
        for row in session.rows("SELECT a, b, c FROM t ORDER BY id").await {
            let parse = |text: Vec<u8>| serde_json::from_slice::<Json>(&text).unwrap();
            expected.extend(row.into_iter().map(|field| field.map(parse)));
        }
    }
    let batches = capture.batches().await;
    let found = batches.iter().flat_map(Batch::changes).flat_map(|change| {
        ["a", "b", "c"].map(|column| match change.after().unwrap().get(column) {
            Some(Value::Json(text)) => Some(text.parse::<Json>().unwrap()),
            Some(Value::Null) => None,
            other => panic!("{other:?}"),
        })
    });
    let found: Vec<_> = found.collect();
    assert_eq!(found.iter().zip(&expected).find(|(found, expected)| found != expected), None);
    assert_eq!(found.len(), expected.len());
    assert!(logged(&mut session, "Update_rows_partial").await > 100);
}

crate::on_each_version!(partial_json_gives_whole_documents: V8_0, V8_4, V9);

#[tokio::test]
async fn partial_json_without_the_old_document_stops_the_pipeline() {
    let server = MySql::shared();
    let setup = format!(
        "CREATE TABLE t (id int PRIMARY KEY, a json); INSERT INTO t VALUES (1, {DOCUMENT})"
    );
    let (capture, _) = capture_of(server, "partial", &setup).await;
    let update = "SET binlog_row_image = 'MINIMAL'; UPDATE partial.t SET a = JSON_SET(a, '$.n', 1)";
    server.session().await.execute(&format!("{PARTIAL}; {update}")).await;
    assert!(capture.stops_with("part of the document, and not the document").await.is_empty());
}
