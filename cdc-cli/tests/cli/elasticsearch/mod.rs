//! The Elasticsearch sink, on OpenSearch.

mod connection;
mod crashes;
mod documents;
mod indexes;

use std::time::{Duration, Instant};

use cdc_testkit::{OpenSearch, Server, TEST_TIMEOUT};

use crate::{
    clickhouse::mirror::Mirror,
    views::{self, Documents, Oracle, as_text},
};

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

async fn documents(source: &Mirror, search: &OpenSearch, table: &str) -> Option<Documents> {
    let all = search.documents(&format!("{}.{table}", source.name)).await?;
    Some(all.iter().map(|(id, document)| (id.clone(), as_text(document))).collect())
}

/// Between each table that has an `id` and its index. A column that was added may be left out of a
/// document where it is NULL.
pub(crate) async fn difference(source: &mut Mirror, search: &OpenSearch) -> Option<String> {
    let columns = format!("FROM information_schema.columns WHERE table_schema = '{}'", source.name);
    let sql = format!("SELECT table_name {columns} AND column_name = 'id' AND table_name <> 'bag'");
    for table in source.session.texts(&sql).await {
        let names = source
            .session
            .texts(&format!("SELECT column_name {columns} AND table_name = '{table}'"))
            .await;
        let (sql, names) = (
            format!("SELECT id, {} FROM {table}", names.join(", ")),
            Vec::from_iter(names.iter().map(|it| &**it)),
        );
        let mut expected =
            Oracle { scalars: (&names, &sql), arrays: &[] }.ask(&mut source.session).await;
        let Some(mut actual) = documents(source, search, &table).await else {
            return Some(format!("{table} has no index"));
        };
        for document in actual.values_mut().chain(expected.values_mut()) {
            document
                .as_object_mut()
                .unwrap()
                .retain(|name, it| !it.is_null() || !names.contains(&&**name));
        }
        if let Some(difference) = views::difference(&actual, &expected) {
            return Some(format!("{table}: {difference}"));
        }
    }
    None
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

/// Waits for a running pipeline to leave no difference.
pub(crate) async fn converges(
    source: &mut Mirror,
    mut difference: impl AsyncFnMut(&mut Mirror) -> Option<String>,
) {
    let started = Instant::now();
    while let Some(difference) = difference(source).await {
        let log = source.project.folder.read("log");
        assert!(
            started.elapsed() < TEST_TIMEOUT && !log.contains("\nerror: "),
            "{difference}\n{log}"
        );
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
