//! Join views, with the server's own answers as the oracle.

mod changes;
mod definitions;
mod lookups;
mod refusals;
pub(crate) mod users;
pub(crate) mod values;
mod visibility;

use std::collections::BTreeMap;

use cdc_testkit::{Server, Session};
use serde_json::{Value, json};

use crate::{clickhouse::mirror::Mirror, project::JSONL};

/// Rows by their keys, in which every number is text.
pub(crate) type Documents = BTreeMap<String, Value>;

/// How to ask the server what a view should hold. Each query gives the key first.
pub(crate) struct Oracle<'a> {
    /// The names of the columns that follow, and their query.
    pub(crate) scalars: (&'a [&'a str], &'a str),
    /// For each array, a query for its elements in order.
    pub(crate) arrays: &'a [(&'a str, &'a str)],
}

impl Oracle<'_> {
    pub(crate) async fn ask(&self, session: &mut Session) -> Documents {
        let text = |field: &Option<Vec<u8>>| field.clone().map(|it| String::from_utf8(it).unwrap());
        let mut documents = Documents::new();
        for row in session.rows(self.scalars.1).await {
            let scalars =
                self.scalars.0.iter().zip(&row[1..]).map(|(name, it)| (*name, json!(text(it))));
            let arrays = self.arrays.iter().map(|(name, _)| (*name, json!([])));
            documents.insert(text(&row[0]).unwrap(), scalars.chain(arrays).collect());
        }
        for (name, sql) in self.arrays {
            for row in session.rows(sql).await {
                if let Some(document) = documents.get_mut(&text(&row[0]).unwrap()) {
                    document[name].as_array_mut().unwrap().push(json!(text(&row[1])));
                }
            }
        }
        documents
    }
}

pub(crate) fn as_text(value: &Value) -> Value {
    match value {
        Value::Number(number) => number.to_string().into(),
        Value::Array(elements) => elements.iter().map(as_text).collect(),
        Value::Object(fields) => fields.iter().map(|(name, it)| (name, as_text(it))).collect(),
        other => other.clone(),
    }
}

pub(crate) fn difference(actual: &Documents, expected: &Documents) -> Option<String> {
    let key =
        actual.keys().chain(expected.keys()).find(|key| actual.get(*key) != expected.get(*key))?;
    let show = |all: &Documents| all.get(key).map_or("nothing".into(), Value::to_string);
    Some(format!("{key} is {:.2000}, and should be {:.2000}", show(actual), show(expected)))
}

/// The section of the view `$db.v`.
pub(crate) fn view(key: &str, sql: &str) -> String {
    format!("[[views]]\nname = '$db.v'\nkey = {key}\nsql = {}\n", json!(sql))
}

/// `rest` continues the source's section, and `$db` in it is the database.
pub(crate) fn configure(source: &Mirror, rest: &str) {
    let config = format!("name = '$db'\n[source]\nurl = '{}'\n{rest}", source.source_url);
    source.project.folder.write("cdc.toml", config.replace("$db", &source.name));
}

/// A database, and a pipeline to a file that has not run.
async fn viewing(server: &impl Server, name: &str, setup: &str, rest: &str) -> Mirror {
    let source = Mirror::of(server, name, setup).await;
    configure(&source, &format!("{rest}\n{JSONL}"));
    source
}

/// What the file's events leave of a table, as a mirror would keep it.
fn folded(source: &Mirror, table: &str) -> Documents {
    let (mut rows, table) = (BTreeMap::new(), format!("{}.{table}", source.name));
    for line in source.project.changes().iter().filter(|line| line["table"] == table) {
        let number = |name| line[name].as_str().unwrap().parse::<u64>().unwrap();
        let key = || {
            let parts = as_text(&line["key"]);
            parts
                .as_object()
                .unwrap()
                .values()
                .map(|it| it.as_str().unwrap())
                .collect::<Vec<_>>()
                .join("|")
        };
        match line["op"].as_str().unwrap() {
            "read" | "insert" | "update" => {
                drop(rows.insert(key(), (number("version"), as_text(&line["after"]))))
            }
            "delete" => drop(rows.remove(&key())),
            "truncate" => rows.clear(),
            "snapshot_end" => rows.retain(|_, (version, _)| *version >= number("since")),
            _ => {}
        }
    }
    rows.into_iter().map(|(key, (_, row))| (key, row)).collect()
}

/// Runs statements and catches up. Asserts that the view is right, and returns its new events.
async fn follow(source: &mut Mirror, oracle: &Oracle<'_>, statements: &[&str]) -> Vec<String> {
    let earlier = source.project.changes().len();
    source.each(statements).await;
    let output = source.project.try_catch_up();
    let log = crate::project::text(&output.stderr);
    assert!(output.status.success(), "{statements:?}\n{log}");
    if let Some(difference) =
        difference(&folded(source, "v"), &oracle.ask(&mut source.session).await)
    {
        panic!("{difference}\nafter {statements:?}\n{log}");
    }
    let brief = |line: &Value| {
        let key = line["key"].as_object().into_iter().flatten().map(|(_, it)| format!(" {it}"));
        line["op"].as_str().unwrap().to_string() + &key.collect::<String>()
    };
    let lines = source.project.changes().split_off(earlier);
    lines.iter().filter(|line| line["table"] == format!("{}.v", source.name)).map(brief).collect()
}
