use std::{fs, path::Path, process::Command};

use cdc_core::PipelineBuilder;
use cdc_postgres::PostgresSource;
use cdc_testkit::{Postgres, Process, Scratch, Server, run, write_certificates};

use crate::{
    backlog::Shape,
    measure::{self, Usage},
    subject::Subject,
};

const RAW_SLOT: &str = "raw";

fn ssl_mode(tls: bool) -> &'static str {
    if tls { "require" } else { "disable" }
}

fn psql(server: &Postgres, sql: &str) -> String {
    let mut psql = Command::new(Postgres::program(Postgres::NEWEST, "psql"));
    run(psql.args(["-XAt", "-d", &server.url_of("bench"), "-c", sql])).trim().into()
}

/// A reader that has just ended may still hold it for a moment.
fn drop_slot(server: &Postgres, name: &str) {
    let slot = format!("FROM pg_replication_slots WHERE slot_name = '{name}'");
    while !psql(server, &format!("SELECT active_pid {slot} AND active")).is_empty() {}
    psql(server, &format!("SELECT pg_drop_replication_slot(slot_name) {slot}"));
}

fn copy_slot(server: &Postgres, from: &str, to: &str) {
    drop_slot(server, to);
    let sql = format!(
        "SELECT pg_copy_logical_replication_slot(slot_name, '{to}') FROM pg_replication_slots WHERE slot_name = '{from}'"
    );
    psql(server, &sql);
}

impl Subject for Postgres {
    const NAME: &str = "Postgres";
    /// The log has a record for each row, whatever the statements.
    const SHAPES: &[Shape] = &[Shape::ThreeStatements];
    const TABLES: &str = "CREATE TABLE unindexed (id int, k int, c char(120), pad char(60), amount decimal(12,2), ts timestamp(6)); \
        CREATE TABLE orders (LIKE unindexed, PRIMARY KEY (id)); CREATE TABLE documents (body text); CREATE TABLE primer (id int); \
        ALTER TABLE documents REPLICA IDENTITY FULL; CREATE TABLE numbers AS SELECT generate_series(0, 9999) AS n; \
        ALTER TABLE unindexed REPLICA IDENTITY FULL; ALTER TABLE primer REPLICA IDENTITY FULL; \
        ALTER TABLE numbers REPLICA IDENTITY FULL; CREATE PUBLICATION peers FOR ALL TABLES";
    const ROW: &str = "$n, $n % 100003, left(encode(sha512(int4send($n)), 'hex'), 120), \
        left(encode(sha256(int4send($n)), 'hex'), 60), $n % 1000003 * 0.01, now() AT TIME ZONE 'UTC'";
    const LONG_TEXT: &str = "text";
    const NOW: &str = "now() AT TIME ZONE 'UTC'";
    const LIMITS: &[&str] = &["`pg_recvlogical`"];

    const QUERIES: &str = "SELECT (SELECT xact_commit FROM pg_stat_database WHERE datname = 'bench') FROM pg_sleep(1)";
    const ANALYZE: &str = "VACUUM ANALYZE";

    const DUMP: &str = "binary `COPY`";

    fn dump(&self, tls: bool) -> Command {
        let mut psql = Command::new(Self::program(Self::NEWEST, "psql"));
        psql.args([
            "-X",
            "-d",
            &self.source_url(tls),
            "-c",
            "COPY orders TO STDOUT (FORMAT binary)",
        ]);
        psql
    }

    fn start(scratch: Scratch, tls: bool) -> Self {
        write_certificates(&scratch, "server");
        let settings = [
            "shared_buffers = 1GB\nwal_writer_delay = 200ms\nautovacuum = off\nlog_min_messages = fatal",
            "ssl_cert_file = '../server-leaf.pem'\nssl_key_file = '../server-leaf.key'",
            &format!("ssl = {tls}"),
        ];
        Self::start_in(scratch, Self::NEWEST, &settings)
    }

    fn source_url(&self, tls: bool) -> String {
        format!("{}?sslmode={}", self.url_of("bench"), ssl_mode(tls))
    }

    fn feeding(url: &str, pipeline: PipelineBuilder) -> PipelineBuilder {
        pipeline.source(PostgresSource::new(url).unwrap().insert_only_tables(["*"]))
    }

    fn debezium_properties(tls: bool) -> String {
        format!(
            "connector.class=io.debezium.connector.postgresql.PostgresConnector\ndatabase.user=postgres\n\
             database.dbname=bench\ndatabase.sslmode={}\nplugin.name=pgoutput\npublication.name=peers\n",
            ssl_mode(tls)
        )
    }

    fn whole_old_rows(are_wanted: bool) -> &'static str {
        match are_wanted {
            true => "ALTER TABLE orders REPLICA IDENTITY FULL",
            false => "ALTER TABLE orders REPLICA IDENTITY DEFAULT",
        }
    }

    fn keep(&self, slot: &str) {
        copy_slot(self, slot, &format!("{slot}_kept"));
    }

    fn rewind(&self, slot: &str) {
        copy_slot(self, &format!("{slot}_kept"), slot);
    }

    fn release(&self, slot: &str) {
        [slot, &format!("{slot}_kept")].iter().for_each(|name| drop_slot(self, name));
    }

    async fn mark(&self) -> String {
        self.release(RAW_SLOT);
        psql(
            self,
            &format!("SELECT pg_create_logical_replication_slot('{RAW_SLOT}_kept', 'pgoutput')"),
        );
        RAW_SLOT.into()
    }

    async fn settle(&self) {
        psql(self, "CHECKPOINT");
    }

    async fn purge(&self) {
        psql(
            self,
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT active",
        );
        self.settle().await;
    }

    fn limits(&self, slot: &str, tls: bool, folder: &Path) -> Vec<Usage> {
        self.rewind(slot);
        let (end, file) = (psql(self, "SELECT pg_current_wal_flush_lsn()"), folder.join("raw"));
        let mut copy = Command::new(Self::program(Self::NEWEST, "pg_recvlogical"));
        copy.args([
            "--start",
            "--no-loop",
            "--fsync-interval=0",
            "-d",
            &self.source_url(tls),
            "-S",
            slot,
            "-E",
            &end,
        ]);
        copy.args(["-o", "proto_version=1", "-o", "publication_names=peers", "-f"]).arg(&file);
        let copied = measure::until_exit(Process::spawn(&mut copy));
        assert!(fs::metadata(&file).unwrap().len() > 200_000_000, "it stopped short");
        fs::remove_file(file).unwrap();
        vec![copied]
    }
}
