use std::{process::Command, sync::OnceLock};

use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    Process, Scratch, install,
    server::{await_port, unused_port},
    soon,
};

/// The version of Apache Spark.
const VERSION: &str = "4.3.0";

const OPENED_PACKAGES: [&str; 10] = [
    "java.lang",
    "java.lang.invoke",
    "java.io",
    "java.net",
    "java.nio",
    "java.util",
    "java.util.concurrent",
    "java.util.concurrent.atomic",
    "sun.nio.ch",
    "sun.util.calendar",
];

const SETTINGS: [&str; 10] = [
    "master=local[2]",
    "driver.host=127.0.0.1",
    "ui.enabled=false",
    "sql.datetime.java8API.enabled=true",
    "sql.warehouse.dir=warehouse",
    "local.dir=spill",
    // The rest suit small tables, for which planning takes longer than running.
    "sql.shuffle.partitions=1",
    "sql.adaptive.enabled=false",
    "sql.codegen.wholeStage=false",
    "sql.codegen.factoryMode=NO_CODEGEN",
];

/// Spark with its Hive metastore, on loopback, in the zone of New York.
pub struct Spark {
    port: u16,
    _process: Process,
    _scratch: Scratch,
}

/// The result of a query.
pub struct Answer {
    /// The name and the type of each.
    pub columns: Vec<(String, String)>,
    /// A value is null, a list or a text. Bytes are in hexadecimal, and an instant is in UTC.
    pub rows: Vec<Vec<Value>>,
}

impl Spark {
    /// One for every test.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Spark> = OnceLock::new();
        SHARED.get_or_init(Self::start)
    }

    /// One of the caller's own. Dropping it stops it.
    pub fn start() -> Self {
        let (name, pom) = (format!("spark-{VERSION}"), include_str!("pom.xml"));
        let jars = install::maven_jars(&name, pom, &format!("spark={VERSION}"));
        let (scratch, port) = (Scratch::new(), unused_port());
        let mut command = Command::new(install::java_tool("java"));
        command
            .current_dir(scratch.path())
            .envs([("SPARK_LOCAL_IP", "127.0.0.1"), ("SPARK_LOCAL_HOSTNAME", "localhost")])
            .args(install::QUICK_JVM)
            .args(["-Xmx3g", "-XX:ReservedCodeCacheSize=256m", "-Dfile.encoding=UTF-8"])
            .arg("-Duser.timezone=America/New_York")
            .args(OPENED_PACKAGES.map(|it| format!("--add-opens=java.base/{it}=ALL-UNNAMED")))
            .args(SETTINGS.map(|setting| format!("-Dspark.{setting}")))
            .arg("-cp")
            .args([jars.join("*"), scratch.write("Shell.java", include_str!("Shell.java"))])
            .arg(port.to_string());
        let mut process =
            Process::spawn(command.stdout(scratch.log("log")).stderr(scratch.log("log")));
        await_port(port, &mut process, &scratch);
        Self { port, _process: process, _scratch: scratch }
    }

    /// Runs a statement that may fail.
    pub async fn try_query(&self, sql: &str) -> Result<Answer, String> {
        let (mut socket, mut json) =
            (TcpStream::connect(("127.0.0.1", self.port)).await.unwrap(), String::new());
        socket.write_all(sql.as_bytes()).await.unwrap();
        socket.shutdown().await.unwrap();
        soon(socket.read_to_string(&mut json)).await.unwrap();
        let mut answer: Value = json.parse().unwrap();
        if let Some(error) = answer["error"].as_str() {
            return Err(format!("{error:.3000}"));
        }
        Ok(Answer {
            columns: serde_json::from_value(answer["columns"].take()).unwrap(),
            rows: serde_json::from_value(answer["rows"].take()).unwrap(),
        })
    }

    /// Runs one that must succeed.
    pub async fn query(&self, sql: &str) -> Answer {
        self.try_query(sql).await.unwrap_or_else(|error| panic!("{sql:.3000}\n{error}"))
    }

    /// Each row's values, with spaces between them.
    pub async fn lines(&self, sql: &str) -> Vec<String> {
        let shown = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let line = |row: &Vec<Value>| row.iter().map(shown).collect::<Vec<_>>().join(" ");
        self.query(sql).await.rows.iter().map(line).collect()
    }

    /// Runs statements that end with semicolons.
    pub async fn run(&self, script: &str) {
        for statement in script.split(';').filter(|it| !it.trim().is_empty()) {
            self.query(statement).await;
        }
    }
}
