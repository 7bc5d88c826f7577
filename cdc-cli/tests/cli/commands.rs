use std::{io::BufRead, process::Stdio};

use cdc_testkit::{JSONL, MySql, Project, Server, eventually, refusing_address, run, text};
use serde_json::json;

use crate::cdc;

const SKU: &str = "CREATE TABLE sku (id int PRIMARY KEY, stock int, name text)";

fn nobody_listens() -> String {
    format!("mysql://cdc:hunter2@{}", refusing_address())
}

#[tokio::test]
async fn until_caught_up_delivers_each_change_once_to_every_sink() {
    let mut session = MySql::shared().database("catch_up").await;
    session.execute(&format!("{SKU}; INSERT INTO sku VALUES (7, 31, NULL)")).await;
    let project = Project::new(
        MySql::shared().url(),
        "catch_up",
        &format!("{JSONL}[[sinks]]\ntype = 'stdout'"),
    );
    assert_eq!(project.catch_up(), "");
    assert!(project.folder.join("state/peer/checkpoint.json").exists());

    session.execute("UPDATE sku SET stock = 29").await;
    assert_eq!(project.catch_up(), project.folder.read("changes.jsonl"));
    assert_eq!(project.catch_up(), "");
    let [change] = &project.changes()[..] else { panic!("{:?}", project.changes()) };
    let expected = json!({
        "op": "update", "table": "catch_up.sku", "key": {"id": 7},
        "before": {"id": 7, "stock": 31, "name": null}, "after": {"id": 7, "stock": 29, "name": null},
        "id": change["id"].as_str().unwrap(), "version": change["version"].as_str().unwrap(),
        "committed_at": change["committed_at"].as_str().unwrap(),
    });
    assert_eq!(*change, expected);
}

#[tokio::test]
async fn a_datetime_never_shifts_and_a_timestamp_is_an_instant_in_any_zones() {
    let server = MySql::start(&["--default-time-zone=+05:45"]);
    let mut session = server.database("zones").await;
    // A zone whose clocks jump from 02:00 to 03:00 on 2024-03-10, as the host's do below.
    session
        .execute(
            "INSERT INTO mysql.time_zone VALUES (1, 'N'); INSERT INTO mysql.time_zone_name VALUES \
             ('Pacific', 1); INSERT INTO mysql.time_zone_transition_type VALUES (1, 0, -28800, 0, \
             'PST'), (1, 1, -25200, 1, 'PDT'); INSERT INTO mysql.time_zone_transition VALUES (1, \
             1710064800, 1); SET time_zone = 'Pacific'; CREATE TABLE t (wall datetime(3), instant \
             timestamp(6))",
        )
        .await;
    let project = Project::new(server.url(), "zones", JSONL);
    project.catch_up();
    session
        .execute(
            "INSERT INTO t VALUES ('2024-03-10 02:30:00.5', '2024-03-10 01:59:59.000001'), \
             ('2024-03-10 02:00:00', '2024-03-10 03:00:00')",
        )
        .await;
    run(project.command("run").arg("--until-caught-up").env("TZ", "EST5EDT,M3.2.0,M11.1.0"));

    assert_eq!(
        project.changes().iter().map(|change| &change["after"]).collect::<Vec<_>>(),
        [
            &json!({"wall": "2024-03-10T02:30:00.500", "instant": "2024-03-10T09:59:59.000001Z"}),
            &json!({"wall": "2024-03-10T02:00:00", "instant": "2024-03-10T10:00:00Z"})
        ]
    );
}

#[tokio::test]
async fn a_failure_exits_non_zero_and_shows_no_password() {
    // For an account that does not exist, the server picks one of several errors at random.
    let wrong_login = format!("mysql://root:hunter2@{}", MySql::shared().address());
    let cases = [
        (Project::new(&wrong_login, "d", JSONL), "Access denied"),
        (
            Project::with_config(format!(
                "name = 'a'\nretry_for = '100ms'\n[source]\nurl = '{}'\n{JSONL}",
                nobody_listens()
            )),
            "gave up after",
        ),
        (
            Project::new(
                MySql::shared().url(),
                "d",
                "[[sinks]]\ntype = 'jsonl'\npath = 'cdc.toml/x'",
            ),
            "cdc.toml/x",
        ),
        (
            Project::new(
                MySql::shared().url(),
                "d",
                &format!("[offsets]\npath = 'cdc.toml'\n{JSONL}"),
            ),
            "offset store",
        ),
    ];
    for (project, expected) in cases {
        let output = project.try_catch_up();
        let log = text(&output.stderr);
        assert!(
            output.status.code() == Some(1) && log.contains(expected) && !log.contains("hunter2"),
            "{log}"
        );
    }
}

#[tokio::test]
async fn a_signal_is_a_clean_stop_unless_it_cuts_catching_up_short() {
    let project = Project::new(&nobody_listens(), "d", JSONL);
    for (flags, success) in [(&[][..], true), (&["--until-caught-up"], false)] {
        let mut process = project.spawn(project.command("run").args(flags));
        // The fourth pause, less its jitter.
        cdc_testkit::eventually("it has backed off", async || {
            let log = project.folder.read("log");
            (300..=400).any(|pause| log.contains(&format!("retrying in {pause}ms")))
        })
        .await;
        process.signal("TERM");
        assert_eq!(process.wait().await.success(), success, "{}", project.folder.read("log"));
    }
}

#[tokio::test]
async fn a_second_signal_abandons_a_stalled_sink() {
    let mut session = MySql::shared().database("stalled").await;
    session.execute("CREATE TABLE t (body longtext)").await;
    let project = Project::new(MySql::shared().url(), "stalled", "[[sinks]]\ntype = 'stdout'");
    let mut process = project.spawn(project.command("run").stdout(Stdio::piped()));
    project.logs("following the log").await;
    session.execute("INSERT INTO t VALUES (REPEAT('x', 1000000))").await;
    let mut unread = process.stdout();
    unread.fill_buf().unwrap();

    process.signal("INT");
    project.logs("signal again").await;
    process.signal("INT");
    assert_eq!(process.wait().await.code(), Some(1));
    assert_eq!(project.catch_up().lines().count(), 1);
}

#[tokio::test]
async fn tail_shows_changes_readably_and_leaves_nothing_behind() {
    let mut session = MySql::shared().database("tailed").await;
    session.execute(&format!("{SKU}; CREATE TABLE other (id int)")).await;
    let (project, url) = (Project::with_config(""), MySql::shared().url());
    let mut command = cdc();
    command
        .current_dir(project.folder.path())
        .args(["tail", url, "--tables", "tailed.sku"])
        .stdout(Stdio::piped());
    let mut process = project.spawn(&mut command);
    project.logs("following the log").await;
    session
        .execute(
            "INSERT INTO other VALUES (1); INSERT INTO sku VALUES (7, 31, CONCAT('a', CHAR(27), \
             '\\n')); UPDATE sku SET stock = 29; TRUNCATE sku",
        )
        .await;

    let lines = process
        .stdout()
        .lines()
        .take(3)
        .map(|line| line.unwrap().split_once("Z ").unwrap().1.to_string());
    assert_eq!(
        lines.collect::<Vec<_>>(),
        [
            r#"insert   tailed.sku  id=7  stock=31  name="a\u{1b}\n""#,
            "update   tailed.sku  id=7  stock: 31 → 29",
            "truncate tailed.sku"
        ]
    );
    // Its reader is gone now, as when `head` has seen enough.
    eventually("tail ends", async || {
        session.execute("TRUNCATE sku").await;
        process.exited().is_some()
    })
    .await;
    assert!(process.wait().await.success(), "{}", project.folder.read("log"));
    assert_eq!(std::fs::read_dir(project.folder.path()).unwrap().count(), 2);
}

#[test]
fn tail_fails_at_once_on_a_bad_address() {
    for (url, expected) in [
        (nobody_listens(), "refused"),
        ("jdbc:mysql://127.0.0.1:3306/shop".into(), "drop \"jdbc:\""),
    ] {
        let output = cdc().args(["tail", &url]).output().unwrap();
        assert!(!output.status.success() && text(&output.stderr).contains(expected), "{output:?}");
    }
}

#[tokio::test]
async fn check_prints_statements_that_make_it_pass() {
    let server = MySql::shared();
    let mut session = server.database("checked").await;
    session
        .execute(&format!(
            "{SKU}; DROP USER IF EXISTS cdc_checked; CREATE USER cdc_checked IDENTIFIED BY \
             'p@ss/#%41 ?'"
        ))
        .await;
    let project = Project::new(
        &format!("mysql://cdc_checked:${{PASSWORD}}@{}", server.address()),
        "checked",
        JSONL,
    );
    let check = || project.command("check").env("PASSWORD", "p@ss/#%41 ?").output().unwrap();

    let failed = check();
    assert!(!failed.status.success() && text(&failed.stderr).contains("3 problems"), "{failed:?}");
    for fix in text(&failed.stdout).lines().filter_map(|line| line.strip_prefix("  fix: ")) {
        session.execute(fix).await;
    }
    let passed = check();
    assert!(passed.status.success() && text(&passed.stdout).starts_with("ok"), "{passed:?}");
    assert!(run(cdc().args(["check", &format!("{}/checked", server.url())])).starts_with("ok"));
    assert_eq!(
        std::fs::read_dir(project.folder.path()).unwrap().count(),
        1,
        "check changed something"
    );
}

#[tokio::test]
async fn changes_do_not_vanish_into_a_file_that_was_removed() {
    let mut session = MySql::shared().database("rotated").await;
    session.execute(SKU).await;
    let project = Project::new(MySql::shared().url(), "rotated", JSONL);
    let _process = project.start();
    project.logs("following the log").await;
    std::fs::remove_file(project.folder.join("changes.jsonl")).unwrap();
    session.execute("INSERT INTO sku VALUES (1, 2, 'kept')").await;
    eventually("a new file has the row", async || {
        project.folder.read("changes.jsonl").contains("kept")
    })
    .await;
}

#[tokio::test]
async fn a_write_that_is_cut_short_leaves_no_torn_line_and_loses_nothing() {
    let mut session = MySql::shared().database("cut_short").await;
    session.execute(SKU).await;
    let project = Project::new(MySql::shared().url(), "cut_short", JSONL);
    project.catch_up();
    for id in 0..20 {
        session.execute(&format!("INSERT INTO sku VALUES ({id}, 1, REPEAT('x', 5000))")).await;
    }
    // A limit on the size of files stands in for a full disk.
    let script = r#"trap '' XFSZ; ulimit -f 50; exec "$0" run "$1""#;
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", script, env!("CARGO_BIN_EXE_cdc")]).arg(project.folder.join("cdc.toml"));
    let process = project.spawn(&mut limited);
    project.logs("removing a torn line").await;
    drop(process);

    project.catch_up();
    assert_eq!(cdc_testkit::Folded::from_lines(&project.folder.read("changes.jsonl")).changes, 20);
}
