//! Beside a running pipeline, while writes go on.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use cdc_testkit::{
    ClickHouse, JSONL, Mirror, MySql, OpenSearch, Process, Server, Session, Version,
    from_each_source,
    mix::{Mix, OVERRIDES},
    users, views,
};
use fastrand::Rng;
use serde_json::{Value, json};

use super::{Round, configure_both, tamper, verify};

/// Commits transactions for as long as `work` takes.
async fn beside_writes<T>(
    source: &Mirror,
    mut transaction: impl FnMut(&mut Rng) -> String,
    work: impl Future<Output = T>,
) -> T {
    let (mut session, mut random) = (Session::to(&source.source_url).await, Rng::with_seed(11));
    session.execute(source.either("DO 0", &format!("SET search_path = {}", source.name))).await;
    let is_done = Cell::new(false);
    let writes = async {
        while !is_done.get() {
            let started = Instant::now();
            session.execute(&transaction(&mut random)).await;
            // The cores are shared with the verification.
            tokio::time::sleep(started.elapsed().max(Duration::from_millis(5))).await;
        }
    };
    let work = async {
        let outcome = work.await;
        is_done.set(true);
        outcome
    };
    tokio::join!(work, writes).0
}

/// Its ids are the even numbers below twice `thousands` thousand.
async fn filled(server: &impl Server, name: &str, thousands: u32) -> Mirror {
    let setup = format!(
        "{}; CREATE TABLE t (id int PRIMARY KEY, n int, s varchar(20));
         INSERT INTO t SELECT 2 * (a.n * 1000 + b.n), b.n, concat('row ', a.n)
         FROM bag a CROSS JOIN bag b WHERE a.n < {thousands} ORDER BY 1; DROP TABLE bag",
        users::numbers().replace("numbers", "bag")
    );
    Mirror::of(server, name, &setup).await
}

/// It touches no id below 10 in any hundred. Some rows come and go all the time.
fn churn(thousands: u32) -> impl FnMut(&mut Rng) -> String {
    move |random| {
        let [id, other] =
            [(); 2].map(|()| 100 * random.u32(..20 * thousands) + random.u32(10..100));
        let (hot, n) = (random.u32(10..14), random.u32(..1000));
        format!(
            "BEGIN; UPDATE t SET n = n + 1 WHERE id IN ({id}, 20); DELETE FROM t WHERE id IN ({other}, {hot}); {}; COMMIT",
            match random.u8(..3) {
                0 => format!("INSERT INTO t VALUES ({hot}, {n}, 'hot')"),
                1 => format!("INSERT INTO t VALUES ({other}, {n}, NULL)"),
                _ => format!("UPDATE t SET id = {other} WHERE id = {id}"),
            }
        )
    }
}

async fn running(source: &Mirror) -> Process {
    source.catch_up();
    let pipeline = source.spawn();
    source.project.logs("following the log").await;
    pipeline
}

/// Spoils three rows after each multiple of `step`, and returns what is then to be listed.
async fn plant_in_clickhouse(source: &Mirror, ids: u32, step: u32) -> Vec<String> {
    let rows = |columns: &str, offset| {
        format!("INSERT INTO $db.t SELECT {columns} FROM $db.t FINAL WHERE id % {step} = {offset}")
    };
    source
        .query(&format!(
            "ALTER TABLE $db.t DELETE WHERE id % {step} = 0 SETTINGS mutations_sync = 2"
        ))
        .await;
    source.query(&rows("id + 1, n, s, 1, 0", 2)).await;
    source.query(&rows("id, n, NULL, _version + 1000000, 0", 4)).await;
    let each = |id| {
        [
            format!("missing 1 t id={id}"),
            format!("extra 1 t id={}", id + 3),
            format!("different 1 t id={} s", id + 4),
        ]
    };
    (0..ids).step_by(step as usize).flat_map(each).collect()
}

async fn planted_rows_are_found_and_just_those_are_mended(server: &impl Server) {
    let mut source = filled(server, "planted", 10).await;
    // The verification must not take the owner's replica id.
    configure_both(
        &source,
        &format!("tables = ['$db.t']\n{}", source.either("server_id = 411", "")),
        JSONL,
    );
    let _pipeline = running(&source).await;
    let mut planted = plant_in_clickhouse(&source, 20_000, 100).await;
    for id in (0..20_000).step_by(2000) {
        tamper(&source, &format!("DELETE /$t/_doc/{}", id + 6), Value::Null).await;
        tamper(&source, &format!("PUT /$t/_doc/x{id}?routing=r"), json!({"id": id})).await;
        tamper(&source, &format!("POST /$t/_update/{}", id + 8), json!({"doc": {"n": -1}})).await;
        planted.extend([
            format!("missing 2 t id={}", id + 6),
            format!("extra 2 t _id=x{id}"),
            format!("different 2 t id={} n", id + 8),
        ]);
    }
    let earlier = source.project.changes().len();

    let rounds = beside_writes(&source, churn(10), async {
        verify(&source, &[]).await[0].assert_lists(&planted);
        verify(&source, &["--repair"]).await
    });
    let [found, left] = <[Round; 2]>::try_from(rounds.await).unwrap();
    found.assert_lists(&planted);
    left.assert_clean();
    assert!(left.count("rows") > 18_000 && left.count("rows_in_flux") > 0, "{left:?}");
    source.converges(ClickHouse::shared()).await;
    cdc_testkit::search::converges(&mut source, async |it| {
        cdc_testkit::search::difference(it, OpenSearch::shared()).await
    })
    .await;
    let later = source.project.changes().split_off(earlier);
    assert_eq!(later.iter().filter(|it| it["op"] == "read").count(), 2 * 200 + 2 * 10);
    assert!(!source.project.folder.read("log").contains("retrying"));
}
from_each_source!(planted_rows_are_found_and_just_those_are_mended);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "`cargo test-all` runs it"]
async fn so_they_are_among_a_million() {
    let source = filled(MySql::shared(), "million", 1000).await;
    let _pipeline = running(&source).await;
    let planted = plant_in_clickhouse(&source, 2_000_000, 10_000).await;
    let rounds = beside_writes(&source, churn(1000), verify(&source, &["--repair"])).await;
    rounds[0].assert_lists(&planted);
    rounds[1].assert_clean();
    assert!(rounds[1].count("rows") > 990_000, "{:?}", rounds[1]);
}

/// Its few rows change all the time, in part and in their places, and one table has no key.
async fn busy_rows_raise_no_alarm(server: &impl Server, name: &str) {
    let mut source = Mirror::of(server, name, "SELECT 1").await;
    source.configure(OVERRIDES);
    let mut mix = Mix::create(&mut source, 11).await;
    let _pipeline = running(&source).await;
    let mut in_flux = 0;
    for _ in 0..2 {
        let mut command = source.project.command("verify");
        let mut verifier =
            Process::spawn(command.arg("--json").stdout(source.project.folder.log("found")));
        while verifier.exited().is_none() {
            mix.write(&mut source, 1).await;
            tokio::time::sleep(Duration::from_millis(40)).await;
        }
        let found = source.project.folder.read("found");
        assert!(verifier.wait().await.success(), "{found}");
        in_flux += found.lines().last().unwrap().parse::<Value>().unwrap()["rows_in_flux"]
            .as_u64()
            .unwrap();
    }
    assert!(in_flux > 0);
    let quiet = verify(&source, &[]).await.remove(0);
    let counts = ["a", "b", "placed", "bag"].map(|table| format!("(SELECT count(*) FROM {table})"));
    quiet.assert_clean();
    assert_eq!(
        quiet.count("rows").to_string(),
        source.session.text(&format!("SELECT {}", counts.join(" + "))).await
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn busy_rows_raise_no_alarm_on_postgres() {
    busy_rows_raise_no_alarm(cdc_testkit::Postgres::shared(), "flux").await;
}

async fn busy_rows_raise_no_alarm_on_mysql_and_mariadb(version: Version) {
    busy_rows_raise_no_alarm(MySql::shared_of(version), &format!("flux_{version:?}")).await;
}
cdc_testkit::on_each_version!(busy_rows_raise_no_alarm_on_mysql_and_mariadb: V5_7, V8_4, MariaDb);

async fn rows_are_compared_as_views_and_transforms_leave_them(server: &impl Server) {
    let more = "INSERT INTO users VALUES (101, 'di', 0), (102, 'ed', 0), (103, 'flo', 0);
        CREATE TABLE logins (email varchar(20) PRIMARY KEY, secret text, last_seen int);
        INSERT INTO logins VALUES ('a@x', 's', 1), ('b@x', 's', 2), ('c@x', 's', 3), ('old@x', 's', 0)";
    let mut source = Mirror::of(server, "through", &format!("{}; {more}", users::TABLES)).await;
    source.each(&[source.either("DO 0", "ALTER TABLE logins REPLICA IDENTITY FULL")]).await;
    let transforms = "[[transforms]]\ntype = 'filter_rows'\ntables = '$db.logins'\nwhere = 'row.last_seen > 0'
        [[transforms]]\ntype = 'drop_columns'\ncolumns = 'secret'
        [[transforms]]\ntype = 'mask_columns'\ncolumns = 'email'\nmask = 'hash'\nsecret = 'pepper and salt and more'
        [[transforms]]\ntype = 'camel_case'
        [[transforms]]\ntype = 'rename_tables'\ntables = '$db.logins'\nto = '{database}.visits'\n";
    configure_both(
        &source,
        "tables = ['$db.logins']",
        &format!("{transforms}{}", views::view("'id'", users::SQL)),
    );
    let _pipeline = running(&source).await;
    let hashes = source.query("SELECT email FROM $db.visits ORDER BY lastSeen").await;
    for sql in [
        "INSERT INTO $db.visits SELECT email, 9, _version + 2, 0 FROM $db.visits WHERE lastSeen = 1",
        "INSERT INTO $db.visits VALUES ('old@x', 0, 1, 0)",
        "ALTER TABLE $db.v DELETE WHERE id = 101 SETTINGS mutations_sync = 2",
    ] {
        source.query(sql).await;
    }
    tamper(&source, &format!("DELETE /$visits/_doc/{}", hashes[1]), Value::Null).await;
    tamper(&source, "POST /$v/_update/102", json!({"doc": {"role": ["admin"]}})).await;
    tamper(&source, "PUT /$v/_doc/999", json!({})).await;

    let writes = |random: &mut Rng| users::transaction(random, 40);
    let rounds = beside_writes(&source, writes, verify(&source, &["--repair"])).await;
    rounds[0].assert_lists([
        format!("different 1 visits email={:?} lastSeen", hashes[0]),
        format!("missing 2 visits email={:?}", hashes[1]),
        "extra 1 visits email=old@x".into(),
        "missing 1 v id=101".into(),
        "different 2 v id=102 role".into(),
        "extra 2 v _id=999".into(),
    ]);
    rounds[1].assert_clean();
    assert_eq!(
        source
            .query("SELECT email FROM $db.visits FINAL WHERE lastSeen < 9 ORDER BY lastSeen")
            .await,
        hashes
    );
    assert!(!source.project.folder.read("log").contains("snapshot"));
}
from_each_source!(rows_are_compared_as_views_and_transforms_leave_them);
