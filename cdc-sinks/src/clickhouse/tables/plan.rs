//! The ALTERs from one design to another.

use cdc_core::{Result, SchemaStep, TableSchema};

use super::design::{Design, Mirrored};
use crate::clickhouse::{options::Options, rows::Field, sql::identifier};

/// A column as ClickHouse has it.
#[derive(Clone)]
pub(crate) struct ExistingColumn {
    pub(crate) name: String,
    pub(crate) type_name: String,
    /// It has a part in the sorting or the partitioning, and so cannot be altered.
    pub(crate) is_placing: bool,
}

pub(super) struct AlterPlan {
    /// Each clause, with the design that holds after it. ClickHouse refuses many combinations of
    /// clauses, so each is an ALTER of its own.
    pub(super) alters: Vec<(String, Design)>,
    pub(super) design: Design,
}

impl AlterPlan {
    /// Gives none if the table must be rebuilt.
    pub(super) fn new(
        design: Design,
        actual: &[ExistingColumn],
        wanted: &Design,
        table: &TableSchema,
        options: &Options,
        default_of: impl Fn(&Mirrored, &Field) -> Result<Option<String>>,
    ) -> Result<Option<Self>> {
        let mut plan = Self { alters: Vec::new(), design };
        let count = plan.design.columns.len();
        plan.design.columns.retain(|column| actual.iter().any(|it| it.name == column.name));
        plan.design.owes_snapshot |= plan.design.columns.len() < count;

        let chosen = options.overrides(table).column_types;
        let (mut kept, mut gone) = (Vec::new(), Vec::new());
        for column in &plan.design.columns {
            let goal = wanted.columns.iter().find(|goal| goal.source == column.source);
            let is_chosen = column.source.as_ref().is_some_and(|name| chosen.contains_key(name));
            let next = goal.map(|goal| retyped(column, goal, is_chosen)).transpose()?;
            let is_placing = actual.iter().any(|it| it.name == column.name && it.is_placing);
            match next {
                Some(Some(next)) if !is_placing || next == *column => kept.push(next),
                _ if is_placing => return Ok(None),
                next => gone.push((column.name.clone(), next.is_some())),
            }
        }
        let is_doubled =
            |it: &Mirrored| kept.iter().filter(|other| other.name == it.name).count() > 1;
        if plan.design.layout != wanted.layout || kept.iter().any(is_doubled) {
            return Ok(None);
        }

        let mut strays: Vec<_> = actual.iter().map(|column| column.name.clone()).collect();
        strays.retain(|name| plan.design.columns.iter().all(|column| column.name != *name));
        for (name, returns) in gone {
            plan.design.columns.retain(|column| column.name != name);
            plan.design.owes_snapshot |= returns;
            match options.keeps_dropped && !returns {
                true => strays.push(name),
                false => plan.mutate(format!("DROP COLUMN {}", identifier(&name))),
            }
        }
        plan.clear_names(&strays, wanted);
        plan.rename(&kept);
        for (index, next) in kept.into_iter().enumerate() {
            let clause = format!("MODIFY COLUMN {} {}", identifier(&next.name), next.type_name);
            if std::mem::replace(&mut plan.design.columns[index], next.clone()) != next {
                plan.alters.push((clause, plan.design.clone()));
            }
        }
        plan.add(wanted, default_of)?;
        let place = |it: &Mirrored| wanted.columns.iter().position(|goal| goal.name == it.name);
        plan.design.columns.sort_by_cached_key(place);
        Ok(Some(plan))
    }

    /// ClickHouse records the new columns first, and then the mutation that brings the parts into
    /// line. Until the ALTER is seen to end, a crash of the server may have parted the two.
    fn mutate(&mut self, clause: String) {
        self.alters.push((clause, Design { owes_snapshot: true, ..self.design.clone() }));
    }

    fn rename_column(&mut self, old: &str, new: &str) {
        self.mutate(format!("RENAME COLUMN {} TO {}", identifier(old), identifier(new)));
    }

    /// A column that mirrors nothing makes way for one that wants its name.
    fn clear_names(&mut self, strays: &[String], wanted: &Design) {
        let is_wanted = |name: &String| wanted.columns.iter().any(|goal| goal.name == *name);
        for name in strays.iter().filter(|name| is_wanted(name)) {
            let mut spare = (1..).map(|number| format!("{name}_dropped_{number}"));
            let spare = spare.find(|spare| !strays.contains(spare) && !is_wanted(spare));
            self.rename_column(name, &spare.expect("there is no last number"));
        }
    }

    fn rename(&mut self, kept: &[Mirrored]) {
        let names = self.design.columns.iter().zip(kept).map(|(old, new)| (&*old.name, &*new.name));
        for step in SchemaStep::renames(names) {
            let SchemaStep::RenameColumn(old, new) = step else { continue };
            let renamed = self.design.columns.iter_mut().filter(|column| column.name == old);
            renamed.for_each(|column| column.name.clone_from(&new));
            self.rename_column(&old, &new);
        }
    }

    /// Rows that lack a column show its DEFAULT as it is when they are read. So that is set here to
    /// what existing rows hold, and never changed.
    fn add(
        &mut self,
        wanted: &Design,
        default_of: impl Fn(&Mirrored, &Field) -> Result<Option<String>>,
    ) -> Result<()> {
        let mut place = "FIRST".to_string();
        for goal in &wanted.columns {
            let name = identifier(&goal.name);
            if self.design.columns.iter().all(|column| column.name != goal.name) {
                let field = Field { name: goal.name.clone(), data_type: goal.data_type()? };
                let default = default_of(goal, &field)?.map(|sql| format!("DEFAULT {sql}"));
                let (kind, default) = (&goal.type_name, default.unwrap_or_default());
                self.design.columns.push(goal.clone());
                let clause = format!("ADD COLUMN {name} {kind} {default} {place}");
                self.alters.push((clause, self.design.clone()));
            }
            place = format!("AFTER {name}");
        }
        Ok(())
    }
}

/// What a column becomes, unless its values must be read again. It never narrows unless the user
/// says so, since old versions of its rows may need the room.
fn retyped(column: &Mirrored, goal: &Mirrored, is_chosen: bool) -> Result<Option<Mirrored>> {
    let old = column.data_type()?;
    let new = goal.data_type()?.or_null(old.is_nullable);
    let widened = old.clone().or_null(new.is_nullable);
    let next = match () {
        () if new.holds(&old) => new,
        () if widened.holds(&new) && !is_chosen => widened,
        () => return Ok(None),
    };
    Ok(Some(Mirrored { type_name: next.to_string(), ..goal.clone() }))
}
