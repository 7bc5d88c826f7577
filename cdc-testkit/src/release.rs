use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{install, run};

/// The versions of MySQL and MariaDB that are tested.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Version {
    V5_7,
    V8_0,
    V8_4,
    V9,
    MariaDb,
}

impl Version {
    /// Every one.
    pub const ALL: [Self; 5] = [Self::V5_7, Self::V8_0, Self::V8_4, Self::V9, Self::MariaDb];
}

/// A MySQL server's programs.
#[derive(Clone)]
pub struct Release {
    pub(crate) server: PathBuf,
    /// For MariaDB: the folder that holds its `bin` and `share`.
    mariadb_base: Option<PathBuf>,
}

impl Release {
    /// Installs it if need be.
    pub fn of(version: Version) -> Self {
        let (number, packages) = match version {
            Version::V5_7 => ("5.7.20", &["mysql"][..]),
            Version::V8_0 => ("8.0.33", &["mysql-server"][..]),
            Version::V8_4 => ("8.4.2", &["mysql-server", "mysql-client"][..]),
            Version::V9 => ("9.6.0", &["mysql-server"][..]),
            Version::MariaDb => {
                let packages = ["mariadb-server", "mariadb-server-core", "mariadb-client-core"];
                return Self::at(
                    &install::debian_packages("mariadb", &packages).join("usr/sbin/mariadbd"),
                );
            }
        };
        let packages: Vec<_> = packages.iter().map(|name| format!("{name}={number}")).collect();
        let packages: Vec<_> = packages.iter().map(String::as_str).collect();
        Self::at(&install::conda_packages(&format!("mysql-{number}"), &packages).join("mysqld"))
    }

    /// MariaDB 11.8, from Debian 13. Its programs run under that release's own loader.
    pub fn mariadb_11() -> Self {
        let root = install::cached("mariadb-11", |root| {
            let debian = root.join("debian");
            install::unpack_from_suite(
                &debian,
                "trixie",
                &["mariadb-server-core", "mariadb-client-core"],
            );
            let libraries = debian.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
            let files = fs::read_dir(&libraries).unwrap().map(|file| file.unwrap().path());
            let loader = { files }.find(|it| it.to_string_lossy().contains("/ld-linux")).unwrap();
            for program in ["sbin/mariadbd", "bin/my_print_defaults", "bin/resolveip"] {
                let (script, real) =
                    (root.join("usr").join(program), debian.join("usr").join(program));
                fs::create_dir_all(script.parent().unwrap()).unwrap();
                let text = format!(
                    "#!/bin/sh\nexec {loader:?} --library-path {libraries:?} {real:?} \"$@\"\n"
                );
                fs::write(&script, text).unwrap();
                fs::set_permissions(&script, Permissions::from_mode(0o755)).unwrap();
            }
            for path in ["usr/bin/mariadb-install-db", "usr/share"] {
                fs::rename(debian.join(path), root.join(path)).unwrap();
            }
        });
        Self::at(&root.join("usr/sbin/mariadbd"))
    }

    fn at(server: &Path) -> Self {
        let server = fs::canonicalize(server).unwrap();
        let is_mariadb = server.ends_with("mariadbd");
        Self {
            mariadb_base: server.ancestors().nth(2).filter(|_| is_mariadb).map(PathBuf::from),
            server,
        }
    }

    /// Whatever this machine can offer: MySQL 8.4, an installed server, or Debian's MariaDB.
    pub fn any() -> Self {
        if install::conda().is_some() {
            return Self::of(Version::V8_4);
        }
        let installed = install::find("mysqld").or_else(|| install::find("mariadbd"));
        installed.map_or_else(|| Self::of(Version::MariaDb), |server| Self::at(&server))
    }

    /// One of the programs that come with the server.
    pub fn program(&self, name: &str) -> PathBuf {
        self.server.with_file_name(name)
    }

    pub(crate) fn command(&self, program: &Path, data: &Path) -> Command {
        let mut command = Command::new(program);
        let user = run(Command::new("id").arg("-un"));
        command
            .arg("--no-defaults")
            .arg(format!("--user={}", user.trim()))
            .arg(format!("--datadir={}", data.display()));
        match &self.mariadb_base {
            Some(base) => {
                // An unpacked server's libraries are not where the loader looks.
                let libraries = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
                let path =
                    std::env::join_paths([base.join(&libraries), base.with_file_name(&libraries)])
                        .unwrap();
                command.arg(format!("--basedir={}", base.display())).env("LD_LIBRARY_PATH", path)
            }
            None => command.arg("--loose-innodb-redo-log-capacity=32M"),
        };
        command
    }

    /// Initialising takes seconds, so it is done once and the folder is copied.
    pub(crate) fn initialised_folder(&self, lowercases_names: bool) -> PathBuf {
        let version = run(self.command(&self.server, Path::new("/")).arg("--version"));
        let version = version
            .split_whitespace()
            .skip_while(|word| *word != "Ver")
            .nth(1)
            .expect("no version");
        // MySQL 8 cannot change this afterwards.
        let case = format!("--lower-case-table-names={}", u8::from(lowercases_names));
        install::cached(&format!("mysql-data-{version}{case}"), |data| {
            match &self.mariadb_base {
                Some(base) => run(self
                    .command(&base.join("bin/mariadb-install-db"), data)
                    .arg("--auth-root-authentication-method=normal")),
                None => {
                    run(self.command(&self.server, data).args(["--initialize-insecure", &case]))
                }
            };
            // Each copy makes up its own server id.
            let _ = fs::remove_file(data.join("auto.cnf"));
        })
    }
}
