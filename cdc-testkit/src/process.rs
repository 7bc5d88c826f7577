//! Processes and folders that go away even if their owner is killed.
//!
//! A shell watches a pipe from the owner, which the kernel closes however the owner ends.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use crate::eventually;

/// Runs a command that must succeed, and returns what it printed.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success(),
        "{command:?} failed:\n{printed}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    printed.into()
}

/// Builds `cdc` in the profile of the running program, and returns its path.
pub fn build_cdc() -> PathBuf {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).args(["build", "--bin", "cdc"]);
    // Some build scripts watch what `cargo run` sets, and would rebuild on every turn.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    if !cfg!(debug_assertions) {
        cargo.arg("--release");
    }
    assert!(cargo.status().unwrap().success(), "cdc did not build");
    std::env::current_exe().unwrap().with_file_name("cdc")
}

/// Runs `action` on `argument` when this process ends, unless it is dropped first.
struct Watchdog(Child);

impl Watchdog {
    fn new(action: &str, argument: impl AsRef<std::ffi::OsStr>) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("read -r _; {action}"), "watchdog"]).arg(argument);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        Self(shell.spawn().unwrap())
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A temporary folder.
pub struct Scratch {
    folder: tempfile::TempDir,
    _watchdog: Watchdog,
}

impl Scratch {
    /// In the system's folder for them.
    pub fn new() -> Self {
        Self::inside(&std::env::temp_dir())
    }

    /// In `parent`.
    pub fn inside(parent: &Path) -> Self {
        let folder = tempfile::Builder::new().prefix("cdc-").tempdir_in(parent).unwrap();
        // The second try comes after a server in the folder has been killed.
        Self {
            _watchdog: Watchdog::new(r#"rm -rf "$1"; sleep 1; rm -rf "$1""#, folder.path()),
            folder,
        }
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// A path in the folder.
    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    /// Writes a file in the folder, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.join(name), contents).unwrap();
        self.join(name)
    }

    /// A file's text, or nothing if it does not exist.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.join(name)).unwrap_or_default()).into()
    }

    /// Opens a file to append a process's output to.
    pub fn log(&self, name: &str) -> File {
        File::options().create(true).append(true).open(self.join(name)).unwrap()
    }
}

impl Default for Scratch {
    fn default() -> Self {
        Self::new()
    }
}

/// A child process, which dropping kills.
pub struct Process {
    child: Child,
    last_signal: &'static str,
    /// Gone once the child has been reaped, when its id may become another's.
    watchdog: Option<Watchdog>,
}

impl Process {
    /// Starts it with no standard input. It is killed with SIGKILL.
    pub fn spawn(command: &mut Command) -> Self {
        Self::ended_by("KILL", command)
    }

    pub(crate) fn ended_by(last_signal: &'static str, command: &mut Command) -> Self {
        let child = command
            .stdin(Stdio::null())
            .spawn()
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let watchdog =
            Watchdog::new(&format!(r#"kill -{last_signal} "$1""#), child.id().to_string());
        Self { watchdog: Some(watchdog), last_signal, child }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Its standard output, which must have been piped.
    pub fn stdout(&mut self) -> impl BufRead + Send + use<> {
        BufReader::with_capacity(1 << 16, self.child.stdout.take().expect("stdout is not piped"))
    }

    /// Sends it a signal, such as `TERM`.
    pub fn signal(&mut self, name: &str) {
        assert!(self.exited().is_none(), "the process has already ended");
        run(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.id())]));
    }

    /// How it ended, if it has.
    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap().inspect(|_| self.watchdog = None)
    }

    /// Waits for it to end.
    pub async fn wait(&mut self) -> ExitStatus {
        eventually("the process ends", async || self.exited().is_some()).await;
        self.exited().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let last_signal = self.last_signal;
        match last_signal {
            "KILL" => drop(self.child.kill()),
            signal if self.exited().is_none() => self.signal(signal),
            _ => {}
        }
        self.watchdog = None;
        let _ = self.child.wait();
    }
}
