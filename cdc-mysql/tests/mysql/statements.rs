//! Writes that a session logs as statements.

use cdc_core::SnapshotMode;
use cdc_mysql::MySqlSource;
use cdc_testkit::{Capture, MySql, Server, Session, TableCopy, Version, capture::next_lines};

use crate::capture::{logged, source};

const SETUP: &str =
    "CREATE TABLE t (id int PRIMARY KEY, a int); INSERT INTO t VALUES (1, 1), (2, 2);
    CREATE TABLE u LIKE t; INSERT INTO u VALUES (1, 1); CREATE TABLE keyless (a int);
    CREATE DATABASE percona; CREATE TABLE percona.checksums (id int PRIMARY KEY, crc bigint);
    CREATE USER cdc@'127.0.0.1'; GRANT SELECT ON d.* TO cdc@'127.0.0.1';
    GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO cdc@'127.0.0.1';
    SET GLOBAL log_bin_trust_function_creators = 1";
const AS_STATEMENTS: &str = "SET binlog_format = 'STATEMENT'";

struct Statements {
    capture: Capture<MySqlSource>,
    /// It logs statements.
    session: Session,
    copy: TableCopy,
    _server: MySql,
}

impl Statements {
    async fn read_by(user: &str, version: Version) -> Self {
        let server = MySql::start_of(version, &[]);
        let mut session = server.database("d").await;
        session.each(&[SETUP, AS_STATEMENTS]).await;
        let source = source(&server.url().replace("root", user), "d");
        let (capture, mut copy) = (Capture::with_snapshots("test", source), TableCopy::default());
        copy.apply(&capture.batches().await);
        Self { capture, session, copy, _server: server }
    }

    /// Returns the tables that were read again to keep the copy equal.
    async fn heal(&mut self, write: &str) -> String {
        self.session.execute(write).await;
        self.copy.ends.clear();
        self.copy.apply(&self.capture.batches().await);
        for table in self.copy.tables() {
            self.copy.assert_equals(&mut self.session, table).await;
        }
        self.copy.ends.sort();
        self.copy.ends.dedup();
        self.copy.ends.join(", ")
    }
}

async fn one_that_only_reads_captured_tables_changes_nothing(version: Version) {
    let Statements { mut capture, mut session, _server, .. } =
        Statements::read_by("cdc", version).await;
    let writes = [
        "REPLACE INTO `percona`.`checksums` (id, crc) SELECT '1', COALESCE(BIT_XOR(CRC32(CONCAT_WS(\
         '#', `id`, `a`))), 0) FROM `d`.`t` FORCE INDEX(`PRIMARY`) WHERE `id` >= 1 /*checksum chunk*/",
        "UPDATE percona.checksums SET crc = (SELECT MAX(a) FROM t)",
        "UPDATE t JOIN percona.checksums AS c USING (id) SET c.crc = t.a",
        "UPDATE percona.checksums, t SET crc = a + 1 WHERE t.id = checksums.id",
        "DELETE FROM percona.checksums WHERE id NOT IN (SELECT id FROM t)",
        "USE percona; DELETE c FROM d.t JOIN checksums c ON c.id = t.id + 5; USE d",
        "DELETE FROM percona.checksums USING percona.checksums JOIN t USING (id)",
        // The tool's own statements, with `--replicate d.sums`.
        "DELETE FROM `d`.`sums` WHERE db = 'd' AND tbl = 't'",
        "REPLACE INTO `d`.`sums` (db, tbl, this_crc) SELECT 'd', 't', COUNT(*) FROM `d`.`t`",
        "UPDATE `d`.`sums` SET master_crc = '0' WHERE db = 'd' AND tbl = 't'",
        "INSERT INTO mysql.rds_heartbeat2(id, value) values (1,1483041015005) ON DUPLICATE KEY \
         UPDATE value = 1483041015005",
    ];
    session.execute("CREATE TABLE mysql.rds_heartbeat2 (id int PRIMARY KEY, value bigint)").await;
    capture.source = capture.source.exclude_tables(["d.sums"]);
    session.execute("CREATE TABLE sums (db text, tbl text, this_crc text, master_crc text)").await;
    for (id, mode) in [(3, SnapshotMode::Initial), (4, SnapshotMode::Never)] {
        capture.mode = mode;
        let mut stream = capture.live().await;
        session.each(&writes).await;
        let insert = format!("SET binlog_format = 'ROW'; INSERT INTO u VALUES ({id}, 0)");
        session.each(&[&insert, AS_STATEMENTS]).await;
        assert_eq!(next_lines(&mut stream, 1).await, [format!("insert u [Int({id}), Int(0)]")]);
        assert_eq!(stream.status().warnings().get("mysql_statement_write"), None);
        stream.close().await.unwrap();
    }
    assert_eq!(logged(&mut session, "checksum chunk").await, 2);
}
crate::on_each_version!(one_that_only_reads_captured_tables_changes_nothing: V5_7, V8_4, MariaDb);

async fn only_the_tables_that_one_wrote_are_read_again(version: Version) {
    let mut statements = Statements::read_by("root", version).await;
    let cases = [
        ("UPDATE t SET a = a + 1", "t"),
        ("INSERT INTO keyless SELECT a FROM t", "keyless"),
        ("UPDATE u JOIN t AS other USING (id) SET other.a = u.a + 10", "t"),
        ("UPDATE (u, t) SET u.a = 5, d.t.a = 6", "t, u"),
        (
            "BEGIN; INSERT INTO u VALUES (2, 2); DELETE t FROM u JOIN t WHERE t.id = 2; COMMIT",
            "t, u",
        ),
        ("CREATE TABLE made AS SELECT * FROM u", "made"),
        ("CREATE VIEW v AS SELECT * FROM u; UPDATE v SET a = 7", "u"),
        (
            "CREATE FUNCTION bump() RETURNS int BEGIN UPDATE d.t SET a = a + 1; RETURN 1; END; \
             DO bump()",
            "t",
        ),
        (
            "CREATE TRIGGER percona.noted AFTER INSERT ON percona.checksums FOR EACH ROW \
             SET @n = d.bump(); INSERT INTO percona.checksums VALUES (1, 1)",
            "t",
        ),
    ];
    for (write, expected) in cases {
        assert_eq!(statements.heal(write).await, expected, "{write}");
    }
    statements
        .session
        .execute("XA START 'x'; UPDATE t SET a = 0; XA END 'x'; XA PREPARE 'x'")
        .await;
    statements.capture.stops_with("names d.t as a statement").await;
}
crate::on_each_version!(only_the_tables_that_one_wrote_are_read_again: V5_7, V8_4, MariaDb);

async fn what_hidden_code_wrote_is_read_again_or_stops_it(version: Version) {
    let mut statements = Statements::read_by("cdc", version).await;
    let code = "CREATE TRIGGER own AFTER UPDATE ON t FOR EACH ROW UPDATE u SET a = a + 1;
        CREATE DATABASE other; CREATE TABLE other.jobs (a int); CREATE TABLE other.plain (a int);
        CREATE TRIGGER other.run AFTER INSERT ON other.jobs FOR EACH ROW UPDATE d.u SET a = a + 1;
        CREATE FUNCTION other.bump() RETURNS int BEGIN UPDATE d.u SET a = a + 1; RETURN 1; END";
    statements.session.execute(code).await;
    for write in [
        "UPDATE t SET a = 9",
        "INSERT INTO other.jobs VALUES (1)",
        "INSERT INTO other.jobs SELECT a FROM t",
        "GRANT TRIGGER ON *.* TO cdc@'127.0.0.1'; INSERT INTO other.plain VALUES (other.bump())",
    ] {
        assert_eq!(statements.heal(write).await, "keyless, t, u", "{write}");
    }
    if version != Version::MariaDb {
        let write = "REVOKE TRIGGER ON *.* FROM cdc@'127.0.0.1'; CREATE TRIGGER percona.other AFTER \
                     INSERT ON percona.checksums FOR EACH ROW DELETE FROM d.u; INSERT INTO \
                     percona.checksums VALUES (1, 1)";
        assert_eq!(statements.heal(write).await, "keyless, t, u");
    }

    statements.capture.mode = SnapshotMode::Never;
    statements.session.execute("INSERT INTO other.plain SELECT a FROM t").await;
    statements.capture.stops_with("may have changed d.keyless").await;
    // The fix that the error gives.
    let grant = "GRANT SELECT, TRIGGER, SHOW VIEW ON *.* TO cdc@'127.0.0.1'";
    assert_eq!(statements.heal(grant).await, "");
}
crate::on_each_version!(what_hidden_code_wrote_is_read_again_or_stops_it: V5_7, V8_4, MariaDb);
