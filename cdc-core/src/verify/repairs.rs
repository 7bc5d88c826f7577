//! From wrong rows to requests for the pipeline's owner.

use std::collections::{HashMap, HashSet};

use super::{outcome::DifferenceKind, tally::WrongRow};
use crate::{error::Result, model::TableName, repair::Repair, requests::Requests};

/// Keys are read a few at a time, and requests wait in the store. Past this a snapshot does better.
const MOST_ROWS: usize = 20_000;
const MOST_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Repairs {
    /// By table and sink.
    by_table: HashMap<(TableName, usize), Vec<Repair>>,
    /// These are read again in full.
    whole: HashSet<TableName>,
}

impl Repairs {
    /// `blank` is for the row's table, unless that has no key.
    pub(super) fn add(
        &mut self,
        table: &TableName,
        blank: Option<&Repair>,
        sink: usize,
        wrong_row: WrongRow,
    ) {
        let is_known = wrong_row.key.is_some() || wrong_row.kind == DifferenceKind::Extra;
        let Some(blank) = blank.filter(|_| is_known && !self.whole.contains(table)) else {
            return self.give_up(table.clone());
        };
        let repairs = self.by_table.entry((table.clone(), sink)).or_default();
        let mut repair = repairs.pop_if(|it| !it.is_full()).unwrap_or_else(|| blank.clone());
        repair.add(wrong_row.key, wrong_row.stored.map(|stored| (sink, stored)));
        repairs.push(repair);

        let all = || self.by_table.values().flatten();
        if all().map(Repair::rows).sum::<usize>() > MOST_ROWS
            || all().map(Repair::bytes).sum::<usize>() > MOST_BYTES
        {
            let worst = self.by_table.iter().max_by_key(|(_, repairs)| repairs.len());
            self.give_up(worst.map_or(table, |((name, _), _)| name).clone());
        }
    }

    fn give_up(&mut self, table: TableName) {
        self.by_table.retain(|(other, _), _| *other != table);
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
