//! The checks that other tests rely on can fail.

use std::{net::TcpStream, panic::catch_unwind, path::Path, process::Command};

use cdc_testkit::{Folded, MySql, Process, Scratch, Server, eventually};
use serde_json::{Value, json};

#[test]
fn folding_notices_a_gap_a_reused_id_a_stale_version_and_a_torn_line() {
    let line = |id: u8, version: u8, before: Value, n: u8| {
        let change = json!({"table": "t", "key": {"k": 1}, "before": before, "after": {"k": 1, "n": n}, "id": id, "version": version.to_string()});
        format!("{change}\n")
    };
    let (insert, row) = (line(1, 1, Value::Null, 1), |n: u8| json!({"k": 1, "n": n}));
    let folded = Folded::from_lines(&format!(
        "{insert}{}{}",
        line(1, 2, Value::Null, 1),
        line(2, 3, row(1), 2)
    ));
    assert_eq!(
        (&folded.tables["t"], folded.changes, folded.repeats),
        (&vec![row(2).to_string()], 2, 1)
    );

    for wrong in [
        line(3, 2, row(2), 3),
        line(1, 2, row(1), 2),
        line(2, 1, row(1), 2),
        line(2, 2, row(1), 2).trim_end().into(),
    ] {
        assert!(
            catch_unwind(|| Folded::from_lines(&format!("{insert}{wrong}"))).is_err(),
            "{wrong}"
        );
    }
}

#[tokio::test]
async fn a_server_and_its_files_go_away_when_their_owner_is_killed() {
    const CHILD: &str = "CDC_TEST_OWN_A_SERVER";
    if std::env::var_os(CHILD).is_some() {
        let server = MySql::start(&[]);
        println!(
            "\nstarted {} {}",
            server.address(),
            server.session().await.text("SELECT @@tmpdir").await
        );
        return eventually("it is killed", async || false).await;
    }

    let (scratch, mut command) = (Scratch::new(), Command::new(std::env::current_exe().unwrap()));
    let owner = Process::spawn(
        command.args(["go_away", "--nocapture"]).env(CHILD, "1").stdout(scratch.log("out")),
    );
    eventually("the server starts", async || scratch.read("out").contains("\nstarted ")).await;
    let printed = scratch.read("out");
    let (address, folder) =
        printed.lines().find_map(|line| line.strip_prefix("started ")?.split_once(' ')).unwrap();
    assert!(TcpStream::connect(address).is_ok() && Path::new(folder).exists());

    drop(owner);
    eventually("both are gone", async || {
        TcpStream::connect(address).is_err() && !Path::new(folder).exists()
    })
    .await;
}
