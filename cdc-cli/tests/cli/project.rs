use std::process::{Command, Output};

use cdc_testkit::{Process, Scratch, eventually};
use serde_json::Value;

pub(crate) const JSONL: &str = "[[sinks]]\ntype = 'jsonl'\npath = 'changes.jsonl'\n";

/// A folder with a `cdc.toml`. Commands run from elsewhere, so that relative paths are tested.
pub(crate) struct Project {
    pub(crate) folder: Scratch,
}

pub(crate) fn cdc() -> Command {
    Command::new(env!("CARGO_BIN_EXE_cdc"))
}

pub(crate) fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

impl Project {
    pub(crate) fn with_config(config: impl AsRef<[u8]>) -> Self {
        let folder = Scratch::new();
        folder.write("cdc.toml", config);
        Self { folder }
    }

    /// `rest` continues the `[source]` section.
    pub(crate) fn new(url: &str, database: &str, rest: &str) -> Self {
        Self::with_config(format!(
            "name = 'peer'\n[source]\nurl = '{url}'\ntables = ['{database}.*']\nsnapshot = \
             'never'\n{rest}"
        ))
    }

    pub(crate) fn command(&self, name: &str) -> Command {
        let mut command = cdc();
        command.current_dir("/").arg(name).arg(self.folder.join("cdc.toml"));
        command
    }

    pub(crate) fn try_catch_up(&self) -> Output {
        self.command("run").arg("--until-caught-up").output().unwrap()
    }

    /// Returns what it printed.
    pub(crate) fn catch_up(&self) -> String {
        cdc_testkit::run(self.command("run").arg("--until-caught-up"))
    }

    pub(crate) fn spawn(&self, command: &mut Command) -> Process {
        self.folder.write("log", "");
        Process::spawn(command.stderr(self.folder.log("log")))
    }

    pub(crate) async fn logs(&self, expected: &str) {
        eventually(expected, async || {
            let log = self.folder.read("log");
            assert!(log.contains(expected) || !log.contains("\nerror: "), "{log}");
            log.contains(expected)
        })
        .await;
    }

    pub(crate) fn changes(&self) -> Vec<Value> {
        self.folder.read("changes.jsonl").lines().map(|line| line.parse().unwrap()).collect()
    }
}
