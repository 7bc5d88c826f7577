//! The files sink, and the SQL that merges its files.

mod config;
mod crashes;
mod layout;
mod merges;
mod messages;
mod oracle;
mod owners;
mod stores;
mod values;

use cdc_testkit::{Server, Spark, run};

use self::stores::Store;
use crate::{clickhouse::mirror::Mirror, project::Project};

/// A database, and a pipeline from it to the folder `lake` that has not run.
async fn capture(server: &impl Server, name: &str, setup: &str, rest: &str) -> Mirror {
    let source = Mirror::of(server, name, setup).await;
    configure(&source, "lake", rest);
    source
}

/// `rest` continues the sink's section.
fn configure(source: &Mirror, url: &str, rest: &str) {
    let config = format!(
        "name = '$db'\n[source]\nurl = '{}'\ntables = ['$db.*']\n\
         [[sinks]]\ntype = 'files'\nurl = '{url}'\n{rest}",
        source.source_url
    );
    source.project.folder.write("cdc.toml", config.replace("$db", &source.name));
}

fn lake(project: &Project) -> Store {
    Store::Local(project.folder.join("lake"))
}

/// What `cdc hive` prints, for Spark unless the arguments say otherwise.
fn script(project: &Project, arguments: &str) -> String {
    let engine = if arguments.contains("--engine") { "" } else { "--engine spark" };
    run(project.command("hive").args(format!("{engine} {arguments}").split_whitespace()))
}

/// Catches up, merges, and asserts that each table is the source's. Returns the pipeline's log.
async fn check(source: &mut Mirror, merge: &str) -> String {
    let log = source.catch_up();
    Spark::shared().run(&script(&source.project, &format!("--merge {merge}"))).await;
    oracle::assert_equal(source, oracle::Text::Whole).await;
    log
}
