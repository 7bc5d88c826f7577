mod clients;

use std::{
    path::PathBuf,
    process::Command,
    sync::OnceLock,
    time::{Duration, Instant},
};

use rdkafka::consumer::Consumer;

pub use self::clients::Message;
use crate::{
    Process, Scratch, TEST_TIMEOUT, install, run, server::unused_port, write_certificates,
};

/// The version of Apache Kafka.
const VERSION: &str = "4.4.0";

/// One Apache Kafka broker on loopback. Dropping it stops it.
pub struct Kafka {
    port: u16,
    secure_port: u16,
    is_tuned: bool,
    process: Option<Process>,
    scratch: Scratch,
}

fn jars() -> PathBuf {
    let pom = include_str!("pom.xml");
    install::maven_jars(&format!("kafka-{VERSION}"), pom, &format!("kafka={VERSION}"))
}

fn java() -> Command {
    let mut command = Command::new(install::java_tool("java"));
    command.args(["-Dfile.encoding=UTF-8", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp"]);
    command.arg(jars().join("*"));
    command
}

impl Kafka {
    /// One broker, for every test that leaves it running.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Kafka> = OnceLock::new();
        SHARED.get_or_init(Self::start)
    }

    /// A broker of the caller's own. It creates no topic unasked.
    pub fn start() -> Self {
        Self::new(Scratch::new(), false)
    }

    /// The same in this folder, and with a JVM that starts slowly and runs fast.
    pub fn start_tuned_in(scratch: Scratch) -> Self {
        Self::new(scratch, true)
    }

    fn new(scratch: Scratch, is_tuned: bool) -> Self {
        let [port, secure_port, controller] = [(); 3].map(|()| unused_port());
        write_certificates(&scratch, "authority");
        let identity = scratch.read("authority-leaf.key") + &scratch.read("authority-leaf.pem");
        let (identity, data) = (scratch.write("identity.pem", identity), scratch.join("data"));
        let (identity, data) = (identity.display(), data.display());
        let config = format!(
            "process.roles=broker,controller
            node.id=1
            controller.quorum.voters=1@127.0.0.1:{controller}
            controller.listener.names=CONTROLLER
            inter.broker.listener.name=PLAIN
            listeners=PLAIN://127.0.0.1:{port},SECURE://127.0.0.1:{secure_port},CONTROLLER://127.0.0.1:{controller}
            advertised.listeners=PLAIN://127.0.0.1:{port},SECURE://localhost:{secure_port}
            listener.security.protocol.map=PLAIN:PLAINTEXT,SECURE:SASL_SSL,CONTROLLER:PLAINTEXT
            listener.name.secure.sasl.enabled.mechanisms=SCRAM-SHA-256,OAUTHBEARER
            listener.name.secure.oauthbearer.sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=broker;
            listener.name.secure.scram-sha-256.connections.max.reauth.ms=3000
            listener.name.secure.scram-sha-256.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
            ssl.keystore.type=PEM
            ssl.keystore.location={identity}
            authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
            super.users=User:ANONYMOUS;User:cdc;User:rotating
            log.dirs={data}
            log.index.size.max.bytes=1048576
            auto.create.topics.enable=false
            broker.heartbeat.interval.ms=250
            broker.session.timeout.ms=3000
            group.initial.rebalance.delay.ms=0
            group.min.session.timeout.ms=1000
            offsets.topic.num.partitions=1
            offsets.topic.replication.factor=1
            transaction.state.log.num.partitions=1
            transaction.state.log.replication.factor=1
            transaction.state.log.min.isr=1"
        );
        let config = scratch.write("server.properties", config);
        run(java()
            .args(install::QUICK_JVM)
            .args(["kafka.tools.StorageTool", "format", "--cluster-id", "Y2RjLXRlc3RraXQta2Fma2"])
            .args(["--add-scram", "SCRAM-SHA-256=[name=reader,password=hunter2]"])
            .args(["--add-scram", "SCRAM-SHA-256=[name=cdc,password=hunter2]", "--config"])
            .arg(config));
        let mut broker = Self { port, secure_port, is_tuned, process: None, scratch };
        broker.launch();
        broker
    }

    /// Its host and port, which need no account.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// The same as a URL.
    pub fn url(&self) -> String {
        format!("kafka://{}", self.address())
    }

    /// A URL that needs TLS and SCRAM-SHA-256, as `cdc` with `hunter2`, and the authority's file.
    pub fn secure_url(&self) -> (String, PathBuf) {
        (format!("kafka://localhost:{}", self.secure_port), self.scratch.join("authority.pem"))
    }

    /// Lets the account `reader`, which has no other rights, read the topics and use the groups
    /// whose names start so. Its password is `hunter2`.
    pub fn grant_reading(&self, prefix: &str) {
        let source = self.scratch.write("Grant.java", include_str!("Grant.java"));
        run(java().args(install::QUICK_JVM).arg(source).arg(self.address()).arg(prefix));
    }

    /// Gives the account `rotating`, which has every right, this password. A connection that has used
    /// another must log in again within three seconds.
    pub fn rotate_password(&self, password: &str) {
        let source = self.scratch.write("Rotate.java", include_str!("Rotate.java"));
        run(java().args(install::QUICK_JVM).arg(source).arg(self.address()).arg(password));
    }

    /// Kills it with SIGKILL, and leaves its files.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Starts it again on the same ports. This blocks for some seconds.
    pub fn launch(&mut self) {
        let mut command = java();
        command
            .args(if self.is_tuned { &[][..] } else { &install::QUICK_JVM })
            .args(["-Xmx1g", "kafka.Kafka"])
            .arg(self.scratch.join("server.properties"))
            .stdout(self.scratch.log("log"))
            .stderr(self.scratch.log("log"));
        let (mut process, started) = (Process::spawn(&mut command), Instant::now());
        let client = self.consumer("read_committed");
        while client.fetch_metadata(None, Duration::from_millis(200)).is_err() {
            let hopeful = process.exited().is_none() && started.elapsed() < TEST_TIMEOUT;
            assert!(hopeful, "the broker did not start:\n{}", self.scratch.read("log"));
        }
        self.process = Some(process);
    }

    /// What Java makes of each line: `murmur2` as its producer has it, `hashCode`, `double`, or
    /// `connect`, which is Kafka Connect's JSON converter with schemas on.
    pub fn ask_java(question: &str, lines: &[String]) -> Vec<String> {
        let scratch = Scratch::new();
        let source = scratch.write("Oracle.java", include_str!("Oracle.java"));
        let input = scratch.write("input", lines.join("\n"));
        let answer = run(java().args(install::QUICK_JVM).arg(source).arg(question).arg(input));
        answer.lines().map(String::from).collect()
    }
}
