use std::{fs, path::Path, process::Command};

use cdc_core::PipelineBuilder;
use cdc_mysql::MySqlSource;
use cdc_testkit::{MySql, Process, Release, Scratch, Server};

use crate::{
    backlog::Shape,
    bare_socket,
    measure::{self, Usage},
    subject::Subject,
};

fn ssl_mode(tls: bool) -> &'static str {
    if tls { "required" } else { "disabled" }
}

fn client(server: &MySql, program: &str, tls: bool) -> Command {
    let (host, port) = server.address().split_once(':').unwrap();
    let mut client = Command::new(Release::of(cdc_testkit::Version::V8_4).program(program));
    client.args([
        "--no-defaults",
        "-uroot",
        "-h",
        host,
        "-P",
        port,
        &format!("--ssl-mode={}", ssl_mode(tls)),
    ]);
    client
}

impl Subject for MySql {
    const NAME: &str = "MySQL";
    const SHAPES: &[Shape] = &[Shape::RowPerStatement, Shape::ThreeStatements];
    const TABLES: &str = "CREATE TABLE unindexed (id int, k int, c char(120), pad char(60), amount decimal(12,2), ts datetime(6)); \
        CREATE TABLE orders LIKE unindexed; ALTER TABLE orders ADD PRIMARY KEY (id); \
        CREATE TABLE documents (body longtext); CREATE TABLE primer (id int); SET cte_max_recursion_depth = 10000; \
        CREATE TABLE numbers AS WITH RECURSIVE up (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM up WHERE n < 9999) SELECT n FROM up";
    const ROW: &str = "$n, $n % 100003, LEFT(SHA2($n, 512), 120), LEFT(SHA2($n, 256), 60), $n % 1000003 / 100, UTC_TIMESTAMP(6)";
    const LONG_TEXT: &str = "longtext";
    const NOW: &str = "UTC_TIMESTAMP(6)";
    const LIMITS: &[&str] = &["`mysqlbinlog --raw`", "a bare socket, never with TLS"];

    const QUERIES: &str = "SHOW GLOBAL STATUS LIKE 'Questions'";
    const ANALYZE: &str = "ANALYZE TABLE";

    const DUMP: &str = "`mysql --quick`";

    fn dump(&self, tls: bool) -> Command {
        let mut client = client(self, "mysql", tls);
        client.args(["--quick", "--raw", "-e", "SELECT * FROM bench.orders"]);
        client
    }

    fn start(scratch: Scratch, _tls: bool) -> Self {
        let options = ["--innodb-redo-log-capacity=512M", "--innodb-buffer-pool-size=1G"];
        Self::start_in(scratch, Release::of(cdc_testkit::Version::V8_4), &options)
    }

    fn source_url(&self, tls: bool) -> String {
        format!("{}?ssl-mode={}", self.url_of("bench"), ssl_mode(tls))
    }

    fn feeding(url: &str, pipeline: PipelineBuilder) -> PipelineBuilder {
        pipeline.source(MySqlSource::new(url).unwrap())
    }

    fn debezium_properties(tls: bool) -> String {
        format!(
            "connector.class=io.debezium.connector.mysql.MySqlConnector\ndatabase.user=root\n\
             database.server.id=77\ndatabase.ssl.mode={}\ndatabase.include.list=bench\n\
             schema.history.internal=io.debezium.storage.file.history.FileSchemaHistory\n\
             schema.history.internal.file.filename=history\ninclude.schema.changes=false\n",
            ssl_mode(tls)
        )
    }

    async fn mark(&self) -> String {
        let mut session = self.session().await;
        session.execute("FLUSH BINARY LOGS").await;
        session.text("SHOW BINARY LOG STATUS").await
    }

    async fn settle(&self) {
        self.session().await.execute("FLUSH TABLES bench.orders FOR EXPORT; UNLOCK TABLES").await;
    }

    async fn purge(&self) {
        self.session()
            .await
            .execute("FLUSH BINARY LOGS; PURGE BINARY LOGS BEFORE NOW() + INTERVAL 1 DAY")
            .await;
    }

    fn limits(&self, binlog: &str, tls: bool, folder: &Path) -> Vec<Usage> {
        let mut copy = client(self, "mysqlbinlog", tls);
        copy.args(["--read-from-remote-server", "--raw", binlog]).current_dir(folder);
        let copied = measure::until_exit(Process::spawn(&mut copy));
        fs::remove_file(folder.join(binlog)).unwrap();
        vec![
            copied,
            Usage { seconds: bare_socket::seconds(self.address(), binlog), ..Usage::default() },
        ]
    }
}
