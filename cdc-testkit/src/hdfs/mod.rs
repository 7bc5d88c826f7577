use std::{fs, process::Command, sync::OnceLock};

use crate::{
    Process, Scratch, install,
    server::{await_port, unused_port},
};

/// The version of Apache Hadoop.
const VERSION: &str = "3.5.0";

/// A NameNode and two DataNodes on loopback, whose superuser is the user of the tests.
pub struct Hdfs {
    url: String,
    _own: Option<(Process, Scratch)>,
}

impl Hdfs {
    /// One for every test: the one at `CDC_TEST_HDFS_URL`, or else our own.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Hdfs> = OnceLock::new();
        let given = std::env::var("CDC_TEST_HDFS_URL");
        SHARED.get_or_init(|| given.map_or_else(|_| Self::start(), |url| Self { url, _own: None }))
    }

    fn start() -> Self {
        let (name, pom) = (format!("hdfs-{VERSION}"), include_str!("pom.xml"));
        let jars = install::maven_jars(&name, pom, &format!("hadoop={VERSION}"));
        let (scratch, port, ready) = (Scratch::new(), unused_port(), unused_port());
        // The servers insist on folders for their web pages, which their jars lack.
        for name in ["hdfs", "datanode", "static"] {
            fs::create_dir_all(scratch.join("classes/webapps").join(name)).unwrap();
        }
        let mut command = Command::new(install::java_tool("java"));
        command
            .current_dir(scratch.path())
            .args(install::QUICK_JVM)
            .args(["-Xmx512m", "--add-opens=java.base/java.lang=ALL-UNNAMED"])
            .arg(format!("-Djava.io.tmpdir={}", scratch.path().display()))
            .arg("-cp")
            .arg(format!("classes:{}/*", jars.display()))
            .arg(scratch.write("Cluster.java", include_str!("Cluster.java")))
            .args([port, ready].map(|port| port.to_string()));
        let mut process =
            Process::spawn(command.stdout(scratch.log("log")).stderr(scratch.log("log")));
        await_port(ready, &mut process, &scratch);
        Self { url: format!("hdfs://127.0.0.1:{port}"), _own: Some((process, scratch)) }
    }

    /// That of the NameNode, with no path.
    pub fn url(&self) -> &str {
        &self.url
    }
}
