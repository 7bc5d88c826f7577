//! Sinks with names, filters and transforms of their own.

use std::os::unix::fs::PermissionsExt;

use cdc_testkit::{MySql, Project, Server, run, text};
use serde_json::{Value, json};

use crate::cdc;

const TABLES: &str = "CREATE TABLE users (id int PRIMARY KEY, email text); \
    CREATE TABLE orders (id int PRIMARY KEY); CREATE TABLE audit (id int PRIMARY KEY); \
    INSERT INTO users VALUES (1, 'a@b.c'); INSERT INTO orders VALUES (2); \
    INSERT INTO audit VALUES (3)";

fn jsonl(path: &str, keys: &str) -> String {
    format!("[[sinks]]\ntype = 'jsonl'\npath = '{path}'\n{keys}\n")
}

fn config(database: &str, sinks: &[String]) -> String {
    let url = MySql::shared().url();
    format!("name = 'routed'\n[source]\nurl = '{url}'\ntables = '{database}.*'\n{}", sinks.concat())
}

/// The new rows of this operation in a file, in the order of their ids.
fn rows(project: &Project, file: &str, op: &str) -> Vec<Value> {
    let lines = project.folder.read(file);
    let events = lines.lines().map(|line| line.parse::<Value>().unwrap());
    let mut rows: Vec<_> =
        events.filter(|it| it["op"] == op).map(|it| it["after"].clone()).collect();
    rows.sort_by_key(|row| row["id"].as_i64());
    rows
}

fn read_counts<const N: usize>(project: &Project, files: [&str; N]) -> [usize; N] {
    files.map(|file| rows(project, file, "read").len())
}

#[tokio::test]
async fn an_added_sink_alone_gets_the_existing_rows_wherever_it_stands() {
    MySql::shared().database("added_sink").await.execute(TABLES).await;
    let configure = |files: &[&str]| {
        config("added_sink", &files.iter().map(|file| jsonl(file, "")).collect::<Vec<_>>())
    };
    let project = Project::with_config(configure(&["a"]));
    project.catch_up();
    project.folder.write("cdc.toml", configure(&["a", "b"]));
    project.catch_up();
    assert_eq!(read_counts(&project, ["a", "b"]), [3, 3]);

    // The new sink takes the first one's default name, and the config is reached by another path.
    project.folder.write("cdc.toml", configure(&["c", "./a", "b"]));
    let arguments = ["run", "../cdc.toml", "--until-caught-up"];
    run(cdc().current_dir(project.folder.join("state")).args(arguments));
    assert_eq!(read_counts(&project, ["a", "b", "c"]), [3, 3, 3]);
}

#[tokio::test]
async fn a_snapshot_can_be_for_some_sinks() {
    MySql::shared().database("chosen_sink").await.execute(TABLES).await;
    let sinks = [jsonl("a", ""), jsonl("b", "name = 'audit'\nspool.path = 's'"), jsonl("c", "")];
    let project = Project::with_config(config("chosen_sink", &sinks));
    project.catch_up();
    run(project.command("snapshot").args(["*", "--sink", "audit"]));
    project.catch_up();
    assert_eq!(read_counts(&project, ["a", "b", "c"]), [3, 6, 3]);
    let arguments = ["chosen_sink.users", "--sink", "jsonl-2", "--sink", "audit"];
    run(project.command("snapshot").args(arguments));
    project.catch_up();
    assert_eq!(read_counts(&project, ["a", "b", "c"]), [3, 7, 4]);

    let refused = project.command("snapshot").args(["--sink", "adit"]).output().unwrap();
    let expected = "no sink named adit\nhint: its sinks are jsonl, audit, jsonl-2";
    assert!(!refused.status.success() && text(&refused.stderr).contains(expected), "{refused:?}");
    let shown = run(&mut project.command("status"));
    assert!(shown.contains("sinks: jsonl, audit, jsonl-2\nspool: s\n  sink: audit\n"), "{shown}");
    let status: Value = run(project.command("status").arg("--json")).parse().unwrap();
    assert_eq!(status["sinks"][1], json!({"name": "audit", "type": "jsonl"}));
    assert_eq!([&status["spools"][0]["sink"], &status["spools"][0]["path"]], ["audit", "s"]);
}

#[tokio::test]
async fn a_filter_and_a_mask_act_on_their_sink_alone() {
    let mut session = MySql::shared().database("own_filter").await;
    session.execute(TABLES).await;
    let configure = |included: &str, column: &str| {
        let keys = format!(
            "name = 'public'\ninclude_tables = {included}\nexclude_tables = '*.audit'\n\
             [[sinks.transforms]]\ntype = 'mask_columns'\ncolumns = '{column}'"
        );
        config("own_filter", &[jsonl("public", &keys), jsonl("all", "")])
    };
    let project = Project::with_config(configure("['*.users', '*.audit']", "email"));
    project.catch_up();
    session.execute("INSERT INTO users VALUES (4, 'd@e.f'); INSERT INTO orders VALUES (5)").await;
    project.catch_up();
    assert_eq!(rows(&project, "public", "read"), [json!({"id": 1, "email": "***"})]);
    assert_eq!(rows(&project, "public", "insert"), [json!({"id": 4, "email": "***"})]);
    assert_eq!(rows(&project, "all", "read")[0], json!({"id": 1, "email": "a@b.c"}));
    assert_eq!(
        rows(&project, "all", "insert"),
        [json!({"id": 4, "email": "d@e.f"}), json!({"id": 5})]
    );

    // A table that enters the filter is read for that sink.
    project.folder.write("cdc.toml", configure("'*'", "email"));
    project.catch_up();
    assert_eq!(read_counts(&project, ["public", "all"]), [3, 3]);
    assert!(!project.folder.read("public").contains('@'));

    for (included, column, expected) in [
        ("'*'", "emial", "there is no column emial"),
        ("['*.users', 'own_filter.ordres']", "email", "sink public takes own_filter.ordres"),
    ] {
        project.folder.write("cdc.toml", configure(included, column));
        let checked = project.command("check").output().unwrap();
        assert!(
            !checked.status.success() && text(&checked.stdout).contains(expected),
            "{checked:?}"
        );
    }
}

#[tokio::test]
async fn files_get_their_mode() {
    MySql::shared().database("file_mode").await.execute(TABLES).await;
    let files = "[[sinks]]\ntype = 'files'\nurl = 'lake'\nfile_mode = '0604'\n".to_string();
    let project =
        Project::with_config(config("file_mode", &[jsonl("a", "file_mode = '0640'"), files]));
    project.catch_up();
    let mode = std::fs::metadata(project.folder.join("a")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o640);
    let mut find = std::process::Command::new("find");
    find.arg(project.folder.join("lake")).args(["-name", "*.parquet", "-perm", "0604"]);
    assert_eq!(run(&mut find).lines().count(), 3);
}
