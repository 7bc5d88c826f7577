//! Finds what is wrong with a server or an account.
//!
//! Privileges are tried rather than read from the grant tables, so roles and wildcards count.

use std::collections::BTreeSet;

use cdc_core::{AdminContext, Error, ErrorKind, Finding, Result, TableFilter};

use crate::{
    binlog::file_created,
    client::{Connection, Options, code, error_code, identifier},
    schema::{Access, Patterns, TableName, filter_of, visible_tables, wait_for_table},
    server::{Head, Settings, is_replicating},
};

const A_DAY_IN_SECONDS: u64 = 86_400;

struct Rule {
    setting: &'static str,
    expected: &'static str,
    /// `None` if capture cannot run without it.
    risk: Option<&'static str>,
}

const RULES: [Rule; 3] = [
    Rule { setting: "binlog_format", expected: "ROW", risk: None },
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

/// The statement that changes a setting for good.
fn setting_fix(settings: &Settings, name: &str, value: &str) -> String {
    match settings.is_mysql_8_or_later() {
        true => format!("SET PERSIST {name} = {value};"),
        false => format!("SET GLOBAL {name} = {value}; -- and the same in the server's options"),
    }
}

/// Fails unless updates and deletes are logged with the whole old row.
pub(crate) fn old_values(settings: &Settings) -> Result<()> {
    match settings.get("binlog_row_image") {
        None | Some("FULL") => Ok(()),
        Some(found) => {
            Err(Error::fatal(format!("binlog_row_image is '{found}', and must be 'FULL'"))
                .with_hint(setting_fix(settings, "binlog_row_image", "'FULL'")))
        }
    }
}

fn setting_findings(settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    if settings.get("log_bin") != Some("ON") {
        let fix = "remove skip-log-bin from the server's options, add log-bin under [mysqld], and \
                   restart it";
        findings.push(Finding::error("log_bin is OFF, and must be ON", fix));
    }
    if settings.get("server_id") == Some("0") {
        let fix = setting_fix(settings, "server_id", "1");
        findings.push(Finding::error("server_id is 0, so the server refuses replicas", fix));
    }
    let lacks_documents = settings.get("binlog_row_image") != Some("FULL");
    let partial_json = Rule {
        setting: "binlog_row_value_options",
        expected: "",
        risk: Some("a partial update of JSON stops the pipeline unless binlog_row_image is FULL"),
    };
    for Rule { setting, expected, risk } in
        RULES.into_iter().chain(lacks_documents.then_some(partial_json))
    {
        let Some(found) = settings.get(setting).filter(|found| *found != expected) else {
            continue;
        };
        let fix = setting_fix(settings, setting, &format!("'{expected}'"));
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
        findings.push(Finding::warning(
            problem,
            setting_fix(settings, "binlog_expire_logs_seconds", "604800"),
        ));
    }
    findings
}

/// The setting, if it is off, by which a replica logs what it applies.
pub(crate) fn unlogged_updates_setting(settings: &Settings) -> Option<&'static str> {
    ["log_replica_updates", "log_slave_updates"]
        .into_iter()
        .find(|name| settings.get(name) == Some("OFF"))
}

pub(crate) async fn unlogged_replication(
    connection: &mut Connection,
    settings: &Settings,
) -> Result<Option<Finding>> {
    let Some(name) = unlogged_updates_setting(settings) else { return Ok(None) };
    let problem =
        format!("{name} is OFF, so changes that this server replicates are not in its log");
    let fix = match settings.is_mysql_8_or_later() {
        true => format!("SET PERSIST_ONLY {name} = ON; RESTART;"),
        false => format!("add {name} under [mysqld], and restart the server"),
    };
    let finding =
        if is_replicating(connection, settings).await? { Finding::error } else { Finding::warning };
    Ok(Some(finding(problem, fix)))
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

fn refuse_errors(findings: Vec<Finding>) -> Result<()> {
    let blocking = findings.into_iter().find(Finding::is_error);
    blocking.map_or(Ok(()), |finding| Err(Error::fatal(finding.problem()).with_hint(finding.fix())))
}

/// Refuses to start on a server whose log could not be followed.
pub(crate) async fn require_row_log(
    connection: &mut Connection,
    settings: &Settings,
) -> Result<()> {
    refuse_errors(setting_findings(settings))?;
    refuse_errors(unlogged_replication(connection, settings).await?.into_iter().collect())
}

/// Refuses to start if a captured table is not logged.
pub(crate) fn require_logged_tables(
    head: &Head,
    filter: &TableFilter,
    visible: &[TableName],
) -> Result<()> {
    refuse_errors(unlogged_databases(head, filter, visible))
}

pub(crate) async fn run(
    options: &Options,
    patterns: &Patterns,
    is_one_of_several: bool,
    cx: &AdminContext,
) -> Result<Vec<Finding>> {
    let mut connection = Connection::open(options).await?;
    let settings = Settings::read(&mut connection).await?;
    let filter = &filter_of(patterns, settings.lowercases_names())?;
    let account = &*connection.text("SELECT CURRENT_USER()").await?;
    let (user, host) = account.rsplit_once('@').unwrap_or((account, "%"));
    let account = format!("{}@{}", identifier(user), identifier(host));

    let (findings, may_lack_columns) = (setting_findings(&settings), cx.has_transforms());
    let mut check = Check { connection, account, filter, may_lack_columns, findings };
    let visible = visible_tables(&mut check.connection, &settings).await?;
    check.log_access(options, &settings, &visible, is_one_of_several).await?;
    check.rds_retention(&settings).await?;
    check.table_access(&visible).await?;
    check.connection.close().await;
    Ok(check.findings)
}

struct Check<'a> {
    connection: Connection,
    account: String,
    filter: &'a TableFilter,
    may_lack_columns: bool,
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
        is_one_of_several: bool,
    ) -> Result<()> {
        // A wrong setting also fails these, after the privilege is checked, and is reported already.
        let reported = self.findings.iter().any(Finding::is_error);
        match file_created(options, "").await {
            Err(error) if is_denied(&error) => self.lacks("REPLICATION SLAVE", "*.*"),
            Err(error) if !reported => return Err(error),
            _ => {}
        }
        match Head::read(&mut self.connection, settings).await {
            Ok(head) => self.findings.extend(unlogged_databases(&head, self.filter, visible)),
            Err(error) if is_denied(&error) => self.lacks("REPLICATION CLIENT", "*.*"),
            Err(error) if !reported => return Err(error),
            Err(_) => {}
        }
        self.findings.extend(unlogged_replication(&mut self.connection, settings).await?);
        if is_one_of_several && !settings.has_gtids() {
            let fix = "turn on enforce_gtid_consistency and gtid_mode on every host";
            self.findings.push(Finding::warning(
                "gtid_mode is not ON, so the pipeline cannot move to another host",
                fix,
            ));
        }
        Ok(())
    }

    /// RDS and Aurora purge the log by a setting of their own.
    async fn rds_retention(&mut self, settings: &Settings) -> Result<()> {
        const SETTING: &str = "'binlog retention hours'";
        let sql = format!("SELECT value FROM mysql.rds_configuration WHERE name = {SETTING}");
        let set = format!("CALL mysql.rds_set_configuration({SETTING}, 168);");
        let finding = match self.connection.query(&sql).await {
            Err(error) if is_denied(&error) && settings.is_on_rds() => Finding::warning(
                format!(
                    "RDS may purge the binlog at once unless {SETTING} is set, and {} may not \
                     read that setting",
                    self.account
                ),
                self.grant("SELECT", "mysql.rds_configuration"),
            ),
            Err(error) if error.kind() == ErrorKind::Fatal => return Ok(()),
            rows => match rows?.first().and_then(|row| row.number::<u64>(0).ok()?) {
                None => Finding::warning(
                    format!(
                        "{SETTING} is not set in mysql.rds_configuration, so RDS may purge the \
                         binlog at once, and any stop can lose changes"
                    ),
                    set,
                ),
                Some(hours @ ..24) => Finding::warning(
                    format!(
                        "{SETTING} is {hours} in mysql.rds_configuration, so a longer stop loses \
                         changes"
                    ),
                    set,
                ),
                Some(_) => return Ok(()),
            },
        };
        self.findings.push(finding);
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
                (true, false) => {
                    self.findings.push(Finding::unmatched(pattern, "check its spelling and case"))
                }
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
            other => other.map(|access| access != Access::SomeColumns || self.may_lack_columns),
        }
    }
}
