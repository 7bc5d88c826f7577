//! `cargo campaign`: each source into every sink at once, under seeded writes, DDL and faults.
//!
//! The mirrors are compared with the source. For the sinks that append, one table has a known
//! history, and of the others all must have the same changes.

mod faults;
mod ledger;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use cdc_testkit::{
    Dialect, Mirror, Process, Proxy, Server, TEST_TIMEOUT,
    mix::{Ddl, Mix, OVERRIDES},
    views,
};
use fastrand::Rng;

use self::{
    faults::{Fault, Servers},
    ledger::Ledger,
};

/// A later snapshot could hide a wrong row, so the sinks are compared this often.
const FAULTS_PER_COMPARISON: usize = 20;

/// One source, with its pipeline.
struct Side {
    source: Mirror,
    mix: Mix,
    ddl: Vec<Ddl>,
    ledger: Ledger,
    /// In front of the source, ClickHouse, the search server and RabbitMQ.
    proxies: [Proxy; 4],
    pipeline: Process,
}

impl Side {
    async fn new(server: &impl Server, servers: &Servers, seed: u64) -> Self {
        let mut source = Mirror::of(server, "campaign", "SELECT 1").await;
        let (mix, ledger) =
            (Mix::create(&mut source, seed).await, Ledger::create(&mut source).await);
        // The search sink takes no updates of a table with no key.
        let key = source.either("bigint AUTO_INCREMENT", "bigserial");
        source.each(&[&format!("ALTER TABLE bag ADD serial {key} PRIMARY KEY")]).await;
        let proxies = [
            Proxy::to(server.address()).await,
            Proxy::to(&servers.clickhouse.address()).await,
            Proxy::to(&servers.search.address()).await,
            Proxy::to(&servers.rabbitmq.address()).await,
        ];
        let direct = std::mem::replace(
            &mut source.source_url,
            proxies[0].url_for(&server.url_of(&source.name)),
        );
        let [clickhouse, search, rabbitmq] = [
            proxies[1].url_for(servers.clickhouse.url()),
            proxies[2].url_for(&servers.search.url().replace("//", "//any@")),
            proxies[3].url_for(&servers.rabbitmq.url()),
        ];
        let config = format!(
            "tables = ['$db.*']\nread_timeout = '2s'
             [[sinks]]\ntype = 'clickhouse'\nurl = '{clickhouse}'\nflush_interval = '100ms'\ntimeout = '3s'\n{OVERRIDES}
             [[sinks]]\ntype = 'elasticsearch'\nurl = '{search}'\ntimeout = '5s'
             [[sinks]]\ntype = 'kafka'\nurl = '{}'\ntopic = '$db'\npartitions = 1
             [[sinks]]\ntype = 'rabbitmq'\nurl = '{rabbitmq}?heartbeat=2'\nqueue = '$db'\nspool.path = 'spool'
             [[sinks]]\ntype = 'jsonl'\npath = 'changes.jsonl'
             [[sinks]]\ntype = 'files'\nurl = 'lake'\nformat = 'jsonl'\nexactly_once = true",
            servers.kafka.url()
        );
        views::configure(&source, &config);
        source.source_url = direct;
        // From here on, every change is in the log.
        let first = source.project.try_catch_up();
        assert!(first.status.success(), "{}", cdc_testkit::text(&first.stderr));
        let pipeline = source.spawn();
        Self { source, mix, ddl: Vec::new(), ledger, proxies, pipeline }
    }

    /// Returns whether there was DDL.
    async fn write(&mut self, random: &mut Rng) -> bool {
        self.mix.write(&mut self.source, random.usize(..8)).await;
        self.ledger.write(&mut self.source, random).await;
        let has_ddl = random.u8(..5) == 0;
        if has_ddl {
            if self.ddl.is_empty() {
                self.ddl.extend(self.mix.shuffled_ddl());
            }
            self.mix.alter(&mut self.source, self.ddl.pop().unwrap()).await;
            self.mix.write(&mut self.source, random.usize(..4)).await;
        }
        has_ddl
    }

    fn assert_running(&mut self) {
        assert!(self.pipeline.exited().is_none(), "{}", self.source.project.folder.read("log"));
    }

    async fn converges(&mut self, servers: &Servers) {
        let started = Instant::now();
        loop {
            let mut difference = self.source.difference(&servers.clickhouse).await;
            if difference.is_none() {
                difference =
                    cdc_testkit::search::difference(&mut self.source, &servers.search).await;
            }
            if difference.is_none() {
                difference = self.ledger.difference(&mut self.source, servers).await;
            }
            let Some(difference) = difference else { return };
            self.assert_running();
            assert!(
                started.elapsed() < TEST_TIMEOUT,
                "{difference}\n{}",
                self.source.project.folder.read("log")
            );
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "`cargo campaign` runs it"]
async fn no_fault_loses_or_alters_a_row() {
    let number = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (seed, count) = (number("CDC_TEST_SEED", 1) as u64, number("CDC_TEST_FAULTS", 1000));
    let (mut servers, mut random) = (Servers::start(), Rng::with_seed(seed));
    let mut sides = [
        Side::new(&servers.mysql, &servers, seed).await,
        Side::new(&servers.postgres, &servers, seed).await,
    ];
    let (mut faults, mut statements, started) = (BTreeMap::<_, usize>::new(), 0, Instant::now());
    for turn in 1..=count {
        let side = &mut sides[random.usize(..2)];
        statements += usize::from(side.write(&mut random).await);
        tokio::time::sleep(Duration::from_millis(random.u64(..400))).await;
        side.assert_running();
        let fault = Fault::choose(&mut random);
        *faults.entry(fault).or_default() += 1;
        fault.strike(side, &mut servers, &mut random).await;
        if turn % FAULTS_PER_COMPARISON == 0 || turn == count {
            for side in &mut sides {
                side.converges(&servers).await;
            }
            println!("{turn} faults in {:.0?}, and no wrong row", started.elapsed());
        }
    }
    println!("seed {seed}: {faults:?}, with {statements} schema changes");
    for Side { source, ledger, .. } in &sides {
        let name = if source.dialect == Dialect::MySql { "MySQL" } else { "Postgres" };
        println!(
            "{name}: {} changes, of which the plain file had {} again",
            ledger.changes, ledger.repeats
        );
    }
}
