//! Works out a table from its last shape, the server's announcement and today's catalog.

use serde::{Deserialize, Serialize};

use super::{Definition, Field, Table, Types, align, definition::Attribute, table::Storage};
use crate::{
    pgoutput::{Relation, SentColumn},
    values::{Kind, Misfit},
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Evolution {
    pub(crate) table: Table,
    /// Each added column's number, with what the existing rows hold in it.
    pub(super) fills: Vec<(i16, Option<String>)>,
    /// Existing rows may have changed with nothing in the log.
    pub(crate) is_rewritten: bool,
}

impl Evolution {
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

        // A rewrite is judged only once the DDL that the catalog shows has been reached.
        let reached =
            now.filter(|now| old.is_none() || now.attributes.iter().all(|it| !it.is_later));
        let storage = reached
            .map(|now| &now.storage)
            .or(old.map(|old| &old.storage))
            .cloned()
            .unwrap_or_default();
        let (namespace, name) = (relation.namespace.clone(), relation.name.clone());
        let key = key(&numbers, relation, old, now);
        let mut evolution =
            Self::to(Table { namespace, name, fields: fields.collect(), key, storage });
        if let Some((old, now)) = old.zip(now) {
            evolution.fill_added_columns(old, now);
            evolution.is_rewritten = is_rewritten(relation.oid, old, &evolution.table);
        }
        evolution
    }

    /// A change that leaves the existing rows as they are.
    pub(crate) fn to(table: Table) -> Self {
        Self { table, fills: Vec::new(), is_rewritten: false }
    }

    /// Makes room in a column for a value that the log has and the catalog does not allow.
    pub(crate) fn widen(mut table: Table, column: usize, misfit: Misfit) -> Self {
        let field = &mut table.fields[column];
        match (misfit, field.kind.labels_mut()) {
            (Misfit::Label(label), Some(labels)) => labels.push(label),
            _ => field.nullable = true,
        }
        Self::to(table)
    }

    fn fill_added_columns(&mut self, old: &Table, now: &Definition) {
        // A rewrite forgets the fill, and the default is then the best guess at it.
        let is_forgotten = has_new_file(&old.storage, &now.storage);
        for field in self.table.fields.iter_mut().filter(|field| old.field(field.number).is_none())
        {
            let Some(attribute) = now.attribute(field.number) else { continue };
            let fill =
                attribute.fill.clone().or(attribute.default.clone().filter(|_| is_forgotten));
            if attribute.is_later {
                field.default.clone_from(&fill);
            }
            self.fills.push((field.number, fill));
        }
    }
}

fn has_new_file(old: &Storage, new: &Storage) -> bool {
    old.files.iter().any(|(oid, file)| new.files.iter().any(|it| it.0 == *oid && it.1 != *file))
}

fn is_rewritten(oid: u32, old: &Table, new: &Table) -> bool {
    let (before, after) = (&old.storage, &new.storage);
    let is_altered = has_new_file(before, after) && before.columns_stamp != after.columns_stamp;
    // The log has nothing of a partition that is truncated, dropped, detached or attached.
    let has_moved_partition =
        before.files.iter().any(|file| file.0 != oid && !after.files.contains(file))
            || after.attached.iter().any(|partition| !before.attached.contains(partition));
    let is_replaced = |seen: &Field| match new.field(seen.number) {
        Some(field) => {
            seen.type_id == field.type_id
                && seen.kind.labels().iter().any(|it| !field.kind.labels().contains(it))
        }
        None => new
            .fields
            .iter()
            .any(|field| field.name == seen.name && old.field(field.number).is_none()),
    };
    let is_published_anew = after.memberships.iter().any(|it| !before.memberships.contains(it));
    is_altered || has_moved_partition || is_published_anew || old.fields.iter().any(is_replaced)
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
        (Some(found), _) => (found.name.clone(), found.kind.clone()),
        (None, Some(seen)) => (seen.type_name.clone(), seen.kind.clone()),
        (None, None) => ("unknown".into(), Kind::Text),
    };
    let believed = attribute.filter(|it| !it.is_later && it.type_id == sent.type_id);
    let (nullable, default) = match believed {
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
    let (today, seen) = (now.map(|now| &now.key), old.map(|old| &old.key));
    let is_whole = |key: &&Vec<i16>| key.iter().all(|number| numbers.contains(number));
    let flagged = numbers.iter().zip(&relation.columns).filter(|(_, sent)| sent.in_identity);
    let identity: Vec<_> = flagged.map(|(number, _)| *number).collect();
    if identity.is_empty() || relation.has_full_identity {
        let believed = today.filter(|_| now.is_some_and(|now| !now.key_is_later));
        return believed.or(seen).or(today).filter(is_whole).cloned().unwrap_or_default();
    }
    // Part of a key would merge rows, and the flags leave out a column that is not sent.
    let is_unsent =
        |number: &i16| now.and_then(|now| now.attribute(*number)).is_some_and(|it| !it.is_sent);
    let covers = |key: &&Vec<i16>| identity.iter().all(|number| key.contains(number));
    if today.filter(covers).is_some_and(|key| key.iter().any(is_unsent)) {
        return Vec::new();
    }
    // The flags do not give the order.
    let mut known = today.into_iter().chain(seen).filter(covers);
    known.find(|key| key.len() == identity.len()).cloned().unwrap_or(identity.clone())
}
