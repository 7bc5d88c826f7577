//! The Elasticsearch sink, on OpenSearch.

mod connection;
mod crashes;
mod documents;
mod indexes;
mod releases;

use cdc_testkit::{Mirror, OpenSearch, Server, search::difference, views};

/// `rest` continues the sink's section, and `$db` in it is the database.
fn configure(source: &Mirror, url: &str, rest: &str) {
    let sink = format!("[[sinks]]\ntype = 'elasticsearch'\nurl = '{url}'\n{rest}");
    views::configure(source, &format!("tables = ['$db.*']\nexclude_tables = ['$db.bag']\n{sink}"));
}

/// A database, and a pipeline to the shared server that has not run.
async fn indexing(server: &impl Server, name: &str, setup: &str, rest: &str) -> Mirror {
    let source = Mirror::of(server, name, setup).await;
    configure(&source, &OpenSearch::shared().url(), rest);
    source
}

/// Runs statements and catches up. Asserts that the indexes are right, and returns the log.
async fn follow(source: &mut Mirror, statements: &[&str]) -> String {
    source.each(statements).await;
    let log = source.catch_up();
    if let Some(difference) = difference(source, OpenSearch::shared()).await {
        panic!("{difference}\nafter {statements:?}\n{log}");
    }
    log
}
