//! The Debezium format, against recordings of Debezium 3.6.3.
//!
//! Each folder has what Debezium wrote for the SQL beside it, as a key, a value and headers on each
//! line: the snapshot after `schema.sql` and `insert.sql`, and the stream of a truncate of each table,
//! `insert.sql` again and `change.sql`. All have `topic.prefix=peer` and `skipped.operations=none`.

mod mysql;
mod postgres;
mod reading;

use cdc_testkit::{JSONL, Kafka, Message, Project};
use serde_json::{Value, json};

const MODES: &str = "decimal_handling_mode = 'string'\nbigint_unsigned_handling_mode = 'precise'\n\
    interval_handling_mode = 'string'\nbinary_handling_mode = 'hex'\n";

fn recording(source: &str, variant: &str, part: &str) -> Vec<Value> {
    let path = format!(
        "{}/tests/formats/servers/debezium/{source}/{variant}.{part}.jsonl",
        env!("CARGO_MANIFEST_DIR")
    );
    std::fs::read_to_string(path).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

/// The payload, whether or not it has a schema around it.
fn payload(value: &mut Value) -> &mut Value {
    if value.get("payload").is_some() { &mut value["payload"] } else { value }
}

/// The schema of a column in `before` or `after`, if the message has schemas.
fn field<'a>(value: &'a mut Value, image: &str, column: &str) -> Option<&'a mut Value> {
    let named = |schema: &'a mut Value, name: &str| {
        schema.get_mut("fields")?.as_array_mut()?.iter_mut().find(|it| it["field"] == name)
    };
    named(named(value.get_mut("schema")?, image)?, column)
}

struct Comparison {
    source: &'static str,
    /// The fields of `source` that differ from run to run, apart from times.
    positions: &'static [&'static str],
    /// Where Debezium alters a value, puts the right one in its place. It is given the variant.
    correct: fn(&mut Value, &str),
}

impl Comparison {
    /// It has a file, and a topic for each variant. `rest` continues the `[source]` section.
    fn project(&self, url: &str, rest: &str) -> Project {
        let mut config = format!(
            "name = 'peer'\n[source]\nurl = '{url}'\ntables = ['golden.*']\nsnapshot_parallelism = 1\n\
             {rest}\n{JSONL}format = 'debezium'\n"
        );
        let strings = format!("{MODES}transaction_metadata = true");
        for (variant, keys) in
            [("default", ""), ("schemas", "include_schemas = true"), ("strings", &strings)]
        {
            let (kafka, source) = (Kafka::shared().url(), self.source);
            config += &format!(
                "[[sinks]]\ntype = 'kafka'\nurl = '{kafka}'\nformat = 'debezium'\n\
                 topic = 'written.{source}.{variant}'\n{keys}\n"
            );
        }
        Project::with_config(config)
    }

    /// Replaces what differs from run to run with its JSON type.
    fn steady(&self, mut message: Value) -> Value {
        let blur = |field: &mut Value| *field = json!([field.is_u64(), field.is_string()]);
        if let Some(headers) = message.get_mut("headers").and_then(Value::as_object_mut) {
            headers.retain(|name, _| !name.starts_with("cdc."));
            headers.values_mut().for_each(|header| *header = payload(header).take());
            blur(&mut headers["__debezium.context.runId"]);
        }
        let value = payload(&mut message["value"]);
        let times = ["ts_ms", "ts_us", "ts_ns"];
        let in_source = times.iter().chain(self.positions).map(|name| format!("/source/{name}"));
        for pointer in times
            .iter()
            .chain(&["id", "transaction/id"])
            .map(|it| format!("/{it}"))
            .chain(in_source)
        {
            value.pointer_mut(&pointer).map(blur);
        }
        if value.get("status").is_some() {
            blur(&mut message["key"]["id"]);
        } else if value["op"] == "r" {
            // Chunks have no first or last row, and no one place in the log.
            value["source"]["snapshot"] = "true".into();
            self.positions.iter().for_each(|name| value["source"][name] = Value::Null);
        } else if let Some(unset @ Value::Null) = value.pointer_mut("/source/snapshot") {
            // Its default, which the converter of one variant was told not to fill in.
            *unset = "false".into();
        }
        message
    }

    /// Asserts that every variant is as it was recorded, and that Kafka Connect reads the schemas.
    /// Returns what that made of each value.
    fn check(&self, project: &Project) -> Vec<String> {
        let topic = |variant| Kafka::shared().read(&format!("written.{}.{variant}", self.source));
        for variant in ["default", "schemas", "strings"] {
            let mut recorded =
                ["snapshot", "stream"].map(|part| recording(self.source, variant, part));
            let [snapshot, stream] = &mut recorded;
            snapshot.iter_mut().for_each(|message| spell_as_in_log(message, stream));
            let (mut boundaries, mut theirs): (Vec<_>, Vec<_>) =
                recorded.concat().into_iter().partition(|it| it["value"].get("status").is_some());
            theirs.iter_mut().for_each(|message| (self.correct)(&mut message["value"], variant));
            let mut ours: Vec<_> = topic(variant).iter().map(as_recorded).collect();
            if variant == "default" {
                let values = ours
                    .iter()
                    .map(|it| json!({"value": it["value"]}))
                    .filter(|it| !it["value"].is_null());
                let lines = project.changes().into_iter().map(|value| json!({"value": value}));
                self.assert_same(lines.collect(), values.collect(), "the file");
            }
            for messages in [&mut ours, &mut theirs] {
                let reads = messages
                    .iter_mut()
                    .take_while(|it| payload(&mut it["value"].clone())["op"] == "r")
                    .count();
                messages[..reads].sort_by_key(|it| {
                    payload(&mut it["value"].clone())["source"]["table"].to_string()
                });
            }
            self.assert_same(ours, theirs, variant);
            if !boundaries.is_empty() {
                let is_own = |it: &&Message| {
                    it.key.as_ref().unwrap().contains('-') == (self.source == "mysql")
                };
                let all = Kafka::shared().read("peer.transaction");
                let ours = all.iter().filter(is_own).map(as_recorded).collect();
                self.assert_same(ours, std::mem::take(&mut boundaries), "transactions");
            }
        }
        let parts = topic("schemas").into_iter().flat_map(|message| [message.key, message.value]);
        Kafka::ask_java("connect", &parts.flatten().collect::<Vec<_>>())
    }

    fn assert_same(&self, ours: Vec<Value>, theirs: Vec<Value>, what: &str) {
        let (mut differences, counts) = (Vec::new(), (ours.len(), theirs.len()));
        for (index, (ours, theirs)) in ours.into_iter().zip(theirs).enumerate() {
            compare(&self.steady(ours), &self.steady(theirs), &index.to_string(), &mut differences);
        }
        assert!(
            differences.is_empty() && counts.0 == counts.1,
            "{what}, {counts:?}:\n{}",
            differences.join("\n")
        );
    }
}

/// Debezium spells some values of a snapshot otherwise than it does the same row's insert.
fn spell_as_in_log(read: &mut Value, stream: &[Value]) {
    let place =
        |it: &mut Value| (it["key"].clone(), payload(&mut it["value"])["source"]["table"].clone());
    let wanted = place(read);
    let mut inserts = stream.iter().filter(|it| payload(&mut it["value"].clone())["op"] == "c");
    let mut insert = inserts.find(|it| place(&mut (*it).clone()) == wanted).unwrap().clone();
    payload(&mut read["value"])["after"] = payload(&mut insert["value"])["after"].take();
}

fn as_recorded(message: &Message) -> Value {
    let header = |(name, text): (&String, &String)| {
        (name.clone(), if name.ends_with("key") { text.parse().unwrap() } else { json!(text) })
    };
    let key = message.key.as_ref().map(|key| key.parse::<Value>().unwrap());
    let mut recorded = json!({"key": key, "value": message.json()});
    if !message.headers.is_empty() {
        recorded["headers"] = Value::Object(message.headers.iter().map(header).collect());
    }
    recorded
}

fn compare(ours: &Value, theirs: &Value, path: &str, differences: &mut Vec<String>) {
    match (ours, theirs) {
        (Value::Object(own), Value::Object(other)) if own.keys().eq(other.keys()) => {
            own.iter().for_each(|(name, it)| {
                compare(it, &other[name], &format!("{path}/{name}"), differences)
            });
        }
        (Value::Array(own), Value::Array(other)) if own.len() == other.len() => {
            for (index, (ours, theirs)) in own.iter().zip(other).enumerate() {
                let name = theirs.get("field").map_or(index.to_string(), Value::to_string);
                compare(ours, theirs, &format!("{path}/{name}"), differences);
            }
        }
        _ if ours != theirs => differences.push(format!(
            "{path}: {:.250} for {:.250}",
            ours.to_string(),
            theirs.to_string()
        )),
        _ => {}
    }
}
