//! What the commands do differently on Postgres.

use std::{io::BufRead, process::Stdio};

use cdc_testkit::{JSONL, Postgres, Project, Server, run, text};
use serde_json::json;

use crate::cdc;

const CREATED: &str = "SELECT pubname FROM pg_publication UNION ALL \
    SELECT slot_name FROM pg_replication_slots WHERE database = current_database()";

#[tokio::test]
async fn tail_shows_rows_and_ddl_and_leaves_nothing_behind_even_if_killed() {
    let mut session = Postgres::shared().database("tailed").await;
    session.execute("CREATE TABLE sku (id int PRIMARY KEY, stock int)").await;
    let project = Project::with_config("");
    let mut tail = project
        .spawn(cdc().args(["tail", &Postgres::shared().url_of("tailed")]).stdout(Stdio::piped()));
    project.logs("following the log").await;
    session.execute("INSERT INTO sku VALUES (7, 31); ALTER TABLE sku ADD tags text[]; UPDATE sku SET tags = '{a}'").await;
    let lines: Vec<_> =
        tail.stdout().lines().take(3).map(|line| line.unwrap()[10..].to_string()).collect();
    assert_eq!(
        lines,
        [
            "insert   tailed.sku  id=7  stock=31",
            "schema   tailed.sku  add tags text[]",
            "update   tailed.sku  id=7  stock=31  tags=[\"a\"]"
        ]
    );
    assert_eq!(session.texts(CREATED).await.len(), 3);
    drop(tail);
    session.until(&format!("SELECT WHERE NOT EXISTS ({CREATED})")).await;
}

#[tokio::test]
async fn check_creates_nothing_and_remove_takes_what_run_created() {
    let mut session = Postgres::shared().database("removed").await;
    session.execute("CREATE TABLE t (at timestamptz, cells int[])").await;
    let project = Project::new(&Postgres::shared().url_of("removed"), "removed", JSONL);
    let (check, fix) = (
        project.command("check").output().unwrap(),
        "ALTER TABLE removed.t REPLICA IDENTITY FULL;",
    );
    assert!(!check.status.success() && text(&check.stdout).contains(&format!("fix: {fix}")));
    session.execute(fix).await;
    run(&mut project.command("check"));
    assert_eq!(session.texts(CREATED).await, [""; 0]);

    let mut process = project.start();
    project.logs("following the log").await;
    let refused = project.command("remove").output().unwrap();
    assert!(!refused.status.success() && text(&refused.stderr).contains("is running"));
    process.signal("TERM");
    assert!(process.wait().await.success());

    session.execute("INSERT INTO t VALUES ('-infinity', '[0:1][1:1]={{1},{NULL}}')").await;
    project.catch_up();
    let expected =
        json!({"at": "-infinity", "cells": {"lower_bound": 0, "elements": [[1], [null]]}});
    assert_eq!(project.changes()[0]["after"], expected);

    run(&mut project.command("remove"));
    assert_eq!(session.texts(CREATED).await, [""; 0]);
    let files = std::fs::read_dir(project.folder.join("state/peer")).unwrap();
    assert_eq!(files.map(|file| file.unwrap().file_name()).collect::<Vec<_>>(), ["lock"]);
}
