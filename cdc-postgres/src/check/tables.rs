//! What is wrong with the captured tables.

use cdc_core::{Error, Finding, Result, TablePattern};

use crate::{
    client::identifier,
    names::{Names, Origin},
    selection::{CaptureGap, Selection, UnloggedPolicy},
    survey::{Survey, TableInfo, TableTree},
};

const EVERY_OPERATION: &str = "insert, update, delete, truncate";

/// The tables and columns that match the filter and are left out. A wildcard asks only for the
/// tables that can be had, but one that is named is required.
pub(crate) fn tables(
    survey: &Survey,
    selection: &Selection,
    names: &Names,
    is_first: bool,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let matches_nothing = |pattern: &&TablePattern| {
        survey.0.iter().all(|tree| !pattern.matches(&tree.root.namespace, &tree.root.name))
    };
    findings.extend(selection.filter.included().iter().filter(matches_nothing).map(|pattern| {
        Finding::unmatched(
            pattern,
            "write schema.table, as in public.orders, and name a partitioned table by its root",
        )
    }));
    for tree in survey.captured() {
        let TableInfo { sql_name: table, unsent_columns, is_logged, .. } = &tree.root;
        if !selection.delivers(tree) {
            let publication = identifier(&names.publications[0]);
            let is_named = selection.filter.included().iter().any(|pattern| {
                pattern.exact_parts().1.is_some()
                    && pattern.matches(&tree.root.namespace, &tree.root.name)
            });
            let finding = if is_named { Finding::error } else { Finding::warning };
            findings.push(match is_logged {
                true => finding(
                    format!("{table} is not in publication {publication}, so it is not captured"),
                    format!("ALTER PUBLICATION {publication} ADD TABLE {table};"),
                ),
                false => finding(
                    format!("{table} is not in the log, so it is not captured"),
                    format!("ALTER TABLE {table} SET LOGGED;"),
                ),
            });
            continue;
        }
        let is_ours = is_first && *is_logged && names.publication_origin != Origin::Given;
        if let Some(grant) = tree.root.lacking_grant.as_ref().filter(|_| is_ours) {
            findings.push(Finding::error(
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
    }
    findings
}

/// The changes that the server counts and does not publish. Only a start is refused for them.
pub(crate) fn gaps<'a>(
    survey: &'a Survey,
    selection: &'a Selection,
    is_start: bool,
) -> impl Iterator<Item = Finding> + 'a {
    let gaps = survey.captured().flat_map(|tree| selection.gaps(tree));
    gaps.filter(|gap| selection.is_counted(gap)).filter_map(move |gap| {
        let (cause, fix) = explain(&gap);
        match selection.unlogged {
            UnloggedPolicy::Poll => Some(Finding::warning(
                format!(
                    "{cause}, so all of {} is read again when it has changed",
                    gap.root.sql_name
                ),
                fix,
            )),
            UnloggedPolicy::Refuse if is_start => Some(refusal(&gap, "and snapshots are off")),
            UnloggedPolicy::Refuse | UnloggedPolicy::Stop => Some(Finding::warning(
                format!("{cause}, so a change that the log lacks stops the pipeline"),
                fix,
            )),
            UnloggedPolicy::Ignore => None,
        }
    })
}

/// The changes that the server neither publishes nor counts.
pub(crate) fn uncounted_gaps<'a>(
    survey: &'a Survey,
    selection: &'a Selection,
) -> impl Iterator<Item = Finding> + 'a {
    let gaps = survey.captured().flat_map(|tree| selection.gaps(tree));
    let uncounted_gaps = gaps
        .filter(|gap| !selection.is_counted(gap) && selection.unlogged != UnloggedPolicy::Ignore);
    uncounted_gaps.map(|gap| match gap.leaf.is_foreign || selection.is_on_standby {
        true => refusal(&gap, "and nothing on this server shows when it changes"),
        false => refusal(&gap, "and track_counts is off"),
    })
}

/// Reading the table again would be wrong here: deletes are sometimes left out to keep an archive.
pub(crate) fn omitted_operations(
    survey: &Survey,
    selection: &Selection,
    names: &Names,
) -> Option<Finding> {
    let is_affected = |tree: &&TableTree| {
        tree.root.lacks_operations
            && !selection.owns_publications
            && selection.unlogged != UnloggedPolicy::Ignore
            && selection.delivers(tree)
            && !selection.insert_only.matches(&tree.root.namespace, &tree.root.name)
    };
    let table = &survey.captured().find(is_affected)?.root.sql_name;
    let publication = identifier(&names.publications[0]);
    Some(Finding::error(
        format!("publication {publication} leaves out some kinds of change of {table}"),
        format!(
            "ALTER PUBLICATION {publication} SET (publish = '{EVERY_OPERATION}'); or list its tables in insert_only_tables if what it has is all that you need"
        ),
    ))
}

pub(crate) fn refusal(gap: &CaptureGap<'_>, circumstance: &str) -> Finding {
    let (cause, fix) = explain(gap);
    Finding::error(
        format!("{cause}, {circumstance}"),
        format!(
            "{fix} or exclude {}, or list it in insert_only_tables if its logged inserts are all that you need",
            gap.root.sql_name
        ),
    )
}

/// Why the log lacks changes, and what would put them there.
fn explain(CaptureGap { root, leaf, lacks_inserts }: &CaptureGap<'_>) -> (String, String) {
    let table = &leaf.sql_name;
    if leaf.is_foreign {
        let fix = format!("ALTER TABLE {} DETACH PARTITION {table};", root.sql_name);
        return (format!("{table} is a foreign table"), fix);
    }
    if let Some(TableInfo { sql_name: table, .. }) =
        [leaf, root].into_iter().find(|it| !it.is_logged)
    {
        return (format!("{table} is not in the log"), format!("ALTER TABLE {table} SET LOGGED;"));
    }
    let unowned =
        [root, leaf].into_iter().find_map(|it| Some((&it.sql_name, it.lacking_grant.as_ref()?)));
    if let Some((table, grant)) = unowned.filter(|_| *lacks_inserts || leaf.has_identity) {
        return (format!("only the owner of {table} can publish it"), format!("{grant};"));
    }
    let fix = match leaf.has_full_identity {
        true => format!("give it a primary key, and ALTER TABLE {table} REPLICA IDENTITY DEFAULT;"),
        false => format!("ALTER TABLE {table} REPLICA IDENTITY FULL;"),
    };
    (format!("{table} has no replica identity for its updates and deletes"), fix)
}

/// What keeps a captured table's existing rows from being read. Transforms may do without some
/// columns, which the pipeline checks.
pub(crate) fn snapshots<'a>(
    survey: &'a Survey,
    selection: &'a Selection,
    is_first: bool,
    has_transforms: bool,
) -> impl Iterator<Item = Finding> + 'a {
    survey.captured().filter(|tree| selection.delivers(tree)).filter_map(
        move |TableTree { root, .. }| {
            let denied =
                root.denied_columns.first().filter(|_| !has_transforms).map(|(_, grant)| grant);
            let grant = root.lacking_read.as_ref().or(denied)?;
            Some((if is_first { Finding::error } else { Finding::warning })(
                format!("a snapshot cannot read every row of {}", root.sql_name),
                format!("{grant}; or exclude the table, or set snapshot = \"never\""),
            ))
        },
    )
}

/// Fails unless its updates and deletes are logged with the whole old row.
pub(crate) fn old_values(tree: &TableTree) -> Result<()> {
    let lacking = tree.members().filter(|it| !it.has_full_identity);
    let lacking: Vec<_> = lacking.map(|member| &member.sql_name).collect();
    let Some(first) = lacking.first() else { return Ok(()) };
    let fix = lacking.iter().map(|table| format!("ALTER TABLE {table} REPLICA IDENTITY FULL;"));
    Err(Error::fatal(format!("the REPLICA IDENTITY of {first} is not FULL"))
        .with_hint(fix.collect::<Vec<_>>().join(" ")))
}

/// Why a SELECT of the table could change with no word in the log, so that no view can rest on it.
pub(crate) fn view_problem(tree: &TableTree, names: &Names) -> Option<Error> {
    let root = &tree.root;
    let is_given = names.publication_origin == Origin::Given;
    let table = &root.sql_name;
    let publication = identifier(&names.publications[0]);
    let has_gap = |leaf: &&TableInfo| !leaf.is_logged || !(leaf.has_identity || is_given);
    let (problem, fix) = if let Some(leaf) = tree.leaves().find(has_gap) {
        explain(&CaptureGap { root, leaf, lacks_inserts: false })
    } else if root.has_child_tables {
        (format!("other tables inherit from {table}"), "use partitions".into())
    } else if is_given && (!root.is_published || root.is_filtered || root.lacks_operations) {
        let fix = "publish the table, with no WHERE, and with every operation";
        (format!("publication {publication} lacks changes of {table}"), fix.to_string())
    } else {
        return None;
    };
    Some(Error::fatal(problem).with_hint(fix))
}
