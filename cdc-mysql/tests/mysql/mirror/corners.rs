//! Statements that the generator reaches only in long runs.

use cdc_testkit::{MySql, Version};

use super::{Mirror, oracle};
use crate::capture::capture_of;

/// A server, the columns of `t`, and the clauses that then alter it.
const CASES: [(Version, &str, &[&str]); 7] = [
    (Version::V5_7, "a int", &["CHARSET utf8mb4, CONVERT TO CHARSET gbk", "ADD b varchar(9)"]),
    (
        Version::V8_0,
        "a timestamp DEFAULT 0, b timestamp, PRIMARY KEY (b)",
        &["MODIFY b timestamp(3)"],
    ),
    (Version::V8_0, "a longtext CHARSET latin1", &["CONVERT TO CHARSET utf8, MODIFY a mediumtext"]),
    (Version::MariaDb, "a int, b int", &["DROP b, ADD b blob, MODIFY IF EXISTS b char"]),
    (Version::MariaDb, "a int NOT NULL UNIQUE, b int", &["ADD PRIMARY KEY (b) USING HASH"]),
    (Version::MariaDb, "a int, b int NOT NULL", &["ADD IF NOT EXISTS b int UNIQUE"]),
    (Version::MariaDb, "a int, b geometrycollection", &["ADD UNIQUE (b)"]),
];

#[tokio::test]
async fn each_leaves_the_schema_that_the_server_has() {
    for (version, columns, alterations) in CASES {
        let settings = "SET sql_mode = '', explicit_defaults_for_timestamp = 0";
        let (capture, mut session) =
            capture_of(MySql::shared_of(version), "corners", settings).await;
        session.execute(&format!("CREATE TABLE t ({columns})")).await;
        for clauses in alterations {
            session.execute(&format!("ALTER TABLE t {clauses}")).await;
        }
        session.execute("INSERT INTO t () VALUES ()").await;

        let (mut mirror, batches) = (Mirror::default(), capture.batches().await);
        batches.iter().flat_map(|batch| batch.events()).for_each(|event| mirror.apply(event));
        mirror.assert_equals(&oracle::read(&mut session, version).await);
    }
}
