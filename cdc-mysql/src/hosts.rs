//! Chooses among the URL's hosts.

use cdc_core::{AdminContext, Error, ErrorKind, Finding, Result};

use crate::{
    check,
    client::{Connection, Options},
    gtid::Gtids,
    schema::Patterns,
    server::{Head, Settings},
};

/// One error for all hosts. While any of them may yet serve, it is transient.
pub(crate) fn combined(mut errors: Vec<Error>) -> Error {
    let leading = errors.iter().position(|error| error.kind() == ErrorKind::Transient);
    let leading = errors.remove(leading.unwrap_or(0));
    errors.iter().rev().fold(leading, |all, other| all.context(format_args!("{other}\nand")))
}

/// Each host must be fit to take over, so each is checked. Capture can run while some are down.
pub(crate) async fn check(
    options: &Options,
    patterns: &Patterns,
    cx: &AdminContext,
) -> Result<Vec<Finding>> {
    if options.addresses.len() == 1 {
        return check::run(options, patterns, false, cx)
            .await
            .map_err(|error| error.context(options.name()));
    }
    let (mut findings, mut unreachable) = (Vec::new(), Vec::new());
    for options in (0..options.addresses.len()).map(|host| options.at(host)) {
        let found = check::run(&options, patterns, true, cx).await.unwrap_or_else(|error| {
            let is_down = error.kind() == ErrorKind::Transient;
            unreachable.extend(is_down.then(|| error.clone().context(options.name())));
            let finding = if is_down { Finding::warning } else { Finding::error };
            vec![finding(error.to_string(), "fix that, or take the host out of the URL")]
        });
        findings.extend(found.iter().map(|it| {
            let finding = if it.is_error() { Finding::error } else { Finding::warning };
            finding(format!("{}: {}", options.name(), it.problem()), it.fix())
        }));
    }
    if unreachable.len() == options.addresses.len() {
        Err(combined(unreachable))
    } else {
        Ok(findings)
    }
}

/// Returns the host to move to once the current one has been left behind.
///
/// A demoted primary or a stopped replica goes on sending heartbeats, so the stream cannot tell. It
/// shows in a read-only server that stands still while a writable one has more of the same history.
/// A read-only one is no place to move to, since what it has in excess may be its own.
pub(crate) async fn better_host(options: &Options, current: usize) -> usize {
    let others = || (0..options.addresses.len()).filter(|host| *host != current);
    if others().next().is_none() {
        return std::future::pending().await;
    }
    let mut behind_at = None;
    loop {
        tokio::time::sleep(options.read_timeout / 2).await;
        let was_behind_at = behind_at.take();
        let Ok((true, ours)) = replication_state(&options.at(current)).await else { continue };
        for host in others() {
            let Ok((false, theirs)) = replication_state(&options.at(host)).await else { continue };
            if theirs != ours && theirs.contains_all(&ours) {
                if was_behind_at.as_ref() == Some(&ours) {
                    return host;
                }
                behind_at = Some(ours.clone());
            }
        }
    }
}

/// Whether the host is read-only, and the GTIDs that it has executed.
async fn replication_state(options: &Options) -> Result<(bool, Gtids)> {
    let mut connection = Connection::open(options).await?;
    let settings = Settings::read(&mut connection).await?;
    let head = Head::read(&mut connection, &settings).await?;
    connection.close().await;
    Ok((settings.is_read_only(), head.executed))
}
