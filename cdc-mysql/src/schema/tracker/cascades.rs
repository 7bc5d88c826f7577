//! Works out, for a table map, which captured tables a change of its rows can reach, and how.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use cdc_core::{
    Result, TableSchema,
    model::{ForeignKey, ForeignKeyAction},
};

use super::{Tracker, captures};
use crate::{
    binlog::{TableLayout, TableMap},
    decoder::{Cascades, Reach, Target, Trigger},
    schema::{
        ColumnType, Kind, TableName,
        catalog::Entry,
        changes::schema_of,
        definition::{ColumnDefault, Definition},
        foreign_keys::Link,
    },
    values::RowDecoder,
};

impl Tracker<'_> {
    /// Whether any key acts when its rows change.
    pub(crate) fn is_parent(&self, name: &TableName) -> bool {
        self.catalog.foreign_keys.links().any(|link| link.key.parent == *name)
            || !self.below_any_table().is_empty()
    }

    /// Sinks of messages would get an event for every change, and could do nothing with it.
    fn below_any_table(&self) -> BTreeSet<TableName> {
        match self.selection.has_mirror {
            true => self.catalog.foreign_keys.below_any_table(),
            false => BTreeSet::new(),
        }
    }

    /// `None` if no change of its rows can reach a captured table.
    pub(crate) fn cascades(&self, map: &TableMap<'_>) -> Result<Option<Cascades>> {
        let name = &self.name_of(map);
        if !self.is_parent(name) {
            return Ok(None);
        }
        // Nothing about a table that is not captured is an error.
        let layout = map.layout(self.settings.is_mariadb()).ok();
        let parent = layout.as_ref().and_then(|layout| self.definition_of(name, layout));
        let mut planner = Planner {
            tracker: self,
            links: self.catalog.foreign_keys.links().collect(),
            schemas: BTreeMap::new(),
            chained: Vec::new(),
        };
        let mut triggers = Vec::new();
        for link in planner.links.clone().into_iter().filter(|link| link.key.parent == *name) {
            let mut reach = |action: Option<_>, is_delete| match action {
                Some(action) => planner.reach(link, parent.as_ref(), action, is_delete),
                None => Ok(None),
            };
            let (on_delete, on_update) =
                (reach(link.key.on_delete, true)?, reach(link.key.on_update, false)?);
            let referenced = parent.as_ref().and_then(|it| positions(it, &link.key.parent_columns));
            if on_delete.is_some() || on_update.is_some() {
                triggers.push(Trigger { referenced, on_delete, on_update });
            }
        }
        let mut chained: Vec<_> =
            std::mem::take(&mut planner.chained).into_iter().map(|it| it.1).collect();
        for table in self.below_any_table() {
            let Some(entry) = planner.captured(&table) else { continue };
            let index = chained.len();
            chained.push(Target::new(schema_of(&table, entry.latest())?, None));
            let reach = || {
                Some(Reach {
                    action: ForeignKeyAction::Cascade,
                    direct: None,
                    chained: vec![index],
                })
            };
            triggers.push(Trigger { referenced: None, on_delete: reach(), on_update: reach() });
        }
        Ok((!triggers.is_empty()).then(|| Cascades {
            storages: layout.map(|it| it.columns.iter().map(|column| column.storage).collect()),
            triggers,
            chained,
            is_mariadb: self.settings.is_mariadb(),
        }))
    }

    /// The definition of the rows that have this layout, if that is known.
    fn definition_of(&self, name: &TableName, layout: &TableLayout) -> Option<Definition> {
        let logged = self.logged(layout);
        let stored = self.catalog.get(name).and_then(Entry::known);
        let agreeing = stored.filter(|it| logged.difference(it).is_none()).cloned();
        agreeing.or_else(|| logged.fitted(stored?)).or_else(|| logged.definition(None))
    }
}

fn positions(table: &Definition, names: &[String]) -> Option<Vec<usize>> {
    let positions = names.iter().map(|name| table.position(name)).collect::<Option<Vec<_>>>();
    positions.filter(|it| !it.is_empty())
}

struct Planner<'a> {
    tracker: &'a Tracker<'a>,
    links: Vec<Link<'a>>,
    /// So that each table's events have the same `Arc`.
    schemas: BTreeMap<&'a TableName, Arc<TableSchema>>,
    /// Each with the index of its link.
    chained: Vec<(usize, Target)>,
}

impl<'a> Planner<'a> {
    /// `None` if it reaches no captured table.
    fn reach(
        &mut self,
        link: Link<'a>,
        parent: Option<&Definition>,
        action: ForeignKeyAction,
        is_delete: bool,
    ) -> Result<Option<Reach>> {
        let deletes = is_delete && action == ForeignKeyAction::Cascade;
        let Tracker { catalog, encodings, .. } = self.tracker;
        let direct = self.target(link, parent, !deletes)?.map(|target| {
            let types = catalog.column_types(link.child).unwrap_or_default();
            let decoder = RowDecoder::new(target.table.clone(), &types, encodings);
            (target, decoder)
        });
        let mut chained = Vec::new();
        for index in self.links_below(link, deletes) {
            chained.extend(self.chained_target(index)?);
        }
        Ok((direct.is_some() || !chained.is_empty()).then_some(Reach { action, direct, chained }))
    }

    /// The indexes of the links that can act once this one has deleted rows, or else changed them.
    fn links_below(&self, first: Link<'a>, deletes: bool) -> BTreeSet<usize> {
        let (mut seen, mut waiting) = (BTreeSet::new(), vec![(first, deletes)]);
        while let Some((above, deletes)) = waiting.pop() {
            let below = self.links.iter().enumerate();
            for (index, link) in below.filter(|(_, link)| link.key.parent == *above.child) {
                let action = match deletes {
                    true => link.key.on_delete,
                    false => link.key.on_update.filter(|_| link.key.depends_on(above.key)),
                };
                let deletes = deletes && action == Some(ForeignKeyAction::Cascade);
                if action.is_some() && seen.insert((index, deletes)) {
                    waiting.push((*link, deletes));
                }
            }
        }
        seen.into_iter().map(|(index, _)| index).collect()
    }

    /// Returns its place in `chained`, if its child is captured.
    fn chained_target(&mut self, index: usize) -> Result<Option<usize>> {
        if let Some(place) = self.chained.iter().position(|(known, _)| *known == index) {
            return Ok(Some(place));
        }
        let link @ Link { key, .. } = self.links[index];
        let parent = self.captured(&key.parent).and_then(Entry::known);
        let may_update =
            key.on_update.is_some() || key.on_delete != Some(ForeignKeyAction::Cascade);
        let Some(target) = self.target(link, parent, may_update)? else { return Ok(None) };
        self.chained.push((index, target));
        Ok(Some(self.chained.len() - 1))
    }

    fn captured(&self, name: &TableName) -> Option<&'a Entry> {
        self.tracker.catalog.get(name).filter(|_| captures(&self.tracker.filter, name))
    }

    /// `None` if the link's child is not captured.
    fn target(
        &mut self,
        link: Link<'a>,
        parent: Option<&Definition>,
        may_update: bool,
    ) -> Result<Option<Target>> {
        let Some(child) = self.captured(link.child) else { return Ok(None) };
        let table = self.schema(link.child, child.latest())?;
        let child = child.known().filter(|it| self.is_predictable(link, it, may_update));
        let columns = child.zip(parent).and_then(|(child, parent)| self.pairs(link, child, parent));
        let Some(columns) = columns else { return Ok(Some(Target::new(table, None))) };
        let parent = self.schema(&link.key.parent, parent)?;
        let (on_delete, on_update) = (link.key.on_delete, link.key.on_update);
        Ok(Some(Target::new(table, Some(ForeignKey { parent, columns, on_delete, on_update }))))
    }

    /// Whether the key's action says all that becomes of the rows that it matches.
    fn is_predictable(&self, link: Link<'_>, child: &Definition, may_update: bool) -> bool {
        let Link { key, .. } = link;
        // The server computes a virtual column from the new values.
        let is_computed = child.columns.iter().any(|it| it.fill == ColumnDefault::Generated);
        // Where one key changes what another matches, the result depends on the server's order.
        let interferes = |other: &Link<'_>| {
            let is_sibling = other.child == link.child && !std::ptr::eq(other.key, key);
            let is_above = *other.child == key.parent && key.depends_on(other.key);
            (is_sibling && key.shares_column_with(other.key))
                || (is_above && other.key.on_delete == Some(ForeignKeyAction::SetNull))
        };
        link.is_sure && !(may_update && (is_computed || self.links.iter().any(interferes)))
    }

    /// The key's columns in both tables, if it matches rows just where their values are the same.
    fn pairs(
        &self,
        Link { key, .. }: Link<'_>,
        child: &Definition,
        parent: &Definition,
    ) -> Option<Vec<(usize, usize)>> {
        let (own, referenced) =
            (positions(child, &key.columns)?, positions(parent, &key.parent_columns)?);
        let form = |of: &ColumnType| {
            // Text goes by a collation, a float's 0 is its -0, and a label goes by its number.
            let is_plain = of.charset.is_none()
                && !matches!(of.kind, Kind::Float | Kind::Double | Kind::Enum | Kind::Set);
            is_plain.then(|| (of.kind, of.unsigned, of.storage(&self.tracker.encodings)))
        };
        let pair = |(own, referenced): (usize, usize)| {
            let ours = form(&child.columns[own].column_type)?;
            (ours == form(&parent.columns[referenced].column_type)?).then_some((own, referenced))
        };
        own.into_iter().zip(referenced).map(pair).collect()
    }

    fn schema(
        &mut self,
        name: &'a TableName,
        definition: Option<&Definition>,
    ) -> Result<Arc<TableSchema>> {
        if !self.schemas.contains_key(name) {
            self.schemas.insert(name, schema_of(name, definition)?);
        }
        Ok(self.schemas[name].clone())
    }
}
