use std::{
    net::TcpStream,
    path::PathBuf,
    process::Command,
    sync::OnceLock,
    time::{Duration, Instant},
};

use futures::{Stream, StreamExt};
pub use lapin::message::Delivery;
use lapin::{
    Channel, Connection, ConnectionProperties,
    options::{BasicConsumeOptions, QueueDeclareOptions},
    types::FieldTable,
};

use crate::{
    Process, Scratch, TEST_TIMEOUT, install, server::unused_port, soon, write_certificates,
};

const VERSION: &str = "4.2.5";

/// One RabbitMQ node on loopback. Dropping it stops it.
pub struct RabbitMq {
    /// For AMQP, AMQP over TLS, Erlang's distribution, and its port mapper.
    ports: [u16; 4],
    broker: Option<Process>,
    _port_mapper: Process,
    scratch: Scratch,
}

fn programs() -> PathBuf {
    install::conda_packages(
        &format!("rabbitmq-{VERSION}"),
        &[&format!("rabbitmq-server={VERSION}")],
    )
}

impl RabbitMq {
    /// The largest message that it takes, in bytes.
    pub const LARGEST_MESSAGE: usize = 1 << 20;

    /// One broker, for every test that leaves it running.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<RabbitMq> = OnceLock::new();
        SHARED.get_or_init(|| Self::start_in(Scratch::new()))
    }

    /// A broker of the caller's own, in this folder.
    pub fn start_in(scratch: Scratch) -> Self {
        let ports @ [plain, secure, _, mapper] = [(); 4].map(|()| unused_port());
        write_certificates(&scratch, "authority");
        let (folder, largest) = (scratch.path().display(), Self::LARGEST_MESSAGE);
        let config = format!(
            "listeners.tcp.1 = 127.0.0.1:{plain}
            listeners.ssl.1 = 127.0.0.1:{secure}
            ssl_options.cacertfile = {folder}/authority.pem
            ssl_options.certfile = {folder}/authority-leaf.pem
            ssl_options.keyfile = {folder}/authority-leaf.key
            ssl_options.verify = verify_peer
            ssl_options.fail_if_no_peer_cert = true
            distribution.listener.interface = 127.0.0.1
            default_user = cdc
            default_pass = hunter2
            max_message_size = {largest}\n"
        );
        scratch.write("rabbitmq.conf", config);
        scratch.write("plugins", "[].");
        let mut port_mapper = Command::new(programs().join("epmd"));
        port_mapper.args(["-address", "127.0.0.1", "-port", &mapper.to_string()]);
        let _port_mapper =
            Process::spawn(port_mapper.stdout(scratch.log("log")).stderr(scratch.log("log")));
        let mut broker = Self { ports, broker: None, _port_mapper, scratch };
        broker.launch();
        broker
    }

    /// Runs `rabbitmqctl`.
    pub fn control(&self, arguments: &[&str]) {
        let path = format!("{}:{}", programs().display(), std::env::var("PATH").unwrap());
        crate::run(
            Command::new(programs().join("../lib/rabbitmq/sbin/rabbitmqctl"))
                .envs([
                    ("PATH", &*path),
                    ("LANG", "C.UTF-8"),
                    ("RABBITMQ_NODENAME", "cdc@localhost"),
                ])
                .env("HOME", self.scratch.path())
                .env("ERL_EPMD_PORT", self.ports[3].to_string())
                .args(arguments),
        );
    }

    /// Kills it with SIGKILL, and leaves its files.
    pub fn kill(&mut self) {
        self.broker = None;
    }

    /// Starts it again on the same ports. This blocks for some seconds.
    pub fn launch(&mut self) {
        let ([plain, _, distribution, mapper], programs) = (self.ports, programs());
        let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
        let mut command = Command::new(programs.join("../lib/rabbitmq/sbin/rabbitmq-server"));
        command
            .current_dir(self.scratch.path())
            .envs([("PATH", &*path), ("LANG", "C.UTF-8"), ("RABBITMQ_NODENAME", "cdc@localhost")])
            .env("HOME", self.scratch.path())
            .env("ERL_EPMD_PORT", mapper.to_string())
            .env("RABBITMQ_DIST_PORT", distribution.to_string())
            .env("RABBITMQ_CONFIG_FILE", self.scratch.join("rabbitmq.conf"))
            .env("RABBITMQ_ENABLED_PLUGINS_FILE", self.scratch.join("plugins"))
            .env("RABBITMQ_MNESIA_BASE", self.scratch.join("data"))
            .env("RABBITMQ_LOG_BASE", self.scratch.join("logs"))
            // The script then becomes the broker, and does not leave it behind when it is killed.
            .env("RUNNING_UNDER_SYSTEMD", "true")
            .env(
                "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS",
                "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} \
                 +sbwt none +sbwtdcpu none +sbwtdio none",
            )
            .stdout(self.scratch.log("log"))
            .stderr(self.scratch.log("log"));
        let (mut process, started) = (Process::spawn(&mut command), Instant::now());
        while TcpStream::connect(("127.0.0.1", plain)).is_err() {
            let hopeful = process.exited().is_none() && started.elapsed() < TEST_TIMEOUT;
            assert!(hopeful, "the broker did not start:\n{}", self.scratch.read("log"));
            std::thread::sleep(Duration::from_millis(20));
        }
        self.broker = Some(process);
    }

    /// Its host and port.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.ports[0])
    }

    /// Its URL, with an account.
    pub fn url(&self) -> String {
        format!("amqp://cdc:hunter2@{}", self.address())
    }

    /// A URL that needs TLS and a client's certificate, and the folder of the
    /// [files](write_certificates) of `authority`.
    pub fn secure_url(&self) -> (String, PathBuf) {
        (format!("amqps://cdc:hunter2@localhost:{}", self.ports[1]), self.scratch.path().into())
    }

    /// A channel of an independent client, on a connection of its own.
    pub async fn channel(&self) -> Channel {
        let connection =
            soon(Connection::connect(&self.url(), ConnectionProperties::default())).await;
        connection.unwrap().create_channel().await.unwrap()
    }

    /// Creates a durable queue.
    pub async fn declare(&self, queue: &str, arguments: FieldTable) {
        let options = QueueDeclareOptions { durable: true, ..Default::default() };
        self.channel().await.queue_declare(queue.into(), options, arguments).await.unwrap();
    }

    /// How many messages a queue holds, if it exists.
    pub async fn depth(&self, queue: &str) -> Option<usize> {
        let (options, channel) =
            (QueueDeclareOptions { passive: true, ..Default::default() }, self.channel().await);
        let found = channel.queue_declare(queue.into(), options, FieldTable::default()).await;
        found.ok().map(|queue| queue.message_count() as usize)
    }

    /// Takes a queue's messages as they come.
    pub async fn follow(&self, queue: &str) -> impl Stream<Item = Delivery> + Unpin + use<> {
        let (options, channel) =
            (BasicConsumeOptions { no_ack: true, ..Default::default() }, self.channel().await);
        let consumer =
            channel.basic_consume(queue.into(), "".into(), options, FieldTable::default()).await;
        consumer.unwrap().map(move |delivery| {
            let _open = &channel;
            delivery.unwrap()
        })
    }

    /// Takes all that a queue holds. Nothing may be writing to it.
    pub async fn drain(&self, queue: &str) -> Vec<Delivery> {
        let depth = self.depth(queue).await.unwrap_or_else(|| panic!("there is no queue {queue}"));
        match depth {
            0 => Vec::new(),
            _ => soon(self.follow(queue).await.take(depth).collect()).await,
        }
    }
}
