mod program;

use std::{
    collections::BTreeMap,
    fs,
    net::TcpStream,
    os::unix::process::CommandExt,
    process::Command,
    sync::OnceLock,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

pub use self::program::SearchRelease;
use crate::{
    Process, Scratch, TEST_TIMEOUT, eventually, install, run, server::unused_port,
    tls_front::http_client,
};

const QUICK: &str = "-Xms768m\n-Xmx768m\n-XX:+UseSerialGC\n-XX:TieredStopAtLevel=1";
const NOBODY: u32 = 65534;

/// One node of OpenSearch, or of another [release](SearchRelease), on loopback. Dropping it stops it.
pub struct OpenSearch {
    port: u16,
    release: SearchRelease,
    has_accounts: bool,
    process: Option<Process>,
    scratch: Scratch,
}

impl OpenSearch {
    /// The largest request that a server for tests takes, in bytes.
    pub const LARGEST_REQUEST: usize = 1 << 20;

    /// One server, for every test that leaves it running.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<OpenSearch> = OnceLock::new();
        SHARED.get_or_init(Self::start)
    }

    /// A server of the caller's own, which is quick to start.
    pub fn start() -> Self {
        let limit = format!("http.max_content_length: {}b", Self::LARGEST_REQUEST);
        Self::start_with(Scratch::new(), (SearchRelease::usual(), false), QUICK, &limit)
    }

    /// One that needs a login. Its [URL](Self::url) has a superuser's.
    pub fn start_with_accounts(release: SearchRelease) -> Self {
        Self::start_with(Scratch::new(), (release, true), QUICK, "")
    }

    /// Which server it is.
    pub fn release(&self) -> SearchRelease {
        self.release
    }

    /// One for the benchmark, in this folder.
    pub fn start_tuned_in(scratch: Scratch) -> Self {
        Self::start_with(
            scratch,
            (SearchRelease::usual(), false),
            "-Xms2g\n-Xmx2g\n-XX:+UseG1GC",
            "",
        )
    }

    fn start_with(
        scratch: Scratch,
        (release, has_accounts): (SearchRelease, bool),
        java_options: &str,
        settings: &str,
    ) -> Self {
        let (port, transport, folder) = (unused_port(), unused_port(), scratch.path().display());
        ["config", "tmp"].iter().for_each(|name| fs::create_dir(scratch.join(name)).unwrap());
        let config = format!(
            "discovery.type: single-node\nnetwork.host: 127.0.0.1\nhttp.port: {port}\n\
             transport.port: {transport}\npath.data: {folder}/data\npath.logs: {folder}/logs\n\
             cluster.routing.allocation.disk.threshold_enabled: false\n{settings}\n"
        );
        scratch.write(
            "config/jvm.options",
            format!("{java_options}\n-Djava.io.tmpdir={folder}/tmp\n"),
        );
        let logging = "appender.out.type = Console\nappender.out.name = out\n\
                       rootLogger.level = warn\nrootLogger.appenderRef.out.ref = out\n";
        scratch.write("config/log4j2.properties", logging);
        release.configure(&scratch, &config, has_accounts);
        let mut server = Self { port, release, has_accounts, process: None, scratch };
        server.launch();
        server
    }

    /// Kills it with SIGKILL, and leaves its files.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Starts it again on the same port. This blocks for some seconds.
    pub fn launch(&mut self) {
        let mut command = self.release.command(&self.scratch);
        command
            .current_dir(self.scratch.path())
            .stdout(self.scratch.log("log"))
            .stderr(self.scratch.log("log"));
        if install::is_root() {
            run(Command::new("chown").args(["-R", &NOBODY.to_string()]).arg(self.scratch.path()));
            command.uid(NOBODY).gid(NOBODY);
        }
        let (mut process, started) = (Process::spawn(&mut command), Instant::now());
        while TcpStream::connect(self.address()).is_err() {
            let hopeful = process.exited().is_none() && started.elapsed() < 2 * TEST_TIMEOUT;
            assert!(hopeful, "the server did not start:\n{}", self.scratch.read("log"));
            std::thread::sleep(Duration::from_millis(20));
        }
        self.process = Some(process);
    }

    /// Its host and port.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Its URL.
    pub fn url(&self) -> String {
        format!(
            "http://{}{}",
            if self.has_accounts { "admin:hunter2@" } else { "" },
            self.address()
        )
    }

    /// Sends a request, as in `GET /shop.users/_mapping`, and returns its status and its answer.
    pub async fn send(&self, request: &str, body: impl Into<Vec<u8>>) -> (u16, Vec<u8>) {
        let (method, path) = request.split_once(' ').unwrap();
        let request = http_client().request(method.parse().unwrap(), self.url() + path);
        let response = request
            .header("content-type", "application/json")
            .body(body.into())
            .send()
            .await
            .unwrap();
        (response.status().as_u16(), response.bytes().await.unwrap().into())
    }

    /// The same, for one that must succeed once the server has recovered. A null body is none.
    pub async fn ask(&self, request: &str, body: Value) -> Value {
        let (body, mut last) =
            (if body.is_null() { String::new() } else { body.to_string() }, None);
        eventually(request, async || last.insert(self.send(request, body.clone()).await).0 != 503)
            .await;
        let (status, answer) = last.unwrap();
        assert!(status < 300, "{request}: {}", String::from_utf8_lossy(&answer));
        serde_json::from_slice(&answer).unwrap()
    }

    /// By id, of which there are at most 10,000. With no such index it returns `None`.
    pub async fn documents(&self, index: &str) -> Option<BTreeMap<String, Value>> {
        self.send(&format!("POST /{index}/_refresh"), "").await;
        self.search(index, json!({"match_all": {}})).await
    }

    /// The same, for those that match a query and were written before the last refresh.
    pub async fn search(&self, index: &str, query: Value) -> Option<BTreeMap<String, Value>> {
        let body = json!({"size": 10_000, "query": query}).to_string();
        let (_, answer) = self.send(&format!("POST /{index}/_search"), body).await;
        let answer: Value = serde_json::from_slice(&answer).unwrap();
        let hits = answer["hits"]["hits"].as_array()?.iter();
        Some(
            hits.map(|hit| (hit["_id"].as_str().unwrap().into(), hit["_source"].clone())).collect(),
        )
    }
}
