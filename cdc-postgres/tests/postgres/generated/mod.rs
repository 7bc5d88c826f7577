//! Random DDL and writes, with the pipeline live, behind, stopped and crashing. After each round
//! the copy must equal the server's SELECT.

mod mirrors;
mod statements;
mod trial;

use cdc_testkit::Postgres;
use fastrand::Rng;

use self::{
    statements::Writer,
    trial::{Step, Trial},
};

/// Each seed has a database of its own, so that a script stays short.
const STATEMENTS_PER_SEED: usize = 150;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

struct Script {
    trial: Trial,
    random: Rng,
    writer: Writer,
    steps: Vec<Step>,
    /// How many statements the server has taken.
    taken: usize,
}

impl Script {
    async fn play(&mut self, step: Step) -> Result<(), String> {
        let outcome = self.trial.play(&step).await;
        self.taken += usize::from(outcome == Ok(true));
        if outcome != Ok(false) || !matches!(step, Step::Sql(_) | Step::Savepoint(_)) {
            self.steps.push(step);
        }
        outcome.map(drop)
    }

    async fn statements(&mut self, most: usize, may_save: bool) -> Result<(), String> {
        let goal = self.taken + self.random.usize(1..=most);
        while self.taken < goal {
            let Some(sql) = self.writer.next(&mut self.trial.session).await else { continue };
            let is_saved = may_save && self.random.u8(..3) == 0;
            self.play(if is_saved { Step::Savepoint(sql) } else { Step::Sql(sql) }).await?;
        }
        Ok(())
    }

    async fn work(&mut self) -> Result<(), String> {
        for _ in 0..self.random.u8(1..4) {
            if self.random.bool() {
                self.statements(4, false).await?;
                continue;
            }
            self.play(Step::Begin).await?;
            self.statements(6, true).await?;
            let end = if self.random.u8(..10) == 0 { Step::Rollback } else { Step::Commit };
            self.play(end).await?;
        }
        Ok(())
    }

    async fn round(&mut self) -> Result<(), String> {
        let stall = Step::Stall(self.random.usize(..6));
        // There is work at each gap.
        let stages = match self.random.u8(..10) {
            0 => vec![vec![Step::Start], vec![Step::Compare, Step::Crash]],
            1 => {
                vec![vec![Step::Start, stall], vec![Step::Resume], vec![Step::Compare, Step::Crash]]
            }
            2 | 3 => vec![vec![Step::Start], vec![Step::Crash]],
            4 | 5 => vec![vec![], vec![stall, Step::Start], vec![Step::Crash], vec![]],
            _ => vec![vec![], vec![]],
        };
        for (index, stage) in stages.into_iter().enumerate() {
            if index > 0 {
                self.work().await?;
            }
            for step in stage {
                self.play(step).await?;
            }
        }
        self.play(Step::Compare).await
    }
}

async fn replay(server: &Postgres, has_publication: bool, steps: &[Step]) -> Result<(), String> {
    let (mut trial, mut outcome) = (Trial::new(server, has_publication).await, Ok(false));
    for step in steps {
        outcome = trial.play(step).await;
        if outcome.is_err() {
            break;
        }
    }
    trial.end(server).await;
    outcome.map(drop)
}

/// Takes out ever shorter runs of steps, for as long as the rest `fails`. The last step stays.
async fn shrink(mut steps: Vec<Step>, mut fails: impl AsyncFnMut(&[Step]) -> bool) -> Vec<Step> {
    let mut length = steps.len();
    while length > 1 {
        length = length.div_ceil(2);
        let mut start = 0;
        while start + 1 < steps.len() {
            let mut shorter = steps.clone();
            shorter.drain(start..(start + length).min(steps.len() - 1));
            match fails(&shorter).await {
                true => steps = shorter,
                false => start += length,
            }
        }
    }
    steps
}

fn listing(steps: &[Step]) -> String {
    steps.iter().map(|step| format!("{step}\n")).collect()
}

async fn a_copy_equals_the_server(major: u32) {
    let server = Postgres::start(major, &["autovacuum_naptime = 5"]);
    let (mut taken, mut lost_seeds, first_seed) = (0, 0, setting("CDC_TEST_SEED", 1));
    for seed in first_seed.. {
        let has_publication = seed % 4 == 0;
        let mut script = Script {
            trial: Trial::new(&server, has_publication).await,
            random: Rng::with_seed(seed),
            writer: Writer::new(!seed),
            steps: Vec::new(),
            taken: 0,
        };
        let mut outcome = Ok(());
        while outcome.is_ok() && script.taken < STATEMENTS_PER_SEED {
            outcome = script.round().await;
        }
        let servers_fault = match outcome {
            Ok(()) => None,
            Err(_) => script.trial.decoding_error().await,
        };
        script.trial.end(&server).await;
        if let Some(error) = servers_fault {
            eprintln!("seed {seed} does not count, since the server cannot decode it: {error}");
            lost_seeds += 1;
            assert!(lost_seeds <= 2 + (seed - first_seed) / 10, "that is too often");
            continue;
        }
        if let Err(problem) = outcome {
            eprintln!("seed {seed}: {problem}\n{}", listing(&script.steps));
            let fails =
                async |steps: &[Step]| replay(&server, has_publication, steps).await.is_err();
            let steps = shrink(script.steps, fails).await;
            let outcome = replay(&server, has_publication, &steps).await;
            panic!("seed {seed} shrinks to this, with {outcome:?}:\n{}", listing(&steps));
        }
        taken += script.taken as u64;
        if taken >= setting("CDC_TEST_STATEMENTS", 600) {
            return eprintln!(
                "Postgres {major}: {taken} statements, from seeds {first_seed} to {seed}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "`cargo test-all` runs it"]
async fn a_copy_equals_the_oldest_server() {
    a_copy_equals_the_server(Postgres::OLDEST).await;
}

#[tokio::test]
async fn a_copy_equals_the_newest_server() {
    a_copy_equals_the_server(Postgres::NEWEST).await;
}

/// It goes on sending them as the root's.
#[tokio::test]
#[ignore = "`cargo test-all` runs it"]
async fn on_the_oldest_server_a_detached_partitions_new_rows_do_not_stay() {
    let script = [
        "CREATE TABLE rest PARTITION OF t1 DEFAULT",
        "INSERT INTO t1 VALUES (50, 50)",
        "ALTER TABLE t1 DETACH PARTITION rest",
        "INSERT INTO rest VALUES (1, -1), (2, -2)",
    ];
    let steps: Vec<_> =
        script.map(|it| Step::Sql(it.into())).into_iter().chain([Step::Compare]).collect();
    replay(&Postgres::start(Postgres::OLDEST, &[]), false, &steps).await.unwrap();
}

#[tokio::test]
async fn a_failing_script_shrinks_to_the_steps_that_matter() {
    let sql = |text: &str| Step::Sql(text.into());
    let mut steps: Vec<_> = (0..3).map(|id| sql(&format!("CALL tools.fill('t1', {id})"))).collect();
    // No pipeline can follow this.
    steps.insert(1, sql("DROP PUBLICATION theirs"));
    steps.push(Step::Compare);
    let server = Postgres::start(Postgres::usual(), &[]);
    let steps = shrink(steps, async |steps| replay(&server, true, steps).await.is_err()).await;
    assert_eq!(listing(&steps), "DROP PUBLICATION theirs;\n-- compare\n");
}
