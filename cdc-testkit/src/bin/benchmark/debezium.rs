//! The peer: Debezium's embedded engine.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use cdc_testkit::{
    Process, Scratch,
    install::{java_tool, maven_jars},
    run,
};

use crate::{Setup, subject::Subject};

pub(crate) const VERSION: &str = "3.7.1.Final";
const SLOT: &str = "debezium";
const STATE_FILES: [&str; 2] = ["offsets", "history"];

pub(crate) struct Debezium<'a, S> {
    setup: &'a Setup<S>,
    java: PathBuf,
    class_path: String,
    properties: String,
    scratch: Scratch,
}

impl<'a, S: Subject> Debezium<'a, S> {
    /// Installs it, and gives it a checkpoint at the head of the log.
    pub(crate) async fn prepare(setup: &'a Setup<S>) -> Self {
        let scratch = setup.scratch();
        let (name, pom) = (format!("debezium-connectors-{VERSION}"), include_str!("pom.xml"));
        let jars = maven_jars(&name, pom, &format!("debezium={VERSION}"));
        let class_path = format!("{}/*:{}", jars.display(), scratch.path().display());
        let source = scratch.write("Peer.java", include_str!("Peer.java"));
        run(Command::new(java_tool("javac"))
            .args(["-Xlint:all,-classfile,-path", "-Werror", "-proc:none", "-cp", &class_path])
            .arg(source));

        let peer = Self {
            setup,
            java: java_tool("java"),
            class_path,
            properties: properties(&setup.server, setup.tls),
            scratch,
        };
        peer.move_to_head().await;
        peer
    }

    /// It saves an offset only once it has delivered something, so it is given rows of no account.
    pub(crate) async fn move_to_head(&self) {
        self.setup.server.release(SLOT);
        STATE_FILES
            .iter()
            .for_each(|name| drop(fs::remove_file(self.scratch.join(&format!("{name}.start")))));
        let mut process = Process::spawn(&mut self.command(Path::new("/dev/null"), "primer", 1, 5));
        let mut session = self.setup.session().await;
        while process.exited().is_none() {
            session.execute("INSERT INTO primer VALUES (1)").await;
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
        assert!(
            process.exited().unwrap().success(),
            "Debezium failed:\n{}",
            self.scratch.read("log")
        );
        self.setup.server.keep(SLOT);
        for name in STATE_FILES.into_iter().filter(|name| self.scratch.join(name).exists()) {
            fs::copy(self.scratch.join(name), self.scratch.join(&format!("{name}.start"))).unwrap();
        }
    }

    /// Runs from that checkpoint until it has written `count` changes of `table`.
    pub(crate) fn command(
        &self,
        output: &Path,
        table: &str,
        count: usize,
        poll_millis: u32,
    ) -> Command {
        self.setup.server.rewind(SLOT);
        for name in STATE_FILES.into_iter().chain(["log"]) {
            let _ = fs::remove_file(self.scratch.join(name));
            let _ = fs::copy(self.scratch.join(&format!("{name}.start")), self.scratch.join(name));
        }
        self.java(output, table, count, &format!("poll.interval.ms={poll_millis}\n"))
    }

    /// A first run, until it has written the `count` rows of `orders`.
    pub(crate) fn snapshot(&self, output: &Path, count: usize) -> Command {
        self.setup.server.rewind(SLOT);
        for name in STATE_FILES.into_iter().chain(["log"]) {
            let _ = fs::remove_file(self.scratch.join(name));
        }
        let more = "poll.interval.ms=5\nsnapshot.mode=initial\ntable.include.list=bench.orders\n";
        self.java(output, "orders", count, more)
    }

    fn java(&self, output: &Path, table: &str, count: usize, more: &str) -> Command {
        let properties = self.scratch.write("properties", self.properties.clone() + more);
        let mut java = Command::new(&self.java);
        java.current_dir(self.scratch.path()).args([
            "-XX:+UseParallelGC",
            "-Xmx1g",
            "-cp",
            &self.class_path,
            "Peer",
        ]);
        java.arg(properties).arg(output).args([format!("bench.bench.{table}"), count.to_string()]);
        java.stdout(Stdio::null()).stderr(self.scratch.log("log"));
        java
    }

    /// From the last run's first event to its last, which leaves out the start of the JVM.
    pub(crate) fn seconds(&self) -> f64 {
        let log = self.scratch.read("log");
        log.lines()
            .find_map(|line| line.strip_prefix("seconds ")?.parse().ok())
            .unwrap_or_else(|| panic!("{log}"))
    }
}

fn properties<S: Subject>(server: &S, tls: bool) -> String {
    let (host, port) = server.address().split_once(':').unwrap();
    format!(
        "name=bench\ntopic.prefix=bench\ndatabase.hostname={host}\ndatabase.port={port}\n\
         database.password=\nsnapshot.mode=no_data\ntombstones.on.delete=false\n\
         converter.schemas.enable=false\nmax.batch.size=4096\nmax.queue.size=16384\n\
         offset.storage=org.apache.kafka.connect.storage.FileOffsetBackingStore\n\
         offset.storage.file.filename=offsets\n{}",
        S::debezium_properties(tls)
    )
}
