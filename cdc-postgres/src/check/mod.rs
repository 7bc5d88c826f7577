//! Finds what is wrong for capture. It changes nothing.

mod tables;

use cdc_core::{Error, Finding, Result};
use serde::Deserialize;

pub(crate) use self::tables::{
    gaps, old_values, omitted_operations, refusal, snapshots, tables, uncounted_gaps, view_problem,
};
use crate::{
    client::{Connection, Options, identifier, literal},
    crash,
    names::{LOST_LOG_HINT, Names, Origin, lost_log},
    publication::{self, OWN_OPERATIONS, Publication},
    selection::Selection,
    slot::Slot,
    survey::{Survey, TableTree},
};

const FIRST_WITH_STANDBY_DECODING: u32 = 16;

#[derive(Deserialize)]
struct ServerSettings {
    role: String,
    database: String,
    wal_level: String,
    can_replicate: bool,
    can_create: bool,
    most_slots: u32,
    slots: u32,
    most_senders: u32,
    synchronous_standbys: String,
    keeps_any_amount: bool,
    sends_feedback: bool,
}

impl ServerSettings {
    async fn read(connection: &mut Connection) -> Result<Self> {
        // Amazon's servers grant replication through a role.
        let sql = "SELECT quote_ident(rolname) AS role, quote_ident(current_database()) AS database,
          current_setting('wal_level') AS wal_level,
          rolsuper OR rolreplication OR EXISTS (SELECT FROM pg_roles managed
            WHERE managed.rolname = 'rds_replication' AND pg_has_role(managed.oid, 'USAGE')) AS can_replicate,
          has_database_privilege(current_database(), 'CREATE') AS can_create,
          current_setting('max_replication_slots')::int AS most_slots,
          (SELECT count(*) FROM pg_replication_slots) AS slots,
          current_setting('max_wal_senders')::int AS most_senders,
          current_setting('synchronous_standby_names') AS synchronous_standbys,
          current_setting('max_slot_wal_keep_size') = '-1' AS keeps_any_amount,
          current_setting('hot_standby_feedback')::bool AS sends_feedback
        FROM pg_roles WHERE rolname = current_user";
        connection.select_one(sql).await
    }
}

/// What must be right before anything is created. `is_first` means that there is no checkpoint.
pub(crate) async fn setup(
    connection: &mut Connection,
    options: &Options,
    names: &Names,
    selection: &Selection,
    survey: &Survey,
    is_first: bool,
) -> Result<Vec<Finding>> {
    let settings = ServerSettings::read(connection).await?;
    let has_slot = Slot::read(connection, &names.slot).await?.is_some();

    let mut findings = server(&settings, options, !has_slot && is_first);
    if settings.keeps_any_amount && !matches!(names.slot_origin, Origin::Temporary(_)) {
        findings.push(Finding::warning(
            "max_slot_wal_keep_size is unlimited, so a stopped pipeline can fill the server's disk",
            "ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT pg_reload_conf(); with a size that the disk can spare",
        ));
    }
    if connection.is_standby {
        findings.extend(standby(&settings, connection.version, names));
        if names.publication_origin != Origin::Given {
            return Ok(findings);
        }
    }
    if names.slot_origin == Origin::Given && !has_slot && is_first {
        findings.push(Finding::error(
            format!("slot {} does not exist", names.slot),
            format!(
                "SELECT pg_create_logical_replication_slot({}, 'pgoutput'); or name no slot, and one is created",
                literal(&names.slot)
            ),
        ));
    }
    let existing = publication::read(connection, names).await?;
    findings.extend(publications(&existing, &settings, names, survey, is_first));
    findings.extend(existing.iter().find_map(|it| crash::risk(it, survey, connection.version)));
    if names.publication_origin != Origin::Given || !existing.is_empty() {
        findings.extend(tables(survey, selection, names, is_first));
        // A first start is refused for a table that it cannot publish, which says enough.
        let is_reported =
            |gap: &Finding| findings.iter().any(|it| gap.problem().starts_with(it.problem()));
        let gaps: Vec<_> = gaps(survey, selection, true).filter(|gap| !is_reported(gap)).collect();
        findings.extend(gaps.into_iter().chain(uncounted_gaps(survey, selection)));
        findings.extend(omitted_operations(survey, selection, names));
    }
    Ok(findings)
}

/// What must stay right while the pipeline runs.
pub(crate) async fn while_running(
    connection: &mut Connection,
    options: &Options,
    names: &Names,
) -> Result<Vec<Finding>> {
    let mut findings = server(&ServerSettings::read(connection).await?, options, false);
    findings.extend(altered(&publication::read(connection, names).await?, names));
    Ok(findings)
}

fn altered(existing: &[Publication], names: &Names) -> Vec<Finding> {
    let own = names
        .publications
        .iter()
        .zip(OWN_OPERATIONS)
        .filter(|_| names.publication_origin != Origin::Given);
    let altered = own.filter(|(name, operations)| {
        existing
            .iter()
            .any(|it| it.name == **name && (it.operations != *operations || !it.names_roots))
    });
    altered
        .map(|(name, _)| {
            lost_log_finding(format!("the options of publication {name} were altered"))
        })
        .collect()
}

fn server(settings: &ServerSettings, options: &Options, needs_slot: bool) -> Vec<Finding> {
    let restart = |setting: &str| format!("ALTER SYSTEM SET {setting}; and restart the server");
    let is_us = |name: &str| name == "*" || name.eq_ignore_ascii_case(&options.application_name);
    let problems = [
        (
            settings.wal_level != "logical",
            format!("wal_level is {}, and must be logical", settings.wal_level),
            restart("wal_level = logical"),
        ),
        (
            settings.most_senders == 0,
            "max_wal_senders is 0".into(),
            restart("max_wal_senders = 10"),
        ),
        (
            needs_slot && settings.slots >= settings.most_slots,
            format!("all {} of max_replication_slots are taken", settings.most_slots),
            restart(&format!("max_replication_slots = {}", settings.slots + 10)),
        ),
        (
            !settings.can_replicate,
            format!("role {} lacks REPLICATION", settings.role),
            format!("ALTER ROLE {} REPLICATION;", settings.role),
        ),
        (
            settings.synchronous_standbys.split([',', ' ', '(', ')', '"']).any(is_us),
            format!(
                "synchronous_standby_names is '{}', so commits could wait for this pipeline",
                settings.synchronous_standbys
            ),
            "list the standbys there by their own names".into(),
        ),
    ];
    let found = problems.into_iter().filter(|(is_wrong, ..)| *is_wrong);
    found.map(|(_, problem, fix)| Finding::error(problem, fix)).collect()
}

fn standby(
    settings: &ServerSettings,
    version: u32,
    names: &Names,
) -> impl Iterator<Item = Finding> {
    let problems = [
        (
            version < FIRST_WITH_STANDBY_DECODING,
            "the server is a standby, which can be read only from Postgres 16 on",
            "name the primary, or list both: postgres://user@one,other/database",
        ),
        (
            !settings.sends_feedback,
            "hot_standby_feedback is off, so a vacuum on the primary would invalidate the slot",
            "ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf();",
        ),
        (
            names.publication_origin != Origin::Given,
            "the server is a standby, where a pipeline cannot keep publications of its own",
            "on the primary, CREATE PUBLICATION cdc FOR TABLE … WITH (publish_via_partition_root = true); \
             and set publication = \"cdc\". Or name the primary",
        ),
    ];
    let found = problems.into_iter().filter(|(is_wrong, ..)| *is_wrong);
    found.map(|(_, problem, fix)| Finding::error(problem, fix))
}

fn publications(
    existing: &[Publication],
    settings: &ServerSettings,
    names: &Names,
    survey: &Survey,
    is_first: bool,
) -> Vec<Finding> {
    let name = identifier(&names.publications[0]);
    let mut findings = altered(existing, names);
    match (names.publication_origin, existing) {
        (Origin::Given, []) => {
            let tables: Vec<_> = survey.captured().map(|tree| &*tree.root.sql_name).collect();
            findings.push(Finding::error(
                format!("publication {name} does not exist"),
                match is_first {
                    true => format!(
                        "CREATE PUBLICATION {name} FOR TABLE {} WITH (publish_via_partition_root = true);",
                        tables.join(", ")
                    ),
                    false => "create it again and run `cdc remove`, after which every table is re-snapshotted".into(),
                },
            ));
        }
        // An observer reads the two publications of the pipeline's owner.
        (Origin::Given, [_, _]) => {}
        (Origin::Given, [given, ..]) => {
            let is_split = |tree: &TableTree| tree.root.is_partitioned && tree.root.is_published;
            if !given.names_roots && survey.captured().any(is_split) {
                findings.push(Finding::error(
                    format!("publication {name} sends partitions under their own names"),
                    format!("ALTER PUBLICATION {name} SET (publish_via_partition_root = true);"),
                ));
            }
        }
        _ if existing.len() == names.publications.len() => {
            for foreign in existing.iter().filter(|it| !it.is_owned).map(|it| identifier(&it.name))
            {
                findings.push(Finding::error(
                    format!("publication {foreign} is another role's"),
                    format!("ALTER PUBLICATION {foreign} OWNER TO {};", settings.role),
                ));
            }
        }
        (Origin::Pipeline, _) if !is_first => {
            findings.push(lost_log_finding(format!(
                "publication {name} or its `$updates` publication is gone"
            )));
        }
        _ if !settings.can_create => findings.push(Finding::error(
            format!("role {} cannot create publications", settings.role),
            format!(
                "GRANT CREATE ON DATABASE {} TO {}; or name an existing publication",
                settings.database, settings.role
            ),
        )),
        _ => {}
    }
    findings
}

fn lost_log_finding(problem: String) -> Finding {
    Finding::if_fatal(lost_log(problem)).expect("it is fatal and has a hint")
}

pub(crate) fn require(findings: &[Finding]) -> Result<()> {
    match findings.iter().find(|finding| finding.is_error()) {
        Some(finding) if finding.fix() == LOST_LOG_HINT => Err(lost_log(finding.problem())),
        Some(finding) => Err(Error::fatal(finding.problem()).with_hint(finding.fix())),
        None => Ok(()),
    }
}
