//! Who may write to a folder, and what happens when its server fails.

use std::fs;

use axum::{Router, extract::Request, http::StatusCode};
use cdc_testkit::{
    Hdfs, MinIo, Mirror, MySql, Postgres, Project, Proxy, Scratch, TlsFront, eventually,
    http_client, text, write_certificates,
};

use super::{Store, capture, configure, crashes, lake};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY)";

async fn has_ids(store: &Store, source: &Mirror, count: usize) {
    let expected: Vec<_> = (1..=count).map(|id| id.to_string()).collect();
    eventually("the rows are there", async || store.lines(&source.name, "id").await.len() >= count)
        .await;
    assert_eq!(store.lines(&source.name, "id").await, expected);
}

/// It wakes after its successor has pruned the manifest that would have stopped it.
async fn a_frozen_owner_adds_nothing(name: &str, store: Store) {
    let mut source = Mirror::of(MySql::shared(), name, TABLE).await;
    configure(&source, &store.url(), "");
    source.catch_up();
    let moments = ["create _cdc/manifests", "put _cdc/staging", "publish"];
    for (id, moment) in (1..).zip(moments) {
        source.each(&[&format!("INSERT INTO t VALUES ({id})")]).await;
        let scratch = Scratch::new();
        let mut frozen = crashes::spawn(&source, &store, ["STOP", moment], &scratch);
        let state = format!("/proc/{}/stat", frozen.id());
        eventually("it stops", async || fs::read_to_string(&state).unwrap().contains(") T ")).await;
        (0..4).for_each(|_| drop(source.catch_up()));
        frozen.signal("CONT");
        let (status, log) = (frozen.wait().await, scratch.read("log"));
        // One that never got as far as owning the folder may take its turn.
        assert!(log.contains("this process is fenced") || (id != 2 && status.success()), "{log}");
        has_ids(&store, &source, id).await;
    }
    source.catch_up();
    assert_eq!(store.paths("_cdc/staging").await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn on_s3_a_frozen_owner_adds_nothing() {
    crashes::obey_parent().await;
    a_frozen_owner_adds_nothing("frozen_s3", Store::s3("frozen").await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_hdfs_a_frozen_owner_adds_nothing() {
    crashes::obey_parent().await;
    a_frozen_owner_adds_nothing("frozen_hdfs", Store::hdfs("frozen")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_owner_gives_its_slot_to_a_successor() {
    let mut source = Mirror::of(Postgres::shared(), "succeeded", TABLE).await;
    let store = Store::s3("succeeded").await;
    configure(&source, &store.url(), "file_age = '1h'");
    source.catch_up();
    let mut old = source.spawn();
    source.project.logs("following the log").await;
    source.each(&["INSERT INTO t VALUES (1)"]).await;
    source.project.catch_up();
    assert!(!old.wait().await.success());
    source.project.logs("this process is fenced").await;
    has_ids(&store, &source, 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn two_machines_with_their_own_checkpoints_do_not_take_turns() {
    let mut source = Mirror::of(MySql::shared(), "rivals", TABLE).await;
    let store = Store::s3("rivals").await;
    configure(&source, &store.url(), "file_age = '50ms'\nexactly_once = false");
    source.catch_up();
    let mut old = source.spawn();
    source.project.logs("following the log").await;
    source.each(&["INSERT INTO t VALUES (1)"]).await;
    has_ids(&store, &source, 1).await;
    let other = Project::with_config(source.project.folder.read("cdc.toml"));
    other.catch_up();
    source.each(&["INSERT INTO t VALUES (2)"]).await;
    assert!(!old.wait().await.success());
    source.project.logs("this process is fenced").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_local_disk_a_second_process_waits() {
    let mut source = capture(MySql::shared(), "standing_by", TABLE, "file_age = '50ms'").await;
    source.catch_up();
    let (store, first) = (lake(&source.project), source.spawn());
    source.project.logs("following the log").await;
    let _second = source.spawn();
    source.project.logs("waiting until another process").await;
    source.each(&["INSERT INTO t VALUES (1)"]).await;
    has_ids(&store, &source, 1).await;
    let (removal, _) = source.project.try_call(async |config| config.pipeline()?.remove().await);
    assert!(removal.unwrap_err().to_string().contains("the pipeline is running"));
    drop(first);
    source.each(&["INSERT INTO t VALUES (2)"]).await;
    has_ids(&store, &source, 2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_silent_server_is_waited_for() {
    let minio = MinIo::shared().await.endpoint();
    let stores =
        [(Store::s3("silent").await, minio), (Store::hdfs("silent"), Hdfs::shared().url())];
    for (store, server) in stores {
        let mut source = Mirror::of(MySql::shared(), "silent_store", TABLE).await;
        let address = server.rsplit('/').next().unwrap();
        let proxy = Proxy::to(address).await;
        let near = proxy.url_for(&format!("x://a@{address}")).replace("x://a@", "");
        configure(
            &source,
            &store.url().replace(address, &near),
            "file_age = '50ms'\ntimeout = '2s'",
        );
        source.catch_up();
        let _running = source.spawn();
        source.project.logs("following the log").await;
        source.each(&["INSERT INTO t VALUES (1)"]).await;
        eventually("there is a file", async || !store.paths("silent").await.is_empty()).await;
        proxy.freeze();
        source.each(&["INSERT INTO t VALUES (2)"]).await;
        source.project.logs("the server was silent").await;
        eventually("the row is there", async || store.lines("silent", "id").await.len() == 2).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn s3_is_reached_over_tls_and_its_refusals_are_named() {
    let setup = format!("{TABLE}; INSERT INTO t VALUES (1)");
    let source = Mirror::of(MySql::shared(), "s3_refusals", &setup).await;
    let (store, minio) = (Store::s3("refusals").await, MinIo::shared().await.endpoint());
    let cases = [
        (MinIo::KEYS.1, "hunter2", "SignatureDoesNotMatch"),
        (MinIo::KEYS.0, "nobody", "InvalidAccessKeyId"),
        (MinIo::KEYS.0, "a%0Ab", "aws_access_key_id has a blank"),
        ("//lake/", "//pond/", "create the bucket"),
    ];
    for (right, wrong, expected) in cases {
        configure(&source, &store.url().replace(right, wrong), "");
        source.stops_with(expected);
        assert!(!text(&source.project.try_catch_up().stderr).contains("hunter2"));
    }

    let forward = move |request: Request| async move {
        let (mut parts, body) = request.into_parts();
        // Like a server that ignores the condition, it says that the file was written.
        let is_conditional = parts.headers.contains_key("if-none-match");
        let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
        let request = http_client().request(parts.method, format!("{minio}{}", parts.uri));
        let answer =
            request.headers(std::mem::take(&mut parts.headers)).body(body).send().await.unwrap();
        let (mut status, mut headers) = (answer.status(), answer.headers().clone());
        if is_conditional && status == StatusCode::PRECONDITION_FAILED {
            status = StatusCode::OK;
            headers.insert("etag", "\"1\"".parse().unwrap());
        }
        headers.remove("transfer-encoding");
        (status, headers, answer.bytes().await.unwrap())
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let careless = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback(forward)).into_future());
    configure(&source, &store.url().replace(minio, &careless), "");
    source.stops_with("overwrites a file when told not to");

    let folder = &source.project.folder;
    write_certificates(folder, "ca");
    let front = TlsFront::to(minio.replace("http://", ""), folder, "ca").await;
    let properties = format!(
        "[sinks.properties]\nendpoint = 'https://localhost:{}'\nssl_ca = 'ca.pem'\n\
         ssl_cert = 'ca-leaf.pem'\nssl_key = 'ca-leaf.key'",
        front.port
    );
    configure(&source, &store.url(), &properties);
    source.catch_up();
    has_ids(&store, &source, 1).await;

    configure(&source, &format!("{}/closed", Hdfs::shared().url()), "properties.user = 'stranger'");
    source.stops_with("AccessControlException: Permission denied: user=stranger");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_folder_keeps_its_pipeline_its_layout_and_its_checkpoint() {
    let setup = format!("{TABLE}; INSERT INTO t VALUES (1)");
    let mut source = capture(MySql::shared(), "guarded", &setup, "").await;
    source.catch_up();
    let (store, folder) = (lake(&source.project), source.project.folder.path().to_owned());
    assert!(!folder.join("state").exists());
    let status = source.project.call(async |config| config.pipeline()?.status().await);
    assert!(status.checkpoint().is_some());
    source.each(&["INSERT INTO t VALUES (2)"]).await;
    for (rest, expected) in [
        ("format = 'jsonl'", "the files that are there are Parquet"),
        ("partition = 'dt=%F'", "with the partition columns (pt_hour)"),
        (
            "[[sinks]]\ntype = 'stdout'",
            "has the pipeline's checkpoint\nhint: set exactly_once = true",
        ),
    ] {
        configure(&source, "lake", rest);
        source.stops_with(expected);
    }
    let other = capture(MySql::shared(), "intruder", TABLE, "").await;
    configure(&other, &store.url(), "");
    other.stops_with("has the files of the pipeline guarded_mysql");

    configure(&source, "lake", &format!("exactly_once = true\n{}", cdc_testkit::JSONL));
    // The added sink gets a snapshot, which the files do not.
    source.project.catch_up();
    assert_eq!(source.project.changes().iter().filter(|it| it["op"] == "read").count(), 2);
    has_ids(&store, &source, 2).await;
    let own = store.paths("_cdc/").await;
    let latest = own.iter().rfind(|path| path.contains("manifests")).unwrap();
    let catalog = own.iter().find(|path| path.ends_with("tables.json")).unwrap();
    for (path, right, wrong, expected) in [
        (latest, "\"format\":1", "\"format\":2", "has format 2, and this release reads 1"),
        (latest, "}", "", "is damaged"),
        (latest, "tables.json", "gone", "is missing"),
        (
            catalog,
            "\"fields\":[0]",
            "\"fields\":[7]",
            "the stored layout of guarded_mysql/t is damaged",
        ),
    ] {
        let path = folder.join("lake").join(path);
        let whole = fs::read_to_string(&path).unwrap();
        fs::write(&path, whole.replace(right, wrong)).unwrap();
        source.stops_with(expected);
        fs::write(&path, whole).unwrap();
    }
    assert_eq!(store.paths("_cdc/").await, own);

    source.project.remove();
    configure(&source, "lake", "exactly_once = false");
    // Each quick run has moved the versions further ahead of the clock.
    source.project.catch_up();
    configure(&source, "lake", "");
    source.stops_with("an offset store has the checkpoint");
    let ops = store.lines("guarded", "_cdc_op").await;
    assert_eq!(ops, ["read", "insert", "snapshot_end", "read", "read"]);
}
