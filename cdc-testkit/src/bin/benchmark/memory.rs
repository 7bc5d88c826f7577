//! The executable's peak memory in the cases that make other tools run out.

use std::{process::Command, time::Duration};

use cdc_testkit::{ClickHouse, Process};

use crate::{
    Setup,
    measure::{self, Usage},
    ours::Ours,
    subject::{Subject, filling},
};

const STALL: Duration = Duration::from_secs(10);

pub(crate) async fn report<S: Subject>(setup: &Setup<S>) {
    println!("\nMemory of `cdc run`\n\n| Case | Changes | Seconds | Peak MB |\n|---|---|---|---|");
    let mut session = setup.session().await;
    session.each(&["TRUNCATE orders", "TRUNCATE unindexed"]).await;
    setup.server.purge().await;

    let ours = Ours::at_head(setup);
    session.execute(&filling::<S>("unindexed", 0..100)).await;
    drain(&ours, "One transaction", 1_000_000, Duration::ZERO);

    session.execute("TRUNCATE unindexed").await;
    let ours = Ours::at_head(setup);
    session.execute(&filling::<S>("unindexed", 0..1000)).await;
    drain(&ours, "One transaction", 10_000_000, Duration::ZERO);
    drain(&ours, "The same, with the sink stalled for 10 s", 10_000_000, STALL);
    mirror(setup, &ours, 10_000_000).await;

    session.execute("TRUNCATE unindexed").await;
    setup.server.purge().await;
    let ours = Ours::at_head(setup);
    for _ in 0..20 {
        session
            .execute(
                "INSERT INTO documents SELECT REPEAT('x', 2000000) FROM numbers WHERE n < 100; \
                 DELETE FROM documents",
            )
            .await;
    }
    drain(&ours, "Rows of 2 MB, with the sink stalled for 10 s", 4000, STALL);
}

async fn mirror<S: Subject>(setup: &Setup<S>, ours: &Ours<'_, S>, changes: usize) {
    let clickhouse = ClickHouse::start_in(setup.scratch());
    let usage =
        measure::until_exit(Process::spawn(ours.mirror(&clickhouse).arg("--until-caught-up")));
    let count = clickhouse.lines("SELECT count() FROM bench.unindexed FINAL").await;
    assert_eq!(count, [changes.to_string()]);
    print_row("The same, to ClickHouse", changes, usage);
}

fn drain(ours: &Ours<'_, impl Subject>, case: &str, changes: usize, stall: Duration) {
    let usage = piped(ours.command(None).arg("--until-caught-up"), changes, stall);
    print_row(case, changes, usage);
}

pub(crate) fn print_row(case: &str, rows: usize, usage: Usage) {
    println!("| {case} | {rows} | {:.1} | {:.0} |", usage.seconds, usage.peak_megabytes);
}

/// Runs a command that must print so many lines, the first of which is read after `stall`.
pub(crate) fn piped(command: &mut Command, changes: usize, stall: Duration) -> Usage {
    let mut process = Process::spawn(command);
    let output = process.stdout();
    let reader = std::thread::spawn(move || {
        std::thread::sleep(stall);
        measure::count_lines(output)
    });
    let usage = measure::until_exit(process);
    assert_eq!(reader.join().unwrap(), changes);
    usage
}
