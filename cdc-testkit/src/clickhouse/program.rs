//! No distribution has a recent ClickHouse, but its makers publish the engine as a library.

use std::{env, fs, path::PathBuf, process::Command};

use crate::{install, run};

const RELEASE: &str = "26.7.3-stable.1";

/// A program that takes the arguments of `clickhouse local`.
pub(super) fn program() -> PathBuf {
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
