use cdc_testkit::{
    JSONL, Mirror, MySql, Postgres, RabbitMq, Server, from_each_source,
    shop::{SKU, brief, configure, id, json, shop},
};
use fastrand::Rng;

const LOW: &str =
    "[[transforms]]\ntype = 'rule'\nlabel = 'low'\nwhen = \"fell_below('stock', 30)\"\n";

from_each_source!(stock_that_falls_below_thirty_twice_gives_two_alerts);
async fn stock_that_falls_below_thirty_twice_gives_two_alerts(server: &impl Server) {
    let broker = RabbitMq::shared();
    let mut shop = shop(server, "alerts", SKU).await;
    shop.each(&["INSERT INTO sku VALUES (1, 'pot', 35, 9.5), (2, 'cup', 3, 1)"]).await;
    let rest = format!(
        "tables = ['$db.sku']\n[[transforms]]\ntype = 'keep_columns'\ncolumns = ['id', 'stock']\n\
         [[transforms]]\ntype = 'skip_unchanged'\n{LOW}\
         [[sinks]]\ntype = 'rabbitmq'\nurl = '{}'\nqueue = '$db.changes'\nspool = {{ path = 'spool' }}\n\
         [[sinks.routes]]\nlabel = 'low'\nqueue = '$db.alerts'",
        broker.url()
    );
    configure(&shop, &rest);
    shop.catch_up();
    for stock in [31, 29, 20, 40, 10] {
        shop.each(&[
            &format!("UPDATE sku SET stock = {stock} WHERE id = 1"),
            "UPDATE sku SET price = price + 1",
        ])
        .await;
    }
    shop.catch_up();

    let row = |op, id, stock| format!(r#"{op} {{"id":{id},"stock":{stock}}}"#);
    let alerts = broker.drain(&format!("{}.alerts", shop.name)).await;
    assert_eq!(
        alerts.iter().map(|it| brief(&json(it))).collect::<Vec<_>>(),
        [29, 10].map(|it| row("update", 1, it))
    );
    assert_eq!(
        alerts.iter().map(|it| json(it)["before"]["stock"].take()).collect::<Vec<_>>(),
        [31, 40]
    );
    let changes = broker.drain(&format!("{}.changes", shop.name)).await;
    let snapshot =
        ["snapshot_start".into(), row("read", 1, 35), row("read", 2, 3), "snapshot_end".into()];
    assert_eq!(
        changes.iter().map(|it| brief(&json(it))).collect::<Vec<_>>(),
        [&snapshot[..], &[31, 20, 40].map(|it| row("update", 1, it))].concat()
    );
    for message in alerts.iter().chain(&changes) {
        assert_eq!(
            (json(message)["id"].as_str(), *message.properties.delivery_mode()),
            (Some(&*id(message)), Some(2))
        );
    }
}

/// Both `run` and `check` refuse it.
fn assert_refused(shop: &Mirror, transforms: &str, expected: &[&str]) {
    configure(shop, &format!("tables = ['$db.*']\n{transforms}{JSONL}"));
    let (findings, _) = shop.project.try_call(async |config| config.pipeline()?.check().await);
    let checked = match findings {
        Ok(all) => all.iter().filter(|it| it.is_error()).map(|it| it.to_string()).collect(),
        Err(error) => error.to_string(),
    };
    for said in [shop.project.stops_with(""), checked] {
        assert!(expected.iter().all(|it| said.contains(it)), "{expected:?}: {said}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_needs_old_values_names_the_replica_identity_and_leaves_no_slot() {
    let mut shop = Mirror::of(Postgres::shared(), "identity", SKU).await;
    let fix = "ALTER TABLE identity_postgres.sku REPLICA IDENTITY FULL;";
    assert_refused(
        &shop,
        LOW,
        &["the rule \"low\" needs the old values of identity_postgres.sku", fix],
    );
    let keyless = "[[transforms]]\ntype = 'drop_columns'\ncolumns = 'id'\ndrop_key = true\n";
    assert_refused(&shop, keyless, &["without its key could repeat rows"]);
    assert_refused(&shop, &format!("snapshot = 'never'\n{keyless}"), &[fix]);
    for transform in ["type = 'filter_rows'\nwhere = 'row.stock > 0'", "type = 'skip_unchanged'"] {
        assert_refused(&shop, &format!("[[transforms]]\n{transform}\n"), &[fix]);
    }
    let slots = "SELECT count(*) FROM pg_replication_slots WHERE database = current_database()";
    assert_eq!(shop.session.text(slots).await, "0");

    let modest = "[[transforms]]\ntype = 'filter_rows'\nwhere = 'row.id < 5'\n\
                  [[transforms]]\ntype = 'rule'\nlabel = 'out'\nwhen = 'new.stock == 0'\n";
    configure(&shop, &format!("snapshot = 'never'\n{modest}{JSONL}"));
    shop.catch_up();
    let statements = [
        "INSERT INTO sku VALUES (1, 'a', 1, 1)",
        "UPDATE sku SET stock = 0",
        "UPDATE sku SET id = 9",
    ];
    shop.each(&statements).await;
    shop.catch_up();
    let seen: Vec<_> =
        shop.project.changes().iter().map(|it| format!("{} {}", it["op"], it["label"])).collect();
    assert_eq!(seen, [r#""insert" null"#, r#""update" "out""#, r#""delete" null"#]);

    shop.each(&[fix]).await;
    configure(&shop, &format!("snapshot = 'never'\n{LOW}{JSONL}"));
    shop.catch_up();
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mysql_it_names_the_row_image() {
    let server = MySql::start(&["--binlog-row-image=MINIMAL"]);
    let shop = shop(&server, "minimal", SKU).await;
    assert_refused(
        &shop,
        LOW,
        &["binlog_row_image is 'MINIMAL'", "SET PERSIST binlog_row_image = 'FULL';"],
    );
}

from_each_source!(a_name_that_matches_nothing_is_refused_unless_ddl_explains_it);
async fn a_name_that_matches_nothing_is_refused_unless_ddl_explains_it(server: &impl Server) {
    let mut shop = shop(server, "names", SKU).await;
    let dropping =
        |columns: &str| format!("[[transforms]]\ntype = 'drop_columns'\ncolumns = [{columns}]\n");
    let mistakes = [
        (dropping("'pirce'"), "there is no column pirce"),
        (dropping("'id'"), "id is in the key"),
        (dropping("'price'") + "tables = ['$db.skus']\n", "skus, which is not captured"),
        (dropping("'price'") + "tables = ['$db2.*']\n", "2.*, which is not captured"),
        (LOW.replace("stock", "stok"), "the rule \"low\" reads stok"),
        (LOW.replace("stock", "name"), "fell_below needs text, and has a number"),
    ];
    for _run in ["the first", "a later one"] {
        mistakes
            .iter()
            .for_each(|(transforms, expected)| assert_refused(&shop, transforms, &[expected]));
        configure(&shop, &format!("{}{JSONL}", dropping("'price'")));
        shop.catch_up();
    }

    // The checkpoint has only the one, and the server only the other.
    shop.each(&[
        "ALTER TABLE sku RENAME COLUMN price TO cost",
        "INSERT INTO sku VALUES (1, 'a', 2, 3)",
    ])
    .await;
    shop.stops_with("price is hidden, and a rename would deliver it as");
    for hasty in [dropping("'cost'"), dropping("'cost'").replace("drop", "mask"), String::new()] {
        configure(&shop, &format!("{hasty}{JSONL}"));
        shop.stops_with(
            "price is hidden, and would be delivered from the log that is yet to be read",
        );
    }
    configure(&shop, &format!("{}{JSONL}", dropping("'price', 'cost'")));
    assert!(shop.catch_up().contains("there is no column price"));
    shop.catch_up();
    assert_eq!(
        brief(shop.project.changes().last().unwrap()),
        r#"insert {"id":1,"name":"a","stock":2}"#
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_is_found_in_any_of_hundreds_of_tables() {
    let each = |write: fn(u32) -> String| (0..210).map(write).collect::<Vec<_>>();
    let tables = each(|n| format!("CREATE TABLE t{n} (id int PRIMARY KEY, c{n} int)"));
    let mut shop = shop(MySql::shared(), "hundreds", &tables.join(";")).await;
    let columns = each(|n| format!("'c{n}'")).join(", ");
    let dropping = format!("[[transforms]]\ntype = 'drop_columns'\ncolumns = [{columns}]\n");
    configure(&shop, &format!("tables = ['$db.*']\n{dropping}{JSONL}"));
    assert!(!shop.project.findings().iter().any(|it| it.is_error()));
    shop.each(&["DROP TABLE t209"]).await;
    assert_refused(&shop, &dropping, &["there is no column c209"]);
    shop.each(&["DROP DATABASE $db"]).await;
}

from_each_source!(conditions_agree_with_the_servers_own_where);
async fn conditions_agree_with_the_servers_own_where(server: &impl Server) {
    let table = "CREATE TABLE t (id int PRIMARY KEY, a decimal(40,20), b decimal(40,20), n bigint)";
    let (mut shop, mut random) = (shop(server, "oracle", table).await, Rng::with_seed(3));
    let numbers = [
        "NULL",
        "0",
        "0.1",
        "0.2",
        "0.3",
        "-0.3",
        "0.30000000000000000001",
        "3",
        "9007199254740993",
    ];
    let pick = |random: &mut Rng, from: &[&'static str]| from[random.usize(..from.len())];
    let row = |id| {
        let [a, b] = [(); 2].map(|()| pick(&mut random, &numbers));
        format!(
            "({id}, {a}, {b}, {})",
            pick(&mut random, &["NULL", "0", "3", "-1", "9007199254740992"])
        )
    };
    shop.each(&[&format!(
        "INSERT INTO t VALUES {}",
        (0..300).map(row).collect::<Vec<_>>().join(",")
    )])
    .await;

    let comparison = |random: &mut Rng| {
        let (column, operator) =
            (pick(random, &["row.a", "row.b"]), pick(random, &["+", "-", "*"]));
        let terms = [
            "row.a",
            "row.b",
            "row.n",
            "0.1",
            "0.3",
            "3",
            "0.30000000000000000001",
            "9007199254740993",
        ];
        let order = pick(random, &["<", "<=", ">", ">="]);
        format!(
            "{column} {operator} {} {order} {}",
            pick(random, &terms[2..6]),
            pick(random, &terms)
        )
    };
    let (mut rules, mut cases) = (String::new(), String::new());
    for label in 0..12 {
        let [one, two, three] = [(); 3].map(|()| comparison(&mut random));
        let condition =
            format!("({one} || {two}) && !({three}) && row.id % 4 >= {}", 3 - label / 3);
        let sql = condition
            .replace("row.", "")
            .replace("||", "OR")
            .replace("&&", "AND")
            .replace('!', "NOT ");
        rules += &format!(
            "[[transforms]]\ntype = 'rule'\nlabel = '{label}'\nwhen = '{}'\n",
            condition.replace("row.", "new.")
        );
        cases += &format!("WHEN {sql} THEN '{label}' ");
    }
    configure(&shop, &format!("{rules}{JSONL}"));
    shop.catch_up();
    let reads = shop.project.changes().into_iter().filter(|it| it["op"] == "read");
    let mut ours: Vec<_> = reads
        .map(|it| format!("{} {}", it["key"]["id"], it["label"].as_str().unwrap_or("-")))
        .collect();
    let mut theirs = shop
        .session
        .texts(&format!("SELECT concat(id, ' ', CASE {cases} ELSE '-' END) FROM t"))
        .await;
    ours.sort();
    theirs.sort();
    assert_eq!(ours, theirs);
    assert!((10..250).contains(&ours.iter().filter(|it| it.ends_with('-')).count()));
}
