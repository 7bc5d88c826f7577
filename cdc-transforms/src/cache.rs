//! What a transform has worked out for each table's latest schema.

use std::{collections::HashMap, sync::Arc};

use cdc_core::{Result, TableSchema};

pub(crate) struct Cache<T> {
    entries: Vec<(Arc<TableSchema>, T)>,
    by_name: HashMap<String, usize>,
    latest: usize,
}

impl<T> Cache<T> {
    pub(crate) fn new() -> Self {
        Self { entries: Vec::new(), by_name: HashMap::new(), latest: 0 }
    }

    #[inline]
    pub(crate) fn get(
        &mut self,
        table: &Arc<TableSchema>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<&T> {
        if !self.entries.get(self.latest).is_some_and(|(known, _)| Arc::ptr_eq(known, table)) {
            self.latest = self.find(table, make)?;
        }
        Ok(&self.entries[self.latest].1)
    }

    fn find(
        &mut self,
        table: &Arc<TableSchema>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<usize> {
        let Some(&index) = self.by_name.get(table.full_name()) else {
            self.entries.push((table.clone(), make()?));
            self.by_name.insert(table.full_name().into(), self.entries.len() - 1);
            return Ok(self.entries.len() - 1);
        };
        let (known, made) = &mut self.entries[index];
        if !Arc::ptr_eq(known, table) {
            if known != table {
                *made = make()?;
            }
            known.clone_from(table);
        }
        Ok(index)
    }
}
