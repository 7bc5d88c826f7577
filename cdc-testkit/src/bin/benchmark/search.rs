//! A backlog into OpenSearch, beside the same requests sent from memory.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use axum::{
    Router,
    body::Bytes,
    extract::DefaultBodyLimit,
    http::{Method, StatusCode, Uri},
};
use cdc_testkit::{OpenSearch, Process};
use futures::StreamExt;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::{
    Setup, backlog,
    measure::{self, Usage},
    ours::Ours,
    subject::Subject,
};

const TRANSACTIONS: usize = 3000;
const CHANGES: usize = 100 * TRANSACTIONS;
const INDEX: &str = "bench.orders";
/// The sink's default.
const CONCURRENCY: usize = 4;
/// The server's compiler takes about so many backlogs to finish.
const WARM_UPS: usize = 7;

type Requests = Vec<(String, Bytes)>;

fn run<S: Subject>(ours: &Ours<'_, S>, url: &str) -> Usage {
    let mut command = ours.deliver(&format!("type = 'elasticsearch'\nurl = '{url}'"));
    measure::until_exit(Process::spawn(command.arg("--until-caught-up")))
}

/// Returns the sink's requests.
async fn record<S: Subject>(ours: &Ours<'_, S>, search: Arc<OpenSearch>) -> Requests {
    let requests = Arc::new(Mutex::new(Requests::new()));
    let recorded = requests.clone();
    let forward = async move |method: Method, uri: Uri, body: Bytes| {
        let line = format!("{method} {uri}");
        recorded.lock().unwrap().push((line.clone(), body.clone()));
        let (status, answer) = search.send(&line, body).await;
        (StatusCode::from_u16(status).unwrap(), answer)
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let front = tokio::spawn(
        axum::serve(listener, Router::new().fallback(forward).layer(DefaultBodyLimit::disable()))
            .into_future(),
    );
    run(ours, &url);
    front.abort();
    std::mem::take(&mut requests.lock().unwrap())
}

async fn replay(requests: &Requests, search: &OpenSearch) -> Usage {
    let send = async |(line, body): &(String, Bytes)| {
        assert_eq!(search.send(line, body.clone()).await.0, 200)
    };
    let started = Instant::now();
    send(requests.iter().find(|(line, _)| *line == format!("PUT /{INDEX}")).unwrap()).await;
    let bulks = futures::stream::iter(requests.iter().filter(|(line, _)| line.contains("_bulk")));
    bulks.for_each_concurrent(CONCURRENCY, send).await;
    search.ask(&format!("POST /{INDEX}/_refresh"), Value::Null).await;
    Usage { seconds: started.elapsed().as_secs_f64(), ..Usage::default() }
}

pub(crate) async fn compare<S: Subject>(setup: &Setup<S>, rounds: usize) {
    let mut session = setup.session().await;
    session.execute("TRUNCATE orders").await;
    let ours = Ours::at_head(setup);
    backlog::write_some(setup, S::SHAPES[0], TRANSACTIONS).await;
    let expected = session.text("SELECT concat(count(*), ' ', sum(k)) FROM orders").await;
    let search = Arc::new(OpenSearch::start_tuned_in(setup.scratch()));
    let check_and_delete = async || {
        let totals =
            json!({"size": 0, "track_total_hits": true, "aggs": {"k": {"sum": {"field": "k"}}}});
        let found = search.ask(&format!("POST /{INDEX}/_search"), totals).await;
        let sum = found["aggregations"]["k"]["value"].as_f64().unwrap();
        assert_eq!(format!("{} {sum}", found["hits"]["total"]["value"]), expected);
        search.ask(&format!("DELETE /{INDEX}"), Value::Null).await;
    };
    let requests = record(&ours, search.clone()).await;
    check_and_delete().await;
    for _ in 0..WARM_UPS {
        replay(&requests, &search).await;
        check_and_delete().await;
    }

    let mut runs: [Vec<Usage>; 2] = Default::default();
    // Each is first in turn.
    for turn in (0..rounds).flat_map(|round| [round % 2, 1 - round % 2]) {
        runs[turn].push(if turn == 0 {
            replay(&requests, &search).await
        } else {
            run(&ours, &search.url())
        });
        check_and_delete().await;
    }
    println!(
        "\nBacklog of {CHANGES} changes, into OpenSearch\n\n\
         | Writer | Rows/s (slowest to fastest) | × the first | CPU s | Peak MB |\n|---|---|---|---|---|"
    );
    runs.iter_mut()
        .for_each(|runs| runs.sort_by(|left, right| left.seconds.total_cmp(&right.seconds)));
    for (name, own) in ["The same bulk bodies, from memory", "`cdc run`"].iter().zip(&runs) {
        let (rate, costs) = measure::columns(CHANGES, own);
        println!(
            "| {name} | {rate} | {:.2} | {costs} |",
            runs[0][rounds / 2].seconds / own[rounds / 2].seconds
        );
    }
}
