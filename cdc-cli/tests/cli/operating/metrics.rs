use std::net::{TcpListener, TcpStream};

use cdc_testkit::{
    ClickHouse, Dialect, JSONL, Mirror, MySql, Process, Project, Proxy, Server, eventually,
    from_each_source, http_client, refusing_address, text, users, views,
};
use serde_json::Value;

use super::TABLE;

struct Served {
    process: Process,
    url: String,
    pipeline: String,
}

impl Served {
    async fn by(source: &Mirror, arguments: &[&str]) -> Self {
        let process = source.project.spawn(source.project.command("run").args(arguments));
        source.project.logs("serving metrics").await;
        let log = source.project.folder.read("log");
        let url = log.split_whitespace().find(|word| word.starts_with("http://")).unwrap().into();
        Self { process, url, pipeline: source.name.clone() }
    }

    async fn get(&self, path: &str) -> (u16, String) {
        let answer = http_client().get(format!("{}{path}", self.url)).send().await.unwrap();
        (answer.status().as_u16(), answer.text().await.unwrap())
    }

    /// `metric` may have labels after the pipeline's, behind a comma.
    async fn until(&self, metric: &str, is_right: impl Fn(f64) -> bool) {
        let (name, labels) = metric.split_at(metric.find(',').unwrap_or(metric.len()));
        let start = format!("{name}{{pipeline=\"{}\"{labels}}} ", self.pipeline);
        eventually(metric, async || {
            let (_, page) = self.get("/metrics").await;
            page.lines()
                .find_map(|line| line.strip_prefix(&start))
                .is_some_and(|it| is_right(it.parse().unwrap()))
        })
        .await;
    }
}

async fn metrics_follow_an_outage_of_the_sink(server: &impl Server) {
    let mut source = Mirror::of(server, "metered", TABLE).await;
    let proxy = Proxy::to(&ClickHouse::shared().address()).await;
    let settings = "timeout = '6s'\nunfit_values = 'null'\n[[sinks.tables]]\nmatch = '*'\ncolumn_types.n = 'Int8'\n[metrics]\nlisten = 0";
    source.configure_for(&proxy.url_for(ClickHouse::shared().url()), settings);
    let served = Served::by(&source, &[]).await;
    served.until("cdc_changes_total", |it| it == 3.0).await;
    source.each(&["INSERT INTO t VALUES (4, 1000), (5, 1000)"]).await;
    served.until("cdc_changes_total", |it| it == 5.0).await;
    served.until("cdc_warnings_total,warning=\"clickhouse_unfit_value\"", |it| it == 2.0).await;
    for metric in [
        "cdc_bytes_total",
        "cdc_flush_seconds_count,sink=\"clickhouse\"",
        "cdc_flush_seconds_sum,sink=\"clickhouse\"",
        "cdc_state,state=\"running\"",
    ] {
        served.until(metric, |it| it > 0.0).await;
    }
    served.until("cdc_queue_limit_bytes", |it| it == f64::from(14 << 20)).await;
    served
        .until("cdc_retained_log_bytes", |it| it.is_nan() == (source.dialect == Dialect::MySql))
        .await;
    served.until("cdc_lag_seconds", |it| it < 1.0).await;
    assert_eq!(served.get("/readyz").await, (200, "running\n".into()));

    // The queue stays full only while a request hangs, and the sink may need a new connection.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    proxy.redirect(&silent.local_addr().unwrap().to_string());
    proxy.freeze();
    source.each(&["ALTER TABLE t ADD s text", "UPDATE t SET s = repeat('x', 1000)"]).await;
    served.until("cdc_queue_bytes", |it| it > 0.0).await;
    proxy.redirect(&refusing_address());
    served.until("cdc_lag_seconds", |it| it > 2.0).await;
    served.until("cdc_lag_bytes", |it| it > 500.0).await;
    served.until("cdc_retries_total", |it| it > 0.0).await;
    eventually("it is not ready", async || {
        served.get("/readyz").await == (503, "retrying\n".into())
    })
    .await;
    assert_eq!(served.get("/healthz").await.0, 200);
    proxy.redirect(&ClickHouse::shared().address());
    served.until("cdc_lag_seconds", |it| it < 1.0).await;
    assert_eq!((served.get("/readyz").await.0, served.get("/other").await.0), (200, 404));
}
from_each_source!(metrics_follow_an_outage_of_the_sink);

#[tokio::test(flavor = "multi_thread")]
async fn the_lag_grows_while_the_source_is_silent() {
    let mut source = Mirror::of(MySql::shared(), "cut_off", TABLE).await;
    let proxy = Proxy::to(MySql::shared().address()).await;
    source.source_url = proxy.url_for(&source.source_url);
    views::configure(&source, &format!("read_timeout = '1h'\n{JSONL}"));
    let served = Served::by(&source, &["--listen", "0"]).await;
    served.until("cdc_changes_total", |it| it == 3.0).await;
    // The stream hangs with no error, and new connections work.
    proxy.freeze();
    source.each(&["DELETE FROM t"]).await;
    served.until("cdc_lag_seconds", |it| it > 3.0).await;
    served.until("cdc_queue_bytes", |it| it == 0.0).await;
    assert_eq!(served.get("/readyz").await.0, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_shows_and_a_standby_is_healthy_but_not_ready() {
    let fill = "INSERT INTO t SELECT n + 4, n FROM numbers; DROP TABLE numbers; ANALYZE TABLE t";
    let source =
        Mirror::of(MySql::shared(), "probed", &format!("{TABLE}; {}; {fill}", users::numbers()))
            .await;
    views::configure(
        &source,
        &format!("snapshot_rows_per_second = 10\nsnapshot_parallelism = 1\n{JSONL}"),
    );
    let mut owner = Served::by(&source, &["--listen", ":0"]).await;
    owner.until("cdc_snapshot_rows", |it| it > 0.0).await;
    owner.until("cdc_snapshot_tables", |it| it == 1.0).await;
    owner.until("cdc_snapshot_estimated_rows", |it| it == 1003.0).await;
    let address = owner.url.strip_prefix("http://").unwrap();
    assert!(
        address.starts_with("127.0.0.1:")
            && TcpStream::connect(address.replace(".1:", ".2:")).is_err()
    );
    let taken = source.project.command("run").args(["--listen", address]).output().unwrap();
    assert!(text(&taken.stderr).contains(&format!("cannot listen on {address}")));

    let standby = Served::by(&source, &["--listen", "127.0.0.2:0"]).await;
    assert!(standby.url.starts_with("http://127.0.0.2:"));
    assert_eq!(
        (standby.get("/healthz").await.0, standby.get("/readyz").await),
        (200, (503, "standby\n".into()))
    );
    standby.until("cdc_lag_seconds", f64::is_nan).await;
    owner.process.signal("KILL");
    eventually("it takes over", async || standby.get("/readyz").await.0 == 200).await;
}

#[test]
fn a_wrong_address_is_refused() {
    let valid = format!(
        "name = 'p'\n[metrics]\nlisten = 9464\n[source]\nurl = 'mysql://root@127.0.0.1:1'\n{JSONL}"
    );
    let expected = "expected a port such as 9464";
    Project::assert_refused(
        &valid,
        &[
            ("9464", "70000", expected),
            ("9464", "'0.0.0.0'", expected),
            ("9464", "true", expected),
            ("listen", "lisen", "listen"),
        ],
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn logs_can_be_json_to_the_last_error() {
    let source = Mirror::of(MySql::shared(), "logged", TABLE).await;
    let entries = |project: &Project| {
        let output = project
            .command("run")
            .args(["--until-caught-up", "--log-format", "json"])
            .output()
            .unwrap();
        text(&output.stderr).lines().map(|line| line.parse().unwrap()).collect::<Vec<Value>>()
    };
    let first = entries(&source.project).remove(0);
    assert!(
        first["message"].as_str().unwrap().starts_with("following the log")
            && first["timestamp"].is_string()
    );
    assert_eq!([&first["level"], &first["pipeline"]], ["INFO", &source.name]);
    let last = entries(&Project::with_config("name = \"")).pop().unwrap();
    assert!(
        last["level"] == "ERROR" && last["message"].as_str().unwrap().contains("cdc.toml"),
        "{last}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn each_table_has_a_state_and_a_count_and_their_labels_are_bounded() {
    let many: String = (0..210)
        .map(|it| format!("CREATE TABLE m{it} (id int PRIMARY KEY); INSERT INTO m{it} VALUES (1);"))
        .collect();
    let source = Mirror::of(MySql::shared(), "many_metered", &many).await;
    views::configure(&source, &format!("tables = ['$db.*']\n{JSONL}"));
    let served = Served::by(&source, &["--listen", "0"]).await;
    served.until("cdc_table_changes_total,table=\"*\"", |it| it >= 10.0).await;
    served.until("cdc_tables,state=\"live\"", |it| it == 210.0).await;
    assert_eq!(served.get("/metrics").await.1.matches("cdc_table_state{").count(), 3 * 200);

    let mut source = Mirror::of(MySql::shared(), "paused_metered", TABLE).await;
    source.catch_up();
    source.query("ALTER TABLE $db.t ADD CONSTRAINT small CHECK id < 4").await;
    let served = Served::by(&source, &["--listen", "0"]).await;
    source.each(&["INSERT INTO t VALUES (4, 4)"]).await;
    let state =
        |state| format!("cdc_table_state,table=\"paused_metered_mysql.t\",state=\"{state}\"");
    served.until(&state("paused"), |it| it == 1.0).await;
    served.until("cdc_table_changes_total,table=\"paused_metered_mysql.t\"", |it| it >= 1.0).await;
    let shown = cdc_testkit::run(&mut source.project.command("status"));
    let expected = "tables: 0 live, 0 copying, 1 paused\n  paused_metered_mysql.t is paused in sink clickhouse: ";
    assert!(shown.contains(expected) && shown.contains("VIOLATED_CONSTRAINT"), "{shown}");
    source.query("ALTER TABLE $db.t DROP CONSTRAINT small").await;
    served.until(&state("live"), |it| it == 1.0).await;
    served.until("cdc_tables,state=\"paused\"", |it| it == 0.0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pipeline_that_fails_leaves_the_others_of_its_process_running() {
    let mut source = Mirror::of(MySql::shared(), "neighbours", TABLE).await;
    source.configure("");
    let other = Project::new(
        MySql::shared().url(),
        &source.name,
        "[[sinks]]\ntype = 'jsonl'\npath = 'out.jsonl'\n[[transforms]]\ntype = 'outbox'\ntables = '*'\ntopic = '{n}'\nkey = []\npayload = 'id'",
    );
    let other_config = other.folder.join("cdc.toml").display().to_string();
    let mut served = Served::by(&source, &[&other_config, "--listen", "0"]).await;
    let both = format!("{}: running\npeer: running\n", source.name);
    eventually("both run", async || served.get("/readyz").await == (200, both.clone())).await;
    assert!(other.folder.join("state").is_dir());

    // Its topic cannot be NULL.
    source.each(&["INSERT INTO t (id) VALUES (0)"]).await;
    eventually("one fails", async || served.get("/healthz/peer").await == (503, "failed\n".into()))
        .await;
    source.each(&["INSERT INTO t (id) VALUES (9)"]).await;
    ClickHouse::shared().until(&format!("SELECT 1 FROM {}.t WHERE id = 9", source.name)).await;
    let codes =
        ["/healthz", &format!("/readyz/{}", source.name), "/readyz/nobody"].map(String::from);
    for (path, code) in codes.iter().zip([503, 200, 404]) {
        assert_eq!(served.get(path).await.0, code, "{path}");
    }
    let (_, page) = served.get("/metrics").await;
    assert!([&source.name, "peer"].iter().all(|it| page.contains(&format!("pipeline=\"{it}\""))));
    served.process.signal("INT");
    assert!(!served.process.wait().await.success());
    source.project.logs("these pipelines failed: peer").await;

    let twice = other.command("run").arg(&other_config).output().unwrap();
    assert!(text(&twice.stderr).contains("two pipelines have the name peer"));
    let schema =
        std::process::Command::new(env!("CARGO_BIN_EXE_cdc")).arg("schema").output().unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&schema.stdout).unwrap()["required"][0], "name");
}
