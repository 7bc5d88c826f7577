//! Finds what is wrong with a server or an account.
//!
//! Privileges are tried rather than read from the grant tables, so roles and wildcards count.

use std::collections::BTreeSet;

use cdc_core::{Error, Finding, Result, TableFilter};

use crate::{
    binlog::file_created,
    client::{Connection, Options, code, error_code, identifier},
    schema::{TableName, visible_tables, wait_for_table},
    server::{Head, Settings},
};

const A_DAY_IN_SECONDS: u64 = 86_400;

struct Rule {
    setting: &'static str,
    expected: &'static str,
    /// `None` if capture cannot run without it.
    risk: Option<&'static str>,
}

const RULES: [Rule; 5] = [
    Rule { setting: "binlog_format", expected: "ROW", risk: None },
    Rule { setting: "binlog_transaction_compression", expected: "OFF", risk: None },
    Rule { setting: "binlog_row_value_options", expected: "", risk: None },
    Rule {
        setting: "binlog_row_image",
        expected: "FULL",
        risk: Some("changes will have absent columns"),
    },
    Rule {
        setting: "binlog_checksum",
        expected: "CRC32",
        risk: Some("a damaged event can go unnoticed"),
    },
];

fn setting_findings(settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    if settings.get("log_bin") != Some("ON") {
        let fix = "remove skip-log-bin from the server's options, add log-bin under [mysqld], and \
                   restart it";
        findings.push(Finding::error("log_bin is OFF, and must be ON", fix));
    }
    if settings.get("server_id") == Some("0") {
        findings.push(Finding::error(
            "server_id is 0, so the server refuses replicas",
            "SET PERSIST server_id = 1;",
        ));
    }
    for Rule { setting, expected, risk } in RULES {
        let Some(found) = settings.get(setting).filter(|found| *found != expected) else {
            continue;
        };
        let fix = format!("SET PERSIST {setting} = '{expected}';");
        findings.push(match risk {
            None => {
                Finding::error(format!("{setting} is '{found}', and must be '{expected}'"), fix)
            }
            Some(risk) => Finding::warning(
                format!("{setting} is '{found}' rather than '{expected}', so {risk}"),
                fix,
            ),
        });
    }
    let retention =
        settings.get("binlog_expire_logs_seconds").and_then(|seconds| seconds.parse().ok());
    if let Some(seconds @ 1..A_DAY_IN_SECONDS) = retention {
        let problem =
            format!("binlog_expire_logs_seconds is {seconds}, so a longer stop loses changes");
        findings
            .push(Finding::warning(problem, "SET PERSIST binlog_expire_logs_seconds = 604800;"));
    }
    findings
}

fn unlogged_databases(head: &Head, filter: &TableFilter, visible: &[TableName]) -> Vec<Finding> {
    let captured = visible.iter().filter(|name| filter.matches(&name.database, &name.table));
    let databases: BTreeSet<_> = captured.map(|name| &name.database).collect();
    let finding = |database: &String| {
        let is_in = |list: &str| list.split(',').any(|listed| listed == database);
        let fix = match &*head.only_databases {
            "" if is_in(&head.ignored_databases) => {
                format!("remove binlog-ignore-db={database} from")
            }
            only if !only.is_empty() && !is_in(only) => format!("add binlog-do-db={database} to"),
            _ => return None,
        };
        let problem = format!("the server leaves database {database} out of its binlog");
        Some(Finding::error(problem, format!("{fix} the server's options, and restart it")))
    };
    databases.into_iter().filter_map(finding).collect()
}

async fn cascades(connection: &mut Connection, filter: &TableFilter) -> Result<Vec<Finding>> {
    let sql = "SELECT constraint_schema, table_name, constraint_name FROM \
               information_schema.referential_constraints WHERE delete_rule IN ('CASCADE', 'SET \
               NULL') OR update_rule IN ('CASCADE', 'SET NULL')";
    let mut findings = Vec::new();
    for row in connection.query(sql).await? {
        let (database, table, key) = (row.text(0)?, row.text(1)?, row.text(2)?);
        if filter.matches(database, table) {
            findings.push(Finding::warning(
                format!(
                    "foreign key {key} changes rows of {database}.{table} without logging them"
                ),
                "have the application or a trigger change those rows first",
            ));
        }
    }
    Ok(findings)
}

fn refuse_errors(findings: Vec<Finding>) -> Result<()> {
    let blocking = findings.into_iter().find(Finding::is_error);
    blocking.map_or(Ok(()), |finding| Err(Error::fatal(finding.problem()).with_hint(finding.fix())))
}

/// Refuses to start on a server whose log could not be followed.
pub(crate) fn require_row_log(settings: &Settings) -> Result<()> {
    refuse_errors(setting_findings(settings))
}

/// Refuses to start if a captured table is not logged, and warns if some of its changes are not.
pub(crate) async fn require_logged_tables(
    connection: &mut Connection,
    head: &Head,
    filter: &TableFilter,
    visible: &[TableName],
) -> Result<()> {
    for finding in cascades(connection, filter).await? {
        tracing::warn!("{}", finding.problem());
    }
    refuse_errors(unlogged_databases(head, filter, visible))
}

pub(crate) async fn run(options: &Options, filter: &TableFilter) -> Result<Vec<Finding>> {
    let mut connection = Connection::open(options).await?;
    let settings = Settings::read(&mut connection).await?;
    let rows = connection.query("SELECT CURRENT_USER()").await?;
    let account = rows.first().map_or(Ok(""), |row| row.text(0))?;
    let (user, host) = account.rsplit_once('@').unwrap_or((account, "%"));
    let account = format!("{}@{}", identifier(user), identifier(host));

    let mut check = Check { connection, account, filter, findings: setting_findings(&settings) };
    let visible = visible_tables(&mut check.connection).await?;
    check.log_access(options, &settings, &visible).await?;
    check.table_access(&visible).await?;
    check.findings.extend(cascades(&mut check.connection, filter).await?);
    check.connection.close().await;
    Ok(check.findings)
}

struct Check<'a> {
    connection: Connection,
    account: String,
    filter: &'a TableFilter,
    findings: Vec<Finding>,
}

fn is_denied(error: &Error) -> bool {
    use code::*;
    matches!(
        error_code(error),
        Some(PRIVILEGE_DENIED | LOGIN_DENIED | DATABASE_DENIED | TABLE_DENIED | COLUMN_DENIED)
    )
}

impl Check<'_> {
    fn grant(&self, privilege: &str, on: &str) -> String {
        format!("GRANT {privilege} ON {on} TO {};", self.account)
    }

    fn lacks(&mut self, privilege: &str, on: &str) {
        let problem = format!("{} lacks {privilege} on {on}", self.account);
        if self.findings.iter().all(|finding| finding.problem() != problem) {
            self.findings.push(Finding::error(problem, self.grant(privilege, on)));
        }
    }

    async fn log_access(
        &mut self,
        options: &Options,
        settings: &Settings,
        visible: &[TableName],
    ) -> Result<()> {
        // A wrong setting also fails these, after the privilege is checked, and is reported already.
        let reported = self.findings.iter().any(Finding::is_error);
        match file_created(options, "").await {
            Err(error) if is_denied(&error) => self.lacks("REPLICATION SLAVE", "*.*"),
            Err(error) if !reported => return Err(error),
            _ => {}
        }
        match Head::read(&mut self.connection).await {
            Ok(head) => self.findings.extend(unlogged_databases(&head, self.filter, visible)),
            Err(error) if is_denied(&error) => self.lacks("REPLICATION CLIENT", "*.*"),
            Err(error) if !reported => return Err(error),
            Err(_) => {}
        }
        if settings.get("log_replica_updates").or(settings.get("log_slave_updates")) == Some("OFF")
        {
            let problem = "log_replica_updates is OFF, so changes that this server replicates are \
                           not in its log";
            self.findings.push(Finding::warning(
                problem,
                "SET PERSIST_ONLY log_replica_updates = ON; RESTART;",
            ));
        }
        Ok(())
    }

    async fn table_access(&mut self, visible: &[TableName]) -> Result<()> {
        for name in visible.iter().filter(|name| self.filter.matches(&name.database, &name.table)) {
            if !self.may_read(name).await? {
                self.lacks("SELECT", &name.quoted());
            }
        }
        for pattern in self.filter.included() {
            // The server refuses a table that the account may not read, even one that does not exist.
            let (database, table) = pattern.exact_parts();
            let probe = TableName {
                database: database.unwrap_or("any database").into(),
                table: table.unwrap_or("any table").into(),
            };
            let scope = match (database, table) {
                (Some(_), Some(_)) => probe.quoted(),
                (Some(database), None) => format!("{}.*", identifier(database)),
                (None, _) => "*.*".into(),
            };
            let matches_some =
                visible.iter().any(|name| pattern.matches(&name.database, &name.table));
            match (self.may_read(&probe).await?, matches_some) {
                (true, true) => {}
                (true, false) => self.findings.push(Finding::warning(
                    format!("{pattern} matches no table"),
                    "check its spelling and case",
                )),
                (false, false) => self.lacks("SELECT", &scope),
                (false, true) if database.is_some() && table.is_some() => {}
                (false, true) => {
                    let problem = format!(
                        "{pattern} can match tables that {} may not read, and a change to one \
                         stops the pipeline",
                        self.account
                    );
                    self.findings.push(Finding::warning(problem, self.grant("SELECT", &scope)));
                }
            }
        }
        Ok(())
    }

    async fn may_read(&mut self, name: &TableName) -> Result<bool> {
        match wait_for_table(&mut self.connection, name).await {
            Err(error) if is_denied(&error) => Ok(false),
            other => other.map(|_exists| true),
        }
    }
}
