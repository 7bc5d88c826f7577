//! The `cdc` executable, with default settings.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use cdc_core::{FileOffsetStore, Pipeline, PipelineBuilder, SnapshotMode, sink_fn};
use cdc_testkit::{ClickHouse, Scratch, run};

use crate::{Setup, subject::Subject};

const SLOT: &str = "cdc_bench";

pub(crate) struct Ours<'a, S> {
    setup: &'a Setup<S>,
    url: String,
    scratch: Scratch,
}

impl<'a, S: Subject> Ours<'a, S> {
    /// Takes a checkpoint at the head of the log, from which every later run starts.
    pub(crate) fn at_head(setup: &'a Setup<S>) -> Self {
        Self::at_head_with(setup, &json_sink(None))
    }

    /// The same for a sink that stores the checkpoint, in the [`state`](Self::state).
    pub(crate) fn at_head_with(setup: &'a Setup<S>, sink: &str) -> Self {
        setup.server.release(SLOT);
        let turn = setup.is_laters_turn.get();
        let ours = Self::unstarted(setup);
        for (is_later, program) in [(false, Some(&setup.cdc)), (true, setup.later.as_ref())] {
            let Some(program) = program else { continue };
            setup.is_laters_turn.set(is_later);
            fs::create_dir(ours.start()).unwrap();
            let command =
                if is_later { ours.run("snapshot = 'never'", sink) } else { ours.deliver(sink) };
            run(Command::new(program).args(command.get_args()).arg("--until-caught-up"));
            run(Command::new("cp").arg("-R").arg(ours.state()).arg(ours.start()));
            if !is_later {
                setup.server.keep(SLOT);
            }
        }
        setup.is_laters_turn.set(turn);
        ours
    }

    fn start(&self) -> PathBuf {
        self.scratch.join(if self.setup.is_laters_turn.get() { "later" } else { "start" })
    }

    /// The pipeline's folder, which each run starts from a copy of.
    pub(crate) fn state(&self) -> PathBuf {
        self.scratch.join("state/bench")
    }

    /// That of the last run.
    pub(crate) fn config(&self) -> PathBuf {
        self.scratch.join("cdc.toml")
    }

    /// What `cdc hive` prints for the last run.
    pub(crate) fn merge_script(&self) -> String {
        let mut command = Command::new(&self.setup.cdc);
        run(command
            .args(["hive", "--engine=spark", "--merge=full"])
            .arg(self.scratch.join("cdc.toml")))
    }

    fn rewind(&self) -> PathBuf {
        self.setup.server.rewind(SLOT);
        let state = self.scratch.join("state");
        let _ = fs::remove_dir_all(&state);
        run(Command::new("cp").arg("-R").arg(self.start()).arg(&state));
        state
    }

    /// Writes Debezium JSON to a file, or else to a pipe.
    pub(crate) fn command(&self, output: Option<&Path>) -> Command {
        self.deliver(&json_sink(output))
    }

    /// Mirrors into a ClickHouse.
    pub(crate) fn mirror(&self, clickhouse: &ClickHouse) -> Command {
        self.deliver(&format!("type = 'clickhouse'\nurl = '{}'", clickhouse.url()))
    }

    /// To the sink with these keys.
    pub(crate) fn deliver(&self, sink: &str) -> Command {
        self.rewind();
        self.run("snapshot = 'never'", sink)
    }

    /// One that has never run.
    pub(crate) fn unstarted(setup: &'a Setup<S>) -> Self {
        Self { setup, url: setup.server.source_url(setup.tls), scratch: setup.scratch() }
    }

    /// A first run, which reads the tables that match a pattern and then ends.
    pub(crate) fn snapshot(&self, tables: &str, output: Option<&Path>) -> Command {
        self.first_run(&format!("tables = ['{tables}']"), &json_sink(output))
    }

    /// The same, with these keys for the source and for the sink.
    pub(crate) fn first_run(&self, keys: &str, sink: &str) -> Command {
        let command = self.next_run(keys, sink);
        run(Command::new(&self.setup.cdc)
            .args(["--log", "error", "remove"])
            .arg(self.scratch.join("cdc.toml")));
        command
    }

    /// One that goes on from the last, and ends once it has caught up.
    pub(crate) fn next_run(&self, keys: &str, sink: &str) -> Command {
        let mut command = self.run(keys, sink);
        command.arg("--until-caught-up");
        command
    }

    pub(crate) fn run(&self, keys: &str, sink: &str) -> Command {
        // The tables with no key are only inserted into. The first release lacks the key.
        let declared = if self.url.starts_with("postgres") && self.setup.later.is_none() {
            "insert_only_tables = ['*']"
        } else {
            ""
        };
        let config = format!(
            "name = 'bench'\n[source]\nurl = '{}'\n{declared}\n{keys}\n[[sinks]]\n{sink}\n",
            self.url
        );
        let mut command = Command::new(&self.setup.cdc);
        command
            .args(["--log", "error", "run"])
            .arg(self.scratch.write("cdc.toml", config))
            .stdout(Stdio::piped());
        command
    }

    /// A pipeline with no sink, which drains the backlog and ends.
    pub(crate) fn library(&self) -> PipelineBuilder {
        let offsets = FileOffsetStore::new(self.rewind());
        // Its sink is new to the checkpoint, and would get a snapshot.
        let pipeline = Pipeline::builder("bench").snapshot_mode(SnapshotMode::Never);
        S::feeding(&self.url, pipeline).offsets(offsets).until_caught_up()
    }

    /// How many batches with rows the source makes of the backlog.
    pub(crate) async fn count_batches(&self) -> usize {
        let (mut stream, mut count) = (self.library().stream().await.unwrap(), 0);
        while let Some(batch) = stream.try_next().await.unwrap() {
            count += usize::from(batch.change_count() > 0);
            stream.commit(&batch);
        }
        stream.close().await.unwrap();
        count
    }

    /// The seconds that the library takes to decode `count` changes into a sink that drops them.
    pub(crate) async fn null_sink_seconds(&self, count: usize) -> f64 {
        let (builder, started) = (self.library(), Instant::now());
        let pipeline = builder.sink(sink_fn(|_batch| async { Ok(()) })).spawn();
        pipeline.join().await.unwrap();
        assert_eq!(pipeline.status().changes(), count as u64);
        started.elapsed().as_secs_f64()
    }
}

fn json_sink(output: Option<&Path>) -> String {
    let file = |path: &Path| format!("type = 'jsonl'\npath = '{}'", path.display());
    output.map_or("type = 'stdout'".into(), file) + "\nformat = 'debezium'"
}
