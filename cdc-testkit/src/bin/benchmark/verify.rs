//! How fast a mirror is compared with its source, and whether planted rows are found meanwhile.

use std::{collections::BTreeSet, process::Command, time::Duration};

use cdc_testkit::{ClickHouse, OpenSearch, Process};
use serde_json::{Value, json};

use crate::{
    Setup,
    measure::{self, Usage},
    ours::Ours,
    subject::{Subject, filling},
};

const ROWS: usize = 1_000_000;
/// Three rows are spoilt after each multiple of it.
const STEP: usize = 10_000;

fn command<S: Subject>(setup: &Setup<S>, ours: &Ours<'_, S>, arguments: &[&str]) -> Command {
    let mut command = Command::new(&setup.cdc);
    command.args(["--log", "error"]).args(arguments).arg(ours.config());
    command
}

/// `plant` deletes each multiple, alters the row after it, and adds one past the table's end.
async fn report<S: Subject>(
    setup: &Setup<S>,
    (name, sink): (&str, String),
    rounds: usize,
    plant: impl AsyncFnOnce(),
) {
    let ours = Ours::unstarted(setup);
    measure::until_exit(Process::spawn(&mut ours.first_run("tables = ['bench.orders']", &sink)));
    let _pipeline = Process::spawn(&mut command(setup, &ours, &["run"]));
    let mut session = setup.session().await;
    let writer = tokio::spawn(async move {
        loop {
            let first = 1000 * fastrand::usize(..ROWS / 1000) + fastrand::usize(10..900);
            session
                .execute(&format!(
                    "UPDATE orders SET k = k + 1 WHERE id BETWEEN {first} AND {first} + 9"
                ))
                .await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    });
    let scratch = setup.scratch();
    let verify = |arguments: &[&str]| {
        scratch.write("found", "");
        let mut command = command(setup, &ours, arguments);
        let usage =
            measure::until_exit(Process::spawn(command.arg("--json").stdout(scratch.log("found"))));
        (
            usage,
            scratch.read("found").lines().map(|line| line.parse().unwrap()).collect::<Vec<Value>>(),
        )
    };
    let (mut runs, mut in_flux) = (Vec::<Usage>::new(), 0);
    for _ in 0..rounds {
        let (usage, lines) = verify(&["verify"]);
        let count = |name: &str| lines[0][name].as_u64().unwrap() as usize;
        assert_eq!(count("rows") + count("rows_in_flux"), ROWS);
        in_flux = in_flux.max(count("rows_in_flux"));
        runs.push(usage);
    }

    plant().await;
    let (repair, lines) = verify(&["verify", "--repair"]);
    writer.abort();
    let brief = |line: &Value| {
        let id = line["row"].as_str()?.rsplit('=').next()?.parse().unwrap();
        Some((line["kind"].as_str()?.to_string(), id))
    };
    let each =
        |id| [("missing".into(), id), ("different".into(), id + 1), ("extra".into(), ROWS + id)];
    let planted: BTreeSet<(String, usize)> = (0..ROWS).step_by(STEP).flat_map(each).collect();
    assert_eq!(
        (lines.iter().filter_map(brief).collect::<BTreeSet<_>>(), lines.len()),
        (planted.clone(), planted.len() + 2)
    );

    runs.sort_by(|left, right| left.seconds.total_cmp(&right.seconds));
    let (rate, costs) = measure::columns(ROWS, &runs);
    println!(
        "| {name} | {rate} | {costs} | {in_flux} | {} | {:.1} |",
        planted.len(),
        repair.seconds
    );
}

pub(crate) async fn compare<S: Subject>(setup: &Setup<S>, rounds: usize) {
    let mut session = setup.session().await;
    session.execute("TRUNCATE orders").await;
    session.execute(&filling::<S>("orders", 0..ROWS / 10_000)).await;
    setup.server.settle().await;
    println!(
        "\nVerification of {ROWS} rows, under writes\n\n\
         | Mirror | Rows/s (slowest to fastest) | CPU s | Peak MB | In flux | Planted and found | Seconds to repair |\n\
         |---|---|---|---|---|---|---|"
    );
    let clickhouse = ClickHouse::start_in(setup.scratch());
    let sink = format!("type = 'clickhouse'\nurl = '{}'", clickhouse.url());
    report(setup, ("ClickHouse", sink), rounds, async || {
        let copy = |changes: &str, offset| {
            format!("INSERT INTO bench.orders SELECT * REPLACE ({changes}) FROM (SELECT * FROM bench.orders FINAL WHERE id % {STEP} = {offset} AND id < {ROWS})")
        };
        clickhouse.lines(&copy(&format!("id + {ROWS} AS id"), 0)).await;
        clickhouse.lines(&copy("_version + 1 AS _version, 1 AS is_deleted", 0)).await;
        clickhouse.lines(&copy("_version + 2 AS _version, -1 AS k", 1)).await;
    })
    .await;
    drop(clickhouse);

    let search = OpenSearch::start_tuned_in(setup.scratch());
    let sink = format!("type = 'elasticsearch'\nurl = '{}'", search.url());
    report(setup, ("OpenSearch", sink), rounds, async || {
        for id in (0..ROWS).step_by(STEP) {
            search.ask(&format!("DELETE /bench.orders/_doc/{id}"), Value::Null).await;
            search
                .ask(&format!("POST /bench.orders/_update/{}", id + 1), json!({"doc": {"k": -1}}))
                .await;
            search.ask(&format!("PUT /bench.orders/_doc/{}", ROWS + id), json!({"k": 0})).await;
        }
    })
    .await;
}
