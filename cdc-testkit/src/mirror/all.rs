//! A pipeline into ClickHouse, OpenSearch and Postgres at once, with default settings, that is killed often.

use std::time::Duration;

use fastrand::Rng;

use crate::{ClickHouse, OpenSearch, Postgres, Process, Project, Server, text};

pub struct AllMirrors {
    project: Project,
    running: Option<Process>,
    /// What its runs have logged.
    pub log: String,
    /// The rows that verification has compared, and the times that it found a table paused.
    pub compared: (u64, usize),
}

impl AllMirrors {
    /// `tables` are patterns in TOML. No other test may mirror those databases.
    pub async fn new(name: &str, url: &str, tables: &str) -> Self {
        let copy = format!("{name}_copy");
        Postgres::shared().database(&copy).await;
        let postgres = Postgres::shared().url_of(&copy);
        let (clickhouse, search) = (ClickHouse::shared().url(), OpenSearch::shared().url());
        let project = Project::with_config(format!(
            "name = '{name}'\n[source]\nurl = '{url}'\ntables = [{tables}]\n\
             [[sinks]]\ntype = 'clickhouse'\nurl = '{clickhouse}'\n\
             [[sinks]]\ntype = 'elasticsearch'\nurl = '{search}'\n\
             [[sinks]]\ntype = 'postgres'\nurl = '{postgres}'"
        ));
        project.catch_up();
        Self { project, running: None, log: String::new(), compared: (0, 0) }
    }

    /// After a moment, kills the pipeline and starts another.
    pub async fn crash(&mut self, random: &mut Rng) {
        tokio::time::sleep(Duration::from_millis(random.u64(..400))).await;
        self.kill();
        self.running = Some(self.project.start());
    }

    /// After a moment, copies its state while it runs.
    pub async fn back_up(&mut self, random: &mut Rng) {
        tokio::time::sleep(Duration::from_millis(random.u64(..1500))).await;
        self.project.back_up_state(self.running.as_mut());
    }

    /// After a moment, kills it and puts that copy back.
    pub async fn restore(&mut self, random: &mut Rng) {
        tokio::time::sleep(Duration::from_millis(random.u64(..1500))).await;
        self.kill();
        self.project.restore_state();
    }

    fn kill(&mut self) {
        if self.running.take().is_some() {
            self.log += &self.project.folder.read("log");
        }
    }

    /// Kills it, catches up, and fails unless every table is right or is reported as paused.
    pub fn compare(&mut self) -> Result<(), String> {
        self.kill();
        let output = self.project.try_catch_up();
        let log = text(&output.stderr);
        self.log += log;
        if !output.status.success()
            && !log.rsplit("error: ").next().unwrap().contains("is paused in sink")
        {
            return Err(log.into());
        }
        let (mut wrong, mut paused) = (Vec::new(), Vec::new());
        let found = self.project.call(async |config| {
            for table in config.pipeline()?.status().await?.tables() {
                paused.extend(
                    table
                        .pauses()
                        .map(|(sink, cause)| (table.name(), sink.to_string(), cause.to_string())),
                );
            }
            config.pipeline()?.verify(["*"], |it| wrong.push(it)).await
        });
        paused.iter().for_each(|(table, sink, cause)| {
            eprintln!("{table} is paused in {sink}: {cause:.200}")
        });
        wrong.retain(|it| {
            !paused.iter().any(|(table, sink, _)| table == it.table() && sink == it.sink_name())
        });
        let is_excused = |line: &&String| paused.iter().any(|(table, ..)| line.starts_with(table));
        let skipped = found.skipped().iter().find(|line| !is_excused(line)).cloned();
        self.compared = (self.compared.0 + found.rows(), self.compared.1 + paused.len());
        match wrong.first().map(ToString::to_string).or(skipped) {
            Some(problem) => Err(format!("{problem}\n{log}")),
            None => Ok(()),
        }
    }
}
