//! The SQL that makes and alters tables.

use cdc_core::{Result, Value};
use cdc_postgres::sql::{identifier, literal};

use super::{
    definition::{Definition, qualified, quote, refusal, stored_name},
    shape::{list, side_text},
    types::Type,
};
use crate::mirror::{Alteration, Location, MirrorColumn, Prepared};

/// The usual name could be taken in a schema that the table moves to.
fn primary_key(columns: String) -> String {
    format!("CONSTRAINT cdc_key_{:016x} PRIMARY KEY ({columns})", fastrand::u64(..))
}

pub(super) fn create(Prepared { location, table, record, .. }: &Prepared) -> String {
    let mut parts = list(record.columns(), |it| format!("{} {}", quote(&it.name), it.type_name));
    if !table.key().is_empty() {
        let key = list(table.key(), |it| quote(table.columns()[*it].name()));
        parts += &format!(", {}", primary_key(key));
    }
    format!("CREATE TABLE {} ({parts})", qualified(location))
}

/// What the rows from before a column have in it.
fn old_rows_text(mirror: &Prepared, column: &MirrorColumn) -> Result<Option<String>> {
    let source = column.source_in(&mirror.table).map(|it| &mirror.table.columns()[it]);
    let default = source.and_then(|it| it.default_value()).filter(|it| *it != Value::Null);
    if column.is_side {
        return default.filter(|_| column.has_unfit_default).map(side_text).transpose();
    }
    let mut text = String::new();
    Ok(default.and_then(|it| Type::parse(&column.type_name).write(it, &mut text)).map(|()| text))
}

pub(super) fn alter(
    table: &Definition,
    mirror: &Prepared,
    alterations: &[Alteration],
) -> Result<Vec<String>> {
    let mut clauses = Vec::new();
    for alteration in alterations {
        match alteration {
            Alteration::Add { column, .. } => {
                let (name, default) = (quote(&column.name), old_rows_text(mirror, column)?);
                let default = default.as_deref().map_or("NULL".into(), literal);
                clauses.push(format!("ADD {name} {} DEFAULT {default}", column.type_name));
                clauses.push(format!("ALTER {name} DROP DEFAULT"));
                let is_its_own = |it: &&MirrorColumn| {
                    column.is_side && !it.is_side && it.source == column.source
                };
                let own = mirror
                    .record
                    .columns()
                    .iter()
                    .filter(is_its_own)
                    .filter_map(|it| table.column(&it.name));
                let required = own.filter(|it| !it.is_nullable);
                clauses.extend(
                    required.map(|it| format!("ALTER {} DROP NOT NULL", identifier(&it.name))),
                );
            }
            Alteration::Drop(name) => clauses.push(format!("DROP {}", quote(name))),
            Alteration::Rename(old, new) => {
                clauses.push(format!("RENAME {} TO {}", quote(old), quote(new)))
            }
            // A type that the user chose stays, unless it is narrower.
            Alteration::Retype(old, new) => {
                let widens =
                    |name: &str| Type::parse(name).widens_to(Type::parse(&new.type_name), true);
                if table
                    .column(&old.name)
                    .is_some_and(|it| it.type_name == old.type_name || widens(&it.type_name))
                {
                    clauses.push(format!("ALTER {} TYPE {}", quote(&new.name), new.type_name));
                }
            }
        }
    }
    let name = qualified(&mirror.location);
    Ok(clauses.iter().map(|clause| format!("ALTER TABLE {name} {clause}")).collect())
}

/// By way of a spare name, since the new schema may have the old name, and the old one the new.
pub(super) fn rename(from: &Location, to: &Location) -> String {
    let spare = format!("cdc_moving_{:016x}", fastrand::u64(..));
    let [old, new] = [&from.database, &to.database].map(|it| quote(it));
    let moving = format!("ALTER TABLE {old}.{spare} SET SCHEMA {new};");
    format!(
        "ALTER TABLE {} RENAME TO {spare}; {} ALTER TABLE {new}.{spare} RENAME TO {}",
        qualified(from),
        if old == new { "" } else { &moving },
        quote(&to.name)
    )
}

/// Gives the live table the shadow's columns, key and rows. So it keeps its grants, indexes and views,
/// which a table that took its name would lack. `mirrored` are the columns that it had from the source.
pub(super) fn refill(
    (live, old): (&Location, &Definition),
    (shadow, new): (&Location, &Definition),
    mirrored: &[MirrorColumn],
) -> Result<Vec<String>> {
    let known: Vec<_> = mirrored.iter().map(|it| stored_name(&it.name)).collect();
    if let Some(own) = old.columns.iter().find(|it| !it.is_generated && !known.contains(&it.name)) {
        let problem =
            format!("{live} must be filled again, which would empty its column {}", own.name);
        return Err(refusal(problem, "move that column's values elsewhere, and drop it"));
    }
    let (live, shadow, mut clauses) = (qualified(live), qualified(shadow), Vec::new());
    let is_gone =
        |it: &&MirrorColumn| old.column(&it.name).is_some() && new.column(&it.name).is_none();
    let [old_key, new_key] = [old, new].map(Definition::primary_key);
    let has_new_key = old_key.map(|it| &it.columns) != new_key.map(|it| &it.columns);
    if let Some(key) = old_key.filter(|_| has_new_key) {
        clauses.push(format!("DROP CONSTRAINT {}", identifier(&key.name)));
        clauses
            .extend(key.columns.iter().map(|it| format!("ALTER {} DROP NOT NULL", identifier(it))));
    }
    clauses.extend(mirrored.iter().filter(is_gone).map(|it| format!("DROP {}", quote(&it.name))));
    for column in &new.columns {
        let (name, type_name) = (identifier(&column.name), &column.type_name);
        match old.column(&column.name) {
            None => clauses.push(format!("ADD {name} {type_name}")),
            Some(it) if it.type_name != *type_name => {
                clauses.push(format!("ALTER {name} TYPE {type_name} USING NULL"))
            }
            Some(_) => {}
        }
    }
    if let Some(key) = new_key.filter(|_| has_new_key) {
        clauses.push(format!("ADD {}", primary_key(list(&key.columns, |it| identifier(it)))));
    }
    let names = list(&new.columns, |it| identifier(&it.name));
    // It waits for readers before the long part.
    let mut statements = vec![format!("LOCK {live}; DELETE FROM {live}")];
    statements.extend(clauses.iter().map(|clause| format!("ALTER TABLE {live} {clause}")));
    statements.push(format!(
        "INSERT INTO {live} ({names}) SELECT {names} FROM {shadow}; DROP TABLE {shadow}"
    ));
    Ok(statements)
}
