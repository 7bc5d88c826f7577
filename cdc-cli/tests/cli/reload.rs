//! Edits of the config while the executable runs.

use std::collections::HashMap;

use cdc_testkit::{
    ClickHouse, JSONL, Mirror, MySql, Server, Workload, eventually, from_each_source,
    shop::{SKU, brief, configure, shop},
    users,
    views::view,
};
use serde_json::{Value, json};

/// Edits the config of a running pipeline, and returns what the log says of that.
async fn edit(shop: &Mirror, rest: &str) -> String {
    let start = shop.project.folder.read("log").len();
    configure(shop, rest);
    let news = || shop.project.folder.read("log").split_off(start);
    cdc_testkit::eventually("the edit is answered", async || {
        assert!(!format!("\n{}", news()).contains("\nerror: "), "{}", news());
        ["reloaded", "the old settings stay"].iter().any(|it| news().contains(it))
    })
    .await;
    news()
}

async fn reload(shop: &Mirror, rest: &str) {
    let log = edit(shop, rest).await;
    assert!(log.contains("reloaded"), "{log}");
}

fn settings(tables: &str, columns: &str, threshold: u8) -> String {
    format!(
        "snapshot = 'never'\ntables = [{tables}]\n\
         [[transforms]]\ntype = 'rule'\ntables = '$db.sku'\nlabel = 'low'\nwhen = 'fell_below(stock, {threshold})'\n\
         [[transforms]]\ntype = 'keep_columns'\ncolumns = [{columns}]\n{JSONL}"
    )
}

/// Runs a statement that ends in an update, and returns what is delivered up to that.
async fn after(shop: &mut Mirror, statement: &str, seen: &mut usize) -> Vec<String> {
    shop.each(&[statement]).await;
    let lines = |shop: &Mirror| shop.project.folder.read("changes.jsonl").split_off(*seen);
    eventually("it is delivered", async || {
        lines(shop).contains("\"update\"") && lines(shop).ends_with('\n')
    })
    .await;
    let lines = lines(shop);
    *seen += lines.len();
    let line =
        |message: Value| brief(&message) + if message["label"].is_null() { "" } else { " low" };
    lines.lines().map(|it| line(it.parse().unwrap())).collect()
}

from_each_source!(columns_rules_and_tables_change_and_a_bad_edit_changes_nothing);
async fn columns_rules_and_tables_change_and_a_bad_edit_changes_nothing(server: &impl Server) {
    let tables = format!(
        "{SKU}; CREATE TABLE bin (id int PRIMARY KEY, shelf int); CREATE TABLE odd (code int PRIMARY KEY)"
    );
    let (mut shop, seen) = (shop(server, "live", &tables).await, &mut 0);
    shop.each(&["INSERT INTO sku VALUES (1, 'pot', 50, 2)", "INSERT INTO bin VALUES (1, 0)"]).await;
    let (sku, both) = ("'$db.sku'", "'$db.sku', '$db.bin'");
    configure(&shop, &settings(sku, "'id', 'stock'", 30));
    let mut process = shop.spawn();
    shop.project.logs("following the log").await;
    let fall = "UPDATE sku SET stock = stock - 10";
    assert_eq!(after(&mut shop, fall, seen).await, [r#"update {"id":1,"stock":40}"#]);

    let good = settings(sku, "'id', 'name'", 35);
    let log = edit(&shop, &good).await;
    assert!(log.contains("reloaded") && !log.contains("following"), "{log}");
    let named = r#"update {"id":1,"name":"pot"}"#;
    assert_eq!(
        after(&mut shop, fall, seen).await,
        [r#"schema ["id","name"]"#, &format!("{named} low")]
    );

    let bad_edits = [
        (good.replace("'name'", "'nmae'"), "there is no column nmae"),
        (good.replace("'id', ", ""), "id is in the key"),
        (good.replace("35)", "35"), "line 10: transforms.when: this is not valid CEL"),
        (good.replace("columns = [", "columns = "), "not valid TOML"),
        (
            good.replace("changes.jsonl", "other.jsonl"),
            "sinks[1].path can change only with a restart",
        ),
        (settings("'$db.sku', '$db.bim'", "'id'", 1), "bim matches no table"),
        (settings("'$db.*'", "'id'", 1), "code is in the key"),
    ];
    for (bad, expected) in bad_edits {
        let log = edit(&shop, &bad).await;
        assert!(
            log.contains("the old settings stay") && log.contains(expected),
            "{expected}: {log}"
        );
    }
    assert_eq!(after(&mut shop, fall, seen).await, [named]);

    reload(&shop, &settings(both, "'id', 'name', 'shelf'", 35)).await;
    assert_eq!(
        after(&mut shop, "UPDATE bin SET shelf = 7", seen).await,
        [r#"schema ["id","shelf"]"#, r#"update {"id":1,"shelf":7}"#]
    );
    reload(&shop, &good).await;
    assert_eq!(after(&mut shop, &format!("UPDATE bin SET shelf = 8; {fall}"), seen).await, [named]);

    let start_of_it = format!("snapshot = 'never'\ntables = [{sku}]\n{JSONL}");
    let log = edit(&shop, &start_of_it).await;
    assert!(log.contains("in case the file is half written") && log.contains("reloaded"), "{log}");
    assert_eq!(after(&mut shop, fall, seen).await[0], r#"schema ["id","name","stock","price"]"#);
    process.signal("TERM");
    assert!(process.wait().await.success());
}

from_each_source!(under_load_and_kills_no_transaction_and_no_row_has_the_wrong_shape);
async fn under_load_and_kills_no_transaction_and_no_row_has_the_wrong_shape<S: Server>(server: &S) {
    let shop = Mirror::of(server, "shifting", "SELECT 1").await;
    let database = format!("{}_load", shop.name);
    let mut workload = Workload::create(server, &database).await;
    let shop = Mirror { source_url: server.url_of(&database), ..shop };
    let settings = |turn: usize| {
        let (name, left_out) = (["a", "b", "c"][turn % 3], ["", "'$db_load.tags'"][turn / 2 % 2]);
        format!(
            "snapshot = 'never'\nexclude_tables = [{left_out}]\n\
             [[transforms]]\ntype = 'rename_columns'\nnames = {{ entry = '{name}' }}\n{JSONL}"
        )
    };
    configure(&shop, &settings(0));
    let mut process = shop.spawn();
    shop.project.logs("following the log").await;
    workload.start(5);
    for turn in 1..7 {
        workload.commits(40).await;
        if turn % 3 == 0 {
            drop(process);
            configure(&shop, &settings(turn));
            process = shop.spawn();
            shop.project.logs("following the log").await;
        } else {
            reload(&shop, &settings(turn)).await;
        }
    }
    let tables = workload.finish().await;
    drop(process);
    shop.catch_up();

    let (mut column, mut columns, mut entries) = ("a".to_string(), String::new(), HashMap::new());
    let mut latest = (String::new(), String::new(), 0);
    for message in
        shop.project.changes().iter().filter(|it| it["table"].as_str().unwrap().ends_with("ledger"))
    {
        let id = message["id"].as_str().unwrap();
        if message["op"] == "schema" {
            column = message["after"]["columns"][1]["name"].as_str().unwrap().into();
            columns += if columns.ends_with(&column) { "" } else { &column };
            continue;
        }
        let (row, transaction) = (&message["after"], id.rsplit_once('-').unwrap().0);
        assert!(row[&column].is_number(), "{column} is not in {message}");
        // A crash can cut a transaction short, and its replay has versions far ahead.
        let version: u64 = message["version"].as_str().unwrap().parse().unwrap();
        assert!(
            latest.0 != transaction || latest.1 == column || version - latest.2 > 1 << 24,
            "{message}"
        );
        latest = (transaction.into(), column.clone(), version);
        entries.insert(
            id.to_string(),
            format!(r#"{{"entry":{},"writer":{}}}"#, row[&column], row["writer"]),
        );
    }
    let mut entries: Vec<_> = entries.into_values().collect();
    entries.sort();
    assert!(entries == tables[&format!("{database}.ledger")], "the ledger differs");
    assert_eq!(columns, "bcabca");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_view_takes_a_new_transform_as_a_table_does() {
    let mut source = Mirror::of(MySql::shared(), "onward", users::TABLES).await;
    let sinks =
        format!("{JSONL}[[sinks]]\ntype = 'clickhouse'\nurl = '{}'", ClickHouse::shared().url());
    let with = |transform: &str| format!("{}{transform}\n{sinks}", view("'id'", users::SQL));
    configure(&source, &with(""));
    let mut pipeline = source.spawn();
    let mirrored = "SELECT * EXCEPT (_version, is_deleted) FROM onward_mysql.v FINAL ORDER BY id";
    let becomes = async |expected: &str| {
        eventually(expected, async || {
            ClickHouse::shared().try_query(mirrored).await.is_ok_and(|it| it == expected.as_bytes())
        })
        .await;
    };
    becomes("1\tann\t[10,20]\t['admin','editor']\n2\tbob\t[20]\t['editor']\n3\tcy\t[]\t[]\n").await;

    configure(
        &source,
        &with("[[transforms]]\ntype = 'drop_columns'\ntables = ['$db.v']\ncolumns = ['role_id']"),
    );
    source.project.logs("reloaded").await;
    source
        .each(&["DELETE FROM users WHERE id = 2", "UPDATE roles SET name = NULL WHERE id = 10"])
        .await;
    becomes("1\tann\t[NULL,'editor']\n3\tcy\t[]\n").await;
    pipeline.signal("TERM");
    assert!(pipeline.wait().await.success());
    let is_ann = |line: &Value| line["table"] == "onward_mysql.v" && line["key"]["id"] == 1;
    assert_eq!(
        source.project.changes().into_iter().rfind(is_ann).unwrap()["after"],
        json!({"id": 1, "name": "ann", "role": [null, "editor"]})
    );
}
