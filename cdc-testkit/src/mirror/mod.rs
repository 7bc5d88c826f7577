//! A source database with a pipeline, and oracles for what its sinks should hold.

#![allow(missing_docs, reason = "the names of most helpers say it")]

pub(crate) mod all;
mod clickhouse;
pub mod mix;
pub mod queues;
pub mod search;
pub mod shop;
pub mod topics;
pub mod users;
pub mod views;

use std::time::{Duration, Instant};

use crate::{ClickHouse, Dialect, Process, Project, Server, Session, TEST_TIMEOUT, text};

pub struct Mirror {
    /// The database's name, which is also the pipeline's.
    pub name: String,
    pub dialect: Dialect,
    pub session: Session,
    pub project: Project,
    pub source_url: String,
}

fn settings(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::MySql => "SET time_zone = '+00:00', sql_mode = 'ALLOW_INVALID_DATES,ANSI_QUOTES'",
        Dialect::Postgres => "SET TimeZone = UTC; SET IntervalStyle = iso_8601",
    }
}

impl Mirror {
    /// In the shared ClickHouse, with default settings. Nothing has run yet.
    pub async fn of<S: Server>(server: &S, name: &str, setup: &str) -> Self {
        let name = format!("{name}_{:?}", S::DIALECT).to_lowercase();
        let mut session = server.database(&name).await;
        session.execute(&format!("{}; {setup}", settings(S::DIALECT))).await;
        let (source_url, project) = (server.url_of(&name), Project::with_config(""));
        let mirror = Self { name, dialect: S::DIALECT, session, project, source_url };
        mirror.configure("");
        mirror
    }

    /// After a restart of the source.
    pub async fn reconnect(&mut self) {
        self.session = Session::to(&self.source_url).await;
        self.each(&[settings(self.dialect), self.either("DO 0", "SET search_path = $db")]).await;
    }

    /// `rest` continues the sink's section, and `$db` in it is the database.
    pub fn configure(&self, rest: &str) {
        self.configure_for(ClickHouse::shared().url(), rest);
    }

    pub fn configure_for(&self, url: &str, rest: &str) {
        let config = format!(
            "name = '$db'\n[source]\nurl = '{}'\ntables = ['$db*.*']\n\
             [[sinks]]\ntype = 'clickhouse'\nurl = '{url}'\n{rest}",
            self.source_url
        );
        self.project.folder.write("cdc.toml", config.replace("$db", &self.name));
    }

    /// Other tests' roles would have a table with a `regrole` read again, which could hide a wrong
    /// value from the log. Call it once the config is written.
    pub fn ignore_renames_of_objects(&self) {
        let keys = self.either("[source]", "[source]\ninsert_only_tables = ['*']");
        let config = self.project.folder.read("cdc.toml").replacen("[source]", keys, 1);
        self.project.folder.write("cdc.toml", config);
    }

    /// Runs each statement at the source, as a transaction of its own.
    pub async fn each(&mut self, statements: &[&str]) {
        for statement in statements {
            self.session.execute(&statement.replace("$db", &self.name)).await;
        }
    }

    pub fn either<'a>(&self, mysql: &'a str, postgres: &'a str) -> &'a str {
        if self.dialect == Dialect::MySql { mysql } else { postgres }
    }

    /// Returns its log, in which nothing was tried again.
    pub fn catch_up(&self) -> String {
        let output = self.project.try_catch_up();
        let log = text(&output.stderr);
        assert!(output.status.success() && !log.contains("retrying"), "{log}");
        log.into()
    }

    pub fn stops_with(&self, expected: &str) {
        self.project.stops_with(expected);
    }

    pub fn spawn(&self) -> Process {
        self.project.start()
    }

    /// What the shared ClickHouse answers.
    pub async fn query(&self, sql: &str) -> Vec<String> {
        ClickHouse::shared().lines(&sql.replace("$db", &self.name)).await
    }

    pub async fn columns(&self, table: &str) -> String {
        let sql = format!(
            "SELECT name || ' ' || type FROM system.columns \
             WHERE database = '$db' AND table = '{table}' FORMAT TSVRaw"
        );
        self.query(&sql).await.join(", ")
    }

    pub async fn difference(&mut self, clickhouse: &ClickHouse) -> Option<String> {
        clickhouse::difference(&mut self.session, self.dialect, clickhouse, &self.name).await.err()
    }

    /// Catches up, asserts that the mirror is exact, and returns the log.
    pub async fn check(&mut self) -> String {
        let log = self.catch_up();
        if let Some(difference) = self.difference(ClickHouse::shared()).await {
            panic!("{difference}\n{log}");
        }
        log
    }

    /// Asserts that verification compares some rows, and finds none wrong.
    pub fn assert_verified(&self) {
        let found = self.project.call(async |config| {
            config.pipeline()?.verify(&["*"], |wrong| panic!("{wrong}")).await
        });
        assert!(found.is_ok() && found.rows() > 0, "{found:?}");
    }

    /// Runs statements, and asserts that the log alone keeps the mirror exact.
    pub async fn follows(&mut self, statements: &[&str]) {
        self.each(statements).await;
        let log = self.check().await;
        assert!(!log.contains("snapshot"), "{statements:?}\n{log}");
    }

    /// Waits for a running pipeline to make the mirror exact.
    pub async fn converges(&mut self, clickhouse: &ClickHouse) {
        let started = Instant::now();
        while let Some(difference) = self.difference(clickhouse).await {
            let log = self.project.folder.read("log");
            assert!(
                started.elapsed() < TEST_TIMEOUT && !log.contains("error: "),
                "{difference}\n{log}"
            );
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
