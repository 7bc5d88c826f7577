use std::{
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
    time::{Duration, Instant},
};

use crate::{
    Dialect, Process, Scratch, Server, Session, TEST_TIMEOUT, install, run, server::unused_port,
};

const RELEASES: [&str; 5] = ["14.23", "15.18", "16.14", "17.10", "18.6"];
/// Postgres refuses to run as root.
const NOBODY: u32 = 65534;

/// A Postgres server on loopback, where `postgres` needs no password. Dropping it stops it.
pub struct Postgres {
    url: String,
    own: Option<OwnServer>,
}

struct OwnServer {
    process: Option<Process>,
    major: u32,
    port: u16,
    scratch: Scratch,
}

impl Postgres {
    /// The oldest supported version.
    pub const OLDEST: u32 = 14;
    /// The newest.
    pub const NEWEST: u32 = 18;

    /// One server, for every test that leaves its settings alone and keeps no transaction open.
    ///
    /// If `CDC_TEST_POSTGRES_URL` is set, it is that server, whose account must be a superuser.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Postgres> = OnceLock::new();
        SHARED.get_or_init(|| match std::env::var("CDC_TEST_POSTGRES_URL") {
            Ok(url) => Self { url: url.trim_end_matches('/').into(), own: None },
            Err(_) => Self::start(Self::usual(), &["max_replication_slots = 200"]),
        })
    }

    /// The version for tests that need no particular one: `CDC_TEST_POSTGRES`, or the newest.
    pub fn usual() -> u32 {
        std::env::var("CDC_TEST_POSTGRES").map_or(Self::NEWEST, |major| major.parse().unwrap())
    }

    /// A server of the caller's own. `settings` are lines of `postgresql.conf`.
    pub fn start(major: u32, settings: &[&str]) -> Self {
        Self::start_in(Scratch::new(), major, settings)
    }

    /// The same, in this folder, from which it can also read `../name`.
    pub fn start_in(scratch: Scratch, major: u32, settings: &[&str]) -> Self {
        run(Command::new("cp").arg("-Rp").arg(initialised_folder(major)).arg(scratch.join("data")));
        Self::launch(scratch, major, settings)
    }

    /// A standby that streams from this server through the physical slot `standby`.
    pub fn standby(&self, settings: &[&str]) -> Self {
        let (scratch, major) = (Scratch::new(), self.own().major);
        let mut backup = Command::new(Self::program(major, "pg_basebackup"));
        backup.args(["--checkpoint=fast", "--no-sync", "--write-recovery-conf", "--create-slot"]);
        run(backup
            .args(["--slot=standby", "-d", &self.url_of("postgres"), "-D"])
            .arg(scratch.join("data")));
        Self::launch(scratch, major, settings)
    }

    /// One of the programs that come with the server.
    pub fn program(major: u32, name: &str) -> PathBuf {
        let release = RELEASES.iter().find(|it| it.starts_with(&format!("{major}."))).unwrap();
        install::conda_packages(&format!("postgres-{release}"), &[&format!("postgresql={release}")])
            .join(name)
    }

    /// Where its files and its Unix socket are.
    pub fn folder(&self) -> &Path {
        self.own().scratch.path()
    }

    /// Stops it, and leaves its files.
    pub async fn stop(&mut self, cleanly: bool) {
        let mut process =
            self.own.as_mut().and_then(|own| own.process.take()).expect("it is not ours");
        // SIGTERM would wait for every session to leave.
        process.signal(if cleanly { "INT" } else { "KILL" });
        process.wait().await;
    }

    fn own(&self) -> &OwnServer {
        self.own.as_ref().expect("the shared server is not ours")
    }

    fn launch(scratch: Scratch, major: u32, settings: &[&str]) -> Self {
        let port = unused_port();
        // Still safe when only the processes are killed.
        let base = format!(
            "listen_addresses = '127.0.0.1'\nport = {port}\nunix_socket_directories = '{}'\n\
             wal_level = logical\nfsync = off\nwal_writer_delay = 10ms\n\
             dynamic_shared_memory_type = mmap\nmax_slot_wal_keep_size = 20GB\n",
            scratch.path().display()
        );
        scratch.write("data/postgresql.conf", base + &settings.join("\n"));
        hand_over(scratch.path());
        let mut own = OwnServer { process: None, major, port, scratch };
        own.launch();
        Self { url: format!("postgres://postgres@127.0.0.1:{port}"), own: Some(own) }
    }
}

impl Server for Postgres {
    const DIALECT: Dialect = Dialect::Postgres;

    fn url(&self) -> &str {
        &self.url
    }

    async fn database(&self, name: &str) -> Session {
        let mut session = self.session().await;
        for statement in [
            format!("DROP DATABASE IF EXISTS {name} (FORCE)"),
            format!("CREATE DATABASE {name}"),
            format!("ALTER DATABASE {name} SET search_path = {name}"),
        ] {
            session.execute(&statement).await;
        }
        let mut session = Session::to(&self.url_of(name)).await;
        session.execute(&format!("CREATE SCHEMA {name}")).await;
        session
    }

    async fn restart(&mut self, cleanly: bool) {
        self.stop(cleanly).await;
        let mut own = self.own.take().unwrap();
        let relaunch = move || {
            own.launch();
            own
        };
        self.own = Some(tokio::task::spawn_blocking(relaunch).await.unwrap());
    }
}

impl OwnServer {
    fn launch(&mut self) {
        let mut command = command(self.major, "postgres");
        command.arg("-D").arg(self.scratch.join("data")).arg(format!("--port={}", self.port));
        command.stdout(self.scratch.log("log")).stderr(self.scratch.log("log"));
        // SIGKILL would leave its shared memory behind.
        let (mut process, started) = (Process::ended_by("QUIT", &mut command), Instant::now());
        loop {
            let state = self.scratch.read("data/postmaster.pid");
            if state.starts_with(&format!("{}\n", process.id())) && state.contains("\nready") {
                break;
            }
            let log = self.scratch.read("log");
            // The children of a killed server take a moment to notice.
            let is_early = log.contains("shared memory block");
            let hopeful =
                (process.exited().is_none() || is_early) && started.elapsed() < TEST_TIMEOUT;
            assert!(hopeful, "the server did not start:\n{log}");
            std::thread::sleep(Duration::from_millis(10));
            if is_early && process.exited().is_some() {
                process = Process::ended_by("QUIT", &mut command);
            }
        }
        self.process = Some(process);
    }
}

fn command(major: u32, program: &str) -> Command {
    let mut command = Command::new(Postgres::program(major, program));
    if install::is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir("/");
    command
}

/// The server accepts only files that are its user's alone.
fn hand_over(folder: &Path) {
    run(Command::new("chmod").args(["-R", "go="]).arg(folder));
    if install::is_root() {
        run(Command::new("chown").args(["-R", &format!("{NOBODY}:{NOBODY}")]).arg(folder));
    }
}

/// Initialising takes a second, so it is done once and the folder is copied.
fn initialised_folder(major: u32) -> PathBuf {
    let mut initdb = command(major, "initdb");
    install::cached(&format!("postgres-data-{major}"), |data| {
        fs::create_dir(data).unwrap();
        hand_over(data);
        run(initdb.args(["-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync"]).arg(data));
    })
}
