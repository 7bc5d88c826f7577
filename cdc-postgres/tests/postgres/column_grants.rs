//! A role that may read only some columns.

use cdc_core::Finding;
use cdc_postgres::PostgresSource;
use cdc_testkit::{
    Capture, Postgres, Server,
    capture::{assert_fatal, catch_up, lines},
};
use cdc_transforms::Columns;

#[tokio::test]
async fn a_grant_of_the_columns_that_are_kept_is_enough() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let mut session = server.database("granted").await;
    session
        .execute(
            "CREATE TABLE users (id int PRIMARY KEY, secret text NOT NULL, name text) PARTITION BY RANGE (id); \
             CREATE TABLE low PARTITION OF users FOR VALUES FROM (0) TO (9); INSERT INTO users VALUES (1, 's', 'Ann'); \
             CREATE PUBLICATION theirs FOR TABLE users WITH (publish_via_partition_root = true); \
             CREATE ROLE reader LOGIN REPLICATION; GRANT USAGE ON SCHEMA granted TO reader; \
             GRANT SELECT (id, name) ON users TO reader",
        )
        .await;
    let source = PostgresSource::new(&format!("postgres://reader@{}/granted", server.address()));
    let capture = Capture::with_snapshots(
        "granted",
        source.unwrap().tables(["granted.users"]).publication("theirs"),
    );
    let keeping =
        |columns: &[&str]| capture.builder().transform(Columns::keep(columns.iter().copied()));
    let delivered = async || {
        let (batches, outcome) = catch_up(keeping(&["id", "name"])).await;
        outcome.unwrap();
        batches.iter().flat_map(lines).collect::<Vec<_>>()
    };

    let grant = "GRANT SELECT (secret) ON granted.users TO reader";
    assert!(
        capture
            .builder()
            .check()
            .await
            .unwrap()
            .iter()
            .any(|it| it.is_error() && it.fix().contains(grant))
    );
    assert_fatal(catch_up(keeping(&["id", "secret"])).await.1.unwrap_err(), grant);
    assert!(!keeping(&["id", "name"]).check().await.unwrap().iter().any(Finding::is_error));
    assert_eq!(delivered().await, [r#"read users [Int(1), Text("Ann")]"#]);
    session
        .execute(
            "CREATE TABLE high (LIKE users); INSERT INTO high VALUES (9, 's', 'Bo'); \
             ALTER TABLE users ATTACH PARTITION high DEFAULT; INSERT INTO users VALUES (2, 's', 'Cy')",
        )
        .await;
    assert_eq!(
        delivered().await,
        [r#"insert users [Int(2), Text("Cy")]"#, r#"read users [Int(9), Text("Bo")]"#]
    );
}
