//! The `[[views]]` sections.

use cdc_core::Result;
use cdc_transforms::JoinView;

use super::document::{Entry, Section};

fn names(entry: &Entry<'_>) -> Result<Vec<String>> {
    entry.items().iter().map(Entry::text).collect()
}

pub(super) fn read(section: &Section<'_>) -> Result<JoinView> {
    section.allow(&["name", "key", "sql", "nest"])?;
    let (key, sql) = (names(&section.required("key")?)?, section.required("sql")?.text()?);
    let mut view = section.required("name")?.parsed(|name| JoinView::new(name, key, sql))?;
    if let Some(entry) = section.get("nest") {
        for (name, columns) in entry.section()?.entries() {
            view = view.nest(name, names(&columns)?);
        }
    }
    Ok(view)
}
