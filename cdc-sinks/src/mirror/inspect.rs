//! Looks at the mirrors from outside a run: to check them, and to verify them.

use std::sync::Arc;

use cdc_core::{AdminContext, Finding, Mirror, MirrorTable, Result, TableSchema, async_trait};

use super::{
    Destination, Found, Record,
    catalog::{Occupancy, prepared},
    naming::check_naming,
    owner::Owner,
    places::place,
    shard::Shard,
};

pub(super) struct Inspector<D> {
    pub(super) store: D,
    pub(super) adopts: bool,
}

impl<D: Destination> Inspector<D> {
    pub(super) async fn check(&self, cx: &AdminContext) -> Result<Vec<Finding>> {
        let own = self.store.check(cx).await?;
        let (patterns, setting) = (self.store.patterns(), self.store.profile().name_setting);
        let mirror_of = |table: &TableSchema| {
            let is_alone = self.store.spare_location(table).is_none();
            Some((
                self.store.locate(table).ok().filter(|_| is_alone)?,
                self.store.origin_column(table),
            ))
        };
        let mut findings = check_naming(cx.tables(), patterns.iter(), mirror_of, setting);
        for table in cx.tables() {
            match self.check_table(cx, table).await {
                Err(error) if error.hint().is_some() || error.is_refusal() => {
                    findings.push(Finding::from_error(&error.context(table.full_name())))
                }
                outcome => outcome?,
            }
        }
        findings.extend(own);
        Ok(findings)
    }

    async fn check_table(&self, cx: &AdminContext, table: &Arc<TableSchema>) -> Result<()> {
        if let Some(shard) = Shard::of(&self.store, table, Owner::of_admin(cx))? {
            let found = self.store.find(&shard.location).await?;
            found.iter().try_for_each(|found| shard.check(found, self.adopts))?;
            return shard.plan(&mut shard.view(found.as_ref(), 0)?, found.as_ref(), &[]).map(drop);
        }
        let (location, design) = (place(&self.store, table).await?, self.store.design(table)?);
        let Some(found) = self.store.find(&location).await? else { return Ok(()) };
        let occupancy = occupancy(&found, cx);
        // A rename that the pipeline has yet to reach may move another table's mirror away.
        let profile = self.store.profile();
        let is_in_question =
            if occupancy.is_adoptable(table) { !self.adopts } else { profile.holds_documents };
        if is_in_question {
            occupancy.check(&location, table, &profile)?;
        }
        match found.record {
            Some(_) => Ok(()),
            None => self.store.admit(&prepared(location, table, Record::new(table, design))).await,
        }
    }
}

fn occupancy<'a>(found: &'a Found, cx: &AdminContext) -> Occupancy<'a> {
    Occupancy { found, writer: Owner::of_admin(cx) }
}

#[async_trait]
impl<D: Destination> Mirror for Inspector<D> {
    async fn table(
        &self,
        cx: &AdminContext,
        table: &Arc<TableSchema>,
    ) -> Result<Option<Box<dyn MirrorTable>>> {
        let location = place(&self.store, table).await?;
        let Some(found) = self.store.find(&location).await? else { return Ok(None) };
        // Only a run adopts, so that a repair cannot delete what is still another's.
        if let Some(shard) = Shard::of(&self.store, table, Owner::of_admin(cx))? {
            shard.check(&found, false)?;
            let Some(mirror) = shard.as_stored(&found)? else { return Ok(None) };
            return self.store.verifier(&mirror).await.map(Some);
        }
        let occupancy = occupancy(&found, cx);
        occupancy.check(&location, table, &self.store.profile())?;
        match found.record.clone().filter(|_| occupancy.mirrors(table)) {
            Some(record) => self.store.verifier(&prepared(location, table, record)).await.map(Some),
            None => Ok(None),
        }
    }
}
