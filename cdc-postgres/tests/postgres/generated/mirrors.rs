//! The same statements, with foreign keys too, into each kind of mirror.

use cdc_testkit::{AllMirrors, Postgres, Server, Session};
use fastrand::Rng;

use super::{setting, statements::Writer};

#[tokio::test(flavor = "multi_thread")]
async fn all_equal_the_server_after_kills() {
    let (server, seed) = (Postgres::start(Postgres::usual(), &[]), setting("CDC_TEST_SEED", 1));
    server.database("generated").await;
    let mut session = Session::to(&server.url_of("generated")).await;
    let settings = "SET search_path = made; SET TimeZone = UTC; SET lock_timeout = 500";
    session.each(&[settings, "CREATE SCHEMA made", include_str!("setup.sql")]).await;
    let mut mirrors = AllMirrors::new("generated", &server.url_of("generated"), "'made.*'").await;
    let (mut writer, mut random) = (Writer::new(!seed).with_foreign_keys(), Rng::with_seed(seed));
    let mut history = Vec::new();
    while (history.len() as u64) < setting("CDC_TEST_STATEMENTS", 600) / 5 {
        for _ in 0..3 {
            mirrors.crash(&mut random).await;
            let goal = history.len() + 10;
            while history.len() < goal {
                let Some(sql) = writer.next(&mut session).await else { continue };
                history.extend(session.try_execute(&sql).await.map(|_| sql));
            }
        }
        let outcome = mirrors.compare();
        outcome.unwrap_or_else(|problem| panic!("{problem}\nafter:\n{}", history.join(";\n")));
    }
    let (rows, pauses) = mirrors.compared;
    println!("{} statements, {rows} rows compared, {pauses} pauses", history.len());
    assert!(rows > 0);
}
