//! What a few rows in each of many tables cost ClickHouse, and how late they are.

use std::time::{Duration, Instant};

use cdc_testkit::{ClickHouse, Process, run};

use crate::{Setup, latency::unix_micros, measure, ours::Ours, subject::Subject, tables};

const TABLES: usize = 200;
const ROWS_PER_SECOND: u32 = 400;
const WARM_UP: Duration = Duration::from_secs(10);
/// It is a whole number of flushes of those tables.
const MEASURED: Duration = Duration::from_secs(21);

pub(crate) async fn report<S: Subject>(setup: &Setup<S>) {
    let mut session = setup.session().await;
    for table in 0..=TABLES {
        session.execute(&format!("DROP TABLE IF EXISTS small{table}")).await;
        session
            .execute(&format!("CREATE TABLE small{table} (id int PRIMARY KEY, at bigint)"))
            .await;
    }
    println!(
        "\n| {ROWS_PER_SECOND} rows a second | ClickHouse's CPU, s in 20 s | Longest lag of the first table, s |"
    );
    println!("|---|---|---|");
    let one = observe(setup, |_| 0, false).await.0;
    println!("| Into one table | {one:.2} | {:.2} |", observe(setup, |_| 0, true).await.1);
    let all = |row| row % TABLES;
    let many = observe(setup, all, false).await.0;
    println!("| Into {TABLES} | {many:.2} | {:.2} |", observe(setup, all, true).await.1);
    let half = |row: usize| if row.is_multiple_of(2) { 0 } else { 1 + row / 2 % TABLES };
    println!(
        "| Half into one, and half into {TABLES} | | {:.2} |",
        observe(setup, half, true).await.1
    );
}

/// The server's CPU seconds, and the lag if it is polled for, which costs the server too.
async fn observe<S: Subject>(
    setup: &Setup<S>,
    table_of: fn(usize) -> usize,
    polls: bool,
) -> (f64, f64) {
    let (ours, server) = (Ours::unstarted(setup), ClickHouse::start_in(setup.scratch()));
    let mut session = setup.session().await;
    for table in 0..=TABLES {
        session.execute(&format!("DELETE FROM small{table}")).await;
    }
    let sink = format!("type = 'clickhouse'\nurl = '{}'", server.url());
    run(&mut ours.first_run(tables::KEYS, &sink));
    let (_pipeline, started) = (Process::spawn(&mut ours.run(tables::KEYS, &sink)), Instant::now());
    let length = if polls { 2 * WARM_UP } else { WARM_UP + MEASURED };
    let write = async {
        let (mut ticks, mut cpu) =
            (tokio::time::interval(Duration::from_secs(1) / ROWS_PER_SECOND), None);
        for row in (0..).take_while(|_| started.elapsed() < length) {
            ticks.tick().await;
            let (table, now) = (table_of(row), unix_micros());
            session.execute(&format!("INSERT INTO small{table} VALUES ({row}, {now})")).await;
            if started.elapsed() > WARM_UP {
                cpu.get_or_insert_with(|| measure::cpu_seconds(server.process()));
            }
        }
        (measure::cpu_seconds(server.process()) - cpu.unwrap()) * 20.0 / MEASURED.as_secs_f64()
    };
    let poll = async {
        let mut longest = 0f64;
        while polls && started.elapsed() < length {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let newest: f64 =
                server.lines("SELECT max(at) FROM bench.small0").await[0].parse().unwrap_or(0.0);
            if started.elapsed() > WARM_UP && newest > 0.0 {
                longest = longest.max((unix_micros() - newest) / 1e6);
            }
        }
        longest
    };
    tokio::join!(write, poll)
}
