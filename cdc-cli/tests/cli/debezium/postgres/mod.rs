//! `recorded.jsonl` has the message values that Debezium 3.6.3 wrote for the SQL beside it, on
//! Postgres 18.6, with schemas off and `skipped.operations=none`.

use cdc_testkit::{Postgres, Server};
use serde_json::{Value, json};

use super::steady;
use crate::project::{JSONL, Project, text};

const POSITIONS: &[&str] = &["sequence", "txId", "lsn"];

/// Where Debezium alters a value, puts the right one in its place.
fn corrected(mut message: Value) -> Value {
    for image in ["before", "after"] {
        let row = &mut message[image];
        if row["a_2d"] == json!([null, null]) {
            row["a_2d"] = json!([[1, 2], [3, 4]]);
        }
        if row["id"] == 5 {
            (row["num"], row["num_10_2"]) = (json!("NaN"), json!("NaN"));
        }
        if row["dflt"] == 7 {
            row["dflt"] = Value::Null;
        }
        if row["n"] == 0 {
            row["n"] = Value::Null;
        }
    }
    message
}

#[tokio::test]
async fn the_output_is_debeziums_apart_from_its_losses() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let mut session = server.session().await;
    session.execute(include_str!("schema.sql")).await;
    let rest = format!("publication = 'golden'\n{JSONL}format = 'debezium'");
    let project = Project::new(&server.url_of("postgres"), "golden", &rest);
    project.catch_up();
    let truncates =
        "TRUNCATE all_types; TRUNCATE toast_default; TRUNCATE toast_full; TRUNCATE no_pk";
    for sql in [truncates, include_str!("insert.sql"), include_str!("change.sql")] {
        session.execute(sql).await;
    }
    let log = project.try_catch_up().stderr;
    assert_eq!(text(&log).matches("debezium_interval_months").count(), 1);

    let recorded: Vec<Value> =
        include_str!("recorded.jsonl").lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(project.changes().len(), recorded.len());
    for (ours, theirs) in project.changes().into_iter().zip(recorded) {
        assert_eq!(steady(ours, POSITIONS), steady(corrected(theirs), POSITIONS));
    }

    // The fields that differ between runs are checked against the server.
    session
        .each(&[
            "SELECT FROM pg_create_logical_replication_slot('oracle', 'pgoutput')",
            "INSERT INTO no_pk VALUES (1)",
            "INSERT INTO no_pk VALUES (2)",
        ])
        .await;
    let sql = "SELECT json_build_object('txId', xid::text::int8, 'lsn', lsn - '0/0', 'sequence', \
        format('[\"%s\",\"%s\"]', lag(lsn, 2) OVER () - '0/0', lsn - '0/0')) FROM \
        pg_logical_slot_peek_binary_changes('oracle', NULL, NULL, 'proto_version', '1', 'publication_names', 'golden')";
    let messages = session.texts(sql).await;
    let last_insert: Value = messages[messages.len() - 2].parse().unwrap();
    project.catch_up();
    let source = &project.changes().pop().unwrap()["source"];
    POSITIONS.iter().for_each(|name| assert_eq!(source[name], last_insert[name], "{name}"));
}
