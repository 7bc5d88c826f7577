//! Recorded on Postgres 18.6.

use cdc_testkit::{Postgres, Server, text};
use serde_json::{Value, json};

use super::{Comparison, field, payload};

const POSITIONS: &[&str] = &["sequence", "txId", "lsn"];
const COMPARISON: Comparison = Comparison { source: "postgres", positions: POSITIONS, correct };

fn correct(value: &mut Value, variant: &str) {
    for image in ["before", "after"] {
        let Some(row) = payload(value).get_mut(image).filter(|row| row.is_object()) else {
            continue;
        };
        let is_nested = row.get("a_2d") == Some(&json!([null, null]));
        let has_nan = row["id"] == 5 && variant != "strings";
        let has_filler = row.get("n") == Some(&json!(0));
        if is_nested {
            row["a_2d"] = json!([[1, 2], [3, 4]]);
        }
        if has_nan {
            (row["num"], row["num_10_2"]) = (json!("NaN"), json!("NaN"));
        }
        if row.get("dflt") == Some(&json!(7)) {
            row["dflt"] = Value::Null;
        }
        if has_filler {
            row["n"] = Value::Null;
        }

        if let Some(array) = field(value, image, "a_2d").filter(|_| is_nested) {
            array["items"] = json!({"type": "array", "optional": true, "items": array["items"]});
        }
        for column in ["num", "num_10_2"] {
            if let Some(Value::Object(decimal)) = field(value, image, column).filter(|_| has_nan) {
                decimal.retain(|name, _| name != "fields" && name != "doc");
                (decimal["type"], decimal["name"]) = (json!("string"), json!("cdc.SpecialDecimal"));
            }
        }
        if let Some(unsent) = field(value, image, "n").filter(|_| has_filler) {
            (unsent["optional"], unsent["cdc.required"]) = (json!(true), json!(true));
        }
    }
}

#[tokio::test]
async fn the_output_is_debeziums_apart_from_its_losses() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let mut session = server.session().await;
    session.each(&[include_str!("schema.sql"), include_str!("insert.sql")]).await;
    let project = COMPARISON.project(&server.url_of("postgres"), "publication = 'golden'");
    project.catch_up();
    let truncates =
        "TRUNCATE all_types; TRUNCATE toast_default; TRUNCATE toast_full; TRUNCATE no_pk";
    let statements = [truncates, include_str!("insert.sql"), include_str!("change.sql")];
    session.each(&statements.iter().flat_map(|sql| sql.split(';')).collect::<Vec<_>>()).await;
    assert_eq!(text(&project.try_catch_up().stderr).matches("debezium_interval_months").count(), 1);
    let connected = COMPARISON.check(&project).concat();
    for part in ["num_10_2=12345.67,", "num_10_2=NaN,num=NaN,", "a_2d=[[1, 2], [3, 4]],"] {
        assert!(connected.contains(part), "{part}");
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
