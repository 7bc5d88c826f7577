//! An application's own parts in a config.

use std::sync::{Arc, Mutex};

use cdc_config::{Config, Context, Registry};
use cdc_conformance::{ScriptedSource, batch, table};
use cdc_core::{Batch, CredentialProvider, Result, Value, credentials::Login, sink_with};
use cdc_testkit::Scratch;
use cdc_transforms::Map;
use serde::Deserialize;
use serde_json::json;

const CONFIG: &str = "name = 'own'
[source]
url = 'script://7'
[[transforms]]
type = 'scale'
tables = 'shop.sku'
by = '3'
[[sinks]]
type = 'memory'
password_file = 'secret'
prefix = '${CARGO_PKG_NAME}'";

#[derive(Deserialize)]
struct Script {
    url: String,
}

#[derive(Deserialize)]
struct Scale {
    by: i64,
}

#[derive(Deserialize)]
struct Memory {
    prefix: String,
}

type Lines = Arc<Mutex<Vec<String>>>;
type MemoryState = (Lines, String, Arc<dyn CredentialProvider>);

async fn remember((lines, prefix, provider): &mut MemoryState, batch: Batch) -> Result<()> {
    let password = provider.credentials(Login::default()).await?.password;
    let line = |row| format!("{prefix} {password} {row}");
    lines.lock().unwrap().extend(batch.changes().filter_map(|it| it.after()).map(line));
    Ok(())
}

fn registry(lines: Lines) -> Registry {
    let script = |Script { url }, _: &Context<'_>| {
        let sku = table("shop.sku", &["id"], &[("id", "i64"), ("n", "i64")])?;
        let n: i64 = url.trim_start_matches("script://").parse().unwrap();
        Ok(ScriptedSource::new([batch(
            &[sku],
            json!([{"op": "insert", "after": {"id": 1, "n": n}}]),
        )?]))
    };
    let scale = |Scale { by }, cx: &Context<'_>| {
        let map = Map::column("n", move |row, n| n.set(Value::Int(row.try_get::<i64>("n")? * by)));
        Ok(map.tables(cx.tables()))
    };
    Registry::new().source("script", script).transform("scale", scale).sink(
        "memory",
        move |Memory { prefix }, cx| {
            Ok(sink_with((lines.clone(), prefix, cx.credentials().unwrap()), remember))
        },
    )
}

#[tokio::test]
async fn own_parts_are_built_from_their_sections() {
    let (lines, folder) = (Lines::default(), Scratch::new());
    folder.write("secret", "open sesame\n");
    let config =
        Config::parse(CONFIG, folder.path()).unwrap().with_registry(registry(lines.clone()));
    for _ in 0..2 {
        config.pipeline().unwrap().until_caught_up().spawn().join().await.unwrap();
    }
    assert_eq!(*lines.lock().unwrap(), ["cdc-config open sesame id=1, n=21"]);
    assert!(crate::manual::schema_of(&registry(lines))(&CONFIG.parse().unwrap()));
    assert!(!format!("{config:?}").contains("script://7"));
}

#[test]
fn their_mistakes_have_lines_and_no_values() {
    for (right, wrong, expected) in [
        (
            "script:",
            "scrip:",
            "line 3: source.url: the URL does not start with mysql://, postgres:// or kafka:// or script://",
        ),
        (
            "7'",
            "7'\npassword_file = 'a'",
            "line 4: source.password_file: this type has no password",
        ),
        ("'3'", "'hunter2'", "line 7: transforms.by: expected i64"),
        ("'memory'", "'memroy'", "\"stdout\" or \"memory\", and not \"memroy\""),
        ("prefix", "prefx", "line 11: sinks.prefx: unknown key"),
        (
            "prefix",
            "password_command = 'hunter2'\nprefix",
            "line 11: sinks.password_command: `password_file` is set too",
        ),
        (
            "password_file = 'secret'",
            "password_command = []",
            "line 10: sinks.password_command: expected a command",
        ),
    ] {
        let config = Config::parse(&CONFIG.replacen(right, wrong, 1), ".");
        let error = config
            .and_then(|it| it.with_registry(registry(Lines::default())).pipeline())
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
}
