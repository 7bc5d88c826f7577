//! Looks at the server beside the stream, for what the stream does not tell.

use std::{
    collections::{BTreeMap, HashSet},
    convert::Infallible,
    time::{Duration, Instant},
};

use cdc_core::{Error, ErrorKind, Finding, Result, SourceContext};
use tokio::sync::{Mutex, watch};

use crate::{
    check,
    client::{Connection, Purpose},
    names::Names,
    poll::{self, Counts, Writes},
    publication::Amendment,
    schema::Observed,
    selection::{Selection, Unlogged},
    server::Server,
    slot::Slot,
    survey::Survey,
    tables::Tables,
    transactions::View,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// Surveys take at most one part in so many of a server process's time.
const SURVEY_SHARE: u32 = 100;

/// By oid, for each table that matches the filter.
pub(crate) type Stamps = BTreeMap<u32, Stamp>;

/// It changes when a table must be looked at again.
#[derive(Clone, PartialEq)]
pub(crate) struct Stamp {
    pub(crate) digest: u64,
    pub(crate) writes: Option<Writes>,
    pub(crate) is_delivered: bool,
}

pub(crate) struct Watcher<'a> {
    cx: &'a SourceContext,
    names: &'a Names,
    selection: &'a Selection,
    tables: &'a Tables,
    pub(crate) stamps: watch::Sender<Stamps>,
    /// Those that are in the stamps.
    counts: Counts,
    /// Set if a session may have changes that it has not reported, so that no baseline's count holds.
    doubted_at: Option<String>,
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
            stamps: Default::default(),
            counts: Counts::new(),
            doubted_at: None,
            polled: HashSet::new(),
            reported: HashSet::new(),
            next_survey: Instant::now(),
        }
    }

    /// A server that shuts down waits until its readers have confirmed everything, which one with
    /// a stalled sink never does. But it ends other sessions first, and that ends this.
    pub(crate) async fn run(
        mut self,
        server: &Server,
        shared: &Mutex<Connection>,
    ) -> Result<Infallible> {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let mut connection = shared.lock().await;
            match self.look(server, &mut connection).await {
                Ok(findings) => check::require(&findings)?,
                Err(error) => {
                    // A table that is dropped during a survey can fail it too.
                    if error.kind() == ErrorKind::Fatal {
                        tracing::warn!("looking at the tables again after: {error}");
                    }
                    *connection = server.connect(Purpose::Queries).await?;
                }
            }
        }
    }

    async fn look(&mut self, server: &Server, connection: &mut Connection) -> Result<Vec<Finding>> {
        if server.is_standby && connection.text("SELECT pg_is_in_recovery()").await? == "f" {
            return Err(Error::transient("the standby was promoted"));
        }
        self.measure(connection).await?;
        if self.cx.snapshots().iter().any(|it| self.polled.contains(it.table())) {
            self.tables.note_delivery(INTERVAL);
        }
        self.tables.forget_shown(&View::now(connection).await?);
        let mut findings = check::again(connection, &server.options, self.names).await?;
        if self.next_survey <= Instant::now() {
            findings.extend(self.survey(connection, false).await?);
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

    /// The survey with which a run starts. Before a first start every table must be published.
    pub(crate) async fn start(
        &mut self,
        connection: &mut Connection,
        is_first: bool,
    ) -> Result<()> {
        check::require(&self.survey(connection, is_first).await?)?;
        let is_polling = self.selection.unlogged == Unlogged::Poll && !self.counts.is_empty();
        if is_polling && self.cx.until_caught_up() && !is_first {
            self.doubted_at = poll::until_reported(connection).await?;
            check::require(&self.survey(connection, false).await?)?;
        }
        Ok(())
    }

    /// Brings the pipeline's own publications into line with the filter, and stamps the tables.
    async fn survey(
        &mut self,
        connection: &mut Connection,
        is_first: bool,
    ) -> Result<Vec<Finding>> {
        let (started, publications) = (Instant::now(), &self.names.publications);
        let mut survey = Survey::read(connection, publications, &self.selection.filter).await?;
        let mut cost = started.elapsed();
        if self.amend(connection, &survey, is_first).await? {
            survey = Survey::read(connection, publications, &self.selection.filter).await?;
        }
        self.report(&survey);

        let started = Instant::now();
        let missed = self.count(connection, &survey).await?;
        let oids: Vec<_> = survey.captured().map(|family| family.root.oid).collect();
        let delivered = survey.captured().filter(|family| self.selection.delivers(family));
        let delivered: HashSet<_> = delivered.map(|family| family.root.oid).collect();
        let stamp = |now: &Observed| Stamp {
            digest: now.digest(),
            writes: self.counts.get(&now.oid).cloned(),
            is_delivered: delivered.contains(&now.oid),
        };
        let observed = Observed::load(connection, &oids, publications).await?;
        self.stamps.send_replace(observed.iter().map(|now| (now.oid, stamp(now))).collect());
        cost += started.elapsed();
        self.next_survey = started + (cost * SURVEY_SHARE).min(Duration::from_secs(60));
        Ok(check::unseen(&survey, self.selection).chain(missed).collect())
    }

    /// Returns whether there was anything to do.
    async fn amend(
        &self,
        connection: &mut Connection,
        survey: &Survey,
        is_first: bool,
    ) -> Result<bool> {
        let mut amendments: Vec<_> =
            survey.0.iter().filter_map(|family| Amendment::of(family, self.names)).collect();
        // An application's writes may be failing until a table is taken out.
        amendments.sort_by_key(|amendment| amendment.publishes_more);
        // The stream may be waiting for this connection. But only patience makes autovacuum give way.
        let mut is_patient = true;
        for amendment in &amendments {
            let outcome = amendment.apply(connection, is_patient).await;
            is_patient &= outcome.is_ok();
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
                        amendment.family.root.sql_name
                    ),
                ),
                Ok(_) => {}
            }
        }
        Ok(!amendments.is_empty())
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
    ) -> Result<Option<Finding>> {
        let mut counts =
            poll::counts(connection, survey, self.selection, self.doubted_at.as_deref()).await?;
        let polled = survey
            .captured()
            .map(|family| &family.root)
            .filter(|root| counts.contains_key(&root.oid));
        self.polled = polled.map(|root| format!("{}.{}", root.namespace, root.name)).collect();
        let mut missed = None;
        if self.selection.unlogged != Unlogged::Poll {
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
}
