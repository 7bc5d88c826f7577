//! Text that the server stores and that is not UTF-8.

use std::collections::BTreeMap;

use cdc_core::{OffsetStore, StoreContext};
use cdc_postgres::{PostgresOffsetStore, PostgresSource};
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

#[tokio::test]
async fn every_byte_of_a_code_page_comes_as_the_server_converts_it_or_is_invalid_text() {
    let server = Postgres::start(Postgres::usual(), &["max_replication_slots = 20"]);
    let windows =
        [874, 1250, 1251, 1252, 1253, 1254, 1255, 1257, 1258].map(|it| format!("WIN{it}"));
    let others = ["LATIN3", "ISO_8859_6", "ISO_8859_7", "ISO_8859_8"].map(String::from);
    for encoding in windows.iter().chain(&others) {
        let name = encoding.to_lowercase();
        let create = format!("CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0");
        server.session().await.execute(&create).await;
        let mut session = Session::to(&server.url_of(&name)).await;
        // Every one of them has the no-break space.
        let setup = "CREATE TABLE \"t\u{a0}\" (id int PRIMARY KEY, \"c\u{a0}\" text); \
            CREATE FUNCTION code(text) RETURNS int LANGUAGE plpgsql AS $$ BEGIN \
              RETURN ('x' || lpad(encode(convert_to($1, 'UTF8'), 'hex'), 8, '0'))::bit(32)::int; \
            EXCEPTION WHEN untranslatable_character THEN RETURN 0; END $$";
        let fill = "INSERT INTO \"t\u{a0}\" SELECT n, chr(n) FROM generate_series(128, 255) n";
        session.each(&[setup, fill]).await;
        let source = PostgresSource::new(&server.url_of(&name)).unwrap().replace_invalid_text(true);
        let capture = Capture::with_snapshots(&name, source);
        let mut batches = capture.batches().await;
        session.execute("UPDATE \"t\u{a0}\" SET id = -id").await;
        batches.extend(capture.batches().await);

        let codes = session.texts("SELECT code(chr(n)) FROM generate_series(128, 255) n").await;
        let rows: Vec<_> = batches.iter().flat_map(|it| it.changes()).collect();
        assert_eq!(rows.len(), 256, "{encoding}");
        for (change, code) in rows.iter().zip(codes.iter().cycle()) {
            let row: BTreeMap<String, serde_json::Value> = change.after_as().unwrap().unwrap();
            let (byte, text) =
                (row["id"].as_i64().unwrap().abs(), row["c\u{a0}"].as_str().unwrap());
            match code.parse::<u32>().unwrap() {
                0 if byte < 0xa0 => assert_eq!(text, char::from(byte as u8).to_string()),
                // Windows has since assigned it.
                0 if (&**encoding, byte) == ("WIN1255", 0xca) => assert_eq!(text, "\u{5ba}"),
                0 => assert_eq!(text, "\u{fffd}", "{encoding} {byte}"),
                code => {
                    let delivered = text.bytes().fold(0, |all, it| all << 8 | u32::from(it));
                    assert_eq!(delivered, code, "{encoding} {byte}");
                }
            }
        }
    }
}

/// A checkpoint or a report can quote a key, with any character that the source delivers.
#[tokio::test]
async fn the_offset_store_keeps_a_character_that_the_server_cannot_convert() {
    let server = Postgres::shared();
    let create = "CREATE DATABASE store_1252 ENCODING 'WIN1252' LOCALE 'C' TEMPLATE template0";
    server.session().await.each(&["DROP DATABASE IF EXISTS store_1252 (FORCE)", create]).await;
    let store = PostgresOffsetStore::new(&server.url_of("store_1252")).unwrap();
    let cx = StoreContext::new("p");
    let _lease = store.acquire(&cx).await.unwrap();
    store.save_report(&cx, "\u{c3}\u{81}").await.unwrap();
    assert_eq!(store.report(&cx).await.unwrap().as_deref(), Some("\u{c3}\u{81}"));
}
