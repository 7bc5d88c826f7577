//! Tells the world how a pipeline is doing: as metrics, and as a report in the offset store.

mod metrics;
mod report;

use std::{convert::Infallible, time::Duration};

use tokio::time::{sleep, timeout};

use self::report::TIMEOUT;
pub(crate) use self::{
    metrics::PipelineMetrics,
    report::{OwnerReport, SILENCE, look_up},
};
use super::{
    shared::Shared,
    status::{State, Status},
};
use crate::{requests::Requests, source::TableSession};

const METRICS_INTERVAL: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_secs(5);
/// A pipeline that keeps failing changes its state many times a second.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);
const LAST_REPORT: Duration = Duration::from_secs(2);

pub(super) struct Monitor<'a> {
    shared: &'a Shared,
    /// Unless the pipeline has no offset store.
    requests: Option<&'a Requests>,
    meter: PipelineMetrics,
}

impl<'a> Monitor<'a> {
    pub(super) fn new(shared: &'a Shared, requests: Option<&'a Requests>) -> Self {
        Self { shared, requests, meter: PipelineMetrics::new(&shared.name) }
    }

    pub(super) async fn run(&mut self) -> Infallible {
        let Self { shared, requests, meter } = self;
        let measure = async {
            loop {
                meter.record(&shared.status(), shared.sink_budget.limit());
                let _ = timeout(METRICS_INTERVAL, shared.leaves(shared.state())).await;
            }
        };
        let Some(requests) = requests else { return measure.await };
        let report = async {
            loop {
                let status = shared.status();
                let _ = timeout(TIMEOUT, report::save(&status, requests)).await;
                if status.state != State::Standby {
                    sleep(SHORTEST_INTERVAL).await;
                }
                let _ = timeout(INTERVAL - SHORTEST_INTERVAL, shared.leaves(status.state)).await;
            }
        };
        tokio::select! {
            never = measure => never,
            never = report => never,
            never = sample(shared, requests) => never,
        }
    }

    /// Call it before the pipeline is seen to have ended, since its process may then exit.
    pub(super) async fn finish(mut self, state: State) {
        let status = Status { state, ..self.shared.status() };
        self.meter.record(&status, self.shared.sink_budget.limit());
        if let Some(requests) = self.requests {
            let _ = timeout(LAST_REPORT, report::save(&status, requests)).await;
        }
    }
}

/// Asks now and then where the log ends.
async fn sample(shared: &Shared, requests: &Requests) -> Infallible {
    let mut idle = None::<Box<dyn TableSession>>;
    loop {
        sleep(INTERVAL).await;
        let Some(reader) = requests.reader().filter(|_| shared.state() != State::Standby) else {
            idle = None;
            continue;
        };
        let mut session = idle.take().unwrap_or_else(|| reader.session());
        match timeout(TIMEOUT, session.log_end()).await {
            Ok(Ok(None)) => {}
            Ok(Ok(end)) => {
                shared.lag().note_end(end);
                idle = Some(session);
            }
            _ => shared.lag().note_end(None),
        }
    }
}
