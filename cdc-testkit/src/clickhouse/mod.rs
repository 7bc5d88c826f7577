mod gate;
mod program;

use std::{
    net::TcpStream,
    sync::OnceLock,
    time::{Duration, Instant},
};

pub use self::{
    gate::{Gate, Held},
    program::ClickHouseRelease,
};
use crate::{Process, Scratch, TEST_TIMEOUT, server::unused_port, tls_front::http_client};

/// `cdc` has the password `p@ss/wörd`, and `reader` can write nothing.
const USERS: &str = "<clickhouse>
  <profiles><default/><reading><readonly>2</readonly></reading></profiles>
  <users>
    <default><password/></default>
    <cdc><password>p@ss/wörd</password></cdc>
    <reader><password/><profile>reading</profile></reader>
    <visitor><password/><grants><query>GRANT SELECT ON *.*</query></grants></visitor>
  </users>
</clickhouse>";

/// A ClickHouse server on loopback, where `default` has no password. Dropping it stops it.
pub struct ClickHouse {
    url: String,
    port: u16,
    release: ClickHouseRelease,
    process: Option<Process>,
    scratch: Scratch,
}

impl ClickHouse {
    /// One server, for every test that leaves it running.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<ClickHouse> = OnceLock::new();
        SHARED.get_or_init(Self::start)
    }

    /// A server of the caller's own. Its zone is far from UTC, so that a use of it shows.
    pub fn start() -> Self {
        Self::start_in(Scratch::new())
    }

    /// The same, in this folder.
    pub fn start_in(scratch: Scratch) -> Self {
        Self::start_of(ClickHouseRelease::usual(), scratch)
    }

    /// The same, of this release.
    pub fn start_of(release: ClickHouseRelease, scratch: Scratch) -> Self {
        let (port, users) = (unused_port(), scratch.write("users.xml", USERS));
        let config = format!(
            "<clickhouse>
              <listen_host>127.0.0.1</listen_host><http_port>{port}</http_port>
              <users_config>{}</users_config><timezone>Pacific/Chatham</timezone>
              <send_crash_reports><enabled>false</enabled></send_crash_reports>
            </clickhouse>",
            users.display()
        );
        scratch.write("config.xml", config);
        let url = format!("http://default@127.0.0.1:{port}");
        let mut server = Self { url, port, release, process: None, scratch };
        server.launch();
        server
    }

    /// Its URL, for an account with every privilege.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Its host and port.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Its process, which must be running.
    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    /// Gives `cdc` this password, by a restart.
    pub fn rotate_password(&mut self, password: &str) {
        self.scratch.write("users.xml", USERS.replace("p@ss/wörd", password));
        self.kill();
        self.launch();
    }

    /// Kills it with SIGKILL, and leaves its files.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Whether it is one of the LTS releases, which lack some features.
    pub fn is_lts(&self) -> bool {
        self.release != ClickHouseRelease::Newest
    }

    /// Starts another release on its files.
    pub fn upgrade(&mut self, release: ClickHouseRelease) {
        self.kill();
        self.release = release;
        self.launch();
    }

    /// Starts it again on the same port. This blocks for about a second.
    pub fn launch(&mut self) {
        let mut command = self.release.command(&self.scratch, self.port);
        command
            // It would otherwise ask a cloud's metadata service where it is.
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .stdout(self.scratch.log("log"))
            .stderr(self.scratch.log("log"));
        let (mut process, started) = (Process::spawn(&mut command), Instant::now());
        while TcpStream::connect(self.address()).is_err() {
            let hopeful = process.exited().is_none() && started.elapsed() < TEST_TIMEOUT;
            assert!(hopeful, "the server did not start:\n{}", self.scratch.read("log"));
            std::thread::sleep(Duration::from_millis(20));
        }
        self.process = Some(process);
    }

    /// Runs a statement that may fail, and returns its answer or the server's message.
    pub async fn try_query(&self, sql: &str) -> Result<Vec<u8>, String> {
        self.send("wait_end_of_query=1", sql.into()).await
    }

    /// The same with these parameters of the URL, and perhaps with data after the statement.
    pub async fn send(&self, settings: &str, body: Vec<u8>) -> Result<Vec<u8>, String> {
        let request = http_client().post(format!("{}/?{settings}", self.url));
        let response = request.body(body).send().await.map_err(|it| it.to_string())?;
        let status = response.status();
        let body = response.bytes().await.map_err(|error| error.to_string())?;
        if status.is_success() {
            Ok(body.into())
        } else {
            Err(String::from_utf8_lossy(&body).into())
        }
    }

    /// Runs a statement that must succeed, and returns its lines, with tabs between the values.
    pub async fn lines(&self, sql: &str) -> Vec<String> {
        let answer = self.try_query(sql).await;
        let answer = answer.unwrap_or_else(|error| panic!("{error}\nin: {sql:.500}"));
        String::from_utf8_lossy(&answer).lines().map(String::from).collect()
    }

    /// Waits until a query works and has a row.
    pub async fn until(&self, sql: &str) {
        let has_row = async || self.try_query(sql).await.is_ok_and(|answer| !answer.is_empty());
        crate::eventually(sql, has_row).await;
    }
}
