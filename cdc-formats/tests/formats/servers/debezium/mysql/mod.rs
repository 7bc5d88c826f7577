//! Recorded on MySQL 8.4.2 with GTIDs.

use cdc_testkit::{MySql, Server, text};
use serde_json::{Value, json};

use super::{Comparison, payload};

const COMPARISON: Comparison =
    Comparison { source: "mysql", positions: &["gtid", "file", "pos", "thread"], correct };

fn correct(value: &mut Value, variant: &str) {
    for image in ["before", "after"] {
        let Some(row) = payload(value).get_mut(image) else { continue };
        if row.get("id") == Some(&json!(3)) {
            if variant != "strings" {
                assert_eq!(std::mem::replace(&mut row["u64"], json!(u64::MAX)), -1);
            }
            row["e"] = json!("c,d");
            row["j"] = json!(
                r#"{"dt":"2024-02-29 01:02:03.500000","bin":"base64:type15:yv4=","dbl":1e+100,"dec":1.50,"date":"2024-02-29","time":"01:02:03.000000"}"#
            );
        }
        if row.get("n") == Some(&json!(7)) {
            row["n"] = Value::Null;
        }
    }
}

#[tokio::test]
async fn the_output_is_debeziums_apart_from_its_losses() {
    let server = MySql::start(MySql::GTID);
    let mut session = server.session().await;
    session.each(&[include_str!("schema.sql"), include_str!("insert.sql")]).await;
    let project = COMPARISON.project(server.url(), "");
    project.catch_up();
    let truncates = "TRUNCATE all_types; TRUNCATE edge; TRUNCATE no_pk";
    session.each(&[truncates, include_str!("insert.sql"), include_str!("change.sql")]).await;
    assert_eq!(text(&project.try_catch_up().stderr).matches("debezium_invalid_date").count(), 1);
    let connected = COMPARISON.check(&project).concat();
    assert!(connected.contains("dec_10_2=12345.67,dec_65_30=1.500000000000000000000000000000,"));

    // The fields that differ between runs are checked against the server.
    let last_delete = &project.changes()[20]["source"];
    let (file, position) = (last_delete["file"].as_str().unwrap(), &last_delete["pos"]);
    let event =
        session.rows(&format!("SHOW BINLOG EVENTS IN '{file}' FROM {position} LIMIT 1")).await;
    assert_eq!(event[0][2].as_deref(), Some(&b"Delete_rows"[..]));
    let last_gtid = project.changes()[21]["source"]["gtid"].as_str().unwrap().replace(':', ":1-");
    assert_eq!(last_gtid, session.text("SELECT @@gtid_executed").await);
}
