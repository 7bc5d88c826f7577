//! The time from a statement's start to its change's arrival through a pipe, under a steady load.

use std::{
    io::BufRead,
    path::Path,
    process::{Command, Stdio},
    sync::mpsc,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use cdc_testkit::Process;

use crate::{Setup, debezium::Debezium, measure, ours::Ours, subject::Subject};

const COMMITS_PER_SECOND: usize = 200;
/// Long enough for the JVM to compile its hot paths.
const WARM_UP: usize = 20 * COMMITS_PER_SECOND;
const MEASURED: usize = 10 * COMMITS_PER_SECOND;

pub(crate) async fn compare<S: Subject>(setup: &Setup<S>, debezium: &Debezium<'_, S>) {
    println!(
        "\nCommit to delivery, at {COMMITS_PER_SECOND} commits/s\n\n| Reader | p50 ms | p99 ms | \
         Cores |\n|---|---|---|---|"
    );
    debezium.move_to_head().await;
    observe(
        setup,
        "Debezium",
        debezium.command(Path::new("/dev/stdout"), "unindexed", i32::MAX as usize, 1),
    )
    .await;
    let ours = Ours::at_head(setup);
    observe(setup, "`cdc run`", ours.command(None)).await;
}

async fn observe<S: Subject>(setup: &Setup<S>, name: &str, mut command: Command) {
    let mut process = Process::spawn(command.stdout(Stdio::piped()));
    let (output, (arrivals, delays)) = (process.stdout(), mpsc::channel());
    std::thread::spawn(move || {
        for line in output.lines().map_while(Result::ok) {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros() as f64;
            let message: serde_json::Value = line.parse().unwrap();
            if let Some(written) = message["after"]["ts"].as_f64() {
                let _ = arrivals.send((now - written) / 1e3);
            }
        }
    });

    let mut session = setup.session().await;
    let mut ticks = tokio::time::interval(Duration::from_secs(1) / COMMITS_PER_SECOND as u32);
    let mut start = (Instant::now(), 0.0);
    for commit in 0..WARM_UP + MEASURED {
        if commit == WARM_UP {
            start = (Instant::now(), measure::cpu_seconds(&process));
        }
        ticks.tick().await;
        session
            .execute(&format!(
                "INSERT INTO bench.unindexed VALUES ({})",
                S::ROW.replace("$n", &commit.to_string())
            ))
            .await;
    }
    let cores = (measure::cpu_seconds(&process) - start.1) / start.0.elapsed().as_secs_f64();

    let mut delays: Vec<f64> = delays.iter().skip(WARM_UP).take(MEASURED).collect();
    assert_eq!(delays.len(), MEASURED);
    delays.sort_by(f64::total_cmp);
    println!(
        "| {name} | {:.2} | {:.2} | {cores:.3} |",
        delays[MEASURED / 2],
        delays[MEASURED * 99 / 100]
    );
}
