//! A sink from outside, whose scan lets a test act at the worst moment.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use cdc_core::{
    AdminContext, Batch, Checkpoint, Flushed, MemoryOffsetStore, Mirror, MirrorTable, OffsetStore,
    Pipeline, PipelineBuilder, Result, Row, Scan, Sink, StoreContext, TableSchema, Value,
    Verification, async_trait,
};
use cdc_mysql::MySqlSource;
use cdc_testkit::{MySql, Server, Session, eventually, soon};

type Stored = (u64, Vec<String>);

/// Keeps one table, with each value as text.
#[derive(Clone)]
struct InMemory {
    rows: Arc<Mutex<BTreeMap<String, Stored>>>,
    /// Held to make the sink lag.
    turn: Arc<tokio::sync::Mutex<()>>,
    url: String,
    store: MemoryOffsetStore,
    /// Run at the source as a scan starts, which then waits for the row 0 to be as they leave it.
    before_scan: &'static str,
    /// With none, a removal hangs.
    before_removal: &'static str,
}

impl InMemory {
    async fn of(name: &str) -> (Self, Pipeline, Session) {
        let mut session = MySql::shared().database(name).await;
        session.execute("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (0, 0), (1, 1), (2, 2), (3, 3)").await;
        let ((rows, turn, store), url) = (Default::default(), MySql::shared().url_of(name));
        let sink = Self { rows, turn, url, store, before_scan: "", before_removal: "" };
        let owner = sink.builder().spawn();
        eventually("it is loaded", async || sink.values().len() == 4).await;
        (sink, owner, session)
    }

    fn builder(&self) -> PipelineBuilder {
        Pipeline::builder("outside")
            .source(MySqlSource::new(&self.url).unwrap())
            .sink(self.clone())
            .offsets(self.store.clone())
    }

    fn values(&self) -> Vec<String> {
        self.rows.lock().unwrap().values().map(|(_, row)| row.join(" ")).collect()
    }

    fn first_version(&self) -> Option<u64> {
        self.rows.lock().unwrap().get("id=0").map(|(version, _)| *version)
    }

    fn plant(&self, id: &str, n: &str) {
        self.rows.lock().unwrap().insert(format!("id={id}"), (1, vec![id.into(), n.into()]));
    }

    async fn verify(&self) -> (Vec<String>, Verification) {
        let mut wrong = Vec::new();
        let found = soon(
            self.builder().verify(["*"], |it| wrong.push(format!("{} {}", it.kind(), it.row()))),
        )
        .await;
        wrong.sort();
        (wrong, found.unwrap())
    }

    async fn write_at_source(&self, sql: &str) {
        Session::to(&self.url).await.execute(sql).await;
    }
}

#[async_trait]
impl Sink for InMemory {
    async fn write(&mut self, batch: Batch) -> Result<()> {
        let _turn = self.turn.lock().await;
        let mut rows = self.rows.lock().unwrap();
        for change in batch.changes() {
            let key = change.key().to_string();
            match change.after().map(|row| row.values().map(|it| it.to_string()).collect()) {
                Some(row) => rows.insert(key, (change.meta().version(), row)),
                None => rows.remove(&key),
            };
        }
        Ok(())
    }

    async fn flush(&mut self, _: &Checkpoint) -> Result<Flushed> {
        Ok(Flushed::done())
    }

    fn mirror(&self) -> Option<Arc<dyn Mirror>> {
        Some(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Mirror for InMemory {
    async fn table(
        &self,
        _: &AdminContext,
        _: &Arc<TableSchema>,
    ) -> Result<Option<Box<dyn MirrorTable>>> {
        Ok(Some(Box::new(self.clone())))
    }
}

#[async_trait]
impl MirrorTable for InMemory {
    fn write_id(&self, key: Row<'_>, out: &mut Vec<u8>) -> Result<()> {
        out.extend(key.to_string().bytes());
        Ok(())
    }

    fn write_value(&self, _: usize, value: Value<'_>, out: &mut Vec<u8>) -> Result<()> {
        out.extend(value.to_string().bytes());
        Ok(())
    }

    async fn scan(&self, out: &mut Scan) -> Result<()> {
        if !self.before_scan.is_empty() {
            let earlier = self.first_version();
            self.write_at_source(self.before_scan).await;
            while self.first_version() <= earlier {
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            }
        }
        let rows = self.rows.lock().unwrap().clone();
        for (id, (version, row)) in &rows {
            out.push(id.as_bytes(), *version, id, row.iter().take(2).map(|it| Some(it.as_bytes())))
                .await?;
        }
        Ok(())
    }

    async fn remove(&self, gone: &[(Vec<u8>, u64)], _: u64) -> Result<()> {
        if self.before_removal.is_empty() {
            std::future::pending::<()>().await;
        } else {
            self.write_at_source(self.before_removal).await;
        }
        self.rows
            .lock()
            .unwrap()
            .retain(|id, (version, _)| !gone.contains(&(id.as_bytes().into(), *version)));
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_that_change_between_the_two_reads_are_not_listed() {
    let (sink, _owner, _) = InMemory::of("between").await;
    sink.plant("3", "30");
    let before_scan =
        "DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (4, 4); UPDATE t SET n = 9 WHERE id = 0";
    let (wrong, found) = InMemory { before_scan, ..sink }.verify().await;
    assert_eq!((wrong, found.rows(), found.rows_in_flux()), (vec!["different id=3".into()], 2, 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sink_that_lags_is_waited_for() {
    let (sink, owner, mut session) = InMemory::of("lagging").await;
    let turn = sink.turn.lock().await;
    session
        .execute("DELETE FROM t WHERE id = 1; UPDATE t SET n = 9; INSERT INTO t VALUES (4, 4)")
        .await;
    let release = async {
        eventually("the lag shows", async || owner.status().lag_bytes().is_some_and(|it| it > 0))
            .await;
        drop(turn);
    };
    let ((wrong, found), ()) = tokio::join!(sink.verify(), release);
    assert!(
        wrong.is_empty() && found.is_ok() && found.rows() == 4 && !found.is_pipeline_behind(),
        "{wrong:?} {found:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_is_altered_or_truncated_meanwhile_is_skipped() {
    let (sink, _owner, _) = InMemory::of("meanwhile").await;
    for (before_scan, reason) in [
        ("TRUNCATE t; INSERT INTO t VALUES (0, 5)", "it was truncated or replaced meanwhile"),
        ("ALTER TABLE t ADD m int; UPDATE t SET n = 6", "its definition changed meanwhile"),
    ] {
        let (wrong, found) = InMemory { before_scan, ..sink.clone() }.verify().await;
        assert!(wrong.is_empty() && !found.is_ok(), "{wrong:?}");
        assert_eq!(found.skipped(), [format!("meanwhile.t: {reason}")]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repair_survives_a_crash_and_loses_to_newer_writes() {
    let (sink, owner, mut session) = InMemory::of("overtaken").await;
    [("1", "10"), ("2", "20"), ("7", "70"), ("8", "80")]
        .into_iter()
        .for_each(|(id, n)| sink.plant(id, n));
    let crash = async {
        let cx = StoreContext::new("outside");
        eventually("it is asked", async || !sink.store.requests(&cx).await.unwrap().is_empty())
            .await;
        drop(owner);
        session.execute("INSERT INTO t VALUES (7, 7)").await;
        let before_removal = "INSERT INTO t VALUES (8, 8); DELETE FROM t WHERE id = 2";
        InMemory { before_removal, ..sink.clone() }.builder().spawn()
    };
    let (found, _owner) = tokio::join!(soon(sink.builder().repair(["*"], drop)), crash);
    assert_eq!(found.unwrap().differences(), 4);
    eventually("it is mended", async || sink.values() == ["0 0", "1 1", "3 3", "7 7", "8 8"]).await;
    assert!(sink.verify().await.1.is_ok());
}
