//! Every type, through a spool.

use cdc_testkit::{
    JSONL, Mirror, MySql, Postgres, Server, Version,
    every_type::{self, POSTGRES_TYPES},
    round_trip::{Column, create_table, insert_rows},
    shop::configure,
};
use fastrand::Rng;

/// Debezium's format shows the transaction's details, and the native one the schemas.
async fn spool_is_exact(server: &impl Server, setup: &str, columns: &[Column], random: &mut Rng) {
    let mut source = Mirror::of(server, "spooled", setup).await;
    let twice = |format: &str| {
        // Decimals of 100,000 digits take long to turn into bytes.
        let mode = if format == "native" { "" } else { "decimal_handling_mode = 'string'" };
        let sink = JSONL.replace("changes", format) + &format!("format = '{format}'\n{mode}\n");
        format!("{sink}{}spool = {{ path = '{format}' }}\n", sink.replace(".jsonl", ".spooled"))
    };
    let rule = "[[transforms]]\ntype = 'rule'\nlabel = 'é'\nwhen = 'op == \"delete\"'\n";
    configure(&source, &format!("{rule}{}{}", twice("native"), twice("debezium")));
    source.ignore_renames_of_objects();
    source.each(&[&create_table(columns)]).await;
    source.session.execute(&insert_rows(columns, random)).await;
    source.catch_up();
    source
        .each(&[
            "UPDATE t SET id = id + 1000",
            "DELETE FROM t WHERE id > 1140",
            "ALTER TABLE t RENAME TO u",
        ])
        .await;
    let array = source.either("DO 0", "ALTER TABLE u ADD list int[] DEFAULT '[2:3]={1,NULL}'");
    source
        .each(&[
            "ALTER TABLE u ADD extra int DEFAULT 5",
            array,
            "CREATE VIEW v AS SELECT 1",
            "TRUNCATE u",
        ])
        .await;
    source.catch_up();
    source.each(&["DROP TABLE u"]).await;
    source.catch_up();

    let files = |format| {
        ["jsonl", "spooled"].map(|it| source.project.folder.read(&format!("{format}.{it}")))
    };
    let [direct, spooled] = files("native");
    assert!(
        direct == spooled && direct.lines().count() > 300 && direct.contains("\"label\":\"é\"")
    );
    // The envelope ends with the time of its writing.
    let [direct, spooled] = files("debezium").map(|text| {
        let source = |line: &str| line.parse::<serde_json::Value>().unwrap()["source"].take();
        text.lines().map(source).collect::<Vec<_>>()
    });
    assert!(direct == spooled && direct.last().unwrap().is_object());
}

#[tokio::test(flavor = "multi_thread")]
async fn every_type_of_mysql_comes_out_of_a_spool_as_it_went_in() {
    let random = &mut Rng::with_seed(7);
    let columns = every_type::of_mysql(Version::V9, random);
    spool_is_exact(MySql::shared_of(Version::V9), "DO 0", &columns, random).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn so_does_every_type_of_postgres() {
    let random = &mut Rng::with_seed(7);
    let columns = every_type::of_postgres(Postgres::usual(), random);
    spool_is_exact(Postgres::shared(), POSTGRES_TYPES, &columns, random).await;
}
