use std::{collections::HashMap, sync::Arc};

use cdc_core::TableSchema;

use crate::json::{Json, fragment};

/// What an encoder works out once for each table, and again when its schema changes.
pub(crate) struct PerTable<T> {
    entries: Vec<(Arc<TableSchema>, T)>,
    by_name: HashMap<String, usize>,
    latest: usize,
}

impl<T> Default for PerTable<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), by_name: HashMap::new(), latest: 0 }
    }
}

impl<T> PerTable<T> {
    #[inline]
    pub(crate) fn get(
        &mut self,
        schema: &Arc<TableSchema>,
        make: impl Fn(&TableSchema) -> T,
    ) -> &T {
        let is_current = |entry: &(Arc<TableSchema>, T)| Arc::ptr_eq(&entry.0, schema);
        if !self.entries.get(self.latest).is_some_and(is_current) {
            self.latest =
                self.by_name.get(schema.full_name()).copied().unwrap_or(self.entries.len());
            match self.entries.get_mut(self.latest) {
                Some(entry) if is_current(entry) => {}
                Some(entry) => *entry = (schema.clone(), make(schema)),
                None => {
                    self.by_name.insert(schema.full_name().into(), self.latest);
                    self.entries.push((schema.clone(), make(schema)));
                }
            }
        }
        &self.entries[self.latest].1
    }
}

/// Each column's name as an object's key, with the colon.
pub(crate) fn field_names(schema: &TableSchema) -> Vec<Vec<u8>> {
    schema
        .columns()
        .iter()
        .map(|column| fragment(|json| json.string(column.name()).raw(":")))
        .collect()
}
