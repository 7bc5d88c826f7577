//! Keeps one document for each user in Elasticsearch, with the names of that user's roles.
//!
//! `cargo run --bin search -- mysql://user:password@127.0.0.1:3306 shop http://127.0.0.1:9200`

use cdc_core::{Error, FileOffsetStore, Pipeline, Result};
use cdc_mysql::MySqlSource;
use cdc_sinks::{ElasticsearchSink, ElasticsearchTable};
use cdc_transforms::JoinView;

const USERS_WITH_ROLES: &str = "
    SELECT u.id, u.name, r.name AS roles
    FROM users u
    LEFT JOIN user_role ur ON ur.user_id = u.id
    LEFT JOIN roles r ON r.id = ur.role_id";

#[tokio::main]
async fn main() -> Result<()> {
    let [_, mysql, database, elasticsearch] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(Error::fatal("usage: search MYSQL_URL DATABASE ELASTICSEARCH_URL"));
    };
    let view = JoinView::new(&format!("{database}.people"), ["id"], USERS_WITH_ROLES)?;
    let people =
        ElasticsearchTable::matching("*.people")?.index("people")?.mapping("roles", "keyword")?;

    // The three tables are captured for the view, and only the view is delivered.
    let pipeline = Pipeline::builder("search")
        .source(MySqlSource::new(mysql)?)
        .view(view)
        .sink(ElasticsearchSink::new(elasticsearch)?.table(people))
        .offsets(FileOffsetStore::new("state"))
        .spawn();

    tokio::select! {
        outcome = pipeline.join() => outcome,
        _ = tokio::signal::ctrl_c() => pipeline.shutdown().await,
    }
}
