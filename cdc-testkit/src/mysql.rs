use std::{
    io::Read,
    net::TcpStream,
    path::PathBuf,
    process::Command,
    sync::OnceLock,
    time::{Duration, Instant},
};

use crate::{
    Dialect, Process, Release, Scratch, Server, Session, TEST_TIMEOUT, Version, run,
    server::unused_port,
};

/// A MySQL server on loopback, where `root` has no password. Dropping it stops it.
pub struct MySql {
    url: String,
    own: Option<OwnServer>,
}

struct OwnServer {
    process: Option<Process>,
    release: Release,
    options: Vec<String>,
    port: u16,
    scratch: Scratch,
}

impl MySql {
    /// The options that turn GTIDs on.
    pub const GTID: &[&str] = &["--gtid-mode=ON", "--enforce-gtid-consistency=ON"];

    /// The same for any version. MariaDB always has them.
    pub fn with_gtids(version: Version) -> &'static [&'static str] {
        if version == Version::MariaDb { &[] } else { Self::GTID }
    }

    /// One server with default settings, for every test that leaves those and the log alone.
    ///
    /// If `CDC_TEST_MYSQL_URL` is set, it is that server, whose account needs every privilege.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<MySql> = OnceLock::new();
        SHARED.get_or_init(|| match std::env::var("CDC_TEST_MYSQL_URL") {
            Ok(url) => Self { url: url.trim_end_matches('/').into(), own: None },
            Err(_) => Self::start(&[]),
        })
    }

    /// A MySQL 8.4 of the caller's own.
    pub fn start(options: &[&str]) -> Self {
        Self::start_of(Version::V8_4, options)
    }

    /// A server of the caller's own.
    pub fn start_of(version: Version, options: &[&str]) -> Self {
        Self::start_in(Scratch::new(), Release::of(version), options)
    }

    /// Like [`shared`](Self::shared). MySQL 5.7 and 8.0 have GTIDs on, and 9 has full row metadata.
    pub fn shared_of(version: Version) -> &'static Self {
        static SHARED: [OnceLock<MySql>; 5] = [const { OnceLock::new() }; 5];
        let options = match version {
            Version::V8_4 => return Self::shared(),
            Version::V5_7 | Version::V8_0 => Self::GTID,
            Version::V9 => &["--binlog-row-metadata=FULL"],
            Version::MariaDb => &[],
        };
        SHARED[version as usize].get_or_init(|| Self::start_of(version, options))
    }

    /// One of its binlog files.
    pub fn binlog(&self, file: &str) -> PathBuf {
        self.own.as_ref().expect("the server is not the test's own").scratch.join("data").join(file)
    }

    /// A server of this release, in this folder.
    pub fn start_in(scratch: Scratch, release: Release, options: &[&str]) -> Self {
        run(Command::new("cp")
            .arg("-R")
            .arg(release.initialised_folder(options.contains(&"--lower-case-table-names=1")))
            .arg(scratch.join("data")));
        let options = options.iter().map(|option| option.to_string()).collect();
        let mut own = OwnServer { process: None, release, options, port: unused_port(), scratch };
        own.launch();
        Self { url: format!("mysql://root@127.0.0.1:{}", own.port), own: Some(own) }
    }
}

impl Server for MySql {
    const DIALECT: Dialect = Dialect::MySql;

    fn url(&self) -> &str {
        &self.url
    }

    async fn database(&self, name: &str) -> Session {
        let mut session = self.session().await;
        session
            .execute(&format!(
                "DROP DATABASE IF EXISTS `{name}`; CREATE DATABASE `{name}`; USE `{name}`"
            ))
            .await;
        session
    }

    async fn restart(&mut self, cleanly: bool) {
        let mut own = self.own.take().expect("the shared server cannot be restarted");
        let mut process = own.process.take().unwrap();
        process.signal(if cleanly { "TERM" } else { "KILL" });
        process.wait().await;
        let relaunch = move || {
            own.launch();
            own
        };
        self.own = Some(tokio::task::spawn_blocking(relaunch).await.unwrap());
    }
}

impl OwnServer {
    fn launch(&mut self) {
        let mut command = self.release.command(&self.release.server, &self.scratch.join("data"));
        command
            .arg(format!("--port={}", self.port))
            .arg(format!("--socket={}", self.scratch.join("socket").display()))
            .arg(format!("--tmpdir={}", self.scratch.path().display()))
            .args(["--bind-address=127.0.0.1", "--loose-mysqlx=OFF", "--secure-file-priv="])
            // A stock server's defaults, which some builds change.
            .args(["--log-bin=binlog", "--server-id=1", "--character-set-server=utf8mb4"])
            .args(["--binlog-format=ROW", "--loose-gtid-mode=OFF"])
            .arg("--loose-enforce-gtid-consistency=OFF")
            .arg("--collation-server=utf8mb4_general_ci")
            // Still safe when only the process is killed.
            .args([
                "--sync-binlog=0",
                "--innodb-flush-log-at-trx-commit=2",
                "--innodb-doublewrite=OFF",
            ])
            .args(&self.options)
            .stdout(self.scratch.log("log"))
            .stderr(self.scratch.log("log"));
        let (mut process, started) = (Process::spawn(&mut command), Instant::now());
        let greets = || {
            TcpStream::connect(("127.0.0.1", self.port))
                .and_then(|mut socket| socket.read_exact(&mut [0; 4]))
                .is_ok()
        };
        while !greets() {
            let hopeful = process.exited().is_none() && started.elapsed() < TEST_TIMEOUT;
            assert!(hopeful, "the server did not start:\n{}", self.scratch.read("log"));
            std::thread::sleep(Duration::from_millis(20));
        }
        self.process = Some(process);
    }
}
