//! This build beside an earlier one, on the same logs and tables, in turns.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use cdc_testkit::{ClickHouse, Kafka, OpenSearch, Process, RabbitMq, Scratch, Session, run};

use crate::{
    Part, Setup, backlog, events, files, latency,
    measure::{self, Usage},
    ours::Ours,
    snapshot,
    subject::{Subject, filling},
    tables, views,
};

const TABLES: usize = 500;
const FILE: &str = "type = 'jsonl'\npath = 'output'\nformat = 'debezium'";

/// `setup` has the earlier executable, whose checkpoints both can read.
struct Pair<'a, S> {
    setup: &'a Setup<S>,
    later: &'a Path,
    rounds: usize,
}

struct Run<'a> {
    /// No other run of its row has it.
    name: String,
    program: &'a Path,
}

impl Run<'_> {
    /// The same arguments, for this run's program.
    fn command(&self, prepared: &Command) -> Command {
        let mut command = Command::new(self.program);
        command.args(prepared.get_args());
        command
    }
}

pub(crate) async fn compare<S: Subject>(
    setup: &Setup<S>,
    later: &Path,
    parts: &[Part],
    rounds: usize,
) {
    println!(
        "\n| Work | Earlier, s | Now, s | Ratio | CPU s | Peak MB |\n|---|---|---|---|---|---|"
    );
    let pair = Pair { setup, later, rounds };
    for part in parts {
        setup.session().await.each(&["TRUNCATE orders", "TRUNCATE unindexed"]).await;
        match part {
            Part::Backlog => pair.backlog().await,
            Part::Kafka => pair.kafka().await,
            Part::Events => pair.rabbitmq().await,
            Part::Search => pair.search().await,
            Part::Snapshot => pair.snapshots().await,
            Part::Memory => pair.large_transaction().await,
            Part::Views => pair.view().await,
            Part::Verify => pair.verify().await,
            Part::Tables => pair.tables().await,
            Part::Latency => pair.latency().await,
            Part::Files => pair.files().await,
            Part::Scale => pair.scale().await,
            Part::Mirrors => pair.mirrors().await,
            Part::Typed => {
                println!("| Typed reading times this library, and no executable | | | | | |")
            }
            Part::Trickle => {
                println!("| A trickle is timed by itself: use `--cdc` for each build | | | | | |")
            }
        }
    }
}

impl<S: Subject> Pair<'_, S> {
    /// Times the command that `prepare` gives for each run, and keeps its other value meanwhile.
    async fn row<T>(&self, work: &str, mut prepare: impl AsyncFnMut(&Run<'_>) -> (Command, T)) {
        self.measured_row(work, async |run| {
            let (prepared, _kept) = prepare(run).await;
            measure::until_exit(Process::spawn(run.command(&prepared).stdout(Stdio::null())))
        })
        .await;
    }

    /// The ratio is the median of those within a round, since the machine's speed drifts.
    async fn measured_row(&self, work: &str, mut measure: impl AsyncFnMut(&Run<'_>) -> Usage) {
        let mut runs: [Vec<Usage>; 2] = Default::default();
        for round in 0..self.rounds {
            for side in [round % 2, 1 - round % 2] {
                let program = [&self.setup.cdc, self.later][side];
                let run = Run { name: format!("run{round}-{side}"), program };
                self.setup.is_laters_turn.set(side == 1);
                runs[side].push(measure(&run).await);
                self.setup.is_laters_turn.set(false);
            }
        }
        let median = |mut all: Vec<f64>| {
            all.sort_by(f64::total_cmp);
            all[all.len() / 2]
        };
        let both =
            |of: fn(&Usage) -> f64| runs.each_ref().map(|it| median(it.iter().map(of).collect()));
        let ratio =
            median(runs[0].iter().zip(&runs[1]).map(|(a, b)| b.seconds / a.seconds).collect());
        let ([earlier, now], cpu, peak) =
            (both(|it| it.seconds), both(|it| it.cpu_seconds), both(|it| it.peak_megabytes));
        println!("| {work} | {earlier:.3} | {now:.3} | {ratio:.2} | {cpu:.2?} | {peak:.0?} |");
    }

    async fn backlog(&self) {
        let setup = self.setup;
        setup.session().await.execute(S::whole_old_rows(true)).await;
        let ours = Ours::at_head(setup);
        backlog::write(setup, S::SHAPES[S::SHAPES.len() - 1]).await;
        let file = "type = 'jsonl'\npath = 'state/output'";
        for (work, sink) in [
            ("A backlog, to Debezium's JSON", format!("{file}\nformat = 'debezium'")),
            ("With a column filter and a rule", format!("{file}\n{}", events::TRANSFORMS)),
            ("Through a spool", format!("{file}\nspool.path = 'state/spool'")),
        ] {
            self.row(work, async |_| (drain(&ours, &sink), ())).await;
        }
        self.row("To ClickHouse", async |_| {
            let server = ClickHouse::start_in(setup.scratch());
            (drain(&ours, &format!("type = 'clickhouse'\nurl = '{}'", server.url())), server)
        })
        .await;
        setup.session().await.execute(S::whole_old_rows(false)).await;
    }

    async fn files(&self) {
        let ours = Ours::at_head_with(self.setup, files::SINK);
        backlog::write(self.setup, S::SHAPES[0]).await;
        for (format, keys) in files::FORMATS {
            let sink = format!("{}\n{keys}", files::SINK);
            self.row(&format!("To {format}"), async |_| (drain(&ours, &sink), ())).await;
        }
    }

    async fn latency(&self) {
        self.measured_row("Commit to delivery, p50 in ms, and cores", async |run| {
            self.setup.session().await.execute("TRUNCATE unindexed").await;
            let ours = Ours::at_head(self.setup);
            let (mut delays, cores) =
                latency::observe(self.setup, run.command(&ours.command(None))).await;
            delays.sort_by(f64::total_cmp);
            Usage { seconds: delays[delays.len() / 2], cpu_seconds: cores, ..Usage::default() }
        })
        .await;
    }

    /// A fifth of the backlog, for the sinks that their servers hold up.
    async fn small_backlog(&self) -> Ours<'_, S> {
        let ours = Ours::at_head(self.setup);
        backlog::write_some(self.setup, S::SHAPES[0], 2000).await;
        ours
    }

    async fn kafka(&self) {
        let (setup, ours) = (self.setup, Ours::at_head(self.setup));
        backlog::write(setup, S::SHAPES[0]).await;
        let kafka = Kafka::start_tuned_in(setup.scratch());
        let to_kafka =
            |topic: &str| format!("type = 'kafka'\nurl = '{}'\ntopic = '{topic}'", kafka.url());
        run(&mut drain(&ours, &to_kafka("read")));
        self.row("To Kafka", async |Run { name, .. }| (drain(&ours, &to_kafka(name)), ())).await;
        self.row("From Kafka", async |Run { name, .. }| {
            let (scratch, mut command) = (setup.scratch(), Command::new(self.later));
            let config = format!(
                "name = '{name}'\nsource = {{ url = '{}', topics = 'read' }}\nsinks = [{{ type = 'stdout' }}]",
                kafka.url()
            );
            command.args(["--log", "error", "run", "--until-caught-up"]);
            command.arg(scratch.write("cdc.toml", config));
            (command, scratch)
        })
        .await;
    }

    async fn rabbitmq(&self) {
        let ours = self.small_backlog().await;
        let broker = RabbitMq::start_in(Scratch::new());
        self.row("To RabbitMQ", async |Run { name, .. }| {
            (
                drain(
                    &ours,
                    &format!("type = 'rabbitmq'\nurl = '{}'\nqueue = '{name}'", broker.url()),
                ),
                (),
            )
        })
        .await;
    }

    async fn search(&self) {
        let ours = self.small_backlog().await;
        let search = OpenSearch::start_tuned_in(self.setup.scratch());
        let sink = format!("type = 'elasticsearch'\nurl = '{}'", search.url());
        // Its JVM is slow at first.
        run(&mut drain(&ours, &sink));
        self.row("To OpenSearch", async |_| {
            search.send("DELETE /bench.orders", "").await;
            (drain(&ours, &sink), ())
        })
        .await;
    }

    /// The command of a run that finds no checkpoint and no output.
    fn first_run(&self, ours: &Ours<'_, S>, keys: &str, sink: &str) -> Command {
        let command = ours.next_run(keys, sink);
        run(Command::new(self.later).arg("remove").arg(ours.config()));
        let _ = fs::remove_file(ours.config().with_file_name("output"));
        command
    }

    async fn fill(&self, table: &str) {
        let statements = [filling::<S>(table, 0..100), format!("SELECT SUM(k) FROM {table}")];
        self.setup.session().await.each(&[&statements[0], &statements[1]]).await;
        self.setup.server.settle().await;
    }

    async fn snapshots(&self) {
        let ours = Ours::unstarted(self.setup);
        for (work, table) in [("A snapshot", "orders"), ("With no key", "unindexed")] {
            self.fill(table).await;
            let keys = format!("tables = ['bench.{table}']");
            self.row(work, async |_| (self.first_run(&ours, &keys, FILE), ())).await;
        }
    }

    async fn large_transaction(&self) {
        let ours = Ours::at_head(self.setup);
        self.fill("unindexed").await;
        self.row("One transaction", async |_| (drain(&ours, "type = 'stdout'"), ())).await;
    }

    async fn scale(&self) {
        let (ours, sink) = (Ours::at_head(self.setup), "type = 'stdout'\nformat = 'debezium'");
        let mut session = self.setup.session().await;
        session.execute(&filling::<S>("orders", 0..1000)).await;
        self.row("One transaction of 10M rows", async |_| (drain(&ours, sink), ())).await;
        let ours = Ours::unstarted(self.setup);
        snapshot::fill_large::<S>(&mut session).await;
        for (work, table) in [("Their snapshot", "orders"), ("A snapshot of 2 MB rows", "large")] {
            let keys = format!("tables = ['bench.{table}']");
            self.row(work, async |_| (self.first_run(&ours, &keys, sink), ())).await;
        }
        session.execute("DROP TABLE large").await;
    }

    async fn view(&self) {
        let mut session = self.setup.session().await;
        views::create::<S>(&mut session).await;
        let (ours, sink) =
            (Ours::unstarted(self.setup), format!("type = 'stdout'\n{}", views::VIEW));
        self.row("A view's snapshot", async |_| (self.first_run(&ours, "", &sink), ())).await;
        let ours = Ours::at_head(self.setup);
        for number in 1..=views::TRANSACTIONS {
            session.execute(&views::transaction(number)).await;
        }
        self.row("Its backlog", async |_| (drain(&ours, &sink), ())).await;
        session.execute("DROP TABLE users, roles, user_role").await;
    }

    async fn verify(&self) {
        self.fill("orders").await;
        self.row("Verifying ClickHouse", async |this| {
            let (ours, server) =
                (Ours::unstarted(self.setup), ClickHouse::start_in(self.setup.scratch()));
            let sink = format!("type = 'clickhouse'\nurl = '{}'", server.url());
            run(&mut this.command(&self.first_run(&ours, "tables = ['bench.orders']", &sink)));
            let mut command = Command::new(this.program);
            command.args(["--log", "error", "verify"]).arg(ours.config());
            (command, (ours, server))
        })
        .await;
    }

    async fn small_tables(&self) -> Session {
        let mut session = self.setup.session().await;
        for table in 0..TABLES {
            let drop = format!("DROP TABLE IF EXISTS small{table}");
            let create =
                format!("CREATE TABLE small{table} (id int PRIMARY KEY, k int, note text)");
            let fill =
                format!("INSERT INTO small{table} SELECT n, 0, 'note' FROM numbers WHERE n < 10");
            session.each(&[&drop, &create, &fill]).await;
        }
        self.setup.server.settle().await;
        session
    }

    async fn tables(&self) {
        let (ours, mut session) = (Ours::unstarted(self.setup), self.small_tables().await);
        let mut columns = 0;
        for (work, sink) in
            [("A snapshot of 500 small tables", FILE), ("The same, with a transform", tables::SINK)]
        {
            let first_run = || self.first_run(&ours, tables::KEYS, sink);
            self.row(work, async |_| (first_run(), ())).await;
            for (work, updated, is_altered) in [
                ("A start of those", 0, false),
                ("With 10 updates in each", TABLES, false),
                ("With 20 ALTERs", tables::ALTERS, true),
            ] {
                self.row(work, async |this| {
                    let command = first_run();
                    run(&mut this.command(&command));
                    for table in 0..updated {
                        if is_altered {
                            columns += 1;
                            session
                                .execute(&format!("ALTER TABLE small{table} ADD c{columns} int"))
                                .await;
                        }
                        session.execute(&format!("UPDATE small{table} SET k = k + 1")).await;
                    }
                    // Otherwise Postgres's reader waits for the log to be flushed.
                    tokio::time::sleep(Duration::from_millis(300)).await;
                    (command, ())
                })
                .await;
            }
        }
    }

    async fn mirrors(&self) {
        self.small_tables().await;
        let ours = Ours::unstarted(self.setup);
        self.row("500 small tables into ClickHouse", async |_| {
            let server = ClickHouse::start_in(self.setup.scratch());
            let sink = format!("type = 'clickhouse'\nurl = '{}'", server.url());
            (self.first_run(&ours, tables::KEYS, &sink), server)
        })
        .await;
    }
}

fn drain(ours: &Ours<'_, impl Subject>, sink: &str) -> Command {
    let mut command = ours.deliver(sink);
    command.arg("--until-caught-up");
    command
}
