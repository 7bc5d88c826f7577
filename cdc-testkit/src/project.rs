//! A folder with a config, and ways to run its pipeline.
//!
//! The tests of `cdc-cli` run the executable. All others run the library: in the test's own process,
//! or in a [second one](pipeline_process) where the test kills or freezes it.

use std::{
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Output, Stdio},
    sync::Arc,
    time::Duration,
};

use cdc_config::Config;
use cdc_core::{Error, Finding, PipelineBuilder, Result};
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Dispatch, Level, dispatcher};

use crate::{Process, Scratch, eventually, refusing_address};

/// A sink that writes [`Project::changes`].
pub const JSONL: &str = "[[sinks]]\ntype = 'jsonl'\npath = 'changes.jsonl'\n";

/// The config that a [`pipeline_process`] runs.
const CONFIG: &str = "CDC_TEST_CONFIG";
const UNTIL_CAUGHT_UP: &str = "CDC_TEST_UNTIL_CAUGHT_UP";
/// Set it on a command that runs the library, to have it log all details.
pub const DEBUG_LOG: &str = "CDC_TEST_DEBUG_LOG";
const CATCH_UP_RETRY: Duration = Duration::from_secs(30);

/// A folder with a `cdc.toml`. It runs from elsewhere, so that relative paths are tested.
pub struct Project {
    /// Where the config, the state and the `log` are.
    pub folder: Scratch,
}

/// Output that must be UTF-8.
pub fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

/// Cargo gives it to the tests of `cdc-cli` alone.
fn executable() -> Option<PathBuf> {
    std::env::var_os("CARGO_BIN_EXE_cdc").map(PathBuf::from)
}

fn load(path: &Path) -> Result<Config> {
    Config::parse_file(&Config::read_text(path)?, path)
}

fn until_caught_up(config: &Config) -> Result<PipelineBuilder> {
    let retry_for = config.retry_for.as_ref().map_or(CATCH_UP_RETRY, |limit| limit.0);
    Ok(config.pipeline()?.until_caught_up().retry_for(retry_for))
}

impl Project {
    /// With this text as its config.
    pub fn with_config(config: impl AsRef<[u8]>) -> Self {
        let folder = Scratch::new();
        folder.write("cdc.toml", config);
        Self { folder }
    }

    /// It follows a database, with no snapshots. `rest` continues the `[source]` section.
    pub fn new(url: &str, database: &str, rest: &str) -> Self {
        Self::with_config(format!(
            "name = 'peer'\n[source]\nurl = '{url}'\ntables = ['{database}.*']\nsnapshot = \
             'never'\n{rest}"
        ))
    }

    /// Asserts that each of some wrong configs is refused. A case is a part of the valid config,
    /// what replaces it, and a part of the error.
    ///
    /// A port of one digit stands for an address that refuses connections.
    pub fn assert_refused(valid: &str, cases: &[(&str, &str, &str)]) {
        let stand_in = regex::Regex::new(r"127\.0\.0\.1:\d\b").unwrap();
        for (right, wrong, expected) in cases {
            assert!(valid.contains(right));
            let config = valid.replacen(right, wrong, 1);
            let project = Self::with_config(&*stand_in.replace_all(&config, refusing_address()));
            let log = project.stops_with(expected);
            assert!(log.contains("cdc.toml") && !log.contains("hunter2"), "{log}");
        }
    }

    /// Calls the library on a runtime of its own. Returns the outcome, and what it logged.
    pub fn try_call<T: Send>(
        &self,
        work: impl AsyncFnOnce(Config) -> Result<T> + Send,
    ) -> (Result<T>, String) {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        let log = tracing_subscriber::fmt().with_writer(Arc::new(file.reopen().unwrap()));
        let log = Dispatch::new(log.with_target(false).finish());
        let call = || {
            let _log = dispatcher::set_default(&log);
            let log = log.clone();
            let runtime = tokio::runtime::Builder::new_multi_thread()
                .on_thread_start(move || std::mem::forget(dispatcher::set_default(&log)))
                .enable_all()
                .build();
            runtime.unwrap().block_on(async { work(load(&self.config_path())?).await })
        };
        let outcome = std::thread::scope(|scope| scope.spawn(call).join().unwrap());
        (outcome, std::io::read_to_string(&mut file).unwrap())
    }

    /// The same, for a call that must succeed.
    pub fn call<T: Send>(&self, work: impl AsyncFnOnce(Config) -> Result<T> + Send) -> T {
        let (outcome, log) = self.try_call(work);
        outcome.unwrap_or_else(|error| panic!("{log}error: {error}"))
    }

    /// Requests a snapshot of the tables that match.
    pub fn request_snapshot(&self, pattern: &str) {
        self.call(async |config| config.pipeline()?.request_snapshot([pattern]).await);
    }

    /// Removes what the pipeline has stored.
    pub fn remove(&self) {
        self.call(async |config| config.pipeline()?.remove().await);
    }

    /// What a check finds.
    pub fn findings(&self) -> Vec<Finding> {
        self.call(async |config| config.pipeline()?.check().await)
    }

    /// A command of the executable, on this config.
    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(executable().expect("only cdc-cli's tests have `cdc`"));
        command.current_dir("/").arg(name).arg(self.config_path());
        command
    }

    /// A process that runs the pipeline until SIGTERM.
    pub fn run_command(&self) -> Command {
        if executable().is_some() {
            return self.command("run");
        }
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "pipeline_process", "--ignored", "--nocapture"]);
        command.current_dir("/").env(CONFIG, self.config_path()).stdout(Stdio::null());
        command
    }

    /// One that runs it until it has caught up.
    pub fn catch_up_command(&self) -> Command {
        let mut command = self.run_command();
        match executable() {
            Some(_) => command.arg("--until-caught-up"),
            None => command.env(UNTIL_CAUGHT_UP, "1"),
        };
        command
    }

    /// Runs it until it has caught up. The library's log and error are laid out as the executable's.
    pub fn try_catch_up(&self) -> Output {
        if executable().is_some() {
            return self.catch_up_command().output().unwrap();
        }
        let (outcome, log) =
            self.try_call(async |config| until_caught_up(&config)?.spawn().join().await);
        let (code, log) = match outcome {
            Ok(()) => (0, log),
            Err(error) => (1, format!("{log}error: {error}\n")),
        };
        Output { status: ExitStatus::from_raw(code << 8), stdout: Vec::new(), stderr: log.into() }
    }

    /// The same, for a run that must succeed. Returns what the executable printed.
    pub fn catch_up(&self) -> String {
        let output = self.try_catch_up();
        assert!(output.status.success(), "{}", text(&output.stderr));
        text(&output.stdout).into()
    }

    /// Asserts that it stops with an error, and that its log has this. Returns the log.
    pub fn stops_with(&self, expected: &str) -> String {
        let output = self.try_catch_up();
        let log = text(&output.stderr);
        let has_failed = output.status.code() == Some(1);
        assert!(has_failed && log.contains(expected), "{expected} is not in: {log}");
        log.into()
    }

    /// Starts a command, which writes to a new `log`.
    pub fn spawn(&self, command: &mut Command) -> Process {
        self.folder.write("log", "");
        Process::spawn(command.stderr(self.folder.log("log")))
    }

    /// Starts the pipeline in a process of its own.
    pub fn start(&self) -> Process {
        self.spawn(&mut self.run_command())
    }

    /// Copies the `state` folder as it is at one instant, though this process is running on it.
    pub fn back_up_state(&self, mut running: Option<&mut Process>) {
        running.iter_mut().for_each(|process| process.signal("STOP"));
        let [state, backup] = ["state", "backup"].map(|it| self.folder.join(it));
        crate::run(Command::new("cp").arg("-R").args([state, backup]));
        running.iter_mut().for_each(|process| process.signal("CONT"));
    }

    /// Puts that copy in its place.
    pub fn restore_state(&self) {
        let [state, backup] = ["state", "backup"].map(|it| self.folder.join(it));
        std::fs::remove_dir_all(&state).unwrap();
        std::fs::rename(backup, state).unwrap();
    }

    /// Waits until the `log` has this.
    pub async fn logs(&self, expected: &str) {
        eventually(expected, async || {
            let log = self.folder.read("log");
            assert!(log.contains(expected) || !log.contains("\nerror: "), "{log}");
            log.contains(expected)
        })
        .await;
    }

    /// The lines of `changes.jsonl`.
    pub fn changes(&self) -> Vec<Value> {
        self.folder.read("changes.jsonl").lines().map(|line| line.parse().unwrap()).collect()
    }

    fn config_path(&self) -> PathBuf {
        self.folder.join("cdc.toml")
    }
}

/// Lets a test binary serve as the process that [`Project::start`] starts.
#[macro_export]
macro_rules! pipeline_process {
    () => {
        #[test]
        #[ignore = "other tests start it, as a pipeline to kill"]
        fn pipeline_process() {
            $crate::run_pipeline_process();
        }
    };
}

#[doc(hidden)]
#[tokio::main]
pub async fn run_pipeline_process() {
    let is_set = |name| std::env::var_os(name).is_some();
    let level = if is_set(DEBUG_LOG) { Level::DEBUG } else { Level::INFO };
    let log = tracing_subscriber::fmt().with_max_level(level).with_target(false);
    log.with_writer(std::io::stderr).init();
    let run = async {
        let mut terminate = signal(SignalKind::terminate()).map_err(Error::fatal)?;
        let config = load(std::env::var(CONFIG).map_err(Error::fatal)?.as_ref())?;
        let builder = if is_set(UNTIL_CAUGHT_UP) { until_caught_up } else { Config::pipeline };
        let pipeline = builder(&config)?.spawn();
        tokio::select! {
            outcome = pipeline.join() => outcome,
            _ = terminate.recv() => pipeline.shutdown().await,
        }
    };
    std::process::exit(run.await.map_err(|error| eprintln!("error: {error}")).is_err().into());
}
