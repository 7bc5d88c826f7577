//! The handle that reloads a pipeline.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use cdc_core::*;
use cdc_mysql::MySqlSource;
use cdc_testkit::{
    MySql,
    capture::{assert_fatal, next_lines},
    shop::{SKU, shop},
    soon,
};
use cdc_transforms::{Columns, RenameTables};

fn keeping(columns: &[&str]) -> Vec<Box<dyn Transform>> {
    vec![Box::new(Columns::keep(columns.iter().copied()))]
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_with_no_store_takes_new_transforms_and_no_new_source() {
    let mut shop = shop(MySql::shared(), "handle", SKU).await;
    let source = MySqlSource::new(&shop.source_url).unwrap();
    let mut stream = Pipeline::builder("handle").source(source.clone()).stream().await.unwrap();
    let reloader = stream.reloader();
    assert_fatal(reloader.reload(keeping(&["id", "nope"])).await.unwrap_err(), "no column nope");
    assert_fatal(
        reloader.reload_with_source(source, Vec::new()).await.unwrap_err(),
        "an offset store",
    );

    let edit = async {
        reloader.reload(keeping(&["id", "name", "stock"])).await.unwrap();
        shop.each(&["INSERT INTO sku VALUES (1, 'a', 2, 3)"]).await;
    };
    let ((), lines) = tokio::join!(edit, next_lines(&mut stream, 2));
    assert_eq!(
        lines,
        [r#"alter sku [DropColumn("price")]"#, r#"insert sku [Int(1), Text("a"), Int(2)]"#]
    );
    stream.close().await.unwrap();
    assert_fatal(reloader.reload(Vec::new()).await.unwrap_err(), "has stopped");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_enters_the_filter_is_announced_and_read() {
    let mut shop =
        shop(MySql::shared(), "entering", &format!("{SKU}; CREATE TABLE bin LIKE sku")).await;
    shop.each(&["INSERT INTO sku VALUES (1, 'a', 2, 3)", "INSERT INTO bin VALUES (7, 'b', 8, 9)"])
        .await;
    let source = MySqlSource::new(&shop.source_url).unwrap();
    let builder =
        Pipeline::builder("entering").source(source.clone().tables(["entering_mysql.sku"]));
    let builder = builder.transform(Columns::keep(["id"])).offsets(MemoryOffsetStore::new());
    let mut stream = builder.stream().await.unwrap();
    assert_eq!(next_lines(&mut stream, 1).await, ["read sku [Int(1)]"]);

    let (reloader, twin) = (stream.reloader(), source.clone());
    let reload =
        tokio::spawn(async move { reloader.reload_with_source(source, keeping(&["id"])).await });
    assert_eq!(next_lines(&mut stream, 2).await, ["create bin unlogged", "read bin [Int(7)]"]);
    soon(reload).await.unwrap().unwrap();

    let rename = |from: &str, to: &str| {
        let renaming = RenameTables::to(&format!("entering_mysql.{to}")).unwrap();
        Box::new(renaming.tables([format!("entering_mysql.{from}")])) as _
    };
    let swap = vec![rename("sku", "spare"), rename("bin", "sku"), rename("spare", "bin")];
    let refusal = soon(stream.reloader().reload_with_source(twin, swap)).await.unwrap_err();
    assert_fatal(refusal, "would swap names");
    shop.each(&["DELETE FROM bin"]).await;
    assert_eq!(next_lines(&mut stream, 1).await, ["delete bin [Int(7)]"]);
}

/// Fails on its first schema change, as if it had crashed just after applying it.
struct Forgetful(Arc<AtomicBool>, tokio::sync::mpsc::UnboundedSender<String>);

#[async_trait]
impl Sink for Forgetful {
    async fn write(&mut self, batch: Batch) -> Result<()> {
        for event in batch.events() {
            if let Event::Schema(meta, change) = event {
                self.1.send(format!("{} {:?}", meta.id(), change.steps())).unwrap();
                if !self.0.swap(true, Ordering::SeqCst) {
                    return Err(Error::transient("gone"));
                }
            }
        }
        Ok(())
    }

    async fn flush(&mut self, _at: &Checkpoint) -> Result<Flushed> {
        Ok(Flushed::done())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn its_schema_change_replays_with_the_same_id_and_a_like_one_later_has_another() {
    let shop = shop(MySql::shared(), "replayed", SKU).await;
    let (sender, mut told) = tokio::sync::mpsc::unbounded_channel();
    let builder = Pipeline::builder("replayed").source(MySqlSource::new(&shop.source_url).unwrap());
    let pipeline =
        builder.sink(Forgetful(Arc::default(), sender)).offsets(MemoryOffsetStore::new()).spawn();
    pipeline.ready().await.unwrap();
    for transforms in
        [keeping(&["id", "name", "stock"]), Vec::new(), keeping(&["id", "name", "stock"])]
    {
        soon(pipeline.reloader().reload(transforms)).await.unwrap();
    }
    let told: Vec<_> = std::iter::from_fn(|| told.try_recv().ok()).collect();
    let steps: Vec<_> = told.iter().map(|it| it.split_once(' ').unwrap().1).collect();
    let (dropped, added) = (r#"[DropColumn("price")]"#, r#"[AddColumn("price")]"#);
    assert_eq!(steps, [dropped, dropped, added, dropped]);
    assert!(told[0] == told[1] && told[0] != told[3], "{told:?}");
}
