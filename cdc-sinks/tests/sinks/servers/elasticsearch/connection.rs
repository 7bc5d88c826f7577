//! Accounts, TLS, and a server that refuses. OpenSearch's build has no accounts, so a front has them.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::Bytes,
    http::{HeaderMap, Method, StatusCode, Uri},
};
use cdc_core::{
    Checkpoint, Lease, MemoryOffsetStore, OffsetStore, Pipeline, Result, StoreContext, async_trait,
    offsets::LeaseDeadline,
};
use cdc_testkit::{
    MySql, OpenSearch, TlsFront, eventually,
    search::{converges, difference},
    write_certificates,
};
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};

use super::{configure, follow, indexing};

const TABLE: &str =
    "CREATE TABLE t (id int PRIMARY KEY, s mediumtext); INSERT INTO t VALUES (1, 'a')";

struct Request {
    line: String,
    account: String,
    body: Bytes,
}

impl Request {
    async fn forward(self) -> (u16, Vec<u8>) {
        OpenSearch::shared().send(&self.line, self.body).await
    }
}

/// Returns its address. It listens until the set is dropped.
async fn front<Answer>(
    answer: impl Fn(Request) -> Answer + Clone + Send + Sync + 'static,
) -> (String, JoinSet<()>)
where
    Answer: Future<Output = (u16, Vec<u8>)> + Send,
{
    let handle = async move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| {
        let account = headers.get("authorization").map_or("", |it| it.to_str().unwrap()).into();
        let (status, body) =
            answer(Request { line: format!("{method} {uri}"), account, body }).await;
        (StatusCode::from_u16(status).unwrap(), body)
    };
    let (listener, mut task) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), JoinSet::new());
    let address = listener.local_addr().unwrap().to_string();
    task.spawn(async { axum::serve(listener, Router::new().fallback(handle)).await.unwrap() });
    (address, task)
}

fn refusal(status: u16, reason: &str) -> Value {
    json!({"status": status, "error": {"type": "refused", "reason": reason}})
}

/// Gives a 429 to each document that asks for one, the first time that it comes. The rest go on one
/// by one, and are noted.
async fn refuse_some(
    request: Request,
    taken: Arc<Mutex<Vec<(String, u64)>>>,
    refused: Arc<Mutex<Vec<u64>>>,
) -> (u16, Vec<u8>) {
    if !request.line.contains("_bulk") {
        return request.forward().await;
    }
    let (mut lines, mut items) = (str::from_utf8(&request.body).unwrap().lines(), Vec::new());
    while let Some(line) = lines.next() {
        let (kind, action) =
            line.parse::<Value>().unwrap().as_object().unwrap().clone().into_iter().next().unwrap();
        let document = if kind == "index" { lines.next().unwrap() } else { "" };
        let version = action["version"].as_u64().unwrap();
        if document.contains("refuse") && !refused.lock().unwrap().contains(&version) {
            refused.lock().unwrap().push(version);
            items.push(json!({kind: refusal(429, "the queue is full")}));
            continue;
        }
        let (_, answer) = OpenSearch::shared()
            .send("POST /_bulk?refresh=true", format!("{line}\n{document}\n"))
            .await;
        items.push(serde_json::from_slice::<Value>(&answer).unwrap()["items"][0].take());
        taken.lock().unwrap().push((action["_id"].as_str().unwrap().into(), version));
    }
    (200, json!({"items": items}).to_string().into())
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_rows_last_write_is_sent_and_one_that_gets_a_429_is_sent_again() {
    let forgetful = "[[sinks.tables]]\nmatch = '*'\nsettings.gc_deletes = '0s'";
    let mut source = indexing(MySql::shared(), "busy", TABLE, forgetful).await;
    follow(&mut source, &[]).await;
    let (taken, refused) = <(Arc<Mutex<Vec<_>>>, Arc<Mutex<Vec<_>>>)>::default();
    let notes = (taken.clone(), refused.clone());
    let (address, _front) =
        front(move |it| refuse_some(it, notes.0.clone(), notes.1.clone())).await;
    configure(&source, &format!("http://{address}"), forgetful);
    let writes = "INSERT INTO t VALUES (2, 'refuse'), (3, 'refuse'), (4, 'b'), (5, 'refuse');
        DELETE FROM t WHERE id = 2; UPDATE t SET s = 'c' WHERE id = 3";
    let log = follow(&mut source, &[&format!("BEGIN; {writes}; COMMIT")]).await;
    assert!(log.contains("writes are sent again: the queue is full"), "{log}");

    let taken = taken.lock().unwrap();
    let mut ids: Vec<_> = taken.iter().map(|it| &*it.0).collect();
    ids.sort_unstable();
    assert_eq!((refused.lock().unwrap().len(), ids), (1, vec!["2", "3", "4", "5"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn no_answer_passes_for_a_write_unless_it_says_so_of_each_item() {
    let mut source = indexing(MySql::shared(), "unanswered", TABLE, "").await;
    let answers = [
        (200, json!({"items": []}), "it answered 0 of 1 writes"),
        (200, json!({"errors": false}), "the answer is not one of its API"),
        (200, json!({"items": [{"index": refusal(403, "it is read-only")}]}), "it is read-only"),
        (429, refusal(429, "too many bytes"), "writes are sent again: "),
        (502, json!("bad gateway"), "502 Bad Gateway"),
    ];
    let (turn, fakes) = (Arc::new(AtomicUsize::new(0)), answers.clone());
    let (address, _front) = front(move |request| {
        let fake =
            request.line.contains("_bulk").then(|| fakes.get(turn.fetch_add(1, Relaxed)).cloned());
        async move {
            match fake.flatten() {
                Some((status, answer, _)) => (status, answer.to_string().into()),
                None => request.forward().await,
            }
        }
    })
    .await;
    configure(&source, &format!("http://{address}"), "");
    let _pipeline = source.spawn();
    converges(&mut source, async |source| difference(source, OpenSearch::shared()).await).await;
    let log = source.project.folder.read("log");
    assert!(answers.iter().all(|(.., expected)| log.contains(expected)), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn it_waits_for_a_block_to_end_splits_a_large_request_and_names_a_larger_row() {
    let search = OpenSearch::shared();
    let mut source = indexing(MySql::shared(), "blocked", TABLE, "concurrency = 1").await;
    let large: Vec<_> = (2..8)
        .map(|id| format!("({id}, repeat('a ', {}))", OpenSearch::LARGEST_REQUEST / 5))
        .collect();
    follow(&mut source, &[&format!("INSERT INTO t VALUES {}", large.join(","))]).await;

    let block = async |is_on| {
        search.ask("PUT /blocked_mysql.t/_settings", json!({"blocks.write": is_on})).await
    };
    block(true).await;
    let pipeline = source.spawn();
    source.each(&["DELETE FROM t WHERE id > 1"]).await;
    source.project.logs("cluster_block_exception").await;
    block(false).await;
    converges(&mut source, async |source| difference(source, search).await).await;
    search.ask("POST /blocked_mysql.t/_close", Value::Null).await;
    source.each(&["UPDATE t SET s = 'b'"]).await;
    source.project.logs("index_closed_exception").await;
    search.ask("POST /blocked_mysql.t/_open", Value::Null).await;
    converges(&mut source, async |source| difference(source, search).await).await;
    drop(pipeline);

    search
        .ask(
            "PUT /blocked_mysql.t/_doc/2?version_type=external&version=9000000000000000000",
            json!({}),
        )
        .await;
    source.each(&["INSERT INTO t VALUES (2, 'late')"]).await;
    assert!(source.catch_up().contains("document \"2\" of blocked_mysql.t has a newer version"));
    source
        .each(&[&format!(
            "UPDATE t SET s = repeat('a', {}) WHERE id = 1",
            OpenSearch::LARGEST_REQUEST
        )])
        .await;
    source.stops_with("document \"1\" of blocked_mysql.t: it is larger than the server takes");
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_accounts_and_api_keys_are_used_and_no_log_has_them() {
    let mut source = indexing(MySql::shared(), "guarded", TABLE, "").await;
    let (address, _front) = front(async |mut request: Request| {
        let is_known = matches!(&*request.account, "Basic Y2RjOnBAc3M=" | "ApiKey aWQ6a2V5");
        let Some((method, path)) = request.line.split_once(" /search").filter(|_| is_known) else {
            return (401, refusal(401, "who is that").to_string().into());
        };
        request.line = format!("{method} {path}");
        request.forward().await
    })
    .await;
    write_certificates(&source.project.folder, "ca");
    let tls = TlsFront::to(address, &source.project.folder, "ca").await;
    let (port, files) = (tls.port, "ssl-ca=ca.pem&ssl-cert=ca-leaf.pem&ssl-key=ca-leaf.key");
    for (url, rest, expected) in [
        (format!("https://cdc:p%40ss@localhost:{port}/search"), "", "UnknownIssuer"),
        (format!("https://cdc:p%40ss@127.0.0.1:{port}/search?{files}"), "", "not valid for name"),
        (
            format!("https://cdc:p%40sss@localhost:{port}/search?{files}"),
            "",
            "401 Unauthorized: who is that",
        ),
        (
            format!("https://localhost:{port}/search?{files}"),
            "api_key = 'aWQ6a2V5x'",
            "401 Unauthorized",
        ),
    ] {
        configure(&source, &url, rest);
        let _pipeline = source.spawn();
        source.project.logs(expected).await;
        let log = source.project.folder.read("log");
        assert!(["p%40ss", "p@ss", "aWQ6"].iter().all(|secret| !log.contains(secret)), "{log}");
    }
    configure(&source, &format!("https://cdc:p%40ss@localhost:{port}/search?{files}"), "");
    follow(&mut source, &[]).await;
    configure(
        &source,
        &format!("https://localhost:{port}/search/?{files}"),
        "api_key = 'aWQ6a2V5'",
    );
    follow(&mut source, &["UPDATE t SET s = 'b'"]).await;
}

/// Its lease is as sure as the test says.
struct Doubtful(MemoryOffsetStore, LeaseDeadline);

struct Held(Box<dyn Lease>, LeaseDeadline);

#[async_trait]
impl OffsetStore for Doubtful {
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        Ok(Box::new(Held(self.0.acquire(cx).await?, self.1.clone())))
    }

    async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        self.0.peek(cx).await
    }

    async fn add_request(&self, _: &StoreContext, _: &str) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Lease for Held {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        self.0.load().await
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.0.save(checkpoint).await
    }

    async fn clear(&mut self) -> Result<()> {
        self.0.clear().await
    }

    fn deadline(&self) -> Option<LeaseDeadline> {
        Some(self.1.clone())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_write_is_not_sent_again_while_the_lease_is_in_doubt() {
    let mut source = indexing(MySql::shared(), "doubted", TABLE, "").await;
    let later = Instant::now() + Duration::from_secs(3600);
    let (deadline, bulks) = (LeaseDeadline::until(later), Arc::new(AtomicUsize::new(0)));
    let (lease, count) = (deadline.clone(), bulks.clone());
    let (address, _front) = front(move |request: Request| {
        let is_first = request.line.contains("_bulk") && count.fetch_add(1, Relaxed) == 0;
        is_first.then(|| lease.extend(Instant::now()));
        async move {
            match is_first {
                true => (429, refusal(429, "busy").to_string().into()),
                false => request.forward().await,
            }
        }
    })
    .await;
    let pipeline = Pipeline::builder("doubted")
        .source(cdc_mysql::MySqlSource::new(&source.source_url).unwrap())
        .sink(cdc_sinks::ElasticsearchSink::new(&format!("http://{address}")).unwrap())
        .offsets(Doubtful(MemoryOffsetStore::new(), deadline.clone()))
        .spawn();
    eventually("it is refused", async || {
        pipeline.status().warnings().contains_key("elasticsearch_busy")
    })
    .await;
    // Ten times the pause before its next try.
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(bulks.load(Relaxed), 1);
    deadline.extend(later);
    converges(&mut source, async |source| difference(source, OpenSearch::shared()).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_program_can_downcast_the_refusal_of_a_request_or_of_a_document() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, word text); INSERT INTO t VALUES (1, 'one')";
    let shop = cdc_testkit::Mirror::of(MySql::shared(), "es_downcast", setup).await;
    for (mapping, expected) in [("no_such_type", "no_such_type"), ("integer", "one")] {
        let table = cdc_sinks::ElasticsearchTable::matching("*.t").unwrap();
        let sink = cdc_sinks::ElasticsearchSink::new(&OpenSearch::shared().url()).unwrap();
        let pipeline = Pipeline::builder("downcast")
            .source(cdc_mysql::MySqlSource::new(&shop.source_url).unwrap())
            .sink(sink.table(table.mapping("word", mapping).unwrap()))
            .offsets(MemoryOffsetStore::new());
        let error = pipeline.until_caught_up().spawn().join().await.unwrap_err();
        let cause = error.downcast_ref::<cdc_sinks::ElasticsearchError>().unwrap();
        assert_eq!((cause.status, &*cause.kind), (400, "mapper_parsing_exception"), "{error}");
        assert!(cause.reason.contains(expected), "{error}");
    }
}

/// The reason is worded as Elastic Serverless words it.
#[tokio::test(flavor = "multi_thread")]
async fn settings_that_a_serverless_project_keeps_to_itself_are_left_out() {
    let (address, _front) = front(async |request: Request| {
        let kept = [
            "index.mapping.depth.limit",
            "index.mapping.nested_objects.limit",
            "index.number_of_shards",
        ];
        let body = String::from_utf8_lossy(&request.body);
        match kept.into_iter().filter(|it| body.contains(it)).collect::<Vec<_>>().join(",") {
            names if names.is_empty() => request.forward().await,
            names => {
                let reason =
                    format!("Settings [{names}] are not available when running in serverless mode");
                (400, refusal(400, &reason).to_string().into())
            }
        }
    })
    .await;
    let mut source = indexing(MySql::shared(), "serverless", TABLE, "").await;
    configure(&source, &format!("http://{address}"), "");
    follow(&mut source, &[]).await;
    follow(&mut source, &["ALTER TABLE t MODIFY id varchar(9)"]).await;
    let settings = OpenSearch::shared().ask("GET /serverless_mysql.t/_settings", Value::Null).await;
    let limits = &settings["serverless_mysql.t_cdc_rebuild_1"]["settings"]["index"]["mapping"];
    assert_eq!(*limits, json!({"total_fields": {"limit": "10000"}}));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_api_key_is_taken_up_with_no_retry_and_requests_can_be_signed() {
    static ACCEPTED: std::sync::Mutex<&str> = std::sync::Mutex::new("ApiKey b2xk");
    let mut source = indexing(MySql::shared(), "rekeyed", TABLE, "").await;
    let (address, _front) = front(async |request: Request| {
        let is_known = request.account.starts_with(*ACCEPTED.lock().unwrap());
        if is_known {
            request.forward().await
        } else {
            (401, refusal(401, "who is that").to_string().into())
        }
    })
    .await;
    configure(&source, &format!("http://{address}"), "password_file = 'secret'");
    source.project.folder.write("secret", "b2xk\n");
    let running = source.spawn();
    source.project.logs("the snapshot is complete").await;
    source.project.folder.write("secret", "bmV3\n");
    *ACCEPTED.lock().unwrap() = "ApiKey bmV3";
    source.each(&["INSERT INTO t VALUES (2, 'b')"]).await;
    let count = async || OpenSearch::shared().documents("rekeyed_mysql.t").await.unwrap().len();
    cdc_testkit::eventually("it has the row", async || count().await == 2).await;
    assert!(!source.project.folder.read("log").contains("retrying"));
    drop(running);

    *ACCEPTED.lock().unwrap() = "AWS4-HMAC-SHA256 Credential=AKID/";
    source.each(&["INSERT INTO t VALUES (3, 'c')"]).await;
    configure(&source, &format!("http://{address}"), "sigv4.region = 'eu-west-1'");
    let keys = [
        ("AWS_ACCESS_KEY_ID", "AKID"),
        ("AWS_SECRET_ACCESS_KEY", "s"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ];
    assert!(
        source.project.spawn(source.project.catch_up_command().envs(keys)).wait().await.success()
    );
    assert_eq!(count().await, 3);
}
