use std::process::Command;

use cdc_testkit::{JSONL, Mirror, Postgres, run, views};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "`.ci/packaging` builds the programs, and runs it"]
async fn programs_built_outside_the_checkout_run_a_pipeline() {
    for (turn, program) in std::env::var("CDC_TEST_PROGRAMS").unwrap().split(':').enumerate() {
        let setup = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)";
        let mut source = Mirror::of(Postgres::shared(), &format!("outside_{turn}"), setup).await;
        views::configure(&source, JSONL);
        let mut command = Command::new(program);
        command.args(["run", "cdc.toml", "--until-caught-up"]).env("URL", &source.source_url);
        run(command.current_dir(source.project.folder.path()));
        source.each(&["DELETE FROM t"]).await;
        run(&mut command);
        let operations =
            Vec::from_iter(source.project.changes().into_iter().map(|mut it| it["op"].take()));
        assert_eq!(operations, ["snapshot_start", "read", "snapshot_end", "delete"], "{program}");
    }
}
