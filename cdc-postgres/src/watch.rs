//! Polls the server beside the stream, for new tables, DDL and settings that the stream does not
//! report.

use std::{
    collections::{BTreeMap, HashSet},
    convert::Infallible,
    time::{Duration, Instant},
};

use cdc_core::{Error, ErrorKind, Finding, Result, SourceContext};
use tokio::sync::{Mutex, watch};

use crate::{
    check,
    client::{Connection, SessionKind},
    names::Names,
    poll::{self, Counts, Writes},
    publication::PublicationChange,
    schema::{ObservedTable, name_versions},
    selection::{Selection, UnloggedPolicy},
    server::Server,
    slot::Slot,
    survey::{Survey, TableTree},
    tables::Tables,
    transactions::PgSnapshot,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// Surveys take at most one part in so many of a server process's time.
const SURVEY_SHARE: u32 = 100;
/// How many a first run publishes at once.
const TABLES_PER_COMMIT: usize = 100;

/// By oid, for each table that matches the filter.
pub(crate) type TableVersions = BTreeMap<u32, TableVersion>;

/// A summary of a table that changes whenever the catalog must be read for it again.
#[derive(Clone, PartialEq)]
pub(crate) struct TableVersion {
    pub(crate) digest: u64,
    pub(crate) writes: Option<Writes>,
    pub(crate) is_delivered: bool,
}

pub(crate) struct Watcher<'a> {
    cx: &'a SourceContext,
    names: &'a Names,
    selection: &'a Selection,
    tables: &'a Tables,
    pub(crate) versions: watch::Sender<TableVersions>,
    /// The write counts that `versions` has.
    counts: Counts,
    /// Set if a session may have changes that it has not reported, so that no baseline's count holds.
    counts_unreliable_at: Option<String>,
    /// The names of the tables that have counts.
    polled: HashSet<String>,
    reported: HashSet<String>,
    next_survey: Instant,
}

impl<'a> Watcher<'a> {
    pub(crate) fn new(
        cx: &'a SourceContext,
        names: &'a Names,
        selection: &'a Selection,
        tables: &'a Tables,
    ) -> Self {
        Self {
            cx,
            names,
            selection,
            tables,
            versions: Default::default(),
            counts: Counts::new(),
            counts_unreliable_at: None,
            polled: HashSet::new(),
            reported: HashSet::new(),
            next_survey: Instant::now(),
        }
    }

    /// Polls until something is wrong. This also notices a shutdown: the server waits for its
    /// replication clients to confirm everything, which one with a stalled sink never does, but it
    /// ends ordinary sessions such as this one first.
    pub(crate) async fn run(
        mut self,
        server: &Server,
        shared: &Mutex<Connection>,
    ) -> Result<Infallible> {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let mut connection = shared.lock().await;
            match self.poll_server(server, &mut connection).await {
                Ok(findings) => check::require(&findings)?,
                Err(error) => {
                    // A table that is dropped during a survey can fail it too.
                    if error.kind() == ErrorKind::Fatal {
                        tracing::warn!("could not survey the tables, and will try again: {error}");
                    }
                    *connection = server.connect(SessionKind::Queries).await?;
                }
            }
        }
    }

    async fn poll_server(
        &mut self,
        server: &Server,
        connection: &mut Connection,
    ) -> Result<Vec<Finding>> {
        if server.is_standby && connection.text("SELECT pg_is_in_recovery()").await? == "f" {
            return Err(Error::transient("the standby was promoted"));
        }
        self.measure(connection).await?;
        if self.cx.snapshots().iter().any(|it| self.polled.contains(it.table())) {
            self.tables.note_delivery(INTERVAL);
        }
        self.tables.forget_visible(&PgSnapshot::now(connection).await?);
        let mut findings = check::while_running(connection, &server.options, self.names).await?;
        if self.next_survey <= Instant::now() {
            findings.extend(self.survey(connection, None, false).await?.0);
        }
        Ok(findings)
    }

    pub(crate) async fn measure(&self, connection: &mut Connection) -> Result<()> {
        let slot = Slot::read(connection, &self.names.slot).await?;
        if let Some(bytes) = slot.and_then(|slot| slot.retained_bytes) {
            self.cx.report_retained_log(bytes);
        }
        Ok(())
    }

    /// The survey of a first start, before which every table must be published.
    pub(crate) async fn begin(&mut self, connection: &mut Connection) -> Result<()> {
        check::require(&self.survey(connection, None, true).await?.0)
    }

    /// That of a later start, which has just read `survey`. Returns the fingerprints that it took.
    pub(crate) async fn resume(
        &mut self,
        connection: &mut Connection,
        survey: Survey,
    ) -> Result<Vec<ObservedTable>> {
        let (mut findings, mut observed) = self.survey(connection, Some(survey), false).await?;
        check::require(&findings)?;
        let is_polling = self.selection.unlogged == UnloggedPolicy::Poll
            && self.selection.has_counts
            && !self.counts.is_empty();
        if is_polling && self.cx.until_caught_up() {
            self.counts_unreliable_at = poll::until_reported(connection).await?;
            (findings, observed) = self.survey(connection, None, false).await?;
            check::require(&findings)?;
        }
        Ok(observed)
    }

    /// Brings the pipeline's own publications into line with the filter, and updates the tables'
    /// versions.
    async fn survey(
        &mut self,
        connection: &mut Connection,
        fresh: Option<Survey>,
        is_first: bool,
    ) -> Result<(Vec<Finding>, Vec<ObservedTable>)> {
        let started = Instant::now();
        let publications = &self.names.publications;
        let mut survey = match fresh {
            Some(survey) => survey,
            None => Survey::read(connection, publications, &self.selection.filter).await?,
        };
        let mut cost = started.elapsed();
        if self.update_publications(connection, &survey, is_first).await? {
            survey = Survey::read(connection, publications, &self.selection.filter).await?;
        }
        self.report(&survey);

        let started = Instant::now();
        let oids: Vec<_> = survey.captured().map(|tree| tree.root.oid).collect();
        let observed = ObservedTable::load(connection, &oids, publications).await?;
        let missed = self.count(connection, &survey, &observed).await?;
        let delivered = survey.captured().filter(|tree| self.selection.delivers(tree));
        let delivered: HashSet<_> = delivered.map(|tree| tree.root.oid).collect();
        let version = |now: &ObservedTable| TableVersion {
            digest: now.digest(),
            writes: self.counts.get(&now.oid).cloned(),
            is_delivered: delivered.contains(&now.oid),
        };
        self.versions.send_replace(observed.iter().map(|now| (now.oid, version(now))).collect());
        cost += started.elapsed();
        self.next_survey = started + (cost * SURVEY_SHARE).min(Duration::from_secs(60));
        let omitted = check::omitted_operations(&survey, self.selection, self.names);
        let findings = check::uncounted_gaps(&survey, self.selection).chain(omitted).chain(missed);
        Ok((findings.collect(), observed))
    }

    /// Returns whether there was anything to do.
    async fn update_publications(
        &self,
        connection: &mut Connection,
        survey: &Survey,
        is_first: bool,
    ) -> Result<bool> {
        let mut changes: Vec<_> =
            survey.0.iter().filter_map(|tree| PublicationChange::of(tree, self.names)).collect();
        // An application's writes may be failing until a table is taken out.
        changes.sort_by_key(|change| change.publishes_more);
        // Autovacuum yields only to a session that waits for its lock. But the stream may need this
        // connection, so stop waiting after the first failure.
        let (mut waits_for_lock, mut single) = (true, Vec::new());
        for group in changes.chunks(TABLES_PER_COMMIT) {
            if !is_first || PublicationChange::apply_together(group, connection).await.is_err() {
                single.extend(group);
            }
        }
        for change in single {
            let outcome = change.apply(connection, waits_for_lock).await;
            waits_for_lock &= outcome.is_ok();
            match outcome {
                Err(error) if is_first => return Err(error),
                Err(error) => self.cx.warnings().raise(
                    "postgres_not_captured",
                    format_args!("{error}; it is tried again, and the table is then read"),
                ),
                Ok(true) if !is_first => self.cx.warnings().announce(
                    "postgres_rows_missed",
                    format_args!(
                        "{} is published from now on, and its earlier changes are not in the log",
                        change.tree.root.sql_name
                    ),
                ),
                Ok(_) => {}
            }
        }
        Ok(!changes.is_empty())
    }

    fn report(&mut self, survey: &Survey) {
        let text = |it: Finding| format!("{}; fix: {}", it.problem(), it.fix());
        let gaps: Vec<_> = check::gaps(survey, self.selection, false).map(text).collect();
        for gap in gaps.iter().filter(|it| !self.reported.contains(*it)) {
            self.cx.warnings().announce("postgres_not_captured", gap);
        }
        let others: Vec<_> = check::tables(survey, self.selection, self.names, false)
            .into_iter()
            .map(text)
            .collect();
        others
            .iter()
            .filter(|it| !self.reported.contains(*it))
            .for_each(|it| tracing::warn!("{it}"));
        self.reported = gaps.into_iter().chain(others).collect();
    }

    /// Returns an error for a change that the log lacks and that cannot be read either.
    async fn count(
        &mut self,
        connection: &mut Connection,
        survey: &Survey,
        observed: &[ObservedTable],
    ) -> Result<Option<Finding>> {
        let mut counts =
            poll::counts(connection, survey, self.selection, self.counts_unreliable_at.as_deref())
                .await?;
        if self.selection.unlogged == UnloggedPolicy::Poll {
            for (oid, version) in self.name_versions(connection, survey, observed).await? {
                counts.entry(oid).or_default().names = Some(version);
            }
        }
        let polled =
            survey.captured().map(|tree| &tree.root).filter(|root| counts.contains_key(&root.oid));
        self.polled = polled.map(|root| format!("{}.{}", root.namespace, root.name)).collect();
        let mut missed = None;
        if self.selection.unlogged != UnloggedPolicy::Poll {
            missed = poll::missed([&self.counts, &counts], survey, self.selection);
        } else if !self.tables.may_poll(counts != self.counts) {
            // A new count would have its table read now, so the old one stands.
            counts.iter_mut().for_each(|(oid, count)| {
                self.counts.get(oid).into_iter().for_each(|old| count.clone_from(old))
            });
        }
        self.counts = counts;
        Ok(missed)
    }

    /// For the tables whose values show names, less those that are declared insert-only.
    async fn name_versions(
        &self,
        connection: &mut Connection,
        survey: &Survey,
        observed: &[ObservedTable],
    ) -> Result<BTreeMap<u32, String>> {
        let Selection { insert_only, has_counts, .. } = self.selection;
        let roots = survey.captured().map(|tree| &tree.root);
        let declared: HashSet<_> = roots
            .filter(|it| insert_only.matches(&it.namespace, &it.name))
            .map(|it| it.oid)
            .collect();
        let tables: Vec<_> = observed.iter().filter(|it| !declared.contains(&it.oid)).collect();
        let versions = name_versions(connection, &tables, *has_counts).await?;
        let is_new = |it: &&TableTree| {
            versions.contains_key(&it.root.oid) && !self.counts.contains_key(&it.root.oid)
        };
        for table in survey.captured().filter(is_new).map(|tree| &tree.root.sql_name) {
            tracing::info!(
                "{table} has a column that shows the names of other objects, so it is read again \
                 when one may have changed, unless it is listed in insert_only_tables"
            );
        }
        Ok(versions)
    }
}
