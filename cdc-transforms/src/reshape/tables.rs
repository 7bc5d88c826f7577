use std::{collections::HashMap, fmt};

use cdc_core::{Batch, Error, Event, Output, Plan, Result, TableSchema, Transform, async_trait};

use super::reshaper::{Edit, Mapping, Reshaper};
use crate::scope::Scope;

/// Gives tables other names. No two may end up with the same one.
///
/// ```
/// use cdc_transforms::RenameTables;
///
/// let products = RenameTables::to("catalog.products")?.tables(["shop.sku"]);
/// let archive = RenameTables::to("archive.{database}_{table}")?;
/// # Ok::<(), cdc_core::Error>(())
/// ```
#[must_use]
pub struct RenameTables {
    reshaper: Reshaper<Template>,
    /// By each new name, the table that has it. A source of messages has no plan to check.
    owners: HashMap<String, String>,
}

/// For the namespace, and for the name.
struct Template([String; 2]);

const PLACEHOLDERS: [&str; 2] = ["{database}", "{table}"];

impl RenameTables {
    /// Takes `database.table`, in which `{database}` and `{table}` stand for the old parts. On
    /// Postgres, the first part is the schema.
    pub fn to(template: &str) -> Result<Self> {
        let template = template.trim().replace("{schema}", PLACEHOLDERS[0]);
        let is_sound = |part: &str| !part.is_empty() && !fill(part, ["", ""]).contains(['{', '}']);
        match template.split_once('.') {
            Some((namespace, name)) if is_sound(namespace) && is_sound(name) => {
                let reshaper = Reshaper::new(Template([namespace.into(), name.into()]));
                Ok(Self { reshaper, owners: HashMap::new() })
            }
            _ => Err(Error::fatal(format!("{template:.200?} cannot name tables")).with_hint(
                "write database.table, in which {database} and {table} are the old parts",
            )),
        }
    }

    /// Limits it to the tables that match one of these [patterns](cdc_core::TablePattern).
    pub fn tables(mut self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.reshaper.scope = Scope::of(patterns);
        self
    }

    fn claim_names(&mut self, old: &Batch, new: &Batch) -> Result<()> {
        if old.events().any(|event| matches!(event, Event::Schema(..) | Event::Restart)) {
            self.owners.clear();
        }
        let mut latest = "";
        for (old, new) in
            old.changes().zip(new.changes()).map(|(old, new)| (old.table(), new.table()))
        {
            if latest != old {
                latest = old;
                let owner = self.owners.entry(new.into()).or_insert_with(|| old.into());
                if owner != old {
                    return Err(Error::fatal(format!(
                        "{owner} and {old} would both be delivered as {new}"
                    )));
                }
            }
        }
        Ok(())
    }
}

/// In one pass, since a name can look like a placeholder.
fn fill(template: &str, [namespace, name]: [&str; 2]) -> String {
    let pieces = template.split(PLACEHOLDERS[0]).map(|piece| piece.replace(PLACEHOLDERS[1], name));
    pieces.collect::<Vec<_>>().join(namespace)
}

impl Edit for Template {
    fn mapping(&self, table: &TableSchema) -> Result<Mapping> {
        let [namespace, name] =
            self.0.each_ref().map(|it| fill(it, [table.namespace(), table.name()]));
        let schema =
            TableSchema::new(&namespace, &name, table.columns().into(), table.key().into())?;
        Ok(Mapping::of_all_columns(schema))
    }
}

#[async_trait]
impl Transform for RenameTables {
    fn plan(&self, plan: &mut Plan) -> Result<()> {
        self.reshaper
            .scope
            .tables(plan)?
            .into_iter()
            .try_for_each(|table| self.reshaper.plan(table))
    }

    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()> {
        let renamed = self.reshaper.apply(batch.clone())?;
        self.claim_names(&batch, &renamed)?;
        drop(batch);
        out.send(renamed).await
    }
}

impl fmt::Debug for RenameTables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RenameTables")
            .field("to", &self.reshaper.edit.0.join("."))
            .field("tables", &self.reshaper.scope.describe())
            .finish_non_exhaustive()
    }
}
