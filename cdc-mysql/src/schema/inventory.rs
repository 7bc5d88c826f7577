//! The captured tables as they are now, apart from any place in the log.

use cdc_core::{Inventory, Result};

use super::{filter_of, load::Loader, visible_tables};
use crate::{
    check,
    client::{Line, Options},
    server::Settings,
    values::Encodings,
};

pub(crate) async fn inventory(options: Options, patterns: &[Vec<String>; 2]) -> Result<Inventory> {
    let mut line = Line::new(options);
    let settings = Settings::read(line.open().await?).await?;
    let filter = filter_of(patterns, settings.lowercases_names())?;
    let encodings = Encodings::read(line.open().await?, &settings).await?;
    let visible = visible_tables(line.open().await?, &settings).await?;
    let mut inventory = Inventory::default();
    let mut loader = Loader { line: &mut line, settings: &settings, encodings: &encodings };
    for name in visible.iter().filter(|name| filter.matches(&name.database, &name.table)) {
        if let Some(definition) = loader.entry(name).await?.as_ref().and_then(|it| it.known()) {
            inventory.add(definition.schema(name)?, check::old_values(&settings));
        }
    }
    line.close().await;
    Ok(inventory)
}
