//! Installs programs on first need, into a per-user cache outside the checkout.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use crate::{Scratch, run};

/// The folder `name` in the cache, which `fill` makes if no earlier call has finished it.
pub fn cached(name: &str, fill: impl FnOnce(&Path)) -> PathBuf {
    let home = || PathBuf::from(env::var_os("HOME").expect("HOME is not set")).join(".cache");
    // Root's servers run as another user, who cannot enter root's home.
    let caches = match is_root() {
        true => "/var/cache".into(),
        false => env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from),
    };
    let root = caches.join("cdc-testkit");
    fs::create_dir_all(&root).unwrap();
    let lock = File::create(root.join(format!("{name}.lock"))).unwrap();
    lock.lock().unwrap();

    let folder = root.join(name);
    let finished = root.join(format!("{name}.done"));
    if !(finished.exists() && folder.exists()) {
        eprintln!("preparing {} (only the first time)", folder.display());
        let _ = fs::remove_file(&finished);
        let _ = fs::remove_dir_all(&folder);
        fill(&folder);
        File::create(finished).unwrap();
    }
    folder
}

pub(crate) fn is_root() -> bool {
    run(Command::new("id").arg("-u")).trim() == "0"
}

/// Finds a program on `PATH`, or where distributions put servers.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into(), "/usr/libexec".into()]);
    folders.map(|folder| folder.join(program)).find(|candidate| candidate.is_file())
}

/// The installer of conda-forge packages that this machine has.
pub fn conda() -> Option<PathBuf> {
    ["micromamba", "mamba", "conda"].into_iter().find_map(find)
}

/// Installs conda-forge packages, and returns their `bin` folder.
pub fn conda_packages(name: &str, packages: &[&str]) -> PathBuf {
    let prefix = cached(name, |prefix| {
        let installer = conda().unwrap_or_else(|| {
            panic!("installing {packages:?} needs micromamba, mamba or conda on PATH")
        });
        run(Command::new(installer)
            .args(["create", "--yes", "--override-channels", "-c", "conda-forge", "-p"])
            .arg(prefix)
            .args(packages));
    });
    prefix.join("bin")
}

/// They make a JVM start sooner, and leave the cores to the tests.
pub(crate) const QUICK_JVM: [&str; 5] = [
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-Xmn128m",
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
];

/// `java`, `javac` or `mvn`: the machine's own, or else conda-forge's.
pub fn java_tool(name: &str) -> PathBuf {
    find(name).unwrap_or_else(|| conda_packages("java", &["openjdk=17", "maven"]).join(name))
}

/// Fetches the dependencies of a Maven project, given one property, and returns their folder.
pub fn maven_jars(name: &str, pom: &str, property: &str) -> PathBuf {
    cached(name, |jars| {
        let scratch = Scratch::new();
        run(Command::new(java_tool("mvn"))
            .args([
                "--batch-mode",
                "dependency:copy-dependencies",
                &format!("-D{property}"),
                "--file",
            ])
            .arg(scratch.write("pom.xml", pom))
            .arg(format!("-DoutputDirectory={}", jars.display())));
    })
}

/// Unpacks Debian packages and whatever they need that is not installed. It needs no root.
pub fn debian_packages(name: &str, packages: &[&str]) -> PathBuf {
    cached(name, |root| unpack(root, packages, &[]))
}

/// The same from another suite of this machine's Debian mirror, with all that they need, down to
/// the C library.
pub(crate) fn unpack_from_suite(root: &Path, suite: &str, packages: &[&str]) {
    let listing = ["indextargets", "--no-release-info", "--format", "$(REPO_URI)"];
    let mirrors = run(Command::new("apt-get").args(listing));
    let mirror = mirrors.lines().find(|url| url.ends_with("/debian/")).expect("this needs Debian");
    let (scratch, keys) = (Scratch::new(), "/usr/share/keyrings/debian-archive-keyring.gpg");
    let sources =
        scratch.write("sources.list", format!("deb [signed-by={keys}] {mirror} {suite} main"));
    let options = [
        format!("-oDir::Etc::SourceList={}", sources.display()),
        "-oDir::Etc::SourceParts=-".into(),
        format!("-oDir::State::status={}", scratch.write("status", "").display()),
    ];
    unpack(root, packages, &options);
}

fn unpack(root: &Path, packages: &[&str], options: &[String]) {
    assert!(find("apt-get").is_some(), "install MySQL or MariaDB, or put micromamba on PATH");
    let downloads = root.join("downloads");
    ["lists/partial", "archives/partial"]
        .iter()
        .for_each(|folder| fs::create_dir_all(downloads.join(folder)).unwrap());
    let apt = || {
        let mut apt = Command::new("apt-get");
        apt.arg(format!("-oDir::Cache={}", downloads.display()));
        apt.arg(format!("-oDir::State::Lists={}", downloads.join("lists").display()));
        apt.args(["-oDebug::NoLocking=1", "--yes"]).args(options);
        apt
    };
    run(apt().arg("update"));
    run(apt()
        .args(["install", "--download-only", "--reinstall", "--no-install-recommends"])
        .args(packages));
    for entry in fs::read_dir(downloads.join("archives")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "deb") {
            run(Command::new("dpkg").arg("-x").arg(path).arg(root));
        }
    }
    fs::remove_dir_all(downloads).unwrap();
}
