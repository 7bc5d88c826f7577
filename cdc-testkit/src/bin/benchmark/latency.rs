//! The time from a statement's start to its change's arrival through a pipe, or in the answer
//! to a query of ClickHouse, under a steady load.

use std::{
    io::BufRead,
    path::Path,
    process::{Command, Stdio},
    sync::mpsc,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use cdc_testkit::{ClickHouse, Process};

use crate::{Setup, debezium::Debezium, measure, ours::Ours, subject::Subject};

const COMMITS_PER_SECOND: usize = 200;
/// Long enough for the JVM to compile its hot paths.
pub(crate) const WARM_UP: usize = 20 * COMMITS_PER_SECOND;
pub(crate) const MEASURED: usize = 10 * COMMITS_PER_SECOND;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) fn heading(destination: &str) {
    println!(
        "\nCommit to {destination}, at {COMMITS_PER_SECOND} commits/s\n\n| Reader | p50 ms | p99 ms \
         | Cores |\n|---|---|---|---|"
    );
}

/// The milliseconds since the row in a message of Debezium's was written.
pub(crate) fn age(message: &str) -> Option<f64> {
    let now = unix_micros();
    Some((now - message.parse::<serde_json::Value>().unwrap()["after"]["ts"].as_f64()?) / 1e3)
}

pub(crate) async fn compare<S: Subject>(setup: &Setup<S>, debezium: &Debezium<'_, S>) {
    heading("delivery");
    debezium.move_to_head().await;
    let command = debezium.command(Path::new("/dev/stdout"), "unindexed", i32::MAX as usize, 1);
    let (delays, cores) = observe(setup, command).await;
    report("Debezium", delays, cores);
    let ours = Ours::at_head(setup);
    let (delays, cores) = observe(setup, ours.command(None)).await;
    report("`cdc run`", delays, cores);
    observe_mirror(setup).await;
}

/// Each commit's milliseconds, and the cores that the reader used.
pub(crate) async fn observe<S: Subject>(setup: &Setup<S>, mut command: Command) -> (Vec<f64>, f64) {
    let mut process = Process::spawn(command.stdout(Stdio::piped()));
    let (output, (arrivals, delays)) = (process.stdout(), mpsc::channel());
    std::thread::spawn(move || {
        for delay in output.lines().map_while(Result::ok).filter_map(|line| age(&line)) {
            let _ = arrivals.send(delay);
        }
    });

    let cores = load(setup, &process, "unindexed").await;
    (delays.iter().skip(WARM_UP).take(MEASURED).collect(), cores)
}

async fn observe_mirror<S: Subject>(setup: &Setup<S>) {
    setup.session().await.execute("TRUNCATE orders").await;
    let (ours, clickhouse) = (Ours::at_head(setup), ClickHouse::start_in(setup.scratch()));
    let process = Process::spawn(&mut ours.mirror(&clickhouse));
    let poll = async {
        clickhouse.until("SELECT 1 FROM bench.orders").await;
        let mut delays = Vec::new();
        while delays.len() < MEASURED {
            let first = WARM_UP + delays.len();
            let sql = format!(
                "SELECT toUnixTimestamp64Micro(ts) FROM bench.orders FINAL WHERE id >= {first}"
            );
            let (written, now) = (clickhouse.lines(&sql).await, unix_micros());
            delays.extend(written.iter().map(|at| (now - at.parse::<f64>().unwrap()) / 1e3));
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        delays
    };
    let (cores, delays) = tokio::join!(load(setup, &process, "orders"), poll);
    report("`cdc run`, to a query of ClickHouse", delays, cores);
}

pub(crate) fn unix_micros() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros() as f64
}

/// Makes the commits, and returns the cores that the reader used.
pub(crate) async fn load<S: Subject>(setup: &Setup<S>, process: &Process, table: &str) -> f64 {
    let mut session = setup.session().await;
    let mut ticks = tokio::time::interval(Duration::from_secs(1) / COMMITS_PER_SECOND as u32);
    let mut start = (Instant::now(), 0.0);
    for commit in 0..WARM_UP + MEASURED {
        if commit == WARM_UP {
            start = (Instant::now(), measure::cpu_seconds(process));
        }
        ticks.tick().await;
        session
            .execute(&format!(
                "INSERT INTO bench.{table} VALUES ({})",
                S::ROW.replace("$n", &commit.to_string())
            ))
            .await;
    }
    (measure::cpu_seconds(process) - start.1) / start.0.elapsed().as_secs_f64()
}

pub(crate) fn report(name: &str, mut delays: Vec<f64>, cores: f64) {
    assert_eq!(delays.len(), MEASURED);
    delays.sort_by(f64::total_cmp);
    println!(
        "| {name} | {:.2} | {:.2} | {cores:.3} |",
        delays[MEASURED / 2],
        delays[MEASURED * 99 / 100]
    );
}
