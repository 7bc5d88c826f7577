//! Looks at the server beside the stream, for what the stream does not tell.

use std::{
    collections::HashSet,
    convert::Infallible,
    time::{Duration, Instant},
};

use cdc_core::{ErrorKind, Finding, Result, SourceContext, TableFilter};
use tokio::sync::{Mutex, watch};

use crate::{
    check,
    client::{Connection, Purpose},
    names::Names,
    publication::Amendment,
    server::Server,
    slot::Slot,
    survey::{Stamps, Survey},
    tables::{Tables, View},
};

const INTERVAL: Duration = Duration::from_secs(1);
/// Surveys take at most one part in so many of a server process's time.
const SURVEY_SHARE: u32 = 100;

pub(crate) struct Watcher<'a> {
    cx: &'a SourceContext,
    names: &'a Names,
    filter: &'a TableFilter,
    tables: &'a Tables,
    pub(crate) stamps: watch::Sender<Stamps>,
    reported: HashSet<String>,
    next_survey: Instant,
}

impl<'a> Watcher<'a> {
    pub(crate) fn new(
        cx: &'a SourceContext,
        names: &'a Names,
        filter: &'a TableFilter,
        tables: &'a Tables,
    ) -> Self {
        Self {
            cx,
            names,
            filter,
            tables,
            stamps: Default::default(),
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
        self.measure(connection).await?;
        self.tables.forget_shown(&View::now(connection).await?);
        if self.next_survey <= Instant::now() {
            self.survey(connection, false).await?;
        }
        check::again(connection, &server.options, self.names).await
    }

    pub(crate) async fn measure(&self, connection: &mut Connection) -> Result<()> {
        let slot = Slot::read(connection, &self.names.slot).await?;
        if let Some(bytes) = slot.and_then(|slot| slot.retained_bytes) {
            self.cx.report_retained_log(bytes);
        }
        Ok(())
    }

    /// Brings the pipeline's own publications into line with the filter, and reports what cannot
    /// be captured. Before a first start nothing has been missed, and every table must go in.
    pub(crate) async fn survey(
        &mut self,
        connection: &mut Connection,
        is_first: bool,
    ) -> Result<()> {
        let started = Instant::now();
        let mut survey = Survey::read(connection, &self.names.publications, self.filter).await?;
        self.next_survey =
            started + (started.elapsed() * SURVEY_SHARE).min(Duration::from_secs(60));
        let mut amendments: Vec<_> =
            survey.0.iter().filter_map(|family| Amendment::of(family, self.names)).collect();
        // An application's writes may be failing until a table is taken out.
        amendments.sort_by_key(|amendment| amendment.publishes_more);
        let is_amended = !amendments.is_empty();
        for amendment in amendments {
            match amendment.apply(connection).await {
                Err(error) if is_first => return Err(error),
                Err(error) => self.cx.warnings().raise("postgres_not_captured", error),
                Ok(true) if !is_first => self.cx.warnings().announce(
                    "postgres_rows_missed",
                    format_args!(
                        "{} is captured from now on, and its earlier changes are not in the log",
                        amendment.family.root.sql_name
                    ),
                ),
                Ok(_) => {}
            }
        }
        if is_amended {
            survey = Survey::read(connection, &self.names.publications, self.filter).await?;
        }
        let findings = check::tables(&survey, self.filter, self.names, false);
        let findings: Vec<_> =
            findings.iter().map(|it| format!("{}; fix: {}", it.problem(), it.fix())).collect();
        for finding in findings.iter().filter(|finding| !self.reported.contains(*finding)) {
            self.cx.warnings().announce("postgres_not_captured", finding);
        }
        self.reported = findings.into_iter().collect();

        let stamps = survey.stamps();
        if stamps != *self.stamps.borrow() {
            self.stamps.send_replace(stamps);
        }
        Ok(())
    }
}
