use std::{
    fs,
    io::Read,
    net::TcpStream,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
    time::{Duration, Instant},
};

use crate::{
    Dialect, PATIENCE, Process, Scratch, Server, Session, install, run, server::unused_port,
};

/// A MySQL server's programs.
#[derive(Clone)]
pub struct Release {
    server: PathBuf,
    /// For MariaDB: the folder that holds its `bin` and `share`.
    mariadb_base: Option<PathBuf>,
}

impl Release {
    /// MySQL 8.4, which tests use unless they need another.
    pub fn v8_4() -> Self {
        Self::from_conda("8.4.2")
    }

    /// MySQL 9, which has VECTOR.
    pub fn v9() -> Self {
        Self::from_conda("9.6.0")
    }

    fn from_conda(version: &str) -> Self {
        let packages = [&format!("mysql-server={version}")[..], &format!("mysql-client={version}")];
        Self {
            server: install::conda_packages(&format!("mysql-{version}"), &packages).join("mysqld"),
            mariadb_base: None,
        }
    }

    /// Whatever this machine can offer: MySQL 8.4, an installed server, or Debian's MariaDB.
    pub fn any() -> Self {
        if install::conda().is_some() {
            return Self::v8_4();
        }
        let server =
            install::find("mysqld").or_else(|| install::find("mariadbd")).unwrap_or_else(|| {
                install::debian_packages(
                    "mariadb",
                    &["mariadb-server", "mariadb-server-core", "mariadb-client-core"],
                )
                .join("usr/sbin/mariadbd")
            });
        let server = fs::canonicalize(server).unwrap();
        let is_mariadb = server.ends_with("mariadbd");
        Self {
            mariadb_base: server.ancestors().nth(2).filter(|_| is_mariadb).map(PathBuf::from),
            server,
        }
    }

    /// One of the programs that come with the server.
    pub fn program(&self, name: &str) -> PathBuf {
        self.server.with_file_name(name)
    }

    fn command(&self, program: &Path, data: &Path) -> Command {
        let mut command = Command::new(program);
        let user = run(Command::new("id").arg("-un"));
        command
            .arg("--no-defaults")
            .arg(format!("--user={}", user.trim()))
            .arg(format!("--datadir={}", data.display()));
        match &self.mariadb_base {
            Some(base) => {
                // An unpacked server's libraries are not where the loader looks.
                let libraries = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
                let path =
                    std::env::join_paths([base.join(&libraries), base.with_file_name(&libraries)])
                        .unwrap();
                command.arg(format!("--basedir={}", base.display())).env("LD_LIBRARY_PATH", path)
            }
            None => command.arg("--innodb-redo-log-capacity=32M"),
        };
        command
    }

    /// Initialising takes seconds, so it is done once and the folder is copied.
    fn initialised_folder(&self) -> PathBuf {
        let version = run(self.command(&self.server, Path::new("/")).arg("--version"));
        let version = version
            .split_whitespace()
            .skip_while(|word| *word != "Ver")
            .nth(1)
            .expect("no version");
        install::cached(&format!("mysql-data-{version}"), |data| {
            match &self.mariadb_base {
                Some(base) => run(self
                    .command(&base.join("bin/mariadb-install-db"), data)
                    .arg("--auth-root-authentication-method=normal")),
                None => run(self.command(&self.server, data).arg("--initialize-insecure")),
            };
            // Each copy makes up its own server id.
            let _ = fs::remove_file(data.join("auto.cnf"));
        })
    }
}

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
        Self::start_in(Scratch::new(), Release::v8_4(), options)
    }

    /// A server of this release, in this folder.
    pub fn start_in(scratch: Scratch, release: Release, options: &[&str]) -> Self {
        run(Command::new("cp")
            .arg("-R")
            .arg(release.initialised_folder())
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
            .arg(if self.release.mariadb_base.is_some() {
                "--binlog-format=ROW"
            } else {
                "--collation-server=utf8mb4_0900_ai_ci"
            })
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
            let hopeful = process.exited().is_none() && started.elapsed() < PATIENCE;
            assert!(hopeful, "the server did not start:\n{}", self.scratch.read("log"));
            std::thread::sleep(Duration::from_millis(20));
        }
        self.process = Some(process);
    }
}
