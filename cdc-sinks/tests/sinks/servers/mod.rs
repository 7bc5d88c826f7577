//! The sinks on real servers.

mod cascades;
mod clickhouse;
mod conformance;
mod credentials;
mod elasticsearch;
mod files;
mod healing;
mod kafka;
mod outbox;
mod own_mirror;
mod ownership;
mod partitions;
mod postgres;
mod rabbitmq;
mod shards;
mod spool;
mod stalled_pass;
mod stores;

/// Runs other tests of this executable, with a variable that names their server's release.
fn pass_with((variable, release): (&str, impl std::fmt::Debug), filters: &[String], skipped: &str) {
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .env(variable, format!("{release:?}"))
        .args(filters)
        .args(["--skip", skipped])
        .output()
        .unwrap();
    let log = cdc_testkit::text(&output.stdout);
    assert!(output.status.success() && !log.contains(" 0 passed"), "{log}");
}
