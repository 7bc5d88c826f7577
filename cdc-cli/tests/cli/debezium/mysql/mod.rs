//! `recorded.jsonl` has the message values that Debezium 3.6.3 wrote for the SQL beside it, on MySQL
//! 8.4.2 with GTIDs, with schemas off and `skipped.operations=none`.

use cdc_testkit::{MySql, Server};
use serde_json::{Value, json};

use super::steady;
use crate::project::{JSONL, Project};

const POSITIONS: &[&str] = &["gtid", "file", "pos", "thread"];

/// Where Debezium alters a value, puts the right one in its place.
fn corrected(mut message: Value) -> Value {
    for image in ["before", "after"] {
        let row = &mut message[image];
        if row["id"] == 3 {
            assert_eq!((&row["u64"], &row["e"]), (&json!(-1), &json!("c\\,d")));
            row["u64"] = json!(u64::MAX);
            row["e"] = json!("c,d");
            row["j"] = json!(
                r#"{"dt":"2024-02-29 01:02:03.500000","bin":"base64:type15:yv4=","dbl":1e+100,"dec":1.50,"date":"2024-02-29","time":"01:02:03.000000"}"#
            );
        }
        if row["n"] == 7 {
            row["n"] = Value::Null;
        }
    }
    message
}

#[tokio::test]
async fn the_output_is_debeziums_apart_from_its_losses() {
    let server = MySql::start(MySql::GTID);
    let mut session = server.session().await;
    session.execute(include_str!("schema.sql")).await;
    let project = Project::new(server.url(), "golden", &format!("{JSONL}format = 'debezium'"));
    project.catch_up();
    for sql in [
        "TRUNCATE all_types; TRUNCATE edge; TRUNCATE no_pk",
        include_str!("insert.sql"),
        include_str!("change.sql"),
    ] {
        session.execute(sql).await;
    }
    let log = project.try_catch_up().stderr;
    assert_eq!(crate::project::text(&log).matches("debezium_invalid_date").count(), 1);

    let recorded: Vec<Value> =
        include_str!("recorded.jsonl").lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(project.changes().len(), recorded.len());
    for (ours, theirs) in project.changes().into_iter().zip(recorded) {
        assert_eq!(steady(ours, POSITIONS), steady(corrected(theirs), POSITIONS));
    }

    // The fields that differ between runs are checked against the server.
    let last_delete = &project.changes()[14]["source"];
    let (file, position) = (last_delete["file"].as_str().unwrap(), &last_delete["pos"]);
    let event =
        session.rows(&format!("SHOW BINLOG EVENTS IN '{file}' FROM {position} LIMIT 1")).await;
    assert_eq!(event[0][2].as_deref(), Some(&b"Delete_rows"[..]));
    let last_gtid = project.changes()[15]["source"]["gtid"].as_str().unwrap().replace(':', ":1-");
    assert_eq!(last_gtid, session.text("SELECT @@gtid_executed").await);
}
