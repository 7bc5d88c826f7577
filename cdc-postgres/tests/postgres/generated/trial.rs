//! One database, with a pipeline and its copy, on which a script is played step by step.

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use cdc_core::{MemoryOffsetStore, Pipeline, PipelineBuilder, sink_fn};
use cdc_postgres::PostgresSource;
use cdc_testkit::{Postgres, Server, Session, TEST_TIMEOUT};
use tokio::{runtime::Runtime, sync::watch};

use crate::{capture::version, copy::Copy};

#[derive(Clone)]
pub(super) enum Step {
    /// The server may refuse it. In a transaction that leaves no trace but dead rows.
    Sql(String),
    /// The same in a savepoint, which gives it a transaction id of its own.
    Savepoint(String),
    Begin,
    Commit,
    Rollback,
    Start,
    /// The sink takes so many more batches, and the pipeline then falls behind.
    Stall(usize),
    Resume,
    Crash,
    /// A running pipeline must get there by itself. Otherwise one is run until it is caught up.
    Compare,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sql(sql) => write!(f, "{sql};"),
            Self::Savepoint(sql) => write!(f, "SAVEPOINT s; {sql}; RELEASE s;"),
            Self::Begin => f.write_str("BEGIN;"),
            Self::Commit => f.write_str("COMMIT;"),
            Self::Rollback => f.write_str("ROLLBACK;"),
            Self::Start => f.write_str("-- start"),
            Self::Stall(batches) => write!(f, "-- stall after {batches} batches"),
            Self::Resume => f.write_str("-- resume"),
            Self::Crash => f.write_str("-- crash"),
            Self::Compare => f.write_str("-- compare"),
        }
    }
}

/// A pipeline with a runtime of its own, so that it can be ended with no last words.
struct Running(Pipeline, Option<Runtime>);

impl Drop for Running {
    fn drop(&mut self) {
        self.1.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

pub(super) struct Trial {
    url: String,
    /// The URL of another database.
    elsewhere: String,
    name: String,
    source: PostgresSource,
    store: MemoryOffsetStore,
    copy: Arc<Mutex<Copy>>,
    /// How many more batches the sink takes.
    allowance: watch::Sender<usize>,
    running: Option<Running>,
    pub(super) session: Session,
    is_in_transaction: bool,
    rereads_after_partitions: bool,
}

async fn connect(url: &str) -> Session {
    let mut session = Session::to(url).await;
    // A stalled read can hold a lock.
    session.execute("SET search_path = made; SET TimeZone = UTC; SET lock_timeout = 500").await;
    session
}

impl Trial {
    /// With `has_publication` it reads one of all tables, and otherwise keeps its own.
    pub(super) async fn new(server: &Postgres, has_publication: bool) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("generated_{}", COUNT.fetch_add(1, Ordering::Relaxed));
        server.database(&name).await;
        let url = server.url_of(&name);
        let mut session = connect(&url).await;
        session.each(&["CREATE SCHEMA made", include_str!("setup.sql")]).await;
        let mut source = PostgresSource::new(&url).unwrap().tables(["made.*"]);
        if has_publication {
            let generated = if version(&mut session).await >= 18 {
                ", publish_generated_columns = stored"
            } else {
                ""
            };
            let create = format!(
                "CREATE PUBLICATION theirs FOR ALL TABLES WITH (publish_via_partition_root = true{generated})"
            );
            session.execute(&create).await;
            source = source.publication("theirs");
        }
        let mut trial = Self {
            url,
            elsewhere: server.url_of("postgres"),
            name,
            source,
            store: MemoryOffsetStore::new(),
            copy: Arc::default(),
            allowance: watch::Sender::new(usize::MAX),
            running: None,
            session,
            is_in_transaction: false,
            rereads_after_partitions: has_publication,
        };
        trial.compare().await.unwrap();
        trial
    }

    /// The server's error, if it cannot decode its own log for any reader. Its decoder has such a
    /// fault after some DDL in a savepoint that is rolled back.
    pub(super) async fn decoding_error(&mut self) -> Option<String> {
        (self.running, self.session) = (None, connect(&self.url).await);
        let slot = "FROM pg_replication_slots WHERE database = current_database()";
        self.session.until(&format!("SELECT {slot} AND NOT active")).await;
        let peek = format!(
            "SELECT (SELECT count(*) FROM pg_logical_slot_peek_binary_changes(slot_name, NULL, NULL, 'proto_version', '1',
               'publication_names', (SELECT string_agg(quote_ident(pubname), ',') FROM pg_publication))) {slot}"
        );
        self.session.try_execute(peek).await.err().map(|error| error.to_string())
    }

    pub(super) async fn end(mut self, server: &Postgres) {
        self.running = None;
        let drop = format!("DROP DATABASE {} (FORCE)", self.name);
        cdc_testkit::eventually("the slot is free", async || {
            // A fault of its decoder can have restarted the server.
            let Ok(mut session) = Session::open(&server.url_of("postgres")).await else {
                return false;
            };
            session.try_execute(&drop).await.is_ok()
        })
        .await;
    }

    /// Returns whether the step was a statement that the server took, or else what went wrong.
    pub(super) async fn play(&mut self, step: &Step) -> Result<bool, String> {
        match step {
            Step::Sql(sql) | Step::Savepoint(sql) if !self.is_in_transaction => {
                return Ok(self.session.try_execute(sql).await.is_ok());
            }
            Step::Savepoint(sql) => return Ok(self.in_savepoint(sql, "RELEASE s").await),
            Step::Sql(sql) if self.in_savepoint(sql, "ROLLBACK TO s; RELEASE s").await => {
                if self.session.try_execute(sql).await.is_ok() {
                    return Ok(true);
                }
                self.session.execute("ROLLBACK; BEGIN").await;
            }
            Step::Sql(_) => {}
            Step::Begin | Step::Commit | Step::Rollback => {
                self.session.execute(&step.to_string()).await;
                self.is_in_transaction = matches!(step, Step::Begin);
            }
            Step::Start if self.running.is_none() => {
                let running = self.spawn(self.builder());
                running.0.ready().await.map_err(|error| error.to_string())?;
                self.running = Some(running);
            }
            Step::Start => {}
            Step::Stall(batches) => drop(self.allowance.send_replace(*batches)),
            Step::Resume => drop(self.allowance.send_replace(usize::MAX)),
            Step::Crash => {
                self.running = None;
                self.allowance.send_replace(usize::MAX);
            }
            Step::Compare => self.compare().await?,
        }
        Ok(false)
    }

    async fn in_savepoint(&mut self, sql: &str, end: &str) -> bool {
        self.session.execute("SAVEPOINT s").await;
        let is_taken = self.session.try_execute(sql).await.is_ok();
        self.session.execute(if is_taken { end } else { "ROLLBACK TO s; RELEASE s" }).await;
        is_taken
    }

    fn builder(&self) -> PipelineBuilder {
        let (copy, allowance) = (self.copy.clone(), self.allowance.clone());
        let sink = sink_fn(move |batch| {
            let (copy, allowance) = (copy.clone(), allowance.clone());
            async move {
                // It is applied, and not acknowledged.
                copy.lock().unwrap().apply(&batch);
                drop(allowance.subscribe().wait_for(|batches| *batches > 0).await);
                allowance.send_modify(|batches| *batches = batches.saturating_sub(1));
                Ok(())
            }
        });
        Pipeline::builder(&self.name)
            .source(self.source.clone())
            .offsets(self.store.clone())
            .reread_after_partitions(self.rereads_after_partitions)
            .sink(sink)
    }

    fn spawn(&self, pipeline: PipelineBuilder) -> Running {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let pipeline = {
            let _entered = runtime.enter();
            pipeline.spawn()
        };
        Running(pipeline, Some(runtime))
    }

    async fn compare(&mut self) -> Result<(), String> {
        // A session reports its statistics when it ends, and catching up waits for those that have not.
        (self.session, self.is_in_transaction) = (Session::to(&self.elsewhere).await, false);
        self.allowance.send_replace(usize::MAX);
        // On a busy machine, surveys can be a minute apart.
        let (started, limit) = (Instant::now(), TEST_TIMEOUT);
        if self.running.is_none() {
            let running = self.spawn(self.builder().until_caught_up());
            let outcome = tokio::time::timeout(limit, running.0.join()).await;
            outcome
                .map_err(|_| format!("it did not catch up: {:?}", running.0.status().warnings()))?
                .map_err(|error| error.to_string())?;
        }
        self.session = connect(&self.url).await;
        loop {
            let copy = self.copy.lock().map_err(|_| "the copy refused an event")?.clone();
            let Some(difference) = copy.difference(&mut self.session).await else { return Ok(()) };
            let Some(Running(pipeline, _)) =
                self.running.as_ref().filter(|_| started.elapsed() < limit)
            else {
                return Err(difference);
            };
            if let Ok(Err(error)) =
                tokio::time::timeout(Duration::from_millis(50), pipeline.join()).await
            {
                return Err(error.to_string());
            }
        }
    }
}
