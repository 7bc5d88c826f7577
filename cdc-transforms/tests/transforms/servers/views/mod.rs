//! Join views, with the server's own answers as the oracle.

mod changes;
mod definitions;
mod lookups;
mod refusals;
mod values;
mod visibility;

use std::collections::BTreeMap;

use cdc_testkit::{
    JSONL, Mirror, Server,
    views::{Documents, Oracle, as_text, configure, difference},
};
use serde_json::Value;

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
    let log = cdc_testkit::text(&output.stderr);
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
