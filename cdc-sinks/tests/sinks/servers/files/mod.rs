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

use cdc_sinks::HiveEngine;
use cdc_testkit::{Mirror, Project, Server, Spark};

use self::stores::Store;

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

/// The statements for Spark that merge the first sink's logs, `full` or `incremental`.
fn script(project: &Project, merge: &str) -> String {
    let statements = project.call(async |config| {
        let script = config.hive_scripts()?.remove(0).1;
        match merge {
            "full" => script.full_merge(HiveEngine::Spark).await,
            _ => script.incremental_merge(HiveEngine::Spark).await,
        }
    });
    statements.join(";")
}

/// Runs the full merge of this sink into the databases that the template names.
async fn merge_into(project: &Project, sink: usize, engine: HiveEngine, database: &str) {
    let statements = project.call(async |config| {
        config.hive_scripts()?.remove(sink).1.database(database)?.full_merge(engine).await
    });
    Spark::shared().run(&statements.join(";")).await;
}

/// Catches up, merges, and asserts that each table is the source's. Returns the pipeline's log.
async fn check(source: &mut Mirror, merge: &str) -> String {
    let log = source.catch_up();
    Spark::shared().run(&script(&source.project, merge)).await;
    oracle::assert_equal(source, oracle::Text::Whole).await;
    log
}
