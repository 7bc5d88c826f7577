//! Sums each account's payments in SQLite, exactly once: `cargo run --bin projection -- POSTGRES_URL`
use cdc_core::{Op, Pipeline};
use rusqlite::{Connection, OptionalExtension};

const SETUP: &str = "PRAGMA locking_mode = EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS totals (account INTEGER PRIMARY KEY, cents INTEGER);
    CREATE TABLE IF NOT EXISTS checkpoint (id INTEGER PRIMARY KEY, text TEXT)";
const ADD: &str = "INSERT INTO totals VALUES (?1, ?2) ON CONFLICT DO UPDATE SET cents = cents + ?2";

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let source = cdc_postgres::PostgresSource::new(&std::env::args().nth(1).unwrap_or_default())?;
    let mut db = Connection::open("totals.db")?;
    db.execute_batch(SETUP)?;
    let stored = db.query_row("SELECT text FROM checkpoint", [], |row| row.get::<_, String>(0));
    let stored = stored.optional()?.map(|text| text.parse()).transpose()?;

    let pipeline = Pipeline::builder("totals").source(source.tables(["*.payments"]));
    let mut stream =
        pipeline.snapshot_mode(cdc_core::SnapshotMode::Never).transactions_after(stored, 64 << 20);
    while let Some(source) = stream.try_next().await? {
        let own = db.transaction()?;
        let inserts = source.changes().filter(|change| change.op() == Op::Insert);
        for row in inserts.filter_map(|change| change.after()) {
            own.execute(ADD, [row.try_get::<i64>("account")?, row.try_get("cents")?])?;
        }
        own.execute("REPLACE INTO checkpoint VALUES (1, ?1)", [source.checkpoint().to_string()])?;
        own.commit()?;
        stream.commit(&source);
        println!("at {}", source.checkpoint().summary());
    }
    Ok(stream.close().await?)
}
