//! Seeded DDL and writes, read live or late, against what the server had after each statement.

mod corners;
mod generator;
mod oracle;

use std::{collections::BTreeMap, sync::Arc};

use cdc_core::{Event, Row, SchemaChange, SchemaStep, TableSchema, Value};
use cdc_mysql::MySqlSource;
use cdc_testkit::{Capture, MySql, Server, Version, soon};
use fastrand::Rng;

use self::{
    generator::Generator,
    oracle::{Record, Tables, canonical},
};

/// It knows of columns only through the steps.
#[derive(Default)]
struct Mirror {
    tables: BTreeMap<String, Copy>,
    /// These two count the changes to tables that had rows.
    followed: usize,
    reloaded: usize,
    /// The source has started afresh, with definitions from the server.
    was_loaded: bool,
}

struct Copy {
    schema: Arc<TableSchema>,
    rows: Vec<Record>,
    needs_reload: bool,
}

fn record(row: Row<'_>) -> Record {
    row.iter().map(|(column, value)| (column.name().into(), canonical(column, value))).collect()
}

impl Mirror {
    fn alter(&mut self, change: &SchemaChange) {
        let old = change.before().map(|it| self.tables.remove(it.name()).expect("no such table"));
        let Some(schema) = change.after().cloned() else { return };
        let (mut rows, was_stale) =
            old.map_or_else(Default::default, |it| (it.rows, it.needs_reload));
        for row in &mut rows {
            change.steps().iter().for_each(|step| apply(step, &schema, row));
        }
        if !rows.is_empty() {
            *if change.has_unlogged_rows() { &mut self.reloaded } else { &mut self.followed } += 1;
        }
        let needs_reload = was_stale || change.has_unlogged_rows();
        let replaced =
            self.tables.insert(schema.name().into(), Copy { schema, rows, needs_reload });
        assert!(replaced.is_none(), "the table's name is in use");
    }

    fn apply(&mut self, event: Event<'_>) {
        match event {
            Event::Schema(_, change) => self.alter(change),
            Event::Truncate(meta) => {
                self.tables.get_mut(meta.schema().name()).unwrap().rows.clear()
            }
            Event::Change(change) => {
                let copy = self.tables.get_mut(change.meta().schema().name()).unwrap();
                if let Some(old) = change.before().map(record) {
                    let at = copy.rows.iter().position(|row| *row == old);
                    copy.rows
                        .remove(at.unwrap_or_else(|| panic!("no row {old:?} in {:?}", copy.rows)));
                }
                copy.rows.extend(change.after().map(record));
                copy.schema = change.meta().schema().clone();
            }
            _ => {}
        }
    }

    fn assert_equals(&mut self, expected: &Tables) {
        assert!(
            self.tables.keys().eq(expected.keys()),
            "{:?} for {:?}",
            self.tables.keys(),
            expected.keys()
        );
        for (copy, table) in self.tables.values_mut().zip(expected.values()) {
            table.assert_describes(&copy.schema, self.was_loaded);
            if std::mem::take(&mut copy.needs_reload) {
                copy.rows.clone_from(&table.rows);
            }
            copy.rows.sort();
            assert_eq!(copy.rows, table.rows, "{}", copy.schema.name());
        }
    }
}

fn apply(step: &SchemaStep, schema: &TableSchema, row: &mut Record) {
    let (name, value) = match step {
        SchemaStep::AddColumn(name) => {
            let column = schema.columns().iter().find(|column| column.name() == name).unwrap();
            (name, canonical(column, column.default_value().unwrap_or(Value::Null)))
        }
        SchemaStep::RenameColumn(from, to) => (to, row.remove(from).unwrap()),
        SchemaStep::DropColumn(name) => return drop(row.remove(name).unwrap()),
        _ => return,
    };
    assert!(row.insert(name.clone(), value).is_none(), "{step:?} takes a name that is in use");
}

/// Shows the statements when the test fails.
struct History(Vec<String>);

impl Drop for History {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("after:\n{}", self.0.join("\n"));
        }
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |number| number.parse().unwrap())
}

async fn follows_random_ddl(server: &MySql, version: Version, database: &str) {
    let mut observer = server.database(database).await;
    observer.execute("SET time_zone = '+00:00'; CREATE TABLE marker (step int)").await;
    let mut random = Rng::with_seed(setting("CDC_TEST_SEED", 1) * 8 + version as u64);
    let mut generator = Generator::new(server, version, database, random.fork()).await;
    let patterns = ["t?", "marker"].map(|table| format!("{database}.{table}"));
    let source = MySqlSource::new(server.url()).unwrap().tables(patterns);
    let mut capture = Capture::start(source.clone()).await;

    let (mut mirror, mut history) = (Mirror::default(), History(Vec::new()));
    let (mut tables, statements) = (Tables::new(), setting("CDC_TEST_STATEMENTS", 300));
    while (history.0.len() as u64) < statements {
        let live = if random.bool() { Some(capture.live().await) } else { None };
        let mut steps = std::collections::VecDeque::new();
        for _ in 0..random.u8(1..40) {
            let statement = generator.run_one(&tables).await;
            tables = oracle::read(&mut observer, version).await;
            observer.execute("INSERT INTO marker VALUES (1)").await;
            let mut captured = tables.clone();
            captured.retain(|name, _| name.starts_with('t'));
            steps.push_back((statement, captured));
        }

        let mut stream = if let Some(live) = live { live } else { capture.live().await };
        history.0.push(steps[0].0.clone());
        while !steps.is_empty() {
            let batch = soon(stream.try_next()).await.unwrap().unwrap();
            assert_eq!(
                stream.status().warnings().get("mysql_ddl_unreadable"),
                None,
                "{:#?}",
                steps.iter().map(|it| &it.0).collect::<Vec<_>>()
            );
            for event in batch.events() {
                match event {
                    Event::Change(change) if change.meta().schema().name() == "marker" => {
                        mirror.assert_equals(&steps.pop_front().unwrap().1);
                        history.0.extend(steps.front().map(|(statement, _)| statement.clone()));
                    }
                    other => mirror.apply(other),
                }
            }
            stream.commit(&batch);
        }
        stream.close().await.unwrap();
        // A run that has caught up compares the definitions that were followed with the server's.
        assert_eq!(capture.lines().await.iter().find(|line| line.starts_with("alter")), None);
        // Definitions that are read from the server must be as good a base as those that were parsed.
        if history.0.len() as u64 > statements / 2 && random.u8(..3) == 0 {
            (capture, mirror.was_loaded) = (Capture::start(source.clone()).await, true);
        }
    }
    let Mirror { followed, reloaded, .. } = mirror;
    println!(
        "{version:?}: {} statements, {followed} changes followed, {reloaded} reloaded",
        history.0.len()
    );
    assert!(followed > reloaded && reloaded > 0, "{followed} followed, {reloaded} reloaded");
}

async fn random_ddl(version: Version) {
    follows_random_ddl(MySql::shared_of(version), version, "mirrored").await;
}

crate::on_each_version!(random_ddl);

#[tokio::test]
async fn mariadb_with_everything_compressed_and_full_metadata() {
    let options = [
        "--binlog-row-metadata=FULL",
        "--log-bin-compress",
        "--log-bin-compress-min-len=10",
        "--binlog-alter-two-phase",
    ];
    follows_random_ddl(
        &MySql::start_of(Version::MariaDb, &options),
        Version::MariaDb,
        "compressed",
    )
    .await;
}

/// The generator of foreign keys has a database of its own, in the same pipeline.
#[tokio::test(flavor = "multi_thread")]
async fn the_mirrors_equal_the_server_after_kills_and_restores() {
    let (version, mut random) = (Version::V8_4, Rng::with_seed(setting("CDC_TEST_SEED", 1)));
    let server = MySql::shared_of(version);
    let (mut observer, mut keyed) =
        (server.database("both").await, server.database("both_keyed").await);
    let mut generator = Generator::new(server, version, "both", random.fork()).await;
    let mut keys =
        crate::cascades::generated::Generator::create(&mut keyed, version, random.fork()).await;
    let mut mirrors =
        cdc_testkit::AllMirrors::new("generated", server.url(), "'both.t?', 'both_keyed.t*'").await;
    let (mut history, mut tables) = (History(Vec::new()), Tables::new());
    while (history.0.len() as u64) < setting("CDC_TEST_STATEMENTS", 300) / 2 {
        for turn in 0..3 {
            mirrors.crash(&mut random).await;
            let is_undone = turn == 2 && random.bool();
            if is_undone {
                mirrors.back_up(&mut random).await;
            }
            for _ in 0..6 {
                history
                    .0
                    .extend([generator.run_one(&tables).await, keys.run_one(&mut keyed).await]);
                tables = oracle::read(&mut observer, version).await;
            }
            if is_undone {
                mirrors.restore(&mut random).await;
            }
        }
        mirrors.compare().unwrap_or_else(|problem| panic!("{problem}"));
    }
    let (rows, pauses) = mirrors.compared;
    println!("{} statements, {rows} rows compared, {pauses} pauses", history.0.len());
    assert!(rows > 0);
}
