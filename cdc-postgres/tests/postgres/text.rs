//! Text that the server stores and that is not UTF-8.

use cdc_postgres::PostgresSource;
use cdc_testkit::{Capture, Postgres, Server, Session};

use crate::capture::warnings;

#[tokio::test]
async fn invalid_text_names_its_table_and_can_be_replaced_or_excluded() {
    let server = Postgres::start(Postgres::usual(), &[]);
    server
        .session()
        .await
        .execute("CREATE DATABASE raw ENCODING 'SQL_ASCII' TEMPLATE template0")
        .await;
    let mut session = Session::to(&server.url_of("raw")).await;
    let setup = "CREATE TABLE bad (id int PRIMARY KEY, name text); CREATE TABLE good (name text PRIMARY KEY)";
    session.execute(setup).await;
    let source = PostgresSource::new(&server.url_of("raw")).unwrap();
    let mut replacing = Capture::named("replacing", source.clone()).await;
    let mut excluding = Capture::named("excluding", source.clone()).await;
    session
        .execute(r"INSERT INTO bad VALUES (1, E'caf\351'); INSERT INTO good VALUES ('café')")
        .await;

    replacing.stops_with("public.bad at").await;
    replacing.stops_with("column name has text that is not UTF-8").await;
    replacing.source = source.clone().replace_invalid_text(true);
    let (bad, good) = ("bad [Int(1), Text(\"caf\u{fffd}\")]", r#"insert good [Text("café")]"#);
    assert_eq!(replacing.lines().await, [&format!("insert {bad}"), good]);
    excluding.source = source.clone().exclude_tables(["public.bad"]);
    assert_eq!(excluding.lines().await, [good]);

    let mut reading = Capture::with_snapshots("reading", source.tables(["public.bad"]));
    reading.stops_with("reading public.bad: column name has text that is not UTF-8").await;
    reading.source = reading.source.clone().replace_invalid_text(true);
    assert_eq!(reading.lines().await, [format!("read {bad}")]);
    session.execute("UPDATE bad SET id = 2").await;
    assert_eq!(warnings(&reading).await, [("postgres_invalid_text".into(), 1)].into());

    session.execute(r"INSERT INTO good VALUES (E'caf\351')").await;
    replacing.stops_with("a key cannot have a stand-in character").await;
}
