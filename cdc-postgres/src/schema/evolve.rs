//! Works out a table's definition from its previous one, the server's Relation message and the
//! current catalog.

use cdc_core::model::RemovedRows;
use serde::{Deserialize, Serialize};

use super::{Definition, Field, Table, Types, align, definition::Attribute};
use crate::{
    pgoutput::{Relation, SentColumn},
    values::{ColumnKind, ValueMismatch},
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TableChange {
    pub(crate) table: Table,
    /// Each added column's number, with what the existing rows hold in it.
    pub(super) fills: Vec<(i16, Option<String>)>,
    /// Existing rows may have changed with nothing in the log.
    pub(crate) is_rewritten: bool,
    /// Those are only these, which are gone unless one of `reads` brings them back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) removed: Option<RemovedRows>,
    /// What must be read again, with no schema event to announce it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) reads: Vec<Read>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Read {
    Table,
    Partition(u32),
}

impl TableChange {
    pub(crate) fn new(
        old: Option<&Table>,
        relation: &Relation,
        now: Option<&Definition>,
        types: &Types,
    ) -> Self {
        let attribute = |number| now.and_then(|now| now.attribute(number));
        let seen = |number| old.and_then(|old| old.field(number));
        let numbers = align::numbers(&relation.columns, old, now);
        let fields = numbers.iter().zip(&relation.columns);
        let fields = fields
            .map(|(number, sent)| field(*number, sent, seen(*number), attribute(*number), types));

        let mut change = Self::to(Table {
            namespace: relation.namespace.clone(),
            name: relation.name.clone(),
            fields: fields.collect(),
            key: key(&numbers, relation, old, now),
            storage: None,
            baseline: old.and_then(|old| old.baseline.clone()),
            is_stale: old.is_some_and(|old| old.is_stale),
            unsure_nulls: unsure_nulls(&numbers, old, now),
        });
        if let Some((old, now)) = old.zip(now) {
            change.fill_added_columns(old, now);
            change.is_rewritten = is_rewritten(old, &change.table, types);
            if let Some(baseline) = &mut change.table.baseline {
                // With another key, rows can have shared this one for a while.
                baseline.is_uncertain |=
                    !align::is_certain(numbers.len(), old, now) || baseline.key != now.key_id;
            }
        }
        change
    }

    /// A change that leaves the existing rows as they are.
    pub(crate) fn to(table: Table) -> Self {
        Self { table, fills: Vec::new(), is_rewritten: false, removed: None, reads: Vec::new() }
    }

    /// Makes room in a column for a value that the log has and the catalog does not allow.
    pub(crate) fn widen(mut table: Table, column: usize, mismatch: ValueMismatch) -> Self {
        let field = &mut table.fields[column];
        match (mismatch, field.kind.labels_mut()) {
            (ValueMismatch::Label(label), Some(labels)) => labels.push(label),
            _ => field.nullable = true,
        }
        Self::to(table)
    }

    fn fill_added_columns(&mut self, old: &Table, now: &Definition) {
        // A rewrite forgets the fill, and the default is then the best guess at it.
        let is_forgotten = old.baseline.iter().any(|it| {
            now.files.iter().any(|(oid, file)| {
                it.fingerprint.leaves.get(oid).is_some_and(|leaf| leaf.file != *file)
            })
        });
        for field in self.table.fields.iter_mut().filter(|field| old.field(field.number).is_none())
        {
            let Some(attribute) = now.attribute(field.number) else { continue };
            let fill =
                attribute.fill.clone().or(attribute.default.clone().filter(|_| is_forgotten));
            if attribute.is_later {
                field.default.clone_from(&fill);
            }
            if now.loses_fills && fill.is_some() && attribute.fill.is_none() {
                self.table.unsure_nulls.push(field.number);
                self.table.unsure_nulls.sort_unstable();
            }
            self.fills.push((field.number, fill));
        }
    }
}

/// Whether the steps from one to the other leave a copy's rows with other values than the server's.
fn is_rewritten(old: &Table, new: &Table, types: &Types) -> bool {
    let is_converted = |seen: &Field, field: &Field| match seen.type_id == field.type_id {
        true => seen.kind.labels().iter().any(|it| !field.kind.labels().contains(it)),
        false => !types.have_same_text(seen.type_id, field.type_id),
    };
    // One that the baseline has was there all along, as a generated column that became plain.
    let last_column = old.baseline.as_ref().map_or(0, |it| it.fingerprint.last_column);
    new.fields.iter().any(|field| match old.field(field.number) {
        Some(seen) => is_converted(seen, field),
        None => {
            let replaces =
                |seen: &Field| seen.name == field.name && new.field(seen.number).is_none();
            field.number <= last_column || old.fields.iter().any(replaces)
        }
    })
}

/// A column stays one of them, since the log can be older than a rewrite that forgets its fill.
fn unsure_nulls(numbers: &[i16], old: Option<&Table>, now: Option<&Definition>) -> Vec<i16> {
    let is_unsure = |number: &i16| {
        let has_fill =
            now.and_then(|now| now.attribute(*number)).is_some_and(|it| it.fill.is_some());
        has_fill || old.is_some_and(|old| old.unsure_nulls.contains(number))
    };
    let is_affected = now.is_none_or(|now| now.loses_fills);
    numbers.iter().copied().filter(|number| is_affected && is_unsure(number)).collect()
}

fn field(
    number: i16,
    sent: &SentColumn,
    seen: Option<&Field>,
    attribute: Option<&Attribute>,
    types: &Types,
) -> Field {
    let same_type = seen.filter(|seen| seen.type_id == sent.type_id);
    let (type_name, kind) = match (types.get(sent.type_id), same_type) {
        (Some(found), _) => {
            let declared =
                attribute.filter(|it| it.type_id == sent.type_id).map(|it| it.dimensions);
            // They stay as they were first seen, since the server does not tell when they change.
            let seen = same_type
                .map(|seen| seen.type_name.rsplit("[]").take_while(|it| it.is_empty()).count());
            let more = seen
                .or(declared)
                .filter(|_| found.name.ends_with("[]"))
                .unwrap_or(0)
                .saturating_sub(1);
            (found.name.clone() + &"[]".repeat(more), found.kind.clone())
        }
        (None, Some(seen)) => (seen.type_name.clone(), seen.kind.clone()),
        (None, None) => ("unknown".into(), ColumnKind::Text),
    };
    let trusted = attribute.filter(|it| !it.is_later && it.type_id == sent.type_id);
    let (nullable, default) = match trusted {
        Some(attribute) => (!attribute.not_null, attribute.default.clone()),
        None => {
            (seen.is_none_or(|seen| seen.nullable), same_type.and_then(|seen| seen.default.clone()))
        }
    };
    Field {
        number,
        name: sent.name.clone(),
        type_id: sent.type_id,
        type_name,
        kind,
        nullable,
        default,
    }
}

fn key(
    numbers: &[i16],
    relation: &Relation,
    old: Option<&Table>,
    now: Option<&Definition>,
) -> Vec<i16> {
    let current = now.map(|now| &now.key);
    let seen = old.map(|old| &old.key);
    let is_whole = |key: &&Vec<i16>| key.iter().all(|number| numbers.contains(number));
    let flagged = numbers.iter().zip(&relation.columns).filter(|(_, sent)| sent.in_identity);
    let identity: Vec<_> = flagged.map(|(number, _)| *number).collect();
    if identity.is_empty() || relation.has_full_identity {
        let trusted = current.filter(|_| now.is_some_and(|now| !now.key_is_later));
        return trusted.or(seen).or(current).filter(is_whole).cloned().unwrap_or_default();
    }
    // Part of a key would merge rows, and the flags leave out a column that is not sent.
    let is_unsent =
        |number: &i16| now.and_then(|now| now.attribute(*number)).is_some_and(|it| !it.is_sent);
    let covers = |key: &&Vec<i16>| identity.iter().all(|number| key.contains(number));
    if current.filter(covers).is_some_and(|key| key.iter().any(is_unsent)) {
        return Vec::new();
    }
    // The flags do not give the order.
    let mut known = current.into_iter().chain(seen).filter(covers);
    known.find(|key| key.len() == identity.len()).cloned().unwrap_or(identity.clone())
}
