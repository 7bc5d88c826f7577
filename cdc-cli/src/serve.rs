//! `/metrics`, `/healthz` and `/readyz`.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::Path,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use cdc_core::{Error, Pipeline, Result, State};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;

const BUCKETS: [f64; 12] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0];
/// Histogram samples pile up in memory until they are scraped, or drained at this interval.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Server {
    listener: TcpListener,
    metrics: PrometheusHandle,
}

impl Server {
    /// Call it before the pipeline starts, whose metrics it then gets.
    pub(crate) async fn bind(address: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind(address).await.map_err(|cause| {
            Error::fatal(cause)
                .context(format_args!("cannot listen on {address}"))
                .with_hint("give another address with --listen")
        })?;
        tracing::info!(
            "serving metrics and health at http://{}",
            listener.local_addr().map_err(Error::fatal)?
        );
        let recorder = PrometheusBuilder::new().set_buckets(&BUCKETS).map_err(Error::fatal)?;
        Ok(Self { listener, metrics: recorder.install_recorder().map_err(Error::fatal)? })
    }

    pub(crate) async fn run(self, pipelines: Arc<[(String, Pipeline)]>) -> Infallible {
        let probe = |is_good: fn(State) -> bool| {
            let pipelines = pipelines.clone();
            get(move |name: Option<Path<String>>| async move {
                answer(&pipelines, name.as_deref(), is_good)
            })
        };
        let is_alive = |state| !matches!(state, State::Failed | State::Stopped);
        let is_ready = |state| state == State::Running;
        let metrics = self.metrics.clone();
        let scrape = move || async move {
            ([(CONTENT_TYPE, "text/plain; version=0.0.4")], metrics.render())
        };
        let routes = Router::new()
            .route("/metrics", get(scrape))
            .route("/healthz", probe(is_alive))
            .route("/healthz/{name}", probe(is_alive))
            .route("/readyz", probe(is_ready))
            .route("/readyz/{name}", probe(is_ready));
        tokio::spawn(axum::serve(self.listener, routes).into_future());
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            self.metrics.run_upkeep();
        }
    }
}

/// For the pipeline of this name, or else for all.
fn answer(
    pipelines: &[(String, Pipeline)],
    name: Option<&String>,
    is_good: fn(State) -> bool,
) -> (StatusCode, String) {
    let asked = pipelines.iter().filter(|(own, _)| name.is_none_or(|name| name == own));
    let states: Vec<_> = asked.map(|(name, it)| (name, it.status().state())).collect();
    let text = match &states[..] {
        [] => return (StatusCode::NOT_FOUND, "no pipeline has that name\n".into()),
        [(_, state)] => format!("{state}\n"),
        _ => states.iter().map(|(name, state)| format!("{name}: {state}\n")).collect(),
    };
    // One that has caught up and stopped is no fault, while another goes on.
    let mut unfinished = states.iter().filter(|(_, state)| *state != State::Stopped).peekable();
    match unfinished.peek().is_some() && unfinished.all(|(_, state)| is_good(*state)) {
        true => (StatusCode::OK, text),
        false => (StatusCode::SERVICE_UNAVAILABLE, text),
    }
}
