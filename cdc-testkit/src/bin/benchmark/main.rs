//! Runs `cdc` beside Debezium and a reader that decodes nothing, and prints Markdown tables.

mod against;
mod backlog;
mod bare_socket;
mod chart;
mod debezium;
mod events;
mod files;
mod kafka;
mod latency;
mod measure;
mod memory;
mod mysql;
mod ours;
mod postgres;
mod search;
mod snapshot;
mod subject;
mod tables;
mod trickle;
mod typed;
mod verify;
mod views;

use std::{cell::Cell, path::PathBuf};

use cdc_testkit::{MySql, Postgres, Scratch, Session, build_cdc};
use clap::{Parser, ValueEnum};

use crate::{debezium::Debezium, subject::Subject};

#[derive(Parser)]
struct Arguments {
    /// The parts to run
    #[arg(value_enum, default_values = ["backlog", "snapshot", "latency", "files", "kafka", "events", "typed", "search", "views", "verify", "memory", "scale", "tables"])]
    parts: Vec<Part>,
    /// The servers to run them on
    #[arg(long, value_enum, default_values = ["mysql", "postgres"])]
    source: Vec<Kind>,
    /// How often each reader drains each backlog, and reads the table
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Make every reader use TLS
    #[arg(long)]
    tls: bool,
    /// Where the server and the output go. It should be a tmpfs, with 12 GB free for `memory`
    #[arg(long, default_value = "/dev/shm")]
    folder: PathBuf,
    /// Measure this executable, and do not build one
    #[arg(long, value_name = "PATH")]
    cdc: Option<PathBuf>,
    /// Compare with this earlier executable, and not with other tools
    #[arg(long, value_name = "PATH")]
    against: Option<PathBuf>,
    /// Only redraw the chart in the docs, from the table beside it
    #[arg(long)]
    chart: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Backlog,
    Snapshot,
    Latency,
    /// A backlog into Parquet and text files
    Files,
    /// A backlog into Kafka and out again
    Kafka,
    /// Transforms, a spool and RabbitMQ
    Events,
    /// A backlog as typed changes, and a transaction at a time
    Typed,
    /// A backlog into OpenSearch
    Search,
    Views,
    /// Mirrors in ClickHouse and OpenSearch, compared with their source
    Verify,
    Memory,
    /// Snapshots of large tables and large rows
    Scale,
    /// 500 tables, and 5,000
    Tables,
    /// The same, and then into ClickHouse, which takes minutes
    Mirrors,
    /// A few rows a second in each of 200 tables, into ClickHouse
    Trickle,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Mysql,
    Postgres,
}

struct Setup<S> {
    server: S,
    cdc: PathBuf,
    /// The executable to measure, where `cdc` is the one to compare with.
    later: Option<PathBuf>,
    /// It is that one's turn, which resumes from a checkpoint in its own format.
    is_laters_turn: Cell<bool>,
    folder: PathBuf,
    tls: bool,
}

impl<S: Subject> Setup<S> {
    fn scratch(&self) -> Scratch {
        Scratch::inside(&self.folder)
    }

    async fn session(&self) -> Session {
        Session::to(&self.server.url_of("bench")).await
    }
}

#[tokio::main]
async fn main() {
    let arguments = Arguments::parse();
    if arguments.chart {
        return chart::draw();
    }
    let cdc = arguments.cdc.clone().unwrap_or_else(build_cdc);
    for kind in &arguments.source {
        match kind {
            Kind::Mysql => run::<MySql>(&arguments, cdc.clone()).await,
            Kind::Postgres => run::<Postgres>(&arguments, cdc.clone()).await,
        }
    }
}

async fn run<S: Subject>(arguments: &Arguments, cdc: PathBuf) {
    let Arguments { parts, rounds, tls, folder, against, .. } = arguments;
    let setup = Setup {
        server: S::start(Scratch::inside(folder), *tls),
        cdc: against.clone().unwrap_or_else(|| cdc.clone()),
        later: against.is_some().then(|| cdc.clone()),
        is_laters_turn: Cell::new(false),
        folder: folder.clone(),
        tls: *tls,
    };
    let mut session = setup.server.database("bench").await;
    session.execute(S::TABLES).await;
    let (version, cores) =
        (session.text("SELECT VERSION()").await, std::thread::available_parallelism().unwrap());
    println!("\n{}: {version}; Debezium {}, {cores} cores, TLS: {tls}", S::NAME, debezium::VERSION);

    if against.is_some() {
        return against::compare(&setup, &cdc, parts, (*rounds).into()).await;
    }
    if parts
        .iter()
        .any(|part| matches!(part, Part::Backlog | Part::Snapshot | Part::Latency | Part::Files))
    {
        let debezium = Debezium::prepare(&setup).await;
        if parts.contains(&Part::Backlog) {
            for shape in S::SHAPES {
                backlog::compare(&setup, &debezium, *shape, (*rounds).into()).await;
            }
        }
        if parts.contains(&Part::Snapshot) {
            snapshot::compare(&setup, &debezium, (*rounds).into()).await;
        }
        if parts.contains(&Part::Latency) {
            latency::compare(&setup, &debezium).await;
        }
        if parts.contains(&Part::Files) {
            for shape in S::SHAPES {
                files::compare(&setup, &debezium, *shape, (*rounds).into()).await;
            }
            files::memory(&setup).await;
        }
    }
    if parts.contains(&Part::Kafka) {
        kafka::compare(&setup, S::SHAPES[0], (*rounds).into()).await;
    }
    if parts.contains(&Part::Events) {
        events::compare(&setup, (*rounds).into()).await;
    }
    if parts.contains(&Part::Typed) {
        typed::compare(&setup, (*rounds).into()).await;
    }
    if parts.contains(&Part::Search) {
        search::compare(&setup, (*rounds).into()).await;
    }
    if parts.contains(&Part::Views) {
        views::report(&setup).await;
    }
    if parts.contains(&Part::Verify) {
        verify::compare(&setup, (*rounds).into()).await;
    }
    if parts.contains(&Part::Memory) {
        memory::report(&setup).await;
    }
    if parts.contains(&Part::Scale) {
        snapshot::scale(&setup).await;
    }
    if parts.contains(&Part::Tables) || parts.contains(&Part::Mirrors) {
        tables::report(&setup, parts.contains(&Part::Mirrors)).await;
    }
    if parts.contains(&Part::Trickle) {
        trickle::report(&setup).await;
    }
}
