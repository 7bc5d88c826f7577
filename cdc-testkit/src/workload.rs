use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use fastrand::Rng;
use tokio::task::JoinSet;

use crate::{Dialect, Proxy, Server, Session, Tables, eventually};

/// Each table's name, definition and row as JSON. The ledger shows any transaction that is lost.
const TABLES: [(&str, &str, &str); 3] = [
    (
        "accounts",
        "id int PRIMARY KEY, balance decimal(12,2), note text",
        "'id', id, 'balance', CONCAT(balance, ''), 'note', note",
    ),
    (
        "tags",
        "account int, tag varchar(20), hits int, PRIMARY KEY (tag, account)",
        "'account', account, 'tag', tag, 'hits', hits",
    ),
    ("ledger", "writer int, entry int", "'writer', writer, 'entry', entry"),
];
const WRITERS: u64 = 3;

/// Concurrent seeded writers that insert, update, change keys, delete and roll back. They carry on
/// through conflicts and restarts of the server.
pub struct Workload {
    /// How many ledger entries the occasional large transaction has.
    pub burst: usize,
    dialect: Dialect,
    url: String,
    database: String,
    progress: Arc<Progress>,
    writers: JoinSet<()>,
}

#[derive(Default)]
struct Progress {
    commits: AtomicU64,
    stop: AtomicBool,
}

impl Workload {
    /// Creates the database and its empty tables.
    pub async fn create<S: Server>(server: &S, database: &str) -> Self {
        let mut session = server.database(database).await;
        for (name, columns, _) in TABLES {
            session.execute(&format!("CREATE TABLE {name} ({columns})")).await;
            if S::DIALECT == Dialect::Postgres {
                // Whole old rows, so that a gap shows at the next change of the row.
                session.execute(&format!("ALTER TABLE {name} REPLICA IDENTITY FULL")).await;
            }
        }
        Self {
            burst: 1500,
            dialect: S::DIALECT,
            url: server.url_of(database),
            database: database.into(),
            progress: Arc::default(),
            writers: JoinSet::new(),
        }
    }

    /// Makes the writers, and the final reading, connect through a proxy.
    pub fn route_through(&mut self, proxy: &Proxy) {
        self.url = proxy.url_for(&self.url);
    }

    /// Starts the writers.
    pub fn start(&mut self, seed: u64) {
        for writer in 0..WRITERS {
            self.writers.spawn(write(
                self.dialect,
                self.url.clone(),
                writer,
                self.burst,
                Rng::with_seed(seed * WRITERS + writer),
                self.progress.clone(),
            ));
        }
    }

    /// Waits for so many more commits.
    pub async fn commits(&self, count: u64) {
        let target = self.progress.commits.load(SeqCst) + count;
        eventually("the writers commit", async || self.progress.commits.load(SeqCst) >= target)
            .await;
    }

    /// Stops the writers, and returns what the server's tables hold.
    pub async fn finish(self) -> Tables {
        self.progress.stop.store(true, SeqCst);
        self.writers.join_all().await;
        let (mut session, mut tables) = (Session::open(&self.url).await.unwrap(), Tables::new());
        let object =
            if self.dialect == Dialect::MySql { "JSON_OBJECT" } else { "json_build_object" };
        for (name, _, fields) in TABLES {
            let rows = session.texts(&format!("SELECT {object}({fields}) FROM {name}")).await;
            let mut rows: Vec<_> = rows
                .iter()
                .map(|row| row.parse::<serde_json::Value>().unwrap().to_string())
                .collect();
            rows.sort();
            tables.insert(format!("{}.{name}", self.database), rows);
        }
        tables
    }
}

async fn write(
    dialect: Dialect,
    url: String,
    writer: u64,
    burst: usize,
    mut random: Rng,
    progress: Arc<Progress>,
) {
    let mut session = None;
    while !progress.stop.load(SeqCst) {
        // Leaves the processor to whatever is under test.
        tokio::time::sleep(Duration::from_millis(20)).await;
        let Some(open) = &mut session else {
            session = Session::open(&url).await.ok();
            continue;
        };
        let (sql, commits) = transaction(dialect, writer, burst, &mut random);
        match open.try_execute(sql).await {
            Ok(()) => drop(progress.commits.fetch_add(commits.into(), SeqCst)),
            Err(_) => session = None,
        }
    }
}

fn transaction(dialect: Dialect, writer: u64, burst: usize, random: &mut Rng) -> (String, bool) {
    let (or_keep, or_count) = match dialect {
        Dialect::MySql => ("ON DUPLICATE KEY UPDATE id = id", "ON DUPLICATE KEY UPDATE"),
        Dialect::Postgres => ("ON CONFLICT DO NOTHING", "ON CONFLICT (tag, account) DO UPDATE SET"),
    };
    let mut sql = String::from("BEGIN;");
    for _ in 0..random.usize(1..6) {
        let (id, other, amount) = (random.u32(..300), random.u32(..300), random.i32(-9999..9999));
        let tag = ["red", "grün", "青", "o''k"][random.usize(..4)];
        sql += &match random.u8(..10) {
            0..3 => format!(
                "INSERT INTO accounts VALUES ({id}, {amount} * 0.01, REPEAT('{tag}', {other})) {or_keep};"
            ),
            3 | 4 => format!(
                "UPDATE accounts SET balance = balance + {amount} * 0.01 WHERE id BETWEEN {id} AND {id} + 3;"
            ),
            5 => format!(
                "DELETE FROM accounts WHERE id = {other}; UPDATE accounts SET id = {other}, note = NULL WHERE id = {id};"
            ),
            6 => format!("DELETE FROM accounts WHERE id = {id};"),
            7 | 8 => format!(
                "INSERT INTO tags VALUES ({id} % 20, '{tag}', 1) {or_count} hits = tags.hits + 1;"
            ),
            _ => format!("DELETE FROM tags WHERE account = {id} % 20 AND hits > 3;"),
        };
    }
    // Now and then, one that spans several batches.
    let entries = if random.u8(..50) == 0 { burst } else { 1 };
    let entries: Vec<_> = (0..entries).map(|_| format!("({writer}, {})", random.u16(..))).collect();
    let commits = random.u8(..10) > 0;
    (
        format!(
            "{sql} INSERT INTO ledger VALUES {}; {}",
            entries.join(","),
            if commits { "COMMIT" } else { "ROLLBACK" }
        ),
        commits,
    )
}
