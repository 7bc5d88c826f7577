//! The steps of a verification.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::{sync::Mutex, time::timeout};

use super::{
    comparison::{ComparedCopy, Comparison},
    outcome::{Difference, Verification},
    owner::Owner,
    repairs::Repairs,
    scan::LedgerScan,
    tally::Rules,
};
use crate::{
    checkpoint::Checkpoint,
    error::{Error, Result},
    model::{TableFilter, TableName, TableSchema},
    repair::Repair,
    requests::StoredHold,
    runtime::Pipeline,
    sink::Scan,
    source::{LogEnd, TableReader, TableSession},
};

const LOG_INTERVAL: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(20);

/// The pipeline that runs beside the owner.
pub(super) struct Watched {
    pub(super) pipeline: Pipeline,
    pub(super) reader: Arc<dyn TableReader>,
    pub(super) comparison: Arc<Mutex<Comparison>>,
}

pub(super) struct Verifier {
    watched: Watched,
    owner: Owner,
    session: Box<dyn TableSession>,
    patterns: Vec<String>,
    filter: TableFilter,
    outcome: Verification,
}

type Sources = HashMap<TableName, Arc<TableSchema>>;

impl Verifier {
    pub(super) fn new(watched: Watched, owner: Owner, patterns: Vec<String>) -> Result<Self> {
        let (session, filter) =
            (watched.reader.clone().session(), TableFilter::new(&patterns, &[])?);
        Ok(Self { watched, owner, session, patterns, filter, outcome: Verification::default() })
    }

    pub(super) async fn run(
        mut self,
        repairs: bool,
        report: &mut (dyn FnMut(Difference) + Send),
    ) -> Result<Verification> {
        let ledger = self.watched.comparison.lock().await.ledger.take();
        let outcome = self.steps(repairs, report).await;
        let Self { watched, session, outcome: verification, .. } = self;
        session.close().await;
        // Its failure has been seen, or has come too late to matter.
        let _ = watched.pipeline.shutdown().await;
        drop(watched);
        let counts = ledger.ok_or_else(|| Error::fatal("it has run before"))?.outcome().await?;
        outcome.map(|()| Verification {
            rows: counts.rows,
            rows_in_flux: counts.rows_in_flux,
            ..verification
        })
    }

    async fn steps(
        &mut self,
        repairs: bool,
        report: &mut (dyn FnMut(Difference) + Send),
    ) -> Result<()> {
        self.watched.pipeline.ready().await?;
        // Until then the mirrors may have the schemas from before some DDL that was never seen here.
        self.await_owner().await?;
        if self.must_await_repair(repairs) {
            return Ok(());
        }
        for (_, StoredHold { sink, table, paused }) in self.owner.requests.holds().await? {
            let paused = paused.filter(|_| table.matches(&self.filter));
            let line = |cause| format!("{table}: it is paused in sink {sink}: {cause}");
            self.outcome.skipped.extend(paused.map(line));
        }
        let sources = self.read_source().await?;
        self.watched.comparison.lock().await.is_late = true;
        self.await_owner().await?;
        if self.must_await_repair(repairs) {
            return Ok(());
        }
        self.read_mirrors().await?;
        // A view finds a change's rows by asking the server, so later changes can bear on that.
        for _ in 0..2 {
            let end = self.log_end().await?;
            self.follow_until(|at| end.is_reached(&at.position)).await?;
        }
        let tables = self.comparable(&sources).await?;
        let mended = self.compare(&tables, &sources, report).await?;
        if repairs && self.outcome.differences > 0 {
            mended.request(&self.owner.requests).await?;
            self.await_owner().await?;
        }
        Ok(())
    }

    /// A backlog may give a table's name to another, whose rows would all be taken for extra.
    fn must_await_repair(&mut self, repairs: bool) -> bool {
        let must_wait = repairs && self.outcome.is_pipeline_behind;
        let reason = "every table: a repair needs the pipeline to be running";
        self.outcome.skipped.extend(must_wait.then(|| reason.into()));
        must_wait
    }

    async fn log_end(&mut self) -> Result<Box<dyn LogEnd>> {
        // It may have been idle for hours.
        std::mem::replace(&mut self.session, self.watched.reader.clone().session()).close().await;
        let end = self.session.log_end().await?;
        end.ok_or_else(|| Error::fatal("this source cannot say where its log ends"))
    }

    async fn await_owner(&mut self) -> Result<()> {
        let end = self.log_end().await?;
        tokio::select! {
            has_caught_up = self.owner.catch_up(&*end, &self.filter) => self.outcome.is_pipeline_behind = !has_caught_up?,
            error = failure(&self.watched.pipeline) => return Err(error),
        }
        Ok(())
    }

    async fn follow_until(
        &self,
        is_there: impl Fn(&Checkpoint) -> Result<bool>,
    ) -> Result<Checkpoint> {
        loop {
            match self.watched.pipeline.durable() {
                Some(at) if is_there(&at)? => return Ok(at),
                _ => tokio::select! {
                    () = tokio::time::sleep(POLL) => {}
                    error = failure(&self.watched.pipeline) => return Err(error),
                },
            }
        }
    }

    async fn read_source(&mut self) -> Result<Sources> {
        let pipeline = &self.watched.pipeline;
        pipeline.snapshot(&self.patterns).await?;
        while pipeline.has_requests().await? {
            tokio::select! {
                () = tokio::time::sleep(POLL) => {}
                error = failure(pipeline) => return Err(error),
            }
        }
        tracing::info!("reading the source");
        let at = loop {
            match timeout(LOG_INTERVAL, self.follow_until(|at| Ok(!at.snapshots.has_tables())))
                .await
            {
                Ok(at) => break at?,
                Err(_) => pipeline.status().snapshots().iter().for_each(|it| {
                    tracing::info!("read {} rows of {}", it.rows(), it.table().escape_debug());
                }),
            }
        };
        let tables = self
            .watched
            .reader
            .tables(&at.position)?
            .into_iter()
            .map(|it| (TableName::of(&it), it));
        Ok(tables.filter(|(name, _)| name.matches(&self.filter)).collect())
    }

    async fn read_mirrors(&mut self) -> Result<()> {
        let mut comparison = self.watched.comparison.lock().await;
        comparison.writer.flush().await?;
        let (copies, digests, writer) =
            (comparison.copies.clone(), comparison.digests.clone(), comparison.writer.clone());
        drop(comparison);
        tracing::info!("reading the mirrors");
        for ComparedCopy { number, sink, schema, access, .. } in copies.values() {
            let (table, digests, writer) = (schema.clone(), digests.clone(), writer.clone());
            let mut scan = Scan(Box::new(LedgerScan { copy: *number, table, digests, writer }));
            let outcome = tokio::select! {
                outcome = access.scan(&mut scan) => outcome,
                error = failure(&self.watched.pipeline) => return Err(error),
            };
            scan.0.flush().await?;
            if let Err(error) = outcome {
                self.watched.comparison.lock().await.fail(*sink, schema, &error);
            }
        }
        Ok(())
    }

    /// Notes the others as skipped.
    async fn comparable(&mut self, sources: &Sources) -> Result<Vec<ComparedCopy>> {
        let is_behind = self.outcome.is_pipeline_behind;
        let saved = self.owner.checkpoint().await?;
        let owned = self.watched.reader.tables(&saved.position)?;
        let owned: Sources = owned.into_iter().map(|it| (TableName::of(&it), it)).collect();
        let being_read: HashSet<_> = saved.snapshots.tables().filter(|_| !is_behind).collect();
        let names = |tables: &Sources, table| {
            tables
                .get(table)
                .map(|it| it.columns().iter().map(|it| it.name().to_string()).collect::<Vec<_>>())
        };
        let comparison = self.watched.comparison.lock().await;
        let (mut tables, mut unread) = (Vec::new(), sources.keys().collect::<HashSet<_>>());
        let mut skipped = BTreeSet::new();
        for (name, table) in &comparison.copies {
            unread.remove(&table.source);
            let reason = match comparison.skipped.get(name) {
                Some(reason) => reason,
                None if !owned.contains_key(&table.source) => "the pipeline has yet to capture it",
                None if names(&owned, &table.source) != names(sources, &table.source) => {
                    "the pipeline has other columns for it so far"
                }
                None if being_read.contains(&table.source) => "the pipeline is reading it again",
                None => {
                    tables.push(table.clone());
                    continue;
                }
            };
            skipped.insert(format!("{}: {reason}", name.1));
        }
        if comparison.mirrors.values().all(|mirror| mirror.has_filter) {
            unread.clear();
        }
        let mirrors = || comparison.mirrors.values().map(|it| saved.delivered.of(Some(&it.name)));
        unread.retain(|table| mirrors().any(|delivered| !delivered.excluded.contains(table)));
        let unread = unread
            .into_iter()
            .map(|name| format!("{name}: it is new, or a transform skips its reads"));
        skipped.extend(unread);
        self.outcome.skipped.extend(skipped);
        Ok(tables)
    }

    async fn compare(
        &mut self,
        tables: &[ComparedCopy],
        sources: &Sources,
        report: &mut (dyn FnMut(Difference) + Send),
    ) -> Result<Repairs> {
        // Nothing may be written to the ledger after it has been closed.
        self.watched.pipeline.shutdown().await?;
        let mut comparison = self.watched.comparison.lock().await;
        let mut copies = vec![None; comparison.copy_count as usize];
        for table in tables {
            let source = sources.get(&table.source).filter(|_| !table.schema.key().is_empty());
            let blank = source.map(|source| Repair::of_none(source, &table.schema));
            copies[table.number as usize] = Some((table, blank));
        }
        let rules = copies.iter().map(|copy| {
            let (ComparedCopy { schema, keeps_extras, .. }, ..) = copy.as_ref()?;
            Some(Rules { has_key: !schema.key().is_empty(), keeps_extras: *keeps_extras })
        });
        let (mut wrong_rows, mut repairs) =
            (comparison.writer.close(rules.collect()).await?, Repairs::default());
        while let Some(wrong_row) = wrong_rows.recv().await {
            let Some((ComparedCopy { source, schema, sink, .. }, blank)) = &copies[wrong_row.copy]
            else {
                continue;
            };
            let columns =
                wrong_row.columns.iter().map(|index| schema.columns()[*index].name().into());
            let (table, row) = (schema.full_name().into(), wrong_row.name.clone());
            report(Difference {
                kind: wrong_row.kind,
                sink: sink + 1,
                sink_name: comparison.mirrors[sink].name.clone(),
                table,
                row,
                columns: columns.collect(),
            });
            self.outcome.differences += 1;
            repairs.add(source, blank.as_ref(), *sink, wrong_row);
        }
        Ok(repairs)
    }
}

/// Waits for ever once it has been shut down.
async fn failure(pipeline: &Pipeline) -> Error {
    match pipeline.join().await {
        Ok(()) => std::future::pending().await,
        Err(error) => error,
    }
}
