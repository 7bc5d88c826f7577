//! How fast each reader drains a backlog.

use std::{
    fmt,
    fs::{self, File},
    io::BufReader,
};

use cdc_testkit::{ClickHouse, Process};

use crate::{
    Setup,
    debezium::Debezium,
    measure::{self, Usage},
    ours::Ours,
    subject::Subject,
};

const TRANSACTIONS: usize = 10_000;
pub(crate) const CHANGES: usize = 100 * TRANSACTIONS;

#[derive(Clone, Copy)]
pub(crate) enum Shape {
    RowPerStatement,
    ThreeStatements,
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RowPerStatement => "one statement for each row",
            Self::ThreeStatements => "three statements in each transaction",
        })
    }
}

pub(crate) async fn write<S: Subject>(setup: &Setup<S>, shape: Shape) {
    write_some(setup, shape, TRANSACTIONS).await;
}

pub(crate) async fn write_some<S: Subject>(setup: &Setup<S>, shape: Shape, transactions: usize) {
    let mut session = setup.session().await;
    for first in (0..transactions).map(|transaction| 60 * transaction) {
        session.execute(&transaction::<S>(first, shape)).await;
    }
    setup.server.settle().await;
}

pub(crate) async fn assert_mirrored(setup: &Setup<impl Subject>, clickhouse: &ClickHouse) {
    let totals = "SELECT concat(count(*), ' ', sum(k)) FROM bench.orders";
    let expected = setup.session().await.texts(totals).await;
    assert_eq!(clickhouse.lines(&format!("{totals} FINAL")).await, expected);
}

pub(crate) async fn compare<S: Subject>(
    setup: &Setup<S>,
    debezium: &Debezium<'_, S>,
    shape: Shape,
    rounds: usize,
) {
    setup.session().await.execute("TRUNCATE orders").await;
    debezium.move_to_head().await;
    let (mark, ours) = (setup.server.mark().await, Ours::at_head(setup));
    write(setup, shape).await;

    let scratch = setup.scratch();
    let output = scratch.join("output");
    let checked = |usage: Usage| {
        assert_eq!(measure::count_lines(BufReader::new(File::open(&output).unwrap())), CHANGES);
        fs::remove_file(&output).unwrap();
        usage
    };
    let mut runs = vec![Vec::new(); 4 + S::LIMITS.len()];
    for _ in 0..rounds {
        let usage = measure::until_exit(Process::spawn(
            &mut debezium.command(&output, "orders", CHANGES, 5),
        ));
        runs[0].push(Usage { seconds: debezium.seconds(), ..usage });
        fs::remove_file(&output).unwrap();
        runs[1].push(checked(measure::until_exit(Process::spawn(
            ours.command(Some(&output)).arg("--until-caught-up"),
        ))));
        let clickhouse = ClickHouse::start_in(setup.scratch());
        runs[2].push(measure::until_exit(Process::spawn(
            ours.mirror(&clickhouse).arg("--until-caught-up"),
        )));
        assert_mirrored(setup, &clickhouse).await;
        drop(clickhouse);
        runs[3].push(Usage { seconds: ours.null_sink_seconds(CHANGES).await, ..Usage::default() });
        for (own, usage) in
            runs[4..].iter_mut().zip(setup.server.limits(&mark, setup.tls, scratch.path()))
        {
            own.push(usage);
        }
    }
    println!("\nBacklog of {CHANGES} changes, {shape}\n");
    measure::report(
        CHANGES,
        &["`cdc run`, to ClickHouse", "The library, to a null sink"],
        S::LIMITS,
        runs,
    );
}

/// 60 inserts, 30 updates and 10 deletes.
fn transaction<S: Subject>(first: usize, shape: Shape) -> String {
    let statements = |offsets: std::ops::Range<usize>, write: &dyn Fn(&[usize]) -> String| {
        let ids: Vec<_> = offsets.map(|offset| first + offset).collect();
        let size = if let Shape::RowPerStatement = shape { 1 } else { ids.len() };
        ids.chunks(size).map(write).collect::<String>()
    };
    let among = |ids: &[usize]| format!("WHERE id BETWEEN {} AND {};", ids[0], ids[ids.len() - 1]);
    let inserts = statements(0..60, &|ids| {
        let rows: Vec<_> =
            ids.iter().map(|id| format!("({})", S::ROW.replace("$n", &id.to_string()))).collect();
        format!("INSERT INTO orders VALUES {};", rows.join(","))
    });
    let updates = statements(0..30, &|ids| {
        format!(
            "UPDATE orders SET k = k + 1, amount = amount + 1.25, ts = {} {}",
            S::NOW,
            among(ids)
        )
    });
    let deletes = statements(50..60, &|ids| format!("DELETE FROM orders {}", among(ids)));
    format!("BEGIN; {inserts} {updates} {deletes} COMMIT")
}
