//! Finds what is wrong for capture. It changes nothing.

use cdc_core::{Error, Finding, Result, TableFilter, TablePattern};
use serde::Deserialize;

use crate::{
    client::{Connection, Options, identifier, literal},
    names::{Names, Origin, START_AGAIN, lost},
    publication::{self, OWN_OPERATIONS, Publication},
    slot::Slot,
    survey::{Family, Member, Survey},
};

const EVERY_OPERATION: &str = "insert, update, delete, truncate";

#[derive(Deserialize)]
struct Facts {
    role: String,
    database: String,
    wal_level: String,
    can_replicate: bool,
    can_create: bool,
    most_slots: u32,
    slots: u32,
    most_senders: u32,
    synchronous_standbys: String,
}

impl Facts {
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
          current_setting('synchronous_standby_names') AS synchronous_standbys
        FROM pg_roles WHERE rolname = current_user";
        connection.select_one(sql).await
    }
}

/// What must be right before anything is created. `is_first` means that there is no checkpoint.
pub(crate) async fn setup(
    connection: &mut Connection,
    options: &Options,
    names: &Names,
    filter: &TableFilter,
    is_first: bool,
) -> Result<Vec<Finding>> {
    let facts = Facts::read(connection).await?;
    let has_slot = Slot::read(connection, &names.slot).await?.is_some();
    let survey = Survey::read(connection, &names.publications, filter).await?;

    let mut findings = server(&facts, options, !has_slot && is_first);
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
    findings.extend(publications(&existing, &facts, names, &survey, is_first));
    if names.publication_origin != Origin::Given || !existing.is_empty() {
        findings.extend(tables(&survey, filter, names, is_first));
    }
    Ok(findings)
}

/// What must stay right while the pipeline runs.
pub(crate) async fn again(
    connection: &mut Connection,
    options: &Options,
    names: &Names,
) -> Result<Vec<Finding>> {
    let mut findings = server(&Facts::read(connection).await?, options, false);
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
        .map(|(name, _)| spoilt(format!("the options of publication {name} were altered")))
        .collect()
}

fn server(facts: &Facts, options: &Options, needs_slot: bool) -> Vec<Finding> {
    let restart = |setting: &str| format!("ALTER SYSTEM SET {setting}; and restart the server");
    let is_us = |name: &str| name == "*" || name.eq_ignore_ascii_case(&options.application_name);
    let problems = [
        (
            facts.wal_level != "logical",
            format!("wal_level is {}, and must be logical", facts.wal_level),
            restart("wal_level = logical"),
        ),
        (facts.most_senders == 0, "max_wal_senders is 0".into(), restart("max_wal_senders = 10")),
        (
            needs_slot && facts.slots >= facts.most_slots,
            format!("all {} of max_replication_slots are taken", facts.most_slots),
            restart(&format!("max_replication_slots = {}", facts.slots + 10)),
        ),
        (
            !facts.can_replicate,
            format!("role {} lacks REPLICATION", facts.role),
            format!("ALTER ROLE {} REPLICATION;", facts.role),
        ),
        (
            facts.synchronous_standbys.split([',', ' ', '(', ')', '"']).any(is_us),
            format!(
                "synchronous_standby_names is '{}', so commits could wait for this pipeline",
                facts.synchronous_standbys
            ),
            "list the standbys there by their own names".into(),
        ),
    ];
    let found = problems.into_iter().filter(|(is_wrong, ..)| *is_wrong);
    found.map(|(_, problem, fix)| Finding::error(problem, fix)).collect()
}

fn publications(
    existing: &[Publication],
    facts: &Facts,
    names: &Names,
    survey: &Survey,
    is_first: bool,
) -> Vec<Finding> {
    let (name, mut findings) = (identifier(&names.publications[0]), altered(existing, names));
    match (names.publication_origin, existing) {
        (Origin::Given, []) => {
            let tables: Vec<_> = survey.captured().map(|family| &*family.root.sql_name).collect();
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
        // They are those of the pipeline's owner.
        (Origin::Given, [_, _]) => {}
        (Origin::Given, [given, ..]) => {
            if given.operations != EVERY_OPERATION {
                findings.push(Finding::warning(
                    format!("publication {name} leaves out some kinds of change"),
                    format!("ALTER PUBLICATION {name} SET (publish = '{EVERY_OPERATION}');"),
                ));
            }
            let is_split = |family: &Family| family.root.is_partitioned && family.root.is_published;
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
                    format!("ALTER PUBLICATION {foreign} OWNER TO {};", facts.role),
                ));
            }
        }
        (Origin::Pipeline, _) if !is_first => {
            findings.push(spoilt(format!("publication {name} or its twin is gone")));
        }
        _ if !facts.can_create => findings.push(Finding::error(
            format!("role {} cannot create publications", facts.role),
            format!(
                "GRANT CREATE ON DATABASE {} TO {}; or name an existing publication",
                facts.database, facts.role
            ),
        )),
        _ => {}
    }
    findings
}

/// What keeps any of a captured table's changes from being delivered.
pub(crate) fn tables(
    survey: &Survey,
    filter: &TableFilter,
    names: &Names,
    is_first: bool,
) -> Vec<Finding> {
    let is_given = names.publication_origin == Origin::Given;
    let mut findings = Vec::new();
    let matches_nothing = |pattern: &&TablePattern| {
        survey.0.iter().all(|family| !pattern.matches(&family.root.namespace, &family.root.name))
    };
    findings.extend(filter.included().iter().filter(matches_nothing).map(|pattern| {
        Finding::unmatched(
            pattern,
            "write schema.table, as in public.orders, and name a partitioned table by its root",
        )
    }));
    for family in survey.captured() {
        let Member { sql_name: table, unsent_columns, .. } = &family.root;
        if is_given && family.root.is_logged && !family.root.is_published {
            let publication = identifier(&names.publications[0]);
            findings.push(Finding::warning(
                format!("{table} is not in publication {publication}, so it is not captured"),
                format!("ALTER PUBLICATION {publication} ADD TABLE {table};"),
            ));
            continue;
        }
        if let Some(grant) = family.root.lacking_grant.as_ref().filter(|_| !is_given) {
            let finding = if is_first { Finding::error } else { Finding::warning };
            findings.push(finding(
                format!("only the owner of {table} can publish it"),
                format!("{grant}; or exclude the table, or name an existing publication"),
            ));
        }
        if !unsent_columns.is_empty() {
            findings.push(Finding::warning(
                format!(
                    "{table} is delivered without its generated columns: {}",
                    unsent_columns.join(", ")
                ),
                "only stored ones on Postgres 18 and later can be sent",
            ));
        }
        findings.extend(family.leaves().filter_map(|leaf| storage(leaf, is_given)));
    }
    findings
}

/// What keeps a captured table's existing rows from being read.
pub(crate) fn snapshots(survey: &Survey, is_first: bool) -> impl Iterator<Item = Finding> {
    survey.captured().filter_map(move |family| {
        let (table, grant) = (&family.root.sql_name, family.root.lacking_read.as_ref()?);
        Some((if is_first { Finding::error } else { Finding::warning })(
            format!("a snapshot cannot read every row of {table}"),
            format!("{grant}; or exclude the table, or set snapshot = \"never\""),
        ))
    })
}

/// Fails unless its updates and deletes are logged with the whole old row.
pub(crate) fn old_values(family: &Family) -> Result<()> {
    let lacking = family.members().filter(|it| !it.has_full_identity);
    let lacking: Vec<_> = lacking.map(|member| &member.sql_name).collect();
    let Some(first) = lacking.first() else { return Ok(()) };
    let fix = lacking.iter().map(|table| format!("ALTER TABLE {table} REPLICA IDENTITY FULL;"));
    Err(Error::fatal(format!("the REPLICA IDENTITY of {first} is not FULL"))
        .with_hint(fix.collect::<Vec<_>>().join(" ")))
}

/// Why a SELECT of the table could change with no word in the log.
pub(crate) fn gap(family: &Family, names: &Names, publications: &[Publication]) -> Option<Error> {
    let (root, is_given) = (&family.root, names.publication_origin == Origin::Given);
    let (table, publication) = (&root.sql_name, identifier(&names.publications[0]));
    let lacks_some = publications.iter().any(|it| it.operations != EVERY_OPERATION);
    let (problem, fix) = if let Some(it) = family.leaves().find_map(|leaf| storage(leaf, is_given))
    {
        (it.problem().to_string(), it.fix().to_string())
    } else if root.has_heirs {
        (format!("other tables inherit from {table}"), "use partitions".into())
    } else if is_given && (!root.is_published || root.is_filtered || lacks_some) {
        let fix = "publish the table, with no WHERE, and with every operation";
        (format!("publication {publication} lacks changes of {table}"), fix.to_string())
    } else {
        return None;
    };
    Some(Error::fatal(problem).with_hint(fix))
}

fn storage(leaf: &Member, is_given: bool) -> Option<Finding> {
    let table = &leaf.sql_name;
    if !leaf.is_logged {
        return Some(Finding::warning(
            format!("{table} is not in the log, so its changes are not captured"),
            format!("ALTER TABLE {table} SET LOGGED;"),
        ));
    }
    (!leaf.has_identity && !is_given).then(|| {
        Finding::warning(
            format!("{table} has no replica identity that can be sent, so its updates and deletes are not captured"),
            match leaf.has_full_identity {
                true => format!("give it a primary key, and ALTER TABLE {table} REPLICA IDENTITY DEFAULT;"),
                false => format!("ALTER TABLE {table} REPLICA IDENTITY FULL;"),
            },
        )
    })
}

fn spoilt(problem: String) -> Finding {
    Finding::if_fatal(lost(problem)).expect("it is fatal and has a hint")
}

pub(crate) fn require(findings: &[Finding]) -> Result<()> {
    match findings.iter().find(|finding| finding.is_error()) {
        Some(finding) if finding.fix() == START_AGAIN => Err(lost(finding.problem())),
        Some(finding) => Err(Error::fatal(finding.problem()).with_hint(finding.fix())),
        None => Ok(()),
    }
}
