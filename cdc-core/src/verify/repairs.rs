//! From flaws to requests for the pipeline's owner.

use std::collections::{HashMap, HashSet};

use super::{DifferenceKind, tally::Flaw};
use crate::{
    Result,
    snapshot::{Name, Repair, Requests},
};

/// Keys are read a few at a time, and requests wait in the store. Past this a snapshot does better.
const MOST_ROWS: usize = 20_000;
const MOST_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Repairs {
    by_table: HashMap<Name, Vec<Repair>>,
    /// These are read again in full.
    whole: HashSet<Name>,
}

impl Repairs {
    /// `blank` is for the flaw's table, unless that has no key.
    pub(super) fn add(&mut self, table: &Name, blank: Option<&Repair>, sink: usize, flaw: Flaw) {
        let is_known = flaw.key.is_some() || flaw.kind == DifferenceKind::Extra;
        let Some(blank) = blank.filter(|_| is_known && !self.whole.contains(table)) else {
            return self.give_up(table.clone());
        };
        let repairs = self.by_table.entry(table.clone()).or_default();
        let mut repair = repairs.pop_if(|it| !it.is_full()).unwrap_or_else(|| blank.clone());
        repair.add(flaw.key, flaw.stored.map(|stored| (sink, stored)));
        repairs.push(repair);

        let all = || self.by_table.values().flatten();
        if all().map(Repair::rows).sum::<usize>() > MOST_ROWS
            || all().map(Repair::bytes).sum::<usize>() > MOST_BYTES
        {
            let worst = self.by_table.iter().max_by_key(|(_, repairs)| repairs.len());
            self.give_up(worst.map_or(table, |(name, _)| name).clone());
        }
    }

    fn give_up(&mut self, table: Name) {
        self.by_table.remove(&table);
        self.whole.insert(table);
    }

    pub(super) async fn request(self, requests: &Requests) -> Result<()> {
        for table in self.whole {
            tracing::info!("{table} is read again in full");
            requests.add_repair(Repair::of_all(table)).await?;
        }
        for repair in self.by_table.into_values().flatten() {
            requests.add_repair(repair).await?;
        }
        Ok(())
    }
}
