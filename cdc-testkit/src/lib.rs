//! Real servers, faults and workloads for this workspace's tests, demo and benchmark.
//!
//! Everything here panics with a message when it fails, so a missing server fails a test.

#![allow(missing_debug_implementations, reason = "the crate is not published")]

pub mod capture;
mod certificates;
mod clickhouse;
mod copy;
mod demo;
mod each;
pub mod every_type;
mod fold;
mod hdfs;
pub mod install;
mod kafka;
mod minio;
mod mirror;
mod mysql;
mod opensearch;
mod postgres;
mod process;
mod project;
mod proxy;
mod rabbitmq;
mod release;
mod replica;
pub mod round_trip;
mod server;
mod session;
mod spark;
mod tls_front;
mod tls_relay;
mod workload;

use std::time::{Duration, Instant};

pub use crate::{
    capture::Capture,
    certificates::write_certificates,
    clickhouse::{ClickHouse, ClickHouseRelease, Gate, Held},
    copy::TableCopy,
    demo::demo,
    fold::{Folded, Tables, fold_with_snapshots, json_lines},
    hdfs::Hdfs,
    kafka::{Kafka, Message},
    minio::MinIo,
    mirror::{Mirror, all::AllMirrors, mix, queues, search, shop, topics, users, views},
    mysql::MySql,
    opensearch::{OpenSearch, SearchRelease},
    postgres::Postgres,
    process::{Process, Scratch, build_cdc, run},
    project::{DEBUG_LOG, JSONL, Project, run_pipeline_process, text},
    proxy::Proxy,
    rabbitmq::{Delivery, RabbitMq},
    release::{Release, Version},
    replica::Replica,
    server::{Dialect, Server, refusing_address},
    session::Session,
    spark::{Answer, Spark},
    tls_front::{TlsFront, http_client},
    tls_relay::TlsRelay,
    workload::Workload,
};

/// How long anything may take before a test is taken to hang.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(120);

/// Waits until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    loop {
        let asked = Instant::now();
        if condition().await {
            return;
        }
        assert!(started.elapsed() < TEST_TIMEOUT, "gave up waiting until {what}");
        // A costly condition would otherwise take the processor from what it waits for.
        let pause = asked.elapsed() * 3;
        tokio::time::sleep(pause.clamp(Duration::from_millis(10), Duration::from_millis(300)))
            .await;
    }
}

/// Waits for `work`, but not for ever.
pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(TEST_TIMEOUT, work).await.expect("gave up waiting")
}
