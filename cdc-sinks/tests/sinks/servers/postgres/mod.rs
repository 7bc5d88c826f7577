//! The Postgres sink, from both sources.

mod crashes;
mod tables;
mod values;

use cdc_sinks::PostgresSink;
use cdc_testkit::{Mirror, Postgres, Server, Session};

/// A source, and a database of the shared Postgres that its pipeline writes to.
struct Pair {
    source: Mirror,
    target: Session,
    url: String,
}

impl Pair {
    async fn of(server: &impl Server, name: &str, setup: &str) -> Self {
        let source = Mirror::of(server, &format!("to_pg_{name}"), setup).await;
        let copy = format!("{}_copy", source.name);
        let mut target = Postgres::shared().database(&copy).await;
        let settings = format!(
            "SET search_path = {}; SET TimeZone = UTC; SET IntervalStyle = iso_8601",
            source.name
        );
        target.execute(&settings).await;
        let pair = Self { source, target, url: Postgres::shared().url_of(&copy) };
        pair.configure("");
        pair
    }

    fn configure(&self, rest: &str) {
        self.source.configure_for(&self.url, rest);
        let folder = &self.source.project.folder;
        folder.write("cdc.toml", folder.read("cdc.toml").replace("'clickhouse'", "'postgres'"));
    }

    /// Runs statements in the target, once that has the source's schema.
    async fn make(&mut self, sql: &str) {
        self.target
            .execute(&format!("CREATE SCHEMA IF NOT EXISTS {}; {sql}", self.source.name))
            .await;
    }

    /// Catches up, and asserts that both servers answer alike. Returns the log.
    async fn agree_on(&mut self, sql: &str) -> String {
        let log = self.source.catch_up();
        let (wanted, found) = (self.source.session.rows(sql).await, self.target.rows(sql).await);
        assert_eq!(wanted.len(), found.len(), "{sql}\n{log}");
        for (wanted, found) in wanted.iter().flatten().zip(found.iter().flatten()) {
            let [wanted, found] = [wanted, found].map(|it| it.as_deref().map(cdc_testkit::text));
            assert_eq!(wanted, found, "{sql:.200}\n{log}");
        }
        log
    }

    async fn types_of(&mut self, table: &str) -> String {
        let sql = format!(
            "SELECT attname || ' ' || format_type(atttypid, atttypmod) FROM pg_attribute \
             WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"
        );
        self.target.texts(&sql).await.join(", ")
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn it_conforms_as_a_mirror() {
    Postgres::shared().database("to_pg_conforms").await;
    let sink = || PostgresSink::new(&Postgres::shared().url_of("to_pg_conforms"));
    cdc_conformance::mirror("steps", sink).await.unwrap();
    cdc_conformance::mirror_history("history", 1, sink).await.unwrap();
}
