//! The captured tables as they are now, apart from any place in the log.

use cdc_core::{Inventory, Result};

use super::{Patterns, filter_of, load::Loader, visible_tables};
use crate::{
    check,
    client::{Line, Options},
    server::Settings,
    values::Encodings,
};

pub(crate) async fn inventory(options: Options, patterns: &Patterns) -> Result<Inventory> {
    let mut line = Line::new(options);
    let settings = Settings::read(line.open().await?).await?;
    let filter = filter_of(patterns, settings.lowercases_names())?;
    let encodings = Encodings::read(line.open().await?, &settings).await?;
    let visible = visible_tables(line.open().await?, &settings).await?;
    let mut inventory = Inventory::default();
    let mut loader = Loader { line: &mut line, settings: &settings, encodings: &encodings };
    for name in visible.iter().filter(|name| filter.matches(&name.database, &name.table)) {
        if let Some(definition) = loader.entry(name).await?.as_ref().and_then(|it| it.known()) {
            let table = definition.schema(name)?;
            if !filter.lists(&name.database, &name.table) {
                inventory.hide(&table);
            }
            inventory.add(table, check::old_values(&settings));
        }
    }
    line.close().await;
    Ok(inventory)
}
