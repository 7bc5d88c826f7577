//! No distribution has a recent ClickHouse, but its makers publish the engine as a library.

use std::{env, fs, path::PathBuf, process::Command};

use crate::{Scratch, install, run};

const RELEASE: &str = "26.7.3-stable.1";

/// The program ends with its last query.
const SERVE: &str = "SYSTEM START LISTEN HTTP; \
    SELECT sleep(1) FROM numbers(86400) SETTINGS max_block_size = 1 FORMAT Null";

/// The LTS releases run one statement at a time, and have no accounts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClickHouseRelease {
    /// 24.8.4.
    Lts24,
    /// 25.8.2.
    Lts25,
    /// 26.7.
    Newest,
}

impl ClickHouseRelease {
    /// Names the release of the servers whose tests choose none, as in `Lts24`.
    pub const VARIABLE: &str = "CDC_TEST_CLICKHOUSE";

    pub(super) fn usual() -> Self {
        let Ok(name) = env::var(Self::VARIABLE) else { return Self::Newest };
        let mut all = [Self::Lts24, Self::Lts25, Self::Newest].into_iter();
        all.find(|it| format!("{it:?}") == name).expect("there is no such release of ClickHouse")
    }

    pub(super) fn command(self, scratch: &Scratch, port: u16) -> Command {
        match self {
            Self::Lts24 => behind_front("3.0.1", scratch, port),
            Self::Lts25 => behind_front("3.7.2", scratch, port),
            Self::Newest => {
                let mut command = Command::new(program());
                command
                    .current_dir(scratch.path())
                    .args(["--config-file", "config.xml", "--query", SERVE, "--path"])
                    .arg(scratch.join("data"));
                command
            }
        }
    }
}

fn behind_front(chdb: &str, scratch: &Scratch, port: u16) -> Command {
    let python = install::conda_packages("python-3.11", &["python=3.11", "pip"]).join("python");
    let packages = install::cached(&format!("chdb-{chdb}"), |folder| {
        run(Command::new(&python)
            .args([
                "-m",
                "pip",
                "install",
                "--no-deps",
                "lz4",
                &format!("chdb=={chdb}"),
                "--target",
            ])
            .arg(folder));
    });
    // The engine's module is imported alone, since its package needs pandas and Arrow.
    let (engine, mut command) = (packages.join("chdb"), Command::new(python));
    command
        .current_dir(&engine)
        .env("PYTHONPATH", env::join_paths([&packages, &engine]).unwrap())
        .env("TZ", "Pacific/Chatham")
        .arg(scratch.write("front.py", include_str!("front.py")))
        .arg(scratch.path())
        .arg(port.to_string());
    command
}

/// A program that takes the arguments of `clickhouse local`.
fn program() -> PathBuf {
    let folder = install::cached(&format!("clickhouse-{RELEASE}"), |folder| {
        fs::create_dir(folder).unwrap();
        let inside = |program: &str| {
            let mut command = Command::new(program);
            command.current_dir(folder);
            command
        };
        let mut npm = inside("npm");
        if install::find("npm").is_none() {
            let node = install::conda_packages("nodejs", &["nodejs"]);
            npm.env("PATH", format!("{}:{}", node.display(), env::var("PATH").unwrap()));
        }
        let processor = if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" };
        let package = format!("@chdb/lib-linux-{processor}-gnu@{RELEASE}");
        let archive = run(npm.args(["pack", "--silent", &package]));
        run(inside("tar").args(["xzf", archive.trim(), "--strip-components=1"]));
        fs::remove_file(folder.join(archive.trim())).unwrap();
        fs::write(folder.join("launcher.c"), include_str!("launcher.c")).unwrap();
        run(inside("cc")
            .args(["-Wall", "-Wextra", "-Werror", "launcher.c", "-o", "clickhouse"])
            .args(["-L.", "-lchdb", "-Wl,-rpath,$ORIGIN"]));
    });
    folder.join("clickhouse")
}
