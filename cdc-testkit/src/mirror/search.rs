//! Compares a database's tables with their indexes.

use std::time::{Duration, Instant};

use crate::{
    Mirror, OpenSearch, TEST_TIMEOUT,
    views::{self, Documents, Oracle, as_text},
};

pub async fn documents(source: &Mirror, search: &OpenSearch, table: &str) -> Option<Documents> {
    let all = search.documents(&format!("{}.{table}", source.name)).await?;
    Some(all.iter().map(|(id, document)| (id.clone(), as_text(document))).collect())
}

/// Between each table that has an `id` and its index. A column that was added may be left out of a
/// document where it is NULL.
pub async fn difference(source: &mut Mirror, search: &OpenSearch) -> Option<String> {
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

/// Waits for a running pipeline to leave no difference.
pub async fn converges(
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
