//! What a logged statement does to the stream and to the catalog.

use std::collections::BTreeSet;

use cdc_core::{Error, Place, Result, SchemaChange, TableFilter, TableSchema, Warnings};

use super::{Decoder, SKIP_IT, current, identity::table_tag};
use crate::{
    binlog::Event,
    schema::{Catalog, TableName},
    statement::{Effect, Statement},
};

impl Decoder {
    pub(crate) fn statement(
        &mut self,
        event: &Event<'_>,
        statement: Statement,
        catalog: &mut Catalog,
        filter: &TableFilter,
        warnings: &Warnings,
    ) -> Result<()> {
        let captured = |name: &TableName| filter.matches(&name.database, &name.table);
        let transaction = current(&mut self.transaction)?;
        match statement.effect {
            Effect::Begin => transaction.explicit = true,
            Effect::XaStart => (transaction.explicit, transaction.xa) = (true, true),
            Effect::Rollback | Effect::RollbackToSavepoint if transaction.captured => {
                let tables =
                    self.tables.values().filter(|table| self.identity.has_changed(table.tag));
                let names: BTreeSet<_> = tables
                    .filter_map(|table| Some(table.plan.as_ref()?.schema.full_name()))
                    .collect();
                let problem =
                    format!("a transaction rolls back rows of {names:?} after logging them");
                return Err(Error::fatal(problem).with_hint(SKIP_IT));
            }
            Effect::Commit | Effect::Rollback => transaction.explicit = false,
            Effect::RollbackToSavepoint | Effect::Nothing => {}
            Effect::XaCommit => warnings.raise(
                "mysql_xa_commit",
                "an XA transaction commits; if it was prepared before the first start, its rows \
                 are not delivered",
            ),
            Effect::Write { target, mentioned } => {
                let is_known = |name: &TableName| catalog.get(name).is_some();
                if let Some(name) = target.filter(captured).or(mentioned.into_iter().find(is_known))
                {
                    return Err(Error::fatal(format!(
                        "a session whose binlog_format is not ROW logged a write that names \
                         {name} as a statement"
                    ))
                    .with_hint(SKIP_IT));
                }
                warnings.raise(
                    "mysql_statement_write",
                    format_args!(
                        "the write at {} is logged as a statement; what its triggers and \
                         functions change is not captured",
                        event.end
                    ),
                );
            }
            Effect::Truncate(name) if captured(&name) => {
                let schema = match catalog.get(&name) {
                    Some(definition) => definition.schema(&name)?,
                    None => TableSchema::new(&name.database, &name.table, Vec::new(), Vec::new())?,
                };
                let place = self.place(event, &name)?;
                self.builder.truncate(&schema, place)?;
            }
            Effect::Truncate(_) => {}
            Effect::Redefine(names) => {
                self.tables.clear();
                for name in names.iter().filter(|name| catalog.doubt(name)) {
                    warnings.raise(
                        "mysql_ddl_not_delivered",
                        format_args!("the DDL on {name} at {} is not delivered", event.end),
                    );
                }
            }
            Effect::Drop(names) => self.drop_tables(event, &statement.text, catalog, names)?,
            Effect::DropDatabase(database) => {
                let names =
                    catalog.names().filter(|name| name.database == database).cloned().collect();
                self.drop_tables(event, &statement.text, catalog, names)?;
            }
        }
        if current(&mut self.transaction)?.explicit { Ok(()) } else { self.commit(event) }
    }

    fn drop_tables(
        &mut self,
        event: &Event<'_>,
        text: &str,
        catalog: &mut Catalog,
        names: Vec<TableName>,
    ) -> Result<()> {
        self.tables.clear();
        for name in names {
            if let Some(definition) = catalog.remove(&name) {
                let place = self.place(event, &name)?;
                self.builder.schema_change(
                    SchemaChange::drop(definition.schema(&name)?).with_statement(text),
                    place,
                )?;
            }
        }
        Ok(())
    }

    fn place(&mut self, event: &Event<'_>, name: &TableName) -> Result<Place> {
        current(&mut self.transaction)?.capture(event, &mut self.identity, &mut self.builder)?;
        let sequence = self.identity.sequence(table_tag(name));
        Ok(Place::new(std::mem::replace(sequence, sequence.wrapping_add(1)))
            .in_record(event.offset, 0))
    }
}
