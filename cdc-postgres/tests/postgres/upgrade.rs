//! A checkpoint of format 1, for tables on a live server.

use cdc_core::{Checkpoint, MemoryOffsetStore, OffsetStore, Pipeline, Position, StoreContext};
use cdc_testkit::{
    Postgres, Server, Session,
    capture::{catch_up, lines},
};
use serde_json::{Value, json};

use crate::{capture::source, copy::Copy};

const TABLES: &str = "CREATE TABLE kept (id int PRIMARY KEY, a int); CREATE TABLE altered (LIKE kept INCLUDING ALL); \
    CREATE TABLE parted (LIKE kept INCLUDING ALL) PARTITION BY RANGE (id); \
    CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (9); \
    INSERT INTO kept VALUES (1, 1); INSERT INTO altered VALUES (1, 1); INSERT INTO parted VALUES (1, 1)";

/// What format 1 has in place of a baseline.
async fn storage(session: &mut Session, oid: &str) -> Value {
    let sql = format!(
        "SELECT json_build_object('attached', '[]'::json,
           'files', ARRAY(SELECT json_build_array(oid::int8, relfilenode::int8) FROM pg_class
                          WHERE relkind = 'r' AND {oid} IN (oid, pg_partition_root(oid))),
           'columns_stamp', (SELECT sum(xmin::text::int8) FROM pg_attribute WHERE attrelid = {oid}),
           'memberships', ARRAY(SELECT oid::int8 FROM pg_publication_rel WHERE prrelid = {oid}))"
    );
    session.text(&sql).await.parse().unwrap()
}

async fn in_format_1(checkpoint: &Checkpoint, session: &mut Session) -> Checkpoint {
    let [state, mut schemas] =
        [&checkpoint.state(), checkpoint.schemas()].map(|it| it.parse::<Value>().unwrap());
    let mut tables = schemas["value"]["tables"].take();
    for (oid, table) in tables.as_object_mut().unwrap() {
        table.as_object_mut().unwrap().remove("baseline").unwrap();
        table["storage"] = storage(session, oid).await;
    }
    let schemas =
        json!({"source": "Postgres", "format": 1, "value": {"revision": 0, "tables": tables}});
    let cursor = state["cursor"].as_str().unwrap().replace(r#""format":2"#, r#""format":1"#);
    Checkpoint::at(Position::new(&cursor, checkpoint.summary(), schemas.to_string()))
}

#[tokio::test]
async fn only_what_changed_during_the_upgrade_is_read() {
    let (server, store, mut copy) = (Postgres::shared(), MemoryOffsetStore::new(), Copy::default());
    let mut session = server.database("upgraded").await;
    session.execute(TABLES).await;
    let mut run = async || {
        let pipeline =
            Pipeline::builder("upgraded").source(source(server, "upgraded")).offsets(store.clone());
        let (batches, outcome) = catch_up(pipeline).await;
        outcome.unwrap();
        batches.iter().for_each(|batch| copy.apply(batch));
        batches.iter().flat_map(lines).filter(|it| it.starts_with("read")).collect::<Vec<_>>()
    };
    run().await;
    let mut lease = store.acquire(&StoreContext::new("upgraded")).await.unwrap();
    let old = in_format_1(&lease.load().await.unwrap().unwrap(), &mut session).await;
    lease.save(&old).await.unwrap();
    drop(lease);

    session
        .execute(
            "INSERT INTO kept VALUES (2); ALTER TABLE altered ALTER a TYPE int USING a + 1; \
             CREATE TABLE high (LIKE parted); INSERT INTO high VALUES (9, 9); ALTER TABLE parted ATTACH PARTITION high DEFAULT",
        )
        .await;
    let mut reads = run().await;
    reads.sort();
    assert_eq!(reads, ["read altered [Int(1), Int(2)]", "read parted [Int(9), Int(9)]"]);
    assert_eq!(copy.difference(&mut session).await, None);
}
