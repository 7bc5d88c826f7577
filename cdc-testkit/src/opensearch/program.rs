//! OpenSearch is conda-forge's. Elasticsearch is what its makers publish to Maven, which has no
//! `unsigned_long` and no language analysers.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{Scratch, install, run};

const OPENSEARCH: &str = "2.19.1";
const SEVEN: &str = "7.17.29";
const EIGHT: &str = "8.19.21";
const NINE: &str = "9.5.3";

/// A server that the Elasticsearch sink writes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SearchRelease {
    /// It has no accounts.
    OpenSearch,
    /// Elasticsearch 7.17.
    Seven,
    /// Elasticsearch 8.19.
    Eight,
    /// Elasticsearch 9.5, with no accounts.
    Nine,
}

impl SearchRelease {
    /// Names the release of the servers whose tests choose none, as in `Eight`.
    pub const VARIABLE: &str = "CDC_TEST_SEARCH";

    pub(super) fn usual() -> Self {
        let Ok(name) = env::var(Self::VARIABLE) else { return Self::OpenSearch };
        let mut all = [Self::OpenSearch, Self::Seven, Self::Eight, Self::Nine].into_iter();
        all.find(|it| format!("{it:?}") == name).expect("there is no such search server")
    }

    /// Writes the files of its config that no other release has.
    pub(super) fn configure(self, scratch: &Scratch, settings: &str, has_accounts: bool) {
        let security = format!(
            "xpack.security.enabled: {has_accounts}\nxpack.security.authc.api_key.enabled: true\n"
        );
        let (name, rest) = match self {
            Self::OpenSearch => ("opensearch", ""),
            Self::Seven | Self::Eight => ("elasticsearch", &*security),
            Self::Nine => ("elasticsearch", ""),
        };
        scratch.write(&format!("config/{name}.yml"), format!("{settings}{rest}"));
        if has_accounts {
            for file in ["roles.yml", "users", "users_roles"] {
                scratch.write(&format!("config/{file}"), "");
            }
            let mut users = self.script("elasticsearch-users", scratch);
            run(users.args(["useradd", "admin", "-p", "hunter2", "-r", "superuser"]));
        }
    }

    pub(super) fn command(self, scratch: &Scratch) -> Command {
        match self {
            Self::OpenSearch => opensearch(scratch),
            Self::Seven | Self::Eight => self.script("elasticsearch", scratch),
            Self::Nine => from_jars(scratch),
        }
    }

    fn script(self, name: &str, scratch: &Scratch) -> Command {
        let home = unzipped(if self == Self::Seven { SEVEN } else { EIGHT });
        let mut command = Command::new(home.join("bin").join(name));
        command
            .env("ES_PATH_CONF", scratch.join("config"))
            .env("ES_TMPDIR", scratch.join("tmp"))
            .env("ES_JAVA_HOME", java_home());
        command
    }
}

fn java_home() -> PathBuf {
    install::java_tool("java").canonicalize().unwrap().ancestors().nth(2).unwrap().into()
}

fn opensearch(scratch: &Scratch) -> Command {
    let (name, package) = (format!("opensearch-{OPENSEARCH}"), format!("opensearch={OPENSEARCH}"));
    let home = install::conda_packages(&name, &[&package]).join("../libexec/opensearch");
    // The package lacks it, and the server needs it.
    fs::create_dir_all(home.join("plugins")).unwrap();
    let mut command = Command::new(home.join("bin/opensearch"));
    command
        .env("OPENSEARCH_PATH_CONF", scratch.join("config"))
        .env("OPENSEARCH_TMPDIR", scratch.path())
        .env("OPENSEARCH_JAVA_HOME", java_home());
    command
}

fn describe_plugin(folder: &Path, class: &str, release: &str) {
    let name = folder.file_name().unwrap().display();
    let lines = format!(
        "name={name}\ndescription={name}\nversion=1\nclassname={class}\njava.version=17\n\
         elasticsearch.version={release}\n"
    );
    fs::write(folder.join("plugin-descriptor.properties"), lines).unwrap();
}

fn unzipped(release: &str) -> PathBuf {
    let (name, pom) = (format!("elasticsearch-{release}"), include_str!("zip.pom.xml"));
    let folder = install::cached(&name, |folder| {
        let zips = install::maven_jars(&format!("{name}-zip"), pom, &format!("release={release}"));
        let plugin = folder.join(&name).join("plugins/analysers");
        fs::create_dir_all(&plugin).unwrap();
        fs::write(folder.join("Analysers.java"), include_str!("Analysers.java")).unwrap();
        let tool = |name| {
            let mut command = Command::new(java_home().join("bin").join(name));
            command.current_dir(folder);
            command
        };
        run(tool("jar").arg("xf").arg(zips.join(format!("{name}.zip"))));
        let libraries = format!("{name}/lib/*");
        run(tool("javac").args(["-proc:none", "-d", ".", "-cp", &libraries, "Analysers.java"]));
        run(tool("jar").arg("cf").arg(plugin.join("analysers.jar")).arg("cdc"));
        describe_plugin(&plugin, "cdc.Analysers", release);
        run(Command::new("chmod").args(["-R", "a+rx"]).arg(folder));
    });
    folder.join(name)
}

fn from_jars(scratch: &Scratch) -> Command {
    let java = install::conda_packages("java-21", &["openjdk=21"]);
    let home = install::cached(&format!("elasticsearch-{NINE}"), |home| {
        let (name, pom) = (format!("elasticsearch-{NINE}-jars"), include_str!("jars.pom.xml"));
        let jars = install::maven_jars(&name, pom, &format!("release={NINE}"));
        let [libraries, netty, _] = ["lib", "modules/netty", "plugins"].map(|folder| {
            fs::create_dir_all(home.join(folder)).unwrap();
            home.join(folder)
        });
        for jar in fs::read_dir(jars).unwrap().map(Result::unwrap) {
            let is_module = jar.file_name().to_string_lossy().contains("netty");
            let folder = if is_module { &netty } else { &libraries };
            fs::copy(jar.path(), folder.join(jar.file_name())).unwrap();
        }
        describe_plugin(&netty, "org.elasticsearch.transport.netty4.Netty4Plugin", NINE);
        fs::write(home.join("Launcher.java"), include_str!("Launcher.java")).unwrap();
        run(Command::new(java.join("javac")).current_dir(home).args([
            "-proc:none",
            "-d",
            "classes",
            "-cp",
            "lib/*",
            "Launcher.java",
        ]));
    });
    let processor = if cfg!(target_arch = "aarch64") { "aarch64" } else { "x64" };
    let zstd = unzipped(EIGHT).join(format!("lib/platform/linux-{processor}"));
    let mut command = Command::new(java.join("java"));
    command
        .arg(format!("@{}", scratch.join("config/jvm.options").display()))
        .arg("--enable-native-access=ALL-UNNAMED")
        .arg("-Dorg.elasticsearch.nativeaccess.enableVectorLibrary=false")
        .arg(format!("-Des.nativelibs.path={}", zstd.display()))
        .args(["-cp", &format!("{0}/classes:{0}/lib/*", home.display()), "Launcher"])
        .args([home, scratch.join("config")]);
    command
}
