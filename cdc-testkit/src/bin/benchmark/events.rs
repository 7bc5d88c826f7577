//! What transforms and a spool cost, and the time from a commit to a consumer of RabbitMQ.

use std::{
    fs::{self, File},
    io::BufReader,
};

use cdc_testkit::{Process, RabbitMq, Scratch, eventually};
use futures::StreamExt;

use crate::{
    Setup,
    backlog::{self, CHANGES},
    latency::{self, MEASURED, WARM_UP},
    measure::{self, Usage},
    ours::Ours,
    subject::Subject,
};

/// Every row is copied and every update tested. The column that goes is a small one, so that little
/// is saved in writing.
pub(crate) const TRANSFORMS: &str = "[[transforms]]\ntype = 'keep_columns'\ntables = 'bench.orders'\n\
    columns = ['id', 'c', 'pad', 'amount', 'ts']\n\
    [[transforms]]\ntype = 'rule'\ntables = 'bench.orders'\nlabel = 'large'\nwhen = 'rose_to(amount, 2500.50)'";

pub(crate) async fn compare<S: Subject>(setup: &Setup<S>, rounds: usize) {
    let mut session = setup.session().await;
    session.execute(&format!("TRUNCATE orders; {}", S::whole_old_rows(true))).await;
    throughput(setup, rounds).await;
    delay(setup).await;
    session.execute(S::whole_old_rows(false)).await;
}

/// On the machine's own disk, where a sync is real.
fn spool(disk: &Scratch) -> String {
    format!("spool = {{ path = '{}' }}", disk.join("spool").display())
}

async fn throughput<S: Subject>(setup: &Setup<S>, rounds: usize) {
    let ours = Ours::at_head(setup);
    backlog::write(setup, S::SHAPES[0]).await;
    let catch_up = |sink: &str| {
        measure::until_exit(Process::spawn(ours.deliver(sink).arg("--until-caught-up")))
    };
    let scratch = setup.scratch();
    let output = scratch.join("output");
    let to_file = |rest: &str| {
        let usage = catch_up(&format!("type = 'jsonl'\npath = '{}'\n{rest}", output.display()));
        // The checkpoint is from before the transforms, so they start with a schema change.
        let lines = CHANGES + usize::from(rest == TRANSFORMS);
        assert_eq!(measure::count_lines(BufReader::new(File::open(&output).unwrap())), lines);
        fs::remove_file(&output).unwrap();
        usage
    };
    let mut runs: [Vec<Usage>; 4] = Default::default();
    for _ in 0..rounds {
        runs[0].push(to_file(""));
        runs[1].push(to_file(TRANSFORMS));
        runs[2].push(to_file(&spool(&Scratch::new())));
    }
    let broker = RabbitMq::start_in(Scratch::new());
    runs[3]
        .push(catch_up(&format!("type = 'rabbitmq'\nurl = '{}'\nqueue = 'backlog'", broker.url())));
    assert_eq!(broker.depth("backlog").await, Some(CHANGES));

    println!(
        "\nBacklog of {CHANGES} changes, in the native format\n\n\
         | `cdc run` | Rows/s (slowest to fastest) | × the first | CPU s | Peak MB |\n|---|---|---|---|---|"
    );
    runs.iter_mut()
        .for_each(|runs| runs.sort_by(|left, right| left.seconds.total_cmp(&right.seconds)));
    let names =
        ["To a file", "With a column filter and a rule", "Through a spool", "To RabbitMQ, once"];
    for (name, own) in names.iter().zip(&runs) {
        let (rate, costs) = measure::columns(CHANGES, own);
        let ratio = runs[0][rounds / 2].seconds / own[own.len() / 2].seconds;
        println!("| {name} | {rate} | {ratio:.2} | {costs} |");
    }
}

async fn delay<S: Subject>(setup: &Setup<S>) {
    latency::heading("a consumer of RabbitMQ");
    let (broker, disk) = (RabbitMq::start_in(Scratch::new()), Scratch::new());
    for (name, queue, rest) in
        [("`cdc run`", "direct", String::new()), ("Through a spool", "spooled", spool(&disk))]
    {
        setup.session().await.execute("TRUNCATE orders").await;
        let ours = Ours::at_head(setup);
        let sink = format!(
            "type = 'rabbitmq'\nurl = '{}'\nqueue = '{queue}'\n{rest}\n{TRANSFORMS}",
            broker.url()
        );
        let process = Process::spawn(&mut ours.deliver(&format!("format = 'debezium'\n{sink}")));
        eventually("the queue exists", async || broker.depth(queue).await.is_some()).await;
        let arrivals = broker
            .follow(queue)
            .await
            .filter_map(async |message| latency::age(str::from_utf8(&message.data).unwrap()));
        let delays = tokio::spawn(arrivals.skip(WARM_UP).take(MEASURED).collect());
        let cores = latency::load(setup, &process, "orders").await;
        latency::report(name, delays.await.unwrap(), cores);
    }
}
