//! Verification and repair.

mod live;
mod stopped;

use std::collections::BTreeSet;

use cdc_testkit::{ClickHouse, Mirror, OpenSearch, text, views};
use serde_json::Value;

/// One comparison, as `cdc verify --json` prints it.
#[derive(Debug)]
struct Round {
    /// Each is the kind, the sink, the table's own name, the row and any columns.
    wrong: Vec<String>,
    totals: Value,
}

/// Asserts that the exit status goes by the last comparison.
async fn verify(source: &Mirror, arguments: &[&str]) -> Vec<Round> {
    let mut command = source.project.command("verify");
    command.arg("--json").args(arguments.iter().map(|it| it.replace("$db", &source.name)));
    let output = tokio::task::spawn_blocking(move || command.output().unwrap()).await.unwrap();
    let (mut rounds, mut wrong) = (Vec::new(), Vec::new());
    for line in text(&output.stdout).lines().map(|line| line.parse::<Value>().unwrap()) {
        let word = |name| line[name].as_str().unwrap();
        if word("kind") == "totals" {
            assert_eq!(line["differences"], wrong.len());
            wrong.sort();
            rounds.push(Round { wrong: std::mem::take(&mut wrong), totals: line });
            continue;
        }
        let columns = line["columns"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| format!(" {}", it.as_str().unwrap()));
        assert!(["clickhouse", "elasticsearch"].iter().any(|it| word("sink_name").starts_with(it)));
        let table = word("table").split_once('.').unwrap().1;
        wrong.push(format!(
            "{} {} {table} {}{}",
            word("kind"),
            line["sink"],
            word("row"),
            columns.collect::<String>()
        ));
    }
    let log = format!("{}\n{}", text(&output.stderr), source.project.folder.read("log"));
    let last = rounds.last().unwrap_or_else(|| panic!("{log}"));
    let is_ok = last.wrong.is_empty() && last.totals["skipped"].as_array().unwrap().is_empty();
    assert_eq!(output.status.success(), is_ok, "{log}");
    rounds
}

impl Round {
    #[track_caller]
    fn assert_lists(&self, expected: impl IntoIterator<Item = impl Into<String>>) {
        let mut expected: Vec<String> = expected.into_iter().map(Into::into).collect();
        expected.sort();
        let [listed, planted] = [&self.wrong, &expected].map(BTreeSet::from_iter);
        let odd: Vec<_> = listed.symmetric_difference(&planted).take(20).collect();
        assert!(self.wrong == expected, "{odd:#?} of {} and {}", self.wrong.len(), expected.len());
        assert_eq!(self.totals["skipped"], serde_json::json!([]));
    }

    #[track_caller]
    fn assert_clean(&self) {
        self.assert_lists([""; 0]);
    }

    fn count(&self, name: &str) -> u64 {
        self.totals[name].as_u64().unwrap()
    }
}

/// Asserts that some rows are compared, and that none is wrong.
async fn assert_verified(source: &Mirror) {
    let round = verify(source, &[]).await.remove(0);
    round.assert_clean();
    assert!(round.count("rows") > 0);
}

/// ClickHouse is sink 1, and the search server sink 2. `keys` are the source's, and `rest` follows.
fn configure_both(source: &Mirror, keys: &str, rest: &str) {
    let (clickhouse, search) = (ClickHouse::shared().url(), OpenSearch::shared().url());
    let sinks = format!(
        "[[sinks]]\ntype = 'clickhouse'\nurl = '{clickhouse}'\n[[sinks]]\ntype = 'elasticsearch'\nurl = '{search}'"
    );
    views::configure(source, &format!("{keys}\n{sinks}\n{rest}"));
}

/// Sends one request about an index, whose name has the place of the `$`.
async fn tamper(source: &Mirror, request: &str, body: Value) {
    OpenSearch::shared().ask(&request.replace('$', &format!("{}.", source.name)), body).await;
}
