//! One of several tables that share a mirror, with no I/O.
//!
//! Each row has its table's *origin*, which joins the key and limits every sweep and search. Other
//! pipelines may write there at the same time, and none can have another's table read. So a shared
//! mirror only ever gains: a column, or a wider type. It is never rebuilt. Its columns are taken from
//! the store and not from the record, which two pipelines can overwrite for each other.

use std::{collections::BTreeSet, sync::Arc};

use cdc_core::{Column, DataType, Error, Result, TableSchema};
use serde::{Deserialize, Serialize};

use super::{
    Alteration, Destination, ExistingColumn, Found, Location, MirrorColumn, Prepared, Record,
    owner::Owner, record::name_of,
};

/// What sets one table's rows apart in a mirror that [several share](Destination::origin_column).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Origin {
    /// The column that has it.
    pub column: String,
    /// Its value there, as in `pipeline/shop_1.orders`.
    pub name: String,
}

/// A shared mirror's part of its record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Shards {
    column: String,
    /// It tells a table that was made again from a record that was overwritten.
    pub(super) created_at: u64,
    members: Vec<Member>,
}

/// A pipeline that writes to it, with what a [`Record`] has for a mirror's only owner.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Member {
    #[serde(flatten)]
    pub(super) owner: Owner,
    pub(super) run: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) guarded_at: Option<u64>,
    pub(super) tables: BTreeSet<(String, String)>,
}

impl Shards {
    pub(super) fn member(&self, writer: &Owner) -> Option<&Member> {
        self.members.iter().find(|it| it.owner.has_name_of(writer))
    }

    /// Another pipeline that has put the rows of this very table there.
    pub(super) fn rival(&self, writer: &Owner, table: &TableSchema) -> Option<&Member> {
        let name = name_of(table)?;
        self.members.iter().find(|it| it.owner.is_rival_of(writer) && it.tables.contains(&name))
    }

    pub(super) fn set_member(&mut self, member: Member) {
        match self.members.iter_mut().find(|it| it.owner.has_name_of(&member.owner)) {
            Some(old) => *old = member,
            None => self.members.push(member),
        }
    }
}

impl Record {
    /// As if the mirror were this table's alone. There is none if it is shared by others only.
    pub(super) fn for_table(self, writer: &Owner, table: &TableSchema) -> Option<Self> {
        let Some(shards) = &self.shards else { return Some(self) };
        let member = shards.member(writer).cloned()?;
        let Member { owner, run, guarded_at, tables } = member;
        tables.contains(&name_of(table)?).then_some(Self { owner, run, guarded_at, ..self })
    }
}

pub(super) struct Shard<'a, D> {
    store: &'a D,
    pub(super) table: &'a Arc<TableSchema>,
    pub(super) location: Location,
    pub(super) writer: Owner,
    origin: Origin,
}

impl<'a, D: Destination> Shard<'a, D> {
    /// Gives none for a table that has a mirror to itself.
    pub(super) fn of(
        store: &'a D,
        table: &'a Arc<TableSchema>,
        writer: Owner,
    ) -> Result<Option<Self>> {
        let Some(column) = store.origin_column(table) else { return Ok(None) };
        let origin = Origin { column, name: writer.origin_of(table)? };
        Ok(Some(Self { store, table, location: store.locate(table)?, writer, origin }))
    }

    /// Fails if it is not a mirror for such rows, or if another source's go by the same names.
    pub(super) fn check(&self, found: &Found, adopts: bool) -> Result<()> {
        let (location, column) = (&self.location, &self.origin.column);
        let shards = found.record.as_ref().map(|record| record.shards.as_ref());
        let Some(shards) = shards.flatten().filter(|it| it.column == *column) else {
            return match found.record.is_some() || found.has_rows {
                true => {
                    Err(self.refusal(format!("{location} has rows with no origin in {column}")))
                }
                false => Ok(()),
            };
        };
        if adopts {
            return Ok(());
        }
        if let Some(Member { owner, .. }) = shards.rival(&self.writer, self.table) {
            let table = self.table.full_name();
            return Err(Error::fatal(format!("{location} has the rows of {table} from {owner}"))
                .with_hint("if that has stopped for good, set `adopt = true` to replace them"));
        }
        let Some(Member { owner, .. }) = shards.member(&self.writer) else { return Ok(()) };
        if owner.matches(&self.writer) {
            return Ok(());
        }
        Err(Error::fatal(format!("{location} has rows of {owner}, and this is {}", self.writer))
            .with_hint(
                "give one of the two pipelines another name; or, if the other has stopped for good, \
                 set `adopt = true` to replace its rows",
            ))
    }

    /// The mirror with this table's columns, whether it has them all or not.
    pub(super) fn view(&self, found: Option<&Found>, now: u64) -> Result<Prepared> {
        let stored = found.and_then(|found| found.record.as_ref());
        let roomy = self.roomy_table()?;
        let design = match stored {
            Some(record) => self.store.redesign(&roomy, record),
            None => self.store.design(&roomy),
        };
        let mut record = Record::new(self.table, design?);
        let shards =
            Shards { column: self.origin.column.clone(), created_at: now, members: Vec::new() };
        record.shards = stored.map_or(Some(shards), |it| it.shards.clone());
        // So a table that is aimed at it with no origin is refused.
        record.source = Some(("*".into(), "*".into()));
        for mut column in std::mem::take(&mut record.columns) {
            column.has_unfit_default = false;
            let side =
                existing(found, &column.side_name()).map(|it| column.side(it.type_name.clone()));
            record.columns.extend([column].into_iter().chain(side));
        }
        let (location, table) = (self.location.clone(), self.table.clone());
        Ok(Prepared {
            location,
            table,
            record,
            change_version: None,
            origin: Some(self.origin.clone()),
        })
    }

    /// The same with the layout and the key that the mirror has, which need not suit the table.
    pub(super) fn as_stored(&self, found: &Found) -> Result<Option<Prepared>> {
        let Some(stored) = &found.record else { return Ok(None) };
        let mut mirror = self.view(Some(found), 0)?;
        (mirror.record.layout, mirror.record.key) = (stored.layout.clone(), stored.key.clone());
        Ok(Some(mirror))
    }

    /// Another shard may lack a column, and no key can be widened later.
    fn roomy_table(&self) -> Result<Arc<TableSchema>> {
        let table = self.table;
        let roomy = |(index, column): (usize, &Column)| match column.data_type() {
            _ if !table.key().contains(&index) => column.clone().with_nullable(true),
            DataType::Int(_) => Column::new(column.name(), DataType::Int(64), ""),
            DataType::UInt(_) => Column::new(column.name(), DataType::UInt(64), ""),
            _ => column.clone(),
        };
        let columns = table.columns().iter().enumerate().map(roomy).collect();
        TableSchema::new(table.namespace(), table.name(), columns, table.key().into())
    }

    /// What makes the mirror hold this table's rows too. `unfit` are the columns that need room.
    pub(super) fn plan(
        &self,
        mirror: &mut Prepared,
        found: Option<&Found>,
        unfit: &[usize],
    ) -> Result<Vec<Alteration>> {
        let (location, record) = (&self.location, &mut mirror.record);
        if record.columns.iter().any(|it| it.name == self.origin.column) {
            let problem = format!("it has a column {} of its own", self.origin.column);
            return Err(Error::fatal(problem)
                .with_hint("choose another `origin_column`")
                .into_refusal());
        }
        if let Some(stored) = found.and_then(|found| found.record.as_ref())
            && (stored.key != record.key
                || !self.store.keeps_layout(&stored.layout, &record.layout))
        {
            return Err(self.refusal(format!("{location} has another key or layout")));
        }
        if self.store.profile().holds_documents {
            return Ok(Vec::new());
        }
        for index in unfit.iter().filter(|it| !self.table.key().contains(it)) {
            let is_of = |it: &MirrorColumn| it.source_in(self.table) == Some(*index);
            let last = record.columns.iter().rposition(is_of);
            if let Some(at) = last.filter(|at| !record.columns[*at].is_side) {
                let side_type = self.store.make_room(&mut record.columns[at])?;
                record.columns.insert(at + 1, record.columns[at].side(side_type));
            }
        }
        let (mut alterations, mut after) = (Vec::new(), None);
        for column in &record.columns {
            let after = after.replace(column.name.clone());
            alterations.extend(match existing(found, &column.name) {
                Some(actual) => self.widening(actual, column)?,
                None => Some(Alteration::Add { column: column.clone(), after }),
            });
        }
        Ok(alterations)
    }

    fn widening(
        &self,
        actual: &ExistingColumn,
        wanted: &MirrorColumn,
    ) -> Result<Option<Alteration>> {
        let old = MirrorColumn { type_name: actual.type_name.clone(), ..wanted.clone() };
        if self.store.convert(self.table, wanted, &old)?.as_ref() == Some(&old.type_name) {
            return Ok(None);
        }
        match self.store.convert(self.table, &old, wanted)?.filter(|_| !actual.is_fixed) {
            Some(type_name) => {
                Ok(Some(Alteration::Retype(old, MirrorColumn { type_name, ..wanted.clone() })))
            }
            None => Err(self.refusal(format!(
                "the column {} of {} is {}, and cannot be made to hold {}",
                old.name, self.location, old.type_name, wanted.type_name
            ))),
        }
    }

    pub(super) fn refusal(&self, problem: String) -> Error {
        let hint = "once all its shards agree, or its overrides suit them all, drop it and restart their pipelines";
        Error::fatal(problem).with_hint(hint).into_refusal()
    }
}

fn existing<'a>(found: Option<&'a Found>, name: &str) -> Option<&'a ExistingColumn> {
    found?.columns.iter().find(|it| it.name == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_stays_the_same() {
        let text = r#"{"column":"_origin","created_at":1,"members":[{"pipeline":"east","source_id":"MySQL","run":2,"guarded_at":3,"tables":[["shop_1","orders"]]}]}"#;
        let shards: Shards = serde_json::from_str(text).unwrap();
        assert_eq!(serde_json::to_string(&shards).unwrap(), text);
    }
}
