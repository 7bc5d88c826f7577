//! A database with a pipeline and a copy, for tests of what the copy ends up with.

use cdc_core::{Batch, SnapshotMode};
use cdc_postgres::PostgresSource;
use cdc_testkit::{Capture, Postgres, Server, Session, capture::lines, eventually};
use futures::FutureExt;

use crate::{capture::source, copy::Copy};

pub(crate) struct Mirrored {
    pub(crate) capture: Capture<PostgresSource>,
    pub(crate) session: Session,
    pub(crate) copy: Copy,
}

impl Mirrored {
    /// Makes a database, runs `setup` in it, and copies it with the default settings.
    pub(crate) async fn new(server: &Postgres, database: &str, setup: &str) -> Self {
        let mut session = server.database(database).await;
        session.execute(setup).await;
        let mut mirrored = Self::unstarted(database, source(server, database), session);
        mirrored.catch_up().await;
        mirrored
    }

    pub(crate) fn unstarted(name: &str, source: PostgresSource, session: Session) -> Self {
        let mut capture = Capture::with_snapshots(name, source);
        capture.memory = 16 << 20;
        Self { capture, session, copy: Copy::default() }
    }

    pub(crate) fn without_snapshots(mut self) -> Self {
        self.capture.mode = SnapshotMode::Never;
        self
    }

    /// Runs until it is caught up, asserts that the copy is equal, and returns what was delivered.
    pub(crate) async fn catch_up(&mut self) -> Vec<String> {
        let batches = self.capture.batches().await;
        batches.iter().for_each(|batch| self.copy.apply(batch));
        let delivered: Vec<_> = batches.iter().flat_map(lines).collect();
        assert_eq!(self.copy.difference(&mut self.session).await, None, "after {delivered:#.99?}");
        delivered
    }

    /// The same after these transactions. Returns how many rows were read.
    pub(crate) async fn reads_after(&mut self, statements: &[&str]) -> usize {
        let before = self.copy.reads;
        self.session.each(statements).await;
        self.catch_up().await;
        self.copy.reads - before
    }

    /// Takes in a live stream until the copy is equal.
    pub(crate) async fn converge(&mut self, stream: &mut cdc_core::ChangeStream) {
        eventually("the copy is equal", async || {
            while let Some(batch) = stream.try_next().now_or_never() {
                let batch: Batch = batch.unwrap().unwrap();
                self.copy.apply(&batch);
                stream.commit(&batch);
            }
            self.copy.difference(&mut self.session).await.is_none()
        })
        .await;
    }
}
