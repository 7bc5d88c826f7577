//! A backlog into Kafka and out again, beside bare librdkafka clients.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use cdc_testkit::{ClickHouse, Kafka, Message, Process};
use rdkafka::{
    consumer::{BaseConsumer, Consumer},
    message::{Header, OwnedHeaders},
    producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer},
};

use crate::{
    Setup,
    backlog::{self, CHANGES, Shape},
    measure::{self, Usage},
    memory::piped,
    ours::Ours,
    subject::Subject,
};

const PARTITIONS: i32 = 4;
/// Those of the sink and the source.
const PRODUCER: [(&str, &str); 5] = [
    ("enable.idempotence", "true"),
    ("partitioner", "murmur2_random"),
    ("compression.type", "lz4"),
    ("linger.ms", "5"),
    ("queue.buffering.max.kbytes", "8192"),
];
const CONSUMER: [(&str, &str); 5] = [
    ("auto.offset.reset", "earliest"),
    ("check.crcs", "true"),
    ("queued.max.messages.kbytes", "16384"),
    ("fetch.max.bytes", "8388608"),
    ("fetch.queue.backoff.ms", "5"),
];
const DEBEZIUM_SCHEMA: &str = "[[source.schemas]]\ntable = 'bench.orders'\nkey = 'id'\ncolumns = { id = 'i32', \
    k = 'i32', c = 'text', pad = 'text', amount = 'decimal(12,2)', ts = 'datetime(6)' }";

pub(crate) async fn compare<S: Subject>(setup: &Setup<S>, shape: Shape, rounds: usize) {
    setup.session().await.execute("TRUNCATE orders").await;
    let ours = Ours::at_head(setup);
    backlog::write(setup, shape).await;
    let kafka = Kafka::start_tuned_in(setup.scratch());
    println!("\nKafka, with a backlog of {CHANGES} changes, {shape}\n");
    println!(
        "| Work | Changes/s (slowest to fastest) | Of the bare client | CPU s | Peak MB |\n|---|---|---|---|---|"
    );
    for (format, schema) in [("native", ""), ("debezium", DEBEZIUM_SCHEMA)] {
        let write = async |topic: &str| {
            kafka.create(topic, PARTITIONS, &[]).await;
            let sink = format!(
                "type = 'kafka'\nurl = '{}'\nformat = '{format}'\ntopic = '{topic}'",
                kafka.url()
            );
            measure::until_exit(Process::spawn(ours.deliver(&sink).arg("--until-caught-up")))
        };
        // It also warms the broker up.
        write(format).await;
        let messages = interleaved(kafka.read(format));
        assert_eq!(messages.iter().filter(|it| it.value.is_some()).count(), CHANGES);
        let scratch = setup.scratch();
        let reader = |group: String, sink: &str| {
            let config = format!(
                "name = '{group}'\n[source]\nurl = '{}'\ntopics = '{format}'\nformat = '{format}'\n{schema}\n[[sinks]]\n{sink}",
                kafka.url()
            );
            let mut command = Command::new(&setup.cdc);
            command
                .args(["--log", "error", "run", "--until-caught-up"])
                .arg(scratch.write("cdc.toml", config));
            command
        };

        let mut runs = [const { Vec::new() }; 5];
        for round in 0..rounds {
            let name = |what| format!("{format}-{what}-{round}");
            kafka.create(&name("bare"), PARTITIONS, &[]).await;
            // A new thread has a heap of its own, as a new process would.
            let bare = || produce(&kafka, &name("bare"), &messages);
            runs[0].push(std::thread::scope(|scope| scope.spawn(bare).join().unwrap()));
            runs[1].push(write(&name("ours")).await);
            runs[2].push(consume(&kafka, format, &name("bare"), messages.len()));
            let mut to_pipe = reader(name("pipe"), "type = 'stdout'");
            runs[3].push(piped(
                to_pipe.stdout(std::process::Stdio::piped()),
                CHANGES,
                Duration::ZERO,
            ));
            let clickhouse = ClickHouse::start_in(setup.scratch());
            let sink = format!("type = 'clickhouse'\nurl = '{}'", clickhouse.url());
            runs[4].push(measure::until_exit(Process::spawn(&mut reader(name("mirror"), &sink))));
            backlog::assert_mirrored(setup, &clickhouse).await;
        }
        runs.iter_mut()
            .for_each(|runs| runs.sort_by(|a: &Usage, b| a.seconds.total_cmp(&b.seconds)));
        let names = [
            "a bare producer",
            "`cdc run` into Kafka",
            "a bare consumer",
            "`cdc run` to a pipe",
            "`cdc run` to ClickHouse",
        ];
        for (index, name) in names.into_iter().enumerate() {
            let bare = runs[index.min(2) / 2 * 2][rounds / 2].seconds;
            let (rate, costs) = measure::columns(CHANGES, &runs[index]);
            println!(
                "| {format}: {name} | {rate} | {:.0}% | {costs} |",
                100.0 * bare / runs[index][rounds / 2].seconds
            );
        }
    }
}

/// In the order in which they were sent.
fn interleaved(mut messages: Vec<Message>) -> Vec<Message> {
    messages.sort_by_cached_key(|message| message.headers["cdc.version"].clone());
    messages
}

/// Each is a key, a value and headers, as ranges of one buffer, so that reading them costs little.
fn packed(messages: &[Message]) -> (String, Vec<Vec<Option<std::ops::Range<usize>>>>) {
    let mut text = String::new();
    let mut pack = |part: Option<&String>| {
        text.push_str(part?);
        Some(text.len() - part?.len()..text.len())
    };
    let parts = messages.iter().map(|Message { key, value, headers, .. }| {
        let headers = headers.iter().flat_map(|(name, value)| [Some(name), Some(value)]);
        [key.as_ref(), value.as_ref()].into_iter().chain(headers).map(&mut pack).collect()
    });
    let parts = parts.collect();
    (text, parts)
}

fn produce(kafka: &Kafka, topic: &str, messages: &[Message]) -> Usage {
    let (text, messages) = packed(messages);
    let (mut config, started) = (kafka.config(), Instant::now());
    config.extend(PRODUCER.map(|(name, value)| (name.into(), value.into())));
    let producer: ThreadedProducer<DefaultProducerContext> = config.create().unwrap();
    for parts in &messages {
        let part = |index: usize| parts[index].clone().map(|range| &text[range]);
        let header = |at| Header { key: part(at).unwrap(), value: part(at + 1) };
        let room = OwnedHeaders::new_with_capacity(parts.len() / 2);
        let headers =
            Some((2..parts.len()).step_by(2).map(header).fold(room, OwnedHeaders::insert));
        let mut record =
            BaseRecord { key: part(0), payload: part(1), headers, ..BaseRecord::to(topic) };
        while let Err((_, refused)) = producer.send(record) {
            record = refused;
            std::thread::sleep(Duration::from_millis(2));
        }
    }
    while producer.in_flight_count() > 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    let seconds = started.elapsed().as_secs_f64();
    let ends =
        (0..PARTITIONS).map(|at| producer.client().fetch_watermarks(topic, at, None).unwrap().1);
    assert_eq!(ends.sum::<i64>(), messages.len() as i64);
    Usage { seconds, ..Usage::default() }
}

fn consume(kafka: &Kafka, topic: &str, group: &str, count: usize) -> Usage {
    let (mut config, started) = (kafka.config(), Instant::now());
    config.extend(CONSUMER.map(|(name, value)| (name.into(), value.into())));
    let consumer: BaseConsumer = config.set("group.id", group).create().unwrap();
    consumer.subscribe(&[topic]).unwrap();
    consumer.iter().take(count).for_each(|message| drop(message.unwrap()));
    Usage { seconds: started.elapsed().as_secs_f64(), ..Usage::default() }
}
