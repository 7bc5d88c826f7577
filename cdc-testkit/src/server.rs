use std::{
    net::{TcpListener, TcpStream},
    sync::LazyLock,
    time::{Duration, Instant},
};

use tokio::net::TcpSocket;

use crate::{Process, Scratch, Session, TEST_TIMEOUT};

/// Which SQL a server speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// MySQL's.
    MySql,
    /// Postgres's.
    Postgres,
}

/// What tests that run on every kind of server need of one.
#[allow(async_fn_in_trait, reason = "no test needs these futures to be Send")]
pub trait Server {
    /// The SQL that it speaks.
    const DIALECT: Dialect;

    /// Its URL, for an account with every privilege and with no database.
    fn url(&self) -> &str;

    /// Opens a session in a new, empty database. On Postgres that has a schema of the same name,
    /// so that its tables have the same full names everywhere.
    async fn database(&self, name: &str) -> Session;

    /// Stops it, cleanly or with SIGKILL, and starts it again on the same port.
    async fn restart(&mut self, cleanly: bool);

    /// The URL of one of its databases.
    fn url_of(&self, database: &str) -> String {
        format!("{}/{database}", self.url())
    }

    /// Its host and port.
    fn address(&self) -> &str {
        self.url().rsplit('@').next().unwrap()
    }

    /// Opens a session.
    async fn session(&self) -> Session {
        Session::to(self.url()).await
    }
}

/// An address that refuses connections: this process holds it, and never listens.
pub fn refusing_address() -> String {
    static HELD: LazyLock<TcpSocket> = LazyLock::new(|| {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        socket
    });
    HELD.local_addr().unwrap().to_string()
}

/// Below the range from which the kernel picks, so no connection takes it during a restart.
pub(crate) fn unused_port() -> u16 {
    std::iter::repeat_with(|| fastrand::u16(10_000..32_000))
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

/// Waits until a process, which writes to the `log` in its folder, takes connections.
pub(crate) fn await_port(port: u16, process: &mut Process, scratch: &Scratch) {
    let started = Instant::now();
    while TcpStream::connect(("127.0.0.1", port)).is_err() {
        let is_hopeful = process.exited().is_none() && started.elapsed() < TEST_TIMEOUT;
        assert!(is_hopeful, "the server did not start:\n{}", scratch.read("log"));
        std::thread::sleep(Duration::from_millis(20));
    }
}
